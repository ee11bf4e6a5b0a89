//! Tells from a matrix's zeros which pattern they follow.

use super::stats::BlockCounter;
use crate::error::Result;
use crate::format::Csr;
use crate::pattern::Pattern;

/// Larger ones first, since a large block is also made of small ones.
const BLOCKS: [(usize, usize); 12] = [
    (128, 128),
    (64, 64),
    (32, 32),
    (16, 16),
    (8, 8),
    (32, 1),
    (16, 1),
    (4, 4),
    (8, 1),
    (4, 1),
    (2, 2),
    (1, 4),
];

pub fn detect_pattern(matrix: &Csr) -> Result<Pattern> {
    let (rows, cols) = matrix.dims();
    let (nnz, elements) = (matrix.values().len() as f64, rows as f64 * cols as f64);
    let sparsity = (1e4 * (1.0 - nnz / elements.max(1.0))).round() / 1e4;
    // Each test below passes over all rows, however empty they are.
    let is_mostly_empty_rows = rows > 1 << 24 && nnz < rows as f64;
    if sparsity < 0.1 || nnz == 0.0 || is_mostly_empty_rows {
        return Pattern::unstructured(sparsity);
    }
    for m in [4, 8, 16] {
        let fullest_in = |row: usize| {
            matrix.row(row).0.chunk_by(|a, b| a / m == b / m).map(<[_]>::len).max().unwrap_or(0)
        };
        let n = (0..rows).map(fullest_in).max().unwrap_or(0);
        // Nearly every group must be that full, or a matrix that is merely very sparse would pass.
        if n < m as usize && nnz >= 0.95 * elements * n as f64 / f64::from(m) {
            return Pattern::n_of_m(n, m as usize);
        }
    }
    for (height, width) in
        BLOCKS.into_iter().filter(|&(height, width)| height < rows && width < cols)
    {
        let stats =
            BlockCounter::new((rows, cols), (height, width))?.count(|row| matrix.row(row).0);
        if nnz >= 0.98 * stats.stored() as f64 {
            return Pattern::block(height, width, sparsity);
        }
    }
    Pattern::unstructured(sparsity)
}
