//! The structures with a fixed number of slots in each block of 32 columns: dense and N:16.
//!
//! ```text
//! levels     [slab][block][step][16 rows][4 slots]
//! positions  [slab][block][line][16 rows][4 slots]  a line has the positions of two steps, or of four
//! ```
//!
//! A step is one dot product of bytes. A dense one takes four neighbouring inputs. Any other shuffles
//! its four out of sixteen, by positions of four bits or, for 2:4, by two bits within each four.

use super::values::{BLOCK, Levels, lines};
use crate::cpu::panels::Line;
use crate::cpu::simd::LANES;
use crate::cpu::simd::bytes::VECTOR;
use crate::format::{Band, Rounded, Slots, visit_bits};
use rayon::prelude::*;

/// The fastest first.
const KINDS: [Slots; 4] =
    [Slots { n: 4, m: 16 }, Slots::TWO_FOUR, Slots { n: 8, m: 16 }, Slots::ALL];

#[derive(Clone)]
pub struct Regular {
    /// Of one block.
    pub steps: usize,
    pub position_bits: usize,
    pub positions: Vec<Line>,
    pub holes: Vec<u32>,
    pub blocks: usize,
}

impl Regular {
    /// With the stream of levels, if the mask has one of these structures.
    pub fn new(matrix: &Rounded) -> Option<(Self, Vec<i8>)> {
        let (mask, (rows, cols)) = (matrix.mask(), matrix.dims());
        let (slots, holes) =
            KINDS.into_iter().find_map(|slots| Some((slots, slots.holes(mask)?)))?;
        let (steps, blocks) =
            (BLOCK / 4 * slots.n as usize / slots.m as usize, cols.div_ceil(BLOCK));
        let position_bits = if slots == Slots::ALL { 0 } else { slots.m.ilog2() as usize };
        let (count, block_lines) = (rows.div_ceil(LANES) * blocks, steps * position_bits / 8);
        let (mut stream, mut positions) =
            (vec![0; count * steps * VECTOR], lines(count * block_lines));
        let visit = |block: usize, each: &mut dyn FnMut(usize, usize, usize, usize)| {
            for (lane, row) in (block / blocks * LANES..).take(LANES).enumerate() {
                let (mut slot, first) = (0, block % blocks * BLOCK);
                visit_bits(
                    [slots.around(mask.word(row, block % blocks)).into()].into_iter(),
                    |bit| {
                        each(slot / 4, 4 * lane + slot % 4, row, first + bit);
                        slot += 1;
                    },
                );
            }
        };
        stream.par_chunks_mut(steps * VECTOR).enumerate().for_each(|(block, levels)| {
            let (top, left) = (block / blocks * LANES, block % blocks * BLOCK);
            if position_bits > 0 || top + LANES > rows || left + BLOCK > cols {
                return visit(block, &mut |step, at, row, column| {
                    levels[step * VECTOR + at] = matrix.level(row, column)
                });
            }
            for (at, four) in levels.as_chunks_mut::<4>().0.iter_mut().enumerate() {
                four.copy_from_slice(
                    &matrix.levels()[(top + at % LANES) * cols + left + at / LANES * 4..][..4],
                );
            }
        });
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut positions);
        bytes.par_chunks_mut((block_lines * VECTOR).max(1)).enumerate().for_each(
            |(block, bytes)| {
                visit(block, &mut |step, at, _, column| {
                    let (bit, position) = (step * position_bits, column & (slots.m as usize - 1));
                    bytes[bit / 8 * VECTOR + at] |= (position as u8) << (bit % 8);
                });
            },
        );
        Some((Self { steps, position_bits, positions, holes, blocks }, stream))
    }

    pub fn unpack(&self, levels: &Levels, slab: usize, band: &mut Band) {
        let (positions, bits): (&[u8], _) =
            (bytemuck::cast_slice(&self.positions), self.position_bits);
        for index in 0..self.blocks * self.steps {
            let (vector, step) = (slab * self.blocks * self.steps + index, index % self.steps);
            for at in 0..VECTOR {
                let position = || {
                    let byte = positions[vector * bits / 8 * VECTOR + at];
                    usize::from(byte >> (vector * bits % 8)) & ((1 << bits) - 1)
                };
                let within = match bits {
                    0 => 4 * step + at % 4,
                    2 => 8 * step + at % 4 / 2 * 4 + position(),
                    _ => 2 * step / self.steps * 16 + position(),
                };
                band.set(
                    at / 4,
                    index / self.steps * BLOCK + within,
                    levels.at(vector * VECTOR + at),
                );
            }
        }
    }

    pub fn size_in_bytes(&self) -> usize {
        size_of_val(&self.positions[..]) + size_of_val(&self.holes[..])
    }
}

/// Evaluates an expression with constants bound to a regular structure's parameters.
macro_rules! with_regular {
    ($regular:expr, $bits:expr, $steps:ident, $levels:ident, $positions:ident => $body:expr) => {
        with_regular!(@among ($regular.steps, $bits.count(), $regular.position_bits), $steps, $levels, $positions => $body;
            (8, 8, 0), (8, 4, 0), (4, 8, 2), (4, 4, 2), (4, 8, 4), (4, 4, 4), (2, 8, 4), (2, 4, 4))
    };
    (@among $key:expr, $steps:ident, $levels:ident, $positions:ident => $body:expr; $(($s:literal, $l:literal, $p:literal)),+) => {
        match $key {
            $(($s, $l, $p) => {
                const $steps: usize = $s;
                const $levels: usize = $l;
                const $positions: usize = $p;
                $body
            })+
            other => unreachable!("no structure is {other:?}"),
        }
    };
}
pub(super) use with_regular;
