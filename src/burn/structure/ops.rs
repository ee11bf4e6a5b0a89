//! What each backend provides for a structure. No size is zero, and all tensors share a dtype.

use crate::burn::entries::Entries;
use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, backend_extension};
use burn::tensor::Shape;

#[backend_extension(Flex, Cube, Fusion, Autodiff)]
pub trait StructureOps: Backend {
    /// `[heads, nnz]` and `[heads, cols, n]` to `[heads, rows, n]`, or the other way if `is_transposed`.
    #[fusion(dtype = x, shape = product_shape(x, entries, *is_transposed))]
    fn rows_product(
        values: FloatTensor<Self>,
        x: FloatTensor<Self>,
        entries: Entries,
        is_transposed: bool,
    ) -> FloatTensor<Self>;

    /// `[heads, rows, n]` and `[heads, cols, n]` to `[heads, nnz]`.
    #[fusion(dtype = left, shape = Shape::new([left[0], entries.nnz()]))]
    fn rows_sampled(
        left: FloatTensor<Self>,
        right: FloatTensor<Self>,
        entries: Entries,
    ) -> FloatTensor<Self>;

    /// `[heads, nnz]` to the same.
    #[fusion(dtype = values, shape = Shape::new([values[0], entries.nnz()]))]
    fn rows_softmax(values: FloatTensor<Self>, entries: Entries) -> FloatTensor<Self>;

    /// The gradient of the scores, from their softmax and the gradient of that.
    #[fusion(dtype = shares, shape = Shape::new([shares[0], entries.nnz()]))]
    fn rows_softmax_gradient(
        shares: FloatTensor<Self>,
        pulls: FloatTensor<Self>,
        entries: Entries,
    ) -> FloatTensor<Self> {
        let _ = (shares, pulls, entries);
        unreachable!("only the backward pass calls this, and on the inner backend")
    }
}

pub fn product_shape(x: &Shape, entries: &Entries, is_transposed: bool) -> Shape {
    let (rows, cols) = entries.dims();
    Shape::new([x[0], if is_transposed { cols } else { rows }, x[2]])
}
