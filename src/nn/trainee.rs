//! Any layer while it trains, and the way back to the kind that it was.

use super::trainable::TrainableSparseLinear;
use super::{Linear, SparseInputLinear};
use crate::Precision;
use candle_core::{Module, Result, Tensor, Var};

#[derive(Clone)]
pub(crate) struct Trainee {
    kind: Kind,
    precision: Precision,
}

#[derive(Clone)]
enum Kind {
    Sparse(TrainableSparseLinear),
    /// The weight, the bias, and the layer that reads them if it skips inputs.
    Dense(Var, Option<Var>, Option<SparseInputLinear>),
}

impl Trainee {
    pub fn new(layer: &Linear) -> Result<Self> {
        let kind = match layer.as_sparse() {
            Some(sparse) => Kind::Sparse(TrainableSparseLinear::new(sparse)?),
            None => {
                let (dense, variable) =
                    (layer.to_dense()?, |tensor: &Tensor| Var::from_tensor(&tensor.detach()));
                let (weight, bias) =
                    (variable(dense.weight())?, dense.bias().map(variable).transpose()?);
                let reading =
                    |own: &SparseInputLinear| own.clone().reading(&weight, bias.as_deref());
                let skipping = layer.as_sparse_input().map(reading).transpose()?;
                Kind::Dense(weight, bias, skipping)
            }
        };
        Ok(Self { kind, precision: layer.precision() })
    }

    pub fn vars(&self) -> Vec<Var> {
        match &self.kind {
            Kind::Sparse(layer) => layer.vars(),
            Kind::Dense(weight, bias, _) => [weight].into_iter().chain(bias).cloned().collect(),
        }
    }

    /// A constant copy, in the precision that the layer had.
    pub fn frozen(&self) -> Result<Linear> {
        let (weight, bias, skipping) = match &self.kind {
            Kind::Sparse(layer) => return Ok(layer.freeze_as(self.precision)?.into()),
            Kind::Dense(weight, bias, skipping) => (weight, bias, skipping),
        };
        let constant = |variable: &Var| variable.detach().copy();
        let dense =
            candle_nn::Linear::new(constant(weight)?, bias.as_ref().map(constant).transpose()?);
        Ok(match skipping {
            Some(layer) => SparseInputLinear::exact(&dense, layer.selection())?
                .quantize(self.precision)?
                .into(),
            None => dense.into(),
        })
    }
}

impl Module for Trainee {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match &self.kind {
            Kind::Sparse(layer) => layer.forward(x),
            Kind::Dense(.., Some(layer)) => layer.forward(x),
            Kind::Dense(weight, bias, None) => {
                candle_nn::Linear::new(weight.as_tensor().clone(), bias.as_deref().cloned())
                    .forward(x)
            }
        }
    }
}
