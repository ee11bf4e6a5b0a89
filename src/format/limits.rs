//! The largest matrices, as `docs/formats.md` states them.

use crate::error::{Result, ensure};

/// The most rows or columns. Row pointers alone take 1 GiB there.
pub(crate) const MAX_DIM: usize = 1 << 28;
/// The most non-zeros, and the most elements of a matrix that passes through its dense form.
pub(crate) const MAX_ENTRIES: usize = i32::MAX as usize;

pub(crate) fn check_dims((rows, cols): (usize, usize)) -> Result<()> {
    ensure!(
        rows <= MAX_DIM && cols <= MAX_DIM,
        "a matrix of {rows} x {cols}: expected at most {MAX_DIM} rows and columns"
    );
    Ok(())
}

pub(crate) fn check_entries(count: usize) -> Result<()> {
    ensure!(count <= MAX_ENTRIES, "{count} entries: expected at most {MAX_ENTRIES}");
    Ok(())
}

pub(crate) fn check_dense_dims((rows, cols): (usize, usize)) -> Result<()> {
    check_dims((rows, cols))?;
    ensure!(
        rows.saturating_mul(cols) <= MAX_ENTRIES,
        "a dense matrix of {rows} x {cols}: expected at most {MAX_ENTRIES} elements"
    );
    Ok(())
}

/// Whether a matrix is so empty that only its entries should be stored, with whole indices.
pub(crate) fn is_hypersparse(dims: (usize, usize), nnz: usize) -> bool {
    nnz <= dims.0.saturating_mul(dims.1) / 128 || check_dense_dims(dims).is_err()
}
