//! Sparse algebra: where a matrix has its entries, apart from their values.

mod autodiff;
mod cube;
mod flex;
mod kernels;
mod ops;

use super::entries::Entries;
use super::host::{check_backend, float, from_words};
use crate::error::{Result, ensure};
use crate::format::{Edges, MAX_ENTRIES, entry_rows};
use burn::backend::Dispatch;
use burn::tensor::{DType, Device, Int, Tensor};
use ops::StructureOps;

/// The places of a sparse matrix's entries, such as a graph's edges.
///
/// Their values are a plain tensor of `[nnz]` or `[heads, nnz]`, row by row and from left to right. Every call passes
/// gradients to each of its tensors. Clones share their memory.
///
/// ```
/// use burn::prelude::*;
/// use candle_sparse::burn::Structure;
///
/// let device = Device::flex();
/// let (graph, _) = Structure::from_edges((2, 3), &[0, 0, 1], &[0, 2, 1], &device)?;
/// let weights = graph.softmax(Tensor::<1>::from_floats([5., 5., -1.], &device))?;
/// let y = graph.matmul(weights, Tensor::<2>::from_floats([[2.], [7.], [4.]], &device))?;
/// assert_eq!(Vec::from_iter(y.into_data().iter::<f32>()), [3., 7.]);
/// # Ok::<(), candle_sparse::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Structure {
    entries: Entries,
    device: Device,
}

impl Structure {
    /// From edges in any order. It also says which entry each edge became, as `[edges]`. Repeated edges share one.
    ///
    /// # Errors
    /// If the lists differ in length, an id lies outside the matrix, or the backend is neither Flex nor CubeCL's.
    pub fn from_edges(
        dims: (usize, usize),
        row_ids: &[u32],
        col_ids: &[u32],
        device: &Device,
    ) -> Result<(Self, Tensor<1, Int>)> {
        check_backend(device)?;
        let Edges { starts, columns, entries } = Edges::new(dims, row_ids, col_ids)?;
        let structure =
            Self { entries: Entries::from_rows(dims.1, starts, columns), device: device.clone() };
        let entries = structure.upload(entries);
        Ok((structure, entries))
    }

    /// Rows and columns.
    pub fn dims(&self) -> (usize, usize) {
        self.entries.dims()
    }

    /// How many entries it has.
    pub fn nnz(&self) -> usize {
        self.entries.nnz()
    }

    /// The row of each entry, `[nnz]`.
    pub fn row_ids(&self) -> Tensor<1, Int> {
        self.upload(entry_rows(&self.entries.arrays(false).starts).collect())
    }

    /// The column of each entry, `[nnz]`.
    pub fn col_ids(&self) -> Tensor<1, Int> {
        self.upload(self.entries.arrays(false).columns)
    }

    /// The matrix of these values times a dense one.
    ///
    /// # Shapes
    /// `[nnz] × [cols, n]` gives `[rows, n]`, and `[heads, nnz] × [heads, cols, n]` gives `[heads, rows, n]`.
    /// Heads may also share values of `[nnz]`.
    ///
    /// # Errors
    /// If the shapes, devices or types differ, or the type is not f32, f16 or bf16.
    pub fn matmul<const V: usize, const D: usize>(
        &self,
        values: Tensor<V>,
        x: Tensor<D>,
    ) -> Result<Tensor<D>> {
        let ((rows, cols), value_heads) = (self.dims(), self.check_values(&values)?);
        let [heads, _, n] = self.check_dense("a dense operand", &x, cols, values.dtype())?;
        ensure!(
            V == 1 || (D == 3 && heads == value_heads),
            "operands of shapes {:?} and {:?}: expected as many heads in both",
            values.dims(),
            x.dims()
        );
        let mut shape = x.dims();
        shape[D - 2] = rows;
        if count_of(&shape)? == 0 || self.nnz() == 0 {
            return Ok(self.zeros(shape, values, x));
        }
        let values =
            values.reshape([value_heads, self.nnz()]).expand([heads, self.nnz()]).into_dispatch();
        let y = Dispatch::rows_product(
            values,
            x.reshape([heads, cols, n]).into_dispatch(),
            self.entries.clone(),
            false,
        );
        Ok(Tensor::<3>::from_dispatch(y).reshape(shape))
    }

    /// `a[i] · b[j]` at each entry `(i, j)`.
    ///
    /// # Shapes
    /// `[rows, k]` and `[cols, k]` give `[nnz]`. With heads before both, the result is `[heads, nnz]`.
    ///
    /// # Errors
    /// As for [`matmul`](Self::matmul), and if the result's rank is not one less than the operands'.
    pub fn sampled<const D: usize, const V: usize>(
        &self,
        a: Tensor<D>,
        b: Tensor<D>,
    ) -> Result<Tensor<V>> {
        let left = self.check_dense("a left operand", &a, self.dims().0, a.dtype())?;
        let right = self.check_dense("a right operand", &b, self.dims().1, a.dtype())?;
        ensure!(
            (left[0], left[2]) == (right[0], right[2]),
            "operands of shapes {:?} and {:?}: expected one width, and as many heads in both",
            a.dims(),
            b.dims()
        );
        ensure!(V + 1 == D, "a result of rank {V}: expected {}", D - 1);
        let mut shape = [left[0]; V];
        shape[V - 1] = self.nnz();
        if count_of(&shape)? == 0 || left[2] == 0 {
            return Ok(self.zeros(shape, a, b));
        }
        let sums = Dispatch::rows_sampled(
            a.reshape(left).into_dispatch(),
            b.reshape(right).into_dispatch(),
            self.entries.clone(),
        );
        Ok(Tensor::<2>::from_dispatch(sums).reshape(shape))
    }

    /// The softmax over each row's entries.
    ///
    /// # Shapes
    /// `[nnz]` or `[heads, nnz]` gives the same.
    ///
    /// # Errors
    /// As for [`matmul`](Self::matmul).
    pub fn softmax<const V: usize>(&self, values: Tensor<V>) -> Result<Tensor<V>> {
        let (heads, shape) = (self.check_values(&values)?, values.dims());
        if count_of(&shape)? == 0 {
            return Ok(values);
        }
        let shares = Dispatch::rows_softmax(
            values.reshape([heads, self.nnz()]).into_dispatch(),
            self.entries.clone(),
        );
        Ok(Tensor::<2>::from_dispatch(shares).reshape(shape))
    }

    fn upload(&self, ids: Vec<u32>) -> Tensor<1, Int> {
        let shape = [ids.len()];
        from_words(bytemuck::cast_vec(ids), shape, &self.device)
    }

    /// A result that nothing adds to. Operands that have elements get a gradient of zeros from it.
    fn zeros<const A: usize, const B: usize, const D: usize>(
        &self,
        shape: [usize; D],
        a: Tensor<A>,
        b: Tensor<B>,
    ) -> Tensor<D> {
        let (count, kind) = (shape.iter().product(), (&b.device(), b.dtype()));
        if count == 0 {
            return Tensor::zeros(shape, kind);
        }
        let sums =
            [(!a.dims().contains(&0)).then(|| a.sum()), (!b.dims().contains(&0)).then(|| b.sum())];
        let parts = std::iter::once(Tensor::zeros([count], kind)).chain(sums.into_iter().flatten());
        Tensor::cat(parts.collect(), 0).narrow(0, 0, count).reshape(shape)
    }

    /// Returns the heads.
    fn check_values<const V: usize>(&self, values: &Tensor<V>) -> Result<usize> {
        let (dims, nnz) = (values.dims(), self.nnz());
        ensure!(
            matches!(dims[..], [count] | [_, count] if count == nnz),
            "values of shape {dims:?}: expected [{nnz}] or [heads, {nnz}]"
        );
        self.check_operand("values", values, values.dtype())?;
        Ok(dims[..V - 1].iter().product())
    }

    /// Returns the shape with its heads.
    fn check_dense<const D: usize>(
        &self,
        what: &str,
        dense: &Tensor<D>,
        rows: usize,
        dtype: DType,
    ) -> Result<[usize; 3]> {
        let dims = dense.dims();
        ensure!(
            matches!(dims[..], [height, _] | [_, height, _] if height == rows),
            "{what} of shape {dims:?}: expected [{rows}, n] or [heads, {rows}, n]"
        );
        self.check_operand(what, dense, dtype)?;
        Ok([dims[..D - 2].iter().product(), rows, dims[D - 1]])
    }

    fn check_operand<const D: usize>(
        &self,
        what: &str,
        tensor: &Tensor<D>,
        dtype: DType,
    ) -> Result<()> {
        let (got, own) =
            (tensor.device().without_autodiff(), self.device.clone().without_autodiff());
        ensure!(got == own, "{what} on {got:?}: expected {own:?}");
        ensure!(
            tensor.dtype() == dtype,
            "{what} of dtype {}: expected {}",
            tensor.dtype().name(),
            dtype.name()
        );
        count_of(&tensor.dims())?;
        float(dtype).map(drop)
    }
}

/// The kernels index a tensor with 32 bits.
fn count_of(shape: &[usize]) -> Result<usize> {
    let count = shape.iter().fold(1usize, |count, &size| count.saturating_mul(size));
    ensure!(
        count <= MAX_ENTRIES,
        "a tensor of shape {shape:?}: expected at most {MAX_ENTRIES} elements"
    );
    Ok(count)
}
