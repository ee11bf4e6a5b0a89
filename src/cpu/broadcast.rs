//! The kernel with outputs in the lanes: each column of a slab meets each token's broadcast input.
//!
//! It multiplies a column's zeros too, but has no branch and reads the weights as one stream. That
//! makes it the fastest for few tokens, and for layouts whose columns are full.

use super::panels::{GemmArgs, Panel, Panels, with_constant};
use super::simd::{LANES, Lanes, vectorized};
use super::slabs::{Columns, Slabs};
use super::threads;
use std::ops::Range;

/// A task's weights stay in L2 while it goes through the panels.
const TASK_BYTES: usize = 256 << 10;

/// The most tokens that one pass over the weights serves.
pub fn widest_panel(registers: usize) -> usize {
    LANES.min(registers - 2)
}

pub fn multiply(matrix: &impl Slabs, args: &GemmArgs) {
    const WIDTHS: [usize; 8] = [1, 2, 3, 4, 6, 8, 12, 16];
    let widest = widest_panel(args.set.registers());
    let panels = Panels::new(args, &WIDTHS[..WIDTHS.partition_point(|&width| width <= widest)]);
    let (panels, slabs) = (&panels.all, args.rows.div_ceil(LANES));
    let slab_bytes = matrix.size_in_bytes().div_ceil(slabs);
    let mut height = threads::items_per_task(slabs, slab_bytes * (args.tokens + 8) / 48);
    if panels.len() > 1 {
        height = height.min(TASK_BYTES.div_ceil(slab_bytes));
    }
    threads::run(slabs.div_ceil(height), |task| {
        let slabs = task * height..slabs.min((task + 1) * height);
        for panel in panels {
            with_constant!(panel.width, [1, 2, 3, 4, 6, 8, 12, 16], WIDTH => {
                // SAFETY: the panel has this width, and each task has slabs of its own.
                vectorized!(args.set, V => unsafe {
                    pass::<V, WIDTH>(matrix, args, panel, slabs.clone())
                })
            });
        }
    });
}

#[inline(always)]
unsafe fn pass<V: Lanes, const WIDTH: usize>(
    matrix: &impl Slabs,
    args: &GemmArgs,
    panel: &Panel,
    slabs: Range<usize>,
) {
    const UNROLL: usize = 4;
    assert!(WIDTH + 2 <= V::REGISTERS, "this width is never chosen for this instruction set");
    // Few tokens take turns over several sets of sums, to hide the latency of each addition.
    let sets = (V::REGISTERS.min(16) / 2 / WIDTH).clamp(1, UNROLL);
    for slab in slabs {
        let (mut columns, count) = matrix.columns(slab);
        // SAFETY: exactly `count` columns are taken, and the panel holds each one's inputs.
        unsafe {
            let mut sums = [[V::splat(0.0); WIDTH]; UNROLL];
            for _ in 0..count / UNROLL {
                columns.look_ahead(UNROLL);
                add_column(&mut sums[0], &mut columns, panel);
                add_column(&mut sums[1 % sets], &mut columns, panel);
                add_column(&mut sums[2 % sets], &mut columns, panel);
                add_column(&mut sums[3 % sets], &mut columns, panel);
            }
            for _ in 0..count % UNROLL {
                add_column(&mut sums[0], &mut columns, panel);
            }
            let mut totals = sums[0];
            for set in &sums[1..sets] {
                for (total, &sum) in totals.iter_mut().zip(set) {
                    *total = total.add(sum);
                }
            }
            for (token, total) in panel.tokens.clone().zip(totals) {
                args.store(token, slab * LANES, total);
            }
        }
    }
}

#[inline(always)]
unsafe fn add_column<V: Lanes, const WIDTH: usize>(
    sums: &mut [V; WIDTH],
    columns: &mut impl Columns,
    panel: &Panel,
) {
    // SAFETY: the caller's.
    unsafe {
        let (weights, column) = columns.next::<V>();
        let x = panel.x.at(column * WIDTH);
        for (token, sum) in sums.iter_mut().enumerate() {
            *sum = sum.add_product(weights, V::splat(*x.add(token)));
        }
    }
}
