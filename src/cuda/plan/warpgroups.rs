//! Launches `kernels/tile_wgmma.cuh`.

use super::{Jobs, Pipeline, RING_ALIGNMENT, join_bytes, kernel_name, ring_budget, scratch_bytes};
use crate::cuda::boxes;
use crate::cuda::dense::Operands;
use crate::cuda::format::{Format, TILE_COLS};
use crate::cuda::gpu::{Chip, Gpu, Grid, Source, shared_layout, source};
use crate::cuda::tiles::{BAND, Tiles};
use candle_core::Result;

/// For exact values, and for quantised ones.
static KERNELS: [Source; 2] = [source!("tile_wgmma"), source!("quantized_wgmma")];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Warpgroups {
    pub(in crate::cuda) tokens: usize,
    pub(in crate::cuda) strips: usize,
    /// Tiles of each strip in a stage: a power of two.
    pub(in crate::cuda) depth: usize,
    pub(in crate::cuda) split: usize,
    /// How many blocks a multiprocessor's shared memory is cut for.
    pub(in crate::cuda) resident: usize,
}

#[repr(C)]
struct Schedule {
    jobs: Jobs,
    lists: u64,
    depth: u32,
    stages: u32,
    feeders: u32,
}
shared_layout!(Schedule, 48, jobs: 0, lists: 24, depth: 32, stages: 36, feeders: 40);

impl Warpgroups {
    pub(in crate::cuda) const TOKENS: [usize; 6] = [16, 32, 64, 128, 192, 256];
    const MOST_STAGES: usize = 16;

    pub(super) fn can_run(&self, tiles: &Tiles, chip: Chip) -> bool {
        chip.is_hopper
            && self.strips <= Self::most_strips(self.tokens)
            && (self.resident == 1
                || (self.strips + 1) * self.resident <= Self::most_warps(self.tokens))
            && self.strips * self.depth <= 32
            // As `add_wide_bitmaps` takes them.
            && (self.depth == 1 || self.tokens < 128 || tiles.format != Format::Bitmap)
            // The copy engine swizzles rows of these lengths.
            && tiles.format.input_bytes().is_none_or(|bytes| [32, 64, 128].contains(&(bytes * self.strips)))
            && self.stages(tiles) >= 2
            && self.shared_bytes(tiles) <= chip.shared_bytes
    }

    /// As the kernels' launch bounds allow.
    fn most_strips(tokens: usize) -> usize {
        match tokens {
            32 | 64 => 16,
            128 => 12,
            _ => 8,
        }
    }

    /// As a multiprocessor's registers allow.
    fn most_warps(tokens: usize) -> usize {
        match tokens {
            16 => 28,
            32 => 24,
            64 => 20,
            128 => 16,
            _ => 0,
        }
    }

    /// Beside those that multiply. Where blocks share a multiprocessor, its registers have room for fewer.
    fn spare_warps(&self) -> usize {
        match (self.tokens, self.resident) {
            (16, _) => 1,
            (_, 1) => BAND,
            _ => (Self::most_warps(self.tokens) / self.resident - self.strips).min(BAND),
        }
    }

    fn feeders(&self, tiles: &Tiles) -> usize {
        self.spare_warps().min(self.stages(tiles))
    }

    fn stage_bytes(&self, tiles: &Tiles) -> usize {
        self.depth * (self.tokens * 128 + self.strips * tiles.view.capacity as usize) + 128
    }

    fn stages(&self, tiles: &Tiles) -> usize {
        let ring = ring_budget(self.resident).saturating_sub(self.strips * scratch_bytes(tiles));
        (ring / self.stage_bytes(tiles)).min(Self::MOST_STAGES)
    }

    fn shared_bytes(&self, tiles: &Tiles) -> usize {
        let ring =
            self.stages(tiles) * self.stage_bytes(tiles) + self.strips * scratch_bytes(tiles);
        let partial_sums =
            if self.split > 1 { self.strips * join_bytes(self.tokens, self.split) } else { 0 };
        RING_ALIGNMENT + ring.max(partial_sums)
    }

    fn jobs(&self, tiles: &Tiles, tokens: usize) -> Jobs {
        Jobs::new(tiles, tokens, [self.strips, self.tokens, self.split])
    }

    pub(in crate::cuda) fn blocks(&self, tiles: &Tiles, tokens: usize) -> usize {
        self.jobs(tiles, tokens).count() * self.split
    }

    pub(in crate::cuda) fn pipeline(&self, tiles: &Tiles, tokens: usize) -> Pipeline {
        let (Self { strips, depth, split, resident, .. }, stages) = (*self, self.stages(tiles));
        let (height, blocks) =
            (self.jobs(tiles, tokens).height as usize, self.blocks(tiles, tokens));
        let feeders = self.feeders(tiles);
        Pipeline {
            tokens: self.tokens,
            height,
            strips,
            depth,
            stages,
            feeders,
            split,
            resident,
            blocks,
        }
    }

    pub(super) unsafe fn run(&self, gpu: &Gpu, tiles: &Tiles, io: &Operands) -> Result<()> {
        let Self { tokens, strips, depth, split, resident } = *self;
        let jobs = self.jobs(tiles, io.tokens as usize);
        let lists = tiles.lists.get(strips / BAND - 1).map_or(0, |lists| lists.at);
        let (stages, feeders) = (self.stages(tiles) as u32, self.feeders(tiles) as u32);
        let schedule = Schedule { jobs, lists, depth: depth as u32, stages, feeders };
        // Blocks that stay for several wide jobs load the next one while they store the last.
        let stays = split == 1 && tokens >= 128 && (lists == 0 || resident == 1);
        let most_clusters = if stays { gpu.chip().processors * resident } else { usize::MAX };
        let grid = Grid {
            blocks: [jobs.count().min(most_clusters) * split, 1],
            threads: [32 * (strips + self.spare_warps()), 1, 1],
            shared_bytes: self.shared_bytes(tiles),
            cluster: split,
            starts_early: true,
        };
        let x = boxes::of_x(io, jobs.height as usize)?;
        let weights = match tiles.format.input_bytes() {
            Some(bytes) => {
                let row_bytes = tiles.buffers()[0].size() / tiles.view.cols as usize;
                boxes::of_inputs(&tiles.view, row_bytes, depth * TILE_COLS, strips * bytes)?
            }
            None if tiles.format.is_regular() => boxes::of_tiles(&tiles.view, strips, depth)?,
            _ => x,
        };
        // SAFETY: the caller's.
        unsafe {
            gpu.launch(
                &KERNELS[usize::from(tiles.format.is_quantized())],
                kernel_name("wgmma", tiles, tokens),
                grid,
                &[&tiles.view, io, &schedule, &x, &weights],
            )
        }
    }
}
