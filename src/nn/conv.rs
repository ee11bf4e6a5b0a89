//! As `candle_nn::conv`, with convolutions that are sparse where their builder asked for that.
//!
//! A convolution's weight is pruned and rounded as the matrix `[outputs, kernel positions × inputs]`, whose input channels
//! run fastest. One whose groups have a single input channel stays dense, and has a kernel of its own.

pub use candle_nn::conv::*;

use super::input::{Apply, Input};
use super::linear::Linear;
use super::profile::operator;
use super::{BatchNorm, load, provenance};
use crate::error::{ensure, in_layer};
use crate::format::Convolution;
use crate::ops::pool::among_candles;
use candle_core::conv::CudnnFwdAlgo;
use candle_core::{Module, ModuleT, Result, Tensor};
use candle_nn::VarBuilder;
use std::sync::OnceLock;

/// What `Conv1d` and `Conv2d` share.
#[derive(Debug, Clone)]
struct Conv {
    layer: Linear,
    /// Of the dense weight.
    shape: Vec<usize>,
}

fn stays_dense(shape: &[usize]) -> bool {
    shape.get(1) == Some(&1) || shape.contains(&0)
}

impl Conv {
    fn new(weight: Tensor, bias: Option<Tensor>, axes: usize) -> Self {
        let shape = weight.dims().to_vec();
        let is_dense = stays_dense(&shape) || shape.len() != axes + 2;
        Self {
            layer: if is_dense {
                candle_nn::Linear::new(weight, bias).into()
            } else {
                provenance::layer_of(weight, bias)
            },
            shape,
        }
    }

    fn load(
        [inputs, outputs, size, groups, axes]: [usize; 5],
        has_bias: bool,
        vb: VarBuilder,
    ) -> Result<Self> {
        let check = || -> Result<()> {
            ensure!(
                groups > 0 && inputs.is_multiple_of(groups) && outputs.is_multiple_of(groups),
                "{groups} groups: expected a number that divides the {inputs} inputs and the {outputs} outputs"
            );
            Ok(())
        };
        check().map_err(in_layer(&vb.prefix()))?;
        let shape = [vec![outputs, inputs / groups], vec![size; axes]].concat();
        let layer = if stays_dense(&shape) {
            load::dense(&shape, has_bias, &vb)?.into()
        } else {
            load::layer(&shape, has_bias, &vb)?
        };
        Ok(Self { layer, shape })
    }

    fn weight(&self) -> &Tensor {
        self.layer.weight_as(self.shape.get(2..).unwrap_or_default())
    }

    fn forward(
        &self,
        x: &Tensor,
        [axes, stride, padding, dilation, groups]: [usize; 5],
        algorithm: Option<CudnnFwdAlgo>,
    ) -> Result<Tensor> {
        ensure!(
            self.shape.len() == axes + 2,
            "a weight of shape {:?}: expected {} sizes",
            self.shape,
            axes + 2
        );
        let pair = |value: usize, neutral: usize| [if axes == 2 { value } else { neutral }, value];
        let convolution = Convolution {
            axes,
            kernel: [pair(self.shape[2], 1)[0], self.shape[axes + 1]],
            stride: pair(stride, 1),
            padding: pair(padding, 0),
            dilation: pair(dilation, 1),
            groups,
        };
        among_candles(x, || match self.layer.fixed().and(self.layer.as_dense()) {
            Some(dense) if stays_dense(&self.shape) => {
                operator("depthwise convolutions", x, || {
                    convolution.dense(x, dense.weight(), dense.bias(), algorithm)
                })
            }
            Some(dense) => convolution.dense(x, dense.weight(), dense.bias(), algorithm),
            None => self.layer.apply(Input { x, convolution: Some(convolution) }),
        })
    }
}

/// As `candle_nn::Conv1d`.
///
/// # Shapes
/// `[batch, inputs, length]` gives a contiguous `[batch, outputs, new length]`.
#[derive(Debug, Clone)]
pub struct Conv1d {
    conv: Conv,
    config: Conv1dConfig,
}

impl Conv1d {
    /// From a weight of `[outputs, inputs / groups, size]`, and otherwise as [`Linear::new`].
    pub fn new(weight: Tensor, bias: Option<Tensor>, config: Conv1dConfig) -> Self {
        Self { conv: Conv::new(weight, bias, 1), config }
    }

    /// Its stride, padding, dilation and groups.
    pub fn config(&self) -> &Conv1dConfig {
        &self.config
    }

    /// The weight in its dense shape, and otherwise as [`Linear::weight`].
    pub fn weight(&self) -> &Tensor {
        self.conv.weight()
    }

    /// The bias, `[outputs]`.
    pub fn bias(&self) -> Option<&Tensor> {
        self.conv.layer.bias()
    }

    /// The bytes that the weight and the bias hold.
    pub fn size_in_bytes(&self) -> usize {
        self.conv.layer.size_in_bytes()
    }
}

impl Module for Conv1d {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let Conv1dConfig { padding, stride, dilation, groups, cudnn_fwd_algo } = self.config;
        self.conv.forward(x, [1, stride, padding, dilation, groups], cudnn_fwd_algo)
    }
}

/// As `candle_nn::Conv2d`.
///
/// # Shapes
/// `[batch, inputs, height, width]` gives a contiguous `[batch, outputs, new height, new width]`.
#[derive(Debug, Clone)]
pub struct Conv2d {
    conv: Conv,
    config: Conv2dConfig,
    /// Those that a compressed or tracked layer absorbed. They follow it, so that it stays the layer of its name.
    norms: Vec<BatchNorm>,
    /// The dense layer that does the same, once its weights have been asked for.
    folded: OnceLock<Option<candle_nn::Conv2d>>,
}

impl Conv2d {
    /// From a weight of `[outputs, inputs / groups, height, width]`, and otherwise as [`Linear::new`].
    pub fn new(weight: Tensor, bias: Option<Tensor>, config: Conv2dConfig) -> Self {
        Self::of(Conv::new(weight, bias, 2), config)
    }

    fn of(conv: Conv, config: Conv2dConfig) -> Self {
        Self { conv, config, norms: Vec::new(), folded: OnceLock::new() }
    }

    /// Its stride, padding, dilation and groups.
    pub fn config(&self) -> &Conv2dConfig {
        &self.config
    }

    /// The weight in its dense shape, and otherwise as [`Linear::weight`].
    pub fn weight(&self) -> &Tensor {
        self.lend_folded().map_or_else(|| self.conv.weight(), candle_nn::Conv2d::weight)
    }

    /// The bias, `[outputs]`.
    pub fn bias(&self) -> Option<&Tensor> {
        self.lend_folded().map_or_else(|| self.conv.layer.bias(), candle_nn::Conv2d::bias)
    }

    /// The bytes that the weight and the bias hold.
    pub fn size_in_bytes(&self) -> usize {
        self.conv.layer.size_in_bytes()
    }

    /// One layer that gives what this one and then the norm do. It stays compressed, and tracked.
    ///
    /// # Errors
    /// If the norm has no weight and bias, or another number of channels.
    pub fn absorb_bn(&self, norm: &BatchNorm) -> Result<Self> {
        let both = Self {
            norms: [&self.norms[..], std::slice::from_ref(norm)].concat(),
            ..Self::of(self.conv.clone(), self.config)
        };
        let folded = both.fold()?;
        Ok(match self.conv.layer.fixed().and(self.conv.layer.as_dense()) {
            Some(_) => Self::new(folded.weight().clone(), folded.bias().cloned(), self.config),
            None => both,
        })
    }

    fn fold(&self) -> Result<candle_nn::Conv2d> {
        let weight = crate::ops::convolution::as_kernel(
            &self.conv.layer.try_weight()?,
            self.conv.shape.get(2..).unwrap_or_default(),
        )?;
        let own = candle_nn::Conv2d::new(
            weight,
            self.conv.layer.snapshot()?.bias().cloned(),
            self.config,
        );
        self.norms.iter().try_fold(own, |conv, norm| conv.absorb_bn(&norm.0))
    }

    fn lend_folded(&self) -> Option<&candle_nn::Conv2d> {
        self.norms.first().and_then(|_| self.folded.get_or_init(|| self.fold().ok()).as_ref())
    }
}

impl Module for Conv2d {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let Conv2dConfig { padding, stride, dilation, groups, cudnn_fwd_algo } = self.config;
        let y = self.conv.forward(x, [2, stride, padding, dilation, groups], cudnn_fwd_algo)?;
        self.norms.iter().try_fold(y, |y, norm| norm.forward_t(&y, false))
    }
}

/// Loads a convolution with a bias, as `candle_nn::conv1d` does.
///
/// # Errors
/// As [`linear_b`](super::linear_b), and if the groups do not divide the channels, or it is to skip inputs.
pub fn conv1d(
    in_channels: usize,
    out_channels: usize,
    kernel_size: usize,
    config: Conv1dConfig,
    vb: VarBuilder,
) -> Result<Conv1d> {
    Ok(Conv1d {
        conv: Conv::load([in_channels, out_channels, kernel_size, config.groups, 1], true, vb)?,
        config,
    })
}

/// As [`conv1d`], without a bias.
pub fn conv1d_no_bias(
    in_channels: usize,
    out_channels: usize,
    kernel_size: usize,
    config: Conv1dConfig,
    vb: VarBuilder,
) -> Result<Conv1d> {
    Ok(Conv1d {
        conv: Conv::load([in_channels, out_channels, kernel_size, config.groups, 1], false, vb)?,
        config,
    })
}

/// Loads a convolution with a bias, as `candle_nn::conv2d` does.
///
/// # Errors
/// As [`conv1d`].
pub fn conv2d(
    in_channels: usize,
    out_channels: usize,
    kernel_size: usize,
    config: Conv2dConfig,
    vb: VarBuilder,
) -> Result<Conv2d> {
    Ok(Conv2d::of(
        Conv::load([in_channels, out_channels, kernel_size, config.groups, 2], true, vb)?,
        config,
    ))
}

/// As [`conv2d`], without a bias.
pub fn conv2d_no_bias(
    in_channels: usize,
    out_channels: usize,
    kernel_size: usize,
    config: Conv2dConfig,
    vb: VarBuilder,
) -> Result<Conv2d> {
    Ok(Conv2d::of(
        Conv::load([in_channels, out_channels, kernel_size, config.groups, 2], false, vb)?,
        config,
    ))
}
