//! Muon's direction (Jordan and others, 2024): a gradient with all its singular values near one.

use crate::ops::dense::product;
use candle_core::{DType, Result, Tensor};

/// Of the quintic that each of Newton and Schulz's iterations applies to the singular values.
const COEFFICIENTS: [f64; 3] = [3.4445, -4.775, 2.0315];
const ITERATIONS: usize = 5;

/// For each matrix of a stack in f32. The mean square of a result is about one over its longer side.
pub fn orthogonal(stack: &Tensor) -> Result<Tensor> {
    let ((_, rows, cols), [linear, cubic, quintic]) = (stack.dims3()?, COEFFICIENTS);
    let dtype = if stack.device().is_cpu() { DType::F32 } else { DType::BF16 };
    let norms = (stack.sqr()?.sum_keepdim(2)?.sum_keepdim(1)?.sqrt()? + 1e-30)?;
    let mut x = stack.broadcast_div(&norms)?.to_dtype(dtype)?;
    for _ in 0..ITERATIONS {
        // The square is taken along the shorter side.
        let square = if rows > cols { product(&x.t()?, &x) } else { product(&x, &x.t()?) }?;
        let factor = ((product(&square, &square)? * quintic)? + (square * cubic)?)?;
        x = (if rows > cols { product(&x, &factor) } else { product(&factor, &x) }?
            + (x * linear)?)?;
    }
    x.to_dtype(DType::F32)
}
