//! A tensor's memory, checked once so that the rest of this folder can offer safe calls.

use super::gpu::Gpu;
use super::memory::Values;
use crate::element::Float;
use crate::error::ensure;
use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::{CudaStorage, DType, Layout, Result};

/// A storage with the layout of one tensor in it.
#[derive(Clone, Copy)]
pub struct Input<'a>(pub(super) &'a CudaStorage, pub(super) &'a Layout);

/// The only way to an [`Input`]. Where cudarc orders streams by events, dropping this records that the
/// kernels launched meanwhile read the tensor, so that no other stream frees or writes it under them.
pub struct Reading<'a>(Input<'a>);

impl<'a> Reading<'a> {
    pub fn of(storage: &'a CudaStorage, layout: &'a Layout) -> Self {
        Self(Input(storage, layout))
    }

    pub fn input(&self) -> Input<'_> {
        self.0
    }
}

impl Drop for Reading<'_> {
    fn drop(&mut self) {
        super::memory::record_read(self.0.0);
    }
}

impl Input<'_> {
    pub fn gpu(&self) -> Result<Gpu> {
        Gpu::new(&self.0.device)
    }

    pub fn count(&self) -> usize {
        self.1.shape().elem_count()
    }

    /// The address of exactly `count` contiguous items of a type, on this device.
    pub(super) fn items(&self, gpu: &Gpu, dtype: DType, count: usize) -> Result<u64> {
        let Self(storage, layout) = self;
        ensure!(
            storage.dtype() == dtype
                && self.count() == count
                && (layout.is_contiguous() || count == 0)
                && storage.device.same_device(&gpu.device),
            "a kernel got {:?} as {layout:?}: expected {count} contiguous {dtype:?} on its device",
            storage.dtype()
        );
        gpu.address(storage, layout)
    }

    /// The address of the first item of a tensor of a type on this device, however it lies.
    pub(super) fn first(&self, gpu: &Gpu, dtype: DType) -> Result<u64> {
        ensure!(
            self.0.dtype() == dtype && self.0.device.same_device(&gpu.device),
            "a kernel got {:?}: expected {dtype:?} on its device",
            self.0.dtype()
        );
        gpu.address(self.0, self.1)
    }

    pub(super) fn values(&self, gpu: &Gpu, float: Float, count: usize) -> Result<Values> {
        Ok(Values { at: self.items(gpu, float.into(), count)?, float })
    }

    pub(super) fn in_bf16(self) -> Result<(CudaStorage, Layout)> {
        Ok((self.0.to_dtype(self.1, DType::BF16)?, Layout::contiguous(self.count())))
    }

    /// All of its values, whichever float type they have.
    pub(super) fn all_values(&self, gpu: &Gpu) -> Result<Values> {
        self.values(gpu, self.0.dtype().try_into()?, self.count())
    }
}

/// The address of an optional input, or 0.
pub(super) fn optional(input: Option<Input>, gpu: &Gpu, dtype: DType, count: usize) -> Result<u64> {
    input.map_or(Ok(0), |input| input.items(gpu, dtype, count))
}
