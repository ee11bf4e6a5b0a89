//! Dense f32 algebra: by faer on the host, and by a matrix's own products on other devices.

use super::dense::{Dense, Fallible};
use crate::error::{Result, fail, filled};
use faer::linalg::matmul::{matmul, triangular};
use faer::linalg::triangular_inverse::invert_lower_triangular;
use faer::{Accum, MatMut, MatRef, Par, Side};

/// Larger matrices on a GPU are halved there until their parts are no larger than this.
const MOST_ON_HOST: usize = 1024;

/// Row-major values that start as zeros and are then filled.
fn built((rows, cols): (usize, usize), fill: impl FnOnce(MatMut<f32>)) -> Result<Vec<f32>> {
    let mut values = filled(0f32, rows * cols)?;
    fill(MatMut::from_row_major_slice_mut(&mut values, rows, cols));
    Ok(values)
}

/// Row-major.
pub fn multiplied(left: MatRef<f32>, right: MatRef<f32>) -> Result<Vec<f32>> {
    built((left.nrows(), right.ncols()), |result| {
        matmul(result, Accum::Replace, left, right, 1.0, Par::rayon(0))
    })
}

/// `xᵀ x`.
pub fn gram<M: Dense>(x: &M) -> Fallible<M> {
    use triangular::BlockStructure::{Rectangular as Whole, TriangularLower as Half};
    if !x.is_on_host() {
        return x.transposed()?.product(x);
    }
    let size = x.size().1;
    let fill = |x: MatRef<f32>, mut result: MatMut<f32>| {
        let (into, threads) = (result.as_mut(), Par::rayon(0));
        triangular::matmul(
            into,
            Half,
            Accum::Replace,
            x.transpose(),
            Whole,
            x,
            Whole,
            1.0,
            threads,
        );
        for row in 0..size {
            (0..row).for_each(|column| result[(column, row)] = result[(row, column)]);
        }
    };
    x.beside(x.with_matrix(|x| Ok(built((size, size), |result| fill(x, result))?))?, (size, size))
}

/// The eigenvalues of a symmetric matrix as one row, in rising order, and their vectors as columns.
pub fn eigenvectors<M: Dense>(matrix: &M) -> Fallible<M, (M, M)> {
    let size = matrix.size().0;
    let found = matrix.with_matrix(|square| Ok(square.self_adjoint_eigen(Side::Lower)))?;
    let Ok(found) = found else {
        fail!("the products of the inputs or the weights overflow f32: expected values below 1e15")
    };
    let values = matrix.beside(found.S().column_vector().iter().copied().collect(), (1, size))?;
    let vectors = built((size, size), |mut vectors| vectors.copy_from(found.U()))?;
    Ok((values, matrix.beside(vectors, (size, size))?))
}

/// The upper triangular `U` with `Uᵀ U = (gram + damping I)⁻¹`. Where rounding has left the matrix
/// short of positive definite, the damping grows until it is.
pub fn inverse_root<M: Dense>(gram: &M, damping: f64) -> Fallible<M> {
    for attempt in 0..12 {
        if let Some(root) = try_inverse_root(&gram.damped(damping * 4f64.powi(attempt))?)? {
            return Ok(root);
        }
    }
    fail!("the sample inputs' products overflow f32: expected inputs below 1e15");
}

fn try_inverse_root<M: Dense>(matrix: &M) -> Fallible<M, Option<M>> {
    let size = matrix.size().0;
    if matrix.is_on_host() || size <= MOST_ON_HOST {
        // With both axes reversed, the inverse of the lower Cholesky factor is the root.
        let factors = matrix.with_values(|values| {
            let square = MatRef::from_row_major_slice(values, size, size);
            Ok(square.reverse_rows_and_cols().llt(Side::Lower))
        })?;
        let Ok(factors) = factors else { return Ok(None) };
        let mut inverse = faer::Mat::zeros(size, size);
        invert_lower_triangular(inverse.as_mut(), factors.L(), Par::rayon(0));
        let root = built((size, size), |mut root| root.copy_from(inverse.reverse_rows_and_cols()))?;
        return matrix.beside(root, (size, size)).map(Some);
    }
    let half = size / 2;
    let Some(lower) = try_inverse_root(&matrix.part(half..size, half..size)?)? else {
        return Ok(None);
    };
    let coupling = matrix.part(0..half, half..size)?.product(&lower.transposed()?)?;
    let remainder =
        matrix.part(0..half, 0..half)?.minus(&coupling.product(&coupling.transposed()?)?)?;
    let Some(upper) = try_inverse_root(&remainder)? else { return Ok(None) };
    let corner = upper.product(&coupling)?.product(&lower)?.scaled(-1.0)?;
    let zeros = matrix.zeros_beside((size - half, half))?;
    M::joined(&[M::joined(&[upper, corner], 1)?, M::joined(&[zeros, lower], 1)?], 0).map(Some)
}

/// On the host. All frameworks add in this one order, so that their fits are the same to the bit.
pub fn sums<M: Dense>(matrix: &M, axis: usize) -> Fallible<M> {
    const LANES: usize = 32;
    let (rows, cols) = matrix.size();
    if rows * cols == 0 {
        return matrix.zeros_beside(if axis == 1 { (rows, 1) } else { (1, cols) });
    }
    let add_rows = |values: &[f32], sums: &mut [f32]| {
        for row in values.chunks(sums.len()) {
            sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
        }
    };
    let of_row = |row: &[f32]| {
        let mut lanes = [0f32; LANES];
        add_rows(row, &mut lanes);
        lanes.iter().sum()
    };
    matrix.with_values(|values| {
        if axis == 1 {
            return matrix.beside(values.chunks(cols).map(of_row).collect(), (rows, 1));
        }
        let mut sums = vec![0.0; cols];
        add_rows(values, &mut sums);
        matrix.beside(sums, (1, cols))
    })
}

/// The sum of all elements, taken a row at a time so that f32 loses little.
pub fn total<M: Dense>(matrix: &M) -> Fallible<M, f64> {
    Ok(matrix.sums(1)?.listed()?.into_iter().map(f64::from).sum())
}

/// A sum of matrices that starts empty.
#[derive(Debug, Clone)]
pub struct Sum<M>(pub Option<M>);

impl<M> Default for Sum<M> {
    fn default() -> Self {
        Self(None)
    }
}

impl<M: Dense> Sum<M> {
    pub fn add(&mut self, term: M) -> Fallible<M, ()> {
        self.0 = Some(self.0.as_ref().map_or(Ok(term.clone()), |sum| sum.plus(&term))?);
        Ok(())
    }
}
