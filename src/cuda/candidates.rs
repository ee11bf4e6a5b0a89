//! The plans that the benchmark's sweep times, and that the tests hold against a dense reference.

use super::gpu::Chip;
use super::plan::{Gemm, NarrowStream, Panels, Plan, Stream, Warpgroups, Warps, width_for};
use super::tiles::Tiles;

pub fn all(tiles: &Tiles, tokens: usize, chip: Chip) -> Vec<Plan> {
    let mut plans = vec![Plan::Expand];
    plans.extend([1, 2, 4, 6, 8, 12, 16].map(|warps| Plan::Stream(Stream { warps })));
    for strips in [1, 2, 4] {
        plans.extend([4, 8, 16].map(|warps| Plan::NarrowStream(NarrowStream { strips, warps })));
    }
    plans.extend(on_warps(tokens));
    plans.extend(on_panels(tiles, tokens, chip));
    plans.extend(on_warpgroups(tiles, tokens, chip));
    for &shape in Gemm::shapes(tiles).iter().filter(|shape| shape.tokens < 2 * tokens) {
        let clusters = [(1, 1), (2, 1), (1, 2)]
            .into_iter()
            .filter(|&(_, across)| across == 1 || tokens > shape.tokens);
        plans.extend(clusters.map(|(down, across)| Plan::Gemm(Gemm { shape, down, across })));
    }
    plans.retain(|plan| plan.can_run(tiles, tokens, chip));
    plans
}

fn on_warps(tokens: usize) -> Vec<Plan> {
    let mut plans = Vec::new();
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
        for split in [1, 2, 3, 4, 6, 8] {
            for strips in [4, 8, 12, 16] {
                for (&depth, &resident) in
                    depths.iter().flat_map(|d| residents.iter().map(move |r| (d, r)))
                {
                    let plan = Warpgroups { tokens: width, strips, depth, split, resident };
                    let jobs = plan.job_count(tiles, tokens);
                    let fits = split == 1 || jobs * split <= 2 * resident * chip.processors;
                    let fills = 4 * jobs * split
                        >= chip.processors.min(tiles.view.strips as usize / 16) * 3;
                    if fits && fills {
                        plans.push(Plan::Warpgroups(plan));
                    }
                }
            }
        }
    }
    plans
}
