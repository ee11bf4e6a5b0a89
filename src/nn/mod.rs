//! The one-import swap: the constructors that Candle models call, giving layers that may be sparse.
//!
//! ```diff
//! -use candle_nn::{linear, linear_b, linear_no_bias, Linear};
//! +use candle_sparse::nn::{linear, linear_b, linear_no_bias, Linear};
//! ```

mod builder;
mod linear;
pub(crate) mod load;
pub(crate) mod request;
mod shard;
pub(crate) mod sparse_input;
pub(crate) mod sparse_linear;
pub(crate) mod trainable;

pub use linear::Linear;
pub use load::{linear, linear_b, linear_no_bias};
pub use request::with_sparse_inputs;
pub(crate) use sparse_input::SparseInputLinear;
pub(crate) use sparse_linear::SparseLinear;
