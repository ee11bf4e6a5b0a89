//! Checked calls with fixed places, and values that come from a tensor. None of those is empty.

use super::algebra::Rows;
use super::csr::Places;
use super::gpu::Gpu;
use super::input::{Input, optional};
use crate::format::RowFunction;
use candle_core::{CudaDevice, CudaStorage, DType, Result};
use std::sync::Arc;

pub struct Structure {
    device: CudaDevice,
    places: Arc<Places>,
}

impl Structure {
    /// The arrays are those of a `format::Csr`.
    pub fn upload(
        device: &CudaDevice,
        cols: usize,
        starts: &[u32],
        columns: &[u32],
    ) -> Result<Self> {
        Ok(Self {
            device: device.clone(),
            places: Places::upload(&Gpu::new(device)?, cols, starts, columns)?.into(),
        })
    }

    pub fn of(rows: &Rows) -> Self {
        Self { device: rows.device.clone(), places: rows.places.clone() }
    }

    pub fn arrays(&self) -> Result<(Vec<u32>, Vec<u32>)> {
        self.places.arrays(&Gpu::new(&self.device)?)
    }

    /// Each entry's row (`dim` 0) or column.
    pub fn ids(&self, dim: usize) -> Result<CudaStorage> {
        let gpu = Gpu::new(&self.device)?;
        if dim == 0 { self.places.row_ids(&gpu) } else { self.words(&gpu, &self.places.columns) }
    }

    /// With the place here of each of its entries.
    pub fn transposed(&self) -> Result<(Self, CudaStorage)> {
        let gpu = Gpu::new(&self.device)?;
        let (places, order) = self.places.transposed(&gpu)?;
        Ok((Self { device: self.device.clone(), places: places.into() }, self.words(&gpu, &order)?))
    }

    /// From a buffer that has one for each entry.
    fn words(&self, gpu: &Gpu, buffer: &super::memory::Buffer) -> Result<CudaStorage> {
        assert!(4 * self.places.nnz <= buffer.size());
        let copy = gpu.output_of::<u32>(self.places.nnz)?;
        // SAFETY: both have room for them.
        unsafe { gpu.copy_bytes(buffer.at, copy.at, 4 * self.places.nnz) }?;
        gpu.finish(copy)
    }

    /// Without the values that are zero.
    pub fn with_values(&self, values: Input) -> Result<Rows> {
        let gpu = Gpu::new(&self.device)?;
        let values = values.values(&gpu, values.all_values(&gpu)?.float, self.places.nnz)?;
        let (float, size) = (values.float, self.places.nnz * values.float.bytes());
        let copy = gpu.buffer(size)?;
        // SAFETY: the values were just checked.
        unsafe { gpu.copy_bytes(values.at, copy.at, size) }?;
        Rows {
            device: self.device.clone(),
            places: self.places.clone(),
            values: copy.into(),
            float,
        }
        .rounded(float)
    }

    /// `[heads][entries]` and `[heads][cols][n]` to `[heads][rows][n]`.
    ///
    /// # Safety
    /// An `order`, which says where each entry has its value, holds only entries.
    pub unsafe fn multiply(
        &self,
        values: Input,
        order: Option<Input>,
        x: Input,
        n: usize,
    ) -> Result<CudaStorage> {
        let (gpu, nnz) = (Gpu::new(&self.device)?, self.places.nnz);
        let (float, heads) = (x.all_values(&gpu)?.float, values.count() / nnz);
        let (values, x) = (
            values.values(&gpu, float, heads * nnz)?,
            x.values(&gpu, float, heads * self.places.dims.1 * n)?,
        );
        let order = optional(order, &gpu, DType::U32, nnz)?;
        // SAFETY: the caller's, and the sizes were just checked.
        gpu.finish(unsafe { self.places.multiply(&gpu, (values, order), x.at, (heads, n), 0) }?)
    }

    /// For each head and entry, its row of `left` times its column's row of `right`. Rows hold `n` values.
    pub fn sampled_product(&self, left: Input, right: Input, n: usize) -> Result<CudaStorage> {
        let (gpu, (rows, cols)) = (Gpu::new(&self.device)?, self.places.dims);
        let (float, heads) = (left.all_values(&gpu)?.float, left.count() / (rows * n));
        let (left, right) = (
            left.values(&gpu, float, heads * rows * n)?,
            right.values(&gpu, float, heads * cols * n)?,
        );
        // SAFETY: both were just checked.
        gpu.finish(unsafe { self.places.sampled_product(&gpu, left, right.at, (heads, n)) }?)
    }

    /// For `[heads][entries]` values. Only `SoftmaxGradient` reads the pulls.
    pub fn map_rows(
        &self,
        function: RowFunction,
        values: Input,
        pulls: Input,
    ) -> Result<CudaStorage> {
        let (gpu, heads) = (Gpu::new(&self.device)?, values.count() / self.places.nnz);
        let float = values.all_values(&gpu)?.float;
        let [values, pulls] =
            [values, pulls].map(|input| input.values(&gpu, float, heads * self.places.nnz));
        let pulls = if function == RowFunction::SoftmaxGradient { pulls?.at } else { 0 };
        // SAFETY: both were just checked.
        gpu.finish(unsafe { self.places.map_rows(&gpu, function, values?, pulls, heads) }?)
    }
}
