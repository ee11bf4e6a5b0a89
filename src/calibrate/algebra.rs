//! Dense f32 algebra: faer on the CPU, and Candle's products on other devices.

use crate::error::fail;
pub use crate::ops::dense::product;
use crate::ops::dense::{build, with_matrix};
use candle_core::{DType, Result, Tensor};
use faer::linalg::matmul::triangular;
use faer::linalg::triangular_inverse::invert_lower_triangular;
use faer::{Accum, Par, Side};

/// Larger matrices on a GPU are halved there until their parts are no larger than this.
const MOST_ON_HOST: usize = 1024;

/// `xᵀ x`.
pub fn gram(x: &Tensor) -> Result<Tensor> {
    use triangular::BlockStructure::{Rectangular, TriangularLower};
    if !x.device().is_cpu() {
        return x.t()?.matmul(x);
    }
    with_matrix(x, |x| {
        build((x.ncols(), x.ncols()), |mut result| {
            let (half, whole) = (TriangularLower, Rectangular);
            triangular::matmul(
                result.as_mut(),
                half,
                Accum::Replace,
                x.transpose(),
                whole,
                x,
                whole,
                1.0,
                Par::rayon(0),
            );
            for row in 0..x.ncols() {
                (0..row).for_each(|column| result[(column, row)] = result[(row, column)]);
            }
        })
    })
}

/// `[1, size]`.
pub fn diagonal(square: &Tensor) -> Result<Tensor> {
    let order = Tensor::arange(0, square.dim(0)? as u32, square.device())?.unsqueeze(1)?;
    square.gather(&order, 1)?.reshape((1, ()))
}

pub fn damped(square: &Tensor, damping: f64) -> Result<Tensor> {
    let (size, device) = (square.dim(0)?, square.device());
    let order = Tensor::arange(0, size as u32, device)?.unsqueeze(1)?;
    square.scatter_add(&order, &Tensor::full(damping as f32, (size, 1), device)?.contiguous()?, 1)
}

/// The upper triangular `U` with `Uᵀ U = (gram + damping I)⁻¹`. Where rounding has left the matrix
/// short of positive definite, the damping grows until it is.
pub fn inverse_root(gram: &Tensor, damping: f64) -> Result<Tensor> {
    for attempt in 0..12 {
        if let Some(root) = try_inverse_root(&damped(gram, damping * 4f64.powi(attempt))?)? {
            return Ok(root);
        }
    }
    fail!("the sample inputs' products overflow f32: expected inputs below 1e15");
}

fn try_inverse_root(matrix: &Tensor) -> Result<Option<Tensor>> {
    let (size, device) = (matrix.dim(0)?, matrix.device());
    if device.is_cpu() || size <= MOST_ON_HOST {
        // With both axes reversed, the inverse of the lower Cholesky factor is the root.
        return with_matrix(&matrix.contiguous()?, |matrix| {
            let Ok(factors) = matrix.reverse_rows_and_cols().llt(Side::Lower) else {
                return Ok(None);
            };
            let mut inverse = faer::Mat::zeros(size, size);
            invert_lower_triangular(inverse.as_mut(), factors.L(), Par::rayon(0));
            build((size, size), |mut root| root.copy_from(inverse.reverse_rows_and_cols()))?
                .to_device(device)
                .map(Some)
        });
    }
    let (first, second) = (size / 2, size - size / 2);
    let part = |row, rows, column, cols| {
        matrix.narrow(0, row, rows)?.narrow(1, column, cols)?.contiguous()
    };
    let Some(lower) = try_inverse_root(&part(first, second, first, second)?)? else {
        return Ok(None);
    };
    let coupling = part(0, first, first, second)?.matmul(&lower.t()?)?;
    let remainder = (part(0, first, 0, first)? - coupling.matmul(&coupling.t()?)?)?;
    let Some(upper) = try_inverse_root(&remainder)? else { return Ok(None) };
    let corner = upper.matmul(&coupling)?.matmul(&lower)?.neg()?;
    let zeros = Tensor::zeros((second, first), DType::F32, device)?;
    Tensor::cat(&[Tensor::cat(&[upper, corner], 1)?, Tensor::cat(&[zeros, lower], 1)?], 0).map(Some)
}

/// The sum of all elements, taken a row at a time so that f32 loses little.
pub fn total(matrix: &Tensor) -> Result<f64> {
    Ok(matrix.sum(1)?.to_vec1::<f32>()?.into_iter().map(f64::from).sum())
}

/// A sum of matrices that starts empty.
#[derive(Debug, Clone, Default)]
pub struct Sum(pub Option<Tensor>);

impl Sum {
    pub fn add(&mut self, term: Tensor) -> Result<()> {
        self.0 = Some(self.0.as_ref().map_or(Ok(term.clone()), |sum| sum + &term)?);
        Ok(())
    }
}
