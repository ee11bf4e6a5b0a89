//! Launches `kernels/integer_mma.cu`.

use super::rounded_inputs::{RoundedInputs, allows_integers};
use super::{Jobs, kernel_name};
use crate::cuda::dense::Operands;
use crate::cuda::format::TILE_COLS;
use crate::cuda::gpu::{Gpu, Grid, Source, source};
use crate::cuda::tiles::Tiles;
use candle_core::Result;

static KERNELS: Source = source!("integer_mma");
const STRIPS: usize = 8;
const TOKENS: usize = 128;
const STAGES: usize = 3;

pub fn can_run(tiles: &Tiles, tokens: usize) -> bool {
    tiles.format.is_regular_int8() && allows_integers(tiles, tokens)
}

pub unsafe fn run(gpu: &Gpu, tiles: &Tiles, io: &Operands) -> Result<()> {
    let jobs =
        Jobs { height: TOKENS as u32, ..Jobs::new(tiles, io.tokens as usize, [STRIPS, TOKENS, 1]) };
    let grid = Grid {
        shared_bytes: STAGES * (TOKENS * TILE_COLS + STRIPS * tiles.view.capacity as usize),
        ..Grid::new([jobs.count(), 1], [128, 1, 1])
    };
    // SAFETY: the caller's.
    unsafe {
        let rounded = RoundedInputs::new(gpu, tiles, io, TOKENS)?;
        let name = kernel_name("integers", tiles, TOKENS);
        gpu.launch(&KERNELS, name, grid, &[&tiles.view, &rounded.x, &jobs, &rounded.scales])
    }
}
