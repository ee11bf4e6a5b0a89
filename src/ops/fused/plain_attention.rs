//! Attention from Candle's own operators, some queries at a time.

use super::activation::softmax;
use super::scores::{ScoreBias, Scores};
use crate::format::Window;
use candle_core::{DType, Result, Tensor};
use std::ops::Range;

/// How many scores exist at once, unless one query has more, or a gradient keeps them.
const MOST_SCORES: usize = 1 << 25;

/// The operands are checked, and have elements.
pub fn attend([q, k, v]: [&Tensor; 3], scores: &Scores) -> Result<Tensor> {
    let Some(starts) = scores.lengths.map(|lengths| &lengths.starts) else {
        return in_pieces([q, k, v], scores);
    };
    let part = |tensor: &Tensor, range: &Range<usize>| tensor.narrow(1, range.start, range.len());
    let texts =
        (0..starts.texts()).map(|text| starts.of(text)).filter(|[queries, _]| !queries.is_empty());
    let of_text = |[queries, keys]: [Range<usize>; 2]| {
        in_pieces([&part(q, &queries)?, &part(k, &keys)?, &part(v, &keys)?], scores)
    };
    Tensor::cat(&texts.map(of_text).collect::<Result<Vec<_>>>()?, 1)
}

fn in_pieces([q, k, v]: [&Tensor; 3], scores: &Scores) -> Result<Tensor> {
    let ((texts, queries, heads, size), (_, keys, key_heads, _)) = (q.dims4()?, k.dims4()?);
    let (wide, step) = (
        if q.dtype() == DType::F64 { DType::F64 } else { DType::F32 },
        (MOST_SCORES / (texts * heads * keys.max(1))).max(1),
    );
    let by_head = |tensor: &Tensor, some: &Range<usize>| {
        tensor.narrow(1, some.start, some.len())?.transpose(1, 2)?.to_dtype(wide)?.contiguous()
    };
    let piece = |first: usize| {
        let own = first..queries.min(first + step);
        let seen = scores.window.keys_of(own.clone(), (queries, keys));
        if seen.is_empty() {
            return q.narrow(1, first, own.len())?.zeros_like();
        }
        // The queries of a group become more rows for their one head of keys, which is not repeated.
        let rows =
            (by_head(q, &own)?.reshape((texts, key_heads, (), size))? * f64::from(scores.scale))?;
        let mut all = rows.matmul(&by_head(k, &seen)?.t()?)?.reshape((
            texts,
            heads,
            own.len(),
            seen.len(),
        ))?;
        let counting =
            |range: &Range<usize>| Tensor::arange(range.start as i64, range.end as i64, q.device());
        let behind = || {
            (counting(&own)?.unsqueeze(1)?.broadcast_sub(&counting(&seen)?.unsqueeze(0)?)?)
                .to_dtype(DType::F32)?
                + (keys as f64 - queries as f64)
        };
        match scores.bias {
            Some(ScoreBias::Full(bias)) => {
                let bias = bias.broadcast_as((texts, heads, queries, keys))?.narrow(
                    2,
                    first,
                    own.len(),
                )?;
                all = (all + bias.narrow(3, seen.start, seen.len())?.to_dtype(wide)?)?;
            }
            Some(ScoreBias::Relative(table)) => {
                let places = (behind()? + (table.dim(1)? / 2) as f64)?
                    .to_dtype(DType::U32)?
                    .flatten_all()?;
                all = all.broadcast_add(
                    &table
                        .index_select(&places, 1)?
                        .reshape((1, heads, own.len(), ()))?
                        .to_dtype(wide)?,
                )?;
            }
            None => {}
        }
        let mut weights = None;
        if scores.window != Window::ALL {
            let behind = behind()?;
            let is_seen = (behind.le(scores.window.before as f64)?
                * behind.ge(-(scores.window.after as f64))?)?
            .to_dtype(wide)?;
            // A query that sees no key would otherwise spread over all.
            weights = Some(
                softmax(&all.broadcast_add(&is_seen.affine(1e30, -1e30)?)?)?
                    .broadcast_mul(&is_seen)?,
            );
        }
        let weights = weights.map_or_else(|| softmax(&all), Ok)?.reshape((
            texts,
            key_heads,
            (),
            seen.len(),
        ))?;
        weights
            .matmul(&by_head(v, &seen)?)?
            .reshape((texts, heads, own.len(), size))?
            .transpose(1, 2)?
            .to_dtype(q.dtype())
    };
    Tensor::cat(&(0..queries).step_by(step).map(piece).collect::<Result<Vec<_>>>()?, 1)?
        .contiguous()
}
