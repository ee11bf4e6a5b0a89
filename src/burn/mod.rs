//! The same sparse layers for Burn, on Flex and on the CubeCL backends.
//!
//! ```
//! use burn::{nn::LinearConfig, prelude::*};
//! use candle_sparse::{Pattern, burn::SparseLinear};
//!
//! let device = Device::flex();
//! let dense = LinearConfig::new(128, 64).init(&device);
//! let layer = SparseLinear::prune(&dense, &Pattern::n_of_m(2, 4)?)?;
//! assert_eq!(layer.forward(Tensor::<3>::ones([2, 5, 128], &device)).dims(), [2, 5, 64]);
//! # Ok::<(), candle_sparse::Error>(())
//! ```

mod activations;
mod autodiff;
mod checkpoint;
mod cube;
mod flex;
mod host;
mod kernels;
mod linear;
mod mapper;
mod ops;
mod structure;
mod weight;

pub use activations::SparseActivations;
pub use linear::{SparseLinear, SparseLinearConfig};
pub use mapper::prune_module;
