//! The layer of the one-import swap, and its constructors.

use super::request::{INPUT_RATIO, PATTERN, request};
use super::{SparseInputLinear, SparseLinear, stored};
use crate::ops::storage::bytes_of;
use crate::{Pattern, SparseMatrix};
use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;

/// A linear layer that is sparse where its builder asked for that, and dense otherwise.
///
/// # Shapes
/// `[.., inputs]` gives `[.., outputs]`.
#[derive(Debug, Clone)]
pub struct Linear(Kind);

#[derive(Debug, Clone)]
enum Kind {
    Dense(candle_nn::Linear),
    Sparse(SparseLinear),
    SparseInput(SparseInputLinear),
}

impl Linear {
    /// A dense layer, as `candle_nn::Linear::new` makes.
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> Self {
        candle_nn::Linear::new(weight, bias).into()
    }

    /// The same as [`new`](Self::new), under the name that candle-transformers' models call.
    pub fn from_weights(weight: Tensor, bias: Option<Tensor>) -> Self {
        Self::new(weight, bias)
    }

    /// The layer, if it is sparse.
    pub fn as_sparse(&self) -> Option<&SparseLinear> {
        if let Kind::Sparse(layer) = &self.0 { Some(layer) } else { None }
    }

    /// The layer, if it is dense.
    pub fn as_dense(&self) -> Option<&candle_nn::Linear> {
        if let Kind::Dense(layer) = &self.0 { Some(layer) } else { None }
    }

    /// The bias, `[outputs]`.
    pub fn bias(&self) -> Option<&Tensor> {
        match &self.0 {
            Kind::Dense(layer) => layer.bias(),
            Kind::Sparse(layer) => layer.bias(),
            Kind::SparseInput(layer) => layer.bias(),
        }
    }

    /// The bytes that the weight and the bias hold.
    pub fn size_in_bytes(&self) -> usize {
        let weight = match &self.0 {
            Kind::Dense(layer) => bytes_of(layer.weight()),
            Kind::Sparse(layer) => layer.weight().size_in_bytes(),
            Kind::SparseInput(layer) => layer.weight_bytes(),
        };
        weight + self.bias().map_or(0, bytes_of)
    }

    /// One layer with the outputs of several, and how many each gives. There is none unless all are
    /// constant, and all dense or all of about one density: others need different layouts.
    pub(crate) fn stacked(layers: &[&Self]) -> Result<Option<(Self, Vec<usize>)>> {
        let sparse: Option<Vec<_>> =
            layers.iter().map(|layer| Some(layer.as_sparse()?.weight())).collect();
        let dense: Option<Vec<_>> =
            layers.iter().map(|layer| Some(layer.as_dense()?.weight().clone())).collect();
        let share = |matrix: &SparseMatrix| {
            matrix.size_in_bytes() as f64 / (matrix.dims().0 * matrix.dims().1) as f64
        };
        let weights = match (&sparse, dense) {
            (Some(all), _)
                if all.iter().all(|one| (0.9..1.1).contains(&(share(one) / share(all[0])))) =>
            {
                all.iter().map(|one| one.to_dense()).collect::<Result<_>>()?
            }
            (_, Some(all)) => all,
            _ => return Ok(None),
        };
        let biases: Vec<_> = layers.iter().filter_map(|layer| layer.bias()).collect();
        let is_constant = !weights.iter().chain(biases.iter().copied()).any(Tensor::track_op);
        if !is_constant || ![0, layers.len()].contains(&biases.len()) {
            return Ok(None);
        }
        let widths = weights.iter().map(|weight| weight.dims()[0]).collect();
        let bias = (!biases.is_empty()).then(|| Tensor::cat(&biases, 0)).transpose()?;
        let whole = candle_nn::Linear::new(Tensor::cat(&weights, 0)?, bias);
        drop(weights);
        let whole =
            if sparse.is_some() { SparseLinear::from_linear(&whole)?.into() } else { whole.into() };
        Ok(Some((whole, widths)))
    }
}

impl From<candle_nn::Linear> for Linear {
    fn from(layer: candle_nn::Linear) -> Self {
        Self(Kind::Dense(layer))
    }
}

impl From<SparseLinear> for Linear {
    fn from(layer: SparseLinear) -> Self {
        Self(Kind::Sparse(layer))
    }
}

impl From<SparseInputLinear> for Linear {
    fn from(layer: SparseInputLinear) -> Self {
        Self(Kind::SparseInput(layer))
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match &self.0 {
            Kind::Dense(layer) => layer.forward(x),
            Kind::Sparse(layer) => layer.forward(x),
            Kind::SparseInput(layer) => layer.forward(x),
        }
    }
}

/// Loads a layer with a bias, as `candle_nn::linear` does. See [`linear_b`].
pub fn linear(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(in_dim, out_dim, true, vb)
}

/// Loads a layer without a bias, as `candle_nn::linear_no_bias` does. See [`linear_b`].
pub fn linear_no_bias(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(in_dim, out_dim, false, vb)
}

/// Loads a layer, as `candle_nn::linear_b` does. It is sparse if [`pruned`](crate::pruned) names it,
/// or if the checkpoint holds it compressed, in which case no dense copy is made.
///
/// # Errors
/// If a tensor is missing or has another shape, or the weights cannot be pruned. The message names
/// the layer.
pub fn linear_b(in_dim: usize, out_dim: usize, bias: bool, vb: VarBuilder) -> Result<Linear> {
    load(in_dim, out_dim, bias, &vb).map_err(in_layer(&vb.prefix()))
}

fn load(in_dim: usize, out_dim: usize, bias: bool, vb: &VarBuilder) -> Result<Linear> {
    let pattern = request(vb, PATTERN)?.map(|text| text.parse::<Pattern>()).transpose()?;
    let ratio = request(vb, INPUT_RATIO)?
        .map(|text| text.parse::<f64>().map_err(candle_core::Error::msg))
        .transpose()?;
    let dense = match stored::layer((out_dim, in_dim), bias, vb)? {
        Some(stored) if pattern.is_none() && ratio.is_none() => return Ok(stored.into()),
        Some(stored) => candle_nn::Linear::new(stored.weight().to_dense()?, stored.bias().cloned()),
        None => candle_nn::linear_b(in_dim, out_dim, bias, vb.clone())?,
    };
    Ok(match (pattern, ratio) {
        (None, None) => dense.into(),
        (Some(pattern), None) => SparseLinear::prune(&dense, &pattern)?.into(),
        (None, Some(ratio)) => SparseInputLinear::keep_ratio(&dense, ratio)?.into(),
        (Some(_), Some(_)) => {
            crate::error::fail!("both sparse weights and sparse inputs: expected one")
        }
    })
}

/// Puts a layer's name before an error.
pub(crate) fn in_layer(name: &str) -> impl Fn(candle_core::Error) -> candle_core::Error {
    move |error| candle_core::Error::Msg(format!("layer {name:?}: {error}"))
}
