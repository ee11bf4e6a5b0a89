//! The ways to multiply by tiles, and their launches.

mod gemm;
mod integers;
mod panels;
mod quantized_stream;
mod rounded_inputs;
mod stream;
mod warpgroups;
mod warps;

use super::dense::Operands;
use super::format::Format;
use super::gpu::{Argument, Chip, GRID_HEIGHT, Gpu, Grid, ROWS, shared_layout};
use super::tiles::Tiles;
use candle_core::Result;
pub(super) use {
    gemm::Gemm, panels::Panels, quantized_stream::QuantizedStream,
    rounded_inputs::LEAST_INTEGER_TOKENS, stream::Stream, warpgroups::Warpgroups, warps::Warps,
};

/// The copy engine's swizzle repeats at this many bytes.
const RING_ALIGNMENT: usize = 1024;
/// As in `kernels/rows.cu`.
const INTERLEAVED_ROWS: usize = 4;

/// A kernel, and how it divides the work.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Plan {
    /// `kernels/tile_stream.cu` or `kernels/block_stream.cu`.
    Stream(Stream),
    /// `kernels/quantized_stream.cu`.
    QuantizedStream(QuantizedStream),
    /// `kernels/tile_mma.cuh`.
    Warps(Warps),
    /// `kernels/tile_panel.cu`, on Hopper.
    Panels(Panels),
    /// `kernels/tile_wgmma.cuh`, on Hopper.
    Warpgroups(Warpgroups),
    /// `kernels/gemm.cuh`, on Hopper.
    Gemm(Gemm),
    /// `kernels/integer_mma.cu`.
    Integers,
    /// Expands the weights into scratch space and calls cuBLAS.
    Expand,
}

impl Plan {
    pub(super) fn can_run(&self, tiles: &Tiles, tokens: usize, chip: Chip) -> bool {
        match self {
            Self::Panels(_) if tiles.format.is_quantized() => false,
            Self::Warps(_) if tiles.format.input_bytes().is_some() => false,
            Self::QuantizedStream(plan) => plan.can_run(tiles, tokens, chip),
            Self::Stream(plan) => plan.can_run(tiles, tokens, chip),
            Self::Warps(plan) => plan.can_run(tiles, tokens, chip),
            Self::Panels(plan) => plan.can_run(tiles, chip),
            Self::Warpgroups(plan) => plan.can_run(tiles, chip),
            Self::Gemm(plan) => plan.can_run(tiles, tokens, chip),
            Self::Integers => integers::can_run(tiles, tokens),
            Self::Expand => true,
        }
    }

    /// Whether it applies the inputs' scales itself, which saves a pass over x.
    pub(super) fn scales_inputs(&self) -> bool {
        matches!(self, Self::Stream(_) | Self::QuantizedStream(_) | Self::Gemm(_) | Self::Integers)
    }

    /// # Safety
    /// The plan `can_run`, and the operands fit the tiles.
    pub(super) unsafe fn run(&self, gpu: &Gpu, tiles: &Tiles, io: &Operands) -> Result<()> {
        // SAFETY: the caller's.
        unsafe {
            match self {
                Self::Stream(plan) => plan.run(gpu, tiles, io),
                Self::QuantizedStream(plan) => plan.run(gpu, tiles, io),
                Self::Panels(plan) => plan.run(gpu, tiles, io),
                Self::Warps(plan) => in_tile_order(gpu, tiles, io, |io| plan.run(gpu, tiles, io)),
                Self::Warpgroups(plan) => {
                    in_tile_order(gpu, tiles, io, |io| plan.run(gpu, tiles, io))
                }
                Self::Gemm(plan) => plan.run(gpu, tiles, io),
                Self::Integers => integers::run(gpu, tiles, io),
                Self::Expand => tiles.expand(gpu)?.multiply(gpu, io),
            }
        }
    }
}

/// Gives `product` an x whose columns are in the order of the tiles' own.
unsafe fn in_tile_order(
    gpu: &Gpu,
    tiles: &Tiles,
    io: &Operands,
    product: impl FnOnce(&Operands) -> Result<()>,
) -> Result<()> {
    if !tiles.format.is_bitmap() {
        return product(io);
    }
    let stride = io.stride.next_multiple_of(32);
    let count = io.tokens as usize * stride as usize;
    let x = gpu.buffer(2 * count)?;
    let arguments: [&dyn Argument; _] = [&io.x, &(io.stride / 8), &x.at, &(stride / 8), &io.tokens];
    let (pieces, turns) = (stride as usize / 8, (io.tokens as usize).div_ceil(INTERLEAVED_ROWS));
    let grid = Grid::new([pieces.div_ceil(128), turns.min(GRID_HEIGHT)], [128, 1, 1]);
    let grid = Grid { starts_early: true, ..grid };
    // SAFETY: the caller vouches for x, and its copy was just sized.
    unsafe { gpu.launch(&ROWS, "interleave_runs", grid, &arguments) }?;
    product(&Operands { x: x.at, stride, ..*io })
}

fn scratch_bytes(tiles: &Tiles) -> usize {
    if tiles.format == Format::Scatter { 2048 } else { 0 }
}

/// The shared memory of one warp in `kernels/tiles/walk.cuh`.
fn walk_bytes(tiles: &Tiles) -> usize {
    let depth = match tiles.format {
        Format::Blocks => return 0,
        Format::Bitmap => 2,
        _ => 4,
    };
    scratch_bytes(tiles) + 2 * depth * tiles.view.capacity as usize
}

/// The shared memory for stages when `resident` blocks share a multiprocessor. Hopper has 228 KiB,
/// of which the system and the barriers take some from each block.
fn ring_budget(resident: usize) -> usize {
    (228 << 10) / resident - 2048 - RING_ALIGNMENT
}

/// What `join_parts` in `kernels/jobs.cuh` takes for each warp.
fn join_bytes(tokens: usize, split: usize) -> usize {
    (tokens / 8).next_multiple_of(split) * 512
}

/// The narrowest of the rising `widths` that holds all tokens, or else the widest.
pub(super) fn width_for(widths: &[usize], tokens: usize) -> usize {
    widths[widths.partition_point(|&width| width < tokens).min(widths.len() - 1)]
}

fn kernel_name(family: &str, tiles: &Tiles, tokens: usize) -> String {
    format!("{family}_{:?}_{}_{tokens}", tiles.format, tiles.float.name())
}

/// How a plan of Hopper's warpgroups divides a product.
pub(super) struct Pipeline {
    /// Of a job: the tokens that the instructions take, those that it loads, and its strips.
    pub tokens: usize,
    pub height: usize,
    pub strips: usize,
    /// The tiles of a strip in a stage.
    pub depth: usize,
    pub stages: usize,
    /// The warps that take turns to fill them.
    pub feeders: usize,
    /// The blocks that divide a job's inputs, those on a multiprocessor at once, and those of all jobs.
    pub split: usize,
    pub resident: usize,
    pub blocks: usize,
}

/// As in `kernels/jobs.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Jobs {
    strips: u32,
    height: u32,
    rows: u32,
    columns: u32,
    split: u32,
    sweep: u32,
}

shared_layout!(Jobs, 24, strips: 0, height: 4, rows: 8, columns: 12, split: 16, sweep: 20);

impl Jobs {
    /// Each has `strips` strips and at most `width` tokens.
    fn new(tiles: &Tiles, tokens: usize, [strips, width, split]: [usize; 3]) -> Self {
        /// Weights that stay in L2 beside the x and y that pass through it.
        const SWEEP_BYTES: usize = 20 << 20;
        /// With fewer, the jobs that run together would read too many tokens.
        const LEAST_SWEEP_STRIPS: usize = 128;
        let (columns, rows) = (tokens.div_ceil(width), tiles.view.strips.div_ceil(strips as u32));
        let sweeps = tiles
            .size_in_bytes()
            .div_ceil(SWEEP_BYTES)
            .min((tiles.view.strips as usize).div_ceil(LEAST_SWEEP_STRIPS));
        Self {
            strips: strips as u32,
            height: tokens.div_ceil(columns) as u32,
            rows,
            columns: columns as u32,
            split: split as u32,
            sweep: rows.div_ceil(sweeps as u32),
        }
    }

    fn count(&self) -> usize {
        self.rows as usize * self.columns as usize
    }
}
