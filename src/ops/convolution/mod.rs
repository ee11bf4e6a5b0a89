//! Convolutions by dense kernels and by packed matrices, with gradients. `format::convolution` has the layouts.

mod gradient;
mod patches;

use super::SparseMatrix;
use super::derived::{Backward, derived};
use super::fused::lent::could_have_kernels;
use super::held::Held;
use super::product::EmptyProduct;
use super::storage::{check_operand, upload, with_floats};
use super::transpose::row_major;
use crate::error::ensure;
use crate::format::{ConvShape, Convolution, matrix_dims};
use candle_core::conv::CudnnFwdAlgo;
use candle_core::{Device, Result, Tensor};
use patches::{channels_last, in_pieces, patches};

/// The matrix of a convolution's weight. A matrix stays as it is.
pub fn as_matrix(weight: &Tensor) -> Result<Tensor> {
    if weight.rank() <= 2 {
        return Ok(weight.clone());
    }
    weight.permute(channels_moved_last(weight.rank()))?.reshape(matrix_dims(weight.dims()))
}

/// The inverse of `as_matrix`, for a kernel of these sizes along its axes.
pub fn as_kernel(weight: &Tensor, sizes: &[usize]) -> Result<Tensor> {
    let (&[rows, cols], 1..) = (weight.dims(), sizes.len()) else { return Ok(weight.clone()) };
    let dims = [&[rows], sizes, &[cols / sizes.iter().product::<usize>().max(1)]].concat();
    weight.reshape(&dims[..])?.permute(channels_moved_back(dims.len()))?.force_contiguous()
}

fn channels_moved_last(rank: usize) -> Vec<usize> {
    [0].into_iter().chain(2..rank).chain([1]).collect()
}

fn channels_moved_back(rank: usize) -> Vec<usize> {
    [0, rank - 1].into_iter().chain(1..rank - 1).collect()
}

fn with_bias<R>(
    bias: Option<&Tensor>,
    using: impl FnOnce(Option<&[f32]>) -> Result<R>,
) -> Result<R> {
    match bias {
        Some(bias) => with_floats(bias, |bias| using(Some(bias))),
        None => using(None),
    }
}

impl Convolution {
    /// By a dense weight, which is a kernel or its matrix. cuDNN takes the `algorithm`, where Candle has it.
    pub(crate) fn dense(
        &self,
        x: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        algorithm: Option<CudnnFwdAlgo>,
    ) -> Result<Tensor> {
        let weight = &as_kernel(weight, self.kernel_sizes())?;
        let shape = self.shape(x.dims(), matrix_dims(weight.dims()))?;
        let bias_dims = bias.map_or(&[shape.outputs][..], Tensor::dims).to_vec();
        ensure!(
            bias_dims == [shape.outputs],
            "a bias of shape {bias_dims:?}: expected [{}]",
            shape.outputs
        );
        if shape.images == 0 {
            return EmptyProduct::of(x, shape.result_dims().into());
        }
        if !could_have_kernels(x, [weight].into_iter().chain(bias)) {
            return self.by_candle(x, weight, bias, algorithm);
        }
        let (image, kernel, constant) =
            (row_major(x)?, row_major(weight)?, bias.map(row_major).transpose()?);
        let y = match x.device() {
            Device::Cpu => {
                let convolve = if shape.group_channels() == 1 {
                    crate::cpu::convolve_depthwise
                } else {
                    crate::cpu::convolve_dense
                };
                let y = with_floats(&image, |x| {
                    with_floats(&kernel, |kernel| {
                        with_bias(bias, |bias| Ok(convolve(&shape, x, kernel, bias)?))
                    })
                })?;
                upload(y, shape.result_dims(), x.dtype(), x.device())?
            }
            #[cfg(feature = "cuda")]
            _ if shape.group_channels() == 1 => {
                super::fused::lent::inputs!(image, kernel; constant?);
                let y = crate::cuda::convolution::depthwise(&shape, image, kernel, constant)?;
                super::storage::tensor_of(candle_core::Storage::Cuda(y), shape.result_dims())
            }
            _ => self.by_candle(&image, &kernel, constant.as_ref(), algorithm)?.contiguous()?,
        };
        let has_bias = bias.is_some();
        derived(
            y,
            [x, weight, bias.unwrap_or(weight)],
            move |Backward { inputs: [x, weight, bias], wanted, gradient, .. }| {
                let of_kernel = || {
                    as_kernel(
                        &gradient::of_matrix(&shape, &x, &gradient)?,
                        shape.convolution.kernel_sizes(),
                    )
                };
                Ok([
                    wanted[0]
                        .then(|| gradient::of_input(&shape, &as_matrix(&weight)?, &gradient))
                        .transpose()?,
                    wanted[1].then(of_kernel).transpose()?,
                    (has_bias && wanted[2])
                        .then(|| gradient::of_bias(&bias, &gradient))
                        .transpose()?,
                ])
            },
        )
    }

    fn by_candle(
        &self,
        x: &Tensor,
        kernel: &Tensor,
        bias: Option<&Tensor>,
        algorithm: Option<CudnnFwdAlgo>,
    ) -> Result<Tensor> {
        let Self {
            stride: [_, stride],
            padding: [_, padding],
            dilation: [_, dilation],
            groups,
            ..
        } = *self;
        let convolve =
            if self.axes == 1 { Tensor::conv1d_with_algo } else { Tensor::conv2d_with_algo };
        let y = convolve(x, &kernel.contiguous()?, padding, stride, dilation, groups, algorithm)?;
        bias.map_or(Ok(y.clone()), |bias| {
            y.broadcast_add(&bias.reshape([bias.dims(), &[1, 1][..self.axes]].concat())?)
        })
    }

    /// By a packed matrix, whose bias is already checked.
    pub(crate) fn packed(
        &self,
        x: &Tensor,
        matrix: &SparseMatrix,
        bias: Option<&Tensor>,
    ) -> Result<Tensor> {
        check_operand("an input", x, matrix.dtype(), matrix.device())?;
        let shape = self.shape(x.dims(), matrix.dims())?;
        if shape.images == 0 {
            return EmptyProduct::of(x, shape.result_dims().into());
        }
        if let Held::Plain(dense, _) = matrix.held() {
            return self.dense(x, dense, bias, None);
        }
        let groups = matrix.row_groups(self.groups)?;
        let y = if x.device().is_cpu() {
            on_cpu(&shape, x, groups, bias)
        } else {
            by_products(&shape, x, groups, bias)
        };
        let (matrix, has_bias) = (matrix.clone(), bias.is_some());
        derived(
            y?,
            [x, bias.unwrap_or(x)],
            move |Backward { inputs: [_, bias], wanted, gradient, .. }| {
                Ok([
                    wanted[0]
                        .then(|| gradient::of_input(&shape, &matrix.to_dense()?, &gradient))
                        .transpose()?,
                    (has_bias && wanted[1])
                        .then(|| gradient::of_bias(&bias, &gradient))
                        .transpose()?,
                ])
            },
        )
    }

    /// Some of the patches of all groups, `[tokens, patch]`, to fit a matrix of these dimensions to. The same shape gives
    /// the same positions.
    pub(crate) fn sample(&self, x: &Tensor, dims: (usize, usize)) -> Result<Tensor> {
        let shape = self.shape(x.dims(), dims)?;
        let on_host =
            if could_have_kernels(x, []) { x.clone() } else { x.to_device(&Device::Cpu)? };
        patches(&shape, &channels_last(&on_host)?, shape.sample())?
            .flatten_to(1)?
            .to_device(x.device())
    }
}

fn on_cpu(
    shape: &ConvShape,
    x: &Tensor,
    groups: &[SparseMatrix],
    bias: Option<&Tensor>,
) -> Result<Tensor> {
    let matrices = Vec::from_iter(groups.iter().filter_map(|group| group.held().on_cpu()));
    let is_planar = shape.reads_single_pixels() && x.is_contiguous();
    let y = with_floats(&if is_planar { x.clone() } else { channels_last(x)? }, |x| {
        with_bias(bias, |bias| {
            Ok(crate::cpu::convolve_packed(shape, (x, is_planar), &matrices, bias)?)
        })
    });
    upload(y?, shape.result_dims(), x.dtype(), x.device())
}

fn by_products(
    shape: &ConvShape,
    x: &Tensor,
    groups: &[SparseMatrix],
    bias: Option<&Tensor>,
) -> Result<Tensor> {
    let mut results = Vec::new();
    for (first, own) in in_pieces(shape, x.device()) {
        let patches =
            patches(&own, &channels_last(&x.narrow(0, first, own.images)?)?, own.all_positions())?;
        let product = |(index, matrix): (usize, &SparseMatrix)| {
            let bias = bias.map(|all| {
                all.detach().narrow(0, index * own.group_outputs(), own.group_outputs())
            });
            // The kernels may load a bias in vectors, so a part of one is copied to where it is aligned.
            let bias = bias.map(|part| if index == 0 { part } else { part?.force_contiguous() });
            matrix.linear(&patches.get(index)?, bias.transpose()?.as_ref())
        };
        let y =
            Tensor::cat(&groups.iter().enumerate().map(product).collect::<Result<Vec<_>>>()?, 1)?;
        results.push(row_major(&y.reshape((own.images, own.positions(), own.outputs))?.t()?)?);
    }
    Tensor::cat(&results, 0)?.reshape(shape.result_dims())
}
