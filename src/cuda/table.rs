//! Picks the plan for a product with tiles. `cargo bench --bench speed -- sweep` times them all.

use super::format::Format;
use super::gpu::Chip;
use super::plan::{NarrowStream, Panels, Plan, Stream, Warpgroups, Warps, width_for};
use super::tiles::Tiles;
use std::cell::Cell;

thread_local! {
    static FORCED: Cell<Option<Plan>> = const { Cell::new(None) };
}

impl Plan {
    /// Runs `body` with this thread's products on this plan, wherever it can run.
    pub fn scope<R>(self, body: impl FnOnce() -> R) -> R {
        let before = FORCED.replace(Some(self));
        let result = body();
        FORCED.set(before);
        result
    }
}

pub fn choose(tiles: &Tiles, tokens: usize, chip: Chip) -> Plan {
    let problem = Problem { tiles, tokens, chip };
    let plans = [
        FORCED.get(),
        problem.on_narrow_stream(),
        problem.on_panels(),
        problem.for_decoding(),
        problem.on_warpgroups(),
        problem.on_warps(),
    ];
    plans
        .into_iter()
        .flatten()
        .find(|plan| plan.can_run(tiles, tokens, chip))
        .unwrap_or(Plan::Expand)
}

/// How `tile_wgmma.cuh` divides a product.
#[derive(Clone, Copy)]
struct TileShape {
    /// The tokens and the strips of a thread block's tile.
    tokens: usize,
    strips: usize,
    /// The tiles along K in one pipeline stage.
    depth: usize,
    /// The thread blocks that are resident on a multiprocessor.
    occupancy: usize,
    /// Split-K goes on until each multiprocessor has this many thread blocks.
    split_k_target: usize,
}

const fn tile(tokens: usize, strips: usize) -> TileShape {
    TileShape { tokens, strips, depth: 1, occupancy: 1, split_k_target: 1 }
}

impl TileShape {
    const fn depth(self, depth: usize) -> Self {
        Self { depth, ..self }
    }

    const fn occupancy(self, occupancy: usize) -> Self {
        Self { occupancy, split_k_target: occupancy, ..self }
    }

    const fn split_k_target(self, split_k_target: usize) -> Self {
        Self { split_k_target, ..self }
    }
}

struct Problem<'a> {
    tiles: &'a Tiles,
    tokens: usize,
    chip: Chip,
}

impl Problem<'_> {
    fn strips(&self) -> usize {
        self.tiles.view.strips as usize
    }

    fn per_strip(&self) -> usize {
        self.tiles.view.per_strip as usize
    }

    fn has_short_k(&self) -> bool {
        self.per_strip() <= 64
    }

    /// Whether a block for each strip is more than the chip runs at once.
    fn has_waves(&self) -> bool {
        self.strips() > 8 * self.chip.processors
    }

    fn is_structured(&self) -> bool {
        self.tiles.format.is_regular() || self.tiles.format == Format::Blocks
    }

    /// Whether jobs of eight strips fill the chip without splitting the inputs.
    fn is_tall(&self) -> bool {
        4 * self.strips().div_ceil(8) * self.tokens.div_ceil(256) >= 3 * self.chip.processors
    }

    /// About 16 warps or more for each multiprocessor. More tokens need more strips to share their x.
    fn on_narrow_stream(&self) -> Option<Plan> {
        let blocks_each =
            |strips: usize| self.strips() as f64 / (strips * self.chip.processors) as f64;
        let (depth, _) = NarrowStream::pipeline(self.tiles, self.tokens);
        let filling =
            |strips: usize| (strips, if strips == 4 || blocks_each(strips) > 2.0 { 8 } else { 16 });
        let (strips, wanted) = match (depth, self.tokens) {
            (1, ..=8) => (1 + usize::from((3.0..8.0).contains(&blocks_each(1))), 16),
            (1, 17..) if blocks_each(4) >= 1.5 => (4, 4),
            (_, ..=2) => filling(1 + usize::from(blocks_each(2) >= 1.5)),
            // Only in a small matrix does its quick start outweigh each block's reading all of x.
            (2, 17..) if blocks_each(2) > 1.0 || !self.has_short_k() => return None,
            _ if blocks_each(4) >= 1.5 => filling(4),
            _ => filling(1 + usize::from(blocks_each(2) >= 0.75)),
        };
        let most = wanted.min(self.per_strip().div_ceil(depth)).max(strips);
        let plans = [most, most / 2, most / 4]
            .map(|warps| Plan::NarrowStream(NarrowStream { strips, warps }));
        plans.into_iter().find(|plan| plan.can_run(self.tiles, self.tokens, self.chip))
    }

    /// Memory binds, so the inputs are split until every multiprocessor has warps enough.
    fn for_decoding(&self) -> Option<Plan> {
        use Format::{Bitmap, Blocks, TwoFour};
        let (format, tokens) = (self.tiles.format, width_for(&Warps::TOKENS, self.tokens));
        // From nine tokens, a tall matrix gains by sharing x between its strips.
        let shares = tokens == 16 && self.chip.is_hopper && self.is_tall();
        let filling = (24 * self.chip.processors).div_ceil(self.strips()).clamp(4, 12);
        let warps = match format {
            _ if self.tokens > 16 || shares || format.is_narrow() => return None,
            TwoFour => {
                let strips = if self.is_tall() { tokens / 4 } else { 1 };
                return Some(Plan::Warps(Warps { tokens, strips, slices: 8 / strips }));
            }
            Blocks if tokens == 8 => filling,
            Bitmap if tokens == 8 && self.has_waves() => (self.per_strip() / 8).clamp(4, 16),
            Bitmap if tokens == 8 => filling.min(8),
            _ if self.has_short_k() => filling.min(8),
            _ => filling,
        };
        Some(Plan::Stream(Stream { warps: warps.min(self.per_strip().div_ceil(2)) }))
    }

    fn panels_win(&self) -> bool {
        let (share, is_short) = (self.tiles.share(), !self.is_tall());
        match (self.tiles.format, self.tokens) {
            (Format::TwoFour, _) | (Format::Scatter, 1) => false,
            (Format::Bitmap, ..=8) => self.has_waves(),
            (Format::Bitmap, ..=16) => !is_short || !self.has_short_k(),
            (Format::Bitmap, ..=32) | (Format::Scatter, ..=16) => true,
            (Format::Scatter, ..=32) => !self.has_waves(),
            (Format::Scatter, ..=64) => is_short,
            (Format::Bitmap, ..=64) => is_short && self.has_short_k(),
            (Format::Bitmap | Format::Scatter, _) => false,
            (Format::Blocks, ..=8) => false,
            (Format::Blocks, _) if !self.tiles.lists.is_empty() => false,
            (Format::Blocks, ..=16) => !is_short,
            // Their time follows the kept blocks, and that of the other plans does not.
            (Format::Blocks, ..=32) => true,
            (Format::Blocks, ..=128) => share <= 0.45,
            (Format::Blocks, _) => share <= 0.33,
            _ => false,
        }
    }

    /// Many warps hide the latency of decoding, but where memory binds, fewer streams are faster.
    fn panel_warps(&self, tokens: usize) -> usize {
        let decoding_binds = self.tiles.share() < 0.5 || tokens > 16;
        match self.tiles.format {
            Format::Bitmap | Format::Scatter
                if decoding_binds && self.has_waves() && tokens <= 32 =>
            {
                28
            }
            Format::Bitmap if decoding_binds => 16,
            _ if tokens <= 16 => 14,
            _ => 16,
        }
    }

    /// One block for each multiprocessor.
    fn on_panels(&self) -> Option<Plan> {
        if !self.panels_win() {
            return None;
        }
        let (format, is_short) = (self.tiles.format, !self.is_tall());
        let most_tokens = match self.tokens {
            _ if !is_short => 128,
            ..=128 => 64,
            _ => 96,
        };
        let tokens = Panels::width(format, self.tokens, most_tokens);
        let is_long_enough = !self.has_short_k() || format == Format::Scatter && tokens <= 16;
        let splits = is_short && is_long_enough && self.tokens <= 128;
        let split = if splits && self.per_strip() >= 16 { 2 } else { 1 };
        let places = self.chip.processors / split / self.tokens.div_ceil(tokens);
        let strips = Panels::even_strips(self.tiles, places, 15);
        let most_slices = if tokens >= 64 { 4 } else { 8 };
        let slices = (self.panel_warps(tokens) / strips).min(self.per_strip() / (4 * split));
        let plans = (1..=slices.clamp(1, most_slices)).rev().map(|slices| Panels {
            tokens,
            strips,
            slices,
            split,
        });
        plans.map(Plan::Panels).find(|plan| plan.can_run(self.tiles, self.tokens, self.chip))
    }

    /// The winners of a sweep on an H100, for a short matrix and for a tall one.
    #[allow(clippy::match_overlapping_arm, reason = "the first row that fits is the one")]
    fn warpgroup_shapes(&self) -> Option<[TileShape; 2]> {
        use Format::{Bitmap, Blocks, Scatter, TwoFour};
        let is_listed = !self.tiles.lists.is_empty();
        let like = match self.tiles.format {
            format if format.is_regular() => TwoFour,
            format if format.is_narrow() => Bitmap,
            format => format,
        };
        Some(match (like, self.tokens) {
            (_, ..=16) if is_listed => [
                tile(16, 4).depth(2).occupancy(4).split_k_target(2),
                tile(16, 4).depth(2).occupancy(4),
            ],
            (_, ..=32) if is_listed => [
                tile(32, 4).depth(2).occupancy(4).split_k_target(2),
                tile(32, 4).depth(2).occupancy(4),
            ],
            (_, ..=64) if is_listed => [
                tile(64, 4).depth(2).occupancy(3).split_k_target(2),
                tile(64, 4).depth(2).occupancy(2).split_k_target(1),
            ],
            (_, ..=128) if is_listed => [
                tile(128, 4).occupancy(3).split_k_target(2),
                tile(128, 4).depth(2).occupancy(2).split_k_target(1),
            ],
            (_, ..=192 | 257..=384) if is_listed => [tile(192, 4).depth(2); 2],
            (_, ..=1024) if is_listed && self.has_short_k() => {
                [tile(128, 4).depth(2).occupancy(2), tile(256, 8)]
            }
            (_, ..=1024) if is_listed => [tile(256, 8); 2],
            (_, _) if is_listed => [tile(256, 8).depth(2); 2],
            (TwoFour, ..=32) if self.tiles.format.is_narrow() => {
                let depth = if self.tiles.view.capacity < 600 { 4 } else { 2 };
                [
                    tile(32, 8).depth(2).occupancy(3).split_k_target(2),
                    tile(32, 8).depth(depth).occupancy(2).split_k_target(1),
                ]
            }
            (TwoFour, ..=16) => [
                tile(16, 4).depth(2).occupancy(4).split_k_target(2),
                tile(16, 8).depth(2).occupancy(2).split_k_target(1),
            ],
            (TwoFour, ..=32) => [
                tile(32, 4).depth(2).occupancy(4).split_k_target(2),
                tile(32, 8).depth(2).occupancy(2).split_k_target(1),
            ],
            (TwoFour, ..=64) => [tile(64, 4).depth(4), tile(64, 8).depth(4)],
            (TwoFour, ..=128) => [tile(128, 4).depth(2), tile(128, 8).depth(2)],
            (TwoFour, ..=192) => [tile(192, 4), tile(192, 8)],
            (TwoFour, 257..=384) => [tile(192, 8); 2],
            (TwoFour, ..=512) if self.has_short_k() => [tile(128, 8).depth(2), tile(256, 8)],
            (Blocks, ..=32) => [
                tile(32, 4).depth(2).occupancy(3).split_k_target(2),
                tile(32, 4).depth(2).occupancy(4),
            ],
            (Blocks, ..=64) => {
                [tile(64, 4).depth(4), tile(64, 4).depth(2).occupancy(2).split_k_target(1)]
            }
            (_, ..=16) => [tile(16, 4).depth(2).occupancy(4); 2],
            (_, ..=32) => [
                tile(32, 4).depth(2).occupancy(4).split_k_target(3),
                tile(32, 8).depth(2).occupancy(2),
            ],
            (_, ..=64) => [tile(64, 4).depth(2).occupancy(3), tile(64, 8).depth(2).occupancy(2)],
            (Bitmap, ..=128) if self.has_short_k() => {
                [tile(128, 4).occupancy(3).split_k_target(2), tile(128, 8).depth(2)]
            }
            (_, ..=128) => [tile(128, 8).depth(2); 2],
            (_, ..=192 | 257..=384) => [tile(192, 8).depth(2); 2],
            (_, ..=256) => [tile(128, 8).depth(2), tile(256, 8)],
            (Scatter, ..=1024) => [tile(256, 8).depth(2); 2],
            (Bitmap, ..=768) | (Blocks, ..=2048) | (TwoFour, _) => [tile(256, 8); 2],
            (_, _) => return None,
        })
    }

    fn on_warpgroups(&self) -> Option<Plan> {
        let TileShape { tokens, strips, depth, occupancy: resident, split_k_target } =
            self.warpgroup_shapes()?[usize::from(self.is_tall())];
        let plan = Warpgroups { tokens, strips, depth, split: 1, resident };
        let jobs = plan.job_count(self.tiles, self.tokens);
        // Clusters of four lone blocks leave multiprocessors unused, and spill into a second wave.
        let split = (split_k_target * self.chip.processors / jobs)
            .min(self.per_strip() / 4)
            .clamp(1, if resident == 1 { 3 } else { 6 });
        // Uneven weights have some large tiles, which leave room for fewer blocks.
        let plans = (1..=resident).rev().map(|resident| Warpgroups { split, resident, ..plan });
        plans.map(Plan::Warpgroups).find(|plan| plan.can_run(self.tiles, self.tokens, self.chip))
    }

    fn on_warps(&self) -> Option<Plan> {
        let tokens = width_for(&Warps::TOKENS, self.tokens);
        let (strips, slices) = if tokens <= 32 { (2, 4) } else { (4, 1) };
        // With less shared memory, fewer warps divide the inputs.
        let plans = [slices, slices.div_ceil(2), 1]
            .map(|slices| Plan::Warps(Warps { tokens, strips, slices }));
        let fitting =
            plans.into_iter().find(|plan| plan.can_run(self.tiles, self.tokens, self.chip));
        fitting.filter(|_| self.tokens <= if self.is_structured() { 256 } else { 64 })
    }
}
