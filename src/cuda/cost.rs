//! Estimates the microseconds of Hopper's plans for many tokens, from the card's size and the shape.
//!
//! The constants are a least-squares fit to `cargo bench --bench speed -- sweep` on an H100. Only the order of
//! the estimates counts. Timing the plans as a layer loads would be closer, but they add up in different
//! orders, so results would then differ from one run to the next.

use super::format::{Format, TILE_COLS, TILE_ROWS};
use super::gpu::Chip;
use super::plan::{Pipeline, Plan};
use super::tiles::{BAND, Tiles};

/// A launch's start and end, in microseconds, and what it saves where the next one has room to start early.
const LAUNCH: f64 = 3.5;
const EARLY_START: f64 = 0.9;
/// What a tall job of few tokens takes longer to start.
const TALL_START: f64 = 0.33;
const MEMORY_BYTES_A_MICROSECOND: f64 = 3.07e6;
/// Nanoseconds of a multiprocessor: for a band, a token and 32 kept weights of each row; for a byte that it is sent.
const PRODUCT: f64 = 0.39;
const ARRIVAL: f64 = 0.0026;
/// Nanoseconds that a warp waits: in each tile, in each stage of `tile_wgmma.cuh`, and for a stage's refill.
const TILE_LATENCY: f64 = 87.0;
const STAGE_LATENCY: f64 = 30.0;
const REFILL_LATENCY: f64 = 550.0;
/// Nanoseconds of a feeding warp of `tile_ring.cuh`: for a stage, and for each strip that it copies by itself.
const FEEDING: [f64; 2] = [26.0, 55.0];
/// Nanoseconds for a strip's outputs of a token: to store them, and to add up a cluster's parts.
const STORING: f64 = 2.25;
const JOINING: f64 = 1.87;
/// Microseconds for a cluster's barriers.
const CLUSTER: f64 = 1.16;

/// Nanoseconds to decode a band's tiles: of a multiprocessor, and until they are there.
fn decoding(format: Format, tokens: usize) -> (f64, f64) {
    match format {
        Format::TwoFour => (17.0, 0.0),
        _ if format.is_regular() || format.input_bytes().is_some() => (31.0, 36.0),
        Format::Blocks => (51.0, 294.0),
        Format::Scatter => (52.0, 197.0),
        Format::Bitmap if tokens >= 128 => (87.0, 276.0),
        Format::Bitmap => (47.0, 308.0),
        // Quantised values under a mask.
        Format::BitmapInt8 => (110.0, 342.0),
        _ => (135.0, 342.0),
    }
}

/// `None` for the plans that go by rule.
pub fn estimate(plan: &Plan, tiles: &Tiles, tokens: usize, chip: Chip) -> Option<f64> {
    let (rows, cols) = (f64::from(tiles.view.rows), f64::from(tiles.view.cols));
    let pipeline = match plan {
        Plan::Warpgroups(plan) => plan.pipeline(tiles, tokens),
        Plan::Gemm(plan) => plan.pipeline(tiles, tokens),
        Plan::Expand => {
            return Some(
                6.0 + rows * cols * (1.36e-6 + 271e-9 * tokens as f64 / chip.processors as f64),
            );
        }
        _ => return None,
    };
    let is_gemm = matches!(plan, Plan::Gemm(_));
    let in_bytes = is_gemm && tiles.format.has_regular_bytes();
    let each = pipeline.blocks.div_ceil(chip.cluster_reach[pipeline.split - 1]);
    let wave = |together: usize| wave(&pipeline, tiles, together as f64, [is_gemm, in_bytes]);
    let (whole, rest) = (each / pipeline.resident, each % pipeline.resident);
    let computing =
        whole as f64 * wave(pipeline.resident) + if rest > 0 { wave(rest) } else { 0.0 };
    let moving =
        (tiles.size_in_bytes() as f64 + 2.0 * rows * tokens as f64) / MEMORY_BYTES_A_MICROSECOND;
    let pass_over_x = 1.41 + cols * tokens as f64 / 1.11e6;
    let extras = [
        (rest == each, -EARLY_START),
        (pipeline.split > 1, CLUSTER),
        (in_bytes || tiles.format.is_bitmap(), pass_over_x),
        (pipeline.strips > BAND && pipeline.tokens <= 64, TALL_START),
    ];
    Some(
        LAUNCH
            + computing.hypot(moving)
            + extras.iter().filter(|extra| extra.0).map(|extra| extra.1).sum::<f64>(),
    )
}

/// The microseconds in which a multiprocessor runs some blocks together.
fn wave(pipeline: &Pipeline, tiles: &Tiles, together: f64, [is_gemm, in_bytes]: [bool; 2]) -> f64 {
    let [tokens, height, strips, depth] =
        [pipeline.tokens, pipeline.height, pipeline.strips, pipeline.depth].map(|size| size as f64);
    let (bands, idle) = (pipeline.strips / BAND, 1.0 - tiles.band_share);
    // The share of the inputs' tiles that a job visits, and of those, the share in which a band has weights.
    let visited =
        if tiles.lists.len() >= bands || is_gemm { 1.0 - idle.powi(bands as i32) } else { 1.0 };
    let busy = tiles.band_share / visited.max(f64::EPSILON);
    let ((decoding, decoding_latency), value_bytes) =
        if in_bytes { ((3.0, 0.0), 1.0) } else { (decoding(tiles.format, pipeline.tokens), 2.0) };
    let products = tokens * value_bytes / if tiles.format.is_two_four() { 2.0 } else { 1.0 };
    let tile_bytes = tiles.share() * (2 * TILE_ROWS * TILE_COLS) as f64 / visited.max(f64::EPSILON);
    let arriving = height * value_bytes * TILE_COLS as f64 + strips * tile_bytes;

    let work = together * bands as f64 * busy * (products * PRODUCT + decoding);
    let waiting = busy * (TILE_LATENCY + decoding_latency)
        + if is_gemm { 0.0 } else { STAGE_LATENCY / depth };
    let refilling = REFILL_LATENCY / ((pipeline.stages - 1) as f64 * depth);
    let steps = visited * f64::from(tiles.view.per_strip.div_ceil(pipeline.split as u32));
    let ending =
        together * strips * height * (STORING + if pipeline.split > 1 { JOINING } else { 0.0 });
    let is_boxed = tiles.format.is_regular() || tiles.format.input_bytes().is_some();
    let copies = if is_boxed { 0.0 } else { strips * busy };
    let feeding = if is_gemm {
        0.0
    } else {
        (FEEDING[0] + FEEDING[1] * copies) / (pipeline.feeders as f64 * depth)
    };
    let gain = match tiles.format {
        // Its steps are listed whole, where the other kernel's feeders look up each tile.
        Format::Blocks if is_gemm => 0.82,
        // It takes less power, which a short sweep shows only in part.
        Format::TwoFour if is_gemm => 0.95,
        _ => 1.0,
    };
    let step = [work, together * arriving * ARRIVAL, waiting, refilling, feeding]
        .into_iter()
        .fold(0.0, f64::hypot);
    gain * (steps * step + ending) / 1000.0
}
