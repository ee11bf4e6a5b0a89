//! The structure for a layer that skips inputs: each input's weights lie together.
//!
//! ```text
//! levels  [input, padded to 32][vector][64 outputs]
//! ```
//!
//! Interleaving the vectors of four inputs gives one dense step for each of four slabs. The outputs
//! within a vector are in the order that undoes that.

use super::values::{BLOCK, Levels, nibbles};
use crate::cpu::simd::bytes::{Bytes, VECTOR};
use crate::cpu::simd::{LANES, prefetch};
use crate::format::{Band, Rounded};
use crate::precision::Bits;
use rayon::prelude::*;

#[derive(Clone)]
pub struct ByInput {
    /// The outputs, padded to whole lines.
    pub stride: usize,
}

/// Its own inverse.
fn place(output: usize) -> usize {
    output & !60 | (output & 12) << 2 | (output & 48) >> 2
}

impl ByInput {
    /// With the stream of levels.
    pub fn new(matrix: &Rounded) -> (Self, Vec<i8>) {
        let (rows, cols) = matrix.dims();
        let stride = rows.next_multiple_of(VECTOR * 8 / matrix.bits().count());
        let mut stream = vec![0; cols.next_multiple_of(BLOCK) * stride];
        stream.par_chunks_mut(BLOCK * stride).enumerate().for_each(|(block, stream)| {
            for (row, levels) in matrix.levels().chunks(cols).enumerate() {
                for (column, &level) in levels[block * BLOCK..].iter().take(BLOCK).enumerate() {
                    stream[column * stride + place(row)] = level;
                }
            }
        });
        (Self { stride }, stream)
    }

    pub fn unpack(&self, levels: &Levels, cols: usize, slab: usize, band: &mut Band) {
        for (column, row) in (0..cols).flat_map(|column| (0..LANES).map(move |row| (column, row))) {
            band.set(row, column, levels.at(column * self.stride + place(slab * LANES + row)));
        }
    }

    /// Writes so many dense steps of the four or eight slabs in a line of each input, `apart` bytes apart.
    ///
    /// # Safety
    /// The line exists, `to` has room, and `B`'s instruction set is there.
    #[inline(always)]
    pub unsafe fn transpose<B: Bytes>(
        &self,
        levels: &Levels,
        (line, steps): (usize, usize),
        (to, apart): (*mut u8, usize),
    ) {
        let row_bytes = self.stride * levels.bits.count() / 8;
        for step in 0..steps {
            let first = levels.address(0).wrapping_add(4 * step * row_bytes + line * VECTOR);
            // SAFETY: the caller's.
            unsafe {
                let mut rows = [B::splat(0); 4];
                for (input, row) in rows.iter_mut().enumerate() {
                    prefetch(first.wrapping_add((input + 32) * row_bytes));
                    *row = B::load(first.add(input * row_bytes));
                }
                for (slab, weights) in B::interleave(rows).into_iter().enumerate() {
                    let to = to.add(slab * apart + step * VECTOR);
                    if levels.bits == Bits::Four {
                        nibbles(weights, 0).store(to);
                        nibbles(weights, 1).store(to.add(4 * apart));
                    } else {
                        weights.store(to);
                    }
                }
            }
        }
    }
}
