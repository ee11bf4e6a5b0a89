//! The structure for a product of which only some outputs are wanted, and the kernel that reads their rows alone.
//!
//! ```text
//! levels  [row, padded to 16][block][vector][16 lanes][4 inputs]
//! scales  [row][block][16 lanes]   of int4, beside those by slab
//! ```
//!
//! A block has 16 chunks of 64 inputs, or at a row's end 8, 4, 2 or 1, and as many vectors. Each lane keeps to one chunk, so
//! its sum stays a whole number to the block's end. As in `gather`, the weights are the unsigned side of the dot product.

use super::gather::{CHUNK, rounded, unsigned_offset};
use super::matrix::Quantized;
use super::values::{Levels, lines, nibbles};
use crate::cpu::panels::Line;
use crate::cpu::simd::bytes::{Bytes, VECTOR, on_bytes};
use crate::cpu::simd::{InstructionSet, LANES, Lanes, prefetch};
use crate::cpu::threads::{self, Shared};
use crate::element::{Float, with_element};
use crate::format::{Band, Order, Rounded, visit_bits};
use crate::precision::Bits;
use rayon::prelude::*;
use std::ops::Range;

/// How many bytes the kernel asks for ahead of its reads. The processor cannot guess the next row.
const LOOKAHEAD: usize = 3072;
/// The wanted rows are cut into so many runs, which take turns. That keeps more of memory busy.
const STREAMS: usize = 4;

#[derive(Clone)]
pub struct ByOutput {
    /// The vectors of each block.
    blocks: Vec<Range<usize>>,
    /// For each lane of a row's vectors, which four of its inputs it has.
    steps: Vec<u32>,
    float: Float,
    scales: Vec<u32>,
}

/// One token, laid out as a row is.
struct Token {
    levels: Vec<Line>,
    /// For each block: its lanes' scales, and what takes the weights' offset out of their sums.
    blocks: Vec<[Line; 2]>,
}

impl ByOutput {
    /// With the stream of levels.
    pub fn new(matrix: &Rounded) -> (Self, Vec<i8>) {
        assert!(matrix.scales().group.is_multiple_of(Order::GROUP_UNIT));
        let (rows, cols) = matrix.dims();
        let (vectors, mut blocks) =
            (cols.div_ceil(CHUNK).next_multiple_of(8 / matrix.bits().count()), Vec::new());
        let mut steps = Vec::with_capacity(vectors * LANES);
        while steps.len() < vectors * LANES {
            let first = steps.len() / LANES;
            let size = 1 << (vectors - first).min(LANES).ilog2();
            steps.extend(
                (0..size * LANES).map(|at| (first * LANES + at % LANES * size + at / LANES) as u32),
            );
            blocks.push(first..first + size);
        }
        let mut stream = vec![0; rows.next_multiple_of(LANES) * vectors * VECTOR];
        stream.par_chunks_mut(vectors * VECTOR).zip(matrix.levels().par_chunks(cols)).for_each(
            |(to, row)| {
                for (to, &step) in to.as_chunks_mut::<4>().0.iter_mut().zip(&steps) {
                    *to = std::array::from_fn(|at| {
                        row.get(4 * step as usize + at).copied().unwrap_or(0)
                    });
                }
            },
        );
        let columns = Vec::from_iter(
            blocks
                .iter()
                .flat_map(|block| &steps[block.start * LANES..][..LANES])
                .map(|&step| 4 * step as usize),
        );
        let of_row = |row: usize| columns.iter().map(move |&column| matrix.scale(row, column));
        let scaled_rows = if matrix.bits() == Bits::Four { rows } else { 0 };
        let scales: Vec<_> = (0..scaled_rows).into_par_iter().flat_map_iter(of_row).collect();
        let float = Float::narrowest(&scales);
        (
            Self {
                blocks,
                steps,
                float,
                scales: bytemuck::pod_collect_to_vec(&float.to_bytes(&scales)),
            },
            stream,
        )
    }

    /// The levels of a row, with its padding.
    #[inline(always)]
    pub fn stride(&self) -> usize {
        4 * self.steps.len()
    }

    pub fn size_in_bytes(&self) -> usize {
        size_of_val(&self.steps[..]) + size_of_val(&self.scales[..])
    }

    pub fn unpack(&self, levels: &Levels, slab: usize, band: &mut Band) {
        for (row, place) in
            (0..LANES).flat_map(|row| (0..self.stride()).map(move |place| (row, place)))
        {
            let column = 4 * self.steps[place / 4] as usize + place % 4;
            band.set(row, column, levels.at((slab * LANES + row) * self.stride() + place));
        }
    }

    /// Writes so many dense steps of a slab. Each is one lane of its sixteen rows.
    ///
    /// # Safety
    /// The slab exists, `to` has room, and `B`'s instruction set is there.
    #[inline(always)]
    pub unsafe fn transpose<B: Bytes>(
        &self,
        levels: &Levels,
        slab: usize,
        steps: usize,
        to: *mut u8,
    ) {
        let (row_bytes, halves) =
            (self.stride() * levels.bits.count() / 8, 8 / levels.bits.count());
        for (line, places) in self.steps.chunks(halves * LANES).enumerate() {
            let top = levels.address(slab * LANES * self.stride()).wrapping_add(line * VECTOR);
            // SAFETY: the caller's. The floats are only moved, so their bits stay.
            unsafe {
                let mut rows = [B::Floats::splat(0.0); LANES];
                for (row, words) in rows.iter_mut().enumerate() {
                    *words = B::Floats::load(top.add(row * row_bytes).cast::<f32>());
                }
                for (lane, words) in B::Floats::transpose(rows).into_iter().enumerate() {
                    let words = B::load(words.to_array().as_ptr().cast());
                    for half in 0..halves {
                        let step = places[half * LANES + lane] as usize;
                        if step < steps {
                            if halves == 2 { nibbles(words, half) } else { words }
                                .store(to.add(step * VECTOR));
                        }
                    }
                }
            }
        }
    }

    /// Multiplies each of `factors` that is not zero by its row's product with the token `x`.
    pub fn scale_by_rows(&self, matrix: &Quantized, x: &[f32], factors: &mut [f32]) {
        let (set, rows) = (InstructionSet::current(), factors.len());
        // SAFETY: the set is the one that was detected.
        let token = on_bytes!(set, B => unsafe { self.token::<B>(matrix, x) });
        let height = match threads::count() {
            1 => rows,
            _ => threads::items_per_task(rows, self.stride() / LANES),
        };
        let all = Shared::new(factors.as_mut_ptr());
        threads::run(rows.div_ceil(height), |task| {
            let first = task * height;
            // SAFETY: each task has factors of its own.
            on_bytes!(set, B => unsafe {
                let own = std::slice::from_raw_parts_mut(all.at(first), height.min(rows - first));
                match matrix.levels.bits {
                    Bits::Eight | Bits::Fp8 => self.wanted_rows::<B, 8>(matrix, &token, first, own),
                    Bits::Four => self.wanted_rows::<B, 4>(matrix, &token, first, own),
                }
            });
        });
    }

    /// # Safety
    /// `B`'s instruction set is there.
    #[inline(always)]
    unsafe fn token<B: Bytes>(&self, matrix: &Quantized, x: &[f32]) -> Token {
        let offset = unsigned_offset::<B>(matrix.levels.bits.count());
        let mut token = Token {
            levels: lines(self.steps.len() / LANES),
            blocks: Vec::with_capacity(self.blocks.len()),
        };
        for block in &self.blocks {
            let (mut scales, mut levels) = ([0.0; LANES], [[0i8; CHUNK]; LANES]);
            for (at, chunk) in block.clone().enumerate() {
                let (own, mut values) =
                    (x.len().min(chunk * CHUNK)..x.len().min((chunk + 1) * CHUNK), [0f32; CHUNK]);
                values[..own.len()].copy_from_slice(&x[own.clone()]);
                (scales[at], levels[at]) =
                    rounded::<B>(values, matrix, own).unwrap_or((0.0, [0; CHUNK]));
            }
            let (from, size) = (levels.as_flattened().as_chunks::<4>().0, block.len());
            // SAFETY: the caller's.
            unsafe {
                let mut sums = B::splat(0);
                for (vector, line) in token.levels[block.clone()].iter_mut().enumerate() {
                    *line = bytemuck::cast::<[[i8; 4]; LANES], _>(std::array::from_fn(|lane| {
                        from[lane * size + vector]
                    }));
                    sums = sums.dot(
                        B::splat(i32::from_ne_bytes([offset as u8; 4])),
                        B::load(line.0.as_ptr().cast()),
                    );
                }
                let starts = sums.to_floats().mul(B::Floats::splat(-1.0)).to_array();
                token.blocks.push([
                    Line(std::array::from_fn(|lane| scales[lane * size / LANES])),
                    Line(starts),
                ]);
            }
        }
        token
    }

    /// # Safety
    /// The factors are those of rows from `first`, and `B`'s instruction set is there.
    #[inline(always)]
    unsafe fn wanted_rows<B: Bytes, const LEVEL_BITS: usize>(
        &self,
        matrix: &Quantized,
        token: &Token,
        first: usize,
        factors: &mut [f32],
    ) {
        let (halves, row_bytes) = (8 / LEVEL_BITS, self.stride() * LEVEL_BITS / 8);
        let mut rising = Vec::with_capacity(factors.len());
        let mask_of = |factors: &[f32]| {
            factors
                .iter()
                .enumerate()
                .fold(0, |mask, (at, &factor)| mask | u64::from(factor != 0.0) << at)
        };
        visit_bits(factors.chunks(64).map(mask_of), |row| rising.push(first + row));
        let Some(last) = rising.len().checked_sub(1) else { return };
        let length = rising.len().div_ceil(STREAMS);
        let place = |turn: usize| turn % STREAMS * length + turn / STREAMS;
        let levels_of = |row: usize| matrix.levels.address(0).wrapping_add(row * row_bytes);
        let scale_bytes = self.blocks.len() * LANES * self.float.bytes();
        let scales_of =
            |row: usize| self.scales.as_ptr().cast::<u8>().wrapping_add(row * scale_bytes);
        let distance = LOOKAHEAD.div_ceil(row_bytes);
        for row in (0..distance).map(|turn| rising[place(turn).min(last)]) {
            prefetch(scales_of(row));
            (0..row_bytes).step_by(VECTOR).for_each(|at| prefetch(levels_of(row).wrapping_add(at)));
        }
        for turn in 0..STREAMS * length {
            let Some(&row) = rising.get(place(turn)) else { continue };
            let next = rising[place(turn + distance).min(last)];
            let (levels, ahead, inputs) =
                (levels_of(row), levels_of(next), token.levels.as_ptr().cast::<u8>());
            // SAFETY: the caller's. The row and the token have the vectors of all blocks.
            unsafe {
                let offset =
                    B::splat(i32::from_ne_bytes([unsigned_offset::<B>(LEVEL_BITS) as u8; 4]));
                let mut total = B::Floats::splat(0.0);
                for (index, (block, [steps, starts])) in
                    self.blocks.iter().zip(&token.blocks).enumerate()
                {
                    let (mut low, mut high) = (B::splat(0), B::splat(0));
                    for line in block.start / halves..block.end / halves {
                        prefetch(ahead.wrapping_add(line * VECTOR));
                        let (stored, inputs) = (
                            B::load(levels.add(line * VECTOR)),
                            inputs.add(line * halves * VECTOR),
                        );
                        if LEVEL_BITS == 4 {
                            low = low.dot(stored.field(0, 15), B::load(inputs));
                            high = high.dot(stored.field(4, 15), B::load(inputs.add(VECTOR)));
                        } else {
                            (low, high) =
                                (high, low.dot(stored.add_bytes(offset), B::load(inputs)));
                        }
                    }
                    let mut steps = B::Floats::load(steps.0.as_ptr());
                    if LEVEL_BITS == 4 {
                        prefetch(scales_of(next).wrapping_add(index * LANES * self.float.bytes()));
                        steps = steps.mul(with_element!(self.float, T => B::Floats::load(scales_of(row).cast::<T>().add(index * LANES))));
                    }
                    total = total.add_product(
                        low.to_floats()
                            .add(high.to_floats())
                            .add(B::Floats::load(starts.0.as_ptr())),
                        steps,
                    );
                }
                factors[row - first] *=
                    total.sum() * if LEVEL_BITS == 4 { 1.0 } else { matrix.scales.at(row, 0) };
            }
        }
    }
}
