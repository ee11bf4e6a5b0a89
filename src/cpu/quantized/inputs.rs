//! Rounds x to bytes: each chunk of a token's columns gets a scale, and a level that stands for zero.
//!
//! ```text
//! a panel   levels  [columns / 16][width][16]    grids  [chunk][width]
//! ```

use super::values::BLOCK;
use crate::cpu::panels::{GemmArgs, Scratch};
use crate::cpu::simd::LANES;
use crate::cpu::simd::bytes::{Bytes, on_bytes};
use crate::cpu::threads::{self, Shared};
use crate::precision::Bits;
use std::ops::Range;

const LONGEST_CHUNK: usize = 8 * BLOCK;

/// An input is `(level - zero) × scale`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Grid {
    pub scale: f32,
    pub zero: i32,
}

/// To the nearest whole number, in the low bits.
#[inline(always)]
fn whole(value: f32) -> u32 {
    (value + 12_582_912.0).to_bits()
}

impl Grid {
    /// Spreads the levels that `B` allows beside these weights from the lowest value to the highest,
    /// with zero among them. Values that are not finite give such a scale.
    #[inline(always)]
    fn around<B: Bytes>(values: &[[f32; LANES]], weights: Bits) -> Self {
        // An even number puts both ends of a symmetric span on levels, so that the errors of inputs that saturate
        // do not all have one sign. The level that is left takes an end that rounds outwards.
        let steps = if B::SATURATES && weights == Bits::Eight { 126.0 } else { 254.0 };
        // As whole numbers the bits are in the order of the magnitudes, with NaN last.
        let (mut above, mut below) = (0i32, 1u32 << 31);
        for value in values.as_flattened() {
            (above, below) = (above.max(value.to_bits() as i32), below.max(value.to_bits()));
        }
        let (highest, lowest) = (f32::from_bits(above as u32), f32::from_bits(below));
        let scale = highest * (1.0 / steps) - lowest * (1.0 / steps) + f32::MIN_POSITIVE;
        Self { scale, zero: i32::from(whole(-lowest * (1.0 / scale)) as u8) + B::LOWEST_INPUT }
    }

    #[inline(always)]
    fn round(self, inverse: f32, values: &[f32; LANES]) -> [u8; LANES] {
        let mut levels = [0; LANES];
        for (level, value) in levels.iter_mut().zip(values) {
            *level = whole(value * inverse).wrapping_add(self.zero as u32) as u8;
        }
        levels
    }
}

pub struct Panel {
    pub tokens: Range<usize>,
    pub width: usize,
    pub levels: Shared<u8>,
    pub grids: Shared<Grid>,
}

pub struct Inputs {
    pub panels: Vec<Panel>,
    _memory: Scratch,
}

impl Inputs {
    /// Cuts the tokens into panels of the widest of the rising `widths`, and the rest into the narrowest
    /// that holds it. Padding tokens hold stale bytes, and their sums are not stored.
    pub fn new(
        args: &GemmArgs,
        widths: &[usize],
        chunk: usize,
        bits: Bits,
        scales: Option<&[f32]>,
    ) -> Self {
        let (widest, chunks) = (widths[widths.len() - 1], args.cols.div_ceil(chunk));
        let token_bytes = chunks * (chunk + size_of::<Grid>());
        let mut memory =
            Scratch::for_inputs(args.tokens.next_multiple_of(widest) * token_bytes / 4);
        let start = memory.floats().as_mut_ptr().cast::<u8>();
        let place = |first: usize| {
            let tokens = first..args.tokens.min(first + widest);
            let width = widths[widths.partition_point(|&width| width < tokens.len())];
            let levels = start.wrapping_add(first * token_bytes);
            let grids = Shared::new(levels.wrapping_add(width * chunks * chunk).cast());
            Panel { tokens, width, levels: Shared::new(levels), grids }
        };
        let panels: Vec<_> = (0..args.tokens).step_by(widest).map(place).collect();
        let group = threads::items_per_task(panels.len(), widest * args.cols / 3);
        threads::run(panels.len().div_ceil(group), |task| {
            for panel in panels.iter().skip(task * group).take(group) {
                // SAFETY: the memory has room for the panel, which no other task has.
                on_bytes!(args.set, B => unsafe { fill::<B>(args, panel, chunk, bits, scales) });
            }
        });
        Self { panels, _memory: memory }
    }
}

#[inline(always)]
unsafe fn fill<B: Bytes>(
    args: &GemmArgs,
    panel: &Panel,
    chunk: usize,
    bits: Bits,
    scales: Option<&[f32]>,
) {
    let mut padded = [0.0; LONGEST_CHUNK];
    for (index, first) in (0..args.cols).step_by(chunk).enumerate() {
        let count = chunk.min(args.cols - first);
        let (values, scales) = (
            |token: usize| &args.x[token * args.cols + first..][..count],
            scales.map(|scales| &scales[first..]),
        );
        // SAFETY: the caller's.
        unsafe {
            // All grids come first, so that their long chains of latency overlap.
            let grids =
                std::slice::from_raw_parts_mut(panel.grids.at(index * panel.width), panel.width);
            grids.fill(Grid::default());
            for (grid, token) in grids.iter_mut().zip(panel.tokens.clone()) {
                *grid = Grid::around::<B>(in_blocks(values(token), scales, &mut padded), bits);
            }
            for (place, (&grid, token)) in grids.iter().zip(panel.tokens.clone()).enumerate() {
                let (inverse, to, width) = (1.0 / grid.scale, panel.levels, panel.width);
                for (at, values) in
                    (first / LANES..).zip(in_blocks(values(token), scales, &mut padded))
                {
                    *to.at((at * width + place) * LANES).cast() = grid.round(inverse, values);
                }
            }
        }
    }
}

/// Values times their scales, in whole blocks: where they are, or else in `padded`, whose rest is zero.
#[inline(always)]
fn in_blocks<'a>(
    values: &'a [f32],
    scales: Option<&[f32]>,
    padded: &'a mut [f32],
) -> &'a [[f32; LANES]] {
    match scales {
        None if values.len().is_multiple_of(BLOCK) => return values.as_chunks().0,
        None => padded[..values.len()].copy_from_slice(values),
        Some(scales) => {
            for ((to, value), scale) in padded.iter_mut().zip(values).zip(scales) {
                *to = value * scale;
            }
        }
    }
    let end = values.len().next_multiple_of(BLOCK);
    padded[values.len()..end].fill(0.0);
    padded[..end].as_chunks().0
}
