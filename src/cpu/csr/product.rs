//! The rows times a dense `[cols][n]` matrix.

use super::{LOOKAHEAD, Places, Run};
use crate::cpu::panels::with_constant;
use crate::cpu::simd::{InstructionSet, LANES, Lanes, prefetch, vectorized};
use crate::cpu::threads::{self, Shared};
use crate::cpu::zeroed;
use crate::element::Element;
use crate::error::{Result, filled};
use crate::format::{TASK_ENTRIES, WHOLE_ROWS};
use std::ops::Range;

/// Where sums go: a row's to the result, and a piece's to its slot.
struct Sums {
    whole: Shared<f32>,
    partial: Shared<f32>,
    n: usize,
}

impl Sums {
    #[inline(always)]
    fn of(&self, run: &Run) -> *mut f32 {
        match run.slot {
            WHOLE_ROWS => self.whole.at(run.row * self.n),
            slot => self.partial.at(slot as usize * self.n),
        }
    }
}

impl Places {
    /// `[rows][n]`, with `bias[row]` added to each row.
    pub fn multiply<T: Element>(
        &self,
        values: &[T],
        x: &[f32],
        n: usize,
        bias: Option<&[f32]>,
    ) -> Result<Vec<f32>> {
        let mut y = zeroed(self.rows().saturating_mul(n))?;
        self.multiply_into(values, x, n, &mut y)?;
        for (row, bias) in y.chunks_mut(n).zip(bias.unwrap_or_default()) {
            row.iter_mut().for_each(|y| *y += bias);
        }
        Ok(y)
    }

    /// `[heads][entries]` and `[heads][cols][n]` to `[heads][rows][n]`, where no size is zero. `order` says where each
    /// entry has its value, if that is not its own place.
    pub fn multiply_heads(
        &self,
        values: &[f32],
        order: Option<&[u32]>,
        x: &[f32],
        n: usize,
    ) -> Result<Vec<f32>> {
        let (values, each) = (values.chunks(self.columns.len()), self.rows().saturating_mul(n));
        let (mut y, mut reordered) =
            (zeroed(each.saturating_mul(values.len()))?, zeroed(order.map_or(0, <[_]>::len))?);
        for ((values, x), y) in values.zip(x.chunks(self.cols * n)).zip(y.chunks_mut(each)) {
            order.inspect(|order| reorder(values, order, &mut reordered));
            self.multiply_into(if order.is_some() { &reordered } else { values }, x, n, y)?;
        }
        Ok(y)
    }

    fn multiply_into<T: Element>(
        &self,
        values: &[T],
        x: &[f32],
        n: usize,
        y: &mut [f32],
    ) -> Result<()> {
        assert!(
            values.len() == self.columns.len()
                && x.len() == self.cols * n
                && y.len() == self.rows() * n
                && n > 0
        );
        let set = InstructionSet::current();
        let mut partial = filled(0f32, self.partition.slots() * n)?;
        let sums = Sums {
            whole: Shared::new(y.as_mut_ptr()),
            partial: Shared::new(partial.as_mut_ptr()),
            n,
        };
        self.for_each_task(n, |tasks| {
            // SAFETY: the columns lie inside x, and each run has a row or a slot of its own.
            vectorized!(set, V => unsafe {
                for task in tasks {
                    match n {
                        1 => self.gather_task::<V, T>(task, values, x, &sums),
                        _ => self.wide_task::<V, T>(task, values, x, &sums),
                    }
                }
            });
        });
        let mut totals = vec![0f64; if partial.is_empty() { 0 } else { n }];
        for [row, first, slots] in
            self.partition.long_rows.iter().map(|row| row.map(|v| v as usize))
        {
            totals.fill(0.0);
            for piece in partial[first * n..][..slots * n].chunks(n) {
                totals.iter_mut().zip(piece).for_each(|(total, &sum)| *total += f64::from(sum));
            }
            y[row * n..].iter_mut().zip(&totals).for_each(|(y, &total)| *y = total as f32);
        }
        Ok(())
    }

    /// One column. All of a task's products come first, so that the rows' ends do not hold up the
    /// gathers, which mostly miss the cache.
    #[inline(always)]
    unsafe fn gather_task<V: Lanes, T: Element>(
        &self,
        task: usize,
        values: &[T],
        x: &[f32],
        sums: &Sums,
    ) {
        let all = self.entries(task);
        let (columns, values) = (&self.columns[all.clone()], &values[all.clone()]);
        let mut products = [0f32; TASK_ENTRIES];
        let whole = all.len() / LANES * LANES;
        // SAFETY: only whole vectors are loaded, and the caller vouches for x and the sums.
        unsafe {
            for at in (0..whole).step_by(LANES) {
                prefetch(columns.as_ptr().wrapping_add(at + 2 * TASK_ENTRIES));
                prefetch(values.as_ptr().wrapping_add(at + 2 * TASK_ENTRIES));
                let inputs = V::gather(x.as_ptr(), columns.as_ptr().add(at));
                let product = V::splat(0.0).add_product(V::load(values.as_ptr().add(at)), inputs);
                product.store(products.as_mut_ptr().add(at));
            }
            for at in whole..all.len() {
                products[at] = values[at].widen() * *x.get_unchecked(columns[at] as usize);
            }
            for run in self.runs(task) {
                let (mut at, end) = (run.entries.start - all.start, run.entries.end - all.start);
                let mut sum = V::splat(0.0);
                while at + 2 * LANES < end {
                    sum = sum.add(V::load(products.as_ptr().add(at)));
                    at += LANES;
                }
                let middle = end.min(at + LANES);
                sum = sum.add(V::load_first(products.as_ptr().add(at), middle - at));
                sum = sum.add(V::load_first(products.as_ptr().add(middle), end - middle));
                *sums.of(&run) = sum.sum();
            }
        }
    }

    /// More columns, which lie in the lanes.
    #[inline(always)]
    unsafe fn wide_task<V: Lanes, T: Element>(
        &self,
        task: usize,
        values: &[T],
        x: &[f32],
        sums: &Sums,
    ) {
        let widest = LANES * (V::REGISTERS / 2).min(4);
        for first in (0..sums.n).step_by(widest) {
            let width = widest.min(sums.n - first);
            with_constant!(width.div_ceil(LANES), [1, 2, 3, 4], VECTORS => {
                // SAFETY: the caller's.
                unsafe { self.add_rows::<V, T, VECTORS>(task, values, x, sums, first..first + width) }
            });
        }
    }

    #[inline(always)]
    unsafe fn add_rows<V: Lanes, T: Element, const VECTORS: usize>(
        &self,
        task: usize,
        values: &[T],
        x: &[f32],
        all_sums: &Sums,
        columns: Range<usize>,
    ) {
        let last = columns.len() - (VECTORS - 1) * LANES;
        let last_entry = self.columns.len().saturating_sub(1);
        // SAFETY: entries index the arrays, and only `columns` of each dense row are touched.
        unsafe {
            let row_of = |entry: usize| {
                x.as_ptr()
                    .add(*self.columns.get_unchecked(entry) as usize * all_sums.n + columns.start)
            };
            for run in self.runs(task) {
                let mut sums = [V::splat(0.0); VECTORS];
                for entry in run.entries.clone() {
                    let (row, later) = (row_of(entry), row_of(last_entry.min(entry + LOOKAHEAD)));
                    let weight = V::splat_from(values.as_ptr().add(entry));
                    prefetch(later.add(columns.len() - 1));
                    for (vector, sum) in sums.iter_mut().enumerate() {
                        prefetch(later.add(vector * LANES));
                        let from = row.add(vector * LANES);
                        let inputs = if vector + 1 < VECTORS {
                            V::load(from)
                        } else {
                            V::load_first(from, last)
                        };
                        *sum = sum.add_product(weight, inputs);
                    }
                }
                let to = all_sums.of(&run).add(columns.start);
                for (vector, sum) in sums.into_iter().enumerate() {
                    sum.store_first(
                        to.add(vector * LANES),
                        if vector + 1 < VECTORS { LANES } else { last },
                    );
                }
            }
        }
    }
}

fn reorder(values: &[f32], order: &[u32], reordered: &mut [f32]) {
    const PIECE: usize = 1 << 14;
    assert_eq!(order.len(), reordered.len());
    let to = Shared::new(reordered.as_mut_ptr());
    threads::run(order.len().div_ceil(PIECE), |piece| {
        for at in piece * PIECE..order.len().min((piece + 1) * PIECE) {
            prefetch(
                values
                    .as_ptr()
                    .wrapping_add(order[(order.len() - 1).min(at + 4 * LOOKAHEAD)] as usize),
            );
            // SAFETY: each task has places of its own.
            unsafe { *to.at(at) = values[order[at] as usize] };
        }
    });
}
