//! Compressed sparse rows whose values come with each call, with the work balanced by entries.

mod product;
mod rows;
mod sampled;
mod sparse_product;

pub use sparse_product::sparse_product;

use super::simd::LANES;
use super::threads;
use super::tiled::Tiled;
use crate::format::{Partition, WHOLE_ROWS};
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
        let (rows, cols) = (self.rows(), self.cols);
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

    fn rows(&self) -> usize {
        self.starts.len() - 1
    }

    pub fn arrays(&self) -> (&[u32], &[u32]) {
        (&self.starts, &self.columns)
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
}
