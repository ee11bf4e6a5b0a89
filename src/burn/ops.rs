//! The operations that each backend provides. No size is zero, and all tensors share a dtype.

use super::entries::Entries;
use super::masked_kernel::Form;
use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Backend, Dispatch, backend_extension};
use burn::tensor::{DType, Shape, Tensor};

#[backend_extension(Flex, Cube, Fusion, Autodiff)]
pub trait SparseOps: Backend {
    /// `[tokens, inputs]` to `[tokens, outputs]`, or the other way if `is_transposed`. There may be
    /// more values than places.
    #[fusion(dtype = x, shape = product_shape(x, entries, *is_transposed))]
    fn sparse_product(
        x: FloatTensor<Self>,
        values: FloatTensor<Self>,
        entries: Entries,
        is_transposed: bool,
    ) -> FloatTensor<Self>;

    /// `[tokens, inputs]` to `[tokens, outputs]`, for the words of a packed matrix. Only CubeCL has it.
    #[fusion(dtype = x, shape = Shape::new([x[0], form.rows]))]
    fn masked_product(
        x: FloatTensor<Self>,
        places: IntTensor<Self>,
        values: IntTensor<Self>,
        scales: IntTensor<Self>,
        form: Form,
    ) -> FloatTensor<Self> {
        let _ = (x, places, values, scales, form);
        unreachable!("Flex has a layout of its own, and autodiff takes a list")
    }

    /// `[tokens, outputs]` and `[tokens, inputs]` to their product at each place, with zeros
    /// after those up to `[count]`.
    #[fusion(dtype = left, shape = Shape::new([*count]))]
    fn sampled_product(
        left: FloatTensor<Self>,
        right: FloatTensor<Self>,
        entries: Entries,
        count: usize,
    ) -> FloatTensor<Self>;

    /// `[tokens, width]` to the rising `[tokens, k]` indices of the entries that stay, in i32.
    #[fusion(dtype = { let _ = x; DType::I32 }, shape = Shape::new([x[0], *k]))]
    fn top_k_indices(x: FloatTensor<Self>, k: usize, is_signed: bool) -> IntTensor<Self>;
}

pub fn product_shape(x: &Shape, entries: &Entries, is_transposed: bool) -> Shape {
    let (outputs, inputs) = entries.dims();
    Shape::new([x[0], if is_transposed { inputs } else { outputs }])
}

/// `[tokens, inputs]` to `[tokens, outputs]`, with gradients to both operands.
pub fn listed_product(x: Tensor<2>, values: Tensor<1>, entries: Entries) -> Tensor<2> {
    let values = values.cast(x.dtype()).into_dispatch();
    Tensor::from_dispatch(Dispatch::sparse_product(x.into_dispatch(), values, entries, false))
}
