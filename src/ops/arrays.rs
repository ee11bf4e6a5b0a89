//! A sparse matrix from, and as, the arrays of the COO, CSR and CSC formats.

use super::SparseMatrix;
use super::storage::{upload, with_floats};
use crate::error::ensure;
use crate::format::{Axis, Csr, Entries, Host};
use candle_core::{Result, Tensor};

/// Two index arrays and the values, in the order that the matching constructor takes them.
type Arrays = (Vec<u32>, Vec<u32>, Tensor);

impl SparseMatrix {
    /// A matrix from coordinates in any order, with the dtype and the device of `values`.
    /// Duplicates are summed and zeros dropped.
    ///
    /// # Shapes
    /// `row_ids`, `col_ids` and `values` are all `[entries]`.
    ///
    /// # Errors
    /// If the lengths differ, an index is out of range, or a limit is passed: 2²⁸ rows or columns,
    /// and 2³¹ - 1 entries.
    pub fn from_coo(
        dims: (usize, usize),
        row_ids: &[u32],
        col_ids: &[u32],
        values: &Tensor,
    ) -> Result<Self> {
        Self::from_entries(dims, values, |entries| entries.at_coordinates(row_ids, col_ids))
    }

    /// A matrix from compressed rows, which need not be sorted. Otherwise as [`from_coo`](Self::from_coo).
    ///
    /// # Shapes
    /// `row_ptrs` is `[rows + 1]`; `col_ids` and `values` are `[entries]`.
    ///
    /// # Errors
    /// Also unless the pointers rise from 0 to the number of entries.
    pub fn from_csr(
        dims: (usize, usize),
        row_ptrs: &[u32],
        col_ids: &[u32],
        values: &Tensor,
    ) -> Result<Self> {
        Self::from_entries(dims, values, |entries| {
            entries.compressed(Axis::Rows, row_ptrs, col_ids)
        })
    }

    /// A matrix from compressed columns, as [`from_csr`](Self::from_csr) is from rows.
    ///
    /// # Shapes
    /// `col_ptrs` is `[cols + 1]`; `row_ids` and `values` are `[entries]`.
    pub fn from_csc(
        dims: (usize, usize),
        col_ptrs: &[u32],
        row_ids: &[u32],
        values: &Tensor,
    ) -> Result<Self> {
        Self::from_entries(dims, values, |entries| {
            entries.compressed(Axis::Columns, col_ptrs, row_ids)
        })
    }

    fn from_entries(
        dims: (usize, usize),
        values: &Tensor,
        arrange: impl FnOnce(Entries) -> crate::error::Result<Csr>,
    ) -> Result<Self> {
        ensure!(values.rank() == 1, "values of shape {:?}: expected [entries]", values.dims());
        crate::element::Float::try_from(values.dtype())?;
        let rows = with_floats(values, |values| Ok(arrange(Entries { dims, values })?))?;
        Self::from_host(Host::Csr(rows), values.dtype(), values.device())
    }

    /// Row indices, column indices and values, in row-major order. The values stay on the device.
    pub fn to_coo(&self) -> Result<Arrays> {
        let rows = self.rows()?;
        let row_ids = crate::format::entry_rows(rows.starts()).collect();
        self.arrays(rows).map(|(_, col_ids, values)| (row_ids, col_ids, values))
    }

    /// Row pointers, sorted column indices and values.
    pub fn to_csr(&self) -> Result<Arrays> {
        self.arrays(self.rows()?)
    }

    /// Column pointers, sorted row indices and values.
    pub fn to_csc(&self) -> Result<Arrays> {
        self.arrays(self.rows()?.transpose()?)
    }

    fn arrays(&self, rows: Csr) -> Result<Arrays> {
        let (pointers, indices, values) = rows.into_parts();
        let values = upload(values, indices.len(), self.dtype(), self.device())?;
        Ok((pointers, indices, values))
    }
}
