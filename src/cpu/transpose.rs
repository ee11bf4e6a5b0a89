//! Copies between layouts: runs, and transposes in blocks of sixteen by sixteen.

use super::simd::{InstructionSet, LANES, Lanes, vectorized};
use super::threads::{self, Shared};
use crate::error::{Result, reserved};

/// Transposes `rows x cols` values. Each pointer has the distance between its rows. The side that is not in the cache
/// is the one to go along: the source's rows, or else the result's.
///
/// # Safety
/// Both hold such a matrix, and they do not overlap.
pub unsafe fn transpose(
    set: InstructionSet,
    (from, from_stride): (*const f32, usize),
    (rows, cols): (usize, usize),
    (to, to_stride): (*mut f32, usize),
    goes_along_source: bool,
) {
    let (outer, inner) = if goes_along_source { (rows, cols) } else { (cols, rows) };
    // SAFETY: the caller's.
    vectorized!(set, V => unsafe {
        for slow in (0..outer).step_by(LANES) {
            for fast in (0..inner).step_by(LANES) {
                let (top, left) = if goes_along_source { (slow, fast) } else { (fast, slow) };
                let (height, width) = (LANES.min(rows - top), LANES.min(cols - left));
                let (from, to) = (from.add(top * from_stride + left), to.add(left * to_stride + top));
                let mut block = [V::splat(0.0); LANES];
                for (row, vector) in block.iter_mut().enumerate() {
                    *vector = V::load_first(from.add(row.min(height - 1) * from_stride), width);
                }
                for (column, vector) in V::transpose(block).into_iter().enumerate() {
                    if column < width {
                        vector.store_first(to.add(column * to_stride), height);
                    }
                }
            }
        }
    })
}

/// The transpose of each of some matrices. No size is zero.
pub fn transposed(values: &[f32], (rows, cols): (usize, usize)) -> Result<Vec<f32>> {
    /// A task has a square of this side.
    const SIDE: usize = 128;
    assert!(values.len().is_multiple_of(rows * cols));
    let (set, mut result) = (InstructionSet::current(), reserved::<f32>(values.len())?);
    let (to, down, across) =
        (Shared::new(result.as_mut_ptr()), rows.div_ceil(SIDE), cols.div_ceil(SIDE));
    let squares = values.len() / (rows * cols) * down * across;
    let each = threads::items_per_task(squares, rows.min(SIDE) * cols.min(SIDE) / 2);
    threads::run(squares.div_ceil(each), |task| {
        for square in task * each..squares.min((task + 1) * each) {
            let (start, top, left) = (
                square / (down * across) * rows * cols,
                square % down * SIDE,
                square / down % across * SIDE,
            );
            let size = (SIDE.min(rows - top), SIDE.min(cols - left));
            // SAFETY: the square lies inside its matrix, and no other task has it.
            unsafe {
                let from = (values.as_ptr().add(start + top * cols + left), cols);
                transpose(set, from, size, (to.at(start + left * rows + top), rows), cols > rows)
            }
        }
    });
    // SAFETY: the squares cover all matrices.
    unsafe { result.set_len(values.len()) };
    Ok(result)
}

/// Copies `count` values that lie `step` apart. For short runs, a call of `memcpy` would cost more than the copy.
///
/// # Safety
/// They exist, `to` has room, and `V`'s instruction set is there.
#[inline(always)]
pub unsafe fn copy_run<V: Lanes>((from, step): (*const f32, usize), to: *mut f32, count: usize) {
    // SAFETY: the caller's.
    unsafe {
        if step > 2 {
            return (0..count).for_each(|at| *to.add(at) = *from.add(at * step));
        }
        let mut at = 0;
        while at < count {
            let length = LANES.min(count - at);
            let values = if step == 1 {
                V::load_first(from.add(at), length)
            } else {
                V::load_evens(from.add(2 * at), length)
            };
            values.store_first(to.add(at), length);
            at += LANES;
        }
    }
}
