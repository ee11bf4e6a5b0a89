//! Dense 16-bit weights times f32 inputs on the CPU, without an f32 copy of the weights.

use super::storage::{floats, span};
use crate::cpu::multiply_dense;
use crate::error::fail;
use candle_core::{CpuStorage, CustomOp2, DType, Layout, Result, Shape, Tensor};

/// For more tokens, arithmetic binds and not memory.
const MOST_STREAMED_TOKENS: usize = 6;
/// How many weights are widened at a time for those.
const PIECE: usize = 1 << 21;

struct Widening;

impl CustomOp2 for Widening {
    fn name(&self) -> &'static str {
        "widening-matmul"
    }

    fn cpu_fwd(
        &self,
        x: &CpuStorage,
        x_layout: &Layout,
        weight: &CpuStorage,
        layout: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let ((rows, cols), x) = (layout.shape().dims2()?, floats(x, x_layout)?);
        let y = match weight {
            CpuStorage::F16(weights) => multiply_dense(&weights[span(layout)?], &x, cols),
            CpuStorage::BF16(weights) => multiply_dense(&weights[span(layout)?], &x, cols),
            _ => fail!("weights of another type: expected f16 or bf16"),
        };
        Ok((CpuStorage::F32(y), (x.len() / cols, rows).into()))
    }
}

/// `[tokens, cols]` in f32 times the transpose of `[rows, cols]`. No size is zero.
pub fn multiply(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    let (rows, cols) = weight.dims2()?;
    if x.dim(0)? <= MOST_STREAMED_TOKENS && !x.track_op() && !weight.track_op() {
        return x.contiguous()?.apply_op2_no_bwd(weight, &Widening);
    }
    let height = PIECE.div_ceil(cols);
    let piece = |first: usize| {
        x.matmul(&weight.narrow(0, first, height.min(rows - first))?.to_dtype(DType::F32)?.t()?)
    };
    Tensor::cat(&(0..rows).step_by(height).map(piece).collect::<Result<Vec<_>>>()?, 1)
}
