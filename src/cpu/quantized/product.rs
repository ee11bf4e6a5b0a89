//! Picks the kernel for a quantised product, and deals its slabs out to the threads.

use super::inputs::{Inputs, Panel};
use super::kernel::{Coming, Pass, Slab};
use super::matrix::{Quantized, Structure};
use super::regular::{Regular, with_regular};
use super::rounding::Rounding;
use super::values::BLOCK;
use crate::cpu::panels::GemmArgs;
use crate::cpu::simd::bytes::{Bytes, VECTOR, on_bytes};
use crate::cpu::simd::{LANES, prefetch};
use crate::cpu::threads;
use crate::precision::Bits;
use std::ops::Range;

/// Up to this many tokens read the packed weights.
const MOST_STREAMED: usize = 2;
const STREAM_BYTES: usize = 512 << 10;

impl Quantized {
    pub(super) fn steps(&self) -> usize {
        if let Structure::Regular(regular) = &self.structure { regular.steps } else { BLOCK / 4 }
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
        let mut rounding = Rounding::new(&self.levels, &self.scales, chunk);
        rounding.takes_even &= streamed.is_none();
        let inputs = Inputs::new(args, &rounding, widths, LANES);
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
}
