//! As `candle_nn::batch_norm`, with one pass over the input outside training.

pub use candle_nn::batch_norm::*;

use super::profile::operator;
use super::registry::{Served, start_of};
use super::request::Request;
use candle_core::{ModuleT, Result, Tensor};
use candle_nn::VarBuilder;

/// As `candle_nn::BatchNorm`.
///
/// # Shapes
/// `[batch, channels, ..]` gives the same.
#[derive(Debug, Clone)]
pub struct BatchNorm(pub(super) candle_nn::BatchNorm);

impl BatchNorm {
    /// From four tensors of `[channels]`.
    pub fn new(
        channels: usize,
        mean: Tensor,
        variance: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: f64,
    ) -> Result<Self> {
        candle_nn::BatchNorm::new(channels, mean, variance, weight, bias, eps).map(Self)
    }

    /// One with neither a weight nor a bias.
    pub fn new_no_bias(channels: usize, mean: Tensor, variance: Tensor, eps: f64) -> Result<Self> {
        candle_nn::BatchNorm::new_no_bias(channels, mean, variance, eps).map(Self)
    }

    /// As [`new`](Self::new), with the share that a batch has in the running statistics.
    pub fn new_with_momentum(
        channels: usize,
        mean: Tensor,
        variance: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: f64,
        momentum: f64,
    ) -> Result<Self> {
        candle_nn::BatchNorm::new_with_momentum(
            channels, mean, variance, weight, bias, eps, momentum,
        )
        .map(Self)
    }

    /// As [`new_no_bias`](Self::new_no_bias), with that share.
    pub fn new_no_bias_with_momentum(
        channels: usize,
        mean: Tensor,
        variance: Tensor,
        eps: f64,
        momentum: f64,
    ) -> Result<Self> {
        candle_nn::BatchNorm::new_no_bias_with_momentum(channels, mean, variance, eps, momentum)
            .map(Self)
    }

    /// `[channels]`.
    pub fn running_mean(&self) -> &Tensor {
        self.0.running_mean()
    }

    /// `[channels]`.
    pub fn running_var(&self) -> &Tensor {
        self.0.running_var()
    }

    /// What is added to the variance.
    pub fn eps(&self) -> f64 {
        self.0.eps()
    }

    /// Both are `[channels]`.
    pub fn weight_and_bias(&self) -> Option<(&Tensor, &Tensor)> {
        self.0.weight_and_bias()
    }

    /// The share that a batch has in the running statistics.
    pub fn momentum(&self) -> f64 {
        self.0.momentum()
    }

    /// Normalises by the batch's own statistics, and adds them to the running ones.
    pub fn forward_train(&self, x: &Tensor) -> Result<Tensor> {
        self.0.forward_train(x)
    }
}

impl From<candle_nn::BatchNorm> for BatchNorm {
    fn from(norm: candle_nn::BatchNorm) -> Self {
        Self(norm)
    }
}

impl ModuleT for BatchNorm {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        operator("batch norms", x, || {
            if train { self.forward_train(x) } else { crate::ops::fused::batch_norm(&self.0, x) }
        })
    }
}

/// Loads a norm, as `candle_nn::batch_norm` does.
pub fn batch_norm<C: Into<BatchNormConfig>>(
    channels: usize,
    config: C,
    vb: VarBuilder,
) -> Result<BatchNorm> {
    let norm = BatchNorm(candle_nn::batch_norm(channels, config, vb.clone())?);
    // Training changes the norm's own copies of the statistics, so those are the ones to save.
    if let Some((registry, name)) = Request::about(&vb).tracker {
        for (part, tensor) in
            [("running_mean", norm.running_mean()), ("running_var", norm.running_var())]
        {
            registry.set(format!("{}{part}", start_of(&name)), Served::Tensor(tensor.clone()));
        }
    }
    Ok(norm)
}
