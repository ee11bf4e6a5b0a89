//! Launches of `kernels/convolution.cu`. No size here is zero, and all operands are contiguous.

use super::gpu::{Argument, Gpu, Grid, Source, shared_layout, source};
use super::input::{Input, optional};
use crate::element::Float;
use crate::format::{ConvShape, Convolution, Positions, check_entries};
use candle_core::backend::BackendStorage;
use candle_core::{CudaStorage, Result};

static KERNELS: Source = source!("convolution");

#[repr(C)]
struct Shape {
    /// Images, channels, outputs and groups.
    counts: [u32; 4],
    /// The input, the output, the kernel, the stride, the padding and the dilation.
    pairs: [[u32; 2]; 6],
}
shared_layout!(Shape, 64, counts: 0, pairs: 16);

impl Shape {
    fn new(shape: &ConvShape) -> Result<Self> {
        let ConvShape { images, channels, outputs, input, output, .. } = *shape;
        let Convolution { kernel, stride, padding, dilation, groups, .. } = shape.convolution;
        check_entries(shape.tokens().max(shape.taps() * channels))?;
        Ok(Self {
            counts: [images, channels, outputs, groups].map(|size| size as u32),
            pairs: [input, output, kernel, stride, padding, dilation]
                .map(|pair| pair.map(|size| size as u32)),
        })
    }
}

/// The device and the type of an operand of so many values, and its address.
fn operand(x: Input, count: usize) -> Result<(Gpu, Float, u64)> {
    let (gpu, dtype) = (x.gpu()?, x.0.dtype());
    let at = x.items(&gpu, dtype, count)?;
    Ok((gpu, dtype.try_into()?, at))
}

/// The transpose of each of some matrices.
pub fn transposed(x: Input, (rows, cols): (usize, usize)) -> Result<CudaStorage> {
    let matrices = x.count() / (rows * cols);
    let ((gpu, float, from), squares) =
        (operand(x, matrices * rows * cols)?, matrices * rows.div_ceil(64) * cols.div_ceil(64));
    check_entries(squares.max(rows).max(cols))?;
    let (y, name) = (gpu.output(float, x.count())?, format!("transpose_{}", float.bytes()));
    // SAFETY: x was checked, and the result sized.
    unsafe {
        gpu.launch(
            &KERNELS,
            name,
            Grid::new([squares, 1], [32, 8, 1]),
            &[&from, &y.at, &(rows as u32), &(cols as u32)],
        )
    }?;
    gpu.finish(y)
}

/// `[groups][positions][patch]`, from images with their channels last.
pub fn patches(
    shape: &ConvShape,
    x: Input,
    Positions { first, step, count }: Positions,
) -> Result<CudaStorage> {
    let (gpu, float, from) = operand(x, shape.images * shape.pixels() * shape.channels)?;
    let bytes = 1 << (from | (shape.group_channels() * float.bytes()) as u64 | 16).trailing_zeros();
    let pieces =
        Shape::new(&ConvShape { channels: shape.channels * float.bytes() / bytes, ..*shape })?;
    let y = gpu.output(float, count * shape.taps() * shape.channels)?;
    let arguments: [&dyn Argument; _] =
        [&from, &y.at, &pieces, &(first as u64), &(step as u64), &(count as u32)];
    // SAFETY: x was checked, and the result sized.
    unsafe {
        gpu.launch(
            &KERNELS,
            format!("patches_{bytes}"),
            Grid::new([count.div_ceil(8), 1], [32, 8, 1]),
            &arguments,
        )
    }?;
    gpu.finish(y)
}

/// Adds each value of all positions' patches to the pixel that it came from. The result has its channels last.
pub fn fold(shape: &ConvShape, patches: Input) -> Result<CudaStorage> {
    let (gpu, float, from) = operand(patches, shape.tokens() * shape.taps() * shape.channels)?;
    let count = shape.images * shape.pixels() * shape.channels;
    let (y, sizes) = (gpu.output(float, count)?, Shape::new(shape)?);
    // SAFETY: the patches were checked, and the result sized.
    unsafe {
        gpu.launch(
            &KERNELS,
            format!("fold_{}", float.name()),
            Grid::threads(count),
            &[&from, &y.at, &sizes],
        )
    }?;
    gpu.finish(y)
}

/// For groups of one channel, from planar images.
pub fn depthwise(
    shape: &ConvShape,
    x: Input,
    kernel: Input,
    bias: Option<Input>,
) -> Result<CudaStorage> {
    assert!(shape.group_channels() == 1);
    let (gpu, float, from) = operand(x, shape.images * shape.pixels() * shape.channels)?;
    let kernel = kernel.items(&gpu, float.into(), shape.outputs * shape.taps())?;
    let (bias, count) =
        (optional(bias, &gpu, float.into(), shape.outputs)?, shape.tokens() * shape.outputs);
    let (y, sizes, name) =
        (gpu.output(float, count)?, Shape::new(shape)?, format!("depthwise_{}", float.name()));
    // SAFETY: the operands were checked, and the result sized.
    unsafe {
        gpu.launch(&KERNELS, name, Grid::threads(count), &[&from, &kernel, &bias, &y.at, &sizes])
    }?;
    gpu.finish(y)
}

/// For an x of `[.., channels, plane]`.
pub fn batch_norm(
    x: Input,
    plane: usize,
    [mean, variance, weight, bias]: [Option<Input>; 4],
    epsilon: f32,
) -> Result<CudaStorage> {
    let ((gpu, float, from), channels) = (operand(x, x.count())?, x.1.dim(1)?);
    assert!(mean.is_some() && variance.is_some() && plane > 0);
    let address = |input| optional(input, &gpu, float.into(), channels);
    let (all, y) = (
        [address(mean)?, address(variance)?, address(weight)?, address(bias)?],
        gpu.output(float, x.count())?,
    );
    let (kind, each) = if plane.is_multiple_of(4) && from.is_multiple_of(16) {
        ("aligned", 4)
    } else {
        ("ragged", 1)
    };
    let arguments: [&dyn Argument; _] = [
        &from,
        &all[0],
        &all[1],
        &all[2],
        &all[3],
        &epsilon,
        &(channels as u32),
        &(plane as u64),
        &(x.count() as u64),
        &y.at,
    ];
    // SAFETY: the operands were checked, and the result sized.
    unsafe {
        gpu.launch(
            &KERNELS,
            format!("batch_norm_{kind}_{}", float.name()),
            Grid::threads(x.count() / each),
            &arguments,
        )
    }?;
    gpu.finish(y)
}
