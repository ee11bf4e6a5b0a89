//! A model's other operators, each as one kernel, with another for its gradient. Where the device or the type
//! has none, or a norm's own weights train, they are made of Candle's operators, so they always pass gradients on.

mod activation;
mod attention;
mod attention_gradient;
mod batch_norm;
pub(crate) mod lent;
pub(crate) mod logits;
mod norm;
mod plain_attention;
mod rotary;
mod scores;

pub use activation::{activate, activate_spent, curve_of, softmax};
pub use attention::attend;
#[cfg(feature = "cuda")]
pub use attention::has_cuda_kernel;
pub use batch_norm::batch_norm;
pub use norm::Norm;
pub use rotary::{Rotary, Rotation, Slot};
pub use scores::{Lengths, ScoreBias, Scores};
