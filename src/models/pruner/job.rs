//! The layers of a checkpoint that are still to be compressed, as the engine takes them.

use crate::cpu::Rule;
use crate::fit::{Member, Method, Recipe, Subject};
use crate::format::checkpoint::levels::Threshold;
use crate::lock::locked;
use crate::models::parts::sublayer::Layer;
use crate::nn::Linear;
use crate::{Precision, SparseInputLinear, SparseLinear, SparseMatrix};
use candle_core::{DType, Result, Tensor};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

/// Takes each layer's name, its pruned weight, its error, and the threshold of its inputs.
pub type Sink<'a> = &'a mut dyn FnMut(&str, SparseMatrix, f64, f32) -> Result<()>;

pub struct Job<'a> {
    /// The share of its inputs that a layer is to skip, unless the findings have its own.
    pub skipped: f64,
    pub skipped_neurons: f64,
    pub method: Method,
    /// With their dtypes and recipes.
    pub pending: BTreeMap<String, (DType, Recipe)>,
    pub sink: Sink<'a>,
    pub findings: &'a Mutex<Findings>,
}

/// What a run has settled beside the weights, as the [`Pruner`](super::Pruner)'s methods give it.
#[derive(Default)]
pub struct Findings {
    pub rare_experts: Vec<(String, usize)>,
    pub skipped_inputs: BTreeMap<String, f64>,
    pub neuron_cutoffs: Vec<(String, Tensor)>,
}

pub struct Chosen {
    dense: Layer,
    dtype: DType,
    recipe: Recipe,
    skipped: f64,
    /// The layer that the calibration goes on through, and what the sink takes.
    fitted: Mutex<Option<(Linear, SparseMatrix, f64, f32)>>,
}

impl Job<'_> {
    /// Those of some layers that are pending.
    pub fn take<'a>(&mut self, layers: impl Iterator<Item = &'a Layer>) -> Arc<[Chosen]> {
        let chosen = |dense: &Layer| {
            let (dtype, recipe) = self.pending.remove(&dense.name)?;
            let skipped = *locked(self.findings)
                .skipped_inputs
                .entry(dense.name.clone())
                .or_insert(self.skipped);
            Some(Chosen { dense: dense.clone(), dtype, recipe, skipped, fitted: Mutex::default() })
        };
        layers.filter_map(chosen).collect()
    }

    pub fn hand_over(&mut self, members: &[Chosen]) -> Result<()> {
        for member in members {
            if let Some((_, weight, error, threshold)) = locked(&member.fitted).take() {
                (self.sink)(member.name(), weight, error, threshold)?;
            }
        }
        Ok(())
    }
}

impl Chosen {
    pub fn name(&self) -> &str {
        &self.dense.name
    }

    /// Puts its fitted layer in the place of the dense one of its name.
    pub fn replace(&self, layer: &mut Layer) {
        if let Some(fitted) = locked(&self.fitted).as_ref().filter(|_| layer.name == self.name()) {
            layer.linear = fitted.0.clone();
        }
    }
}

/// A fitted layer for the calibration to go on through.
pub fn in_f32(weight: &SparseMatrix, bias: Option<Tensor>) -> Result<Linear> {
    let weight = match weight.device().is_cuda() {
        // A GPU would round its inputs and results to bf16.
        true => weight.to_dtype(DType::F32)?.quantize(Precision::Exact)?,
        false => weight.clone(),
    };
    Ok(SparseLinear::new(weight, bias)?.into())
}

impl Member<Tensor> for Chosen {
    fn subject(&self) -> Result<Subject<'_, Tensor>> {
        let (weight, float) = (self.dense.linear.try_weight()?, self.dtype.try_into()?);
        Ok(Subject { name: self.name(), weight, float, recipe: self.recipe })
    }

    fn settle(&self, weight: SparseMatrix, error: f64, threshold: f32) -> Result<()> {
        let bias = self.dense.linear.bias().cloned();
        let layer = if threshold > 0.0 {
            let dense = candle_nn::Linear::new(weight.to_dtype(DType::F32)?.to_dense()?, bias);
            let threshold = Threshold { magnitude: threshold, share: self.skipped as f32 };
            SparseInputLinear::exact(&dense, threshold.into())?.into()
        } else {
            in_f32(&weight, bias)?
        };
        *locked(&self.fitted) = Some((layer, weight, error, threshold));
        Ok(())
    }

    fn skipped(&self) -> f64 {
        self.skipped
    }

    fn kept(&self, x: Tensor, threshold: f32) -> Result<Tensor> {
        crate::ops::selection::masked(&x, Rule::calibrated(threshold, self.skipped as f32))
    }

    fn bias(&self) -> Option<Tensor> {
        self.dense.linear.bias().and_then(|bias| bias.unsqueeze(0).ok())
    }
}
