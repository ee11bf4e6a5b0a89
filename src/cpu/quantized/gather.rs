//! The kernel that reads only the weights of a token's large inputs, from a matrix that lies by input.
//!
//! Eight inputs at a time sweep along their weights, into whole sums in cache, which are scaled once for each
//! chunk of columns. Here the weights are the unsigned side of the dot product, so that their offset comes out
//! as one number for all outputs.

use super::matrix::Quantized;
use crate::cpu::panels::{GemmArgs, Scratch};
use crate::cpu::simd::bytes::{Bytes, VECTOR, on_bytes};
use crate::cpu::simd::{LANES, Lanes, ROUNDER, prefetch, vectorized};
use crate::cpu::threads::{self, Shared};
use crate::precision::Bits;
use std::ops::Range;

/// More streams at once would get less from memory, and fewer would pass over the sums more often.
const INPUTS: usize = 8;
/// The most columns that share a scale: one bit of a mask for each.
pub(super) const CHUNK: usize = 64;
/// How many lines of each stream the kernel asks for ahead of its reads.
const LOOKAHEAD: usize = 16;
/// The sums of a task's outputs stay in L2. Fewer would cut each input's weights into short runs, past
/// whose ends the processor fetches the weights of inputs that are skipped.
const MOST_OUTPUTS: usize = 16384;

/// The inputs that stay, in whole sweeps for each chunk. Those that only fill one up are zero.
struct Kept {
    rows: Vec<*const u8>,
    levels: Vec<i8>,
    chunks: Vec<Chunk>,
}

struct Chunk {
    sweeps: Range<usize>,
    scale: f32,
    level_sum: i32,
    /// That of the weights' scales.
    group: usize,
}

/// What makes the weights' levels the unsigned side of `B`'s dot product.
#[inline(always)]
pub(super) fn unsigned_offset<B: Bytes>(level_bits: usize) -> i32 {
    if level_bits == 4 { 8 } else { 128 + B::LOWEST_INPUT }
}

/// The scale and the signed levels of the inputs in some columns of a matrix, unless all are zero. What is not finite
/// gives such a scale.
#[inline(always)]
pub(super) fn rounded<B: Bytes>(
    mut values: [f32; CHUNK],
    matrix: &Quantized,
    columns: Range<usize>,
) -> Option<(f32, [i8; CHUNK])> {
    if let Some(scales) = &matrix.scales.inputs {
        values.iter_mut().zip(&scales[columns]).for_each(|(value, scale)| *value *= scale);
    }
    let peak = values.iter().fold(0, |peak, value| value.abs().to_bits().max(peak));
    if peak == 0 {
        return None;
    }
    let highest = if B::SATURATES && matrix.levels.bits == Bits::Eight { 63.0 } else { 127.0 };
    let scale = f32::from_bits(peak) / highest + f32::MIN_POSITIVE;
    let (factor, mut levels) = (1.0 / scale, [0i8; CHUNK]);
    for (level, value) in levels.iter_mut().zip(values) {
        *level = (value * factor + ROUNDER).to_bits() as i8;
    }
    Some((scale, levels))
}

impl Quantized {
    /// Multiplies each token by itself. `stride` is the outputs, padded to whole lines.
    pub(super) fn gather(&self, stride: usize, args: &GemmArgs, threshold: f32) {
        let (blocks, lines) =
            (args.cols.div_ceil(CHUNK), stride * self.levels.bits.count() / 8 / VECTOR);
        // Long runs of an input's weights are what memory likes, so the inputs are divided first.
        let parts = threads::count().min(blocks.div_ceil(2)).min(8);
        let bands = threads::count()
            .div_ceil(parts)
            .min(lines.div_ceil(4))
            .max(stride.div_ceil(MOST_OUTPUTS));
        let mut scratch = Scratch::for_inputs(args.tokens * parts * stride);
        let totals = Shared::new(scratch.floats().as_mut_ptr());
        let share =
            |index: usize, of: usize, count: usize| index * count / of..(index + 1) * count / of;
        threads::run(args.tokens * parts * bands, |task| {
            let (piece, lines) = (task / bands, share(task % bands, bands, lines));
            let (x, own) = (
                &args.x[piece / parts * args.cols..][..args.cols],
                share(piece % parts, parts, blocks),
            );
            let columns = own.start * CHUNK..args.cols.min(own.end * CHUNK);
            let (outputs, totals) = ((lines, args.rows), totals.at(piece * stride));
            // SAFETY: each task has its own lines of its own totals.
            on_bytes!(args.set, B => unsafe {
                let kept = self.kept::<B>(stride, x, columns, threshold);
                match self.levels.bits {
                    Bits::Eight | Bits::Fp8 => self.sweep::<B, 8>(&kept, outputs, totals),
                    Bits::Four => self.sweep::<B, 4>(&kept, outputs, totals),
                }
            });
        });
        // SAFETY: the tasks have filled every part's totals, and are done.
        vectorized!(args.set, V => unsafe {
            for token in 0..args.tokens {
                for row in (0..args.rows).step_by(LANES) {
                    let mut sum = V::splat(0.0);
                    for part in 0..parts {
                        sum = sum.add(V::load(totals.at((token * parts + part) * stride + row)));
                    }
                    args.store(token, row, sum);
                }
            }
        });
    }

    /// Rounds the inputs above the threshold. One that rounds to zero is skipped too.
    #[inline(always)]
    fn kept<B: Bytes>(
        &self,
        stride: usize,
        x: &[f32],
        columns: Range<usize>,
        threshold: f32,
    ) -> Kept {
        let width = self.chunk(B::SATURATES).min(CHUNK);
        let (first_row, row_bytes) =
            (self.levels.address(0), stride * self.levels.bits.count() / 8);
        let most = columns.len().next_multiple_of(width);
        let (mut rows, mut levels) = (vec![first_row; most], vec![0; most]);
        let (mut chunks, mut count) = (Vec::with_capacity(most / width), 0);
        for left in columns.clone().step_by(width) {
            let (own, mut values) = (left..columns.end.min(left + width), [0f32; CHUNK]);
            for (value, input) in values.iter_mut().zip(&x[own.clone()]) {
                // As whole numbers the bits are in the order of the magnitudes, with NaN last.
                *value = if input.abs().to_bits() > threshold.to_bits() { *input } else { 0.0 };
            }
            let Some((scale, rounded)) = rounded::<B>(values, self, own) else { continue };
            let mut mask = 0u64;
            for (at, level) in rounded.iter().enumerate() {
                mask |= u64::from(*level != 0) << at;
            }
            // What is not finite has no levels, and reaches the outputs through its scale.
            mask = if scale.is_finite() { mask } else { 1 };
            let (start, mut row) = (count, first_row);
            while mask != 0 {
                let at = mask.trailing_zeros() as usize;
                row = first_row.wrapping_add((left + at) * row_bytes);
                (rows[count], levels[count]) = (row, rounded[at]);
                (count, mask) = (count + 1, mask & (mask - 1));
            }
            rows[count..count.next_multiple_of(INPUTS)].fill(row);
            count = count.next_multiple_of(INPUTS);
            chunks.push(Chunk {
                sweeps: start / INPUTS..count / INPUTS,
                scale,
                level_sum: rounded.iter().map(|&level| i32::from(level)).sum(),
                group: left / self.scales.group,
            });
        }
        rows.truncate(count);
        Kept { rows, levels, chunks }
    }

    /// Sets the totals of the outputs in some lines.
    #[inline(always)]
    unsafe fn sweep<B: Bytes, const LEVEL_BITS: usize>(
        &self,
        kept: &Kept,
        (lines, outputs): (Range<usize>, usize),
        totals: *mut f32,
    ) {
        let slabs = 4 * 8 / LEVEL_BITS;
        let own = lines.start * slabs..outputs.div_ceil(LANES).min(lines.end * slabs);
        let offset = unsigned_offset::<B>(LEVEL_BITS);
        let (rows, levels) =
            (kept.rows.as_chunks::<INPUTS>().0, kept.levels.as_chunks::<INPUTS>().0);
        let mut scratch = Scratch::for_sums(lines.len() * slabs * LANES);
        let sums = scratch.floats().as_mut_ptr().cast::<u8>();
        let (mut asked, mut asked_line) = (0, lines.start);
        let mut ask = || {
            let Some(rows) = rows.get(asked) else { return };
            rows.iter().for_each(|row| prefetch(row.wrapping_add(asked_line * VECTOR)));
            asked_line += 1;
            if asked_line == lines.end {
                (asked, asked_line) = (asked + 1, lines.start);
            }
        };
        (0..LOOKAHEAD).for_each(|_| ask());
        // SAFETY: the caller's. Each input's weights have these lines.
        unsafe {
            totals.add(own.start * LANES).write_bytes(0, own.len() * LANES);
            for chunk in &kept.chunks {
                for sweep in chunk.sweeps.clone() {
                    let [first, second]: [i32; 2] = bytemuck::cast(levels[sweep]);
                    let (inputs, rows) = ([B::splat(first), B::splat(second)], rows[sweep]);
                    for (place, line) in lines.clone().enumerate() {
                        ask();
                        if sweep == chunk.sweeps.start {
                            for slab in (0..slabs).step_by(2) {
                                prefetch(self.scales.address(line * slabs + slab, chunk.group));
                            }
                        }
                        let mut steps = [[inputs[0]; 4]; 2];
                        for (steps, rows) in steps.iter_mut().zip(rows.as_chunks::<4>().0) {
                            for (step, row) in steps.iter_mut().zip(rows) {
                                *step = B::load(row.add(line * VECTOR));
                            }
                            *steps = B::interleave(*steps);
                        }
                        for slab in 0..slabs {
                            let stored = sums.add((place * slabs + slab) * VECTOR);
                            let mut sum = B::load(stored);
                            for (steps, inputs) in steps.iter().zip(inputs) {
                                let weights = match LEVEL_BITS {
                                    4 => steps[slab % 4].field(slab as u32 / 4 * 4, 15),
                                    _ => steps[slab]
                                        .add_bytes(B::splat(i32::from_ne_bytes([offset as u8; 4]))),
                                };
                                sum = sum.dot(weights, inputs);
                            }
                            sum.store(stored);
                        }
                    }
                }
                let scale = B::Floats::splat(chunk.scale);
                let start = B::Floats::splat((-offset * chunk.level_sum) as f32);
                for (place, slab) in own.clone().enumerate() {
                    let (stored, total) = (sums.add(place * VECTOR), totals.add(slab * LANES));
                    let factor = scale.mul(self.scales.load(slab, chunk.group));
                    let sum = B::load(stored).to_floats().add(start);
                    B::Floats::load(total).add_product(sum, factor).store(total);
                    B::splat(0).store(stored);
                }
                // The sums of the slabs that only fill a line up must not overflow either.
                sums.add(own.len() * VECTOR)
                    .write_bytes(0, (lines.len() * slabs - own.len()) * VECTOR);
            }
        }
    }
}
