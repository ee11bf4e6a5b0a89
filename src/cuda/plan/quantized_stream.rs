//! Launches `kernels/quantized_stream.cu`.

use super::kernel_name;
use crate::cuda::dense::Operands;
use crate::cuda::format::Format;
use crate::cuda::gpu::{Chip, Gpu, Grid, Source, source};
use crate::cuda::tiles::Tiles;
use candle_core::Result;

static KERNELS: Source = source!("quantized_stream");

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct QuantizedStream {
    /// Of each warp: 1, 2 or 4.
    pub(in crate::cuda) strips: usize,
    pub(in crate::cuda) warps: usize,
}

impl QuantizedStream {
    /// The tiles of a strip in one stage, and the stages, as the kernel has them.
    pub(in crate::cuda) fn pipeline(tiles: &Tiles, tokens: usize) -> (usize, usize) {
        match (tiles.format, tokens) {
            (Format::DenseInt8 | Format::DenseFp8, ..=8) => (1, 2),
            (Format::DenseInt8 | Format::DenseFp8, _) => (1, 3),
            _ => (2, 2),
        }
    }

    pub(super) fn can_run(&self, tiles: &Tiles, tokens: usize, chip: Chip) -> bool {
        tiles.format.is_quantized()
            && tiles.format.is_regular()
            && tokens <= 32
            && (self.strips..=if self.strips == 4 || tokens > 16 { 8 } else { 16 })
                .contains(&self.warps)
            && self.shared_bytes(tiles, tokens) <= chip.shared_bytes
    }

    fn shared_bytes(&self, tiles: &Tiles, tokens: usize) -> usize {
        let (depth, stages) = Self::pipeline(tiles, tokens);
        self.warps * stages * depth * (self.strips * tiles.view.capacity as usize + tokens * 128)
    }

    pub(super) unsafe fn run(&self, gpu: &Gpu, tiles: &Tiles, io: &Operands) -> Result<()> {
        let (tokens, blocks) =
            (io.tokens as usize, (tiles.view.strips as usize).div_ceil(self.strips));
        let grid = Grid::new([blocks, 1], [32, self.warps, 1]);
        let grid =
            Grid { shared_bytes: self.shared_bytes(tiles, tokens), starts_early: true, ..grid };
        let name = format!(
            "{}_{}",
            kernel_name("stream", tiles, tokens.next_power_of_two().max(8)),
            self.strips
        );
        // SAFETY: the caller's.
        unsafe { gpu.launch(&KERNELS, name, grid, &[&tiles.view, io]) }
    }
}
