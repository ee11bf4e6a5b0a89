//! Picks the plan for a product with tiles: by rule for few tokens, and on Hopper by `cost` for more.
//! `cargo bench --bench speed -- sweep` times them all.

use super::candidates::by_cost;
use super::format::Format;
use super::gpu::Chip;
use super::plan::{
    Gemm, LEAST_INTEGER_TOKENS, Panels, Plan, QuantizedStream, Stream, Warpgroups, Warps, width_for,
};
use super::tiles::{BAND, Tiles};
use crate::lock::locked;
use std::cell::Cell;
use std::collections::HashMap;
use std::sync::Mutex;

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

/// Of one matrix. It keeps the plans that took estimates to find.
#[derive(Default)]
pub struct Planner(Mutex<HashMap<usize, Plan>>);

impl Planner {
    const MOST_KEPT: usize = 256;

    pub fn choose(&self, tiles: &Tiles, tokens: usize, chip: Chip) -> Plan {
        let problem = Problem { tiles, tokens, chip };
        let ruled = [
            FORCED.get(),
            problem.on_quantized_stream(),
            problem.by_input(),
            problem.on_narrow_warps(),
            problem.on_single_bands(),
            problem.on_small_jobs(),
            problem.on_panels(),
            problem.for_decoding(),
        ];
        match problem.first_that_runs(ruled.into_iter().flatten()) {
            Some(plan) => plan,
            None if chip.is_hopper => {
                // Whether x may be rounded depends on the tokens that there really are.
                let most = if tokens < LEAST_INTEGER_TOKENS {
                    LEAST_INTEGER_TOKENS - 1
                } else {
                    usize::MAX
                };
                self.cheapest(tiles, tokens.next_multiple_of(16).min(most), chip)
            }
            None => problem.in_integers().or_else(|| problem.on_warps()).unwrap_or(Plan::Expand),
        }
    }

    fn cheapest(&self, tiles: &Tiles, tokens: usize, chip: Chip) -> Plan {
        let mut known = locked(&self.0);
        if known.len() > Self::MOST_KEPT {
            known.clear();
        }
        *known.entry(tokens).or_insert_with(|| by_cost(tiles, tokens, chip)[0])
    }
}

struct Problem<'a> {
    tiles: &'a Tiles,
    tokens: usize,
    chip: Chip,
}

impl Problem<'_> {
    fn first_that_runs(&self, plans: impl IntoIterator<Item = Plan>) -> Option<Plan> {
        plans.into_iter().find(|plan| plan.can_run(self.tiles, self.tokens, self.chip))
    }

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

    /// Whether it has waves, on a chip without the H200's wide memory.
    fn has_slow_waves(&self) -> bool {
        self.has_waves() && !self.chip.has_wide_memory
    }

    fn is_structured(&self) -> bool {
        self.tiles.format.is_regular() || self.tiles.format == Format::Blocks
    }

    /// Whether jobs of eight strips fill the chip without splitting the inputs.
    fn is_tall(&self) -> bool {
        4 * self.strips().div_ceil(8) * self.tokens.div_ceil(256) >= 3 * self.chip.processors
    }

    /// About 16 warps or more for each multiprocessor. More tokens need more strips to share their x.
    fn on_quantized_stream(&self) -> Option<Plan> {
        let blocks_each =
            |strips: usize| self.strips() as f64 / (strips * self.chip.processors) as f64;
        let (depth, _) = QuantizedStream::pipeline(self.tiles, self.tokens);
        let filling =
            |strips: usize| (strips, if strips == 4 || blocks_each(strips) > 2.0 { 8 } else { 16 });
        // These tiles are the fewest bytes, so with wide memory the instructions for x count.
        let shares_sooner = self.chip.has_wide_memory && self.tiles.format == Format::TwoFourInt4;
        let (strips, wanted) = match (depth, self.tokens) {
            (1, ..=8) => (1 + usize::from((3.0..8.0).contains(&blocks_each(1))), 16),
            (1, 17..) if blocks_each(4) >= 1.5 => (4, 4),
            (_, ..=2)
                if self.tiles.format.is_two_four() && (1.5..=2.0).contains(&blocks_each(4)) =>
            {
                filling(4)
            }
            (_, ..=2) if shares_sooner && (0.9..=1.0).contains(&blocks_each(2)) => filling(2),
            (_, ..=2) => filling(1 + usize::from(blocks_each(2) >= 1.5)),
            // Only in a small matrix does its quick start outweigh each block's reading all of x.
            (2, 17..) if blocks_each(2) > 1.0 || !self.has_short_k() => return None,
            _ if blocks_each(4) >= 1.5 => filling(4),
            _ => filling(1 + usize::from(blocks_each(2) >= 0.75)),
        };
        let most = wanted.min(self.per_strip().div_ceil(depth)).max(strips);
        let plans = [most, most / 2, most / 4]
            .map(|warps| Plan::QuantizedStream(QuantizedStream { strips, warps }));
        self.first_that_runs(plans)
    }

    /// Memory binds, so the inputs are split until every multiprocessor has warps enough.
    fn for_decoding(&self) -> Option<Plan> {
        use Format::{Bitmap, Blocks, TwoFour};
        let (format, tokens) = (self.tiles.format, width_for(&Warps::TOKENS, self.tokens));
        // From nine tokens, a tall matrix gains by sharing x between its strips.
        let shares = tokens == 16 && self.chip.is_hopper && self.is_tall();
        let filling = (24 * self.chip.processors).div_ceil(self.strips()).clamp(4, 12);
        // All blocks run at once, and those of the next kernel find no room to crowd onto a few multiprocessors.
        let sharing = (8 * self.chip.processors / self.strips() * 4).clamp(4, 16);
        let warps = match format {
            _ if format.is_bitmap() && format.is_quantized() => sharing,
            TwoFour if (9..=32).contains(&self.tokens) => return self.in_one_wave(),
            _ if self.tokens > 16 || shares || format.is_quantized() => return None,
            TwoFour => {
                let strips = 1 + usize::from(self.is_tall());
                return Some(Plan::Warps(Warps { tokens, strips, slices: 8 / strips }));
            }
            Blocks if tokens == 8 => filling,
            Bitmap if tokens == 8 && self.has_slow_waves() => (self.per_strip() / 8).clamp(4, 16),
            Bitmap if tokens == 8 => filling.min(8),
            Format::Scatter => sharing,
            _ if self.has_short_k() => filling.min(8),
            _ => filling,
        };
        let most = warps.min(self.per_strip().div_ceil(2));
        self.first_that_runs(
            [most, most.div_ceil(2), most.div_ceil(4)].map(|warps| Plan::Stream(Stream { warps })),
        )
    }

    /// For a layer that skips inputs. Wide jobs read the longest pieces of its rows, and one wave of them shares out evenly.
    fn by_input(&self) -> Option<Plan> {
        let bytes = self.tiles.format.input_bytes().filter(|_| self.tokens <= 32)?;
        let (jobs, reach) = (self.strips().div_ceil(8), self.chip.cluster_reach);
        let split = (2..=4).rfind(|&split| jobs * split <= reach[split - 1]).unwrap_or(1);
        // A short product gains more from leaving the next kernel room to start early.
        let resident =
            1 + usize::from(jobs > self.chip.processors || self.per_strip() < 32 * split);
        let depth = if bytes * resident > 16 { 2 } else { 4 };
        let tokens = width_for(&Warpgroups::TOKENS, self.tokens);
        let plan = Warpgroups { tokens, strips: 8, depth, split, resident };
        (2 * jobs * split >= self.chip.processors).then_some(Plan::Warpgroups(plan))
    }

    /// In the smallest products, warps start and end a microsecond sooner than the copy engine. Each 16 tokens
    /// read all weights again, so L2 soon binds.
    fn on_narrow_warps(&self) -> Option<Plan> {
        let is_banded = self.tiles.format == Format::TwoFour || self.tiles.steps.is_some();
        let reads = self.strips() * self.per_strip() * self.tokens.div_ceil(16);
        let is_small = self.per_strip() <= 16 && reads <= 40 * self.chip.processors;
        let plan = Warps::narrow(if self.per_strip() >= 8 { 1 } else { 2 });
        (is_banded && self.tokens > 32 && is_small).then_some(Plan::Warps(plan))
    }

    /// Where a band has a few whole blocks, it gains more from a job of its own than from sharing x with another.
    fn on_single_bands(&self) -> Option<Plan> {
        let plan = Warpgroups { tokens: 64, strips: BAND, depth: 2, split: 1, resident: 2 };
        let is_short = self.tiles.band_share * self.per_strip() as f64 <= 8.0;
        let is_one_wave = || plan.blocks(self.tiles, self.tokens) <= self.chip.processors;
        (self.tiles.steps.is_some() && self.tokens > 32 && is_short && is_one_wave())
            .then_some(Plan::Warpgroups(plan))
    }

    /// Jobs of 64 tokens start and end soonest. They win in one wave, unless they are few and long.
    fn on_small_jobs(&self) -> Option<Plan> {
        let plan =
            Gemm::new(*Gemm::shapes(self.tiles).first()?, self.tiles, self.tokens, self.chip);
        let (blocks, processors) =
            (plan.pipeline(self.tiles, self.tokens).blocks, self.chip.processors);
        let most_tiles = match (self.tiles.format, 3 * blocks >= processors) {
            (Format::TwoFour, true) => 128,
            (Format::TwoFour, false) | (Format::Blocks, true) => 32,
            _ => 0,
        };
        (self.tokens > 32 && blocks <= processors && self.per_strip() <= most_tiles)
            .then_some(Plan::Gemm(plan))
    }

    /// Its blocks do not divide the inputs, so there must be enough of them.
    fn in_integers(&self) -> Option<Plan> {
        let blocks = self.strips().div_ceil(8) * self.tokens.div_ceil(128);
        self.first_that_runs([Plan::Integers]).filter(|_| 4 * blocks >= 3 * self.chip.processors)
    }

    fn panels_win(&self) -> bool {
        let (share, is_short) = (self.tiles.share(), !self.is_tall());
        match (self.tiles.format, self.tokens) {
            (Format::TwoFour, _) | (Format::Scatter, 1) => false,
            (Format::Bitmap, ..=8) => self.has_slow_waves(),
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
        self.first_that_runs(plans.map(Plan::Panels))
    }

    /// As many warps divide the inputs as leave room for all blocks at once, since a second wave would
    /// start with memory idle. On Hopper, a large matrix does better on the copy engine: from 17 tokens, if
    /// it is tall, or where some multiprocessors would have a fifth more than their share.
    fn in_one_wave(&self) -> Option<Plan> {
        let tokens = width_for(&Warps::TOKENS, self.tokens);
        let fitting = |(strips, least): (usize, usize)| {
            let together = self.strips().div_ceil(strips).div_ceil(self.chip.processors);
            let plans = (least..=(16 / strips).min(self.per_strip().max(least)))
                .rev()
                .map(|slices| Warps { tokens, strips, slices });
            plans.into_iter().find(|plan| {
                together * (plan.shared_bytes(self.tiles) + 1024) <= self.chip.shared_bytes + 1024
            })
        };
        let plan = [(1, 4), (2, 3), (4, 2)].into_iter().find_map(fitting);
        let is_even = |plan: &Warps| {
            let room = plan.strips * self.chip.processors;
            5 * self.strips().next_multiple_of(room) <= 6 * self.strips()
        };
        let is_small = self.tiles.size_in_bytes() < 8 << 20;
        plan.filter(|plan| {
            !self.chip.is_hopper || is_small || tokens == 16 && !self.is_tall() && is_even(plan)
        })
        .map(Plan::Warps)
    }

    /// With less shared memory, fewer warps divide the inputs.
    fn on_warps(&self) -> Option<Plan> {
        let tokens = width_for(&Warps::TOKENS, self.tokens);
        let (strips, slices) = if tokens <= 32 { (2, &[4, 2, 1][..]) } else { (4, &[1][..]) };
        let plan = self.first_that_runs(
            slices.iter().map(|&slices| Plan::Warps(Warps { tokens, strips, slices })),
        );
        plan.filter(|_| self.tokens <= if self.is_structured() { 256 } else { 64 })
    }
}
