//! The product of a few slabs and one panel, with outputs in the lanes.
//!
//! A chunk of columns is summed in whole numbers, and then joins the totals as
//! `(Σ level × weight + offset × Σ weight) × scale`. Few tokens read the packed weights and decode them in
//! registers. For more, the slabs are first unpacked to bytes, with their sums.

use super::inputs::Panel;
use super::values::{BLOCK, LOOKAHEAD, ONES, SlabScales, nibbles};
use crate::cpu::panels::GemmArgs;
use crate::cpu::simd::bytes::{Bytes, VECTOR};
use crate::cpu::simd::{LANES, Lanes, prefetch};
use std::mem::MaybeUninit;

/// One slab in a regular structure, with `STEPS` to a block. Positions of 0 bits mean a dense one.
#[derive(Clone, Copy)]
pub struct Slab<const STEPS: usize, const LEVEL_BITS: usize, const POSITION_BITS: usize> {
    pub levels: *const u8,
    pub positions: *const u8,
    /// Where it is unpacked: the sum of each chunk's weights as floats, or of all for an even panel.
    pub sums: *const u8,
}

impl<const STEPS: usize, const LEVEL_BITS: usize, const POSITION_BITS: usize>
    Slab<STEPS, LEVEL_BITS, POSITION_BITS>
{
    #[inline(always)]
    pub unsafe fn weights<B: Bytes>(&self, step: usize) -> B {
        // SAFETY: the caller's.
        unsafe {
            let line = B::load(self.levels.add(step / (8 / LEVEL_BITS) * VECTOR));
            if LEVEL_BITS == 4 { nibbles(line, step % 2) } else { line }
        }
    }

    #[inline(always)]
    pub unsafe fn positions<B: Bytes>(&self, step: usize) -> B {
        // SAFETY: the caller's.
        unsafe {
            if POSITION_BITS == 0 {
                return B::splat(0);
            }
            let line = B::load(self.positions.add(step / (8 / POSITION_BITS.max(1)) * VECTOR));
            let fours = i32::from_ne_bytes(if step.is_multiple_of(2) {
                [0, 0, 4, 4]
            } else {
                [8, 8, 12, 12]
            });
            match POSITION_BITS {
                2 => line.field(2 * step as u32, 3).add_bytes(B::splat(fours)),
                4 => line.field(4 * (step % 2) as u32, 15),
                _ => line,
            }
        }
    }

    #[inline(always)]
    pub fn advance(&mut self, blocks: usize) {
        self.levels = self.levels.wrapping_add(blocks * (STEPS * LEVEL_BITS / 8) * VECTOR);
        self.positions = self.positions.wrapping_add(blocks * (STEPS * POSITION_BITS / 8) * VECTOR);
    }

    /// Asks for what `look_ahead` would have, had the stream begun earlier.
    #[inline(always)]
    pub fn start(&self) {
        for at in (0..LOOKAHEAD).step_by(VECTOR) {
            prefetch(self.levels.wrapping_add(at));
            if POSITION_BITS != 0 {
                prefetch(self.positions.wrapping_add(at));
            }
        }
    }

    #[inline(always)]
    pub fn look_ahead(&self) {
        for line in 0..STEPS * LEVEL_BITS / 8 {
            prefetch(self.levels.wrapping_add(LOOKAHEAD + line * VECTOR));
        }
        for line in 0..STEPS * POSITION_BITS / 8 {
            prefetch(self.positions.wrapping_add(LOOKAHEAD + line * VECTOR));
        }
    }
}

/// Adds a step to the sums of some weights. Those of four bits add up as bytes, for 16 steps at most.
#[inline(always)]
unsafe fn add_weights<B: Bytes, const LEVEL_BITS: usize>(sums: B, weights: B) -> B {
    // SAFETY: the caller's.
    unsafe {
        if LEVEL_BITS == 4 { sums.add_bytes(weights) } else { sums.dot(B::splat(ONES), weights) }
    }
}

/// The sum of each lane, from what `add_weights` left.
#[inline(always)]
unsafe fn whole_sums<B: Bytes, const LEVEL_BITS: usize>(sums: B) -> B::Floats {
    // SAFETY: the caller's.
    unsafe {
        if LEVEL_BITS == 4 { B::splat(0).dot(B::splat(ONES), sums) } else { sums }.to_floats()
    }
}

/// What all passes of one product share.
pub struct Pass<'a> {
    pub args: &'a GemmArgs<'a>,
    pub scales: &'a SlabScales,
    pub chunk_blocks: usize,
}

/// Memory that the next slabs will need, which is asked for a little with each chunk.
pub struct Coming {
    pub next: *const u8,
    pub end: *const u8,
    /// For every sixteen blocks that are multiplied.
    pub pace: usize,
}

impl Coming {
    pub const NOTHING: Self = Self { next: std::ptr::null(), end: std::ptr::null(), pace: 0 };

    #[inline(always)]
    fn request(&mut self, blocks: usize) {
        for _ in 0..if self.next < self.end { (self.pace * blocks).div_ceil(16) } else { 0 } {
            prefetch(self.next);
            self.next = self.next.wrapping_add(VECTOR);
        }
    }
}

impl Pass<'_> {
    /// Multiplies and stores. A slab's index may repeat the one before, where the matrix ends.
    ///
    /// # Safety
    /// The slabs are those of these indices, with sums if `UNPACKED`. The panel has this width, no other
    /// task stores these results, and `B`'s instruction set is there.
    #[inline(always)]
    pub unsafe fn run<
        B: Bytes,
        const STEPS: usize,
        const LEVEL_BITS: usize,
        const POSITION_BITS: usize,
        const SLABS: usize,
        const WIDTH: usize,
        const UNPACKED: bool,
    >(
        &self,
        (mut slabs, indices): ([Slab<STEPS, LEVEL_BITS, POSITION_BITS>; SLABS], [usize; SLABS]),
        panel: &Panel,
        coming: &mut Coming,
    ) {
        let (mut x, mut grids) = (panel.levels.at(0), panel.grids.at(0));
        let (mut left, is_grouped) = (self.args.cols.div_ceil(BLOCK), self.scales.groups > 1);
        let chunk_blocks = if panel.is_even { left } else { self.chunk_blocks };
        let (mut chunk, mut group, mut into_group) = (0, 0, 0);
        // SAFETY: the caller's. The slabs and the panel are padded to whole blocks.
        unsafe {
            let mut memory = MaybeUninit::<[[B::Floats; SLABS]; WIDTH]>::uninit();
            for token in panel.tokens() {
                for index in indices {
                    let first = self.args.y.at(token * self.args.rows + index * LANES);
                    prefetch(first);
                    prefetch(first.wrapping_add(LANES - 1));
                }
            }
            // Many totals must stay in memory, or the compiler moves the sums there.
            let totals = memory.as_mut_ptr();
            let totals = if WIDTH > 2 { std::hint::black_box(totals) } else { totals };
            // An even panel needs no totals, whose stores would queue behind those of the last pass's results.
            let is_direct = UNPACKED && panel.is_even;
            if !is_direct {
                // A zero that the compiler can see would become a call of `memset`.
                *totals = [[B::Floats::splat(std::hint::black_box(0.0)); SLABS]; WIDTH];
            }
            while left > 0 {
                let (mut sums, mut of_weights) =
                    ([[B::splat(0); SLABS]; WIDTH], [B::splat(0); SLABS]);
                let blocks = chunk_blocks.min(left);
                // A loop of unknown length is not unrolled, which would cost the wide panels their registers.
                let (rounds, each) = if UNPACKED && WIDTH > 4 { (1, blocks) } else { (blocks, 1) };
                for _ in 0..rounds {
                    for step in 0..each * STEPS {
                        let (mut weights, mut positions) =
                            ([B::splat(0); SLABS], [B::splat(0); SLABS]);
                        for s in 0..SLABS {
                            (weights[s], positions[s]) =
                                (slabs[s].weights(step), slabs[s].positions(step));
                            if !UNPACKED {
                                of_weights[s] =
                                    add_weights::<B, LEVEL_BITS>(of_weights[s], weights[s]);
                            }
                        }
                        for (token, sums) in sums.iter_mut().enumerate() {
                            let sixteen = x.add((step / (STEPS / 2) * WIDTH + token) * 16);
                            let inputs = match POSITION_BITS {
                                0 => B::splat(*sixteen.cast::<i32>().add(step % 4)),
                                _ => B::load_quarter(sixteen),
                            };
                            for s in 0..SLABS {
                                let own = if POSITION_BITS == 0 {
                                    inputs
                                } else {
                                    inputs.shuffle(positions[s])
                                };
                                sums[s] = sums[s].dot(own, weights[s]);
                            }
                        }
                    }
                    for slab in &mut slabs {
                        if !UNPACKED {
                            slab.look_ahead();
                        }
                        slab.advance(each);
                    }
                    x = x.add(each * BLOCK * WIDTH);
                }
                let [mut scales, mut weight_sums] = [[B::Floats::splat(1.0); SLABS]; 2];
                for s in 0..SLABS {
                    weight_sums[s] = match UNPACKED {
                        true => B::Floats::load(slabs[s].sums.add(chunk * VECTOR).cast::<f32>()),
                        false => whole_sums::<B, LEVEL_BITS>(of_weights[s]),
                    };
                    if is_grouped {
                        scales[s] = self.scales.load(indices[s], group);
                        prefetch(self.scales.address(indices[s], group + 16));
                    }
                }
                if is_direct {
                    coming.request(blocks);
                    return self.store_even::<B, SLABS, WIDTH>(
                        (&sums, weight_sums),
                        indices,
                        panel,
                    );
                }
                macro_rules! join {
                    ($scale:ident, $s:ident => $factor:expr) => {
                        for token in 0..WIDTH {
                            let grid = *grids.add(token);
                            let (offset, $scale) =
                                (B::Floats::splat(grid.offset), B::Floats::splat(grid.scale));
                            for $s in 0..SLABS {
                                let sum = sums[token][$s]
                                    .to_floats()
                                    .add_product(weight_sums[$s], offset);
                                (*totals)[token][$s] =
                                    (*totals)[token][$s].add_product(sum, $factor);
                            }
                        }
                    };
                }
                if is_grouped {
                    join!(scale, s => scale.mul(scales[s]))
                } else {
                    join!(scale, s => scale)
                }
                if UNPACKED {
                    coming.request(blocks);
                }
                (left, chunk, grids) =
                    (left.saturating_sub(chunk_blocks), chunk + 1, grids.add(WIDTH));
                into_group += chunk_blocks * BLOCK;
                if into_group == self.scales.group {
                    (group, into_group) = (group + 1, 0);
                }
            }
            for s in 0..SLABS {
                let scale = if is_grouped {
                    B::Floats::splat(1.0)
                } else {
                    self.scales.load(indices[s], 0)
                };
                for (token, totals) in panel.tokens().zip(&*totals) {
                    self.args.store(token, indices[s] * LANES, totals[s].mul(scale));
                }
            }
        }
    }

    /// Scales and stores the sums of whole rows.
    #[inline(always)]
    unsafe fn store_even<B: Bytes, const SLABS: usize, const WIDTH: usize>(
        &self,
        (sums, weight_sums): (&[[B; SLABS]; WIDTH], [B::Floats; SLABS]),
        indices: [usize; SLABS],
        panel: &Panel,
    ) {
        let (GemmArgs { y, rows, .. }, grids) = (*self.args, panel.grids.at(0));
        // SAFETY: the caller's.
        unsafe {
            let [mut scales, mut biases] = [weight_sums; 2];
            for (s, index) in indices.into_iter().enumerate() {
                (scales[s], biases[s]) =
                    (self.scales.load(index, 0), self.args.bias_of(index * LANES));
            }
            let counts = indices.map(|index| LANES.min(rows - index * LANES));
            for (place, sums) in sums.iter().enumerate() {
                if place < panel.count {
                    let (grid, first) =
                        (*grids.add(place), usize::from(panel.tokens[place]) * rows);
                    let (offset, scale) =
                        (B::Floats::splat(grid.offset), B::Floats::splat(grid.scale));
                    for s in 0..SLABS {
                        let sum =
                            sums[s].to_floats().add_product(weight_sums[s], offset).mul(scale);
                        let to = y.at(first + indices[s] * LANES);
                        biases[s].add_product(sum, scales[s]).store_first(to, counts[s]);
                    }
                }
            }
        }
    }
}
