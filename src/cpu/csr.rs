//! Compressed sparse rows times a dense `[cols][n]` matrix, with the work balanced by entries.

use super::dense::dot;
use super::panels::with_constant;
use super::simd::{InstructionSet, LANES, Lanes, prefetch, vectorized};
use super::threads::{self, Shared};
use super::tiled::Tiled;
use crate::element::Element;
use crate::error::{Result, filled};
use crate::format::{Partition, TASK_ENTRIES, WHOLE_ROWS};
use std::ops::Range;
use std::sync::OnceLock;

/// How many entries ahead a kernel asks for rows of the dense matrix.
const LOOKAHEAD: usize = 16;

/// Where a matrix has its entries. The values come with each call, so that they can be trained.
pub struct Places {
    cols: usize,
    starts: Vec<u32>,
    columns: Vec<u32>,
    partition: Partition,
    /// The matrix and its transpose, each built when training first asks for it.
    tiled: [OnceLock<Option<Box<Tiled>>>; 2],
}

/// A row, or a piece of a long one.
struct Run {
    row: usize,
    slot: u32,
    entries: Range<usize>,
}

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
    /// The arrays are those of a `format::Csr`.
    pub fn new(cols: usize, mut starts: Vec<u32>, mut columns: Vec<u32>) -> Self {
        starts.shrink_to_fit();
        columns.shrink_to_fit();
        Self {
            cols,
            partition: Partition::new(&starts),
            starts,
            columns,
            tiled: Default::default(),
        }
    }

    /// The matrix or its transpose in tiles, if those are faster for so many tokens, and there is memory for them.
    pub fn tiled(&self, is_transposed: bool, tokens: usize) -> Option<&Tiled> {
        // With fewer entries, most of a tile's rows would be empty.
        const LEAST_DENSITY: f64 = 1.0 / 64.0;
        let (rows, cols) = (self.starts.len() - 1, self.cols);
        let is_dense_enough = self.columns.len() as f64 > LEAST_DENSITY * rows as f64 * cols as f64;
        let build = || {
            let entries = self.starts.windows(2).enumerate().flat_map(|(row, span)| {
                let columns = self.columns[span[0] as usize..span[1] as usize].iter();
                columns.map(move |&column| (row, column as usize))
            });
            let ordered = |(row, column)| if is_transposed { (column, row) } else { (row, column) };
            Tiled::new(ordered((rows, cols)), entries.map(ordered)).ok().map(Box::new)
        };
        let own = (is_dense_enough && tokens >= LANES / 2)
            .then_some(&self.tiled[usize::from(is_transposed)]);
        own?.get_or_init(build).as_deref()
    }

    pub fn arrays(&self) -> (Vec<u32>, Vec<u32>) {
        (self.starts.clone(), self.columns.clone())
    }

    pub fn size_in_bytes(&self) -> usize {
        let Partition { tasks, long_rows } = &self.partition;
        4 * (self.starts.len() + self.columns.len() + 3 * (tasks.len() + long_rows.len()))
    }

    #[inline(always)]
    fn entries(&self, task: usize) -> Range<usize> {
        self.partition.tasks[task][1] as usize..self.partition.tasks[task + 1][1] as usize
    }

    #[inline(always)]
    fn runs(&self, task: usize) -> impl Iterator<Item = Run> {
        let ([row, _, slot], all) = (self.partition.tasks[task], self.entries(task));
        let end = if slot == WHOLE_ROWS { self.partition.tasks[task + 1][0] } else { row + 1 };
        (row as usize..end as usize).map(move |row| {
            let (start, end) = (self.starts[row] as usize, self.starts[row + 1] as usize);
            Run { row, slot, entries: start.max(all.start)..end.min(all.end) }
        })
    }

    fn for_each_task(&self, n: usize, work: impl Fn(Range<usize>) + Sync) {
        let tasks = self.partition.tasks.len() - 1;
        let cycles = (self.columns.len() + self.starts.len()) * (2 + n / 4) / tasks.max(1);
        let group = threads::items_per_task(tasks, cycles).min(1024);
        threads::run(tasks.div_ceil(group), |at| work(at * group..tasks.min((at + 1) * group)));
    }

    /// `[rows][n]`, with `bias[row]` added to each row.
    pub fn multiply<T: Element>(
        &self,
        values: &[T],
        x: &[f32],
        n: usize,
        bias: Option<&[f32]>,
    ) -> Result<Vec<f32>> {
        assert!(values.len() == self.columns.len() && x.len() == self.cols * n && n > 0);
        let set = InstructionSet::current();
        let mut y = super::zeroed((self.starts.len() - 1).saturating_mul(n))?;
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
        for (row, bias) in y.chunks_mut(n).zip(bias.unwrap_or_default()) {
            row.iter_mut().for_each(|y| *y += bias);
        }
        Ok(y)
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

    /// For each entry, its row of `left` times its column's row of `right`. Rows hold `n` values.
    pub fn sampled_product(&self, left: &[f32], right: &[f32], n: usize) -> Vec<f32> {
        assert!(left.len() == (self.starts.len() - 1) * n && right.len() == self.cols * n);
        let set = InstructionSet::current();
        let mut result = vec![0f32; self.columns.len()];
        let out = Shared::new(result.as_mut_ptr());
        self.for_each_task(n, |tasks| {
            // SAFETY: both rows hold `n` values, and each run has entries of its own.
            vectorized!(set, V => unsafe {
                for run in tasks.flat_map(|task| self.runs(task)) {
                    for entry in run.entries {
                        let column = self.columns[entry] as usize;
                        *out.at(entry) = dot::<V, f32>(&left[run.row * n..][..n], &right[column * n..]);
                    }
                }
            });
        });
        result
    }
}
