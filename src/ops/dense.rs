//! Dense products, by faer on the CPU, which uses AVX-512 where Candle does not.

use super::storage::with_floats;
use candle_core::{Device, Result, Tensor};
use faer::MatRef;

pub fn with_matrix<R>(tensor: &Tensor, using: impl FnOnce(MatRef<f32>) -> Result<R>) -> Result<R> {
    let (rows, cols) = tensor.dims2()?;
    match tensor.is_contiguous() {
        true => {
            with_floats(tensor, |values| using(MatRef::from_row_major_slice(values, rows, cols)))
        }
        false => with_floats(&tensor.t()?, |values| {
            using(MatRef::from_column_major_slice(values, rows, cols))
        }),
    }
}

/// Of two matrices, or of each pair in two stacks, in the type of `left`. No gradient passes through it.
pub fn product(left: &Tensor, right: &Tensor) -> Result<Tensor> {
    if !left.device().is_cpu() {
        return left.detach().matmul(&right.detach());
    }
    if left.rank() == 3 {
        let each = (0..left.dim(0)?).map(|index| product(&left.get(index)?, &right.get(index)?));
        return Tensor::stack(&each.collect::<Result<Vec<_>>>()?, 0);
    }
    let values = with_matrix(left, |left| {
        with_matrix(right, |right| Ok(crate::fit::multiplied(left, right)?))
    })?;
    Tensor::from_vec(values, (left.dim(0)?, right.dim(1)?), &Device::Cpu)?.to_dtype(left.dtype())
}

/// `[.., size]` as `[rows, size]`, with no gradient.
pub fn as_rows(x: &Tensor) -> Result<Tensor> {
    x.detach().reshape(((), x.dim(candle_core::D::Minus1)?))
}

/// `x × gain`, with no pass over `x` for a gain of one.
pub fn with_gain(x: &Tensor, gain: f64) -> Result<Tensor> {
    if gain == 1.0 { Ok(x.clone()) } else { x * gain }
}
