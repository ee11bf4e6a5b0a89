//! The product for many tokens: a few slabs at a time are unpacked to bytes, and all panels pass them.

use super::inputs::Panel;
use super::kernel::{Coming, Pass, Slab};
use super::matrix::{Quantized, Structure};
use super::regular::{Regular, with_regular};
use super::values::{BLOCK, ONES};
use crate::cpu::panels::{Line, Scratch};
use crate::cpu::simd::Lanes;
#[cfg(target_arch = "x86_64")]
use crate::cpu::simd::bytes::avx512;
use crate::cpu::simd::bytes::{Bytes, VECTOR, on_bytes};
use crate::precision::Bits;
use std::ops::Range;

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
    /// Whether its levels already lie as the kernel for many tokens reads them.
    fn has_whole_bytes(&self) -> bool {
        matches!(self.structure, Structure::Regular(_)) && self.levels.bits == Bits::Eight
    }

    pub(super) unsafe fn unpack_and_multiply(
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
            let coming = Coming {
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
                match steps {
                    8 => multiply_unpacked::<8, 0>(pass, panels, (&unpacked, slabs), coming),
                    4 => multiply_unpacked::<4, 8>(pass, panels, (&unpacked, slabs), coming),
                    _ => multiply_unpacked::<2, 8>(pass, panels, (&unpacked, slabs), coming),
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
                Structure::Regular(Regular { position_bits: 0, .. }) if self.has_whole_bytes() => {}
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
                    // A block has two steps or more, and one sum would wait for the instruction's latency.
                    let mut sums = [B::splat(0); 2];
                    for at in (first..to.apart.min(first + chunk_bytes)).step_by(2 * VECTOR) {
                        for (step, sum) in sums.iter_mut().enumerate() {
                            *sum = sum.dot(B::splat(ONES), B::load(to.levels(place).add(at + step * VECTOR)));
                        }
                    }
                    sums[0].to_floats().add(sums[1].to_floats()).store(totals.add(chunk + 1).cast());
                }
            }
        })
    }
}

unsafe fn multiply_unpacked<const S: usize, const P: usize>(
    pass: &Pass,
    panels: &[Panel],
    slabs: (&Unpacked, Range<usize>),
    coming: Coming,
) {
    #[cfg(target_arch = "x86_64")]
    if P != 0 && pass.args.set.has_wide_dots() && avx512::has_vbmi() {
        // SAFETY: the caller's, and the instructions were just detected.
        return unsafe {
            avx512::with_vnni(
                #[inline(always)]
                || in_passes::<avx512::Single<true, true>, S, P>(pass, panels, slabs, coming),
            )
        };
    }
    // SAFETY: the caller's.
    on_bytes!(pass.args.set, B => unsafe { in_passes::<B, S, P>(pass, panels, slabs, coming) })
}

#[inline(always)]
unsafe fn in_passes<B: Bytes, const S: usize, const P: usize>(
    pass: &Pass,
    panels: &[Panel],
    (unpacked, own): (&Unpacked, Range<usize>),
    mut coming: Coming,
) {
    for panel in panels {
        let (slabs, coming) = ((unpacked, own.clone()), &mut coming);
        // SAFETY: the caller's.
        unsafe {
            match panel.width {
                12 if B::IS_ROOMY => each_pass::<B, S, P, 2, 12>(pass, panel, slabs, coming),
                8 if B::IS_ROOMY => each_pass::<B, S, P, 2, 8>(pass, panel, slabs, coming),
                4 if B::IS_ROOMY => each_pass::<B, S, P, 2, 4>(pass, panel, slabs, coming),
                _ if B::IS_ROOMY => each_pass::<B, S, P, 2, 1>(pass, panel, slabs, coming),
                4 => each_pass::<B, S, P, 1, 4>(pass, panel, slabs, coming),
                _ => each_pass::<B, S, P, 1, 1>(pass, panel, slabs, coming),
            }
        }
    }
}

#[inline(always)]
unsafe fn each_pass<
    B: Bytes,
    const S: usize,
    const P: usize,
    const SLABS: usize,
    const WIDTH: usize,
>(
    pass: &Pass,
    panel: &Panel,
    (unpacked, own): (&Unpacked, Range<usize>),
    coming: &mut Coming,
) {
    for first in own.clone().step_by(SLABS) {
        let indices: [_; SLABS] = std::array::from_fn(|s| (first + s).min(own.end - 1));
        let slab = |index: usize| {
            let place = index - own.start;
            let sums = unpacked.part(2, place).wrapping_add(if panel.is_even { 0 } else { VECTOR });
            Slab { levels: unpacked.levels(place), positions: unpacked.part(1, place), sums }
        };
        // SAFETY: the caller's.
        unsafe {
            pass.run::<B, S, 8, P, SLABS, WIDTH, true>((indices.map(slab), indices), panel, coming)
        }
    }
}
