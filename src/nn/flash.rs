//! The functions of the crate candle-flash-attn, for every device and float type.

use super::profile::operator;
use crate::error::ensure;
use crate::format::Window;
use crate::ops::fused::{Lengths, Scores, attend};
use candle_core::{DType, Result, Tensor};

/// `softmax(q kᵀ × softmax_scale) v`, in memory that is linear in the tokens.
///
/// The queries are the last of the positions. One that sees no key gives zeros. On CUDA, the kernel takes
/// f16 and bf16 heads of a multiple of 8 values, up to 256. Other heads there go through Candle's own operators.
/// Gradients reach all three operands.
///
/// # Shapes
/// `q` is `[batch, queries, heads, size]`, as is the result. `k` and `v` are `[batch, keys, key heads, size]`,
/// and each of their heads serves a run of neighbouring heads of `q`.
///
/// # Errors
/// If the shapes, types or devices disagree.
pub fn flash_attn(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    flash_attn_windowed(q, k, v, softmax_scale, None, causal.then_some(0))
}

/// As [`flash_attn`], where a query sees only so many positions before its own, and so many after.
pub fn flash_attn_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    let scores = Scores::new(softmax_scale, Window::new(window_size_left, window_size_right));
    operator("attention", q, || attend([q, k, v], scores))
}

/// As [`flash_attn`], for texts of unequal length that lie one after another.
///
/// # Shapes
/// `q` is `[all queries, heads, size]`, as is the result, and `k` and `v` are `[all keys, key heads, size]`.
/// The `seqlens` are `[texts + 1]`: where each text starts, and where the last ends. The two longest
/// lengths are found from those, so the ones given are not used.
#[allow(clippy::too_many_arguments, reason = "it has the signature that models call")]
pub fn flash_attn_varlen(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    _max_seqlen_q: usize,
    _max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    ensure!(q.rank() == 3, "queries of shape {:?}: expected [all queries, heads, size]", q.dims());
    let starts = |tensor: &Tensor| tensor.to_dtype(DType::U32)?.to_vec1();
    let lengths = Lengths::new(starts(seqlens_q)?, starts(seqlens_k)?, q.device())?;
    let scores = Scores {
        lengths: Some(&lengths),
        ..Scores::new(softmax_scale, Window::new(None, causal.then_some(0)))
    };
    operator("attention", q, || {
        attend([&q.unsqueeze(0)?, &k.unsqueeze(0)?, &v.unsqueeze(0)?], scores)?.squeeze(0)
    })
}
