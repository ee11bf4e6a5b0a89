//! The norms, in a form that passes gradients on where there are any. Candle's fused ones do not.

use candle_core::{Module, Result, Tensor};
use candle_nn::{LayerNorm, RmsNorm};

pub(super) fn rms_norm(norm: &RmsNorm, x: &Tensor) -> Result<Tensor> {
    if x.track_op() || norm.weight().track_op() { norm.forward_diff(x) } else { norm.forward(x) }
}

pub(super) fn layer_norm(norm: &LayerNorm, x: &Tensor) -> Result<Tensor> {
    match norm.bias() {
        Some(bias) if x.track_op() || bias.track_op() => {
            candle_nn::ops::layer_norm_slow(x, norm.weight(), bias, norm.eps() as f32)
        }
        _ => norm.forward(x),
    }
}
