//! Entries as users bring them: in any order, with duplicates and zeros.

use super::csr::{Axis, Csr, group};
use super::{check_dims, check_entries};
use crate::error::{Result, ensure, fail, filled};
use rayon::prelude::*;

/// The most rows that are sorted into place at once: their cursors and entries stay in the cache.
const BAND_BITS: u32 = 12;

/// Coordinate, compressed-row or compressed-column arrays, not yet checked.
pub struct Entries<'a> {
    pub dims: (usize, usize),
    pub values: &'a [f32],
}

impl Entries<'_> {
    /// Sorts the entries and sums duplicates.
    pub fn at_coordinates(&self, rows: &[u32], columns: &[u32]) -> Result<Csr> {
        self.check_indices(rows, Axis::Rows)?;
        self.check_indices(columns, Axis::Columns)?;
        let band_of = |row: u32| row >> BAND_BITS;
        let pairs = columns.iter().copied().zip(self.values.iter().copied());
        if rows.is_sorted() || self.dims.0 <= 8 << BAND_BITS {
            let (starts, columns, values) = group(self.dims.0, rows, pairs)?;
            return tidy(Csr { cols: self.dims.1, starts, columns, values });
        }
        let bands: Vec<u32> = rows.iter().map(|&row| band_of(row)).collect();
        let band_count = band_of(self.dims.0 as u32) as usize + 1;
        let (_, rows, pairs) = group(band_count, &bands, rows.iter().copied().zip(pairs))?;
        drop(bands);
        let (starts, columns, values) = group(self.dims.0, &rows, pairs.into_iter())?;
        tidy(Csr { cols: self.dims.1, starts, columns, values })
    }

    /// `pointers` say where each row or column starts among `indices`, and where the last ends.
    pub fn compressed(&self, along: Axis, pointers: &[u32], indices: &[u32]) -> Result<Csr> {
        let (rows, cols) = self.dims;
        let (lines, length, across) = match along {
            Axis::Rows => (rows, cols, Axis::Columns),
            Axis::Columns => (cols, rows, Axis::Rows),
        };
        self.check_indices(indices, across)?;
        check_pointers(pointers, lines, indices.len())?;
        let (starts, columns, values) = (pointers.to_vec(), indices.to_vec(), self.values.to_vec());
        let matrix = Csr { cols: length, starts, columns, values };
        tidy(if along == Axis::Rows { matrix } else { matrix.transpose()? })
    }

    fn check_indices(&self, indices: &[u32], axis: Axis) -> Result<()> {
        check_indices(self.dims, indices, axis, (self.values.len(), "values"))
    }
}

/// There is to be an index for each of so many others.
fn check_indices(
    dims: (usize, usize),
    indices: &[u32],
    axis: Axis,
    (expected, others): (usize, &str),
) -> Result<()> {
    check_dims(dims)?;
    check_entries(indices.len())?;
    let (name, size) = match axis {
        Axis::Rows => ("row", dims.0),
        Axis::Columns => ("column", dims.1),
    };
    let count = indices.len();
    ensure!(
        count == expected,
        "{count} {name} indices: expected one for each of {expected} {others}"
    );
    if let Some(at) = indices.iter().position(|&index| index as usize >= size) {
        fail!("{name} index {} at position {at}: expected one below {size}", indices[at]);
    }
    Ok(())
}

/// An edge list as compressed rows.
pub struct Edges {
    pub starts: Vec<u32>,
    pub columns: Vec<u32>,
    /// The entry of each edge. Repeated edges share one.
    pub entries: Vec<u32>,
}

impl Edges {
    pub fn new(dims: (usize, usize), rows: &[u32], columns: &[u32]) -> Result<Self> {
        check_indices(dims, rows, Axis::Rows, (rows.len(), "edges"))?;
        check_indices(dims, columns, Axis::Columns, (rows.len(), "row indices"))?;
        let (mut starts, mut columns, mut edges) =
            group(dims.0, rows, columns.iter().copied().zip(0u32..))?;
        sort_rows(&starts, &mut columns, &mut edges);
        let (mut entries, mut read, mut written) = (filled(0, edges.len())?, 0, 0);
        for end in &mut starts[1..] {
            let first = written;
            for at in read..*end as usize {
                if written == first || columns[written - 1] != columns[at] {
                    columns[written] = columns[at];
                    written += 1;
                }
                entries[edges[at] as usize] = written as u32 - 1;
            }
            (read, *end) = (*end as usize, written as u32);
        }
        columns.truncate(written);
        Ok(Self { starts, columns, entries })
    }
}

pub fn check_pointers(pointers: &[u32], lines: usize, entries: usize) -> Result<()> {
    let count = pointers.len();
    ensure!(count == lines + 1, "{count} pointers: expected {}", lines + 1);
    ensure!(pointers[0] == 0, "pointer {} at position 0: expected 0", pointers[0]);
    if let Some(at) = pointers.windows(2).position(|pair| pair[0] > pair[1]) {
        let (before, after) = (pointers[at], pointers[at + 1]);
        fail!(
            "pointers fall from {before} to {after} at position {}: expected them to rise",
            at + 1
        );
    }
    let last = pointers[lines] as usize;
    ensure!(last == entries, "pointer {last} at position {lines}: expected {entries}, the entries");
    Ok(())
}

/// Sorts each row, sums its duplicates in their given order and drops zeros, all in place.
fn tidy(mut matrix: Csr) -> Result<Csr> {
    sort_rows(&matrix.starts, &mut matrix.columns, &mut matrix.values);
    let Csr { starts, columns, values, .. } = &mut matrix;
    let (mut read, mut written) = (0, 0);
    for (row, end) in starts[1..].iter_mut().enumerate() {
        while read < *end as usize {
            let (column, mut sum) = (columns[read], 0f64);
            while read < *end as usize && columns[read] == column {
                sum += f64::from(values[read]);
                read += 1;
            }
            ensure!(
                (sum as f32).is_finite() || !sum.is_finite(),
                "the entries at row {row}, column {column} add up to {sum:e}: too large for f32"
            );
            (columns[written], values[written]) = (column, sum as f32);
            written += usize::from(sum as f32 != 0.0);
        }
        *end = written as u32;
    }
    columns.truncate(written);
    values.truncate(written);
    Ok(matrix)
}

/// `columns` and `values` hold exactly the entries from the first of `starts` to the last.
fn sort_rows<T: Copy + Send>(starts: &[u32], columns: &mut [u32], values: &mut [T]) {
    if starts.len() > 2 && columns.len() > 1 << 16 {
        let middle = starts.len() / 2;
        let split = (starts[middle] - starts[0]) as usize;
        let (columns, values) = (columns.split_at_mut(split), values.split_at_mut(split));
        rayon::join(
            || sort_rows(&starts[..=middle], columns.0, values.0),
            || sort_rows(&starts[middle..], columns.1, values.1),
        );
        return;
    }
    let mut pairs = Vec::new();
    for span in starts.windows(2) {
        let span = (span[0] - starts[0]) as usize..(span[1] - starts[0]) as usize;
        let (columns, values) = (&mut columns[span.clone()], &mut values[span]);
        if !columns.is_sorted() {
            pairs.clear();
            pairs.extend(columns.iter().copied().zip(values.iter().copied()));
            pairs.par_sort_by_key(|pair| pair.0);
            for (at, &(column, value)) in pairs.iter().enumerate() {
                (columns[at], values[at]) = (column, value);
            }
        }
    }
}
