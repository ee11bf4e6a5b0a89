//! Picks the plan for a product with tiles. `cargo bench --bench speed -- sweep` times them all.

use super::gpu::Chip;
use super::plan::{Plan, STREAM_TOKENS, Warpgroups, Warps};
use super::tiles::{Format, Tiles};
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

/// The narrowest of the rising `widths` that holds all tokens, or else the widest.
fn width_for(widths: &[usize], tokens: usize) -> usize {
    widths[widths.partition_point(|&width| width < tokens).min(widths.len() - 1)]
}

/// Every plan that is worth timing.
pub fn candidates(tiles: &Tiles, tokens: usize, chip: Chip) -> Vec<Plan> {
    let mut plans = vec![Plan::Expand];
    plans.extend([1, 2, 4, 6, 8, 12, 16].map(Plan::Stream));
    for strips in [1, 2, 4, 8, 16] {
        for slices in [1, 2, 4, 8, 16].into_iter().filter(|slices| strips * slices >= 4) {
            plans.push(Plan::Warps(Warps {
                tokens: width_for(&Warps::TOKENS, tokens),
                strips,
                slices,
            }));
        }
    }
    let widest = width_for(&Warpgroups::TOKENS, tokens);
    for width in [widest, widest / 2].into_iter().filter(|&width| width == widest || width >= 64) {
        let depths = match width {
            ..=32 => &[2, 4, 8][..],
            64 => &[1, 2, 4],
            _ => &[1, 2],
        };
        let residents = match width {
            ..=32 => &[1, 2, 3, 4, 6, 8][..],
            64 | 128 => &[1, 2, 3],
            _ => &[1],
        };
        for (split, share) in [(1, 1), (1, 2), (2, 1), (3, 1), (4, 1), (6, 1), (8, 1)] {
            for strips in [4, 8, 12, 16] {
                for (&depth, &resident) in
                    depths.iter().flat_map(|d| residents.iter().map(move |r| (d, r)))
                {
                    let plan = Warpgroups { tokens: width, strips, depth, split, share, resident };
                    let (down, across) = plan.jobs(tiles, tokens);
                    let fits =
                        split == 1 || down * across * split <= 2 * resident * chip.processors;
                    let fills = 4 * down * across * split * share
                        >= chip.processors.min(tiles.view.strips as usize / 16) * 3;
                    if fits && fills && (share == 1 || width >= 64) {
                        plans.push(Plan::Warpgroups(plan));
                    }
                }
            }
        }
    }
    plans.retain(|plan| plan.can_run(tiles, tokens, chip));
    plans
}

pub fn choose(tiles: &Tiles, tokens: usize, chip: Chip) -> Plan {
    let job = Job { tiles, tokens, chip };
    let plans = [FORCED.get(), job.for_decoding(), job.on_warpgroups(), job.on_warps()];
    plans
        .into_iter()
        .flatten()
        .find(|plan| plan.can_run(tiles, tokens, chip))
        .unwrap_or(Plan::Expand)
}

struct Job<'a> {
    tiles: &'a Tiles,
    tokens: usize,
    chip: Chip,
}

impl Job<'_> {
    fn strips(&self) -> usize {
        self.tiles.view.strips as usize
    }

    fn is_structured(&self) -> bool {
        matches!(self.tiles.format, Format::TwoFour | Format::Blocks)
    }

    /// Whether jobs of eight strips fill the chip without splitting the inputs.
    fn is_tall(&self) -> bool {
        4 * self.strips().div_ceil(8) * self.tokens.div_ceil(256) >= 3 * self.chip.processors
    }

    /// Memory binds, so the inputs are split until every multiprocessor has warps enough.
    fn for_decoding(&self) -> Option<Plan> {
        let (tokens, per_strip) =
            (width_for(&Warps::TOKENS, self.tokens), self.tiles.view.per_strip as usize);
        let warps = (24 * self.chip.processors)
            .div_ceil(self.strips())
            .clamp(4, 12)
            .min(per_strip.div_ceil(2));
        Some(match self.tiles.format {
            _ if self.tokens > STREAM_TOKENS => return None,
            Format::TwoFour if !self.is_tall() => {
                Plan::Warps(Warps { tokens, strips: 1, slices: 8 })
            }
            Format::TwoFour if tokens == 16 && self.chip.is_hopper => return None,
            Format::TwoFour => {
                Plan::Warps(Warps { tokens, strips: tokens / 4, slices: 32 / tokens })
            }
            _ if warps > 8 && per_strip <= 64 => Plan::Stream(8),
            _ => Plan::Stream(warps),
        })
    }

    /// The winners of a sweep on an H100, for a short matrix and for a tall one. Each is a job's
    /// tokens and strips, a stage's depth, the resident blocks, and the blocks to split up to for
    /// each multiprocessor.
    fn warpgroup_shapes(&self) -> Option<[[usize; 5]; 2]> {
        use Format::{Bitmap, Blocks, Scatter, TwoFour};
        let is_listed = self.tiles.lists.is_some();
        Some(match (self.tiles.format, self.tokens) {
            (_, ..=32) if is_listed => [[32, 4, 2, 3, 2], [32, 4, 4, 2, 1]],
            (_, ..=64) if is_listed => [[64, 4, 2, 3, 2], [64, 4, 2, 2, 1]],
            (_, ..=128) if is_listed => [[128, 4, 1, 3, 2], [128, 4, 2, 2, 1]],
            (_, _) if is_listed => [[128, 4, 2, 2, 2], [128, 4, 1, 3, 1]],
            (TwoFour, ..=16) => [[16, 4, 2, 4, 2], [16, 8, 2, 2, 1]],
            (TwoFour, ..=32) => [[32, 4, 2, 4, 2], [32, 8, 2, 2, 1]],
            (TwoFour, ..=64) => [[64, 4, 4, 1, 1], [64, 8, 4, 1, 1]],
            (TwoFour, ..=128) => [[128, 4, 2, 1, 1], [128, 8, 2, 1, 1]],
            (Blocks, ..=32) => [[32, 4, 2, 3, 2], [32, 4, 2, 4, 4]],
            (_, ..=32) => [[32, 4, 2, 4, 3], [32, 8, 2, 2, 2]],
            (_, ..=64) => [[64, 4, 2, 3, 2], [64, 8, 2, 2, 2]],
            (Bitmap, ..=128) => [[128, 4, 1, 3, 2], [128, 8, 2, 1, 1]],
            (_, ..=128) => [[128, 8, 2, 1, 1]; 2],
            (_, ..=256) => [[128, 8, 2, 1, 1], [256, 8, 1, 1, 1]],
            (Scatter, ..=1024) => [[256, 8, 2, 1, 1]; 2],
            (Bitmap, ..=768) | (TwoFour | Blocks, _) => [[256, 8, 1, 1, 1]; 2],
            (Bitmap | Scatter, _) => return None,
        })
    }

    fn on_warpgroups(&self) -> Option<Plan> {
        let [tokens, strips, depth, resident, fill] =
            self.warpgroup_shapes()?[usize::from(self.is_tall())];
        let plan = Warpgroups { tokens, strips, depth, split: 1, share: 1, resident };
        let (down, across) = plan.jobs(self.tiles, self.tokens);
        // Clusters of four lone blocks leave multiprocessors unused, and spill into a second wave.
        let split = (fill * self.chip.processors / (down * across))
            .min(self.tiles.view.per_strip as usize / 4)
            .clamp(1, if resident == 1 { 3 } else { 6 });
        // Uneven weights have some large tiles, which leave room for fewer blocks.
        let plans = (1..=resident).rev().map(|resident| Warpgroups { split, resident, ..plan });
        plans.map(Plan::Warpgroups).find(|plan| plan.can_run(self.tiles, self.tokens, self.chip))
    }

    fn on_warps(&self) -> Option<Plan> {
        let tokens = width_for(&Warps::TOKENS, self.tokens);
        let (strips, slices) = if tokens <= 32 { (2, 4) } else { (4, 1) };
        (self.tokens <= if self.is_structured() { 256 } else { 64 }).then_some(Plan::Warps(Warps {
            tokens,
            strips,
            slices,
        }))
    }
}
