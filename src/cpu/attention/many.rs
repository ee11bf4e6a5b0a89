//! The kernel for many queries, which lie in the lanes. The softmax then needs no sum across a vector, and
//! keys and values are broadcast from where they are.
//!
//! ```text
//! scores [key][queries]  =  keys [key][size] x queries [size][queries]
//! sums  [size][queries] +=  values [key][size], transposed, x scores
//! ```

use super::operands::{Attention, Bias};
use crate::cpu::math::exp2;
use crate::cpu::panels::{Scratch, with_constant};
use crate::cpu::simd::{InstructionSet, LANES, Lanes, vectorized};
use crate::cpu::threads::{self, Shared};
use crate::element::{Element, Float};
use std::f32::consts::LOG2_E;
use std::ops::Range;

/// The keys of one tile.
const KEYS: usize = 64;

/// # Safety
/// `y` has room for the result.
pub unsafe fn run<T: Element>(problem: &Attention<T>, set: InstructionSet, y: Shared<f32>) {
    let (geometry, widest) = (problem.geometry, if set.registers() >= 32 { 3 } else { 1 });
    let mut tiles = Vec::new();
    for text in 0..geometry.texts {
        let count = problem.text(text).0[0].len();
        let (vectors, parts) = (count.div_ceil(LANES), count.div_ceil(widest * LANES));
        // The last queries see the most keys, so they go first.
        let edge = |part: usize| (part * vectors / parts * LANES).min(count);
        tiles.extend((0..parts).rev().map(|part| (text, edge(part)..edge(part + 1))));
    }
    // Each head goes through all its tiles in turn, while its keys are in L2.
    threads::run(tiles.len() * geometry.heads, |task| {
        let (head, (text, queries)) = (task / tiles.len(), tiles[task % tiles.len()].clone());
        with_constant!(queries.len().div_ceil(LANES), [1, 2, 3], VECTORS => {
            // SAFETY: the caller's, and no other task has these queries of this head.
            vectorized!(set, V => unsafe {
                const ROWS: usize = if V::REGISTERS >= 32 { 8 } else { 4 };
                if VECTORS == 1 || V::REGISTERS >= 32 {
                    attend::<V, T, ROWS, VECTORS, { VECTORS * LANES }>(problem, (text, head), queries, y)
                }
            })
        });
    });
}

/// Adds, to each row of sums, its numbers times the `depth` rows of `panel`.
#[inline(always)]
unsafe fn multiply<V: Lanes, const ROWS: usize, const VECTORS: usize>(
    sums: &mut [[V; VECTORS]; ROWS],
    (numbers, step): ([*const f32; ROWS], usize),
    (panel, depth): (*const f32, usize),
) {
    // SAFETY: the caller's.
    unsafe {
        for at in 0..depth {
            let mut vectors = [V::splat(0.0); VECTORS];
            for (index, vector) in vectors.iter_mut().enumerate() {
                *vector = V::load(panel.add((at * VECTORS + index) * LANES));
            }
            for (sums, numbers) in sums.iter_mut().zip(numbers) {
                let number = V::splat(*numbers.add(at * step));
                for (sum, &vector) in sums.iter_mut().zip(&vectors) {
                    *sum = sum.add_product(number, vector);
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn store<V: Lanes, const ROWS: usize, const VECTORS: usize>(
    block: [[V; VECTORS]; ROWS],
    to: *mut f32,
) {
    for (row, sums) in block.iter().enumerate() {
        for (vector, sum) in sums.iter().enumerate() {
            // SAFETY: the caller's.
            unsafe { sum.store(to.add((row * VECTORS + vector) * LANES)) };
        }
    }
}

/// Some tokens of a head as f32: where they are, or else in `spare`.
#[inline(always)]
unsafe fn widened<V: Lanes, T: Element>(
    (first, stride): (*const T, usize),
    tokens: Range<usize>,
    size: usize,
    spare: *mut f32,
) -> (*const f32, usize) {
    // SAFETY: the caller's.
    unsafe {
        if T::FLOAT == Float::F32 {
            return (first.add(tokens.start * stride).cast(), stride);
        }
        for (place, token) in tokens.enumerate() {
            let (from, to) = (first.add(token * stride), spare.add(place * size));
            for at in (0..size / LANES).map(|vector| vector * LANES) {
                V::load(from.add(at)).store(to.add(at));
            }
            for at in size / LANES * LANES..size {
                *to.add(at) = (*from.add(at)).widen();
            }
        }
        (spare, size)
    }
}

#[inline(always)]
fn add_bias(bias: &Bias, place: [usize; 4], scores: &mut [f32]) {
    let first = bias.index(place);
    match bias.strides[2] {
        0 => scores.iter_mut().for_each(|score| *score += LOG2_E * bias.values[first]),
        1 => scores
            .iter_mut()
            .zip(&bias.values[first..])
            .for_each(|(score, bias)| *score += LOG2_E * bias),
        stride => {
            for (lane, score) in scores.iter_mut().enumerate() {
                *score += LOG2_E * bias.values[first.wrapping_add_signed(lane as isize * stride)];
            }
        }
    }
}

#[inline(always)]
unsafe fn attend<
    V: Lanes,
    T: Element,
    const ROWS: usize,
    const VECTORS: usize,
    const WIDTH: usize,
>(
    problem: &Attention<T>,
    (text, head): (usize, usize),
    own: Range<usize>,
    y: Shared<f32>,
) {
    let (geometry, size, ([all_queries, all_keys], first_row)) =
        (problem.geometry, problem.geometry.size, problem.text(text));
    let (lengths, padded) = ((all_queries.len(), all_keys.len()), size.next_multiple_of(LANES));
    let key_head = (text, head / (geometry.heads / geometry.key_heads));
    let (queries, query_stride) = problem.queries.tokens((text, head), all_queries, size);
    let (keys, values) = (
        problem.keys.tokens(key_head, all_keys.clone(), size),
        problem.values.tokens(key_head, all_keys, size),
    );
    let mut scratch = Scratch::for_weights((2 * padded + KEYS) * WIDTH + KEYS * size);
    let (panel, rest) = scratch.floats().split_at_mut(padded * WIDTH);
    let (sums, rest) = rest.split_at_mut(padded * WIDTH);
    let (scores, spare) = rest.split_at_mut(KEYS * WIDTH);
    let (scores, spare) = (scores.as_chunks_mut::<WIDTH>().0, spare.as_mut_ptr());
    let (mut highest, mut totals) = ([f32::MIN; WIDTH], [0f32; WIDTH]);
    let (seen, window) = (geometry.window.keys_of(own.clone(), lengths), geometry.window);
    let seen_by_all = window.keys_of(own.end - 1..own.end, lengths).start
        ..window.keys_of(own.start..own.start + 1, lengths).end;
    sums.fill(0.0);
    // SAFETY: `tokens` checked the queries, keys and values, and the scratch space is padded to whole vectors.
    unsafe {
        let unit = V::splat(geometry.scale * LOG2_E);
        for vector in 0..VECTORS {
            for left in (0..size).step_by(LANES) {
                let mut block = [unit; LANES];
                for (lane, row) in block.iter_mut().enumerate() {
                    let query = (own.start + vector * LANES + lane).min(own.end - 1);
                    *row = V::load_first(
                        queries.add(query * query_stride + left),
                        LANES.min(size - left),
                    )
                    .mul(unit);
                }
                for (at, column) in V::transpose(block).into_iter().enumerate() {
                    column.store(panel.as_mut_ptr().add((left + at) * WIDTH + vector * LANES));
                }
            }
        }
        for first in seen.clone().step_by(KEYS) {
            let (tile, count) = (first..seen.end.min(first + KEYS), KEYS.min(seen.end - first));
            let (rows, stride) = widened::<V, T>(keys, tile.clone(), size, spare);
            for top in (0..count).step_by(ROWS) {
                let mut block = [[V::splat(0.0); VECTORS]; ROWS];
                let numbers =
                    std::array::from_fn(|row| rows.add((top + row).min(count - 1) * stride));
                multiply(&mut block, (numbers, 1), (panel.as_ptr(), size));
                store(block, scores.as_mut_ptr().add(top).cast());
            }
            let before = highest;
            for (scores, key) in scores.iter_mut().zip(tile.clone()) {
                if let Some(bias) = &problem.bias {
                    add_bias(bias, [text, head, own.start, key], &mut scores[..own.len()]);
                }
                if !seen_by_all.contains(&key) {
                    // How far the key lies after the first query.
                    let ahead = (key + lengths.0) as i32 - (own.start + lengths.1) as i32;
                    for (lane, score) in (0..).zip(scores.iter_mut()) {
                        let is_seen = (ahead - lane <= window.after as i32)
                            & (lane - ahead <= window.before as i32);
                        *score = if is_seen { *score } else { f32::NEG_INFINITY };
                    }
                }
            }
            let mut most = [[V::splat(0.0); VECTORS]];
            for (vector, most) in most[0].iter_mut().enumerate() {
                *most = V::load(before.as_ptr().add(vector * LANES));
            }
            for scores in &scores[..count] {
                for (vector, most) in most[0].iter_mut().enumerate() {
                    *most = V::load(scores.as_ptr().add(vector * LANES)).max(*most);
                }
            }
            store(most, highest.as_mut_ptr());
            let mut fading = [0.0; WIDTH];
            for lane in 0..WIDTH {
                fading[lane] = exp2::<V>(before[lane] - highest[lane]);
                totals[lane] *= fading[lane];
            }
            for scores in &mut scores[..count] {
                for lane in 0..WIDTH {
                    scores[lane] = exp2::<V>(scores[lane] - highest[lane]);
                    totals[lane] += scores[lane];
                }
            }
            let (rows, stride) = widened::<V, T>(values, tile, size, spare);
            for top in (0..size).step_by(ROWS) {
                let (mut block, stored) =
                    ([[V::splat(0.0); VECTORS]; ROWS], sums.as_mut_ptr().add(top * WIDTH));
                for (row, sums) in block.iter_mut().enumerate() {
                    for (vector, sum) in sums.iter_mut().enumerate() {
                        *sum = V::load(stored.add(row * WIDTH + vector * LANES))
                            .mul(V::load(fading.as_ptr().add(vector * LANES)));
                    }
                }
                let numbers = std::array::from_fn(|row| rows.add((top + row).min(size - 1)));
                multiply(&mut block, (numbers, stride), (scores.as_ptr().cast(), count));
                store(block, stored);
            }
        }
        for total in &mut totals {
            *total = if *total == 0.0 { 0.0 } else { 1.0 / *total };
        }
        for vector in 0..VECTORS {
            let scale = V::load(totals.as_ptr().add(vector * LANES));
            for left in (0..size).step_by(LANES) {
                let mut block = [scale; LANES];
                for (at, column) in block.iter_mut().enumerate() {
                    *column =
                        V::load(sums.as_ptr().add((left + at) * WIDTH + vector * LANES)).mul(scale);
                }
                for (row, query) in
                    V::transpose(block).into_iter().zip(own.start + vector * LANES..own.end)
                {
                    row.store_first(
                        y.at(((first_row + query) * geometry.heads + head) * size + left),
                        LANES.min(size - left),
                    );
                }
            }
        }
    }
}
