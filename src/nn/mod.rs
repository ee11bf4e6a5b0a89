//! Every public name of `candle_nn`: ours where we have a kernel, and Candle's otherwise.
//!
//! The crate `candle-sparse-nn` has the same, so that one line in `Cargo.toml` swaps a whole model:
//!
//! ```toml
//! candle-nn = { package = "candle-sparse-nn", path = "CHECKOUT/candle-sparse-nn" }
//! ```
//!
//! Linear layers and convolutions are then sparse where [`pruned`](crate::pruned), [`quantized`](crate::quantized) or
//! [`tracked`](crate::tracked) ask for that. Norms, activations, attention and [`ops`] get kernels that pass gradients on.

pub mod activation;
pub mod batch_norm;
pub mod conv;
pub mod layer_norm;
pub mod linear;
pub mod moe;
pub mod ops;
pub mod rotary_emb;

/// As `candle_nn::embedding`, with a constructor that reads a compressed table too.
pub mod embedding {
    pub use super::load::embedding;
    pub use candle_nn::embedding::*;
}

mod builder;
pub(crate) mod experts;
mod flash;
pub(crate) mod gradient_check;
pub(crate) mod input;
pub(crate) mod layer;
pub(crate) mod load;
pub(crate) mod loaded;
mod profile;
mod provenance;
pub(crate) mod registry;
pub(crate) mod request;
mod save;
mod screen;
pub(crate) mod shard;
pub(crate) mod slot;
pub(crate) mod sparse_input;
pub(crate) mod sparse_linear;
pub(crate) mod tracked;
pub(crate) mod trainable;
mod training;

pub use activation::Activation;
pub use batch_norm::{BatchNorm, batch_norm};
pub use candle_nn::*;
pub use conv::{Conv1d, Conv2d, conv1d, conv1d_no_bias, conv2d, conv2d_no_bias};
pub use experts::{Experts, GatedMlp, experts, gated_mlp};
pub use flash::{flash_attn, flash_attn_varlen, flash_attn_windowed};
pub use layer_norm::{LayerNorm, RmsNorm, layer_norm, layer_norm_no_bias, rms_norm};
pub use linear::Linear;
pub use load::{embedding, linear, linear_b, linear_no_bias};
pub use profile::Profile;
pub use request::with_sparse_inputs;
pub use screen::{Screen, ScreenedHead};
