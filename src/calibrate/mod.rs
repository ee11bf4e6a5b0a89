//! Pruning that looks at what a layer is fed, for any `candle_nn::Linear` on the CPU or CUDA. For a whole
//! model, see [`tracked`](crate::tracked).
//!
//! ```
//! use candle_core::{Device, Tensor};
//! use candle_sparse::calibrate::{Calibration, Method};
//!
//! let linear = candle_nn::Linear::new(Tensor::randn(0f32, 1., (16, 32), &Device::Cpu)?, None);
//! let mut calibration = Calibration::new(&linear)?;
//! calibration.add(&Tensor::randn(0f32, 1., (4, 100, 32), &Device::Cpu)?)?;
//! let layer = calibration.prune(&"2:4".parse()?, Method::Refit)?;
//! assert_eq!(layer.weight().nnz(), 256);
//! # Ok::<(), candle_core::Error>(())
//! ```

mod channels;
mod in_place;
mod layer;
mod tensors;
mod trace;
pub(crate) mod units;

pub use crate::fit::{Method, Report};
pub use layer::Calibration;
