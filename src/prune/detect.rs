//! Tells from a matrix's zeros which pattern they follow.

use super::stats::BlockCounter;
use crate::error::Result;
use crate::format::{Csr, Mask};
use crate::pattern::{Contest, Pattern};

/// Blocks that are this full count as whole.
const BLOCK_FILL: f64 = 0.98;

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
        if nnz >= BLOCK_FILL * stats.stored() as f64 {
            return Pattern::block(height, width, sparsity);
        }
    }
    Pattern::unstructured(sparsity)
}

/// Whether a mask keeps no more than the pattern allows. A share has the room that rounding it, as
/// `detect_pattern` does, or rounding each row's count down takes.
pub fn follows(mask: &Mask, pattern: &Pattern) -> bool {
    let (rows, cols) = mask.dims();
    let allowed = (1.0001 - pattern.sparsity()) * (rows * cols) as f64;
    // Calls `judge` with each tile's entries and its size.
    let each_tile = |height: usize, width: usize, judge: &mut dyn FnMut(usize, usize)| {
        for top in (0..rows).step_by(height) {
            let (band, mut counts) = (top..rows.min(top + height), vec![0; cols.div_ceil(width)]);
            band.clone()
                .for_each(|row| mask.visit_row(row, |_, column| counts[column / width] += 1));
            for (left, count) in (0..cols).step_by(width).zip(counts) {
                judge(count, band.len() * width.min(cols - left));
            }
        }
    };
    match pattern.contest((rows, cols)) {
        Contest::Weights => mask.count() as f64 <= allowed + rows as f64,
        Contest::InsideTiles(height, width) => {
            let mut fits = true;
            each_tile(height, width, &mut |count, size| fits &= count <= pattern.kept(size));
            fits
        }
        Contest::Blocks(height, width) => {
            let (mut all, mut used, mut stored) = (0, 0, 0);
            each_tile(height, width, &mut |count, size| {
                (all, used, stored) = (all + 1, used + count.min(1), stored + size * count.min(1));
            });
            used <= pattern.kept(all) || BLOCK_FILL * stored as f64 <= allowed
        }
    }
}
