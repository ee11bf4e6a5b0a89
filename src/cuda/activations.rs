//! Launches of `kernels/activations.cu`. No size here is zero.

use super::gpu::{Argument, GRID_HEIGHT, Gpu, Grid, Source, shared_layout, source};
use super::input::{Input, optional};
use super::memory::{Output, Values};
use crate::cpu::Rule;
use crate::format::index_bytes;
use candle_core::{CudaStorage, DType, Result};

static KERNELS: Source = source!("activations");
/// The fused product lists a token's indices in shared memory, which has room for this many on
/// every supported GPU.
pub const MOST_FUSED_INPUTS: usize = 28 << 10;

#[repr(C)]
pub(super) struct KernelRule(u32, u32, f32);
shared_layout!(KernelRule, 12, 0: 0, 1: 4, 2: 8);

impl From<Rule> for KernelRule {
    fn from(rule: Rule) -> Self {
        match rule {
            Rule::Largest(k) => Self(0, k as u32, 0.0),
            Rule::Highest(k) => Self(1, k as u32, 0.0),
            Rule::Above(threshold) => Self(2, 0, threshold),
            Rule::AboveOrAll(threshold, least) => Self(2, least, threshold),
        }
    }
}

#[repr(C)]
struct Indices(u64, u32);
shared_layout!(Indices, 16, 0: 0, 1: 8);

impl Indices {
    fn new(at: u64, width: usize) -> Self {
        Self(at, (index_bytes(width) == 4).into())
    }
}

#[repr(C)]
struct Weights {
    rows: u64,
    bias: u64,
    y: u64,
    outputs: u32,
    lanes: u32,
}
shared_layout!(Weights, 32, rows: 0, bias: 8, y: 16, outputs: 24, lanes: 28);

/// A block for each token: large ones for few tokens, and for many, small ones that overlap.
fn selection_grid(gpu: &Gpu, tokens: usize, width: usize) -> Grid {
    let each = if tokens <= 2 * gpu.chip().processors { 8 } else { 32 };
    Grid::new([tokens, 1], [width.div_ceil(each).next_multiple_of(32).min(1024), 1, 1])
}

/// The indices' bytes and the values of each token's `k` entries that stay under `rule`.
pub fn top_k(x: Input, width: usize, rule: Rule, k: usize) -> Result<(CudaStorage, CudaStorage)> {
    assert!(k <= width && (rule == Rule::Largest(k) || rule == Rule::Highest(k)));
    let (gpu, tokens) = (x.gpu()?, x.count() / width);
    let x = x.all_values(&gpu)?;
    let indices = gpu.output_of::<u8>(tokens * k * index_bytes(width))?;
    let values = gpu.output(x.float, tokens * k)?;
    let arguments: [&dyn Argument; _] = [
        &x.at,
        &(width as u32),
        &KernelRule::from(rule),
        &Indices::new(indices.at, width),
        &values.at,
    ];
    // SAFETY: x was checked, and each token has room for its `k` entries.
    unsafe {
        gpu.launch(
            &KERNELS,
            format!("top_k_{}", x.float.name()),
            selection_grid(&gpu, tokens, width),
            &arguments,
        )
    }?;
    Ok((gpu.finish(indices)?, gpu.finish(values)?))
}

/// `source` where the entry of `x` stays, and zero elsewhere.
pub fn mask(x: Input, width: usize, rule: Rule, source: Input) -> Result<CudaStorage> {
    let (gpu, count) = (x.gpu()?, x.count());
    let x = x.all_values(&gpu)?;
    let (source, masked) = (source.values(&gpu, x.float, count)?, gpu.output(x.float, count)?);
    let arguments: [&dyn Argument; _] =
        [&x.at, &(width as u32), &KernelRule::from(rule), &source.at, &masked.at];
    // SAFETY: all three hold `count` values.
    unsafe {
        gpu.launch(
            &KERNELS,
            format!("mask_{}", x.float.name()),
            selection_grid(&gpu, count / width, width),
            &arguments,
        )
    }?;
    gpu.finish(masked)
}

/// The tensors of a `SparseActivations`, whose indices are all below its width.
#[derive(Clone, Copy)]
pub struct Entries<'a> {
    pub indices: Input<'a>,
    pub values: Input<'a>,
    pub k: usize,
    pub width: usize,
}

impl Entries<'_> {
    fn checked(&self, gpu: &Gpu) -> Result<(Indices, Values, usize)> {
        let count = self.values.count();
        let at = self.indices.items(gpu, DType::U8, count * index_bytes(self.width))?;
        Ok((Indices::new(at, self.width), self.values.all_values(gpu)?, count / self.k))
    }

    pub fn to_dense(self) -> Result<CudaStorage> {
        let (gpu, count) = (self.values.gpu()?, self.values.count());
        let (indices, values, tokens) = self.checked(&gpu)?;
        let mut dense = gpu.output(values.float, tokens * self.width)?;
        gpu.clear(&mut dense)?;
        let arguments: [&dyn Argument; _] = [
            &indices,
            &values.at,
            &(count as u64),
            &(self.k as u32),
            &(self.width as u32),
            &dense.at,
        ];
        // SAFETY: each index lies inside its token.
        unsafe {
            gpu.launch(
                &KERNELS,
                format!("scatter_{}", values.float.name()),
                Grid::threads(count),
                &arguments,
            )
        }?;
        gpu.finish(dense)
    }

    /// With `[width, outputs]` weights.
    pub fn multiply(self, weights: Input) -> Result<CudaStorage> {
        let gpu = self.values.gpu()?;
        let (indices, values, tokens) = self.checked(&gpu)?;
        let launch = GatherLaunch::new(&gpu, values, weights, None, self.width, (tokens, self.k))?;
        let arguments: [&dyn Argument; _] =
            [&indices, &values.at, &(self.k as u32), &launch.weights];
        // SAFETY: each index names a row of the weights.
        unsafe {
            gpu.launch(&KERNELS, format!("product_{}", launch.variant), launch.grid, &arguments)
        }?;
        gpu.finish(launch.y)
    }
}

/// Selects and multiplies in one launch. `weights` is `[width, outputs]`.
pub fn fused_product(
    x: Input,
    width: usize,
    rule: Rule,
    weights: Input,
    bias: Option<Input>,
) -> Result<CudaStorage> {
    assert!(width <= MOST_FUSED_INPUTS);
    let (gpu, tokens) = (x.gpu()?, x.count() / width);
    let x = x.all_values(&gpu)?;
    let mut launch = GatherLaunch::new(&gpu, x, weights, bias, width, (tokens, width))?;
    launch.grid.shared_bytes += 2 * width;
    let arguments: [&dyn Argument; _] =
        [&x.at, &(width as u32), &KernelRule::from(rule), &launch.weights];
    // SAFETY: the operands were checked, and the list has room for a whole token.
    unsafe { gpu.launch(&KERNELS, format!("fused_{}", launch.variant), launch.grid, &arguments) }?;
    gpu.finish(launch.y)
}

struct GatherLaunch {
    weights: Weights,
    y: Output,
    grid: Grid,
    variant: String,
}

impl GatherLaunch {
    fn new(
        gpu: &Gpu,
        x: Values,
        weights: Input,
        bias: Option<Input>,
        width: usize,
        (tokens, entries): (usize, usize),
    ) -> Result<Self> {
        let (float, outputs) = (x.float, weights.count() / width);
        let rows = weights.values(gpu, float, width * outputs)?.at;
        let (bias, y) =
            (optional(bias, gpu, float.into(), outputs)?, gpu.output(float, tokens * outputs)?);
        let vector = 16 / float.bytes();
        let is_aligned = outputs.is_multiple_of(vector) && rows.is_multiple_of(16);
        let (each, kind) = if is_aligned { (vector, "aligned") } else { (1, "ragged") };
        // The narrowest blocks that still give each multiprocessor at most one, and as many threads
        // as fill the chip.
        let processors = gpu.chip().processors;
        let blocks = |lanes: usize| outputs.div_ceil(lanes * each);
        let lanes = [2, 4, 8, 16]
            .into_iter()
            .find(|&lanes| tokens * blocks(lanes) <= processors)
            .unwrap_or(32);
        let wanted = (1024 * processors / (tokens * blocks(lanes))).min(entries * lanes / 4);
        let threads = 1 << wanted.clamp(32, 1024).ilog2();
        let grid = Grid::new([tokens, blocks(lanes).min(GRID_HEIGHT)], [threads, 1, 1]);
        Ok(Self {
            weights: Weights { rows, bias, y: y.at, outputs: outputs as u32, lanes: lanes as u32 },
            grid: Grid { shared_bytes: 4 * threads * each, starts_early: true, ..grid },
            variant: format!("{kind}_{}", float.name()),
            y,
        })
    }
}
