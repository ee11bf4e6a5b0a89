//! Between Candle's tensors and the slices and addresses that kernels take.

use crate::element::Float;
use crate::error::{ensure, fail};
use candle_core::{CpuStorage, DType, Device, Layout, Result, Shape, Storage, Tensor, WithDType};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use rayon::prelude::*;
use std::borrow::Cow;

/// A contiguous tensor's values. Only 16-bit ones are copied.
pub fn floats<'a>(storage: &'a CpuStorage, layout: &Layout) -> Result<Cow<'a, [f32]>> {
    let span = span(layout)?;
    Ok(match storage {
        CpuStorage::F32(values) => Cow::Borrowed(&values[span]),
        CpuStorage::F16(values) => converted(&values[span], <[_]>::convert_to_f32_slice).into(),
        CpuStorage::BF16(values) => converted(&values[span], <[_]>::convert_to_f32_slice).into(),
        _ => fail!("a tensor of a type that no kernel takes: expected f32, f16 or bf16"),
    })
}

/// Weights are converted on all cores, and activations where they are.
fn converted<A: Sync, B: bytemuck::Zeroable + Send>(
    from: &[A],
    convert: impl Fn(&[A], &mut [B]) + Sync,
) -> Vec<B> {
    const PIECE: usize = 1 << 20;
    let mut to = bytemuck::zeroed_vec(from.len());
    match from.len() <= PIECE {
        true => convert(from, &mut to),
        false => to
            .par_chunks_mut(PIECE)
            .zip(from.par_chunks(PIECE))
            .for_each(|(to, from)| convert(from, to)),
    }
    to
}

pub fn span(layout: &Layout) -> Result<std::ops::Range<usize>> {
    match layout.contiguous_offsets() {
        _ if layout.shape().elem_count() == 0 => Ok(0..0),
        Some((start, end)) => Ok(start..end),
        None => fail!("a kernel got {layout:?}: expected a contiguous tensor"),
    }
}

/// Rounds once, to the nearest.
pub fn stored_as(values: Vec<f32>, float: Float) -> CpuStorage {
    match float {
        Float::F32 => CpuStorage::F32(values),
        Float::F16 => CpuStorage::F16(converted(&values, |from, to: &mut [f16]| {
            to.convert_from_f32_slice(from)
        })),
        Float::BF16 => CpuStorage::BF16(converted(&values, |from, to: &mut [bf16]| {
            to.convert_from_f32_slice(from)
        })),
    }
}

pub fn bytes_of(tensor: &Tensor) -> usize {
    tensor.elem_count() * tensor.dtype().size_in_bytes()
}

pub fn tensor_of(storage: Storage, shape: impl Into<Shape>) -> Tensor {
    Tensor::from_storage(storage, shape, candle_core::op::BackpropOp::none(), false)
}

pub fn upload(
    values: Vec<f32>,
    shape: impl Into<Shape>,
    dtype: DType,
    device: &Device,
) -> Result<Tensor> {
    tensor_of(Storage::Cpu(stored_as(values, dtype.try_into()?)), shape).to_device(device)
}

/// `Tensor::contiguous`, which on CUDA fails for a tensor of no elements.
pub fn contiguous(tensor: &Tensor) -> Result<Tensor> {
    if tensor.elem_count() == 0 { Ok(tensor.clone()) } else { tensor.contiguous() }
}

/// Lends a tensor's values, row-major and on the host, wherever and however it lies.
pub fn with_floats<R>(tensor: &Tensor, using: impl FnOnce(&[f32]) -> Result<R>) -> Result<R> {
    if tensor.elem_count() == 0 {
        return using(&[]);
    }
    let tensor = tensor.detach();
    let tensor = if tensor.device().is_cpu() {
        tensor.contiguous()?
    } else {
        tensor.force_contiguous()?.to_device(&Device::Cpu)?
    };
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cpu(storage) = &*storage else { unreachable!("it was just moved to the host") };
    using(&floats(storage, layout)?)
}

/// Lends a CPU tensor's elements in their own type, row-major.
pub fn with_elements<T: WithDType, R>(
    tensor: &Tensor,
    using: impl FnOnce(&[T]) -> Result<R>,
) -> Result<R> {
    let tensor = tensor.detach().contiguous()?;
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cpu(storage) = &*storage else {
        fail!("a tensor on {}: expected cpu", place(tensor.device()))
    };
    using(&storage.as_slice()?[span(layout)?])
}

/// A tensor's elements as little-endian bytes.
pub fn bytes_in(tensor: &Tensor) -> Result<Vec<u8>> {
    if tensor.elem_count() == 0 {
        return Ok(Vec::new());
    }
    Ok(safetensors::View::data(&tensor.to_device(&Device::Cpu)?).into_owned())
}

/// Lends a CUDA tensor's memory, made contiguous.
#[cfg(feature = "cuda")]
pub fn with_input<R>(
    tensor: &Tensor,
    using: impl FnOnce(crate::cuda::Input) -> Result<R>,
) -> Result<R> {
    let tensor = contiguous(&tensor.detach())?;
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cuda(storage) = &*storage else {
        fail!("a tensor on {}: expected CUDA", place(tensor.device()))
    };
    using(crate::cuda::Reading::of(storage, layout).input())
}

#[cfg(feature = "cuda")]
pub fn with_optional_input<R>(
    tensor: Option<&Tensor>,
    using: impl FnOnce(Option<crate::cuda::Input>) -> Result<R>,
) -> Result<R> {
    match tensor {
        Some(tensor) => with_input(tensor, |input| using(Some(input))),
        None => using(None),
    }
}

/// A device's name in a message. Two handles of one GPU count as different devices in Candle.
pub fn place(device: &Device) -> String {
    match device {
        Device::Cpu => "cpu".to_string(),
        other => format!("{:?} as {other:?}", other.location()).to_lowercase(),
    }
}

pub fn check_device(what: &str, tensor: &Tensor, expected: &Device) -> Result<()> {
    let got = tensor.device();
    ensure!(got.same_device(expected), "{what} on {}: expected {}", place(got), place(expected));
    Ok(())
}

/// On the CPU, 16-bit weights take f32 as well.
pub fn check_operand(what: &str, tensor: &Tensor, dtype: DType, device: &Device) -> Result<()> {
    check_device(what, tensor, device)?;
    let takes_f32 = device.is_cpu() && dtype != DType::F32;
    ensure!(
        tensor.dtype() == dtype || takes_f32 && tensor.dtype() == DType::F32,
        "{what} of dtype {}: expected {}{}",
        tensor.dtype().as_str(),
        dtype.as_str(),
        if takes_f32 { " or f32" } else { "" }
    );
    Ok(())
}

/// The shape of a layer's result: that of `x`, with `outputs` in place of `inputs`.
pub fn output_shape(x: &Tensor, (outputs, inputs): (usize, usize)) -> Result<Shape> {
    let mut dims = x.dims().to_vec();
    ensure!(
        dims.pop() == Some(inputs),
        "an input of shape {:?}: expected [.., {inputs}]",
        x.dims()
    );
    dims.push(outputs);
    let count = dims.iter().try_fold(1usize, |count, &size| count.checked_mul(size));
    ensure!(count.is_some_and(|count| count < 1 << 48), "a result of shape {dims:?} is too large");
    Ok(dims.into())
}
