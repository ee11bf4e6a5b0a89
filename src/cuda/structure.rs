//! Checked products with fixed places and values that come from a tensor.

use super::csr::Places;
use super::dense::{Operands, gemm};
use super::gpu::Gpu;
use super::input::Input;
use super::memory::Values;
use candle_core::cuda::WrapErr;
use candle_core::{CudaDevice, CudaStorage, Result};

pub struct Structure {
    device: CudaDevice,
    places: Places,
}

impl Structure {
    /// The arrays are those of a `format::Csr`.
    pub fn upload(
        device: &CudaDevice,
        cols: usize,
        starts: &[u32],
        columns: &[u32],
    ) -> Result<Self> {
        let gpu = Gpu::new(device)?;
        let places = Places::upload(&gpu, cols, starts, columns)?;
        // Another thread's stream may be the next to read them.
        gpu.stream.synchronize().w()?;
        Ok(Self { device: device.clone(), places })
    }

    pub fn arrays(&self) -> Result<(Vec<u32>, Vec<u32>)> {
        self.places.arrays(&Gpu::new(&self.device)?)
    }

    /// `[cols][n]` to `[rows][n]`.
    pub fn multiply(&self, values: Input, x: Input, n: usize) -> Result<CudaStorage> {
        let (gpu, (rows, cols)) = (Gpu::new(&self.device)?, self.places.dims);
        let float = x.all_values(&gpu)?.float;
        let (values, x) =
            (values.values(&gpu, float, self.places.nnz)?, x.values(&gpu, float, cols * n)?);
        // A pruned layer is full enough that tensor cores beat rows of indices on many tokens.
        if n < 16 || self.places.nnz < rows * cols / 32 {
            // SAFETY: both were just checked.
            return gpu.finish(unsafe { self.places.multiply(&gpu, values, x.at, n, 0) }?);
        }
        let y = gpu.output(float, rows * n)?;
        // SAFETY: as above. To cuBLAS, x is the weights and the expanded matrix holds the tokens.
        unsafe {
            let dense = self.places.expand(&gpu, values)?;
            let io = Operands {
                input_scales: 0,
                x: dense.at,
                bias: 0,
                y: y.at,
                tokens: rows as u32,
                stride: cols as u32,
            };
            gemm(&gpu, (Values { at: x.at, float }, false), (n, cols), &io)?;
        }
        gpu.finish(y)
    }

    /// For each entry, its row of `left` times its column's row of `right`. Rows hold `n` values.
    pub fn sampled_product(&self, left: Input, right: Input, n: usize) -> Result<CudaStorage> {
        let (gpu, (rows, cols)) = (Gpu::new(&self.device)?, self.places.dims);
        let float = left.all_values(&gpu)?.float;
        let (left, right) =
            (left.values(&gpu, float, rows * n)?, right.values(&gpu, float, cols * n)?);
        // SAFETY: both were just checked.
        gpu.finish(unsafe { self.places.sampled_product(&gpu, left, right.at, n) }?)
    }
}
