//! As `candle_nn::ops`. The functions that are ours are single kernels, on the CPU and on CUDA, and pass gradients on.

pub use candle_nn::ops::*;

use super::profile::operator;
use super::{LayerNorm, RmsNorm};
use crate::error::ensure;
use crate::format::Window;
use crate::ops::fused::{self, ScoreBias, Scores};
use candle_core::{D, Module, Result, Tensor};
use candle_nn::Activation;

/// The softmax along the last dimension.
pub fn softmax_last_dim(xs: &Tensor) -> Result<Tensor> {
    operator("softmax", xs, || fused::softmax(xs))
}

/// The softmax along any dimension.
pub fn softmax<D: candle_core::shape::Dim>(xs: &Tensor, dim: D) -> Result<Tensor> {
    let dim = dim.to_index(xs.shape(), "softmax")?;
    if dim + 1 == xs.rank() && xs.device().is_cpu() {
        softmax_last_dim(xs)
    } else {
        candle_nn::ops::softmax(xs, dim)
    }
}

/// The right side of a product: `left.apply(&times(right))` gives what `left.matmul(right)` does. For f32 on a CPU with
/// AVX-512, it is about twice as fast.
pub fn times(right: &Tensor) -> Times<'_> {
    Times(right)
}

/// See [`times`].
#[derive(Debug, Clone, Copy)]
pub struct Times<'a>(&'a Tensor);

impl Module for Times<'_> {
    fn forward(&self, left: &Tensor) -> Result<Tensor> {
        operator("other products", left, || {
            crate::ops::strided::matmul(left, self.0, None)?.map_or_else(|| left.matmul(self.0), Ok)
        })
    }
}

/// `x × sigmoid(x)`.
pub fn silu(xs: &Tensor) -> Result<Tensor> {
    super::Activation::Silu.forward(xs)
}

/// The SiLU of the first half of the last dimension, times its second half.
pub fn swiglu(xs: &Tensor) -> Result<Tensor> {
    let width = xs.dim(D::Minus1)?;
    ensure!(
        width.is_multiple_of(2),
        "an input of shape {:?}: expected an even last size",
        xs.dims()
    );
    let half = |first| xs.narrow(D::Minus1, first, width / 2);
    operator("activations", xs, || {
        fused::activate(Activation::Silu, &half(0)?, Some(&half(width / 2)?))
    })
}

/// As [`RmsNorm`].
pub fn rms_norm(xs: &Tensor, alpha: &Tensor, eps: f32) -> Result<Tensor> {
    RmsNorm::new(alpha.clone(), eps.into()).forward(xs)
}

/// As [`LayerNorm`].
pub fn layer_norm(xs: &Tensor, alpha: &Tensor, beta: &Tensor, eps: f32) -> Result<Tensor> {
    LayerNorm::new(alpha.clone(), beta.clone(), eps.into()).forward(xs)
}

/// `softmax(q kᵀ × scale + mask) v`, as [`flash_attn`](super::flash_attn) computes it.
///
/// # Shapes
/// `q` is `[batch, heads, queries, size]`, as is the result. `k` and `v` are `[batch, key heads, keys, size]`,
/// and the mask broadcasts to `[batch, heads, queries, keys]`.
///
/// # Errors
/// If the shapes disagree, the mask is not of floats, or `softcapping` is not 1, which stands for none.
pub fn sdpa(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    mask: Option<&Tensor>,
    do_causal: bool,
    scale: f32,
    softcapping: f32,
) -> Result<Tensor> {
    ensure!(softcapping == 1.0, "a softcapping of {softcapping}: expected 1, for none");
    ensure!(
        mask.is_none_or(|mask| mask.dtype().is_float()),
        "a mask of whole numbers: expected floats, which are added to the scores"
    );
    let (bias, window) =
        (mask.cloned().map(ScoreBias::Full), Window::new(None, do_causal.then_some(0)));
    let [q, k, v] = [q.transpose(1, 2)?, k.transpose(1, 2)?, v.transpose(1, 2)?];
    let scores = Scores { bias: bias.as_ref(), ..Scores::new(scale, window) };
    operator("attention", &q, || fused::attend([&q, &k, &v], scores))?.transpose(1, 2)
}
