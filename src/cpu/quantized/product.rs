//! Picks the kernel for a quantised product, and deals its slabs out to the threads.

use super::inputs::{Inputs, Panel, Rounding};
use super::kernel::{Coming, Pass, Slab};
use super::matrix::{Quantized, Structure};
use super::regular::{Regular, with_regular};
use super::values::{BLOCK, ONES};
use crate::cpu::panels::{GemmArgs, Line, Scratch};
use crate::cpu::simd::bytes::{Bytes, VECTOR, on_bytes};
use crate::cpu::simd::{LANES, Lanes, prefetch};
use crate::cpu::threads;
use crate::precision::Bits;
use std::ops::Range;

/// Up to this many tokens read the packed weights.
const MOST_STREAMED: usize = 2;
const STREAM_BYTES: usize = 512 << 10;

/// Some slabs as bytes, in a thread's scratch space.
struct Unpacked {
    start: *mut u8,
    slabs: usize,
    /// The bytes of one slab's levels, and of its positions and its sums at most.
    apart: usize,
    /// Where the first slab's levels are: regular int8 needs no unpacking, and stays in the matrix.
    levels: *const u8,
}

impl Unpacked {
    /// Part 0 is the levels, 1 the positions and 2 the sums: of the whole slab, and then of each chunk.
    #[inline(always)]
    fn part(&self, part: usize, slab: usize) -> *mut u8 {
        self.start.wrapping_add((part * self.slabs + slab) * self.apart)
    }

    #[inline(always)]
    fn levels(&self, slab: usize) -> *const u8 {
        self.levels.wrapping_add(slab * self.apart)
    }
}

impl Quantized {
    pub(super) fn steps(&self) -> usize {
        if let Structure::Regular(regular) = &self.structure { regular.steps } else { BLOCK / 4 }
    }

    /// Whether its levels already lie as the kernel for many tokens reads them.
    fn has_whole_bytes(&self) -> bool {
        matches!(self.structure, Structure::Regular(_)) && self.levels.bits == Bits::Eight
    }

    /// How many columns share an input's scale: enough steps to outweigh the scaling of their sums.
    pub(super) fn chunk(&self, saturates: bool) -> usize {
        let most = match self.levels.bits {
            // Seven bits in groups of 32 cost a decoder what eight do in groups of 128: half a percent of
            // its perplexity. Four times that would be felt in a dense model, but not beside pruning.
            Bits::Eight if saturates && self.steps() == BLOCK / 4 => BLOCK,
            Bits::Eight if saturates => 128,
            Bits::Eight | Bits::Fp8 => 128.max(16 / self.steps() * BLOCK),
            Bits::Four => 16 / self.steps() * BLOCK,
        };
        if self.scales.groups == 1 {
            most
        } else {
            most.min(1 << self.scales.group.trailing_zeros())
        }
    }

    /// Inputs whose magnitude is at most `threshold` count as zero. Only a matrix that lies by input
    /// takes another than zero.
    pub fn multiply(&self, args: &GemmArgs, threshold: f32) {
        let Structure::ByInput(structure) = &self.structure else { return self.multiply_all(args) };
        let is_kept = |value: &f32| value.abs().to_bits() > threshold.to_bits();
        // Each token reads its own weights, where the dense product reads all once, and transposes them.
        if args.tokens <= 2
            || args.tokens <= 16
                && args.x.iter().filter(|value| is_kept(value)).count() <= 3 * args.cols
        {
            return self.gather(structure.stride, args, threshold);
        }
        let kept: Vec<_> =
            args.x.iter().map(|value| if is_kept(value) { *value } else { 0.0 }).collect();
        self.multiply_all(&GemmArgs { x: &kept, ..*args });
    }

    /// Multiplies each of `factors`, `[tokens][rows]`, that is not zero by its product. It says whether it did, which it does
    /// only if that spares it reading the other rows.
    pub fn scales_by_rows(
        &self,
        x: &[f32],
        (rows, cols): (usize, usize),
        factors: &mut [f32],
    ) -> bool {
        let Structure::ByOutput(structure) = &self.structure else { return false };
        // Each token reads its own rows, where the dense product reads all once, and transposes them.
        let is_few = factors.len() <= 8 * rows
            && factors.iter().filter(|&&factor| factor != 0.0).count() <= 3 * rows;
        for (token, factors) in x.chunks(cols).zip(factors.chunks_mut(rows)).filter(|_| is_few) {
            structure.scale_by_rows(self, token, factors);
        }
        is_few
    }

    fn multiply_all(&self, args: &GemmArgs) {
        #[cfg(target_arch = "x86_64")]
        if let Some(chunk) = self.chunk_in_tiles(args) {
            return self.multiply_in_tiles(args, chunk);
        }
        if let Structure::Blocks(blocks) = &self.structure {
            return blocks.multiply(&self.levels, &self.scales, args);
        }
        let (is_roomy, saturates) = on_bytes!(args.set, B => (B::IS_ROOMY, B::SATURATES));
        let streamed = match &self.structure {
            Structure::Regular(regular) if args.tokens <= MOST_STREAMED => Some(regular),
            _ => None,
        };
        let widths: &[_] = match streamed {
            Some(_) => &[1, 2],
            None if is_roomy => &[1, 4, 8, 12],
            None => &[1, 4],
        };
        let (chunk, slabs) = (self.chunk(saturates), args.rows.div_ceil(LANES));
        let (bits, scales) = (self.levels.bits, self.scales.inputs.as_deref());
        let takes_even = streamed.is_none() && self.scales.groups == 1;
        let inputs =
            Inputs::new(args, &Rounding { widths, unit: LANES, chunk, takes_even, bits, scales });
        let pass = Pass { args, scales: &self.scales, chunk_blocks: chunk / BLOCK };
        let together = self.slabs_together();
        let cycles = args.cols / BLOCK * self.steps() * (args.tokens + 16) / 2;
        // Each task starts its streams from memory anew, so short ones are not worth their balance.
        let long_enough = (STREAM_BYTES * slabs / self.levels.size_in_bytes())
            .min(slabs.div_ceil(threads::count()));
        let height = threads::items_per_task(slabs, cycles).max(if streamed.is_some() {
            long_enough
        } else {
            0
        });
        let height = slabs.div_ceil(slabs.div_ceil(height)).next_multiple_of(together);
        threads::run(slabs.div_ceil(height), |task| {
            let own = task * height..slabs.min((task + 1) * height);
            // SAFETY: the inputs were cut for this kernel, and each task has slabs of its own.
            unsafe {
                match streamed {
                    Some(regular) => self.stream(regular, &pass, &inputs.panels[0], own),
                    None => self.unpack_and_multiply(&pass, &inputs.panels, own, together),
                }
            }
        });
    }

    #[inline(always)]
    pub(super) fn slab<const S: usize, const L: usize, const P: usize>(
        &self,
        regular: &Regular,
        blocks: usize,
        index: usize,
    ) -> Slab<S, L, P> {
        let first = index * blocks * S;
        let positions = regular.positions.as_ptr().wrapping_add(first * P / 8).cast();
        Slab { levels: self.levels.address(first * VECTOR), positions, sums: std::ptr::null() }
    }

    unsafe fn stream(&self, regular: &Regular, pass: &Pass, panel: &Panel, own: Range<usize>) {
        let blocks = pass.args.cols.div_ceil(BLOCK);
        // SAFETY: the caller's.
        with_regular!(regular, self.levels.bits, S, L, P => on_bytes!(pass.args.set, B => unsafe {
            const SLABS: usize = if B::IS_ROOMY { 2 } else { 1 };
            // Slabs far apart make long streams, of which several keep more of memory busy.
            let apart = own.len().div_ceil(SLABS);
            for first in own.start..own.start + apart {
                let indices: [_; SLABS] = std::array::from_fn(|s| (first + s * apart).min(own.end - 1));
                let slabs = (indices.map(|index| self.slab(regular, blocks, index)), indices);
                for (slab, index) in slabs.0.iter().zip(indices).filter(|_| first == own.start) {
                    (0..self.scales.groups.min(16)).for_each(|group| prefetch(self.scales.address(index, group)));
                    slab.start();
                }
                match panel.width {
                    1 => pass.run::<B, S, L, P, SLABS, 1, false>(slabs, panel, &mut { Coming::NOTHING }),
                    _ => pass.run::<B, S, L, P, SLABS, 2, false>(slabs, panel, &mut { Coming::NOTHING }),
                }
            }
        }))
    }

    unsafe fn unpack_and_multiply(
        &self,
        pass: &Pass,
        panels: &[Panel],
        own: Range<usize>,
        together: usize,
    ) {
        let (blocks, steps) = (pass.args.cols.div_ceil(BLOCK), self.steps());
        let apart = blocks * steps * VECTOR;
        let mut scratch = Scratch::for_weights((3 * together * apart + 4 * VECTOR) / 4);
        let start: *mut u8 = scratch.floats().as_mut_ptr().cast();
        for first in own.clone().step_by(together) {
            let slabs = first..own.end.min(first + together);
            let levels =
                if self.has_whole_bytes() { self.levels.address(first * apart) } else { start };
            let unpacked = Unpacked { start, slabs: together, apart, levels };
            let [next, end] = [0, together].map(|after| self.address_of(slabs.end + after));
            let mut coming = Coming {
                next,
                end,
                pace: (16 * (end as usize - next as usize) / VECTOR)
                    .div_ceil(blocks * panels.len()),
            };
            // SAFETY: the caller's, and the scratch space has room for these slabs.
            unsafe {
                self.unpack(
                    pass,
                    slabs.clone(),
                    &unpacked,
                    panels.iter().any(|panel| !panel.is_even),
                );
                for panel in panels {
                    match steps {
                        8 => multiply_unpacked::<8, 0>(
                            pass,
                            panel,
                            (&unpacked, slabs.clone()),
                            &mut coming,
                        ),
                        4 => multiply_unpacked::<4, 8>(
                            pass,
                            panel,
                            (&unpacked, slabs.clone()),
                            &mut coming,
                        ),
                        _ => multiply_unpacked::<2, 8>(
                            pass,
                            panel,
                            (&unpacked, slabs.clone()),
                            &mut coming,
                        ),
                    }
                }
            }
        }
    }

    unsafe fn unpack(&self, pass: &Pass, slabs: Range<usize>, to: &Unpacked, sums_chunks: bool) {
        let (set, blocks) = (pass.args.set, pass.args.cols.div_ceil(BLOCK));
        let chunk_bytes = pass.chunk_blocks * self.steps() * VECTOR;
        // SAFETY: the caller's.
        on_bytes!(set, B => unsafe {
            match &self.structure {
                Structure::Regular(regular) => with_regular!(regular, self.levels.bits, S, L, P => {
                    for (place, index) in slabs.clone().enumerate() {
                        let mut slab = self.slab::<S, L, P>(regular, blocks, index);
                        for block in 0..blocks {
                            slab.look_ahead();
                            for step in 0..S {
                                let at = (block * S + step) * VECTOR;
                                if L != 8 {
                                    slab.weights::<B>(step).store(to.part(0, place).add(at));
                                }
                                if P != 0 {
                                    slab.positions::<B>(step).store(to.part(1, place).add(at));
                                }
                            }
                            slab.advance(1);
                        }
                    }
                }),
                _ => self.expand::<B>(slabs.clone(), to.apart / VECTOR, (to.start, to.apart), to.part(1, 0)),
            }
            for (place, index) in slabs.enumerate() {
                let totals = to.part(2, place).cast::<Line>();
                *totals = self.row_sums[index];
                for (chunk, first) in (0..if sums_chunks { to.apart } else { 0 }).step_by(chunk_bytes).enumerate() {
                    let mut sums = B::splat(0);
                    for at in (first..to.apart.min(first + chunk_bytes)).step_by(VECTOR) {
                        sums = sums.dot(B::splat(ONES), B::load(to.levels(place).add(at)));
                    }
                    sums.to_floats().store(totals.add(chunk + 1).cast());
                }
            }
        })
    }
}

unsafe fn multiply_unpacked<const S: usize, const P: usize>(
    pass: &Pass,
    panel: &Panel,
    (unpacked, own): (&Unpacked, Range<usize>),
    coming: &mut Coming,
) {
    // SAFETY: the caller's.
    on_bytes!(pass.args.set, B => unsafe {
        const SLABS: usize = if B::IS_ROOMY { 2 } else { 1 };
        for first in own.clone().step_by(SLABS) {
            let indices: [_; SLABS] = std::array::from_fn(|s| (first + s).min(own.end - 1));
            let slab = |index: usize| {
                let place = index - own.start;
                let sums = unpacked.part(2, place).wrapping_add(if panel.is_even { 0 } else { VECTOR });
                Slab { levels: unpacked.levels(place), positions: unpacked.part(1, place), sums }
            };
            let slabs = (indices.map(slab), indices);
            match panel.width {
                12 if B::IS_ROOMY => pass.run::<B, S, 8, P, SLABS, 12, true>(slabs, panel, coming),
                8 if B::IS_ROOMY => pass.run::<B, S, 8, P, SLABS, 8, true>(slabs, panel, coming),
                4 => pass.run::<B, S, 8, P, SLABS, 4, true>(slabs, panel, coming),
                _ => pass.run::<B, S, 8, P, SLABS, 1, true>(slabs, panel, coming),
            }
        }
    })
}
