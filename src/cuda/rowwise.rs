//! Launches of `kernels/rowwise.cu`. No size here is zero.

use super::gpu::{Argument, GRID_HEIGHT, Gpu, Grid, Source, shared_layout, source};
use super::input::{Input, optional};
use crate::cpu::rowwise::Curve;
use crate::element::Float;
use crate::error::{ensure, fail};
use crate::format::{check_entries, row_stride};
use candle_core::backend::BackendStorage;
use candle_core::{CudaStorage, D, DType, Result};

static KERNELS: Source = source!("rowwise");
/// A row that is being normalised waits in shared memory, which every supported GPU has this much of.
pub const MOST_NORM_BYTES: usize = 96 << 10;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Rows {
    at: u64,
    stride: u64,
}
shared_layout!(Rows, 16, at: 0, stride: 8);

/// What the operands of one launch share.
pub(super) struct Launch {
    pub gpu: Gpu,
    pub float: Float,
    pub count: usize,
    pub width: usize,
}

impl Launch {
    pub fn like(x: Input) -> Result<Self> {
        let width = x.1.dim(D::Minus1)?;
        check_entries(width.max(x.count() / width))?;
        Ok(Self { gpu: x.gpu()?, float: x.0.dtype().try_into()?, count: x.count() / width, width })
    }

    pub fn rows(&self, input: Option<Input>, (count, width): (usize, usize)) -> Result<Rows> {
        let Some(input) = input else { return Ok(Rows::default()) };
        let fits = input.count() == count * width && input.1.dim(D::Minus1)? == width;
        let Some(stride) = row_stride(input.1.dims(), input.1.stride()).filter(|_| fits) else {
            fail!("a kernel got {:?}: expected {count} even rows of {width}", input.1)
        };
        Ok(Rows { at: input.first(&self.gpu, self.float.into())?, stride: stride as u64 })
    }

    /// The kernel for these operands, whose runs are so long, and how many values each thread takes.
    pub fn kernel(&self, name: &str, all: &[Rows], run: usize) -> (String, usize) {
        let vector = 16 / self.float.bytes();
        let is_aligned =
            |rows: &Rows| rows.at.is_multiple_of(16) && rows.stride.is_multiple_of(vector as u64);
        let (kind, each) = if run.is_multiple_of(vector) && all.iter().all(is_aligned) {
            ("aligned", vector)
        } else {
            ("ragged", 1)
        };
        (format!("{name}_{kind}_{}", self.float.name()), each)
    }

    /// A block for each row: large ones for few rows, and for many, small ones that overlap.
    pub fn grid(&self, pieces: usize, shared_bytes: usize) -> Grid {
        let most = if self.count <= 2 * self.gpu.chip().processors { 512 } else { 128 };
        let grid = Grid::new([self.count, 1], [pieces.next_multiple_of(32).min(most), 1, 1]);
        Grid { shared_bytes, starts_early: true, ..grid }
    }
}

/// The norm of `x + residual` and, if it is wanted, that sum.
pub fn normalize(
    (x, residual): (Input, Option<Input>),
    (weight, bias): (Input, Option<Input>),
    (epsilon, removes_mean): (f32, bool),
    wants_sum: bool,
) -> Result<(CudaStorage, Option<CudaStorage>)> {
    let launch @ Launch { float, count, width, .. } = Launch::like(x)?;
    assert!(width * float.bytes() <= MOST_NORM_BYTES);
    let (gpu, all, one) = (&launch.gpu, (count, width), (1, width));
    let rows = [
        launch.rows(Some(x), all)?,
        launch.rows(residual, all)?,
        launch.rows(Some(weight), one)?,
        launch.rows(bias, one)?,
    ];
    let (y, sums) = (
        gpu.output(float, count * width)?,
        wants_sum.then(|| gpu.output(float, count * width)).transpose()?,
    );
    let ((name, each), sums_at) =
        (launch.kernel("normalize", &rows, width), sums.as_ref().map_or(0, |sums| sums.at));
    let arguments: [&dyn Argument; _] = [
        &rows[0],
        &rows[1],
        &rows[2],
        &rows[3],
        &(width as u32),
        &epsilon,
        &u32::from(removes_mean),
        &y.at,
        &sums_at,
    ];
    // SAFETY: the operands were checked, and the results sized.
    unsafe {
        gpu.launch(&KERNELS, name, launch.grid(width / each, width * float.bytes()), &arguments)
    }?;
    Ok((gpu.finish(y)?, sums.map(|sums| gpu.finish(sums)).transpose()?))
}

/// The curve of `x`, times `factors` if there are any.
pub fn activate(curve: Curve, x: Input, factors: Option<Input>) -> Result<CudaStorage> {
    let launch @ Launch { float, count, width, .. } = Launch::like(x)?;
    let rows = [launch.rows(Some(x), (count, width))?, launch.rows(factors, (count, width))?];
    let ((name, each), y) =
        (launch.kernel("activate", &rows, width), launch.gpu.output(float, count * width)?);
    let grid = Grid {
        starts_early: true,
        ..Grid::new([count, (width / each).div_ceil(128).min(GRID_HEIGHT)], [128, 1, 1])
    };
    // SAFETY: the operands were checked, and the result sized.
    unsafe {
        launch.gpu.launch(
            &KERNELS,
            name,
            grid,
            &[&rows[0], &rows[1], &(width as u32), &(curve as u32), &y.at],
        )
    }?;
    launch.gpu.finish(y)
}

#[repr(C)]
struct Rotary {
    rows: [Rows; 3],
    rotated: u64,
    cache: u64,
    turns: u64,
    position: u64,
    /// Tokens, heads, key heads, a head's size, the cache's capacity, and the first position.
    sizes: [u32; 6],
    gain: f32,
}
shared_layout!(Rotary, 112, rows: 0, rotated: 48, cache: 56, turns: 64, position: 72, sizes: 80, gain: 104);

/// Returns the rotated queries, and writes the rotated keys and the values into `cache`, which is
/// `[2, texts, key heads, capacity, size]`: from `position` if there is one, and else from `start`.
pub fn rotate(
    [queries, keys, values]: [Input; 3],
    cache: Input,
    (turns, gain): (Input, f32),
    (start, position): (usize, Option<Input>),
) -> Result<CudaStorage> {
    let launch @ Launch { float, count, width, .. } = Launch::like(queries)?;
    let (gpu, (_, texts, key_heads, capacity, size)) = (&launch.gpu, cache.1.shape().dims5()?);
    ensure!(
        count.is_multiple_of(texts) && width.is_multiple_of(size) && size.is_multiple_of(2),
        "a cache of shape {:?}: expected that of its model",
        cache.1.dims()
    );
    let narrow = (count, key_heads * size);
    let rows = [
        launch.rows(Some(queries), (count, width))?,
        launch.rows(Some(keys), narrow)?,
        launch.rows(Some(values), narrow)?,
    ];
    let (rotated, stored) = (
        gpu.output(float, count * width)?,
        cache.values(gpu, float, 2 * texts * capacity * narrow.1)?.at,
    );
    let (name, each) = launch.kernel(
        "rotate",
        &[rows[0], rows[1], rows[2], Rows { at: stored, stride: 0 }],
        size / 2,
    );
    let rotary = Rotary {
        rows,
        rotated: rotated.at,
        cache: stored,
        turns: turns.items(gpu, DType::F64, size / 2)?,
        position: optional(position, gpu, DType::U32, 1)?,
        sizes: [count / texts, width / size, key_heads, size, capacity, start]
            .map(|size| size as u32),
        gain,
    };
    // SAFETY: the operands were checked, and the kernel writes no position past the capacity.
    unsafe {
        gpu.launch(&KERNELS, name, launch.grid((width / 2 + narrow.1) / each, 4 * size), &[&rotary])
    }?;
    gpu.finish(rotated)
}
