//! The same sparse layers for Burn, on Flex and on the CubeCL backends.
//!
//! For a whole model, import [`Linear`] and [`LinearConfig`] from here, and see [`calibrate_module`]. For one layer:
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
mod calibration;
mod checkpoint;
mod cube;
mod entries;
mod exact;
mod flex;
mod host;
mod integers;
mod kernels;
mod linear;
mod mapper;
mod masked;
mod masked_kernel;
mod model;
mod ops;
mod packed;
mod quantized;
mod structure;
mod swap;
mod walk;
mod weight;

pub use crate::fit::{Method, Report};
pub use activations::SparseActivations;
pub use calibration::Calibration;
pub use linear::{SparseLinear, SparseLinearConfig};
pub use mapper::prune_module;
pub use model::{calibrate_module, compress_module, expand_module};
pub use structure::Structure;
pub use swap::{Linear, LinearConfig};
