//! A tensor's memory, lent to a kernel as it lies.

use crate::cpu::rowwise::Rows;
use crate::element::Float;
use crate::error::fail;
use crate::format::row_stride;
use crate::ops::storage::tensor_of;
use candle_core::{CpuStorage, D, DType, Layout, Result, Storage, Tensor, WithDType};
use std::ops::Deref;

pub struct Lent<'a, S> {
    storage: S,
    pub layout: &'a Layout,
}

pub fn lend(tensor: &Tensor) -> Lent<'_, impl Deref<Target = Storage>> {
    let (storage, layout) = tensor.storage_and_layout();
    Lent { storage, layout }
}

impl<S: Deref<Target = Storage>> Lent<'_, S> {
    /// From its first element to the end of its storage.
    pub fn slice<T: WithDType>(&self) -> Result<&[T]> {
        let Storage::Cpu(storage) = &*self.storage else {
            fail!("a tensor on another device: expected cpu")
        };
        Ok(&storage.as_slice()?[self.layout.start_offset()..])
    }

    /// For a tensor from `in_rows`.
    pub fn rows(&self) -> Result<Rows<'_>> {
        let (width, stride) =
            (self.layout.dim(D::Minus1)?, row_stride(self.layout.dims(), self.layout.stride()));
        let Some(stride) = stride else {
            fail!("a kernel got {:?}: expected even rows", self.layout)
        };
        Ok(Rows {
            values: self.slice()?,
            count: self.layout.shape().elem_count() / width,
            width,
            stride,
        })
    }

    #[cfg(feature = "cuda")]
    pub fn reading(&self) -> Result<crate::cuda::Reading<'_>> {
        let Storage::Cuda(storage) = &*self.storage else {
            fail!("a tensor on another device: expected CUDA")
        };
        Ok(crate::cuda::Reading::of(storage, self.layout))
    }
}

/// Binds each name to the `Input` of its tensor, or with a `?` to that of an optional one.
#[cfg(feature = "cuda")]
macro_rules! inputs {
    ($($name:ident),* ; $($optional:ident?),*) => {
        $(
            let $name = $crate::ops::fused::lent::lend(&$name);
            let $name = $name.reading()?;
            let $name = $name.input();
        )*
        $(
            let $optional = $optional.as_ref().map(|tensor| $crate::ops::fused::lent::lend(tensor));
            let $optional = $optional.as_ref().map(|lent| lent.reading()).transpose()?;
            let $optional = $optional.as_ref().map(|reading| reading.input());
        )*
    };
}
#[cfg(feature = "cuda")]
pub(crate) use inputs;

/// As `could_have_kernels`, where none wants a gradient.
pub fn have_kernels<'a>(
    first: &Tensor,
    others: impl IntoIterator<Item = &'a Tensor> + Clone,
) -> bool {
    could_have_kernels(first, others.clone())
        && !first.track_op()
        && !others.into_iter().any(Tensor::track_op)
}

/// Whether kernels can take these, which are alike in device and type, and have elements.
pub fn could_have_kernels<'a>(
    first: &Tensor,
    others: impl IntoIterator<Item = &'a Tensor>,
) -> bool {
    let fits = |tensor: &Tensor| {
        tensor.dtype() == first.dtype()
            && tensor.device().same_device(first.device())
            && tensor.rank() > 0
            && tensor.elem_count() > 0
    };
    fits(first)
        && others.into_iter().all(fits)
        && Float::try_from(first.dtype()).is_ok()
        && !first.device().is_metal()
}

/// The tensor as its device's kernels take it: in even rows, and on the CPU in f32.
pub fn in_rows(tensor: &Tensor) -> Result<Tensor> {
    let tensor =
        if tensor.device().is_cpu() { tensor.to_dtype(DType::F32)? } else { tensor.clone() };
    if row_stride(tensor.dims(), tensor.stride()).is_some() {
        Ok(tensor)
    } else {
        crate::ops::transpose::row_major(&tensor)
    }
}

/// A CPU kernel's result, with the shape and the type of another tensor.
pub fn shaped_like(values: Vec<f32>, other: &Tensor) -> Result<Tensor> {
    tensor_of(Storage::Cpu(CpuStorage::F32(values)), other.shape()).to_dtype(other.dtype())
}

/// A CUDA kernel's result, with the shape of another tensor.
#[cfg(feature = "cuda")]
pub fn cuda_like(storage: candle_core::CudaStorage, other: &Tensor) -> Tensor {
    tensor_of(Storage::Cuda(storage), other.shape())
}
