//! The layout of `kernels/row_bitmap.cuh`: what f32 layers hold, and what tiles are packed from.

use super::algebra::{self, Rows};
use super::csr::Places;
use super::dense::{Dense, Operands};
use super::gpu::{Argument, Gpu, Grid, Source, shared_layout, source};
use super::memory::{Buffer, Values};
use crate::element::Float;
use crate::format::Bitmask;
use candle_core::Result;

static KERNELS: Source = source!("row_bitmap");
const SPAN: usize = 128;

#[repr(C)]
pub struct View {
    masks: u64,
    ranks: u64,
    values: u64,
    rows: u32,
    cols: u32,
    spans: u32,
}
shared_layout!(View, 40, masks: 0, ranks: 8, values: 16, rows: 24, cols: 28, spans: 32);

pub struct RowBitmap {
    pub dims: (usize, usize),
    pub float: Float,
    pub nnz: usize,
    masks: Buffer,
    ranks: Buffer,
    values: Buffer,
}

impl RowBitmap {
    /// The non-zeros of a dense matrix, less those whose byte at `keep`, if that is not 0, is zero.
    ///
    /// # Safety
    /// Both hold one item for each element of `dims`, which passed `check_dense_dims`.
    pub unsafe fn from_dense(
        gpu: &Gpu,
        dense: Values,
        dims: (usize, usize),
        keep: u64,
    ) -> Result<Self> {
        let (float, spans) = (dense.float, dims.0 * dims.1.div_ceil(SPAN));
        let (masks, ranks, values) =
            (gpu.buffer(16 * spans)?, gpu.buffer(4 * spans)?, gpu.buffer(0)?);
        let mut matrix = Self { dims, float, nnz: 0, masks, ranks, values };
        let (name, view) = (float.name(), matrix.view());
        // SAFETY: the caller's, and each span has its mask and its count.
        unsafe {
            let arguments: [&dyn Argument; _] = [&view, &dense.at, &keep, &view.masks, &view.ranks];
            gpu.launch(&KERNELS, format!("mark_{name}"), Grid::threads(32 * spans), &arguments)
        }?;
        let mut ranks = gpu.download::<u32>(&matrix.ranks, spans)?;
        matrix.nnz = counts_to_ranks(&mut ranks);
        matrix.ranks = gpu.upload(&ranks)?;
        matrix.values = gpu.buffer(matrix.nnz * float.bytes())?;
        let (view, grid) = (matrix.view(), Grid::threads(dims.0 * dims.1));
        // SAFETY: the values have room for every marked element.
        unsafe {
            gpu.launch(&KERNELS, format!("gather_{name}"), grid, &[&view, &dense.at, &view.values])
        }?;
        Ok(matrix)
    }

    pub fn upload(gpu: &Gpu, host: &Bitmask, float: Float) -> Result<Self> {
        let dims = host.dims();
        let words = 2 * dims.1.div_ceil(SPAN);
        let padded = |row| host.mask().words(row).chain([0]).take(words);
        let masks: Vec<u64> = (0..dims.0).flat_map(padded).collect();
        let mut ranks: Vec<u32> =
            masks.chunks(2).map(|span| span[0].count_ones() + span[1].count_ones()).collect();
        let nnz = counts_to_ranks(&mut ranks);
        let (masks, ranks) = (gpu.upload(&masks)?, gpu.upload(&ranks)?);
        let values = gpu.upload_values(host.values(), float)?;
        Ok(Self { dims, float, nnz, masks, ranks, values })
    }

    /// For rows whose size passed `check_dense_dims`.
    pub fn from_rows(gpu: &Gpu, rows: &Rows) -> Result<Self> {
        let (dims, nnz, float) = (rows.places.dims, rows.places.nnz, rows.float);
        let (across, values) = (dims.1.div_ceil(SPAN), gpu.copy(&rows.values)?);
        let (masks, ranks) = (gpu.buffer(16 * dims.0 * across)?, gpu.buffer(4 * dims.0 * across)?);
        let arguments: [&dyn Argument; _] =
            [&rows.places.view(), &(across as u32), &masks.at, &ranks.at];
        // SAFETY: each span has its mask and its rank.
        unsafe {
            gpu.launch(&algebra::KERNELS, "set_bits", Grid::threads(dims.0 * across), &arguments)
        }?;
        Ok(Self { dims, float, nnz, masks, ranks, values })
    }

    /// Only the first `cols` columns may hold values.
    pub fn to_rows(&self, gpu: &Gpu, cols: usize) -> Result<Rows> {
        let (rows, spans) = (self.dims.0, self.dims.0 * self.dims.1.div_ceil(SPAN));
        let (starts, columns) = (gpu.zeroed(4 * (rows + 1))?, gpu.buffer(4 * self.nnz)?);
        let arguments: [&dyn Argument; _] =
            [&self.view(), &(self.nnz as u32), &starts.at, &columns.at];
        let grid = Grid::threads(if self.nnz > 0 { spans + 1 } else { 0 });
        // SAFETY: each row has its start, and each bit its column.
        unsafe { gpu.launch(&algebra::KERNELS, "list_bits", grid, &arguments) }?;
        let values = gpu.copy(&self.values)?;
        Ok(Rows::new(
            gpu,
            Places::new(gpu, cols, &gpu.download(&starts, rows + 1)?, columns)?,
            values,
            self.float,
        ))
    }

    pub fn view(&self) -> View {
        let (rows, cols) = (self.dims.0 as u32, self.dims.1 as u32);
        let (masks, ranks, values) = (self.masks.at, self.ranks.at, self.values.at);
        View { masks, ranks, values, rows, cols, spans: cols.div_ceil(SPAN as u32) }
    }

    pub fn size_in_bytes(&self) -> usize {
        self.masks.size() + self.ranks.size() + self.values.size()
    }

    /// For f32 only.
    pub fn expand(&self, gpu: &Gpu) -> Result<Dense> {
        assert_eq!(self.float, Float::F32);
        let dense = Dense::new(gpu, self.dims, self.float)?;
        let grid = Grid::threads(32 * self.dims.0 * self.dims.1.div_ceil(SPAN));
        // SAFETY: the dense matrix has this one's size.
        unsafe {
            gpu.launch(
                &KERNELS,
                "expand_f32",
                grid,
                &[&self.view(), &dense.values.at, &(dense.stride as u32)],
            )
        }?;
        Ok(dense)
    }

    /// # Safety
    /// The values are f32, and the operands fit this matrix.
    pub unsafe fn multiply(&self, gpu: &Gpu, io: &Operands) -> Result<()> {
        let width = if io.tokens == 1 { 1 } else { 4 };
        let mut grid = Grid::threads(32 * self.dims.0);
        grid.blocks[1] = io.tokens.div_ceil(width) as usize;
        let arguments: [&dyn Argument; _] =
            [&self.view(), &io.x, &io.stride, &io.tokens, &io.bias, &io.y];
        // SAFETY: the caller's.
        unsafe { gpu.launch(&KERNELS, format!("product_{width}"), grid, &arguments) }
    }
}

/// Replaces each count by the sum of those before it, and returns the total.
fn counts_to_ranks(counts: &mut [u32]) -> usize {
    counts.iter_mut().fold(0, |total, count| total + std::mem::replace(count, total)) as usize
}
