//! Attention whose memory is linear in the tokens.

use super::attention_gradient::Gradient;
use super::lent::{have_kernels, lend, shaped_like};
use super::scores::{ScoreBias, Scores};
use crate::cpu::attention::{Attention, Bias, Heads};
use crate::element::with_element;
use crate::error::ensure;
use crate::format::{Geometry, Window};
use crate::ops::derived::derived;
use crate::ops::storage::{check_device, check_operand};
use candle_core::{DType, Result, Tensor};

/// Whether CUDA runs attention over such heads as one kernel.
#[cfg(feature = "cuda")]
pub fn has_cuda_kernel(dtype: DType, size: usize) -> bool {
    crate::cuda::attention::takes(dtype, size)
}

/// The operands are `[texts, tokens, heads, size]` with any strides, and the result is like the queries.
/// On the CPU, f32 queries take keys and values of 16 bits too.
pub fn attend([q, k, v]: [&Tensor; 3], scores: Scores) -> Result<Tensor> {
    let geometry = geometry([q, k, v], &scores)?;
    if q.elem_count() == 0 || k.elem_count() == 0 {
        return q.zeros_like();
    }
    let bias = scores.bias.map(|bias| strided(bias, &geometry, q)).transpose()?;
    if [q, k, v].iter().any(|operand| operand.track_op())
        && Gradient::has_kernels([q, k, v], &scores)
    {
        let y =
            attend([&q.detach(), &k.detach(), &v.detach()], Scores { may_round: false, ..scores })?;
        let gradient = Gradient { geometry, lengths: scores.lengths.cloned(), bias };
        return derived(y, [q, k, v], move |backward| {
            gradient.of(&backward).map(|all| all.map(Some))
        });
    }
    let is_fused = have_kernels(q, [])
        && have_kernels(k, [v])
        && bias.as_ref().is_none_or(|bias| !bias.0.track_op());
    match q.device() {
        candle_core::Device::Cpu if is_fused => {
            let readable = |tensor: Tensor| {
                if tensor.stride()[3] == 1 { Ok(tensor) } else { tensor.force_contiguous() }
            };
            let (queries, k, v) =
                (readable(q.to_dtype(DType::F32)?)?, readable(k.clone())?, readable(v.clone())?);
            let (kind, queries, keys, values) =
                (k.dtype().try_into()?, lend(&queries), lend(&k), lend(&v));
            let strides = |layout: &candle_core::Layout| {
                [
                    if scores.lengths.is_some() { 0 } else { layout.stride()[0] },
                    layout.stride()[2],
                    layout.stride()[1],
                ]
            };
            let lent =
                bias.as_ref().map(|(values, first, strides)| (lend(values), *first, *strides));
            let bias = lent.as_ref().map(|(values, first, strides)| {
                values.slice().map(|values| Bias { values, first: *first, strides: *strides })
            });
            let y = with_element!(kind, T => Attention::<T> {
                geometry,
                queries: Heads { values: queries.slice()?, strides: strides(queries.layout) },
                keys: Heads { values: keys.slice()?, strides: strides(keys.layout) },
                values: Heads { values: values.slice()?, strides: strides(values.layout) },
                starts: scores.lengths.map(|lengths| &lengths.starts),
                bias: bias.transpose()?,
                may_round: scores.may_round,
            }.run());
            shaped_like(y?, q)
        }
        #[cfg(feature = "cuda")]
        candle_core::Device::Cuda(_) if is_fused && has_cuda_kernel(q.dtype(), geometry.size) => {
            use crate::cuda::attention as gpu;
            let readable = |tensor: &Tensor| {
                if gpu::is_aligned(tensor.layout()) {
                    Ok(tensor.clone())
                } else {
                    tensor.force_contiguous()
                }
            };
            let (queries, keys, values) = (readable(q)?, readable(k)?, readable(v)?);
            let (starts, position, table) = (
                scores.lengths.map(|lengths| &lengths.on_device),
                scores.position,
                bias.as_ref().map(|bias| &bias.0),
            );
            super::lent::inputs!(queries, keys, values; starts?, position?, table?);
            let bias = table.zip(bias.as_ref()).map(|(table, bias)| (table, bias.1, bias.2));
            // SAFETY: `geometry` checked the operands and the starts, and `strided` the bias.
            let y = unsafe {
                gpu::Attention {
                    geometry,
                    operands: [queries, keys, values],
                    starts,
                    position,
                    bias,
                }
                .run()
            }?;
            Ok(crate::ops::storage::tensor_of(candle_core::Storage::Cuda(y), q.shape()))
        }
        _ => super::plain_attention::attend([q, k, v], &scores),
    }
}

fn geometry([q, k, v]: [&Tensor; 3], scores: &Scores) -> Result<Geometry> {
    let (&[texts, queries, heads, size], &[key_texts, keys, key_heads, key_size]) =
        (q.dims(), k.dims())
    else {
        crate::error::fail!(
            "queries of shape {:?} and keys of {:?}: expected four dimensions",
            q.dims(),
            k.dims()
        )
    };
    ensure!(
        (key_texts, key_size) == (texts, size)
            && key_heads > 0
            && heads % key_heads == 0
            && v.shape() == k.shape(),
        "queries of shape {:?}, keys of {:?} and values of {:?}: expected the same batch and head size, values like the keys, and their heads to divide those of the queries",
        q.dims(),
        k.dims(),
        v.dims()
    );
    ensure!(
        queries.max(keys) < Window::FAR,
        "{} tokens: expected fewer than {}",
        queries.max(keys),
        Window::FAR
    );
    check_operand("queries", q, k.dtype(), k.device())?;
    check_operand("values", v, k.dtype(), k.device())?;
    let whole = Geometry {
        texts,
        heads,
        key_heads,
        size,
        queries,
        keys,
        scale: scores.scale,
        window: scores.window,
    };
    let Some(starts) = scores.lengths.map(|lengths| &lengths.starts) else { return Ok(whole) };
    let ends = starts.of(starts.texts() - 1).map(|range| range.end);
    ensure!(
        texts == 1 && ends == [queries, keys],
        "texts that end at {ends:?}: expected {queries} queries and {keys} keys in all"
    );
    let longest = |which: usize| {
        (0..starts.texts()).map(|text| starts.of(text)[which].len()).max().unwrap_or(0)
    };
    Ok(Geometry { texts: starts.texts(), queries: longest(0), keys: longest(1), ..whole })
}

/// The bias in f32, the index of its first value, and its strides.
fn strided(
    bias: &ScoreBias,
    geometry: &Geometry,
    q: &Tensor,
) -> Result<(Tensor, usize, [isize; 4])> {
    let Geometry { texts, heads, queries, keys, .. } = *geometry;
    match bias {
        ScoreBias::Full(bias) => {
            check_device("a mask", bias, q.device())?;
            let bias = bias.to_dtype(DType::F32)?.broadcast_as((texts, heads, queries, keys))?;
            let strides = [0, 1, 2, 3].map(|axis| bias.stride()[axis] as isize);
            Ok((bias, 0, strides))
        }
        ScoreBias::Relative(table) => {
            let (rows, width) = table.dims2()?;
            ensure!(
                rows == heads && queries.max(keys) <= width / 2 + 1,
                "a text of {keys} tokens: expected at most {}",
                width / 2 + 1
            );
            Ok((table.contiguous()?, width / 2, [0, width as isize, 1, -1]))
        }
    }
}
