//! The operators behind sparse activations, on each device. No size here is zero.

use super::SparseActivations;
use super::storage::{floats, stored_as, tensor_of, upload, with_elements, with_floats};
use crate::cpu::{self, Rule};
use crate::element::with_element;
use crate::error::filled;
use crate::format::encode_indices;
use candle_core::backend::BackendStorage;
use candle_core::{
    CpuStorage, CustomOp1, CustomOp2, D, Device, Layout, Result, Shape, Storage, Tensor,
};
#[cfg(feature = "cuda")]
use {
    super::storage::{with_input, with_optional_input},
    crate::cuda::{Reading, activations as gpu},
    candle_core::CudaStorage,
};

/// The indices' bytes, and the values in `shape`. Neither tracks a gradient.
pub fn top_k(x: &Tensor, rule: Rule, shape: Shape) -> Result<(Tensor, Tensor)> {
    let (width, k) = (x.dim(D::Minus1)?, shape.dim(D::Minus1)?);
    #[cfg(feature = "cuda")]
    if x.device().is_cuda() {
        let (indices, values) = with_input(x, |x| gpu::top_k(x, width, rule, k))?;
        let bytes = shape.elem_count() * crate::format::index_bytes(width);
        return Ok((
            tensor_of(Storage::Cuda(indices), bytes),
            tensor_of(Storage::Cuda(values), shape),
        ));
    }
    with_floats(x, |dense| {
        let indices = cpu::top_k(dense, width, rule, k);
        let mut values = Vec::with_capacity(indices.len());
        for (token, kept) in dense.chunks(width).zip(indices.chunks(k)) {
            values.extend(kept.iter().map(|&index| token[index as usize]));
        }
        Ok((
            Tensor::new(encode_indices(&indices, width), x.device())?,
            upload(values, shape, x.dtype(), x.device())?,
        ))
    })
}

/// Runs `compute` on the host for a device without kernels.
pub fn where_kernels_run(
    activations: &SparseActivations,
    compute: impl FnOnce(&SparseActivations) -> Result<Tensor>,
) -> Result<Tensor> {
    let SparseActivations { values, indices, dims } = activations;
    if !values.device().is_metal() {
        return compute(activations);
    }
    let (on_host, indices) = (values.to_device(&Device::Cpu)?, indices.to_device(&Device::Cpu)?);
    compute(&SparseActivations { values: on_host, indices, dims: dims.clone() })?
        .to_device(values.device())
}

/// The activations' values to their dense tensor.
pub struct Scatter(pub SparseActivations);

impl CustomOp1 for Scatter {
    fn name(&self) -> &'static str {
        "scatter-activations"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let (shape, k) = (Shape::from(self.0.dims()), layout.dim(D::Minus1)?);
        let (values, indices) = (floats(storage, layout)?, self.0.host_indices()?);
        let mut dense = filled(0.0, shape.elem_count())?;
        for (token, (indices, values)) in
            dense.chunks_mut(self.0.width()).zip(indices.chunks(k).zip(values.chunks(k)))
        {
            indices.iter().zip(values).for_each(|(&index, &value)| token[index as usize] = value);
        }
        Ok((stored_as(dense, storage.dtype().try_into()?), shape))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, storage: &CudaStorage, layout: &Layout) -> Result<(CudaStorage, Shape)> {
        let (values, k, width) =
            (Reading::of(storage, layout), layout.dim(D::Minus1)?, self.0.width());
        let dense = with_input(&self.0.indices, |indices| {
            gpu::Entries { indices, values: values.input(), k, width }.to_dense()
        })?;
        Ok((dense, self.0.dims().into()))
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        gradient.contiguous()?.gather(&self.0.indices()?, D::Minus1).map(Some)
    }
}

/// The product with `[width, outputs]` weights, which tracks no gradient.
pub fn gather_product(
    activations: &SparseActivations,
    weights: &Tensor,
    shape: Shape,
) -> Result<Tensor> {
    let values = &activations.values;
    let k = values.dim(D::Minus1)?;
    #[cfg(feature = "cuda")]
    if values.device().is_cuda() {
        let width = activations.width();
        let y = with_input(&activations.indices, |indices| {
            with_input(values, |values| {
                with_input(weights, |weights| {
                    gpu::Entries { indices, values, k, width }.multiply(weights)
                })
            })
        })?;
        return Ok(tensor_of(Storage::Cuda(y), shape));
    }
    let indices = activations.host_indices()?;
    let y = with_floats(values, |values| {
        let entries = |token: usize| (&indices[token * k..][..k], &values[token * k..][..k]);
        gather_on_cpu(weights, indices.len() / k, entries, None)
    })?;
    Ok(tensor_of(Storage::Cpu(stored_as(y, values.dtype().try_into()?)), shape))
}

fn gather_on_cpu<'a>(
    weights: &Tensor,
    tokens: usize,
    entries: impl Fn(usize) -> (&'a [u32], &'a [f32]) + Sync,
    bias: Option<&[f32]>,
) -> Result<Vec<f32>> {
    let outputs = weights.dim(1)?;
    with_element!(weights.dtype().try_into()?, T => {
        with_elements::<T, _>(weights, |weights| Ok(cpu::gather_product(weights, outputs, tokens, &entries, bias)?))
    })
}

/// Whether selecting and reading single rows beats the dense product, if a share of the inputs stays.
pub fn gathering_wins(x: &Tensor, tokens: usize, share: f64) -> bool {
    // Every token reads its own rows, where the dense product reads all rows once.
    let passes = tokens as f64 * share;
    match x.device() {
        Device::Cpu => passes <= 4.0 || share <= 0.08,
        #[cfg(feature = "cuda")]
        Device::Cuda(_) => {
            passes <= 0.85 && tokens <= 64 && x.elem_count() / tokens <= gpu::MOST_FUSED_INPUTS
        }
        _ => false,
    }
}

/// Selects from `x` and multiplies by `[width, outputs]` weights. It tracks no gradient.
pub fn fused_product(
    x: &Tensor,
    rule: Rule,
    weights: &Tensor,
    bias: Option<&Tensor>,
    shape: Shape,
) -> Result<Tensor> {
    let width = x.dim(D::Minus1)?;
    #[cfg(feature = "cuda")]
    if x.device().is_cuda() {
        let y = with_input(x, |x| {
            with_input(weights, |weights| {
                with_optional_input(bias, |bias| gpu::fused_product(x, width, rule, weights, bias))
            })
        })?;
        return Ok(tensor_of(Storage::Cuda(y), shape));
    }
    let kept = with_floats(x, |x| Ok(cpu::kept_entries(x, width, rule)))?;
    let product = |bias: Option<&[f32]>| {
        gather_on_cpu(weights, kept.len(), |token| (&kept[token].0, &kept[token].1), bias)
    };
    let y =
        bias.map_or_else(|| product(None), |bias| with_floats(bias, |bias| product(Some(bias))))?;
    Ok(tensor_of(Storage::Cpu(stored_as(y, x.dtype().try_into()?)), shape))
}

/// `x` with zeros in place of what the rule drops.
pub fn masked(x: &Tensor, rule: Rule) -> Result<Tensor> {
    let here =
        if x.device().is_metal() { x.to_device(&Device::Cpu)? } else { x.clone() }.contiguous()?;
    here.detach().apply_op2(&here, Mask(rule))?.to_device(x.device())
}

/// The second operand where the first one's entry stays.
struct Mask(Rule);

impl CustomOp2 for Mask {
    fn name(&self) -> &'static str {
        "mask-activations"
    }

    fn cpu_fwd(
        &self,
        x: &CpuStorage,
        of_x: &Layout,
        source: &CpuStorage,
        of_source: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let masked =
            cpu::mask(&floats(x, of_x)?, of_x.dim(D::Minus1)?, self.0, &floats(source, of_source)?);
        Ok((stored_as(masked, source.dtype().try_into()?), of_x.shape().clone()))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        x: &CudaStorage,
        of_x: &Layout,
        source: &CudaStorage,
        of_source: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        let masked = gpu::mask(
            Reading::of(x, of_x).input(),
            of_x.dim(D::Minus1)?,
            self.0,
            Reading::of(source, of_source).input(),
        )?;
        Ok((masked, of_x.shape().clone()))
    }

    fn bwd(
        &self,
        x: &Tensor,
        _: &Tensor,
        _: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        Ok((None, Some(x.apply_op2(&gradient.contiguous()?, Self(self.0))?)))
    }
}
