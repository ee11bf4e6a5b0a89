//! Functions of each row's values.

use super::Places;
use crate::cpu::dense::dot;
use crate::cpu::math::exp2;
use crate::cpu::rowwise::{highest, total};
use crate::cpu::select::value_key;
use crate::cpu::simd::{InstructionSet, Lanes, vectorized};
use crate::cpu::threads::Shared;
use crate::cpu::zeroed;
use crate::error::Result;
use crate::format::{RowFunction, TASK_ENTRIES, WHOLE_ROWS};
use std::f32::consts::LOG2_E;
use std::ops::Range;

impl Places {
    /// For `[heads][entries]` values, of which there is at least one. `pulls` is the gradient that `SoftmaxGradient` takes,
    /// and for the others anything as long.
    pub fn map_rows(
        &self,
        function: RowFunction,
        values: &[f32],
        pulls: &[f32],
    ) -> Result<Vec<f32>> {
        let (set, nnz) = (InstructionSet::current(), self.columns.len());
        assert!(values.len().is_multiple_of(nnz) && pulls.len() == values.len());
        let mut result = zeroed(values.len())?;
        let all = Shared::new(result.as_mut_ptr());
        self.for_each_task(16 * values.len() / nnz, |tasks| {
            // SAFETY: each row belongs to one task.
            vectorized!(set, V => unsafe {
                for first in (0..values.len()).step_by(nnz) {
                    for task in tasks.clone() {
                        let starts = self.starts_within(task);
                        let own = first + starts[0] as usize..first + starts[starts.len() - 1] as usize;
                        let out = std::slice::from_raw_parts_mut(all.at(own.start), own.len());
                        apply::<V>(function, starts, &values[own.clone()], &pulls[own], out);
                    }
                }
            })
        });
        Ok(result)
    }

    /// Of the rows that start in a task, and where the last one ends.
    #[inline(always)]
    fn starts_within(&self, task: usize) -> &[u32] {
        let [row, entry, slot] = self.partition.tasks[task];
        let end = match slot {
            WHOLE_ROWS => self.partition.tasks[task + 1][0],
            _ => row + u32::from(entry == self.starts[row as usize]),
        };
        &self.starts[row as usize..=end as usize]
    }
}

#[inline(always)]
fn spans(starts: &[u32]) -> impl Iterator<Item = Range<usize>> {
    starts.windows(2).map(|pair| (pair[0] - starts[0]) as usize..(pair[1] - starts[0]) as usize)
}

/// Sums go by pieces into f64, so that a long row loses no more than a short one.
#[inline(always)]
unsafe fn apply<V: Lanes>(
    function: RowFunction,
    starts: &[u32],
    values: &[f32],
    pulls: &[f32],
    out: &mut [f32],
) {
    // SAFETY: the caller has `V`'s instruction set, and the slices are equally long.
    unsafe {
        match function {
            RowFunction::Softmax => {
                for row in spans(starts) {
                    let top = highest::<V>(&values[row.clone()], f32::MIN);
                    out[row].fill(top);
                }
                // Rows are mostly shorter than a few vectors, so the powers run through all of them.
                for (out, value) in out.iter_mut().zip(values) {
                    *out = exp2::<V>((value - *out) * LOG2_E);
                }
                for row in spans(starts) {
                    let mut sum = 0.0;
                    for piece in out[row.clone()].chunks(TASK_ENTRIES) {
                        sum += f64::from(total::<V, false>(piece, 0.0));
                    }
                    let share = if sum == 0.0 { 0.0 } else { 1.0 / sum as f32 };
                    out[row].iter_mut().for_each(|out| *out *= share);
                }
            }
            RowFunction::SoftmaxGradient => {
                for row in spans(starts) {
                    let (shares, pulls, mut mean) =
                        (&values[row.clone()], &pulls[row.clone()], 0.0);
                    for (shares, pulls) in
                        shares.chunks(TASK_ENTRIES).zip(pulls.chunks(TASK_ENTRIES))
                    {
                        mean += f64::from(dot::<V, f32>(shares, pulls));
                    }
                    for (out, (share, pull)) in out[row].iter_mut().zip(shares.iter().zip(pulls)) {
                        *out = share * (pull - mean as f32);
                    }
                }
            }
            RowFunction::FirstHighest => {
                for row in spans(starts) {
                    if let Some(first) = row.rev().max_by_key(|&at| value_key(values[at])) {
                        out[first] = 1.0;
                    }
                }
            }
        }
    }
}
