//! The kernel on AMX, which rounds queries, keys, values and weights to bf16. Its sums and its softmax are in f32.
//!
//! ```text
//! scores [32 queries][keys]  =  queries [32][size] x keys [16 keys][size / 2][16][2]
//! sums   [32 queries][size]  =  weights [32][keys] x values [keys / 2][size][2]
//! ```
//!
//! A task packs one head's keys and values, and takes its queries past them 32 at a time.

use super::operands::Attention;
use super::rounded::{SIDE, Share, exp2, in_shares, is_roundable};
use crate::cpu::panels::Scratch;
use crate::cpu::simd::amx::{TILE, Tiles};
use crate::cpu::simd::{LANES, Lanes, avx512::Avx512, bytes::VECTOR};
use crate::cpu::threads::Shared;
use crate::element::Element;
use std::arch::x86_64::*;
use std::f32::consts::LOG2_E;
use std::ops::Range;

/// Whether it takes this problem, for which one load must find a query's bias for sixteen keys.
pub fn suits<T>(problem: &Attention<T>) -> bool {
    is_roundable(problem) && problem.bias.is_none_or(|bias| bias.strides[3].abs() == 1)
}

/// # Safety
/// The problem suits, the processor has tiles, and `y` has room for the result.
pub unsafe fn run<T: Element>(problem: &Attention<T>, y: Shared<f32>) {
    // SAFETY: the caller's, and no other task has these queries of this head.
    in_shares(problem, |share| unsafe {
        Tiles::with(
            #[inline(always)]
            |tiles| attend(tiles, problem, share, y),
        )
    });
}

/// Thirty-two numbers as bf16.
#[inline(always)]
unsafe fn narrowed(low: Avx512, high: Avx512) -> Avx512 {
    // SAFETY: the caller's.
    unsafe { Avx512(std::mem::transmute::<__m512bh, __m512>(_mm512_cvtne2ps_pbh(high.0, low.0))) }
}

/// The lanes of the sixteen keys from `first` that lie in a range.
#[inline(always)]
fn lanes_in(keys: &Range<usize>, first: usize) -> u16 {
    let below = |key: usize| ((1u32 << key.saturating_sub(first).min(LANES)) - 1) as u16;
    below(keys.end) & !below(keys.start)
}

/// The product of `[32][32 × depth]` and two operands of `depth` tiles. Each comes with the bytes between its rows.
#[inline(always)]
unsafe fn multiply(
    tiles: &Tiles,
    (left, left_stride): (*const f32, usize),
    (right, right_stride): ([*const f32; 2], usize),
    depth: usize,
    (to, stride): (*mut f32, usize),
) {
    let (left, right, to) =
        (left.cast::<u8>(), right.map(|tile| tile.cast::<u8>()), to.cast::<u8>());
    // SAFETY: the caller's.
    unsafe {
        tiles.zero_sums();
        for step in 0..depth {
            tiles.load::<4>(left.add(step * VECTOR), left_stride);
            tiles.load::<6>(right[0].add(step * LANES * right_stride), right_stride);
            tiles.dot_halves::<0, 4, 6>();
            tiles.load::<7>(right[1].add(step * LANES * right_stride), right_stride);
            tiles.dot_halves::<1, 4, 7>();
            tiles.load::<5>(left.add(LANES * left_stride + step * VECTOR), left_stride);
            tiles.dot_halves::<2, 5, 6>();
            tiles.dot_halves::<3, 5, 7>();
        }
        tiles.store_sums(to, stride);
    }
}

/// Writes the keys and the values of a range that starts at a multiple of 32, with zeros up to the next.
#[inline(always)]
unsafe fn pack<T: Element>(
    [keys, values]: [(*const T, usize); 2],
    range: Range<usize>,
    size: usize,
    [to_keys, to_values]: [*mut f32; 2],
) {
    // SAFETY: the caller's.
    unsafe {
        macro_rules! load {
            ($from:ident, $key:expr, $at:expr) => {
                if $key < range.end {
                    Avx512::load($from.0.add($key * $from.1 + $at))
                } else {
                    Avx512::splat(0.0)
                }
            };
        }
        let end = range.end.next_multiple_of(SIDE);
        for first in (range.start..end).step_by(LANES) {
            for left in (0..size).step_by(SIDE) {
                let mut block = [Avx512::splat(0.0); LANES];
                for (lane, row) in block.iter_mut().enumerate() {
                    *row = narrowed(
                        load!(keys, first + lane, left),
                        load!(keys, first + lane, left + LANES),
                    );
                }
                for (pair, column) in Avx512::transpose(block).into_iter().enumerate() {
                    column.store(to_keys.add((first * size + left * LANES) / 2 + pair * LANES));
                }
            }
        }
        let order: [u16; SIDE] = const {
            let (mut order, mut at) = ([0; SIDE], 0);
            while at < SIDE {
                order[at] = (at / 2 + at % 2 * LANES) as u16;
                at += 1;
            }
            order
        };
        for key in (range.start..end).step_by(2) {
            for left in (0..size).step_by(LANES) {
                let both = _mm512_castps_si512(
                    narrowed(load!(values, key, left), load!(values, key + 1, left)).0,
                );
                let pairs =
                    _mm512_permutexvar_epi16(_mm512_loadu_si512(order.as_ptr().cast()), both);
                _mm512_storeu_si512(to_values.add(key / 2 * size + left).cast(), pairs);
            }
        }
    }
}

/// Turns a query's scores for the keys of `span` into weights, in bf16 and in their place, and gives their sum.
/// `bias` is that of key zero, with its stride.
#[inline(always)]
unsafe fn weigh(
    scores: *mut f32,
    (span, seen): (Range<usize>, Range<usize>),
    bias: Option<(*const f32, isize)>,
) -> f32 {
    let whole = seen.start.next_multiple_of(SIDE)..seen.end / SIDE * SIDE;
    let lanes_at = |first: usize| {
        if whole.contains(&first) {
            [!0; 2]
        } else {
            [first, first + LANES].map(|first| lanes_in(&seen, first))
        }
    };
    // SAFETY: the caller's. The bias is read only for keys that are seen.
    unsafe {
        let (mut most, backwards) = (
            [_mm512_set1_ps(f32::MIN); 2],
            _mm512_set_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15),
        );
        for first in span.clone().step_by(SIDE) {
            for (half, lanes) in lanes_at(first).into_iter().enumerate() {
                let key = first + half * LANES;
                let mut own = Avx512::load(scores.add(key - span.start));
                if let Some((bias, stride)) = bias {
                    let added = match stride {
                        1 => _mm512_maskz_loadu_ps(lanes, bias.wrapping_add(key)),
                        _ => {
                            let mirrored = if lanes == !0 { lanes } else { lanes.reverse_bits() };
                            _mm512_permutexvar_ps(
                                backwards,
                                _mm512_maskz_loadu_ps(mirrored, bias.wrapping_sub(key + LANES - 1)),
                            )
                        }
                    };
                    own = own.add_product(Avx512(added), Avx512::splat(LOG2_E));
                    own.store(scores.add(key - span.start));
                }
                most[half] = _mm512_mask_max_ps(most[half], lanes, own.0, most[half]);
            }
        }
        let (highest, mut total) = (
            _mm512_set1_ps(_mm512_reduce_max_ps(_mm512_max_ps(most[0], most[1]))),
            Avx512::splat(0.0),
        );
        for first in span.clone().step_by(SIDE) {
            let (at, lanes) = (first - span.start, lanes_at(first));
            let low = exp2(_mm512_sub_ps(_mm512_loadu_ps(scores.add(at)), highest), lanes[0]);
            let high =
                exp2(_mm512_sub_ps(_mm512_loadu_ps(scores.add(at + LANES)), highest), lanes[1]);
            total = total.add(low.add(high));
            narrowed(low, high).store(scores.add(at / 2));
        }
        total.sum()
    }
}

#[inline(always)]
unsafe fn attend<T: Element>(
    tiles: &Tiles,
    problem: &Attention<T>,
    share @ Share { text, head, .. }: Share,
    y: Shared<f32>,
) {
    let (geometry, size, ([all_queries, all_keys], first_row)) =
        (problem.geometry, problem.geometry.size, problem.text(text));
    let (lengths, key_head) =
        ((all_queries.len(), all_keys.len()), (text, head / (geometry.heads / geometry.key_heads)));
    let (queries, query_stride) = problem.queries.tokens((text, head), all_queries, size);
    let operands =
        [problem.keys, problem.values].map(|heads| heads.tokens(key_head, all_keys.clone(), size));
    let span_of = |queries: Range<usize>| {
        let seen = geometry.window.keys_of(queries, lengths);
        seen.start / SIDE * SIDE..seen.end
    };
    // An odd number of lines keeps the rows of a tile out of each other's sets in the cache.
    let (padded, width) =
        (lengths.1.next_multiple_of(SIDE), lengths.1.next_multiple_of(SIDE) + LANES);
    let mut scratch = Scratch::for_weights(padded * size + SIDE * (width + size / 2 + SIDE));
    let keys = scratch.floats().as_mut_ptr();
    // SAFETY: `tokens` checked the queries, keys and values, and the scratch space is padded to whole tiles.
    unsafe {
        let (values, scores) = (keys.add(padded * size / 2), keys.add(padded * size));
        let (block, sums) = (scores.add(SIDE * width), scores.add(SIDE * (width + size / 2)));
        pack(operands, span_of(0..lengths.0), size, [keys, values]);
        let unit = Avx512::splat(geometry.scale * LOG2_E);
        for own in share.blocks(lengths.0) {
            for (place, query) in own.clone().enumerate() {
                for left in (0..size).step_by(SIDE) {
                    let from = queries.add(query * query_stride + left);
                    narrowed(Avx512::load(from).mul(unit), Avx512::load(from.add(LANES)).mul(unit))
                        .store(block.add((place * size + left) / 2));
                }
            }
            let (span, mut totals) = (span_of(own.clone()), [0.0; SIDE]);
            for key in span.clone().step_by(SIDE) {
                let halves =
                    [key, key + LANES].map(|key| keys.wrapping_add(key * size / 2).cast_const());
                multiply(
                    tiles,
                    (block, 2 * size),
                    (halves, TILE / LANES),
                    size / SIDE,
                    (scores.add(key - span.start), 4 * width),
                );
            }
            for (place, query) in own.clone().enumerate() {
                let seen = geometry.window.keys_of(query..query + 1, lengths);
                let bias = problem.bias.filter(|_| !seen.is_empty()).map(|bias| {
                    bias.check([text, head, query], seen.clone());
                    (
                        bias.values.as_ptr().wrapping_add(bias.index([text, head, query, 0])),
                        bias.strides[3],
                    )
                });
                totals[place] = weigh(scores.add(place * width), (span.clone(), seen), bias);
            }
            let scales = totals.map(|total| if total == 0.0 { 0.0 } else { 1.0 / total });
            for left in (0..size).step_by(SIDE) {
                let halves = [left, left + LANES]
                    .map(|left| values.wrapping_add(span.start / 2 * size + left).cast_const());
                multiply(
                    tiles,
                    (scores, 4 * width),
                    (halves, 4 * size),
                    span.len().div_ceil(SIDE),
                    (sums, 4 * SIDE),
                );
                for (place, query) in own.clone().enumerate() {
                    let to = y.at(((first_row + query) * geometry.heads + head) * size + left);
                    for at in [0, LANES] {
                        Avx512::load(sums.add(place * SIDE + at))
                            .mul(Avx512::splat(scales[place]))
                            .store(to.add(at));
                    }
                }
            }
        }
    }
}
