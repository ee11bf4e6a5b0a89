//! Scores to masks on the device, through `kernels/prune.cu`.

use super::gpu::{Gpu, Grid, Source, shared_layout, source};
use super::input::Input;
use crate::format::check_dense_dims;
use crate::pattern::{Contest, Pattern};
use crate::prune::Ranking;
use candle_core::{CudaStorage, Result};

static KERNELS: Source = source!("prune");
const DIGIT_BITS: usize = 12;
/// Up to this size, each element of a tile compares itself with all others.
const SMALL_TILE: usize = 32;
/// The kernels' number for f64. Those below it are those of `Float`, in their order.
const F64_SCORES: u32 = 3;

#[derive(Clone, Copy)]
#[repr(C)]
struct Scores {
    data: u64,
    count: u64,
    kind: u32,
    is_absolute: u32,
}
shared_layout!(Scores, 24, data: 0, count: 8, kind: 16, is_absolute: 20);

impl Scores {
    fn new(gpu: &Gpu, input: Input, ranking: Ranking) -> Result<Self> {
        let values = input.all_values(gpu)?;
        let is_absolute = (ranking == Ranking::Magnitude).into();
        Ok(Self {
            data: values.at,
            count: input.count() as u64,
            kind: values.float as u32,
            is_absolute,
        })
    }

    fn thread_each(&self) -> Grid {
        Grid::threads(self.count as usize)
    }

    /// For kernels whose threads loop.
    fn resident(&self, gpu: &Gpu) -> Grid {
        Grid::threads((self.count as usize).min(2048 * gpu.chip().processors))
    }
}

/// The index of the first NaN or infinity.
pub fn first_non_finite(values: Input) -> Result<Option<usize>> {
    let gpu = values.gpu()?;
    let (scores, first) = (Scores::new(&gpu, values, Ranking::Signed)?, gpu.upload(&[u64::MAX])?);
    // SAFETY: the scores were checked, and `first` holds one index.
    unsafe {
        gpu.launch(&KERNELS, "first_non_finite", scores.resident(&gpu), &[&scores, &first.at])
    }?;
    Ok(gpu.download::<u64>(&first, 1)?.into_iter().find(|&at| at != u64::MAX).map(|at| at as usize))
}

/// One byte for each score of a matrix: 1 where the weight stays.
pub fn mask(scores: Input, ranking: Ranking, pattern: &Pattern) -> Result<CudaStorage> {
    let (gpu, (rows, cols)) = (scores.gpu()?, scores.1.shape().dims2()?);
    check_dense_dims((rows, cols))?;
    let (scores, keep) = (Scores::new(&gpu, scores, ranking)?, gpu.output_of::<u8>(rows * cols)?);
    let tiles = |height: usize, width: usize| {
        (
            [rows, cols, height, width].map(|size| size as u32),
            rows.div_ceil(height) * cols.div_ceil(width),
        )
    };
    // SAFETY: the scores were checked, and each buffer has one item for each element or each tile.
    unsafe {
        match pattern.contest((rows, cols)) {
            Contest::Weights => keep_highest(&gpu, scores, pattern, keep.at)?,
            Contest::Blocks(height, width) => {
                let (tiling, count) = tiles(height, width);
                let (means, kept) = (gpu.buffer(8 * count)?, gpu.buffer(count)?);
                gpu.launch(
                    &KERNELS,
                    "tile_means",
                    Grid::threads(count),
                    &[&scores, &tiling, &means.at],
                )?;
                let means = Scores {
                    data: means.at,
                    count: count as u64,
                    kind: F64_SCORES,
                    is_absolute: 0,
                };
                keep_highest(&gpu, means, pattern, kept.at)?;
                gpu.launch(
                    &KERNELS,
                    "spread_tiles",
                    scores.thread_each(),
                    &[&tiling, &kept.at, &keep.at],
                )?;
            }
            Contest::InsideTiles(height, width) => {
                let ((tiling, count), low, quantized) =
                    (tiles(height, width), rows % height, cols % width);
                let sizes = [height * width, height * quantized, low * width, low * quantized];
                let quotas = sizes.map(|size| pattern.kept(size) as u32);
                let (name, grid) = match sizes[0] {
                    ..=SMALL_TILE => ("select_in_small_tiles", scores.thread_each()),
                    _ => ("select_in_large_tiles", Grid::threads(32 * count)),
                };
                gpu.launch(&KERNELS, name, grid, &[&scores, &tiling, &quotas, &keep.at])?;
            }
        }
    }
    gpu.finish(keep)
}

/// Finds the lowest (key, tie-breaker) that stays, one digit after another.
///
/// # Safety
/// `keep` has a byte for each score.
unsafe fn keep_highest(gpu: &Gpu, scores: Scores, pattern: &Pattern, keep: u64) -> Result<()> {
    let mut wanted = pattern.kept(scores.count as usize) as u32;
    let mut cut = [if wanted == 0 { u64::MAX } else { 0 }; 2];
    let digits = |field: u32, bits: u32| {
        (0..bits).step_by(DIGIT_BITS).rev().map(move |shift| (field, shift))
    };
    for (field, shift) in digits(0, u64::BITS).chain(digits(1, u32::BITS)) {
        if wanted == 0 {
            break;
        }
        let counts = gpu.zeroed(4 << DIGIT_BITS)?;
        // SAFETY: each digit has its count.
        unsafe {
            gpu.launch(
                &KERNELS,
                "count_digits",
                scores.resident(gpu),
                &[&scores, &cut, &field, &shift, &counts.at],
            )
        }?;
        for (digit, count) in
            gpu.download::<u32>(&counts, 1 << DIGIT_BITS)?.into_iter().enumerate().rev()
        {
            if count >= wanted {
                cut[field as usize] |= (digit as u64) << shift;
                // Once a whole bucket stays, the lower digits cannot matter.
                wanted = if count == wanted { 0 } else { wanted };
                break;
            }
            wanted -= count;
        }
    }
    // SAFETY: the caller's.
    unsafe { gpu.launch(&KERNELS, "apply_cut", scores.thread_each(), &[&scores, &cut, &keep]) }
}
