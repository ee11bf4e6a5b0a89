//! Launches the kernels on `kernels/gemm.cuh`.

use super::{Jobs, Pipeline, RING_ALIGNMENT, kernel_name, ring_budget};
use crate::cuda::boxes;
use crate::cuda::dense::Operands;
use crate::cuda::format::Format;
use crate::cuda::gpu::{Chip, Gpu, Grid, Source, shared_layout, source};
use crate::cuda::memory::Buffer;
use crate::cuda::tiles::{BAND, Tiles};
use candle_core::Result;

static REGULAR: Source = source!("gemm_regular");
static BLOCKS: Source = source!("gemm_blocks");
static FP8_INPUTS: Source = source!("fp8_inputs");
const FEEDERS: usize = 4;
const MOST_STAGES: usize = 8;
/// Of a box of y.
const CHUNK_TOKENS: usize = 64;

/// The kernel's template.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Shape {
    /// The warpgroups that multiply.
    groups: usize,
    pub tokens: usize,
    chunks: usize,
}

const fn shape(groups: usize, tokens: usize, chunks: usize) -> Shape {
    Shape { groups, tokens, chunks }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Gemm {
    shape: Shape,
    /// A cluster's blocks along the outputs, which share x, and along the tokens, which share weights.
    down: usize,
    across: usize,
}

#[repr(C)]
struct Schedule {
    jobs: Jobs,
    down: u32,
    across: u32,
    stages: u32,
    token_scales: u64,
    steps: u64,
}
shared_layout!(Schedule, 56, jobs: 0, down: 24, across: 28, stages: 32, token_scales: 40, steps: 48);

impl Gemm {
    /// Those that are compiled for some tiles.
    pub(in crate::cuda) fn shapes(tiles: &Tiles) -> &'static [Shape] {
        const OF_TWO_FOUR: [Shape; 5] = [
            shape(1, 64, 1),
            shape(2, 128, 2),
            shape(3, 128, 2),
            shape(2, 192, 2),
            shape(2, 256, 1),
        ];
        const OF_DENSE: [Shape; 4] =
            [shape(1, 64, 1), shape(2, 128, 2), shape(2, 192, 2), shape(2, 256, 2)];
        const OF_BLOCKS: [Shape; 3] = [shape(2, 128, 2), shape(2, 192, 1), shape(2, 256, 2)];
        match tiles.format {
            Format::TwoFour | Format::TwoFourFp8 => &OF_TWO_FOUR,
            Format::DenseFp8 => &OF_DENSE,
            Format::Blocks if tiles.steps.is_some() => &OF_BLOCKS,
            _ => &[],
        }
    }

    /// Blocks pair up unless the product is too short to repay that, or many would have no partner. They share
    /// weights where those are each read a few times and so from memory, and otherwise x, which is more bytes.
    pub(in crate::cuda) fn new(shape: Shape, tiles: &Tiles, tokens: usize, chip: Chip) -> Self {
        let alone = Self { shape, down: 1, across: 1 };
        let jobs = alone.jobs(tiles, tokens);
        let is_long =
            tiles.view.per_strip >= 32 || jobs.count() > chip.processors * alone.resident();
        let pairs = |count: u32| is_long && (count.is_multiple_of(2) || count > 20);
        match tiles.format == Format::Blocks || jobs.columns <= 4 {
            true if pairs(jobs.columns) => Self { across: 2, ..alone },
            false if pairs(jobs.rows) => Self { down: 2, ..alone },
            _ => alone,
        }
    }

    pub(super) fn can_run(&self, tiles: &Tiles, chip: Chip) -> bool {
        // The copy engine takes rows of y that start at multiples of 16 bytes.
        chip.is_hopper
            && tiles.view.rows.is_multiple_of(8)
            && Self::shapes(tiles).contains(&self.shape)
            && (tiles.format != Format::Blocks || self.down == 1 && tiles.view.capacity > 0)
            && self.stages(tiles) >= FEEDERS
    }

    fn strips(&self) -> usize {
        BAND * self.shape.groups
    }

    /// The blocks on a multiprocessor.
    fn resident(&self) -> usize {
        if self.shape.groups == 1 { 2 } else { 1 }
    }

    /// The tiles of a strip in a stage.
    fn depth(tiles: &Tiles) -> usize {
        if tiles.format.is_regular_fp8() { 2 } else { 1 }
    }

    fn stage_bytes(&self, tiles: &Tiles) -> usize {
        let weights = self.strips() * Self::depth(tiles) * tiles.view.capacity as usize;
        self.shape.tokens * 128 + weights.next_multiple_of(RING_ALIGNMENT)
    }

    fn chunk_bytes(&self) -> usize {
        self.shape.groups * self.shape.chunks * CHUNK_TOKENS * 128
    }

    fn stages(&self, tiles: &Tiles) -> usize {
        // These kernels declare their ring's alignment, so its padding counts as static memory.
        ((ring_budget(self.resident()) + RING_ALIGNMENT - self.chunk_bytes())
            / self.stage_bytes(tiles))
        .min(MOST_STAGES)
    }

    fn jobs(&self, tiles: &Tiles, tokens: usize) -> Jobs {
        let height = self.across * self.shape.tokens;
        Jobs {
            height: height as u32,
            ..Jobs::new(tiles, tokens, [self.down * self.strips(), height, 1])
        }
    }

    pub(in crate::cuda) fn pipeline(&self, tiles: &Tiles, tokens: usize) -> Pipeline {
        Pipeline {
            tokens: self.shape.tokens,
            height: self.shape.tokens,
            strips: self.strips(),
            depth: Self::depth(tiles),
            stages: self.stages(tiles),
            feeders: FEEDERS,
            split: 1,
            resident: self.resident(),
            blocks: self.jobs(tiles, tokens).count() * self.down * self.across,
        }
    }

    pub(super) unsafe fn run(&self, gpu: &Gpu, tiles: &Tiles, io: &Operands) -> Result<()> {
        let (Shape { groups, tokens, .. }, cluster) = (self.shape, self.down * self.across);
        let (jobs, stages) = (self.jobs(tiles, io.tokens as usize), self.stages(tiles));
        // SAFETY: the caller's.
        let rounded = tiles
            .format
            .is_regular_fp8()
            .then(|| unsafe { in_fp8(gpu, tiles, io, jobs.height) })
            .transpose()?;
        let (x, token_scales) =
            rounded.as_ref().map_or((*io, 0), |rounded| (rounded.x, rounded.token_scales));
        let schedule = Schedule {
            jobs,
            down: self.down as u32,
            across: self.across as u32,
            stages: stages as u32,
            token_scales,
            steps: tiles.steps.as_ref().map_or(0, |steps| steps.at),
        };
        let grid = Grid {
            blocks: [
                jobs.count().min(gpu.chip().cluster_reach[cluster - 1] / cluster * self.resident())
                    * cluster,
                1,
            ],
            threads: [128 * (groups + 1), 1, 1],
            shared_bytes: stages * self.stage_bytes(tiles) + self.chunk_bytes(),
            cluster,
            starts_early: true,
        };
        let x = boxes::of_x(&x, tokens / self.down)?;
        let y = boxes::of_x(&Operands { x: io.y, stride: tiles.view.rows, ..*io }, CHUNK_TOKENS)?;
        let (kernels, weights) = match tiles.format {
            Format::Blocks => (&BLOCKS, x),
            _ => (
                &REGULAR,
                boxes::of_tiles(&tiles.view, self.strips() / self.across, Self::depth(tiles))?,
            ),
        };
        let name = format!("{}_{groups}", kernel_name("gemm", tiles, tokens));
        // SAFETY: the caller's.
        unsafe { gpu.launch(kernels, name, grid, &[&tiles.view, io, &schedule, &x, &y, &weights]) }
    }
}

struct RoundedInputs {
    /// With each two bytes as one value.
    x: Operands,
    token_scales: u64,
    _memory: Buffer,
}

/// Scales follow the last token for as far as a job of this `height` reads.
unsafe fn in_fp8(gpu: &Gpu, tiles: &Tiles, io: &Operands, height: u32) -> Result<RoundedInputs> {
    let (tokens, pieces) = (io.tokens as usize, 2 * io.stride.div_ceil(32));
    let value_bytes = 16 * tokens * pieces as usize;
    let memory = gpu.buffer(value_bytes + 4 * (tokens + height as usize))?;
    let token_scales = memory.at + value_bytes as u64;
    let threads = (pieces as usize / 2).next_multiple_of(32).min(1024);
    let together = (256 / threads).max(1);
    let grid = Grid {
        starts_early: true,
        ..Grid::new([tokens.div_ceil(together), 1], [threads, together, 1])
    };
    let name = format!("round_{:?}_{}", tiles.format, tiles.float.name());
    // SAFETY: the caller vouches for x, and the rest was just sized.
    unsafe {
        gpu.launch(
            &FP8_INPUTS,
            name,
            grid,
            &[&io.x, &(io.stride / 8), &memory.at, &pieces, &token_scales, &io.tokens],
        )
    }?;
    Ok(RoundedInputs {
        x: Operands { x: memory.at, stride: 8 * pieces, ..*io },
        token_scales,
        _memory: memory,
    })
}
