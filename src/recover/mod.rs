//! Wins back what compression lost, by distilling the dense model into the compressed one. It needs no labels.
//!
//! ```
//! use candle_core::{DType, Device, Module, Tensor};
//! use candle_nn::{VarBuilder, VarMap};
//! use candle_sparse::recover::{Batch, Recovery};
//! use candle_sparse::{Pattern, calibrate::Method, nn::linear};
//!
//! let vb = VarBuilder::from_varmap(&VarMap::new(), DType::F32, &Device::Cpu);
//! let teacher = linear(32, 32, vb.pp("layer"))?;
//! let (vb, layers) = candle_sparse::tracked(vb);
//! let student = linear(32, 32, vb.pp("layer"))?;
//! let draw = || Tensor::randn(1f32, 1., (256, 32), &Device::Cpu);
//! let (held_out, pattern) = (draw()?, Pattern::n_of_m(2, 4)?);
//! layers.prune(|_| Some(pattern), Method::Magnitude, || student.forward(&held_out))?;
//! let outcome = layers.recover(&Recovery::for_steps(50), |batch| {
//!     let x = if batch == Batch::HeldOut { held_out.clone() } else { draw()? };
//!     Ok((student.forward(&x)?, teacher.forward(&x)?))
//! })?;
//! assert!(outcome.agreement_after() >= outcome.agreement_before());
//! # Ok::<(), candle_core::Error>(())
//! ```

mod any_model;
pub(crate) mod loss;
pub(crate) mod memory;
mod muon;
pub(crate) mod settings;
mod stack;
pub(crate) mod state;
mod student;
pub(crate) mod trainer;

pub use any_model::{Batch, Outcome};
pub use settings::Recovery;
