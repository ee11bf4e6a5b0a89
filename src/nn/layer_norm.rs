//! As `candle_nn::layer_norm`, with one kernel that also passes gradients on.

pub use candle_nn::layer_norm::*;

use crate::ops::fused::Norm;
use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;

/// As `candle_nn::LayerNorm`.
///
/// # Shapes
/// `[.., size]` gives the same.
#[derive(Debug, Clone)]
pub struct LayerNorm(pub(crate) Norm);

impl LayerNorm {
    /// From a weight and a bias of `[size]`.
    pub fn new(weight: Tensor, bias: Tensor, eps: f64) -> Self {
        candle_nn::LayerNorm::new(weight, bias, eps).into()
    }

    /// From a weight of `[size]`.
    pub fn new_no_bias(weight: Tensor, eps: f64) -> Self {
        candle_nn::LayerNorm::new_no_bias(weight, eps).into()
    }

    /// One that does not remove the mean.
    pub fn rms_norm(weight: Tensor, eps: f64) -> Self {
        candle_nn::LayerNorm::rms_norm(weight, eps).into()
    }

    /// The weight, `[size]`.
    pub fn weight(&self) -> &Tensor {
        &self.0.weight
    }

    /// The bias, `[size]`.
    pub fn bias(&self) -> Option<&Tensor> {
        self.0.bias.as_ref()
    }

    /// What is added to the variance.
    pub fn eps(&self) -> f64 {
        self.0.epsilon
    }

    /// Whether it subtracts the mean, as an RMS norm does not.
    pub fn remove_mean(&self) -> bool {
        self.0.removes_mean
    }
}

impl From<candle_nn::LayerNorm> for LayerNorm {
    fn from(norm: candle_nn::LayerNorm) -> Self {
        Self(Norm {
            weight: norm.weight().clone(),
            bias: norm.bias().cloned(),
            epsilon: norm.eps(),
            removes_mean: norm.remove_mean(),
        })
    }
}

impl Module for LayerNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        super::profile::operator("layer norms", x, || self.0.of(x, None))
    }
}

/// Loads a norm, as `candle_nn::layer_norm` does.
pub fn layer_norm<C: Into<LayerNormConfig>>(
    size: usize,
    config: C,
    vb: VarBuilder,
) -> Result<LayerNorm> {
    candle_nn::layer_norm(size, config, vb).map(Into::into)
}

/// Loads a norm without a bias, as `candle_nn::layer_norm_no_bias` does.
pub fn layer_norm_no_bias(size: usize, eps: f64, vb: VarBuilder) -> Result<LayerNorm> {
    candle_nn::layer_norm_no_bias(size, eps, vb).map(Into::into)
}

/// As `candle_nn::RmsNorm`.
///
/// # Shapes
/// `[.., size]` gives the same.
#[derive(Debug, Clone)]
pub struct RmsNorm(LayerNorm);

impl RmsNorm {
    /// From a weight of `[size]`.
    pub fn new(weight: Tensor, eps: f64) -> Self {
        Self(LayerNorm::rms_norm(weight, eps))
    }

    /// The same norm under the other type.
    pub fn into_inner(self) -> LayerNorm {
        self.0
    }

    /// The weight, `[size]`.
    pub fn weight(&self) -> &Tensor {
        self.0.weight()
    }

    /// What is added to the mean square.
    pub fn eps(&self) -> f64 {
        self.0.eps()
    }

    /// The same as `forward`, which passes gradients on too.
    pub fn forward_diff(&self, x: &Tensor) -> Result<Tensor> {
        self.forward(x)
    }
}

impl Module for RmsNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.0.forward(x)
    }
}

/// Loads a norm, as `candle_nn::rms_norm` does.
pub fn rms_norm(size: usize, eps: f64, vb: VarBuilder) -> Result<RmsNorm> {
    Ok(RmsNorm(candle_nn::rms_norm(size, eps, vb)?.into_inner().into()))
}
