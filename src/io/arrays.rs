//! The three arrays of a matrix in a file.

use crate::error::fail;
use crate::format::{Axis, Csr, Entries, entry_rows};
use candle_core::Result;

/// Which two index arrays go with a matrix's values.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Arrays {
    /// Row pointers, then column indices.
    Csr,
    /// Column pointers, then row indices.
    Csc,
    /// Row indices, then column indices.
    Coo,
}

impl Arrays {
    pub(super) fn join(self, entries: Entries, first: &[u32], second: &[u32]) -> Result<Csr> {
        Ok(match self {
            Self::Csr => entries.compressed(Axis::Rows, first, second),
            Self::Csc => entries.compressed(Axis::Columns, first, second),
            Self::Coo => entries.at_coordinates(first, second),
        }?)
    }

    pub(super) fn split(self, matrix: Csr) -> Result<(Vec<u32>, Vec<u32>, Vec<f32>)> {
        let (starts, indices, values) =
            if self == Self::Csc { matrix.transpose()? } else { matrix }.into_parts();
        Ok((
            if self == Self::Coo { entry_rows(&starts).collect() } else { starts },
            indices,
            values,
        ))
    }
}

pub(super) fn check_values(values: &[f32]) -> Result<()> {
    match crate::format::first_non_finite(values) {
        Some(at) => fail!(
            "value {} at position {at}: expected a finite number that f32 can hold",
            values[at]
        ),
        None => Ok(()),
    }
}
