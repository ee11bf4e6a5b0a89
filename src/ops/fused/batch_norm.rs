//! Batch norm by its running statistics.

use super::lent::{could_have_kernels, shaped_like};
use crate::cpu::rowwise::{Rows, shift_and_scale};
use crate::error::ensure;
use crate::ops::derived::{Backward, derived};
use crate::ops::storage::with_floats;
use crate::ops::transpose::row_major;
use candle_core::{DType, ModuleT, Result, Tensor};
use candle_nn::BatchNorm;

pub fn batch_norm(norm: &BatchNorm, x: &Tensor) -> Result<Tensor> {
    let (channels, (weight, bias)) =
        (norm.running_mean().elem_count(), norm.weight_and_bias().unzip());
    ensure!(
        x.dims().get(1) == Some(&channels),
        "an input of shape {:?}: expected [batch, {channels}, ..]",
        x.dims()
    );
    let all = [Some(norm.running_mean()), Some(norm.running_var()), weight, bias];
    let fits = |part: &&Tensor| part.dims() == [channels] && part.is_contiguous();
    if !could_have_kernels(x, all.into_iter().flatten())
        || !all.iter().flatten().all(fits)
        || weight.into_iter().chain(bias).any(Tensor::track_op)
    {
        return norm.forward_t(x, false);
    }
    let (all, epsilon) = (all.map(|part| part.map(Tensor::detach)), norm.eps() as f32);
    derived(one_pass(x, &all, epsilon)?, [x], move |Backward { gradient, .. }| {
        let [mean, variance, weight, _] = all.clone();
        let zeros = mean.map(|mean| mean.zeros_like()).transpose()?;
        Ok([Some(one_pass(&gradient, &[zeros, variance, weight, None], epsilon)?)])
    })
}

/// From the mean, the variance, the weight and the bias.
fn one_pass(x: &Tensor, parts: &[Option<Tensor>; 4], epsilon: f32) -> Result<Tensor> {
    let (x, channels, width) = (&row_major(x)?, x.dim(1)?, x.dims()[2..].iter().product());
    #[cfg(feature = "cuda")]
    if x.device().is_cuda() {
        let ([mean, variance, weight, bias], image) = (parts, x);
        super::lent::inputs!(image; mean?, variance?, weight?, bias?);
        return Ok(super::lent::cuda_like(
            crate::cuda::convolution::batch_norm(
                image,
                width,
                [mean, variance, weight, bias],
                epsilon,
            )?,
            x,
        ));
    }
    let listed = |index: usize, default: f32| {
        parts[index]
            .as_ref()
            .map_or(Ok(vec![default; channels]), |part| part.to_dtype(DType::F32)?.to_vec1())
    };
    let mut scales = listed(2, 1.0)?;
    scales
        .iter_mut()
        .zip(listed(1, 1.0)?)
        .for_each(|(scale, variance)| *scale /= (variance + epsilon).sqrt());
    let (means, biases) = (listed(0, 0.0)?, listed(3, 0.0)?);
    let y = with_floats(x, |values| {
        let width = if width == 1 { channels } else { width };
        let rows = Rows { values, count: values.len() / width, width, stride: width };
        Ok(shift_and_scale(
            rows,
            [&means, &scales, &biases],
            x.dims()[2..].iter().all(|&size| size == 1),
        )?)
    });
    shaped_like(y?, x)
}
