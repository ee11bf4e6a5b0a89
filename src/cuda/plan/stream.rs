//! Launches `kernels/tile_stream.cu` and `kernels/block_stream.cu`.

use super::{kernel_name, walk_bytes, width_for};
use crate::cuda::dense::Operands;
use crate::cuda::format::Format;
use crate::cuda::gpu::{Chip, Gpu, Grid, Source, source};
use crate::cuda::tiles::Tiles;
use candle_core::Result;

static TILES: Source = source!("tile_stream");
static BLOCKS: Source = source!("block_stream");

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stream {
    /// How many share a strip.
    pub(in crate::cuda) warps: usize,
}

impl Stream {
    fn widths(format: Format) -> &'static [usize] {
        match format {
            Format::Scatter => &[1],
            _ if format.is_bitmap() || format == Format::Blocks => &[8, 16],
            _ => &[],
        }
    }

    pub(super) fn can_run(&self, tiles: &Tiles, tokens: usize, chip: Chip) -> bool {
        Self::widths(tiles.format).iter().any(|&width| tokens <= width)
            && self.shared_bytes(tiles) <= chip.shared_bytes
    }

    fn shared_bytes(&self, tiles: &Tiles) -> usize {
        const PARTIAL_SUMS: usize = 1024;
        const STAGE_INPUTS: usize = 512;
        match tiles.format {
            Format::Blocks => 0,
            Format::Scatter => self.warps * (walk_bytes(tiles) + STAGE_INPUTS),
            _ => self.warps * walk_bytes(tiles).max(PARTIAL_SUMS),
        }
    }

    pub(super) unsafe fn run(&self, gpu: &Gpu, tiles: &Tiles, io: &Operands) -> Result<()> {
        let width = width_for(Self::widths(tiles.format), io.tokens as usize);
        let name = kernel_name("stream", tiles, width);
        let grid = Grid::new([tiles.view.strips as usize, 1], [32, self.warps, 1]);
        let grid = Grid { shared_bytes: self.shared_bytes(tiles), starts_early: true, ..grid };
        // SAFETY: the caller's.
        unsafe {
            match &tiles.block_columns {
                Some(columns) => gpu.launch(&BLOCKS, name, grid, &[&tiles.view, io, &columns.at]),
                None => gpu.launch(&TILES, name, grid, &[&tiles.view, io]),
            }
        }
    }
}
