//! Compressed sparse rows.

use crate::error::{Result, filled};
use rayon::prelude::*;
use std::ops::Range;

/// Which way a compressed matrix runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Axis {
    Rows,
    Columns,
}

/// Each row's columns rise strictly.
#[derive(Debug, Clone, PartialEq)]
pub struct Csr {
    pub(super) cols: usize,
    pub(super) starts: Vec<u32>,
    pub(super) columns: Vec<u32>,
    pub(super) values: Vec<f32>,
}

impl Csr {
    /// A matrix of no rows, to be grown by `push` and `end_row`.
    pub fn with_capacity(cols: usize, entries: usize) -> Self {
        let (columns, values) = (Vec::with_capacity(entries), Vec::with_capacity(entries));
        Self { cols, starts: vec![0], columns, values }
    }

    /// Adds an entry to the right of the open row's last one, unless it is zero.
    #[inline]
    pub fn push(&mut self, column: usize, value: f32) {
        if value != 0.0 {
            self.columns.push(column as u32);
            self.values.push(value);
        }
    }

    pub fn end_row(&mut self) {
        self.starts.push(self.columns.len() as u32);
    }

    /// Puts `values` at the places of another matrix, whose arrays were valid.
    pub fn from_places(cols: usize, starts: Vec<u32>, columns: Vec<u32>, values: Vec<f32>) -> Self {
        let matrix = Self { cols, starts, columns, values };
        let has_zero = matrix.values.par_chunks(1 << 18).any(|values| values.contains(&0.0));
        if has_zero { matrix.map_values(|value| value) } else { matrix }
    }

    pub fn dims(&self) -> (usize, usize) {
        (self.starts.len() - 1, self.cols)
    }

    pub fn starts(&self) -> &[u32] {
        &self.starts
    }

    pub fn columns(&self) -> &[u32] {
        &self.columns
    }

    pub fn values(&self) -> &[f32] {
        &self.values
    }

    /// The row starts, the columns and the values.
    pub fn into_parts(self) -> (Vec<u32>, Vec<u32>, Vec<f32>) {
        (self.starts, self.columns, self.values)
    }

    #[inline]
    pub fn row(&self, row: usize) -> (&[u32], &[f32]) {
        let span = self.starts[row] as usize..self.starts[row + 1] as usize;
        (&self.columns[span.clone()], &self.values[span])
    }

    /// Entries that become zero are dropped.
    pub fn map_values(&self, change: impl Fn(f32) -> f32) -> Self {
        self.rebuilt(0..self.dims().0, 0..self.cols, change)
    }

    /// The range lies inside the matrix.
    pub fn narrow(&self, dim: usize, start: usize, len: usize) -> Self {
        let (rows, cols) = self.dims();
        let mut ranges = [0..rows, 0..cols];
        ranges[dim] = start..start + len;
        let [rows, cols] = ranges;
        self.rebuilt(rows, cols, |value| value)
    }

    fn rebuilt(&self, rows: Range<usize>, cols: Range<usize>, change: impl Fn(f32) -> f32) -> Self {
        let mut result = Self::with_capacity(cols.len(), 0);
        for (columns, values) in rows.map(|row| self.row(row)) {
            let from = |bound: usize| columns.partition_point(|&column| (column as usize) < bound);
            for at in from(cols.start)..from(cols.end) {
                result.push(columns[at] as usize - cols.start, change(values[at]));
            }
            result.end_row();
        }
        result
    }

    pub fn transpose(&self) -> Result<Self> {
        let values = self.values.iter().copied();
        let (starts, columns, values) =
            transpose_places(self.cols, &self.starts, &self.columns, values)?;
        Ok(Self { cols: self.dims().0, starts, columns, values })
    }

    /// Row-major.
    pub fn to_dense(&self) -> Result<Vec<f32>> {
        let mut dense = filled(0.0, self.dims().0.saturating_mul(self.cols))?;
        for ((row, &column), &value) in
            entry_rows(&self.starts).zip(&self.columns).zip(&self.values)
        {
            dense[row as usize * self.cols + column as usize] = value;
        }
        Ok(dense)
    }
}

/// The row of each entry.
pub fn entry_rows(starts: &[u32]) -> impl Iterator<Item = u32> {
    let rows = starts.windows(2).zip(0..);
    rows.flat_map(|(span, row)| std::iter::repeat_n(row, (span[1] - span[0]) as usize))
}

/// The transpose's row starts and columns, and one item for each entry, in its order.
pub fn transpose_places<T: Copy + Default>(
    cols: usize,
    starts: &[u32],
    columns: &[u32],
    items: impl Iterator<Item = T>,
) -> Result<(Vec<u32>, Vec<u32>, Vec<T>)> {
    group(cols, columns, entry_rows(starts).zip(items))
}

/// Sorts pairs by their `keys`, which are below `groups`, and keeps the order among equal keys.
/// Returns where each group starts, and the pairs' two halves.
pub(super) fn group<T: Copy + Default>(
    groups: usize,
    keys: &[u32],
    pairs: impl Iterator<Item = (u32, T)>,
) -> Result<(Vec<u32>, Vec<u32>, Vec<T>)> {
    // Counting two places up lets the starts serve as cursors and end in their own places.
    let mut starts = filled(0u32, groups + 2)?;
    keys.iter().for_each(|&key| starts[key as usize + 2] += 1);
    for at in 2..starts.len() {
        starts[at] += starts[at - 1];
    }
    let (mut indices, mut items) = (filled(0, keys.len())?, filled(T::default(), keys.len())?);
    for (&key, (index, item)) in keys.iter().zip(pairs) {
        let cursor = &mut starts[key as usize + 1];
        (indices[*cursor as usize], items[*cursor as usize]) = (index, item);
        *cursor += 1;
    }
    starts.pop();
    Ok((starts, indices, items))
}
