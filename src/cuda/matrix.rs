//! A packed matrix on the device, with the table that picks its layout and its kernel.

use super::csr::Places;
use super::dense::{Dense, Operands};
use super::gpu::Gpu;
use super::input::{Input, optional};
use super::memory::{Buffer, Values};
use super::plan::Plan;
use super::row_bitmap::RowBitmap;
use super::table;
use super::tiles::Tiles;
use crate::element::Float;
use crate::format::{Csr, Host, check_dense_dims, check_entries, is_hypersparse};
use candle_core::cuda::WrapErr;
use candle_core::{CudaDevice, CudaStorage, DType, Result};

/// Past this share of the dense bytes, decoding costs more than the smaller size gains.
const DENSE_SHARE: f64 = 0.92;
/// For more f32 tokens than this, it pays to expand the weights for cuBLAS.
const MOST_F32_TOKENS: u32 = 12;

enum Layout {
    Tiles(Tiles),
    RowBitmap(RowBitmap),
    Dense(Dense),
    Csr(Places, Buffer),
}

pub struct Matrix {
    device: CudaDevice,
    pub dims: (usize, usize),
    float: Float,
    pub nnz: usize,
    layout: Layout,
}

impl Matrix {
    /// The non-zeros of a dense matrix, less those whose byte in `keep` is zero.
    pub fn from_dense(dense: Input, keep: Option<Input>) -> Result<Self> {
        let (gpu, dims) = (dense.gpu()?, dense.1.shape().dims2()?);
        check_dense_dims(dims)?;
        let keep = optional(keep, &gpu, DType::U8, dense.count())?;
        // SAFETY: both inputs were just checked against the size.
        let source = unsafe { RowBitmap::from_dense(&gpu, dense.all_values(&gpu)?, dims, keep) }?;
        if wants_csr(dims, source.nnz, source.float) {
            return Self::from_csr(&gpu, &source.download(&gpu, dims.1)?, source.float);
        }
        Self::from_row_bitmap(&gpu, source)
    }

    /// `float` holds the values exactly.
    pub fn upload(device: &CudaDevice, host: Host, float: Float) -> Result<Self> {
        let gpu = Gpu::new(device)?;
        if wants_csr(host.dims(), host.values().len(), float) {
            return Self::from_csr(&gpu, &host.into_csr(), float);
        }
        Self::from_row_bitmap(&gpu, RowBitmap::upload(&gpu, &host.into_bitmask()?, float)?)
    }

    fn from_csr(gpu: &Gpu, host: &Csr, float: Float) -> Result<Self> {
        let places = Places::upload(gpu, host.dims().1, host.starts(), host.columns())?;
        let layout = Layout::Csr(places, gpu.upload_values(host.values(), float)?);
        Self::new(gpu, host.dims(), float, host.values().len(), layout)
    }

    fn from_row_bitmap(gpu: &Gpu, source: RowBitmap) -> Result<Self> {
        let RowBitmap { dims, float, nnz, .. } = source;
        let layout = match float {
            Float::F32 => Layout::RowBitmap(source),
            _ => Layout::Tiles(Tiles::pack(gpu, &source)?),
        };
        let matrix = Self::new(gpu, dims, float, nnz, layout)?;
        let dense_bytes = dims.0 * dims.1 * float.bytes();
        match &matrix.layout {
            _ if matrix.size_in_bytes() as f64 <= DENSE_SHARE * dense_bytes as f64 => Ok(matrix),
            Layout::Tiles(tiles) => {
                Self::new(gpu, dims, float, nnz, Layout::Dense(tiles.expand(gpu)?))
            }
            Layout::RowBitmap(rows) => {
                Self::new(gpu, dims, float, nnz, Layout::Dense(rows.expand(gpu)?))
            }
            Layout::Dense(_) | Layout::Csr(..) => Ok(matrix),
        }
    }

    fn new(
        gpu: &Gpu,
        dims: (usize, usize),
        float: Float,
        nnz: usize,
        layout: Layout,
    ) -> Result<Self> {
        // Products read the weights without waiting: early, or from another thread's stream.
        gpu.stream.synchronize().w()?;
        Ok(Self { device: gpu.device.clone(), dims, float, nnz, layout })
    }

    pub fn size_in_bytes(&self) -> usize {
        match &self.layout {
            Layout::Tiles(tiles) => tiles.size_in_bytes(),
            Layout::RowBitmap(rows) => rows.size_in_bytes(),
            Layout::Dense(dense) => dense.values.size(),
            Layout::Csr(places, values) => places.size_in_bytes() + values.size(),
        }
    }

    fn with_dense<R>(&self, gpu: &Gpu, using: impl FnOnce(&Dense) -> Result<R>) -> Result<R> {
        match &self.layout {
            Layout::Tiles(tiles) => using(&tiles.expand(gpu)?),
            Layout::RowBitmap(rows) => using(&rows.expand(gpu)?),
            Layout::Dense(dense) => using(dense),
            Layout::Csr(..) => unreachable!("compressed rows never pass through a padded matrix"),
        }
    }

    pub fn to_dense(&self) -> Result<CudaStorage> {
        let (gpu, (rows, cols)) = (Gpu::new(&self.device)?, self.dims);
        if let Layout::Csr(places, values) = &self.layout {
            let values = Values { at: values.at, float: self.float };
            // SAFETY: these are the places' values.
            return gpu.finish(unsafe { places.expand(&gpu, values) }?);
        }
        let result = gpu.output(self.float, rows * cols)?;
        // SAFETY: both have this matrix's size.
        self.with_dense(&gpu, |dense| unsafe {
            gpu.copy_rows((dense.values(), dense.stride), (result.at, cols), self.dims)
        })?;
        gpu.finish(result)
    }

    pub fn to_csr(&self) -> Result<Csr> {
        let (gpu, (rows, cols)) = (Gpu::new(&self.device)?, self.dims);
        match &self.layout {
            Layout::Csr(places, values) => {
                let (starts, columns) = places.arrays(&gpu)?;
                let values = gpu.download_values(values, self.nnz, self.float)?;
                Ok(Csr::from_places(cols, starts, columns, values))
            }
            Layout::RowBitmap(bitmap) => bitmap.download(&gpu, cols),
            _ => self.with_dense(&gpu, |dense| {
                // SAFETY: the padded matrix has this size.
                let padded =
                    unsafe { RowBitmap::from_dense(&gpu, dense.values(), (rows, dense.stride), 0) };
                padded?.download(&gpu, cols)
            }),
        }
    }

    /// Whether `multiply` takes `[cols][tokens]` to `[rows][tokens]`, and not the transposes.
    pub fn takes_columns(&self) -> bool {
        matches!(self.layout, Layout::Csr(..))
    }

    pub fn format(&self) -> Option<super::tiles::Format> {
        if let Layout::Tiles(tiles) = &self.layout { Some(tiles.format) } else { None }
    }

    /// Every plan that is worth timing for this many tokens. Only 16-bit tiles have any.
    pub fn plans(&self, tokens: usize) -> Result<Vec<Plan>> {
        let Layout::Tiles(tiles) = &self.layout else { return Ok(Vec::new()) };
        Ok(super::candidates::all(tiles, tokens, Gpu::new(&self.device)?.chip()))
    }

    /// `[tokens][cols]` to `[tokens][rows]`, unless it `takes_columns`. No size is zero.
    pub fn multiply(&self, x: Input, bias: Option<Input>) -> Result<CudaStorage> {
        let (gpu, (rows, cols), float) = (Gpu::new(&self.device)?, self.dims, self.float);
        let tokens = x.count() / cols;
        check_entries(tokens)?;
        let x = x.values(&gpu, float, tokens * cols)?;
        let bias = optional(bias, &gpu, float.into(), rows)?;
        if let Layout::Csr(places, values) = &self.layout {
            let values = Values { at: values.at, float };
            // SAFETY: x and the bias were just checked.
            return gpu.finish(unsafe { places.multiply(&gpu, values, x.at, tokens, bias) }?);
        }
        let y = gpu.output(float, tokens * rows)?;
        // SAFETY: x and the bias were just checked, y was just sized, and a chosen plan can run.
        unsafe {
            let x = gpu.align(x, (tokens, cols))?;
            let io =
                Operands { x: x.at, bias, y: y.at, tokens: tokens as u32, stride: x.stride as u32 };
            match &self.layout {
                Layout::Tiles(tiles) => {
                    table::choose(tiles, tokens, gpu.chip()).run(&gpu, tiles, &io)
                }
                Layout::RowBitmap(rows) if io.tokens <= MOST_F32_TOKENS => rows.multiply(&gpu, &io),
                _ => self.with_dense(&gpu, |dense| dense.multiply(&gpu, &io)),
            }?;
        }
        gpu.finish(y)
    }
}

fn wants_csr(dims: (usize, usize), nnz: usize, float: Float) -> bool {
    // Below one in 32, an f32 row bitmap spends more on its masks than indices would take.
    is_hypersparse(dims, nnz) || float == Float::F32 && nnz <= dims.0 * dims.1 / 32
}
