//! New sparse matrices from others: sums, products, selections and transposes. On CUDA their entries stay on the device.

use super::SparseMatrix;
use super::storage::place;
use crate::error::{ensure, fail};
use candle_core::{DType, Result, Tensor};

impl SparseMatrix {
    /// The product with another sparse matrix. Its values are exact, and sums that are zero are dropped.
    ///
    /// # Errors
    /// If the inner sizes, the devices or the types differ, or the result has 2³¹ entries or more, or does not fit in
    /// memory. The message then has its size.
    pub fn matmul_sparse(&self, other: &Self) -> Result<Self> {
        self.check_alike(other)?;
        ensure!(
            self.dims().1 == other.dims().0,
            "a matrix of {:?} times one of {:?}: expected equal inner sizes",
            self.dims(),
            other.dims()
        );
        #[cfg(feature = "cuda")]
        if let Some((own, other)) = self.gpu_rows()?.zip(other.gpu_rows()?) {
            return self.with_gpu_rows(own.product(&other, self.dtype().try_into()?)?);
        }
        self.with_rows(crate::cpu::sparse_product(&self.rows()?, &other.rows()?)?)
    }

    /// The sum with another sparse matrix. Its values are exact, and those that are zero are dropped.
    ///
    /// # Errors
    /// If the sizes, the devices or the types differ.
    pub fn add(&self, other: &Self) -> Result<Self> {
        self.check_alike(other)?;
        ensure!(
            self.dims() == other.dims(),
            "a matrix of {:?} plus one of {:?}: expected equal sizes",
            self.dims(),
            other.dims()
        );
        #[cfg(feature = "cuda")]
        if let Some((own, other)) = self.gpu_rows()?.zip(other.gpu_rows()?) {
            return self.with_gpu_rows(own.add(&other)?);
        }
        self.with_rows(self.rows()?.add(&other.rows()?)?)
    }

    /// The rows (`dim` 0) or columns (`dim` 1) at some ids, in their order. They may repeat. Its values are exact.
    ///
    /// # Errors
    /// Unless `ids` is a vector of whole numbers that lie inside the matrix.
    pub fn index_select(&self, ids: &Tensor, dim: usize) -> Result<Self> {
        let size = self.size_along("index_select", dim)?;
        ensure!(
            ids.rank() == 1 && ids.dtype().is_int(),
            "ids of shape {:?} in {}: expected a vector of whole numbers",
            ids.dims(),
            ids.dtype().as_str()
        );
        let ids = if ids.elem_count() == 0 {
            Vec::new()
        } else {
            ids.to_dtype(DType::I64)?.to_vec1::<i64>()?
        };
        if let Some(at) = ids.iter().position(|id| !(0..size as i64).contains(id)) {
            fail!("id {} at position {at}: expected one from 0 and below {size}", ids[at]);
        }
        let ids = Vec::from_iter(ids.into_iter().map(|id| id as u32));
        #[cfg(feature = "cuda")]
        if let Some(own) = self.gpu_rows()? {
            return self.with_gpu_rows(own.select(ids, dim, self.dtype().try_into()?)?);
        }
        self.with_rows(self.rows()?.select(&ids, dim)?)
    }

    /// `len` rows (`dim` 0) or columns (`dim` 1) from `start`, packed anew. Levels stay as they are,
    /// unless columns of int4 start off a multiple of 32: those become exact.
    ///
    /// # Errors
    /// If they are not all inside the matrix.
    pub fn narrow(&self, dim: usize, start: usize, len: usize) -> Result<Self> {
        let size = self.size_along("narrow", dim)?;
        ensure!(
            start <= size && len <= size - start,
            "narrow to {len} from {start} along dimension {dim}: expected a range within {size}"
        );
        let mut ranges = [0..self.dims().0, 0..self.dims().1];
        ranges[dim] = start..start + len;
        let [rows, cols] = ranges;
        if let Some(window) =
            self.to_rounded()?.map(|levels| levels.window(rows, cols)).transpose()?.flatten()
        {
            return Self::from_rounded(&window, self.dtype(), self.device());
        }
        #[cfg(feature = "cuda")]
        if let Some(own) = self.gpu_rows()? {
            let ids = (start as u32..(start + len) as u32).collect();
            return self.with_gpu_rows(own.select(ids, dim, self.dtype().try_into()?)?);
        }
        self.with_rows(self.rows()?.narrow(dim, start, len))
    }

    /// The transpose, packed anew. Its values are exact, since scales go by rows.
    pub fn t(&self) -> Result<Self> {
        if let Some(transpose) = self.transpose_at_hand() {
            return Ok(transpose.clone());
        }
        #[cfg(feature = "cuda")]
        if let Some(own) = self.gpu_rows()? {
            return self.with_gpu_rows(own.transposed()?);
        }
        self.with_rows(self.rows()?.transpose()?)
    }

    /// The values rounded to another type. Exact ones that become zero are dropped, and levels stay as they are.
    ///
    /// # Errors
    /// If `dtype` is not f32, f16 or bf16, or a value is too large for it.
    pub fn to_dtype(&self, dtype: DType) -> Result<Self> {
        if dtype == self.dtype() {
            return Ok(self.clone());
        }
        #[cfg(feature = "cuda")]
        if self.precision() == crate::Precision::Exact
            && let Some(own) = self.gpu_rows()?
        {
            return Self::from_gpu_rows(own.rounded(dtype.try_into()?)?, dtype, self.device());
        }
        self.repacked(dtype, self.device())
    }

    fn size_along(&self, call: &str, dim: usize) -> Result<usize> {
        ensure!(dim < 2, "{call} along dimension {dim}: expected 0 or 1");
        Ok([self.dims().0, self.dims().1][dim])
    }

    fn check_alike(&self, other: &Self) -> Result<()> {
        let (got, own) = (other.device(), self.device());
        ensure!(got.same_device(own), "a matrix on {}: expected {}", place(got), place(own));
        ensure!(
            other.dtype() == self.dtype(),
            "a matrix of dtype {}: expected {}",
            other.dtype().as_str(),
            self.dtype().as_str()
        );
        Ok(())
    }

    /// Its non-zeros, if it is on CUDA. Levels widen on the host.
    #[cfg(feature = "cuda")]
    pub(super) fn gpu_rows(&self) -> Result<Option<crate::cuda::Rows>> {
        match self.held() {
            super::held::Held::Cuda(matrix) if self.precision() == crate::Precision::Exact => {
                matrix.to_rows().map(Some)
            }
            super::held::Held::Cuda(_) => crate::cuda::Rows::upload(
                self.device().as_cuda_device()?,
                &self.rows()?,
                self.dtype().try_into()?,
            )
            .map(Some),
            _ => Ok(None),
        }
    }

    #[cfg(feature = "cuda")]
    fn with_gpu_rows(&self, rows: crate::cuda::Rows) -> Result<Self> {
        Self::from_gpu_rows(rows, self.dtype(), self.device())
    }
}
