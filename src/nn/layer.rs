//! The kinds that a linear layer can be, whoever holds it.

use super::input::{Apply, Input};
use super::sparse_input::{Selection, SparseInputLinear};
use super::sparse_linear::SparseLinear;
use crate::error::fail;
use crate::format::Rounded;
use crate::ops::convolution::as_matrix;
use crate::ops::storage::bytes_of;
use crate::{Precision, SparseMatrix};
use candle_core::{DType, Device, Module, Result, Tensor};

#[derive(Debug, Clone)]
pub(crate) enum Layer {
    /// A convolution's weight keeps its own shape here, since it may be a variable.
    Dense(candle_nn::Linear),
    Sparse(SparseLinear),
    SparseInput(SparseInputLinear),
}

impl Layer {
    /// With exact values: the weight's non-zeros or, under a selection of the inputs, all of it.
    pub fn exact(dense: &candle_nn::Linear, selection: Option<Selection>) -> Result<Self> {
        match selection {
            Some(selection) => SparseInputLinear::exact(dense, selection).map(Self::SparseInput),
            None => SparseLinear::from_linear(dense).map(Self::Sparse),
        }
    }

    pub fn quantized(
        levels: Rounded,
        bias: Option<Tensor>,
        selection: Option<Selection>,
        (dtype, device): (DType, &Device),
    ) -> Result<Self> {
        Ok(match selection {
            Some(selection) => Self::SparseInput(SparseInputLinear::quantized(
                levels,
                bias.as_ref(),
                selection,
                (dtype, device),
            )?),
            None => Self::Sparse(SparseLinear::new(
                SparseMatrix::from_rounded(&levels, dtype, device)?,
                bias,
            )?),
        })
    }

    /// Its weight, unless that is a plain tensor.
    pub fn matrix(&self) -> Option<&SparseMatrix> {
        match self {
            Self::Dense(_) => None,
            Self::Sparse(layer) => Some(layer.weight()),
            Self::SparseInput(layer) => layer.levels(),
        }
    }

    /// Which inputs it keeps, unless it takes all.
    pub fn selection(&self) -> Option<Selection> {
        if let Self::SparseInput(layer) = self { Some(layer.selection()) } else { None }
    }

    /// `[outputs, inputs]`, with its zeros.
    pub fn weight(&self) -> Result<Tensor> {
        match self {
            Self::Dense(layer) => as_matrix(layer.weight()),
            Self::Sparse(layer) => layer.weight().to_dense(),
            Self::SparseInput(layer) => layer.to_dense(),
        }
    }

    pub fn bias(&self) -> Option<&Tensor> {
        match self {
            Self::Dense(layer) => layer.bias(),
            Self::Sparse(layer) => layer.bias(),
            Self::SparseInput(layer) => layer.bias(),
        }
    }

    /// The layer with its zeros, taking all its inputs.
    pub fn to_dense(&self) -> Result<candle_nn::Linear> {
        Ok(candle_nn::Linear::new(self.weight()?, self.bias().cloned()))
    }

    pub fn precision(&self) -> Precision {
        self.matrix().map_or(Precision::Exact, SparseMatrix::precision)
    }

    pub fn size_in_bytes(&self) -> usize {
        let weight = match self {
            Self::Dense(layer) => bytes_of(layer.weight()),
            Self::Sparse(layer) => layer.weight().size_in_bytes(),
            Self::SparseInput(layer) => layer.size_in_bytes(),
        };
        weight + self.bias().map_or(0, bytes_of)
    }

    /// One layer with the outputs of several. There is none unless all are constant, and all dense or all of one
    /// layout and about one density.
    pub fn stacked(layers: &[&Self]) -> Result<Option<Self>> {
        let biases: Vec<_> = layers.iter().filter_map(|layer| layer.bias()).collect();
        if biases.iter().any(|bias| bias.track_op()) || ![0, layers.len()].contains(&biases.len()) {
            return Ok(None);
        }
        let (mut tensors, mut matrices) = (Vec::new(), Vec::new());
        for layer in layers {
            match layer {
                Self::Dense(layer) if !layer.weight().track_op() => tensors.push(layer.weight()),
                Self::Sparse(layer) => matrices.push(layer.weight().clone()),
                _ => return Ok(None),
            }
        }
        let bias = (!biases.is_empty()).then(|| Tensor::cat(&biases, 0)).transpose()?;
        match (tensors.len(), matrices.len()) {
            (_, 0) => {
                Ok(Some(Self::Dense(candle_nn::Linear::new(Tensor::cat(&tensors, 0)?, bias))))
            }
            (0, _) => SparseMatrix::stacked(&matrices)?
                .map(|whole| SparseLinear::new(whole, bias).map(Self::Sparse))
                .transpose(),
            _ => Ok(None),
        }
    }
}

impl Apply for Layer {
    fn apply(&self, Input { x, convolution }: Input) -> Result<Tensor> {
        match (self, convolution) {
            (Self::Dense(layer), None) => crate::ops::strided::linear(layer, x),
            (Self::Sparse(layer), None) => layer.forward(x),
            (Self::SparseInput(layer), None) => layer.forward(x),
            (Self::Dense(layer), Some(own)) => own.dense(x, layer.weight(), layer.bias(), None),
            (Self::Sparse(layer), Some(own)) => own.packed(x, layer.weight(), layer.bias()),
            (Self::SparseInput(_), Some(_)) => {
                fail!("a convolution that skips inputs: expected one that takes all")
            }
        }
    }
}
