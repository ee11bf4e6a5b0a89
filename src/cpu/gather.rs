//! Sparse activations times dense `[features][outputs]` weights, of which only the rows in use are read.

use super::simd::{InstructionSet, LANES, Lanes, prefetch, vectorized};
use super::threads::{self, Shared};
use crate::element::Element;
use crate::error::Result;

/// Rows that are read side by side, so that their sums go through memory only once.
const TOGETHER: usize = 4;
/// A task's sums stay in L1.
const MOST_OUTPUTS: usize = 4096;

/// One token's indices and values.
pub type Entries<'a> = (&'a [u32], &'a [f32]);

/// `[tokens][outputs]`, where `outputs` is not zero. The bias is added to each token.
pub fn gather_product<'a, T: Element>(
    weights: &[T],
    outputs: usize,
    tokens: usize,
    entries_of: impl Fn(usize) -> Entries<'a> + Sync,
    bias: Option<&[f32]>,
) -> Result<Vec<f32>> {
    let set = InstructionSet::current();
    let mut result = super::zeroed(tokens.saturating_mul(outputs))?;
    let y = Shared::new(result.as_mut_ptr());
    // Long pieces of a row stream best, so a token is cut no finer than the threads need.
    let pieces = threads::count().div_ceil(tokens.max(1)).max(outputs.div_ceil(MOST_OUTPUTS));
    let piece = outputs.div_ceil(pieces).next_multiple_of(4 * LANES);
    threads::run(outputs.div_ceil(piece) * tokens, |task| {
        let (token, first) = (task % tokens, task / tokens * piece);
        let count = piece.min(outputs - first);
        // SAFETY: no other task has these outputs of this token.
        let sums = unsafe { std::slice::from_raw_parts_mut(y.at(token * outputs + first), count) };
        if let Some(bias) = bias {
            sums.copy_from_slice(&bias[first..][..count]);
        }
        let row = |index: u32| &weights[index as usize * outputs + first..][..count];
        // SAFETY: each row is as long as the sums.
        vectorized!(set, V => unsafe { add_all::<V, T>(sums, entries_of(token), row) });
    });
    Ok(result)
}

#[inline(always)]
unsafe fn add_all<'a, V: Lanes, T: Element>(
    sums: &mut [f32],
    (indices, values): Entries,
    row: impl Fn(u32) -> &'a [T],
) {
    let (groups, rest) = indices.as_chunks::<TOGETHER>();
    let (scales, last_scales) = values.as_chunks::<TOGETHER>();
    // SAFETY: the caller's.
    unsafe {
        for (at, (group, &scales)) in groups.iter().zip(scales).enumerate() {
            let next = groups.get(at + 1).unwrap_or(group);
            add_rows::<V, T, TOGETHER>(sums, group.map(&row), scales, next.map(&row));
        }
        for (&index, &scale) in rest.iter().zip(last_scales) {
            add_rows::<V, T, 1>(sums, [row(index)], [scale], [row(index)]);
        }
    }
}

#[inline(always)]
unsafe fn add_rows<V: Lanes, T: Element, const ROWS: usize>(
    sums: &mut [f32],
    rows: [&[T]; ROWS],
    scales: [f32; ROWS],
    next_rows: [&[T]; ROWS],
) {
    let whole = sums.len() / LANES * LANES;
    // Reads run this far ahead, and from the end of a row on into the next one.
    let ahead = whole.min(1024 / size_of::<T>());
    // SAFETY: only whole vectors are touched, and each row is as long as the sums.
    unsafe {
        for at in (0..whole).step_by(LANES) {
            let (coming, offset) = if at + ahead < whole {
                (&rows, at + ahead)
            } else {
                (&next_rows, at + ahead - whole)
            };
            let mut sum = V::load(sums.as_ptr().add(at));
            for i in 0..ROWS {
                prefetch(coming[i].as_ptr().add(offset));
                sum = sum.add_product(V::splat(scales[i]), V::load(rows[i].as_ptr().add(at)));
            }
            sum.store(sums.as_mut_ptr().add(at));
        }
    }
    for (row, scale) in rows.into_iter().zip(scales) {
        sums[whole..]
            .iter_mut()
            .zip(&row[whole..])
            .for_each(|(sum, weight)| *sum += scale * weight.widen());
    }
}
