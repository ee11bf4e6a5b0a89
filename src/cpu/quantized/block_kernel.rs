//! The product of whole blocks, which reads only those that are kept.
//!
//! ```text
//! levels  [kept block][16 rows][4]     a panel  [step][token][4]
//! ```
//!
//! Each slab keeps other columns, so a pass takes one slab and many tokens. A panel stays in the first cache while a
//! band of slabs streams past it from the second.
//!
//! With a slab's rows in the lanes, each product needs a load of its own, which binds. So where a step of a panel fills
//! a vector, the tokens are in the lanes instead, and each load of weights serves several panels.

use super::blocks::Blocks;
use super::inputs::{Inputs, Panel};
use super::rounding::{Grid, Rounding};
use super::values::{LOOKAHEAD, Levels, ONES, SlabScales, nibbles};
use crate::cpu::panels::{GemmArgs, Scratch};
use crate::cpu::simd::bytes::{Bytes, VECTOR, on_bytes};
use crate::cpu::simd::{LANES, Lanes, prefetch};
use crate::cpu::threads;
use crate::precision::Bits;
use std::mem::MaybeUninit;
use std::ops::Range;

/// Up to this many tokens read the packed weights once, and sum them on the way.
const MOST_STREAMED: usize = 2;
/// The weights of a band, as whole bytes.
const BAND_BYTES: usize = 256 << 10;
/// A pass with tokens in the lanes takes half a slab and so many panels, whose sums fill 24 registers.
const MOST_PANELS: usize = 3;
const HALF: usize = LANES / 2;
/// The results of so many slabs are stored token by token, since rows of y often share their sets of the cache.
const STORED_TOGETHER: usize = 8;

/// The scales of a panel's tokens for one part of the columns, and their offsets.
type Grids = [[f32; LANES]; 2];

struct Product<'a> {
    blocks: &'a Blocks,
    levels: &'a Levels,
    scales: &'a SlabScales,
    args: &'a GemmArgs<'a>,
}

/// Where a pass finds a slab's weights.
#[derive(Clone, Copy)]
struct Source {
    /// The address that the matrix's first block would have.
    levels: *const u8,
    /// The sum of all the slab's weights, and then those of each chunk, unless it is streamed.
    sums: *const f32,
}

impl Blocks {
    pub fn multiply(&self, levels: &Levels, scales: &SlabScales, args: &GemmArgs) {
        let is_streamed = args.tokens <= MOST_STREAMED;
        let widths: &[_] = match on_bytes!(args.set, B => B::IS_ROOMY) {
            _ if is_streamed => &[1, 2],
            true => &[4, 8, LANES],
            false => &[4],
        };
        let inputs = Inputs::new(args, &Rounding::new(levels, scales, self.chunk), widths, 4);
        let slabs = args.rows.div_ceil(LANES);
        let (product, steps) =
            (Product { blocks: self, levels, scales, args }, self.steps.len() / slabs + 1);
        let height = match is_streamed {
            // Each task starts its stream from memory anew, so short ones are not worth their balance.
            true => ((512 << 10) / (steps * VECTOR)).clamp(1, slabs.div_ceil(threads::count())),
            false => threads::items_per_task(slabs, steps * args.tokens / 2)
                .min(BAND_BYTES.div_ceil(steps * VECTOR)),
        };
        let height = slabs.div_ceil(slabs.div_ceil(height).next_multiple_of(threads::count()));
        threads::run(slabs.div_ceil(height), |task| {
            let own = task * height..slabs.min((task + 1) * height);
            // SAFETY: the inputs were cut for this kernel, and each task has slabs of its own.
            unsafe {
                if is_streamed {
                    product.stream(&inputs.panels, own)
                } else {
                    product.band(&inputs.panels, own)
                }
            }
        });
    }
}

impl Product<'_> {
    unsafe fn stream(&self, panels: &[Panel], slabs: Range<usize>) {
        let source = Source { levels: self.levels.address(0), sums: std::ptr::null() };
        let first = self.levels.address(self.blocks.start(slabs.start) * VECTOR);
        (0..LOOKAHEAD).step_by(VECTOR).for_each(|at| prefetch(first.wrapping_add(at)));
        // SAFETY: the caller's.
        on_bytes!(self.args.set, B => unsafe {
            for slab in slabs {
                for panel in panels {
                    match (panel.width, self.levels.bits) {
                        (1, Bits::Four) => self.pass::<B, 4, 1>(source, slab, panel),
                        (_, Bits::Four) => self.pass::<B, 4, 2>(source, slab, panel),
                        (1, _) => self.pass::<B, 8, 1>(source, slab, panel),
                        _ => self.pass::<B, 8, 2>(source, slab, panel),
                    }
                }
            }
        })
    }

    unsafe fn band(&self, panels: &[Panel], slabs: Range<usize>) {
        let (Blocks { starts, chunks, .. }, is_packed) =
            (self.blocks, self.levels.bits == Bits::Four);
        let (own, each) =
            (self.blocks.start(slabs.start)..self.blocks.start(slabs.end), (chunks + 1) * LANES);
        let mut scratch = Scratch::for_weights(slabs.len() * each + own.len() * LANES);
        let (sums, packed) = (scratch.floats().as_mut_ptr(), self.levels.address(0));
        let unpacked =
            sums.wrapping_add(slabs.len() * each).cast::<u8>().wrapping_sub(own.start * VECTOR);
        let levels = if is_packed { unpacked.cast_const() } else { packed };
        // SAFETY: the caller's, and the scratch space has room for the sums and the bytes of these slabs.
        on_bytes!(self.args.set, B => unsafe {
            if is_packed {
                self.levels.widen::<B>(own.start, own.len(), unpacked.wrapping_add(own.start * VECTOR));
            }
            for (place, slab) in slabs.clone().enumerate() {
                let (sums, mut all) = (sums.add(place * each), <B as Bytes>::Floats::splat(0.0));
                for (chunk, ends) in starts[slab * chunks..][..chunks + 1].windows(2).enumerate() {
                    let mut sum = B::splat(0);
                    for index in ends[0] as usize..ends[1] as usize {
                        prefetch(levels.wrapping_add(index * VECTOR + LOOKAHEAD));
                        sum = sum.dot(B::splat(ONES), block::<B, 8>(levels, index));
                    }
                    sum.to_floats().store(sums.add((chunk + 1) * LANES));
                    all = all.add(sum.to_floats());
                }
                all.store(sums);
            }
            let source = |slab: usize| Source { levels, sums: sums.add((slab - slabs.start) * each) };
            let alike = panels.chunk_by(|a, b| a.width == LANES && (a.width, a.is_even) == (b.width, b.is_even));
            for panels in alike.flat_map(in_passes) {
                match panels {
                    [a, b, c] if B::IS_ROOMY => self.across_tokens::<B, 3>(source, slabs.clone(), [a, b, c]),
                    [a, b] if B::IS_ROOMY => self.across_tokens::<B, 2>(source, slabs.clone(), [a, b]),
                    [a] if B::IS_ROOMY && a.width == LANES => self.across_tokens::<B, 1>(source, slabs.clone(), [a]),
                    _ => for slab in slabs.clone() {
                        match panels[0].width {
                            8 if B::IS_ROOMY => self.pass::<B, 8, 8>(source(slab), slab, &panels[0]),
                            _ => self.pass::<B, 8, 4>(source(slab), slab, &panels[0]),
                        }
                    }
                }
            }
        })
    }

    /// Multiplies slabs of whole bytes by panels of 16 tokens, which are all even or none, and stores the results.
    #[inline(always)]
    unsafe fn across_tokens<B: Bytes, const PANELS: usize>(
        &self,
        source: impl Fn(usize) -> Source,
        slabs: Range<usize>,
        panels: [&Panel; PANELS],
    ) {
        let parts = if panels[0].is_even { 1 } else { self.blocks.chunks };
        // SAFETY: the caller's. Each slab's totals are written before they are read.
        unsafe {
            let mut grids = vec![[[[0.0; LANES]; 2]; PANELS]; parts];
            for (part, grids) in grids.iter_mut().enumerate() {
                for ([scales, offsets], panel) in grids.iter_mut().zip(panels) {
                    for token in 0..LANES {
                        Grid { scale: scales[token], offset: offsets[token] } =
                            *panel.grids.at(part * LANES + token);
                    }
                }
            }
            let mut memory =
                MaybeUninit::<[[[B::Floats; LANES]; PANELS]; STORED_TOGETHER]>::uninit();
            let totals = memory.as_mut_ptr().cast::<[[B::Floats; LANES]; PANELS]>();

            for first in slabs.clone().step_by(STORED_TOGETHER) {
                let own = first..slabs.end.min(first + STORED_TOGETHER);
                for (place, slab) in own.clone().enumerate() {
                    self.sum_across_tokens::<B, PANELS>(
                        source(slab),
                        slab,
                        (panels, &grids),
                        totals.add(place),
                    );
                    let bias = self.args.bias_of::<B::Floats>(slab * LANES);
                    for tile in &mut *totals.add(place) {
                        for (total, to) in B::Floats::transpose(*tile).into_iter().zip(tile) {
                            *to = total.add(bias);
                        }
                    }
                }
                let (y, rows) = (self.args.y.at(first * LANES), self.args.rows);
                let last = (own.len() - 1, LANES.min(rows - (own.end - 1) * LANES));
                for (at, panel) in panels.into_iter().enumerate() {
                    for (lane, token) in panel.tokens().enumerate() {
                        let y = y.add(token * rows);
                        for place in 0..last.0 {
                            (*totals.add(place))[at][lane].store(y.add(place * LANES));
                        }
                        (*totals.add(last.0))[at][lane].store_first(y.add(last.0 * LANES), last.1);
                    }
                }
            }
        }
    }

    /// Writes one slab's `totals` as `[panel][row][token]`.
    #[inline(always)]
    unsafe fn sum_across_tokens<B: Bytes, const PANELS: usize>(
        &self,
        source: Source,
        slab: usize,
        (panels, grids): ([&Panel; PANELS], &[[Grids; PANELS]]),
        totals: *mut [[B::Floats; LANES]; PANELS],
    ) {
        let (Self { blocks, scales, .. }, is_even) = (self, panels[0].is_even);
        let (together, x) =
            (if is_even { blocks.chunks } else { 1 }, panels.map(|panel| panel.levels.at(0)));
        // SAFETY: the caller's. The panels have every step of the matrix's columns.
        unsafe {
            let (starts, steps) =
                (blocks.starts.as_ptr().add(slab * blocks.chunks), blocks.steps.as_ptr());
            for (chunk, grids) in grids.iter().enumerate() {
                let group = if scales.groups > 1 { chunk * blocks.chunk / scales.group } else { 0 };
                let (of_weights, mut of_rows) =
                    (source.sums.add(if is_even { 0 } else { (chunk + 1) * LANES }), [0.0; LANES]);
                scales.load::<B::Floats>(slab, group).store(of_rows.as_mut_ptr());
                // The compiler would take each lane out of the register, with a shuffle.
                let of_rows = std::hint::black_box(&of_rows);
                for first in [0, HALF] {
                    let mut sums = [[B::splat(0); PANELS]; HALF];
                    for index in *starts.add(chunk) as usize..*starts.add(chunk + together) as usize
                    {
                        let (mut inputs, at) =
                            ([B::splat(0); PANELS], usize::from(*steps.add(index)) * VECTOR);
                        for panel in 0..PANELS {
                            inputs[panel] = B::load(x[panel].add(at));
                        }
                        let weights =
                            source.levels.wrapping_add(index * VECTOR).cast::<i32>().add(first);
                        for (row, sums) in sums.iter_mut().enumerate() {
                            let weights = B::splat(*weights.add(row));
                            for panel in 0..PANELS {
                                sums[panel] = sums[panel].dot(inputs[panel], weights);
                            }
                        }
                    }
                    macro_rules! join {
                        ($total:ident, $sum:ident, $factor:ident => $joined:expr) => {
                            for (panel, [scale, offset]) in grids.iter().enumerate() {
                                let (scale, offset) = (
                                    B::Floats::load(scale.as_ptr()),
                                    B::Floats::load(offset.as_ptr()),
                                );
                                for (row, sums) in sums.iter().enumerate() {
                                    let $sum = sums[panel].to_floats().add_product(
                                        B::Floats::splat(*of_weights.add(first + row)),
                                        offset,
                                    );
                                    let $factor = scale.mul(B::Floats::splat(of_rows[first + row]));
                                    let $total = &raw mut (*totals)[panel][first + row];
                                    *$total = $joined;
                                }
                            }
                        };
                    }
                    if chunk == 0 {
                        join!(total, sum, factor => sum.mul(factor))
                    } else {
                        join!(total, sum, factor => (*total).add_product(sum, factor))
                    }
                }
            }
        }
    }

    /// Multiplies one slab by one panel of this width, and stores the results.
    #[inline(always)]
    unsafe fn pass<B: Bytes, const LEVEL_BITS: usize, const WIDTH: usize>(
        &self,
        source: Source,
        slab: usize,
        panel: &Panel,
    ) {
        let (Self { blocks, scales, args, .. }, is_streamed) = (self, WIDTH <= MOST_STREAMED);
        let (together, x) = (if panel.is_even { blocks.chunks } else { 1 }, panel.levels.at(0));
        // SAFETY: the caller's. The panel has every step of the matrix's columns.
        unsafe {
            let (starts, steps) =
                (blocks.starts.as_ptr().add(slab * blocks.chunks), blocks.steps.as_ptr());
            // A zero that the compiler can see would become a call of `memset`.
            let mut memory = [B::Floats::splat(std::hint::black_box(0.0)); WIDTH];
            // Many totals must stay in memory, or the compiler moves the sums there.
            let totals = if is_streamed { &mut memory } else { std::hint::black_box(&mut memory) };
            for token in panel.tokens().filter(|_| !is_streamed) {
                prefetch(args.y.at(token * args.rows + slab * LANES).wrapping_add(2 * LANES));
            }
            for (part, chunk) in (0..blocks.chunks).step_by(together).enumerate() {
                let (mut sums, mut of_weights) = ([B::splat(0); WIDTH], B::splat(0));
                for index in *starts.add(chunk) as usize..*starts.add(chunk + together) as usize {
                    let weights = block::<B, LEVEL_BITS>(source.levels, index);
                    if is_streamed {
                        prefetch(source.levels.wrapping_add(index * LEVEL_BITS * 8 + LOOKAHEAD));
                        of_weights = of_weights.dot(B::splat(ONES), weights);
                    }
                    let inputs = x.cast::<i32>().add(usize::from(*steps.add(index)) * WIDTH);
                    for (token, sum) in sums.iter_mut().enumerate() {
                        *sum = sum.dot(B::splat(*inputs.add(token)), weights);
                    }
                }
                let of_weights = match is_streamed {
                    true => of_weights.to_floats(),
                    false => B::Floats::load(source.sums.add(if panel.is_even {
                        0
                    } else {
                        (chunk + 1) * LANES
                    })),
                };
                let group = if scales.groups > 1 { chunk * blocks.chunk / scales.group } else { 0 };
                let scale = scales.load::<B::Floats>(slab, group);
                for token in 0..WIDTH {
                    let grid = *panel.grids.at(part * WIDTH + token);
                    let sum = sums[token]
                        .to_floats()
                        .add_product(of_weights, B::Floats::splat(grid.offset));
                    totals[token] =
                        totals[token].add_product(sum, scale.mul(B::Floats::splat(grid.scale)));
                }
            }
            for (token, &total) in panel.tokens().zip(totals.iter()) {
                args.store(token, slab * LANES, total);
            }
        }
    }
}

/// The signed levels of a block.
#[inline(always)]
unsafe fn block<B: Bytes, const LEVEL_BITS: usize>(levels: *const u8, index: usize) -> B {
    // SAFETY: the caller's.
    unsafe {
        let line = B::load(levels.wrapping_add(index / (8 / LEVEL_BITS) * VECTOR));
        if LEVEL_BITS == 4 { nibbles(line, index % 2) } else { line }
    }
}

/// Cuts panels into the fewest passes, about evenly, since a pass of one is bound by its loads.
fn in_passes(mut panels: &[Panel]) -> impl Iterator<Item = &[Panel]> {
    (1..=panels.len().div_ceil(MOST_PANELS))
        .rev()
        .filter_map(move |left| panels.split_off(..panels.len().div_ceil(left)))
}
