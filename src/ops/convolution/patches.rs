//! A convolution's input as the tokens of its matrix. No gradient passes through these.

use super::channels_moved_last;
use crate::format::{ConvShape, Positions};
use crate::ops::storage::{upload, with_floats};
use crate::ops::transpose::row_major;
use candle_core::{Device, Result, Tensor};

/// The first image and the shape of each of some pieces, whose patches fit in memory together.
pub fn in_pieces(shape: &ConvShape, device: &Device) -> impl Iterator<Item = (usize, ConvShape)> {
    let most = if device.is_cpu() { 1 << 22 } else { 1 << 28 };
    let images = (most / (shape.positions() * shape.taps() * shape.channels)).max(1);
    (0..shape.images)
        .step_by(images)
        .map(move |first| (first, ConvShape { images: images.min(shape.images - first), ..*shape }))
}

pub fn channels_last(x: &Tensor) -> Result<Tensor> {
    row_major(&x.permute(channels_moved_last(x.rank()))?)
}

/// `[groups, positions, patch]`, from images with their channels last.
pub fn patches(shape: &ConvShape, x: &Tensor, positions: Positions) -> Result<Tensor> {
    let dims = (shape.convolution.groups, positions.count, shape.cols());
    if shape.is_pointwise() && positions.count == shape.tokens() {
        return x.reshape(dims);
    }
    #[cfg(feature = "cuda")]
    if x.device().is_cuda() {
        crate::ops::fused::lent::inputs!(x;);
        let patches = crate::cuda::convolution::patches(shape, x, positions)?;
        return Ok(crate::ops::storage::tensor_of(candle_core::Storage::Cuda(patches), dims));
    }
    upload(
        with_floats(x, |x| Ok(crate::cpu::patches(shape, x, positions)?))?,
        dims,
        x.dtype(),
        x.device(),
    )
}

/// Adds each value of all positions' patches to the pixel that it came from, `[images, pixels, channels]`.
pub fn fold(shape: &ConvShape, patches: &Tensor) -> Result<Tensor> {
    let dims = (shape.images, shape.pixels(), shape.channels);
    if shape.is_pointwise() {
        return patches.reshape(dims);
    }
    #[cfg(feature = "cuda")]
    if patches.device().is_cuda() {
        crate::ops::fused::lent::inputs!(patches;);
        let sums = crate::cuda::convolution::fold(shape, patches)?;
        return Ok(crate::ops::storage::tensor_of(candle_core::Storage::Cuda(sums), dims));
    }
    upload(
        with_floats(patches, |patches| Ok(crate::cpu::fold(shape, patches)?))?,
        dims,
        patches.dtype(),
        patches.device(),
    )
}
