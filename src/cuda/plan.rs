//! The ways to multiply by tiles, and their launches.

use super::boxes;
use super::dense::Operands;
use super::gpu::{Argument, Chip, GRID_HEIGHT, Gpu, Grid, Source, source};
use super::memory::ROWS;
use super::tiles::{BAND, Format, Tiles};
use candle_core::Result;

static TILE_STREAM: Source = source!("tile_stream");
static BLOCK_STREAM: Source = source!("block_stream");
static MMA: Source = source!("tile_mma");
static WGMMA: Source = source!("tile_wgmma");

/// A kernel, and how it divides the work.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Plan {
    /// `kernels/tile_stream.cu` or `kernels/block_stream.cu`, with this many warps to a strip.
    Stream(usize),
    /// `kernels/tile_mma.cu`.
    Warps(Warps),
    /// `kernels/tile_wgmma.cu`, on Hopper.
    Warpgroups(Warpgroups),
    /// Expands the weights into scratch space and calls cuBLAS.
    Expand,
}

impl Plan {
    pub(super) fn can_run(&self, tiles: &Tiles, tokens: usize, chip: Chip) -> bool {
        match self {
            &Self::Stream(warps) => {
                tiles.format != Format::TwoFour
                    && tokens <= STREAM_TOKENS
                    && stream_shared_bytes(tiles, warps) <= chip.shared_bytes
            }
            Self::Warps(plan) => {
                plan.strips * plan.slices <= 16
                    && plan.shared_bytes(tiles) <= chip.shared_bytes
                    && tokens.div_ceil(plan.tokens) <= GRID_HEIGHT
            }
            Self::Warpgroups(plan) => {
                chip.is_hopper
                    && plan.strips <= Warpgroups::most_strips(plan.tokens)
                    && plan.strips * plan.depth <= 32
                    && plan.stages(tiles) >= 2
                    && plan.shared_bytes(tiles) <= chip.shared_bytes
            }
            Self::Expand => true,
        }
    }

    /// # Safety
    /// The plan `can_run`, and the operands fit the tiles.
    pub(super) unsafe fn run(&self, gpu: &Gpu, tiles: &Tiles, io: &Operands) -> Result<()> {
        // SAFETY: the caller's.
        unsafe {
            match self {
                &Self::Stream(warps) => stream(gpu, tiles, io, warps),
                Self::Warps(plan) => in_tile_order(gpu, tiles, io, |io| plan.run(gpu, tiles, io)),
                Self::Warpgroups(plan) => {
                    in_tile_order(gpu, tiles, io, |io| plan.run(gpu, tiles, io))
                }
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
    if matches!(tiles.format, Format::TwoFour | Format::Blocks) {
        return product(io);
    }
    let stride = io.stride.next_multiple_of(32);
    let count = io.tokens as usize * stride as usize;
    let x = gpu.buffer(2 * count)?;
    let arguments: [&dyn Argument; _] = [&io.x, &(io.stride / 8), &x.at, &(stride / 8), &io.tokens];
    let grid = Grid { starts_early: true, ..Grid::threads(count / 32) };
    // SAFETY: the caller vouches for x, and its copy was just sized.
    unsafe { gpu.launch(&ROWS, "interleave_runs", grid, &arguments) }?;
    product(&Operands { x: x.at, stride, ..*io })
}

pub(super) const STREAM_TOKENS: usize = 16;

fn stream_shared_bytes(tiles: &Tiles, warps: usize) -> usize {
    let depth = match tiles.format {
        Format::Blocks => return 0,
        Format::Scatter => 4,
        _ => 2,
    };
    warps
        * (scratch_bytes(tiles) + 2 * depth * tiles.view.capacity as usize).max(STREAM_TOKENS * 64)
}

unsafe fn stream(gpu: &Gpu, tiles: &Tiles, io: &Operands, warps: usize) -> Result<()> {
    let name = kernel_name("stream", tiles, io.tokens.next_multiple_of(8) as usize);
    let grid = Grid::new([tiles.view.strips as usize, 1], [32, warps, 1]);
    let grid = Grid { shared_bytes: stream_shared_bytes(tiles, warps), starts_early: true, ..grid };
    // SAFETY: the caller's.
    unsafe {
        match &tiles.block_columns {
            Some(columns) => gpu.launch(&BLOCK_STREAM, name, grid, &[&tiles.view, io, &columns.at]),
            None => gpu.launch(&TILE_STREAM, name, grid, &[&tiles.view, io]),
        }
    }
}

fn scratch_bytes(tiles: &Tiles) -> usize {
    if tiles.format == Format::Scatter { 2048 } else { 0 }
}

fn kernel_name(family: &str, tiles: &Tiles, tokens: usize) -> String {
    format!("{family}_{:?}_{}_{tokens}", tiles.format, tiles.precision.name())
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Warps {
    pub(super) tokens: usize,
    pub(super) strips: usize,
    pub(super) slices: usize,
}

impl Warps {
    pub(super) const TOKENS: [usize; 4] = [8, 16, 32, 128];
    const STAGES: usize = 4;

    pub(super) fn shared_bytes(&self, tiles: &Tiles) -> usize {
        let warps = self.strips * self.slices;
        let stage = self.slices * self.tokens * 128 + warps * tiles.view.capacity as usize;
        let partial_sums = if self.slices > 1 { warps * self.tokens * 64 } else { 0 };
        partial_sums.max(Self::STAGES * stage + warps * scratch_bytes(tiles))
    }

    unsafe fn run(&self, gpu: &Gpu, tiles: &Tiles, io: &Operands) -> Result<()> {
        let blocks = [
            (tiles.view.strips as usize).div_ceil(self.strips),
            (io.tokens as usize).div_ceil(self.tokens),
        ];
        let grid = Grid::new(blocks, [32, self.strips, self.slices]);
        let grid = Grid { shared_bytes: self.shared_bytes(tiles), starts_early: true, ..grid };
        // SAFETY: the caller's.
        unsafe {
            gpu.launch(&MMA, kernel_name("mma", tiles, self.tokens), grid, &[&tiles.view, io])
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Warpgroups {
    pub(super) tokens: usize,
    pub(super) strips: usize,
    /// Tiles of each strip in a stage: a power of two.
    pub(super) depth: usize,
    pub(super) split: usize,
    /// How many blocks a multiprocessor's shared memory is cut for.
    pub(super) resident: usize,
}

#[repr(C)]
struct Schedule {
    lists: u64,
    sizes: [u32; 7],
}
impl Argument for Schedule {}

impl Warpgroups {
    pub(super) const TOKENS: [usize; 6] = [16, 32, 64, 128, 192, 256];
    const MOST_STAGES: usize = 16;
    const ALIGNMENT: usize = 1024;

    /// As the kernels' launch bounds allow.
    pub(super) fn most_strips(tokens: usize) -> usize {
        match tokens {
            32 | 64 => 16,
            128 => 12,
            _ => 8,
        }
    }

    pub(super) fn is_listed(&self, tiles: &Tiles) -> bool {
        tiles.lists.is_some() && self.strips == BAND
    }

    fn stage_bytes(&self, tiles: &Tiles) -> usize {
        self.depth * (self.tokens * 128 + self.strips * tiles.view.capacity as usize) + 128
    }

    pub(super) fn stages(&self, tiles: &Tiles) -> usize {
        // Hopper has 228 KiB, of which the system and the barriers take some from each block.
        let budget = (228 << 10) / self.resident - 2048 - Self::ALIGNMENT;
        let ring = budget.saturating_sub(self.strips * scratch_bytes(tiles));
        (ring / self.stage_bytes(tiles)).min(Self::MOST_STAGES)
    }

    fn shared_bytes(&self, tiles: &Tiles) -> usize {
        let ring =
            self.stages(tiles) * self.stage_bytes(tiles) + self.strips * scratch_bytes(tiles);
        let partial_sums = if self.split > 1 { self.strips * self.tokens * 64 } else { 0 };
        Self::ALIGNMENT + ring.max(partial_sums)
    }

    /// Jobs down the outputs, and across the tokens.
    pub(super) fn jobs(&self, tiles: &Tiles, tokens: usize) -> (usize, usize) {
        ((tiles.view.strips as usize).div_ceil(self.strips), tokens.div_ceil(self.tokens))
    }

    unsafe fn run(&self, gpu: &Gpu, tiles: &Tiles, io: &Operands) -> Result<()> {
        let Self { tokens, strips, depth, split, resident } = *self;
        let (job_rows, job_columns) = self.jobs(tiles, io.tokens as usize);
        let lists =
            tiles.lists.as_ref().filter(|_| self.is_listed(tiles)).map_or(0, |lists| lists.at);
        let height = (io.tokens as usize).div_ceil(job_columns);
        let sizes = [strips, depth, self.stages(tiles), split, height, job_rows, job_columns];
        let schedule = Schedule { lists, sizes: sizes.map(|size| size as u32) };
        // Blocks that stay for several wide jobs load the next one while they store the last.
        let stays = split == 1 && tokens >= 128 && lists == 0;
        let most_clusters = if stays { gpu.chip().processors * resident } else { usize::MAX };
        let feeders = if tokens == 256 { BAND } else { 1 };
        let grid = Grid {
            blocks: [(job_rows * job_columns).min(most_clusters) * split, 1],
            threads: [32 * (strips + feeders), 1, 1],
            shared_bytes: self.shared_bytes(tiles),
            cluster: split,
            starts_early: true,
        };
        let x = boxes::of_x(io, height)?;
        let weights = match tiles.format {
            Format::TwoFour => boxes::of_tiles(&tiles.view, strips, depth)?,
            _ => x,
        };
        // SAFETY: the caller's.
        unsafe {
            gpu.launch(
                &WGMMA,
                kernel_name("wgmma", tiles, tokens),
                grid,
                &[&tiles.view, io, &schedule, &x, &weights],
            )
        }
    }
}
