//! A layer of experts in a fixed number of launches, of `kernels/experts.cu` or, to skip neurons, `kernels/neurons.cu`.

use super::format::{Format, TILE_COLS, TILE_ROWS};
use super::gpu::{Argument, GRID_HEIGHT, Gpu, Grid, Source, shared_layout, source};
use super::input::Input;
use super::memory::Buffer;
use super::routes::{self, Choices, JOB_BYTES, MOST_EXPERTS};
use crate::cpu::rowwise::Curve;
use crate::element::Float;
use crate::format::{InputScales, check_entries};
use candle_core::backend::BackendStorage;
use candle_core::cuda::WrapErr;
use candle_core::{CudaDevice, CudaStorage, DType, Result};

static KERNELS: Source = source!("experts");
pub(super) static NEURON_KERNELS: Source = source!("neurons");
/// The neurons of one block of `kernels/neurons.cu`.
const NEURONS: usize = 64;

/// `Matrix` in `kernels/experts.cuh`. What is not there is 0.
#[derive(Clone, Copy, bytemuck::Zeroable, bytemuck::Pod)]
#[repr(C)]
pub struct Addresses {
    pub levels: u64,
    pub scales: u64,
    pub input_scales: u64,
}
shared_layout!(Addresses, 24, levels: 0, scales: 8, input_scales: 16);

/// The layouts that the kernels read. The numbers are bits.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Plain,
    Tiled(Format),
    ByOutput(usize),
    /// With the tiles that share a scale.
    ByInput(usize, usize),
}

/// One matrix of an expert.
#[derive(Clone)]
pub struct Operand {
    pub(super) kind: Kind,
    pub(super) float: Float,
    pub(super) dims: (usize, usize),
    pub(super) addresses: Addresses,
    pub(super) input_scales: Option<InputScales>,
    /// Where the levels of a strip are followed by those of the next one.
    pub(super) strip_bytes: Option<usize>,
}

impl Operand {
    /// There is none unless the matrix is of 16 bits, contiguous and aligned.
    pub fn plain(weight: Input) -> Result<Option<Self>> {
        if !weight.1.is_contiguous() || ![DType::F16, DType::BF16].contains(&weight.0.dtype()) {
            return Ok(None);
        }
        let (values, dims) = (weight.all_values(&weight.gpu()?)?, weight.1.shape().dims2()?);
        Ok(values.at.is_multiple_of(16).then_some(Self {
            kind: Kind::Plain,
            float: values.float,
            dims,
            addresses: Addresses { levels: values.at, scales: 0, input_scales: 0 },
            input_scales: None,
            strip_bytes: Some(2 * TILE_ROWS * dims.1),
        }))
    }

    /// The gate and the up of a matrix that has the rows of both.
    pub fn halves(mut self) -> Option<[Self; 2]> {
        self.dims.0 /= 2;
        let mut second = self.clone();
        second.addresses.levels += (self.dims.0 / TILE_ROWS * self.strip_bytes?) as u64;
        if self.addresses.scales != 0 {
            second.addresses.scales += 4 * self.dims.0 as u64;
        }
        Some([self, second])
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Layer {
    matrices: u64,
    cutoffs: u64,
    count: u32,
    hidden: u32,
    width: u32,
    group_tiles: u32,
    curve: u32,
}
shared_layout!(Layer, 40, matrices: 0, cutoffs: 8, count: 16, hidden: 20, width: 24, group_tiles: 28, curve: 32);

#[derive(Clone, Copy)]
#[repr(C)]
struct Product {
    jobs: u64,
    x: u64,
    /// 0 for the second product.
    weights: u64,
    y: u64,
    pairs: u32,
    most_jobs: u32,
}
shared_layout!(Product, 40, jobs: 0, x: 8, weights: 16, y: 24, pairs: 32, most_jobs: 36);

/// `Shape` in `kernels/experts.cu`.
#[derive(Clone, Copy)]
struct Shape {
    tokens: usize,
    strips: usize,
    shared_bytes: usize,
}

impl Shape {
    /// A second job of an expert reads its weights again, so a job has room for more than the mean number of pairs.
    fn of(mean_pairs: usize, is_hopper: bool) -> Self {
        let (tokens, strips, kib) = match mean_pairs {
            ..=4 => (8, 4, 36),
            5..=24 => (32, 8, 72),
            _ if is_hopper => (128, 16, 208),
            _ => (128, 8, 96),
        };
        Self { tokens, strips, shared_bytes: kib << 10 }
    }
}

pub struct Experts {
    device: CudaDevice,
    layer: Layer,
    /// Of gate and up, and of down.
    kinds: [Kind; 2],
    pub float: Float,
    _buffers: (Buffer, Option<Buffer>),
}

impl Experts {
    /// From each expert's gate, up and down. There is no such layer unless the experts are alike, each one's gate and up
    /// too, and their sizes are whole strips.
    ///
    /// # Safety
    /// The matrices are on this device, and outlive the layer unchanged.
    pub unsafe fn new(
        device: &CudaDevice,
        all: &[[Operand; 3]],
        cutoffs: Option<&[f32]>,
        curve: Curve,
    ) -> Result<Option<Self>> {
        let (gpu, [first, _, last]) = (Gpu::new(device)?, &all[0]);
        let ((width, hidden), kinds, float) = (first.dims, [first.kind, last.kind], first.float);
        let is_alike = |[gate, up, down]: &[Operand; 3]| {
            [gate, up]
                .iter()
                .all(|own| (own.kind, own.dims, own.float) == (kinds[0], (width, hidden), float))
                && (down.kind, down.dims, down.float) == (kinds[1], (hidden, width), float)
                && gate.input_scales == up.input_scales
        };
        let is_whole = width.is_multiple_of(TILE_ROWS) && hidden.is_multiple_of(TILE_ROWS);
        if !is_whole
            || all.len() > MOST_EXPERTS
            || matches!(kinds[0], Kind::ByInput(..))
            || !all.iter().all(is_alike)
        {
            return Ok(None);
        }
        assert!(cutoffs.is_none_or(|own| own.len() == all.len() * width));
        let matrices =
            gpu.upload(&Vec::from_iter(all.iter().flatten().map(|own| own.addresses)))?;
        let cutoffs = cutoffs.map(|own| gpu.upload(own)).transpose()?;
        // Products read the weights without waiting, as those of a matrix do.
        gpu.stream.synchronize().w()?;
        let layer = Layer {
            matrices: matrices.at,
            cutoffs: cutoffs.as_ref().map_or(0, |own| own.at),
            count: all.len() as u32,
            hidden: hidden as u32,
            width: width as u32,
            group_tiles: if let Kind::ByInput(_, tiles) = last.kind { tiles as u32 } else { 1 },
            curve: curve as u32,
        };
        Ok(Some(Self {
            device: device.clone(),
            layer,
            kinds,
            float,
            _buffers: (matrices, cutoffs),
        }))
    }

    /// `[tokens][hidden]` gives the same. `chosen` and `weights`, of f32, are `[tokens][choices]`. No size is zero.
    pub fn multiply(&self, x: Input, chosen: Input, weights: Input) -> Result<CudaStorage> {
        let (gpu, hidden) = (Gpu::new(&self.device)?, self.layer.hidden as usize);
        let (tokens, pairs) = (x.count() / hidden, chosen.count());
        check_entries(pairs)?;
        let x = x.values(&gpu, self.float, tokens * hidden)?;
        let mut choices = Choices {
            experts: chosen.items(&gpu, DType::U32, pairs / tokens * tokens)?,
            weights: weights.items(&gpu, DType::F32, pairs)?,
            places: 0,
            pairs: pairs as u32,
            each: (pairs / tokens) as u32,
        };
        // Few pairs seldom share an expert, so sorting them would cost more than it saves.
        let stay_in_order = tokens == 1 || 4 * pairs <= self.layer.count as usize;
        // A pair reads some two thirds of its expert, where a job reads all of it for all its pairs.
        let reads_less_by_pair = tokens == 1 || 2 * pairs <= 3 * self.layer.count as usize;
        let y = gpu.output(self.float, tokens * hidden)?;
        // SAFETY: the operands were just checked, and each step sizes what it writes.
        unsafe {
            let x = gpu.align(x, (tokens, hidden))?;
            let (parts, split, _places) = match self.kinds {
                [Kind::ByOutput(bits), Kind::ByInput(other, _)]
                    if bits == other
                        && reads_less_by_pair
                        && pairs <= GRID_HEIGHT
                        && self.token_bytes() < 48 << 10 =>
                {
                    self.skipping(&gpu, &choices, x.at, bits)?
                }
                _ => self.grouped(&gpu, &mut choices, x.at, stay_in_order)?,
            };
            let blocks = [tokens, hidden.div_ceil(256)];
            let is_few = blocks[0] * blocks[1] < 4 * gpu.chip().processors;
            let warps = if is_few { (choices.each as usize * split).min(32) } else { 1 };
            let shared_bytes = if warps > 1 { warps << 10 } else { 0 };
            let grid =
                Grid { shared_bytes, starts_early: true, ..Grid::new(blocks, [32, warps, 1]) };
            let arguments: [&dyn Argument; _] =
                [&self.layer, &choices, &parts.at, &(split as u32), &y.at];
            gpu.launch(
                &routes::KERNELS,
                format!("add_up_{}", self.float.name()),
                grid,
                &arguments,
            )?;
        }
        gpu.finish(y)
    }

    fn token_bytes(&self) -> usize {
        68 * (self.layer.hidden as usize).div_ceil(TILE_COLS)
    }

    /// The parts of each pair's result, how many those are, and no places.
    unsafe fn skipping(
        &self,
        gpu: &Gpu,
        choices: &Choices,
        x: u64,
        bits: usize,
    ) -> Result<(Buffer, usize, Option<Buffer>)> {
        let blocks = [(self.layer.width as usize).div_ceil(NEURONS), choices.pairs as usize];
        let parts = gpu.buffer(2 * blocks[0] * blocks[1] * self.layer.hidden as usize)?;
        let grid = Grid {
            shared_bytes: self.token_bytes(),
            starts_early: true,
            ..Grid::new(blocks, [256, 1, 1])
        };
        let name = format!("skipping_{}_{bits}", self.float.name());
        // SAFETY: the caller's, and the parts were just sized.
        unsafe { gpu.launch(&NEURON_KERNELS, name, grid, &[&self.layer, choices, &x, &parts.at]) }?;
        Ok((parts, blocks[0], None))
    }

    /// The same, with the memory of any places that it gives the choices.
    unsafe fn grouped(
        &self,
        gpu: &Gpu,
        choices: &mut Choices,
        x: u64,
        stay_in_order: bool,
    ) -> Result<(Buffer, usize, Option<Buffer>)> {
        let [pairs, count, hidden, width] =
            [choices.pairs, self.layer.count, self.layer.hidden, self.layer.width]
                .map(|size| size as usize);
        let shape =
            Shape::of(if stay_in_order { 1 } else { pairs.div_ceil(count) }, gpu.chip().is_hopper);
        let most_jobs = if stay_in_order { pairs } else { pairs.min(pairs / shape.tokens + count) };
        let (first_blocks, second_blocks) = (
            most_jobs * width.div_ceil(TILE_ROWS * shape.strips / 2),
            most_jobs * hidden.div_ceil(TILE_ROWS * shape.strips),
        );
        check_entries(first_blocks.max(second_blocks))?;
        // Down has few rows, so its inputs are divided until there are warps enough to keep memory busy.
        let split = (24 * gpu.chip().processors / (second_blocks * shape.strips))
            .min(width / (6 * TILE_COLS))
            .clamp(1, 16);
        let (jobs, weights) = (gpu.buffer(JOB_BYTES * most_jobs)?, gpu.buffer(4 * pairs)?);
        let (sorted, neurons) = (gpu.buffer(2 * pairs * hidden)?, gpu.buffer(2 * pairs * width)?);
        let parts = gpu.buffer(2 * split * pairs * hidden)?;
        let first = Product {
            jobs: jobs.at,
            x: sorted.at,
            weights: weights.at,
            y: neurons.at,
            pairs: pairs as u32,
            most_jobs: most_jobs as u32,
        };
        let second = Product { x: neurons.at, weights: 0, y: parts.at, ..first };
        // SAFETY: the caller's, and each buffer was just sized.
        unsafe {
            let places = (!stay_in_order)
                .then(|| routes::sort(gpu, choices, (count, shape.tokens), &jobs))
                .transpose()?;
            choices.places = places.as_ref().map_or(0, |own| own.at);
            let grid = Grid { starts_early: true, ..Grid::new([pairs, 1], [128, 1, 1]) };
            let arguments: [&dyn Argument; _] =
                [&self.layer, choices, &x, &sorted.at, &weights.at, &jobs.at];
            gpu.launch(
                &routes::KERNELS,
                format!("gather_{}", self.float.name()),
                grid,
                &arguments,
            )?;
            for (kind, product, blocks) in [
                (self.kinds[0], first, [first_blocks, 1]),
                (self.kinds[1], second, [second_blocks, split]),
            ] {
                let layout = match kind {
                    Kind::Plain => "Plain".into(),
                    Kind::Tiled(format) => format!("{format:?}"),
                    Kind::ByOutput(bits) => format!("ByOutput{bits}"),
                    Kind::ByInput(bits, _) => format!("ByInput{bits}"),
                };
                let name = format!("experts_{layout}_{}_{}", self.float.name(), shape.tokens);
                let grid = Grid {
                    shared_bytes: shape.shared_bytes,
                    starts_early: true,
                    ..Grid::new(blocks, [32 * shape.strips, 1, 1])
                };
                gpu.launch(&KERNELS, name, grid, &[&self.layer, &product])?;
            }
            Ok((parts, split, places))
        }
    }
}
