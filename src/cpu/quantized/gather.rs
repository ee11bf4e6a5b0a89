//! The kernel that reads only the weights of a token's large inputs, from a matrix that lies by input.
//!
//! Eight inputs at a time get a scale, and sweep along their weights into totals in cache. Here the weights
//! are the unsigned side of the dot product, so that their offset comes out as one number for all outputs.

use super::matrix::Quantized;
use super::values::BLOCK;
use crate::cpu::panels::{GemmArgs, Scratch};
use crate::cpu::simd::bytes::{Bytes, VECTOR, on_bytes};
use crate::cpu::simd::{LANES, Lanes, prefetch, vectorized};
use crate::cpu::threads::{self, Shared};
use crate::precision::Bits;
use std::ops::Range;

/// More streams at once would get less from memory, and fewer would pass over the totals more often.
const INPUTS: usize = 8;
/// How many lines ahead of its reads the kernel asks for memory.
const LOOKAHEAD: usize = 8;
/// The totals of a task's outputs stay in L2. Fewer would cut each input's weights into short runs, past
/// whose ends the processor fetches the weights of inputs that are skipped.
const MOST_OUTPUTS: usize = 16384;

/// Inputs that stay, and share their weights' scales. Those that only fill it up are zero.
struct Sweep {
    rows: [*const u8; INPUTS],
    levels: [i8; INPUTS],
    scale: f32,
    group: usize,
}

impl Quantized {
    /// Multiplies each token by itself. `stride` is the outputs, padded to whole lines.
    pub(super) fn gather(&self, stride: usize, args: &GemmArgs, threshold: f32) {
        let (blocks, lines) =
            (args.cols.div_ceil(2 * BLOCK), stride * self.levels.bits.count() / 8 / VECTOR);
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
            let columns = own.start * 2 * BLOCK..args.cols.min(own.end * 2 * BLOCK);
            // SAFETY: each task has its own lines of its own totals.
            on_bytes!(args.set, B => unsafe {
                let sweeps = self.sweeps::<B>(stride, x, columns, threshold);
                match self.levels.bits {
                    Bits::Eight | Bits::Fp8 => self.sweep::<B, 8>(&sweeps, (lines, args.rows), totals.at(piece * stride)),
                    Bits::Four => self.sweep::<B, 4>(&sweeps, (lines, args.rows), totals.at(piece * stride)),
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

    #[inline(always)]
    fn sweeps<B: Bytes>(
        &self,
        stride: usize,
        x: &[f32],
        columns: Range<usize>,
        threshold: f32,
    ) -> Vec<Sweep> {
        let (bits, width) = (self.levels.bits, self.scales.group);
        let highest = if B::SATURATES && bits == Bits::Eight { 63.0 } else { 127.0 };
        let (mut sweeps, mut kept) =
            (Vec::with_capacity(columns.len() / 6), vec![0u32; columns.len() + 1]);
        for group in columns.start / width..columns.end.div_ceil(width) {
            let mut count = 0;
            let own = columns.start.max(group * width)..columns.end.min((group + 1) * width);
            for (column, value) in own.clone().zip(&x[own]) {
                kept[count] = column as u32;
                // As whole numbers the bits are in the order of the magnitudes, with NaN last.
                count += usize::from(value.abs().to_bits() > threshold.to_bits());
            }
            for inputs in kept[..count].chunks(INPUTS) {
                let (mut rows, mut values, mut peak) =
                    ([std::ptr::null(); INPUTS], [0.0; INPUTS], 0);
                for at in 0..INPUTS {
                    let column = inputs[at.min(inputs.len() - 1)] as usize;
                    rows[at] = self.levels.address(column * stride);
                    let scale = self.scales.inputs.as_ref().map_or(1.0, |scales| scales[column]);
                    values[at] = if at < inputs.len() { x[column] * scale } else { 0.0 };
                    peak = values[at].abs().to_bits().max(peak);
                }
                let scale = f32::from_bits(peak) / highest + f32::MIN_POSITIVE;
                sweeps.push(Sweep {
                    rows,
                    levels: values.map(|value| Bits::Eight.nearest(value / scale) as i8),
                    scale,
                    group,
                });
            }
        }
        sweeps
    }

    /// Sets the totals of the outputs in some lines.
    #[inline(always)]
    unsafe fn sweep<B: Bytes, const LEVEL_BITS: usize>(
        &self,
        sweeps: &[Sweep],
        (lines, outputs): (Range<usize>, usize),
        totals: *mut f32,
    ) {
        let (slabs, last_slab) = (4 * 8 / LEVEL_BITS, outputs.div_ceil(LANES) - 1);
        let offset = if LEVEL_BITS == 4 { 8 } else { 128 + B::LOWEST_INPUT };
        let (mut asked, mut asked_line) = (0, lines.start);
        let mut ask = || {
            let Some(sweep) = sweeps.get(asked) else { return };
            sweep.rows.iter().for_each(|row| prefetch(row.wrapping_add(asked_line * VECTOR)));
            if asked == 0 || sweeps[asked - 1].group != sweep.group {
                (0..slabs).step_by(2).for_each(|slab| {
                    prefetch(self.scales.address(asked_line * slabs + slab, sweep.group))
                });
            }
            asked_line += 1;
            if asked_line == lines.end {
                (asked, asked_line) = (asked + 1, lines.start);
            }
        };
        (0..LOOKAHEAD).for_each(|_| ask());
        // SAFETY: the caller's. Each input's weights have these lines.
        unsafe {
            totals.add(lines.start * slabs * LANES).write_bytes(0, lines.len() * slabs * LANES);
            for sweep in sweeps {
                let [first, second]: [i32; 2] = bytemuck::cast(sweep.levels);
                let (inputs, scale) =
                    ([B::splat(first), B::splat(second)], B::Floats::splat(sweep.scale));
                let start = B::splat(
                    -offset * sweep.levels.iter().map(|&level| i32::from(level)).sum::<i32>(),
                );
                for line in lines.clone() {
                    ask();
                    let mut steps = [[start; 4]; 2];
                    for (steps, rows) in steps.iter_mut().zip(sweep.rows.as_chunks::<4>().0) {
                        for (step, row) in steps.iter_mut().zip(rows) {
                            *step = B::load(row.add(line * VECTOR));
                        }
                        *steps = B::interleave(*steps);
                    }
                    for slab in 0..slabs {
                        let mut sum = start;
                        for (steps, inputs) in steps.iter().zip(inputs) {
                            let weights = match LEVEL_BITS {
                                4 => steps[slab % 4].field(slab as u32 / 4 * 4, 15),
                                _ => steps[slab]
                                    .add_bytes(B::splat(i32::from_ne_bytes([offset as u8; 4]))),
                            };
                            sum = sum.dot(weights, inputs);
                        }
                        let factor = scale
                            .mul(self.scales.load(last_slab.min(line * slabs + slab), sweep.group));
                        let total = totals.add((line * slabs + slab) * LANES);
                        B::Floats::load(total).add_product(sum.to_floats(), factor).store(total);
                    }
                }
            }
        }
    }
}
