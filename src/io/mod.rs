//! Checkpoints and matrix files. `docs/formats.md` describes them.

mod arrays;
mod checkpoint;
mod destination;
pub(crate) mod files;
mod inventory;
mod market;
mod matrix;
mod npy;
mod npz;
pub(crate) mod output;
mod output_config;
mod pickle;
mod raw;
pub(crate) mod side_files;
mod spool;
pub(crate) mod tensors;

mod writer;

pub use arrays::Arrays;
pub use checkpoint::Checkpoint;
pub use files::{check_apart, write_file};
pub use inventory::StoredLayer;
pub use writer::CheckpointWriter;
