//! The one reader of checkpoints. `docs/formats.md` describes what it reads.
//!
//! A source of [`Tensors`] holds each weight in some [`Form`], which reads into a [`Weight`].

mod files;
mod form;
pub(crate) mod levels;
mod raw;
mod scaled;
mod weight;
mod window;

pub use files::{
    CONFIG_FILE, Entry, FILES_KEY, HEADS_KEY, INDEX_FILE, PATTERN_KEY, SINGLE_FILE, TensorFiles,
    VERSION_KEY, WEIGHT_FILES, WEIGHTS_KEY, shards_in,
};
pub use form::{
    Form, KERNEL_SHAPE, NEURON_CUTOFFS, SCREEN, STACK, TIED, check_version_tensor, is_shortcut,
    logical_tensors,
};
pub use raw::{Raw, Tensors, as_matrix};
pub use scaled::check_quantization_config;
pub use weight::{Values, Weight};
pub use window::Window;
