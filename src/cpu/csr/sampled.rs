//! The product of two dense matrices, at the entries only.

use super::{LOOKAHEAD, Places};
use crate::cpu::dense::dot;
use crate::cpu::panels::with_constant;
use crate::cpu::simd::{InstructionSet, LANES, Lanes, prefetch, vectorized};
use crate::cpu::threads::Shared;
use crate::cpu::zeroed;
use crate::error::Result;

/// Up to so many values, a row stays in registers, and a later one is asked for whole.
const MOST_HELD: usize = 4 * LANES;

impl Places {
    /// For each head and entry, its row of `left` times its column's row of `right`. Those are `[heads][rows][n]` and
    /// `[heads][cols][n]`, and are not empty.
    pub fn sampled_product(&self, left: &[f32], right: &[f32], n: usize) -> Result<Vec<f32>> {
        let (set, heads, nnz) =
            (InstructionSet::current(), right.len() / (self.cols * n), self.columns.len());
        assert!(left.len() == heads * self.rows() * n && right.len() == heads * self.cols * n);
        let mut result = zeroed(heads.saturating_mul(nnz))?;
        for (head, (left, right)) in
            left.chunks(self.rows() * n).zip(right.chunks(self.cols * n)).enumerate()
        {
            let out = Shared::new(result[head * nnz..].as_mut_ptr());
            self.for_each_task(n, |tasks| {
                with_constant!(n.min(MOST_HELD).div_ceil(LANES), [1, 2, 3, 4], VECTORS => {
                    // SAFETY: both hold `n` values for each row, and each task has entries of its own.
                    vectorized!(set, V => unsafe {
                        for task in tasks {
                            self.sample_task::<V, VECTORS>(task, left, right, n, out.at(0));
                        }
                    })
                })
            });
        }
        Ok(result)
    }

    #[inline(always)]
    unsafe fn sample_task<V: Lanes, const VECTORS: usize>(
        &self,
        task: usize,
        left: &[f32],
        right: &[f32],
        n: usize,
        out: *mut f32,
    ) {
        let (held, last_entry) = (n.min(MOST_HELD), self.columns.len().saturating_sub(1));
        // SAFETY: the caller's. Entries index the columns, and those the rows of `right`.
        unsafe {
            let row_of =
                |entry: usize| right.as_ptr().add(*self.columns.get_unchecked(entry) as usize * n);
            let width =
                |vector: usize| if vector + 1 < VECTORS { LANES } else { held - vector * LANES };
            for run in self.runs(task) {
                let (row, mut own) = (&left[run.row * n..][..n], [V::splat(0.0); VECTORS]);
                for (vector, own) in own.iter_mut().enumerate() {
                    *own = V::load_first(row.as_ptr().add(vector * LANES), width(vector));
                }
                for entry in run.entries {
                    let (other, later) = (row_of(entry), row_of(last_entry.min(entry + LOOKAHEAD)));
                    let mut sum = V::splat(0.0);
                    prefetch(later.add(held - 1));
                    for (vector, &own) in own.iter().enumerate() {
                        prefetch(later.add(vector * LANES));
                        sum = sum.add_product(
                            own,
                            V::load_first(other.add(vector * LANES), width(vector)),
                        );
                    }
                    *out.add(entry) = sum.sum();
                    if n > held {
                        *out.add(entry) += dot::<V, f32>(
                            &row[held..],
                            std::slice::from_raw_parts(other.add(held), n - held),
                        );
                    }
                }
            }
        }
    }
}
