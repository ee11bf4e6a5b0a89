//! The plans that the cost model chooses among, that the benchmark's sweep times, and that the tests hold against a dense reference.

use super::cost::estimate;
use super::format::Format;
use super::gpu::Chip;
use super::plan::{Gemm, Panels, Plan, QuantizedStream, Stream, Warpgroups, Warps, width_for};
use super::tiles::Tiles;

pub fn all(tiles: &Tiles, tokens: usize, chip: Chip) -> Vec<Plan> {
    let mut plans = Vec::new();
    plans.extend([1, 2, 4, 6, 8, 12, 16].map(|warps| Plan::Stream(Stream { warps })));
    for strips in [1, 2, 4] {
        plans.extend(
            [4, 8, 16].map(|warps| Plan::QuantizedStream(QuantizedStream { strips, warps })),
        );
    }
    plans.extend(on_warps(tokens));
    plans.extend(on_panels(tiles, tokens, chip));
    plans.push(Plan::Integers);
    plans.retain(|plan| plan.can_run(tiles, tokens, chip));
    plans.extend(by_cost(tiles, tokens, chip));
    plans
}

/// Those that have an estimate, the cheapest first.
pub fn by_cost(tiles: &Tiles, tokens: usize, chip: Chip) -> Vec<Plan> {
    let pipeline = |shape| Gemm::new(shape, tiles, tokens, chip).pipeline(tiles, tokens);
    // The smallest jobs are for products so short that their start and end bind.
    let is_short = |shape| pipeline(shape).blocks <= chip.processors;
    let shapes = Gemm::shapes(tiles)
        .iter()
        .filter(|&&shape| shape.tokens < 2 * tokens && (shape.tokens > 64 || is_short(shape)));
    let gemms = shapes.map(|&shape| Plan::Gemm(Gemm::new(shape, tiles, tokens, chip)));
    let plans = gemms.chain(on_warpgroups(tiles, tokens, chip)).chain([Plan::Expand]);
    let priced = |plan: Plan| Some((estimate(&plan, tiles, tokens, chip)?, plan));
    let mut plans: Vec<_> =
        plans.filter(|plan| plan.can_run(tiles, tokens, chip)).filter_map(priced).collect();
    plans.sort_by(|a, b| a.0.total_cmp(&b.0));
    plans.into_iter().map(|plan| plan.1).collect()
}

fn on_warps(tokens: usize) -> Vec<Plan> {
    let mut plans = Vec::new();
    if tokens > 16 {
        plans.extend([1, 2].map(|strips| Plan::Warps(Warps::narrow(strips))));
    }
    for strips in [1, 2, 4, 8, 16] {
        for slices in [1, 2, 4, 8, 16].into_iter().filter(|slices| strips * slices >= 4) {
            plans.push(Plan::Warps(Warps {
                tokens: width_for(&Warps::TOKENS, tokens),
                strips,
                slices,
            }));
        }
    }
    plans
}

fn on_panels(tiles: &Tiles, tokens: usize, chip: Chip) -> Vec<Plan> {
    let mut plans = Vec::new();
    let mut widths = [64, 96, 128].map(|most| Panels::width(tiles.format, tokens, most)).to_vec();
    widths.dedup();
    for width in widths {
        let most = Panels::most_warps(tiles.format, width);
        for split in [1, 2] {
            let places = chip.processors / split / tokens.div_ceil(width);
            // The floor on the strips is for the tests, whose small matrices would get one a block.
            let strips = Panels::even_strips(tiles, places, most).max(2);
            let slices = [1, 2, 3, 4, 6, 7, 8].into_iter().filter(|slices| strips * slices >= 6);
            plans.extend(
                slices.map(|slices| Plan::Panels(Panels { tokens: width, strips, slices, split })),
            );
        }
    }
    plans
}

fn on_warpgroups(tiles: &Tiles, tokens: usize, chip: Chip) -> Vec<Plan> {
    let mut plans = Vec::new();
    let widest = width_for(&Warpgroups::TOKENS, tokens);
    let is_near = |&width: &usize| width == widest || (128..widest).contains(&width);
    for width in Warpgroups::TOKENS.into_iter().filter(is_near) {
        let depths = match width {
            ..=32 => &[2, 4][..],
            64 => &[1, 2, 4],
            _ => &[1, 2],
        };
        for (strips, split) in
            [4, 8, 12, 16].into_iter().flat_map(|strips| (1..=4).map(move |split| (strips, split)))
        {
            for (resident, &depth) in
                (1..=4).flat_map(|resident| depths.iter().map(move |depth| (resident, depth)))
            {
                plans.push(Warpgroups { tokens: width, strips, depth, split, resident });
            }
        }
    }
    plans.retain(|plan| is_promising(plan, tiles, tokens, chip));
    plans.into_iter().map(Plan::Warpgroups).collect()
}

fn is_promising(plan: &Warpgroups, tiles: &Tiles, tokens: usize, chip: Chip) -> bool {
    let Warpgroups { tokens: width, strips, depth, split, resident } = *plan;
    let each = plan.blocks(tiles, tokens).div_ceil(chip.cluster_reach[split - 1]);
    // Tall jobs are slow to add up, and pay only where decoding needs their warps.
    let is_lean = strips <= 8
        || split == 1
            && (width == 128
                || tiles.format.is_bitmap()
                || matches!(tiles.format, Format::Scatter | Format::Blocks));
    // With room to spare, blocks that start early crowd onto a few multiprocessors, which slow decoding feels.
    let crowds = tiles.format == Format::Bitmap && width >= 128 && resident > each;
    is_lean
        && !crowds
        && (split == 1 || each <= 2 * resident)
        && (depth * strips * width <= 1024 || depth <= 2)
}
