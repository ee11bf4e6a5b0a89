//! Products of plain f32 matrices as they lie. The left one is broadcast from where it is, and the right one is copied to
//! panels as it is needed, so a weight needs no packed copy.
//!
//! ```text
//! a panel  [depth][up to 64 columns]        sums  [row][columns]  =  left [row][depth] x panel
//! ```

use super::panels::{Scratch, with_constant};
use super::simd::{InstructionSet, LANES, Lanes, prefetch, vectorized};
use super::threads::{self, Shared};
use super::transpose::{copy_run, transpose};
use crate::error::{Result, reserved};

/// The rows of a panel that are multiplied at once, which stay in the second cache.
pub(super) const DEPTH: usize = 1024;
/// The values of all the panels that a task holds at once.
const PANEL_VALUES: usize = 96 << 10;
/// A band's rows of the left matrix stay in the second cache, and outweigh the copying of each panel.
const MOST_BAND_ROWS: usize = 264;
/// Every tile's height divides it.
pub(super) const ROW_UNIT: usize = 24;

/// What the sums of a tile start from.
#[derive(Clone, Copy)]
pub(super) enum Start<'a> {
    Zero,
    /// One value for each row, or for each column.
    Rows(&'a [f32]),
    Columns(&'a [f32]),
    /// What the result holds.
    Sums,
}

/// Some rows of the left matrix, and as many of the result. Each pointer has the distance between its rows.
#[derive(Clone, Copy)]
pub(super) struct Band {
    pub left: (*const f32, usize),
    pub y: (*mut f32, usize),
    pub rows: usize,
}

/// The most vectors of a panel's row.
pub(super) fn widest_panel(set: InstructionSet) -> usize {
    if set.registers() >= 32 { 4 } else { 1 }
}

impl Band {
    /// Multiplies by a panel of so many columns, whose rows are padded to whole vectors.
    ///
    /// # Safety
    /// The band has this depth and these columns, of which there are no more than the widest panel's.
    pub unsafe fn multiply(
        &self,
        set: InstructionSet,
        panel: *const f32,
        (depth, columns): (usize, usize),
        start: Start,
    ) {
        with_constant!(columns.div_ceil(LANES), [1, 2, 3, 4], VECTORS => {
            // SAFETY: the caller's.
            vectorized!(set, V => unsafe {
                const ROWS: usize = if V::REGISTERS < 8 { 2 } else if V::REGISTERS < 32 || VECTORS == 4 { 6 } else { 8 };
                if VECTORS == 1 || V::REGISTERS >= 32 {
                    for top in (0..self.rows).step_by(ROWS) {
                        self.tile::<V, ROWS, VECTORS>(top, panel, (depth, columns), start)
                    }
                }
            })
        })
    }

    #[inline(always)]
    unsafe fn tile<V: Lanes, const ROWS: usize, const VECTORS: usize>(
        &self,
        top: usize,
        panel: *const f32,
        (depth, columns): (usize, usize),
        start: Start,
    ) {
        let count =
            |vector: usize| if vector + 1 < VECTORS { LANES } else { columns - vector * LANES };
        // SAFETY: the caller's. Past the band's end its last row is repeated, and not stored.
        unsafe {
            let left: [_; ROWS] = std::array::from_fn(|row| {
                self.left.0.add((top + row).min(self.rows - 1) * self.left.1)
            });
            let (mut sums, height) = ([[V::splat(0.0); VECTORS]; ROWS], ROWS.min(self.rows - top));
            let y = |row: usize, vector: usize| {
                self.y.0.wrapping_add((top + row) * self.y.1 + vector * LANES)
            };
            for row in 0..height {
                (0..=VECTORS).for_each(|vector| prefetch(y(row, vector)));
            }
            for at in 0..depth {
                let mut right = [V::splat(0.0); VECTORS];
                for (vector, values) in right.iter_mut().enumerate() {
                    *values = V::load(panel.add((at * VECTORS + vector) * LANES));
                }
                for (sums, left) in sums.iter_mut().zip(left) {
                    let factor = V::splat(*left.add(at));
                    for (sum, &values) in sums.iter_mut().zip(&right) {
                        *sum = sum.add_product(factor, values);
                    }
                }
            }
            // A loop of unknown length over the sums themselves would keep them in memory throughout.
            let mut totals = [[V::splat(0.0); VECTORS]; ROWS];
            for (totals, sums) in totals.iter_mut().zip(&sums) {
                for (total, &sum) in totals.iter_mut().zip(sums) {
                    *total = sum;
                }
            }
            for (row, totals) in std::hint::black_box(&totals)[..height].iter().enumerate() {
                for (vector, total) in totals.iter().enumerate() {
                    let before = match start {
                        Start::Zero => V::splat(0.0),
                        Start::Rows(values) => V::splat(*values.get_unchecked(top + row)),
                        Start::Columns(values) => {
                            V::load_first(values.as_ptr().add(vector * LANES), count(vector))
                        }
                        Start::Sums => V::load_first(y(row, vector), count(vector)),
                    };
                    total.add(before).store_first(y(row, vector), count(vector));
                }
            }
        }
    }
}

/// Some matrices of one shape.
pub struct Stack<'a> {
    pub values: &'a [f32],
    /// Where each starts.
    pub starts: Vec<usize>,
    /// From row to row, and from column to column.
    pub strides: [usize; 2],
}

impl Stack<'_> {
    fn holds(&self, [rows, cols]: [usize; 2]) -> bool {
        let last = (rows - 1) * self.strides[0] + (cols - 1) * self.strides[1];
        self.starts.iter().all(|start| start + last < self.values.len())
    }
}

/// `[rows][depth]` times `[depth][cols]` for each pair, plus a bias for each column. No size is zero. The left rows are
/// contiguous, as are the right rows or columns.
pub fn multiply_stacks(
    left: &Stack,
    right: &Stack,
    [rows, depth, cols]: [usize; 3],
    bias: Option<&[f32]>,
) -> Result<Vec<f32>> {
    assert!(
        left.holds([rows, depth])
            && right.holds([depth, cols])
            && left.starts.len() == right.starts.len()
    );
    assert!(
        left.strides[1] == 1
            && right.strides.contains(&1)
            && bias.is_none_or(|bias| bias.len() == cols)
    );
    let (set, pairs) = (InstructionSet::current(), left.starts.len());
    let (width, step) = (widest_panel(set) * LANES, depth.div_ceil(depth.div_ceil(DEPTH)));
    let height = rows.div_ceil(rows.div_ceil(MOST_BAND_ROWS)).next_multiple_of(ROW_UNIT);
    let (bands, wanted) = (rows.div_ceil(height), 4 * threads::count());
    let block = (PANEL_VALUES / step)
        .min(cols.div_ceil(wanted.div_ceil(pairs * bands)))
        .next_multiple_of(width);
    let (blocks, mut result) =
        (cols.div_ceil(block), reserved::<f32>((pairs * rows).saturating_mul(cols))?);
    let y = Shared::new(result.as_mut_ptr());
    threads::run(pairs * bands * blocks, |task| {
        let (pair, top, first) =
            (task / (bands * blocks), task / blocks % bands * height, task % blocks * block);
        let (end, mut scratch) = (rows.min(top + height), Scratch::for_patches(step * block));
        let memory = scratch.floats().as_mut_ptr();
        let panels = || {
            (first..cols.min(first + block)).step_by(width).map(|column| {
                (column, width.min(cols - column), memory.wrapping_add((column - first) * step))
            })
        };
        for at in (0..depth).step_by(step) {
            let own = step.min(depth - at);
            // SAFETY: both stacks were checked, the scratch space has room, and no other task has this part of the result.
            unsafe {
                for (column, count, panel) in panels() {
                    let from = right.values.as_ptr().add(
                        right.starts[pair] + at * right.strides[0] + column * right.strides[1],
                    );
                    copy_panel(set, (from, right.strides), (own, count), panel);
                }
                for row in (top..end).step_by(ROW_UNIT) {
                    for (column, count, panel) in panels() {
                        let band = Band {
                            left: (
                                left.values
                                    .as_ptr()
                                    .add(left.starts[pair] + row * left.strides[0] + at),
                                left.strides[0],
                            ),
                            y: (y.at((pair * rows + row) * cols + column), cols),
                            rows: ROW_UNIT.min(end - row),
                        };
                        let start = if at > 0 {
                            Start::Sums
                        } else {
                            bias.map_or(Start::Zero, |all| Start::Columns(&all[column..]))
                        };
                        band.multiply(set, panel, (own, count), start);
                    }
                }
            }
        }
    });
    // SAFETY: the tasks cover the result.
    unsafe { result.set_len(pairs * rows * cols) };
    Ok(result)
}

unsafe fn copy_panel(
    set: InstructionSet,
    (from, strides): (*const f32, [usize; 2]),
    (depth, columns): (usize, usize),
    to: *mut f32,
) {
    let width = columns.next_multiple_of(LANES);
    // SAFETY: the caller's.
    unsafe {
        // Stale padding may be subnormal, which is slow to multiply.
        if width > columns {
            to.write_bytes(0, depth * width);
        }
        if strides[1] != 1 {
            return transpose(set, (from, strides[1]), (columns, depth), (to, width), true);
        }
    }
    // SAFETY: the caller's.
    vectorized!(set, V => unsafe {
        for row in 0..depth {
            copy_run::<V>((from.add(row * strides[0]), 1), to.add(row * width), columns)
        }
    })
}
