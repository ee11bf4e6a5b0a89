//! The one-import swap: the constructors that Candle models call, giving layers that may be sparse.
//!
//! ```diff
//! -use candle_nn::{linear, linear_b, linear_no_bias, Linear};
//! +use candle_sparse::nn::{linear, linear_b, linear_no_bias, Linear};
//! ```
//!
//! The norms, the activations, attention and [`ops`] replace their namesakes in the same way, with kernels
//! of our own.

mod activation;
mod attention;
mod builder;
pub(crate) mod gradient_check;
pub(crate) mod layer;
mod linear;
pub(crate) mod load;
pub(crate) mod loaded;
mod norms;
pub mod ops;
pub(crate) mod registry;
pub(crate) mod request;
mod save;
pub(crate) mod shard;
pub(crate) mod slot;
pub(crate) mod sparse_input;
pub(crate) mod sparse_linear;
pub(crate) mod tracked;
pub(crate) mod trainable;
mod training;

pub use activation::Activation;
pub use attention::{flash_attn, flash_attn_varlen, flash_attn_windowed};
pub use linear::Linear;
pub use load::{embedding, linear, linear_b, linear_no_bias};
pub use norms::{LayerNorm, RmsNorm, layer_norm, layer_norm_no_bias, rms_norm};
pub use request::with_sparse_inputs;
