//! The bitmap's kernel for many tokens, which lie in the lanes, so that zeros cost nothing.
//!
//! A tile of 16 rows x 64 columns is expanded into L1. Each row then walks the set bits of its mask:
//! one broadcast weight against that column of a panel, which is in L1 too.

use super::panels::{COLUMN_BLOCK, GemmArgs, Line, Panel, Panels, Scratch, with_constant};
use super::simd::{LANES, Lanes, vectorized};
use super::slabs::{Bitmap, BitmapColumns, Columns};
use super::{Filled, threads};
use crate::element::Element;
use std::ops::Range;

/// A task's slabs share each block of a panel while it is in L1.
const MOST_SLABS: usize = 16;

/// The most tokens that one expansion of a tile serves.
pub fn widest_panel(registers: usize) -> usize {
    LANES * (registers / 2).min(4)
}

pub fn multiply<T: Element>(matrix: &Filled<Bitmap, T>, args: &GemmArgs) {
    let vectors = widest_panel(args.set.registers()) / LANES;
    let panels = Panels::new(args, &[16, 32, 48, 64][..vectors]);
    let (panels, slabs) = (&panels.all, args.rows.div_ceil(LANES));
    let height = threads::items_per_task(slabs * panels.len(), args.cols * 16).min(MOST_SLABS);
    threads::run(slabs.div_ceil(height) * panels.len(), |task| {
        let (first, panel) = (task / panels.len() * height, &panels[task % panels.len()]);
        with_constant!(panel.width / LANES, [1, 2, 3, 4], VECTORS => {
            // SAFETY: the panel has this width, and no other task has these slabs with it.
            vectorized!(args.set, V => unsafe {
                band::<V, T, VECTORS>(matrix, args, panel, first..slabs.min(first + height))
            })
        });
    });
}

#[inline(always)]
unsafe fn band<V: Lanes, T: Element, const VECTORS: usize>(
    matrix: &Filled<Bitmap, T>,
    args: &GemmArgs,
    panel: &Panel,
    slabs: Range<usize>,
) {
    assert!(2 * VECTORS <= V::REGISTERS, "this width is never chosen");
    let slab_sums = LANES * VECTORS * LANES;
    let mut scratch = Scratch::for_sums(slabs.len() * slab_sums);
    let sums = scratch.floats().as_mut_ptr();
    let mut walks: Vec<_> = slabs.clone().map(|slab| matrix.walk(slab)).collect();
    let mut tile = [Line([0.0; LANES]); COLUMN_BLOCK];
    // SAFETY: the masks and the panel are padded to whole blocks, and the sums to whole slabs.
    unsafe {
        for first_column in (0..args.cols).step_by(COLUMN_BLOCK) {
            let x = panel.x.at(first_column * VECTORS * LANES);
            for (slab, stored_walk) in walks.iter_mut().enumerate() {
                let mut walk = *stored_walk;
                let masks = V::transpose_bits(walk.next_masks());
                for line in &mut tile {
                    walk.next::<V>().0.store(line.0.as_mut_ptr());
                }
                *stored_walk = walk;
                add_tile::<V, T, VECTORS>(&masks, &tile, x, sums.add(slab * slab_sums), &walk);
            }
        }
        args.store_transposed::<V>(panel, slabs.start * LANES..slabs.end * LANES, sums);
    }
}

#[inline(always)]
unsafe fn add_tile<V: Lanes, T, const VECTORS: usize>(
    masks: &[u64; LANES],
    tile: &[Line; COLUMN_BLOCK],
    x: *const f32,
    all_sums: *mut f32,
    next: &BitmapColumns<T>,
) {
    for (row, mut bits) in masks.iter().copied().enumerate() {
        next.request_part_of_tile(row);
        // SAFETY: the bits name columns of the tile and of the block of x; the row is the slab's.
        unsafe {
            let weights = tile.as_ptr().cast::<f32>().add(row);
            let stored = all_sums.add(row * VECTORS * LANES);
            let mut sums = [V::splat(0.0); VECTORS];
            for (vector, sum) in sums.iter_mut().enumerate() {
                *sum = V::load(stored.add(vector * LANES));
            }
            while bits != 0 {
                let at = bits.trailing_zeros() as usize * LANES;
                bits &= bits - 1;
                let weight = V::splat(*weights.add(at));
                for (vector, sum) in sums.iter_mut().enumerate() {
                    *sum = sum.add_product(weight, V::load(x.add(at * VECTORS + vector * LANES)));
                }
            }
            for (vector, sum) in sums.iter().enumerate() {
                sum.store(stored.add(vector * LANES));
            }
        }
    }
}
