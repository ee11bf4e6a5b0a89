//! A transformer's other operators, each as one kernel. Where a gradient is wanted, or the device or the
//! type has no kernel, they are made of Candle's own, so that they always pass gradients on.

mod activation;
mod attention;
mod lent;
mod norm;
mod plain_attention;
mod rotary;
mod scores;

pub use activation::{activate, activate_spent, softmax};
pub use attention::attend;
#[cfg(feature = "cuda")]
pub use attention::has_cuda_kernel;
pub use norm::Norm;
pub use rotary::{Rotary, Rotation, Slot};
pub use scores::{Lengths, ScoreBias, Scores};
