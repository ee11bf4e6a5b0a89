//! The largest entries of each token.

use super::host::{check_backend, float};
use super::ops::SparseOps;
use crate::error::{Result, ensure};
use crate::format::check_selection;
use crate::pattern::kept_by_ratio;
use burn::backend::Dispatch;
use burn::tensor::{DType, IndexingUpdateOp, Int, Tensor};

/// The same number of entries from each token of a tensor, with their indices.
///
/// Tokens lie along the last dimension. NaN ranks highest, ties go to the lower index, and indices
/// rise within a token. Gradients reach the kept entries.
#[derive(Debug, Clone)]
pub struct SparseActivations<const D: usize> {
    values: Tensor<D>,
    indices: Tensor<D, Int>,
    dims: [usize; D],
}

impl<const D: usize> SparseActivations<D> {
    /// The `k` entries of the largest magnitude in each token.
    ///
    /// # Shapes
    /// `x` is `[.., width]`, and the kept values are `[.., k]`.
    ///
    /// # Errors
    /// If `k` is above the width, or `x` is not f32, f16 or bf16.
    pub fn top_k(x: Tensor<D>, k: usize) -> Result<Self> {
        Self::select(x, k, false)
    }

    /// As [`top_k`](Self::top_k), but the `k` highest values, as a sparse autoencoder takes them.
    pub fn top_k_signed(x: Tensor<D>, k: usize) -> Result<Self> {
        Self::select(x, k, true)
    }

    /// [`top_k`](Self::top_k) of a share of the width, rounded half up, and at least one entry for
    /// a ratio above 0.
    ///
    /// # Errors
    /// Also if the ratio is not between 0 and 1.
    pub fn keep_ratio(x: Tensor<D>, ratio: f64) -> Result<Self> {
        let k = kept_by_ratio(check_selection(&x.dims(), 0)?.1, ratio)?;
        Self::top_k(x, k)
    }

    fn select(x: Tensor<D>, k: usize, is_signed: bool) -> Result<Self> {
        let (dims, device) = (x.dims(), x.device());
        let (tokens, width) = check_selection(&dims, k)?;
        float(x.dtype())?;
        check_backend(&device)?;
        let mut shape = dims;
        shape[D - 1] = k;
        if tokens * k == 0 {
            let values = Tensor::zeros(shape, (&device, x.dtype()));
            return Ok(Self { values, indices: Tensor::zeros(shape, (&device, DType::I32)), dims });
        }
        let indices = Dispatch::top_k_indices(
            x.clone().reshape([tokens, width]).into_dispatch(),
            k,
            is_signed,
        );
        let indices = Tensor::<2, Int>::from_dispatch(indices).reshape(shape);
        Ok(Self { values: x.gather(D - 1, indices.clone()), indices, dims })
    }

    /// The kept values, `[.., k]`.
    pub fn values(&self) -> Tensor<D> {
        self.values.clone()
    }

    /// Their indices, `[.., k]` in i32.
    pub fn indices(&self) -> Tensor<D, Int> {
        self.indices.clone()
    }

    /// The tensor with zeros in place of what was dropped.
    pub fn to_dense(&self) -> Tensor<D> {
        let zeros = Tensor::zeros(self.dims, (&self.values.device(), self.values.dtype()));
        match self.values.shape().num_elements() {
            0 => zeros,
            _ => zeros.scatter(D - 1, self.indices(), self.values(), IndexingUpdateOp::Add),
        }
    }

    /// The product with a dense matrix. Gradients reach the values and the matrix.
    ///
    /// # Shapes
    /// `[.., features] × [features, outputs]` gives `[.., outputs]`.
    ///
    /// # Errors
    /// If the matrix has another height, device or dtype.
    pub fn matmul(&self, matrix: Tensor<2>) -> Result<Tensor<D>> {
        let ([height, outputs], width, k) =
            (matrix.dims(), self.dims[D - 1], self.values.dims()[D - 1]);
        let (got, own) =
            ((matrix.device(), matrix.dtype()), (self.values.device(), self.values.dtype()));
        ensure!(
            height == width,
            "a matrix of shape [{height}, {outputs}]: expected [{width}, outputs]"
        );
        ensure!(got == own, "a matrix of {got:?}: expected {own:?}");
        let (entries, mut dims) = (self.values.shape().num_elements(), self.dims);
        dims[D - 1] = outputs;
        if entries * outputs == 0 {
            return Ok(Tensor::zeros(dims, (&own.0, own.1)));
        }
        let tokens = entries / k;
        // Gathering copies a row for every entry, which pays only while that is less than the matrix.
        if entries >= width {
            return Ok(self.to_dense().reshape([tokens, width]).matmul(matrix).reshape(dims));
        }
        let rows =
            matrix.select(0, self.indices().reshape([entries])).reshape([tokens, k, outputs]);
        Ok(self.values().reshape([tokens, 1, k]).matmul(rows).reshape(dims))
    }
}
