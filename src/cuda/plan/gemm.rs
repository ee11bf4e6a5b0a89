//! Launches the kernels on `kernels/gemm.cuh`.

use super::rounded_inputs::{RoundedInputs, TokenScales, allows_integers};
use super::{Jobs, Pipeline, RING_ALIGNMENT, kernel_name, ring_budget};
use crate::cuda::boxes;
use crate::cuda::dense::Operands;
use crate::cuda::format::Format;
use crate::cuda::gpu::{Chip, Gpu, Grid, Source, shared_layout, source};
use crate::cuda::tiles::{BAND, Tiles};
use candle_core::Result;

static REGULAR: Source = source!("gemm_regular");
static BLOCKS: Source = source!("gemm_blocks");
const FEEDERS: usize = 4;
const MOST_STAGES: usize = 16;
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
    steps: u64,
    scales: TokenScales,
}
shared_layout!(Schedule, 72, jobs: 0, down: 24, across: 28, stages: 32, steps: 40, scales: 48);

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
        const OF_BLOCKS: [Shape; 4] =
            [shape(2, 64, 1), shape(2, 128, 2), shape(2, 192, 1), shape(2, 256, 2)];
        match tiles.format {
            Format::TwoFour | Format::TwoFourFp8 | Format::TwoFourInt8 => &OF_TWO_FOUR,
            Format::DenseFp8 | Format::DenseInt8 => &OF_DENSE,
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
            tiles.view.per_strip >= 32 && shape.groups > 1 || jobs.count() > chip.processors;
        let pairs = |count: u32| is_long && (count.is_multiple_of(2) || count > 20);
        match tiles.format == Format::Blocks || jobs.columns <= 4 {
            true if pairs(jobs.columns) => Self { across: 2, ..alone },
            false if pairs(jobs.rows) => Self { down: 2, ..alone },
            _ => alone,
        }
    }

    pub(super) fn can_run(&self, tiles: &Tiles, tokens: usize, chip: Chip) -> bool {
        // The copy engine takes rows of y that start at multiples of 16 bytes.
        chip.is_hopper
            && tiles.view.rows.is_multiple_of(8)
            && Self::shapes(tiles).contains(&self.shape)
            && (tiles.format != Format::Blocks || self.down == 1 && tiles.view.capacity > 0)
            && (!tiles.format.is_regular_int8() || allows_integers(tiles, tokens))
            && self.stages(tiles) >= FEEDERS
    }

    fn strips(&self) -> usize {
        BAND * self.shape.groups
    }

    /// Whether its jobs are the smallest of 2:4.
    fn is_small(&self, tiles: &Tiles) -> bool {
        tiles.format == Format::TwoFour && self.shape.tokens == 64
    }

    /// The boxes of x in a stage.
    fn levels(&self, tiles: &Tiles) -> usize {
        if self.is_small(tiles) { 2 } else { 1 }
    }

    /// The tiles of a strip beside one box of x.
    fn depth(tiles: &Tiles) -> usize {
        if tiles.format.has_regular_bytes() { 2 } else { 1 }
    }

    fn stage_bytes(&self, tiles: &Tiles) -> usize {
        let weights = self.strips() * Self::depth(tiles) * tiles.view.capacity as usize;
        self.levels(tiles) * (self.shape.tokens * 128 + weights.next_multiple_of(RING_ALIGNMENT))
    }

    fn chunk_bytes(&self) -> usize {
        self.shape.groups * self.shape.chunks * CHUNK_TOKENS * 128
    }

    fn stages(&self, tiles: &Tiles) -> usize {
        // These kernels declare their ring's alignment, so its padding counts as static memory. A block
        // takes all that there is, or the next kernel's early blocks would crowd beside it. Only the
        // shortest jobs gain from their early start.
        let is_brief = self.is_small(tiles) && tiles.view.per_strip <= 12;
        ((ring_budget(1 + usize::from(is_brief)) + RING_ALIGNMENT - self.chunk_bytes())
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
            depth: self.levels(tiles) * Self::depth(tiles),
            stages: self.stages(tiles),
            feeders: FEEDERS,
            split: 1,
            resident: 1,
            blocks: self.jobs(tiles, tokens).count() * self.down * self.across,
        }
    }

    pub(super) unsafe fn run(&self, gpu: &Gpu, tiles: &Tiles, io: &Operands) -> Result<()> {
        let (Shape { groups, tokens, .. }, cluster) = (self.shape, self.down * self.across);
        let (jobs, stages) = (self.jobs(tiles, io.tokens as usize), self.stages(tiles));
        // SAFETY: the caller's.
        let round = || unsafe { RoundedInputs::new(gpu, tiles, io, jobs.height as usize) };
        let rounded = tiles.format.has_regular_bytes().then(round).transpose()?;
        let (x, scales) =
            rounded.as_ref().map_or((*io, TokenScales::default()), |own| (own.x, own.scales));
        let schedule = Schedule {
            jobs,
            down: self.down as u32,
            across: self.across as u32,
            stages: stages as u32,
            scales,
            steps: tiles.steps.as_ref().map_or(0, |steps| steps.at),
        };
        let grid = Grid {
            blocks: [
                jobs.count().min(gpu.chip().cluster_reach[cluster - 1] / cluster) * cluster,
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
        // Jobs then start at even tokens, whose scales load in pairs. The copy engine keeps to those that there are.
        let padded = Operands { tokens: io.tokens.next_multiple_of(2), ..*io };
        // SAFETY: the caller's.
        unsafe {
            gpu.launch(kernels, name, grid, &[&tiles.view, &padded, &schedule, &x, &y, &weights])
        }
    }
}
