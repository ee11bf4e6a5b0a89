//! Sums and selections of compressed rows.

use super::{Csr, MAX_ENTRIES, check_dims, check_entries};
use crate::error::{Result, ensure, reserved};

/// For a product of two sparse matrices that has so many entries or more.
pub fn check_product((rows, cols): (usize, usize), entries: usize) -> Result<()> {
    ensure!(
        entries <= MAX_ENTRIES,
        "a product of {rows} x {cols} with at least {entries} entries: expected at most {MAX_ENTRIES}"
    );
    Ok(())
}

impl Csr {
    fn with_room(cols: usize, entries: usize) -> Result<Self> {
        Ok(Self { cols, starts: vec![0], columns: reserved(entries)?, values: reserved(entries)? })
    }

    /// With a matrix of the same size.
    pub fn add(&self, other: &Self) -> Result<Self> {
        let mut sum = Self::with_room(self.cols, self.values.len() + other.values.len())?;
        for row in 0..self.dims().0 {
            let ((left, of_left), (right, of_right)) = (self.row(row), other.row(row));
            let (mut a, mut b) = (0, 0);
            while a < left.len() || b < right.len() {
                let next = [left.get(a), right.get(b)].map(|column| *column.unwrap_or(&u32::MAX));
                let column = next[0].min(next[1]);
                let term =
                    |values: &[f32], at: usize, own| if own == column { values[at] } else { 0.0 };
                sum.push(column as usize, term(of_left, a, next[0]) + term(of_right, b, next[1]));
                (a, b) = (a + usize::from(next[0] == column), b + usize::from(next[1] == column));
            }
            sum.end_row();
        }
        check_entries(sum.values.len())?;
        Ok(sum)
    }

    /// The rows or columns at some ids, which lie inside the matrix.
    pub fn select(&self, ids: &[u32], dim: usize) -> Result<Self> {
        if dim == 1 {
            return self.transpose()?.select(ids, 0)?.transpose();
        }
        let rows = || ids.iter().map(|&id| self.row(id as usize));
        let entries = rows().map(|row| row.0.len()).sum();
        check_dims((ids.len(), self.cols))?;
        check_entries(entries)?;
        let mut selected = Self::with_room(self.cols, entries)?;
        for (columns, values) in rows() {
            selected.columns.extend(columns);
            selected.values.extend(values);
            selected.end_row();
        }
        Ok(selected)
    }
}
