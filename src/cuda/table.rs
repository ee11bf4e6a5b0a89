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
    let is_near = |&width: &usize| width == widest || (64.max(widest / 2)..widest).contains(&width);
    for width in Warpgroups::TOKENS.into_iter().filter(is_near) {
        let depths = match width {
            ..=32 => &[2, 4, 8][..],
            64 => &[1, 2, 4],
            _ => &[1, 2],
        };
        let residents = match width {
            ..=32 => &[1, 2, 3, 4, 6][..],
            64 | 128 => &[1, 2, 3],
            _ => &[1],
        };
        for split in [1, 2, 3, 4, 6] {
            for strips in [4, 8, 12, 16] {
                for (&depth, &resident) in
                    depths.iter().flat_map(|d| residents.iter().map(move |r| (d, r)))
                {
                    let plan = Warpgroups { tokens: width, strips, depth, split, resident };
                    let (down, across) = plan.jobs(tiles, tokens);
                    let fits =
                        split == 1 || down * across * split <= 2 * resident * chip.processors;
                    let fills = 4 * down * across * split
                        >= chip.processors.min(tiles.view.strips as usize / 16) * 3;
                    if fits && fills {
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
        use Format::{Bitmap, Blocks, TwoFour};
        let (format, per_strip) = (self.tiles.format, self.tiles.view.per_strip as usize);
        let tokens = width_for(&Warps::TOKENS, self.tokens);
        let has_waves = self.strips() > 8 * self.chip.processors;
        // From nine tokens, a tall matrix gains by sharing x between its strips.
        let shares = tokens == 16 && self.chip.is_hopper && self.is_tall();
        let filling = (24 * self.chip.processors).div_ceil(self.strips()).clamp(4, 12);
        let warps = match format {
            _ if self.tokens > STREAM_TOKENS => return None,
            Blocks if shares && self.tiles.lists.is_none() => filling,
            _ if shares => return None,
            TwoFour => {
                let strips = if self.is_tall() { tokens / 4 } else { 1 };
                return Some(Plan::Warps(Warps { tokens, strips, slices: 8 / strips }));
            }
            Blocks if tokens == 8 => filling,
            Bitmap if tokens == 8 && has_waves => (per_strip / 8).clamp(4, 16),
            Bitmap if tokens == 8 => filling.min(8),
            _ if per_strip <= 64 => filling.min(8),
            _ => filling,
        };
        Some(Plan::Stream(warps.min(per_strip.div_ceil(2))))
    }

    /// The winners of a sweep on an H100, for a short matrix and for a tall one. Each is a job's
    /// tokens and strips, a stage's depth, the resident blocks, and the blocks to split up to for
    /// each multiprocessor.
    #[allow(clippy::match_overlapping_arm, reason = "the first row that fits is the one")]
    fn warpgroup_shapes(&self) -> Option<[[usize; 5]; 2]> {
        use Format::{Bitmap, Blocks, Scatter, TwoFour};
        let is_listed = self.tiles.lists.is_some();
        Some(match (self.tiles.format, self.tokens) {
            (_, ..=16) if is_listed => [[16, 4, 2, 3, 2], [16, 4, 4, 2, 1]],
            (_, ..=32) if is_listed => [[32, 4, 2, 3, 2], [32, 4, 4, 2, 1]],
            (_, ..=64) if is_listed => [[64, 4, 2, 3, 2], [64, 4, 2, 2, 1]],
            (_, ..=128) if is_listed => [[128, 4, 1, 3, 2], [128, 4, 2, 2, 1]],
            (_, ..=192 | 257..=384) if is_listed => [[192, 4, 2, 1, 1]; 2],
            (_, _) if is_listed => [[128, 4, 2, 2, 2], [128, 4, 1, 3, 1]],
            (TwoFour, ..=16) => [[16, 4, 2, 4, 2], [16, 8, 2, 2, 1]],
            (TwoFour, ..=32) => [[32, 4, 2, 4, 2], [32, 8, 2, 2, 1]],
            (TwoFour, ..=64) => [[64, 4, 4, 1, 1], [64, 8, 4, 1, 1]],
            (TwoFour, ..=128) => [[128, 4, 2, 1, 1], [128, 8, 2, 1, 1]],
            (TwoFour, ..=192) => [[192, 4, 1, 1, 1], [192, 8, 1, 1, 1]],
            (TwoFour, 257..=384) => [[192, 8, 1, 1, 1]; 2],
            (Blocks, ..=32) => [[32, 4, 2, 3, 2], [32, 4, 2, 4, 4]],
            (Blocks, ..=64) => [[64, 4, 4, 1, 1], [64, 4, 2, 2, 1]],
            (Scatter, ..=16) => [[16, 4, 4, 4, 4]; 2],
            (_, ..=16) => [[16, 4, 2, 4, 4]; 2],
            (_, ..=32) => [[32, 4, 2, 4, 3], [32, 8, 2, 2, 2]],
            (_, ..=64) => [[64, 4, 2, 3, 3], [64, 8, 2, 2, 2]],
            (Bitmap, ..=128) => [[128, 4, 1, 3, 2], [128, 8, 2, 1, 1]],
            (_, ..=128) => [[128, 8, 2, 1, 1]; 2],
            (_, ..=192 | 257..=384) => [[192, 8, 2, 1, 1]; 2],
            (_, ..=256) => [[128, 8, 2, 1, 1], [256, 8, 1, 1, 1]],
            (Scatter, ..=1024) => [[256, 8, 2, 1, 1]; 2],
            (Bitmap, ..=768) | (Blocks, ..=2048) | (TwoFour, _) => [[256, 8, 1, 1, 1]; 2],
            (_, _) => return None,
        })
    }

    fn on_warpgroups(&self) -> Option<Plan> {
        let [tokens, strips, depth, resident, fill] =
            self.warpgroup_shapes()?[usize::from(self.is_tall())];
        let plan = Warpgroups { tokens, strips, depth, split: 1, resident };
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
