//! The kernel on AVX-512's dot products of integers. Queries and keys are rounded to 12 bits or more, and values and
//! weights to 8, each token with a scale of its own. The softmax is in f32.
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

use super::operands::Attention;
use super::rounded::{SIDE, Share, exp2, in_shares, is_roundable};
use crate::cpu::panels::Scratch;
use crate::cpu::simd::{LANES, Lanes, ROUNDER, avx512::Avx512, bytes::avx512::with_vnni, identity};
use crate::cpu::threads::Shared;
use crate::element::Element;
use std::arch::x86_64::*;
use std::f32::consts::LOG2_E;
use std::ops::Range;

/// The keys whose weights share a scale. Their scores stay in the first cache.
const BLOCK: usize = 128;
/// The keys or channels of one product. For two vectors of queries, their sums cover the instruction's latency.
const ROWS: usize = 8;
/// Gives a token of zeros a scale that has an inverse.
const LEAST_PEAK: f32 = 1e-15;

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

/// The larger magnitude of each lane, or NaN. As whole numbers the bits are in that order.
#[inline(always)]
unsafe fn larger(magnitudes: Avx512, values: Avx512) -> Avx512 {
    let [a, b] = [_mm512_castps_si512(magnitudes.0), _mm512_castps_si512(_mm512_abs_ps(values.0))];
    Avx512(_mm512_castsi512_ps(_mm512_max_epu32(a, b)))
}

/// Lanes whose low bits are the nearest whole numbers to `values × factor`.
#[inline(always)]
unsafe fn levels(values: Avx512, factor: Avx512) -> __m512i {
    _mm512_castps_si512(Avx512::splat(ROUNDER).add_product(values, factor).0)
}

/// Each lane holds the low bytes of that lane of the four.
#[inline(always)]
unsafe fn low_bytes(four: [__m512i; 4]) -> __m512i {
    let lowest = _mm512_set4_epi32(0x0c0c_0c0c, 0x0808_0808, 0x0404_0404, 0);
    let mut bytes = four[0];
    for (place, &next) in four.iter().enumerate().skip(1) {
        bytes = _mm512_mask_shuffle_epi8(bytes, 0x1111_1111_1111_1111 << place, next, lowest);
    }
    bytes
}

/// Sixteen tokens of one head, ready to be rounded. Those past the text's end repeat its last.
struct Tokens<T> {
    starts: [*const T; LANES],
    scales: Avx512,
    inverses: [f32; LANES],
}

impl<T: Element> Tokens<T> {
    /// Each one's largest magnitude becomes the level `top`.
    #[inline(always)]
    unsafe fn new(
        (start, stride): (*const T, usize),
        tokens: Range<usize>,
        size: usize,
        top: f32,
    ) -> Self {
        let (mut starts, mut peaks) = ([start; LANES], [Avx512::splat(0.0); LANES]);
        for (place, (own, peak)) in starts.iter_mut().zip(&mut peaks).enumerate() {
            *own = start.add((tokens.start + place).min(tokens.end - 1) * stride);
            for left in (0..size).step_by(SIDE) {
                *peak = larger(
                    larger(*peak, Avx512::load(own.add(left))),
                    Avx512::load(own.add(left + LANES)),
                );
            }
        }
        let mut peak = Avx512::splat(LEAST_PEAK);
        for column in Avx512::transpose(peaks) {
            peak = larger(peak, column);
        }
        let inverses = Avx512(_mm512_div_ps(_mm512_set1_ps(top), peak.0)).to_array();
        Self { starts, scales: peak.mul(Avx512::splat(1.0 / top)), inverses }
    }

    #[inline(always)]
    unsafe fn levels(&self, place: usize, left: usize) -> __m512i {
        levels(Avx512::load(self.starts[place].add(left)), Avx512::splat(self.inverses[place]))
    }

    /// Thirty-two channels of a token in 16 bits each. A lane has two that lie sixteen apart.
    #[inline(always)]
    unsafe fn pairs(&self, place: usize, left: usize) -> Avx512 {
        let high = _mm512_slli_epi32::<16>(self.levels(place, left + LANES));
        let both = _mm512_mask_blend_epi16(0xaaaa_aaaa, self.levels(place, left), high);
        Avx512(_mm512_castsi512_ps(both))
    }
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

/// Sixteen queries, and their softmax so far.
#[derive(Clone, Copy)]
struct Queries {
    /// Turns a product with a key into a power of two.
    scales: Avx512,
    /// The lanes that hold one.
    lanes: u16,
    /// For each, the first key that it sees, and the one after its last.
    seen: [[u32; LANES]; 2],
    /// Where the bias of the first query and key zero would be.
    bias: *const f32,
    /// A whole number that no score is above, so that a change of it scales the sums exactly.
    highest: Avx512,
    total: Avx512,
}

impl Queries {
    /// Adds the bias of some lanes to a key's scores. The strides are between queries and between keys.
    #[inline(always)]
    unsafe fn biased(
        &self,
        scores: Avx512,
        (key, lanes): (usize, u16),
        [across, along]: [isize; 2],
    ) -> Avx512 {
        let own = self.bias.wrapping_offset(key as isize * along);
        let added = match across {
            0 if lanes != 0 => _mm512_set1_ps(*own),
            _ => _mm512_maskz_loadu_ps(lanes, own),
        };
        scores.add_product(Avx512(added), Avx512::splat(LOG2_E))
    }

    /// Adds any bias to a key's scores, and hides it from the queries that do not see it.
    #[inline(always)]
    unsafe fn masked(&self, scores: Avx512, key: usize, strides: Option<[isize; 2]>) -> Avx512 {
        let (own, [starts, ends]) = (_mm512_set1_epi32(key as i32), &self.seen);
        let lanes = _mm512_cmpge_epu32_mask(own, _mm512_loadu_si512(starts.as_ptr().cast()))
            & _mm512_cmplt_epu32_mask(own, _mm512_loadu_si512(ends.as_ptr().cast()));
        let scores = match strides {
            Some(strides) => self.biased(scores, (key, lanes), strides),
            None => scores,
        };
        Avx512(_mm512_mask_mov_ps(_mm512_set1_ps(f32::NEG_INFINITY), lanes, scores.0))
    }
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

    /// Turns the scores into weights of 8 bits, in their place. It gives what the earlier totals are multiplied by, and
    /// the scale of these weights.
    ///
    /// A weight includes the scale of its value. Its level is a difference of rounded running sums, so that many
    /// small weights are not lost beside a large one.
    #[inline(always)]
    unsafe fn weigh<const N: usize>(
        &self,
        queries: &mut [Queries; N],
        keys: Range<usize>,
        mut highest: [Avx512; N],
    ) -> [[Avx512; N]; 2] {
        let [mut decays, mut totals, mut running, mut factors] = [[Avx512::splat(0.0); N]; 4];
        let mut peaks = [Avx512::splat(1e-30); N];
        for most in &mut highest {
            most.0 = _mm512_roundscale_ps::<{ _MM_FROUND_TO_POS_INF }>(most.0);
        }
        for (place, key) in keys.clone().enumerate() {
            let scale = Avx512::splat(*self.value_scales.add(key));
            for n in 0..N {
                let at = self.scores.add(place * N + n);
                let power = exp2(_mm512_sub_ps((*at).0, highest[n].0), !0);
                let weight = power.mul(scale);
                (totals[n], peaks[n]) = (totals[n].add(power), weight.max(peaks[n]));
                running[n] = running[n].add(weight);
                *at = running[n];
            }
        }
        for (n, own) in queries.iter_mut().enumerate() {
            let fall = _mm512_sub_ps(own.highest.0, highest[n].0);
            decays[n] = Avx512(_mm512_scalef_ps(_mm512_set1_ps(1.0), fall));
            (own.highest, own.total) = (highest[n], totals[n].add_product(own.total, decays[n]));
        }
        // Rounding both ends of a difference may add one to it.
        const TOP: f32 = 254.0;
        for n in 0..N {
            factors[n] = Avx512(_mm512_div_ps(_mm512_set1_ps(TOP), peaks[n].0));
            // A value that is not finite leaves its mark on the running sum alone.
            peaks[n] = peaks[n].mul(Avx512::splat(1.0 / TOP));
            peaks[n] = peaks[n].add_product(running[n], Avx512::splat(0.0));
        }
        let mut before = [_mm512_setzero_si512(); N];
        for step in 0..keys.len() / 4 {
            for n in 0..N {
                let mut four = [_mm512_setzero_si512(); 4];
                for (next, level) in four.iter_mut().enumerate() {
                    let sum = levels(*self.scores.add((4 * step + next) * N + n), factors[n]);
                    (*level, before[n]) = (_mm512_sub_epi32(sum, before[n]), sum);
                }
                *self.scores.add(step * N + n).cast() = low_bytes(four);
            }
        }
        [decays, peaks]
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
            self.add_values(keys.clone(), self.weigh(&mut queries, keys, highest));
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
