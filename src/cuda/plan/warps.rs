//! Launches `kernels/tile_mma.cuh`.

use super::{kernel_name, scratch_bytes};
use crate::cuda::dense::Operands;
use crate::cuda::gpu::{Chip, GRID_HEIGHT, Gpu, Grid, Source, source};
use crate::cuda::tiles::Tiles;
use candle_core::Result;

/// For exact values, and for quantised ones.
static KERNELS: [Source; 2] = [source!("tile_mma"), source!("quantized_mma")];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Warps {
    pub(in crate::cuda) tokens: usize,
    pub(in crate::cuda) strips: usize,
    pub(in crate::cuda) slices: usize,
}

impl Warps {
    pub(in crate::cuda) const TOKENS: [usize; 4] = [8, 16, 32, 128];
    const STAGES: usize = 4;

    /// Four warps for each 16 tokens.
    pub(in crate::cuda) fn narrow(strips: usize) -> Self {
        Self { tokens: 16, strips, slices: 4 / strips }
    }

    pub(super) fn can_run(&self, tiles: &Tiles, tokens: usize, chip: Chip) -> bool {
        self.strips * self.slices <= 16
            && self.shared_bytes(tiles) <= chip.shared_bytes
            && tokens.div_ceil(self.tokens) <= GRID_HEIGHT
    }

    pub(in crate::cuda) fn shared_bytes(&self, tiles: &Tiles) -> usize {
        let warps = self.strips * self.slices;
        let stage = self.slices * self.tokens * 128 + warps * tiles.view.capacity as usize;
        let partial_sums = if self.slices > 1 { warps * self.tokens * 64 } else { 0 };
        partial_sums.max(Self::STAGES * stage + warps * scratch_bytes(tiles))
    }

    pub(super) unsafe fn run(&self, gpu: &Gpu, tiles: &Tiles, io: &Operands) -> Result<()> {
        let blocks = [
            (tiles.view.strips as usize).div_ceil(self.strips),
            (io.tokens as usize).div_ceil(self.tokens),
        ];
        let grid = Grid::new(blocks, [32, self.strips, self.slices]);
        let grid = Grid { shared_bytes: self.shared_bytes(tiles), starts_early: true, ..grid };
        // SAFETY: the caller's.
        unsafe {
            gpu.launch(
                &KERNELS[usize::from(tiles.format.is_quantized())],
                kernel_name("mma", tiles, self.tokens),
                grid,
                &[&tiles.view, io],
            )
        }
    }
}
