//! Dense products, by faer on the CPU, which uses AVX-512 where Candle does not.

use super::storage::with_floats;
use candle_core::{Device, Result, Tensor};
use faer::linalg::matmul::matmul;
use faer::{Accum, MatMut, MatRef, Par};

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

/// A matrix on the CPU that starts as zeros and is then filled.
pub fn build((rows, cols): (usize, usize), fill: impl FnOnce(MatMut<f32>)) -> Result<Tensor> {
    let mut values = crate::error::filled(0f32, rows * cols)?;
    fill(MatMut::from_row_major_slice_mut(&mut values, rows, cols));
    Tensor::from_vec(values, (rows, cols), &Device::Cpu)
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
    let result = with_matrix(left, |left| {
        with_matrix(right, |right| {
            build((left.nrows(), right.ncols()), |result| {
                matmul(result, Accum::Replace, left, right, 1.0, Par::rayon(0))
            })
        })
    });
    result?.to_dtype(left.dtype())
}

/// `[.., size]` as `[rows, size]`, with no gradient.
pub fn as_rows(x: &Tensor) -> Result<Tensor> {
    x.detach().reshape(((), x.dim(candle_core::D::Minus1)?))
}
