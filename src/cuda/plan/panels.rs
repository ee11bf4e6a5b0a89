//! Launches `kernels/tile_panel.cu`.

use super::{Jobs, RING_ALIGNMENT, join_bytes, kernel_name, ring_budget, walk_bytes, width_for};
use crate::cuda::boxes;
use crate::cuda::dense::Operands;
use crate::cuda::format::Format;
use crate::cuda::gpu::{Chip, Gpu, Grid, Source, shared_layout, source};
use crate::cuda::tiles::Tiles;
use candle_core::Result;

static KERNELS: Source = source!("tile_panel");
/// Of a multiprocessor's shared memory.
const MORE_THAN_HALF: usize = 115 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Panels {
    pub(in crate::cuda) tokens: usize,
    pub(in crate::cuda) strips: usize,
    /// How many warps of a block share a strip.
    pub(in crate::cuda) slices: usize,
    pub(in crate::cuda) split: usize,
}

#[repr(C)]
struct Schedule {
    jobs: Jobs,
    slices: u32,
    stages: u32,
    depth: u32,
    block_columns: u64,
}
shared_layout!(Schedule, 48, jobs: 0, slices: 24, stages: 28, depth: 32, block_columns: 40);

impl Panels {
    /// Of all slices together.
    const MOST_STAGES: usize = 32;

    fn widths(format: Format) -> &'static [usize] {
        if format == Format::Blocks { &[16, 32, 64, 80, 96, 128] } else { &[8, 16, 32, 64] }
    }

    /// The narrowest kernel that takes `tokens` in as few jobs as one of `most` would.
    pub(in crate::cuda) fn width(format: Format, tokens: usize, most: usize) -> usize {
        width_for(Self::widths(format), tokens.div_ceil(tokens.div_ceil(most)))
    }

    /// As the kernels' launch bounds allow, beside the warp that feeds the rings.
    pub(in crate::cuda) fn most_warps(format: Format, tokens: usize) -> usize {
        match tokens {
            65.. => 15,
            ..=32 if format != Format::Blocks => 31,
            _ => 19,
        }
    }

    /// The strips of a job, at most `most`, such that the jobs fill whole waves of `places` blocks.
    pub(in crate::cuda) fn even_strips(tiles: &Tiles, places: usize, most: usize) -> usize {
        let each = (tiles.view.strips as usize).div_ceil(places.max(1));
        each.div_ceil(each.div_ceil(most))
    }

    pub(super) fn can_run(&self, tiles: &Tiles, chip: Chip) -> bool {
        chip.is_hopper
            && tiles.format != Format::TwoFour
            && Self::widths(tiles.format).contains(&self.tokens)
            && self.warps() <= Self::most_warps(tiles.format, self.tokens)
            && self.stages(tiles) >= 2
            && self.shared_bytes(tiles) <= chip.shared_bytes
    }

    fn warps(&self) -> usize {
        self.strips * self.slices
    }

    /// The tiles in a stage. A warp passes quickly through those of blocks.
    fn depth(&self, tiles: &Tiles) -> usize {
        if tiles.format == Format::Blocks && self.tokens <= 32 { 4 } else { 2 }
    }

    /// Of one stage in every slice.
    fn stage_bytes(&self, tiles: &Tiles) -> usize {
        self.slices * self.depth(tiles) * self.tokens * 128
    }

    fn stages(&self, tiles: &Tiles) -> usize {
        // Strips of blocks drift far apart. The others gain from a smaller first burst of x.
        let most = if tiles.format == Format::Blocks { 8 } else { 3 };
        let rings = ring_budget(1).saturating_sub(self.warps() * walk_bytes(tiles));
        (rings / self.stage_bytes(tiles)).min(Self::MOST_STAGES / self.slices).min(most)
    }

    fn shared_bytes(&self, tiles: &Tiles) -> usize {
        let rings = self.stages(tiles) * self.stage_bytes(tiles);
        let partial_sums = self.warps() * join_bytes(self.tokens, self.split);
        let used = (rings + self.warps() * walk_bytes(tiles)).max(partial_sums);
        // With room for two, blocks that start early crowd onto the multiprocessors that finish first.
        (RING_ALIGNMENT + used).max(MORE_THAN_HALF)
    }

    pub(super) unsafe fn run(&self, gpu: &Gpu, tiles: &Tiles, io: &Operands) -> Result<()> {
        let jobs = Jobs::new(tiles, io.tokens as usize, [self.strips, self.tokens, self.split]);
        let schedule = Schedule {
            jobs,
            slices: self.slices as u32,
            stages: self.stages(tiles) as u32,
            depth: self.depth(tiles) as u32,
            block_columns: tiles.block_columns.as_ref().map_or(0, |columns| columns.at),
        };
        let grid = Grid {
            blocks: [jobs.count() * self.split, 1],
            threads: [32 * (self.warps() + 1), 1, 1],
            shared_bytes: self.shared_bytes(tiles),
            cluster: self.split,
            starts_early: true,
        };
        let (name, x) =
            (kernel_name("panel", tiles, self.tokens), boxes::of_x(io, jobs.height as usize)?);
        // SAFETY: the caller's.
        unsafe { gpu.launch(&KERNELS, name, grid, &[&tiles.view, io, &schedule, &x]) }
    }
}
