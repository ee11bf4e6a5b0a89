//! The product of two sparse matrices, a row at a time. One pass counts its entries, and a second one fills them in.

use crate::cpu::simd::prefetch;
use crate::cpu::threads::{self, Shared};
use crate::cpu::zeroed;
use crate::error::{Error, Result};
use crate::format::{Csr, MAX_ENTRIES, check_product};
use crate::lock::locked;
use std::slice::from_raw_parts_mut;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

/// How many entries of the left matrix ahead the rows of the right one are asked for.
const LOOKAHEAD: usize = 6;

/// Calls `visit` with each factor of a row of `a`, and the columns and the values of its row of `b`.
#[inline(always)]
fn each_factor<const VALUES: bool>(
    a: &Csr,
    b: &Csr,
    row: usize,
    mut visit: impl FnMut(f32, &[u32], &[f32]),
) {
    let inner = |entry: usize| a.columns()[entry.min(a.columns().len() - 1)] as usize;
    for entry in a.starts()[row] as usize..a.starts()[row + 1] as usize {
        prefetch(&b.starts()[inner(entry + 2 * LOOKAHEAD)]);
        let later = b.starts()[inner(entry + LOOKAHEAD)] as usize;
        for at in [later, later + 15] {
            prefetch(b.columns().as_ptr().wrapping_add(at));
            if VALUES {
                prefetch(b.values().as_ptr().wrapping_add(at));
            }
        }
        let (columns, values) = b.row(inner(entry));
        visit(a.values()[entry], columns, values);
    }
}

/// A row's entries. `reached` has for each column the last row that reached it, plus one.
fn count(reached: &mut [u32], a: &Csr, b: &Csr, row: usize) -> usize {
    let (mark, mut count) = (row as u32 + 1, 0);
    each_factor::<false>(a, b, row, |_, columns, _| {
        for &column in columns {
            count += usize::from(std::mem::replace(&mut reached[column as usize], mark) != mark);
        }
    });
    count
}

/// One row's sums. Its pages are touched only where there are any.
struct Accumulator {
    sums: Vec<f32>,
    /// A bit for each column, and a bit for each word of those.
    columns: Vec<u64>,
    words: Vec<u64>,
    /// The words of the second kind that a short row has bits in.
    groups: Vec<u32>,
}

impl Accumulator {
    fn new(cols: usize) -> Self {
        let groups = cols.div_ceil(64 * 64);
        Self {
            sums: vec![0.0; cols],
            columns: vec![0; 64 * groups],
            words: vec![0; groups],
            groups: Vec::new(),
        }
    }

    /// Writes a row's entries from left to right. The bits give that order without a sort of the entries.
    fn fill(&mut self, a: &Csr, b: &Csr, row: usize, to: (&mut [u32], &mut [f32])) {
        let (sums, bits, words) = (&mut self.sums[..], &mut self.columns[..], &mut self.words[..]);
        let (is_short, is_long) = (4 * to.0.len() < words.len(), to.0.len() >= bits.len());
        self.groups.clear();
        each_factor::<true>(a, b, row, |factor, columns, values| {
            for (&column, value) in columns.iter().zip(values) {
                let column = column as usize;
                sums[column] += factor * value;
                bits[column / 64] |= 1 << (column % 64);
                if !is_long {
                    if is_short && words[column / (64 * 64)] == 0 {
                        self.groups.push(column as u32 / (64 * 64));
                    }
                    words[column / (64 * 64)] |= 1 << (column / 64 % 64);
                }
            }
        });
        self.groups.sort_unstable();
        if !is_short {
            self.groups.extend(0..words.len() as u32);
        }
        let mut next = 0;
        for &group in &self.groups {
            let mut own = if is_long { !0 } else { std::mem::take(&mut words[group as usize]) };
            while own != 0 {
                let word = 64 * group + own.trailing_zeros();
                let mut rest = std::mem::take(&mut bits[word as usize]);
                while rest != 0 {
                    to.0[next] = 64 * word + rest.trailing_zeros();
                    (next, rest) = (next + 1, rest & (rest - 1));
                }
                own &= own - 1;
            }
        }
        for (&column, value) in to.0.iter().zip(to.1) {
            *value = std::mem::take(&mut sums[column as usize]);
        }
    }
}

/// Each thread keeps one scratch for all of its rows.
fn each_row<S: Send>(
    rows: usize,
    scratch: impl Fn() -> S + Sync,
    visit: impl Fn(&mut S, usize) + Sync,
) {
    const TASK_ROWS: usize = 256;
    let idle = Mutex::new(Vec::new());
    threads::run(rows.div_ceil(TASK_ROWS), |task| {
        let own = locked(&idle).pop();
        let mut own = own.unwrap_or_else(&scratch);
        (task * TASK_ROWS..rows.min((task + 1) * TASK_ROWS)).for_each(|row| visit(&mut own, row));
        locked(&idle).push(own);
    })
}

/// `a` has as many columns as `b` has rows.
pub fn sparse_product(a: &Csr, b: &Csr) -> Result<Csr> {
    let dims @ (rows, cols) = (a.dims().0, b.dims().1);
    let length =
        |&inner: &u32| (b.starts()[inner as usize + 1] - b.starts()[inner as usize]) as usize;
    check_product(dims, (0..rows).filter_map(|row| a.row(row).0.iter().map(length).max()).sum())?;

    let (mut starts, total) = (zeroed::<u32>(rows + 1)?, AtomicUsize::new(0));
    let counts = Shared::new(starts.as_mut_ptr());
    each_row(
        rows,
        || vec![0; cols],
        |reached, row| {
            if total.load(Ordering::Relaxed) <= MAX_ENTRIES {
                let count = count(reached, a, b, row);
                total.fetch_add(count, Ordering::Relaxed);
                // SAFETY: each row has a count of its own.
                unsafe { *counts.at(row + 1) = count as u32 };
            }
        },
    );
    let total = total.into_inner();
    check_product(dims, total)?;
    (0..rows).for_each(|row| starts[row + 1] += starts[row]);

    let no_room =
        |_| Error::new(format!("no memory for a product of {rows} x {cols} with {total} entries"));
    let (mut columns, mut values) =
        (zeroed::<u32>(total).map_err(no_room)?, zeroed::<f32>(total).map_err(no_room)?);
    let to = (Shared::new(columns.as_mut_ptr()), Shared::new(values.as_mut_ptr()));
    each_row(
        rows,
        || Accumulator::new(cols),
        |own, row| {
            let (first, count) = (starts[row] as usize, (starts[row + 1] - starts[row]) as usize);
            // SAFETY: each row has these entries to itself.
            let to = unsafe {
                (
                    from_raw_parts_mut(to.0.at(first), count),
                    from_raw_parts_mut(to.1.at(first), count),
                )
            };
            own.fill(a, b, row, to);
        },
    );
    Ok(Csr::from_places(cols, starts, columns, values))
}
