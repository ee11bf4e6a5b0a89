//! Gives a result that kernels computed a gradient of its own, as one node of Candle's graph.
//!
//! Each node costs Candle's backward pass a tensor of zeros and a sum, so few large ones are much faster than
//! the same formula in plain operators.

use crate::error::{ensure, fail};
use crate::lock::locked;
#[cfg(feature = "cuda")]
use candle_core::CudaStorage;
use candle_core::{CpuStorage, CustomOp3, InplaceOp1, Layout, Result, Shape, Storage, Tensor};
use std::sync::Mutex;

/// What a backward function gets, all as constants.
pub struct Backward<const N: usize> {
    pub inputs: [Tensor; N],
    /// Which of them must get a gradient.
    pub wanted: [bool; N],
    pub result: Tensor,
    /// That of the result. It is contiguous.
    pub gradient: Tensor,
}

/// `result` as a function of up to three `inputs`. It was computed from their detached selves, and nothing else
/// holds its memory, which is taken over.
pub fn derived<const N: usize>(
    result: Tensor,
    inputs: [&Tensor; N],
    backward: impl Fn(Backward<N>) -> Result<[Option<Tensor>; N]> + Send + Sync + 'static,
) -> Result<Tensor> {
    if !inputs.iter().any(|input| input.track_op()) {
        return Ok(result);
    }
    ensure!(
        result.is_contiguous() && result.layout().start_offset() == 0,
        "a kernel's result lies as {:?}",
        result.layout()
    );
    let storage = Handover(Mutex::new(None));
    // An empty tensor may have a stride of zero, which Candle refuses to write in place.
    result.flatten_all()?.inplace_op1(&storage)?;
    let input = |index: usize| inputs[index.min(N - 1)];
    input(0).apply_op3(
        input(1),
        input(2),
        Node::<_, N> { storage, shape: result.shape().clone(), backward },
    )
}

struct Handover(Mutex<Option<Storage>>);

impl Handover {
    fn exchange(&self, storage: Option<Storage>) -> Option<Storage> {
        std::mem::replace(&mut locked(&self.0), storage)
    }
}

impl InplaceOp1 for Handover {
    fn name(&self) -> &'static str {
        "hand-over"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> Result<()> {
        self.exchange(Some(Storage::Cpu(std::mem::replace(storage, CpuStorage::U8(Vec::new())))));
        Ok(())
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, storage: &mut CudaStorage, _: &Layout) -> Result<()> {
        // SAFETY: nothing reads the tensor that is left with this byte.
        let spare = unsafe { storage.device.alloc::<u8>(1) }?;
        let spare = CudaStorage::wrap_cuda_slice(spare, storage.device.clone());
        self.exchange(Some(Storage::Cuda(std::mem::replace(storage, spare))));
        Ok(())
    }
}

struct Node<F, const N: usize> {
    storage: Handover,
    shape: Shape,
    backward: F,
}

impl<F: Fn(Backward<N>) -> Result<[Option<Tensor>; N]>, const N: usize> CustomOp3 for Node<F, N> {
    fn name(&self) -> &'static str {
        "derived"
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let Some(Storage::Cpu(storage)) = self.storage.exchange(None) else {
            fail!("a result on another device: expected cpu")
        };
        Ok((storage, self.shape.clone()))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        let Some(Storage::Cuda(storage)) = self.storage.exchange(None) else {
            fail!("a result on another device: expected CUDA")
        };
        Ok((storage, self.shape.clone()))
    }

    fn bwd(
        &self,
        first: &Tensor,
        second: &Tensor,
        third: &Tensor,
        result: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        let inputs: [_; N] = std::array::from_fn(|index| [first, second, third][index]);
        let wanted = inputs.map(Tensor::track_op);
        let gradient = gradient.detach().contiguous()?;
        let gradients = (self.backward)(Backward {
            inputs: inputs.map(Tensor::detach),
            wanted,
            result: result.detach(),
            gradient,
        })?;
        let mut kept = gradients
            .into_iter()
            .zip(wanted)
            .map(|(gradient, is_wanted)| gradient.filter(|_| is_wanted));
        Ok((kept.next().flatten(), kept.next().flatten(), kept.next().flatten()))
    }
}
