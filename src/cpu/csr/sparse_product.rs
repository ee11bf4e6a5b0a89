//! The product of two sparse matrices, a row at a time. One pass counts its entries, and a second one fills them in.

use crate::cpu::threads::{self, Shared};
use crate::cpu::zeroed;
use crate::error::{Error, Result};
use crate::format::{Csr, check_product};
use crate::lock::locked;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

/// The columns that one row has reached. Its pages are touched only where there are any.
struct Accumulator {
    sums: Vec<f32>,
    /// A bit for each column, a bit for each word of those, and the words of the second kind that are not zero.
    columns: Vec<u64>,
    words: Vec<u64>,
    used: Vec<u32>,
}

impl Accumulator {
    fn new(cols: usize) -> Self {
        let (columns, words) = (vec![0; cols.div_ceil(64)], vec![0; cols.div_ceil(64 * 64)]);
        Self { sums: vec![0.0; cols], used: vec![0; words.len() + 1], columns, words }
    }

    /// A row's entries.
    fn count(&mut self, a: &Csr, b: &Csr, row: usize) -> usize {
        let (rows, mut count) = (|| a.row(row).0.iter().map(|&inner| b.row(inner as usize).0), 0);
        for columns in rows() {
            for &column in columns {
                let word = &mut self.columns[column as usize / 64];
                count += (!*word >> (column % 64) & 1) as usize;
                *word |= 1 << (column % 64);
            }
        }
        rows().for_each(|columns| {
            columns.iter().for_each(|&column| self.columns[column as usize / 64] = 0)
        });
        count
    }

    /// Calls `push` with a row's entries from left to right. The bits give that order without a sort.
    fn fill(&mut self, a: &Csr, b: &Csr, row: usize, mut push: impl FnMut(u32, f32)) {
        let ((inner, factors), mut used) = (a.row(row), 0);
        for (&inner, factor) in inner.iter().zip(factors) {
            let (columns, values) = b.row(inner as usize);
            for (&column, value) in columns.iter().zip(values) {
                let (word, group) = (column as usize / 64, column / (64 * 64));
                self.sums[column as usize] += factor * value;
                self.columns[word] |= 1 << (column % 64);
                self.used[used] = group;
                used += usize::from(self.words[group as usize] == 0);
                self.words[group as usize] |= 1 << (word % 64);
            }
        }
        self.used[..used].sort_unstable();
        for &group in &self.used[..used] {
            let mut words = std::mem::take(&mut self.words[group as usize]);
            while words != 0 {
                let word = 64 * group + words.trailing_zeros();
                let bits = &mut self.columns[word as usize];
                let column = 64 * word + bits.trailing_zeros();
                push(column, std::mem::take(&mut self.sums[column as usize]));
                *bits &= *bits - 1;
                words &= words - u64::from(*bits == 0);
            }
        }
    }
}

/// `a` has as many columns as `b` has rows.
pub fn sparse_product(a: &Csr, b: &Csr) -> Result<Csr> {
    const TASK_ROWS: usize = 256;
    let dims @ (rows, cols) = (a.dims().0, b.dims().1);
    let length = |&inner: &u32| b.row(inner as usize).0.len();
    check_product(dims, (0..rows).filter_map(|row| a.row(row).0.iter().map(length).max()).sum())?;
    let idle = Mutex::new(Vec::new());
    let each_row = |visit: &(dyn Fn(&mut Accumulator, usize) + Sync)| {
        threads::run(rows.div_ceil(TASK_ROWS), |task| {
            let own = locked(&idle).pop();
            let mut own = own.unwrap_or_else(|| Accumulator::new(cols));
            (task * TASK_ROWS..rows.min((task + 1) * TASK_ROWS))
                .for_each(|row| visit(&mut own, row));
            locked(&idle).push(own);
        })
    };

    let (mut starts, total) = (zeroed::<u32>(rows + 1)?, AtomicUsize::new(0));
    let counts = Shared::new(starts.as_mut_ptr());
    each_row(&|own, row| {
        if total.load(Ordering::Relaxed) <= crate::format::MAX_ENTRIES {
            let count = own.count(a, b, row);
            total.fetch_add(count, Ordering::Relaxed);
            // SAFETY: each row has a count of its own.
            unsafe { *counts.at(row + 1) = count as u32 };
        }
    });
    let total = total.into_inner();
    check_product(dims, total)?;
    (0..rows).for_each(|row| starts[row + 1] += starts[row]);

    let no_room =
        |_| Error::new(format!("no memory for a product of {rows} x {cols} with {total} entries"));
    let (mut columns, mut values) =
        (zeroed::<u32>(total).map_err(no_room)?, zeroed::<f32>(total).map_err(no_room)?);
    let to = (Shared::new(columns.as_mut_ptr()), Shared::new(values.as_mut_ptr()));
    each_row(&|own, row| {
        let mut at = starts[row] as usize;
        own.fill(a, b, row, |column, value| {
            // SAFETY: the first pass counted these very entries.
            unsafe { (*to.0.at(at), *to.1.at(at)) = (column, value) };
            at += 1;
        });
    });
    Ok(Csr::from_places(cols, starts, columns, values))
}
