//! Launches of `kernels/routes.cu` that need no experts: the choice among them, and the sorting of the pairs.

use super::gpu::{Argument, Gpu, Grid, Source, shared_layout, source};
use super::input::Input;
use super::memory::Buffer;
use candle_core::{CudaStorage, Result};

pub(super) static KERNELS: Source = source!("routes");
/// Sorting keeps three words for each expert in shared memory.
pub(super) const MOST_EXPERTS: usize = 4096;
pub(super) const JOB_BYTES: usize = 16;

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Choices {
    pub experts: u64,
    pub weights: u64,
    /// Or 0.
    pub places: u64,
    pub pairs: u32,
    pub each: u32,
}
shared_layout!(Choices, 32, experts: 0, weights: 8, places: 16, pairs: 24, each: 28);

/// The `each` experts of the highest logits, `[tokens, count]`, and their weights in f32. No size is zero.
pub fn choose(
    logits: Input,
    each: usize,
    renormalizes: bool,
) -> Result<(CudaStorage, CudaStorage)> {
    let (gpu, (tokens, count)) = (logits.gpu()?, logits.1.shape().dims2()?);
    assert!(each <= count);
    crate::format::check_entries(logits.count())?;
    let values = logits.all_values(&gpu)?;
    let (experts, weights) =
        (gpu.output_of::<u32>(tokens * each)?, gpu.output_of::<f32>(tokens * each)?);
    let sizes = [tokens, count, each, renormalizes.into()].map(|size| size as u32);
    let arguments: [&dyn Argument; _] =
        [&values.at, &sizes[0], &sizes[1], &sizes[2], &sizes[3], &experts.at, &weights.at];
    let grid = Grid { starts_early: true, ..Grid::threads(32 * tokens) };
    // SAFETY: the logits were just checked, and the results sized.
    unsafe { gpu.launch(&KERNELS, format!("choose_{}", values.float.name()), grid, &arguments) }?;
    Ok((gpu.finish(experts)?, gpu.finish(weights)?))
}

/// Fills `jobs` with runs of at most `height` pairs, and gives each pair's place.
///
/// # Safety
/// The choices name their memory, and `jobs` has room for as many as there can be.
pub(super) unsafe fn sort(
    gpu: &Gpu,
    choices: &Choices,
    (count, height): (usize, usize),
    jobs: &Buffer,
) -> Result<Buffer> {
    let places = gpu.buffer(4 * choices.pairs as usize)?;
    let threads = (choices.pairs as usize).max(count).next_multiple_of(32).min(1024);
    let grid =
        Grid { shared_bytes: 12 * count, starts_early: true, ..Grid::new([1, 1], [threads, 1, 1]) };
    let [count, height, most] = [count, height, jobs.size() / JOB_BYTES].map(|size| size as u32);
    // SAFETY: the caller's.
    unsafe {
        gpu.launch(
            &KERNELS,
            "sort_pairs",
            grid,
            &[choices, &count, &height, &places.at, &jobs.at, &most],
        )
    }?;
    Ok(places)
}
