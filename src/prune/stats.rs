//! How well a matrix's non-zeros fill blocks of a given shape.

use crate::error::Result;
use crate::pattern::check_sides;

/// What a matrix would store if it were cut into blocks and the empty ones were dropped.
///
/// Blocks at the edges count their real elements. For blocks of one column, the rows left over
/// after the last whole block count singly.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub struct BlockStats {
    nonzeros: usize,
    blocks: usize,
    stored: usize,
}

impl BlockStats {
    /// The non-zero values.
    pub fn nnz(&self) -> usize {
        self.nonzeros
    }

    /// The blocks that hold at least one non-zero.
    pub fn blocks(&self) -> usize {
        self.blocks
    }

    /// The elements of those blocks, zeros included.
    pub fn stored(&self) -> usize {
        self.stored
    }
}

pub struct BlockCounter {
    dims: (usize, usize),
    block: (usize, usize),
}

impl BlockCounter {
    pub fn new(dims: (usize, usize), block: (usize, usize)) -> Result<Self> {
        check_sides(block.0, block.1)?;
        Ok(Self { dims, block })
    }

    /// `columns_of` gives the columns of a row's non-zeros.
    pub fn count<'a>(&self, columns_of: impl Fn(usize) -> &'a [u32]) -> BlockStats {
        let ((rows, cols), (height, width)) = (self.dims, self.block);
        let (mut stats, mut used, mut top) = (BlockStats::default(), Vec::new(), 0);
        while top < rows {
            let left_over = rows - top < height;
            let height = if left_over && width == 1 { 1 } else { height.min(rows - top) };
            used.clear();
            for columns in (top..top + height).map(&columns_of) {
                stats.nonzeros += columns.len();
                used.extend(columns.iter().map(|&column| column as usize / width));
            }
            // The rows are sorted runs, which the stable sort merges.
            used.sort();
            used.dedup();
            stats.blocks += used.len();
            stats.stored +=
                height * used.iter().map(|at| width.min(cols - at * width)).sum::<usize>();
            top += height;
        }
        stats
    }
}
