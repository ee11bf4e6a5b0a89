//! The kernel on AVX-512's dot products of integers. Queries and keys get the bits that their sum has room for, about
//! 13, and values and weights get 8. Each token has a scale of its own, and the softmax is in f32.
//!
//! ```text
//! scores [keys][16 queries]  =  keys   [keys][size / 2][2]  x queries [size / 2][16 queries][2]
//! sums   [size][16 queries]  =  values [keys / 4][size][4]  x weights [keys / 4][16 queries][4]
//! ```
//!
//! Queries lie in the lanes, so the softmax never reduces a vector. A task rounds one head's keys and values, and takes
//! its queries past them, one or two vectors at a time.
//!
//! SAFETY, for every block here: `run`'s contract gives the instructions, `Heads::tokens` checks the operands, and the
//! scratch space is padded to whole vectors of tokens.
#![allow(unsafe_op_in_unsafe_fn)]

mod softmax;
mod tokens;

use super::operands::Attention;
use super::rounded::{SIDE, Share, in_shares, is_roundable};
use crate::cpu::panels::Scratch;
use crate::cpu::simd::{LANES, Lanes, avx512::Avx512, bytes::avx512::with_vnni, identity};
use crate::cpu::threads::Shared;
use crate::element::Element;
use softmax::{Queries, weigh};
use std::arch::x86_64::*;
use std::f32::consts::LOG2_E;
use std::ops::Range;
use tokens::{Tokens, low_bytes};

/// The keys whose weights share a scale. Their scores stay in the first cache.
const BLOCK: usize = 128;
/// The keys or channels of one product. For two vectors of queries, their sums cover the instruction's latency.
const ROWS: usize = 8;

/// Whether it takes this problem, for which one load must find a key's bias for sixteen queries.
pub fn suits<T>(problem: &Attention<T>) -> bool {
    is_roundable(problem) && problem.bias.is_none_or(|bias| matches!(bias.strides[2], 0 | 1))
}

/// # Safety
/// The problem suits, the processor has VNNI, and `y` has room for the result.
pub unsafe fn run<T: Element>(problem: &Attention<T>, y: Shared<f32>) {
    in_shares(problem, |share| {
        with_vnni(identity(
            #[inline(always)]
            || attend(problem, share, y),
        ))
    });
}

/// For each of `ROWS`, the sum over some steps of the dot products of its word with `N` vectors: of pairs, or else of
/// four bytes. The words come with the strides between rows and between steps.
#[inline(always)]
unsafe fn product<const N: usize, const OF_PAIRS: bool>(
    vectors: *const [__m512i; N],
    (words, [row_stride, step_stride]): (*const i32, [usize; 2]),
    steps: usize,
) -> [[__m512i; N]; ROWS] {
    let mut sums = [[_mm512_setzero_si512(); N]; ROWS];
    for step in 0..steps {
        let vectors = *vectors.add(step);
        for (row, sums) in sums.iter_mut().enumerate() {
            let word = _mm512_set1_epi32(*words.add(row * row_stride + step * step_stride));
            for (sum, vector) in sums.iter_mut().zip(vectors) {
                *sum = match OF_PAIRS {
                    true => _mm512_dpwssd_epi32(*sum, vector, word),
                    false => _mm512_dpbusd_epi32(*sum, vector, word),
                };
            }
        }
    }
    sums
}

/// A head's rounded keys and values, and the scratch space of the queries that pass them.
struct Head {
    size: usize,
    /// The highest level of a query or a key, with which no score overflows.
    top: f32,
    /// Between queries, and between keys.
    bias_strides: Option<[isize; 2]>,
    keys: *mut i32,
    values: *mut i32,
    key_scales: *mut f32,
    value_scales: *mut f32,
    queries: *mut Avx512,
    scores: *mut Avx512,
    totals: *mut Avx512,
}

impl Head {
    /// Rounds the keys and the values of a range that starts at a multiple of 16.
    #[inline(always)]
    unsafe fn pack<T: Element>(&self, [keys, values]: [(*const T, usize); 2], range: Range<usize>) {
        let size = self.size;
        for first in range.clone().step_by(LANES) {
            let keys = Tokens::new(keys, first..range.end, size, self.top);
            let values = Tokens::new(values, first..range.end, size, 127.0);
            keys.scales.store(self.key_scales.add(first));
            values.scales.store(self.value_scales.add(first));
            for left in (0..size).step_by(SIDE) {
                for place in 0..LANES {
                    let to = self.keys.add(((first + place) * size + left) / 2);
                    keys.pairs(place, left).store(to.cast());
                }
            }
            for left in (0..size).step_by(LANES) {
                for place in (0..LANES).step_by(4) {
                    let mut four = [_mm512_setzero_si512(); 4];
                    for (next, levels) in four.iter_mut().enumerate() {
                        *levels = values.levels(place + next, left);
                    }
                    *self.values.add((first + place) / 4 * size + left).cast() = low_bytes(four);
                }
            }
        }
    }

    /// Writes the scores of some keys, and gives the highest so far. All the queries see the `common` keys.
    #[inline(always)]
    unsafe fn score<const N: usize>(
        &self,
        queries: &[Queries; N],
        keys: Range<usize>,
        common: Range<usize>,
    ) -> [Avx512; N] {
        let (pairs, mut highest) = (self.size / 2, queries.map(|own| own.highest));
        for first in keys.clone().step_by(ROWS) {
            let words = (self.keys.add(first * pairs).cast_const(), [pairs, 1]);
            let sums = product::<N, true>(self.queries.cast(), words, pairs);
            let to = self.scores.add((first - keys.start) * N);
            macro_rules! store {
                ($own:ident, $key:ident, $scores:ident => $result:expr) => {
                    for (row, sums) in sums.iter().enumerate() {
                        let $key = first + row;
                        let scale = Avx512::splat(*self.key_scales.add($key));
                        for (n, $own) in queries.iter().enumerate() {
                            let $scores =
                                Avx512(_mm512_cvtepi32_ps(sums[n])).mul(scale).mul($own.scales);
                            let scores = $result;
                            (*to.add(row * N + n), highest[n]) = (scores, scores.max(highest[n]));
                        }
                    }
                };
            }
            match (common.start <= first && first + ROWS <= common.end, self.bias_strides) {
                (true, None) => store!(own, key, scores => scores),
                (true, Some([1, along])) => {
                    store!(own, key, scores => own.biased(scores, (key, own.lanes), [1, along]))
                }
                (_, None) => store!(own, key, scores => own.masked(scores, key, None)),
                (_, strides) => store!(own, key, scores => own.masked(scores, key, strides)),
            }
        }
        highest
    }

    /// Adds the weighted values of some keys to the totals.
    #[inline(always)]
    unsafe fn add_values<const N: usize>(
        &self,
        keys: Range<usize>,
        [decays, scales]: [[Avx512; N]; 2],
    ) {
        for left in (0..self.size).step_by(ROWS) {
            let words = self.values.add(keys.start / 4 * self.size + left).cast_const();
            let sums =
                product::<N, false>(self.scores.cast(), (words, [1, self.size]), keys.len() / 4);
            for (row, sums) in sums.into_iter().enumerate() {
                for n in 0..N {
                    let total = self.totals.add((left + row) * N + n);
                    let sum = Avx512(_mm512_cvtepi32_ps(sums[n]));
                    *total = (*total).mul(decays[n]).add_product(sum, scales[n]);
                }
            }
        }
    }

    /// Stores the results of the queries `own`, which fill `N` vectors, the last perhaps in part.
    #[inline(always)]
    unsafe fn pass<T: Element, const N: usize>(
        &self,
        problem: &Attention<T>,
        (Share { text, head, .. }, own): (Share, Range<usize>),
        y: Shared<f32>,
    ) {
        let (geometry, size, ([all_queries, all_keys], first_row)) =
            (problem.geometry, self.size, problem.text(text));
        let lengths = (all_queries.len(), all_keys.len());
        let keys_of = |query: usize| geometry.window.keys_of(query..query + 1, lengths);
        let (source, zeros) =
            (problem.queries.tokens((text, head), all_queries, size), Avx512::splat(0.0));
        let (highest, seen) = (Avx512::splat(f32::MIN), [[0; LANES]; 2]);
        let mut queries = [Queries {
            scales: zeros,
            lanes: 0,
            seen,
            bias: std::ptr::null(),
            highest,
            total: zeros,
        }; N];
        for (n, sixteen) in queries.iter_mut().enumerate() {
            let first = own.start + n * LANES;
            let tokens = Tokens::new(source, first..own.end, size, self.top);
            sixteen.scales = tokens.scales.mul(Avx512::splat(geometry.scale * LOG2_E));
            for left in (0..size).step_by(SIDE) {
                let mut rows = [zeros; LANES];
                for (place, row) in rows.iter_mut().enumerate() {
                    *row = tokens.pairs(place, left);
                }
                for (pair, column) in Avx512::transpose(rows).into_iter().enumerate() {
                    *self.queries.add((left / 2 + pair) * N + n) = column;
                }
            }
            for (lane, query) in (first..own.end).take(LANES).enumerate() {
                let seen = keys_of(query);
                sixteen.lanes |= 1 << lane;
                (sixteen.seen[0][lane], sixteen.seen[1][lane]) =
                    (seen.start as u32, seen.end as u32);
                if let Some(bias) = problem.bias {
                    bias.check([text, head, query], seen);
                }
            }
            if let Some(bias) = problem.bias {
                sixteen.bias =
                    bias.values.as_ptr().wrapping_add(bias.index([text, head, first, 0]));
            }
        }
        std::slice::from_raw_parts_mut(self.totals, size * N).fill(zeros);

        let common = keys_of(own.end - 1).start..keys_of(own.start).end;
        let span = geometry.window.keys_of(own.clone(), lengths);
        let span = span.start / ROWS * ROWS..span.end.next_multiple_of(ROWS);
        for first in span.clone().step_by(BLOCK) {
            let keys = first..span.end.min(first + BLOCK);
            let highest = self.score(&queries, keys.clone(), common.clone());
            let scales = std::slice::from_raw_parts(self.value_scales.add(first), keys.len());
            self.add_values(keys, weigh(&mut queries, (self.scores, scales), highest));
        }

        for (n, Queries { total, .. }) in queries.into_iter().enumerate() {
            let any = _mm512_cmpneq_ps_mask(total.0, zeros.0);
            let inverses = Avx512(_mm512_maskz_div_ps(any, _mm512_set1_ps(1.0), total.0));
            for left in (0..size).step_by(LANES) {
                let mut columns = [zeros; LANES];
                for (channel, column) in columns.iter_mut().enumerate() {
                    *column = (*self.totals.add((left + channel) * N + n)).mul(inverses);
                }
                for (query, row) in own.clone().skip(n * LANES).zip(Avx512::transpose(columns)) {
                    row.store(y.at(((first_row + query) * geometry.heads + head) * size + left));
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn attend<T: Element>(problem: &Attention<T>, share: Share, y: Shared<f32>) {
    let (geometry, size, ([queries, keys], _)) =
        (problem.geometry, problem.geometry.size, problem.text(share.text));
    let key_head = (share.text, share.head / (geometry.heads / geometry.key_heads));
    let operands =
        [problem.keys, problem.values].map(|heads| heads.tokens(key_head, keys.clone(), size));
    let padded = keys.len().next_multiple_of(LANES);
    let sizes = [
        padded * size / 2,
        padded * size / 4,
        padded,
        padded,
        SIDE * size / 2,
        SIDE * BLOCK,
        SIDE * size,
    ];
    let mut scratch = Scratch::for_weights(sizes.iter().sum());
    let mut next = scratch.floats().as_mut_ptr();
    let parts = sizes.map(|size| {
        next = next.add(size);
        next.sub(size)
    });
    let head = Head {
        size,
        top: (i32::MAX as usize / size).isqrt() as f32,
        bias_strides: problem.bias.map(|bias| [bias.strides[2], bias.strides[3]]),
        keys: parts[0].cast(),
        values: parts[1].cast(),
        key_scales: parts[2],
        value_scales: parts[3],
        queries: parts[4].cast(),
        scores: parts[5].cast(),
        totals: parts[6].cast(),
    };
    let seen = geometry.window.keys_of(0..queries.len(), (queries.len(), keys.len()));
    head.pack(operands, seen.start / LANES * LANES..seen.end);
    for own in share.blocks(queries.len()) {
        match own.len() {
            ..=LANES => head.pass::<T, 1>(problem, (share, own), y),
            _ => head.pass::<T, 2>(problem, (share, own), y),
        }
    }
}
