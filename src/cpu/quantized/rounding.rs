//! Rounds x to bytes, with a scale and a level that stands for zero. A token whose values are of about one size has
//! one such grid, so that its sums stay whole numbers to the end. Any other has a grid for each chunk of its columns.

use super::values::{Levels, SlabScales};
use crate::cpu::panels::GemmArgs;
use crate::cpu::simd::bytes::Bytes;
use crate::cpu::simd::{LANES, Lanes, ROUNDER, prefetch};
use crate::cpu::threads::Shared;
use crate::precision::Bits;
use std::ops::Range;

/// The sums of longer rows could overflow.
const LONGEST_EVEN_ROW: usize = 1 << 15;
/// A token is even if its span is at most so many of its mean magnitudes, with eight bits and with seven. A Gaussian
/// one has 8 or 9.
const WIDEST_SPAN: [f32; 2] = [20.0, 14.0];
/// The values that wait for their grids, and stay in the first cache meanwhile.
const MOST_WAITING: usize = 4096;

/// An input is `(level + offset) × scale`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Grid {
    pub scale: f32,
    pub offset: f32,
}

impl Grid {
    /// Spreads the levels that `B` allows beside these weights from the lowest value to the highest,
    /// with zero among them. Values that are not finite give such a scale.
    #[inline(always)]
    fn between<B: Bytes>(lowest: f32, highest: f32, weights: Bits) -> Self {
        // An even number puts both ends of a symmetric span on levels, so that the errors of inputs that saturate
        // do not all have one sign. The level that is left takes an end that rounds outwards.
        let steps = if B::SATURATES && weights == Bits::Eight { 126.0 } else { 254.0 };
        let scale = highest * (1.0 / steps) - lowest * (1.0 / steps) + f32::MIN_POSITIVE;
        // Zeros alone, as padding has them, would make the scales' products subnormal, which is many times slower.
        let scale = if highest == lowest { 1e-10 } else { scale };
        // The quarter keeps the lowest value off the tie below level 0, from where it would wrap around.
        let zero = (-lowest * (1.0 / scale) + 0.25 + ROUNDER).to_bits() as u8;
        Self { scale, offset: -((i32::from(zero) + B::LOWEST_INPUT) as f32) }
    }
}

/// Keeps a sum of magnitudes finite.
const SHRINK: f32 = 1.0 / LONGEST_EVEN_ROW as f32;

/// Some neighbouring inputs of a token, and their scales.
#[derive(Clone, Copy)]
struct Values<'a> {
    x: &'a [f32],
    scales: Option<&'a [f32]>,
}

impl Values<'_> {
    #[inline(always)]
    fn part(self, columns: Range<usize>) -> Self {
        Self { x: &self.x[columns.clone()], scales: self.scales.map(|all| &all[columns]) }
    }

    /// Gives `each` every sixteen of the scaled values, with their place. Zeros fill the last sixteen up.
    #[inline(always)]
    unsafe fn visit<V: Lanes>(self, mut each: impl FnMut(usize, V)) {
        let (x, whole) = (self.x.as_ptr(), self.x.len() / LANES * LANES);
        // SAFETY: the caller has `V`'s instruction set, and there is a scale for each value.
        unsafe {
            let mut at = 0;
            while at < whole {
                let values = V::load(x.add(at));
                each(
                    at,
                    if let Some(scales) = self.scales {
                        values.mul(V::load(scales.as_ptr().add(at)))
                    } else {
                        values
                    },
                );
                at += LANES;
            }
            if let count @ 1.. = self.x.len() - whole {
                let values = V::load_first(x.add(at), count);
                each(
                    at,
                    if let Some(scales) = self.scales {
                        values.mul(V::load_first(scales.as_ptr().add(at), count))
                    } else {
                        values
                    },
                );
            }
        }
    }

    /// The lowest and the highest, with zero between them, and the shrunk sums of the magnitudes. The highest is NaN
    /// if a value is not finite.
    #[inline(always)]
    unsafe fn span<V: Lanes>(self) -> ((f32, f32), V) {
        // SAFETY: the caller's.
        unsafe {
            let [mut below, mut above, mut sizes] = [V::splat(0.0); 3];
            self.visit(
                #[inline(always)]
                |_, values: V| {
                    let negated = values.mul(V::splat(-1.0));
                    (below, above) = (negated.max(below), values.max(above));
                    sizes = sizes.add_product(values.max(negated), V::splat(SHRINK));
                },
            );
            ((-below.peak(), above.add_product(sizes, V::splat(0.0)).peak()), sizes)
        }
    }

    /// The lowest and the highest of a whole token, if it is even.
    #[inline(always)]
    unsafe fn span_if_even<B: Bytes>(self, weights: Bits) -> Option<(f32, f32)> {
        // SAFETY: the caller's.
        let ((lowest, highest), sizes) = unsafe { self.span::<B::Floats>() };
        let widest = WIDEST_SPAN[usize::from(B::SATURATES && weights == Bits::Eight)];
        // SAFETY: the caller's.
        let mean = unsafe { sizes.sum() } / self.x.len() as f32;
        ((highest - lowest) * SHRINK <= widest * mean).then_some((lowest, highest))
    }
}

/// How a matrix wants its inputs rounded.
pub struct Rounding<'a> {
    pub chunk: usize,
    /// Whether it gains from tokens with one grid.
    pub takes_even: bool,
    /// Of the weights.
    bits: Bits,
    scales: Option<&'a [f32]>,
}

/// Rounded tokens, one after another.
pub struct RoundedRows {
    /// `[token][stride]`.
    pub levels: Shared<u8>,
    pub stride: usize,
    /// `[token][chunks]`, of which an even token has the first.
    pub grids: Shared<Grid>,
    pub chunks: usize,
    pub are_even: Shared<bool>,
}

/// Values whose spans are known. Their grids are made sixteen at a time, since each has a long chain of latency.
struct Waiting<'a> {
    pieces: [(Values<'a>, *mut u8, *mut Grid); LANES],
    spans: [[f32; LANES]; 2],
    count: usize,
    values: usize,
}

impl Waiting<'_> {
    #[inline(always)]
    unsafe fn round<B: Bytes>(&mut self, weights: Bits, cols: usize) {
        let [mut scales, mut offsets, mut inverses] = [[0.0; LANES]; 3];
        for at in 0..LANES {
            Grid { scale: scales[at], offset: offsets[at] } =
                Grid::between::<B>(self.spans[0][at], self.spans[1][at], weights);
            inverses[at] = 1.0 / scales[at];
        }
        for (at, &(values, levels, grid)) in self.pieces[..self.count].iter().enumerate() {
            // SAFETY: the caller's.
            unsafe {
                *grid = Grid { scale: scales[at], offset: offsets[at] };
                let (inverse, shift) =
                    (B::Floats::splat(inverses[at]), B::Floats::splat(ROUNDER - offsets[at]));
                let coming = values.x.as_ptr().wrapping_add(cols.max(self.values));
                values.visit(
                    #[inline(always)]
                    |at, values| {
                        prefetch(coming.wrapping_add(at));
                        *levels.add(at).cast() = shift.add_product(values, inverse).low_bytes();
                    },
                );
            }
        }
        (self.count, self.values) = (0, 0);
    }
}

impl<'a> Rounding<'a> {
    pub fn new(levels: &Levels, scales: &'a SlabScales, chunk: usize) -> Self {
        let takes_even = scales.groups == 1;
        Self { chunk, takes_even, bits: levels.bits, scales: scales.inputs.as_deref() }
    }

    /// # Safety
    /// `to` has room for these tokens, padded to sixteen columns, and no other task has them. `B`'s instruction set is there.
    #[inline(always)]
    pub unsafe fn round<B: Bytes>(&self, args: &GemmArgs, tokens: Range<usize>, to: &RoundedRows) {
        let (cols, nothing) = (args.cols, Values { x: &[], scales: None });
        let pieces = [(nothing, to.levels.at(0), to.grids.at(0)); LANES];
        let mut waiting = Waiting { pieces, spans: [[0.0; LANES]; 2], count: 0, values: 0 };
        // SAFETY: the caller's.
        unsafe {
            for token in tokens.clone() {
                let all = Values { x: &args.x[token * cols..][..cols], scales: self.scales };
                let even = match self.takes_even && cols <= LONGEST_EVEN_ROW {
                    true => all.span_if_even::<B>(self.bits),
                    false => None,
                };
                *to.are_even.at(token) = even.is_some();
                let (chunk, chunks) =
                    if even.is_some() { (cols, 1) } else { (self.chunk, to.chunks) };
                for index in 0..chunks {
                    let (first, at) = (index * chunk, waiting.count);
                    let values = all.part(first..cols.min(first + chunk));
                    (waiting.spans[0][at], waiting.spans[1][at]) = match even {
                        Some(span) => span,
                        None => values.span::<B::Floats>().0,
                    };
                    let levels = to.levels.at(token * to.stride + first);
                    waiting.pieces[at] = (values, levels, to.grids.at(token * to.chunks + index));
                    (waiting.count, waiting.values) = (at + 1, waiting.values + values.x.len());
                    let is_last = (token + 1, index + 1) == (tokens.end, chunks);
                    if waiting.count == LANES || waiting.values >= MOST_WAITING || is_last {
                        waiting.round::<B>(self.bits, cols);
                    }
                }
            }
        }
    }
}
