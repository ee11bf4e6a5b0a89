//! Dense weights, held for good or expanded for one product, and cuBLAS on them.

use super::gpu::{Gpu, shared_layout};
use super::memory::{Buffer, Values, aligned_stride};
use crate::element::Float;
use candle_core::Result;
use candle_core::cuda::WrapErr;
use cudarc::cublas::{result::gemm_ex, sys};
use std::ffi::c_void;

/// `y = x Wᵀ + bias`, as `kernels/tiles/tile.cuh` has it.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct Operands {
    pub x: u64,
    /// Or 0.
    pub bias: u64,
    pub y: u64,
    pub tokens: u32,
    pub stride: u32,
    /// Or 0. Only a layout by input and a plan that `scales_inputs` take any.
    pub input_scales: u64,
}
shared_layout!(Operands, 40, x: 0, bias: 8, y: 16, tokens: 24, stride: 28, input_scales: 32);

/// Rows are padded with zeros to `stride`.
pub struct Dense {
    pub values: Buffer,
    pub float: Float,
    rows: usize,
    pub stride: usize,
}

impl Dense {
    /// Holds stale values.
    pub fn new(gpu: &Gpu, (rows, cols): (usize, usize), float: Float) -> Result<Self> {
        let stride = aligned_stride(cols, float);
        let values = gpu.buffer(rows * stride * float.bytes())?;
        Ok(Self { values, float, rows, stride })
    }

    pub fn values(&self) -> Values {
        Values { at: self.values.at, float: self.float }
    }

    /// # Safety
    /// The operands fit this matrix.
    pub unsafe fn multiply(&self, gpu: &Gpu, io: &Operands) -> Result<()> {
        // SAFETY: the caller's.
        unsafe { gemm(gpu, (self.values(), true), (self.rows, self.stride), io) }
    }
}

/// Multiplies by weights that lie `[outputs][inputs]` if `is_output_major`, else the other way.
/// Candle's own call may be set to round f32 to TF32.
///
/// # Safety
/// The operands fit the weights.
pub unsafe fn gemm(
    gpu: &Gpu,
    (weights, is_output_major): (Values, bool),
    (outputs, inputs): (usize, usize),
    io: &Operands,
) -> Result<()> {
    use sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
    if io.bias != 0 {
        let bias = Values { at: io.bias, float: weights.float };
        // SAFETY: the bias is one row of y.
        unsafe { gpu.copy_rows((bias, 0), (io.y, outputs), (io.tokens as usize, outputs)) }?;
    }
    let kind = match weights.float {
        Float::F32 => sys::cudaDataType_t::CUDA_R_32F,
        Float::F16 => sys::cudaDataType_t::CUDA_R_16F,
        Float::BF16 => sys::cudaDataType_t::CUDA_R_16BF,
    };
    let (turn, lead) = if is_output_major { (CUBLAS_OP_T, inputs) } else { (CUBLAS_OP_N, outputs) };
    let (alpha, beta) = (1f32, f32::from(io.bias != 0));
    gpu.stream.context().bind_to_thread().w()?;
    // SAFETY: the caller's.
    #[rustfmt::skip]
    let status = unsafe {
        gemm_ex(
            *gpu.device.cublas_handle().handle(), turn, CUBLAS_OP_N,
            outputs as i32, io.tokens as i32, inputs as i32, (&raw const alpha).cast(),
            weights.at as *const c_void, kind, lead as i32,
            io.x as *const c_void, kind, io.stride as i32, (&raw const beta).cast(),
            io.y as *mut c_void, kind, outputs as i32,
            sys::cublasComputeType_t::CUBLAS_COMPUTE_32F, sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
        )
    };
    status.w()
}
