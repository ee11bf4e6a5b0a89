//! `Tensor::contiguous` for transposes, which Candle copies one value at a time.

use super::fused::lent::could_have_kernels;
use super::storage::{contiguous, upload, with_floats};
use candle_core::{Result, Tensor};

/// The tensor in row-major order. No gradient passes through it.
pub fn row_major(tensor: &Tensor) -> Result<Tensor> {
    let (tensor, rank) = (tensor.detach(), tensor.rank());
    if tensor.is_contiguous() || !could_have_kernels(&tensor, []) {
        return contiguous(&tensor);
    }
    // It may be a stack of transposes, whose rows and columns are each several dimensions.
    for (first, middle) in
        (0..rank).flat_map(|first| (first + 1..rank).map(move |middle| (first, middle)))
    {
        let source =
            tensor.permute(Vec::from_iter((0..first).chain(middle..rank).chain(first..middle)))?;
        if !source.is_contiguous() {
            continue;
        }
        let dims = (
            tensor.dims()[middle..].iter().product(),
            tensor.dims()[first..middle].iter().product(),
        );
        #[cfg(feature = "cuda")]
        if source.device().is_cuda() {
            super::fused::lent::inputs!(source;);
            return Ok(super::fused::lent::cuda_like(
                crate::cuda::convolution::transposed(source, dims)?,
                &tensor,
            ));
        }
        let values = with_floats(&source, |values| Ok(crate::cpu::transposed(values, dims)?))?;
        return upload(values, tensor.shape(), tensor.dtype(), tensor.device());
    }
    tensor.contiguous()
}
