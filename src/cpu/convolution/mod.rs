//! Convolutions, to planar results. None holds more than a few hundred patches a thread. `format::convolution` has the
//! layouts.

mod dense;
mod depthwise;
mod packed;
mod patches;

pub use dense::convolve_dense;
pub use depthwise::convolve_depthwise;
pub use packed::convolve_packed;
pub use patches::{fold, patches};
