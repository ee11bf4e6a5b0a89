//! Prunes the linear layers of any module, where they are.

use super::SparseLinear;
use super::host::Transposed;
use super::swap::Linear;
use super::walk::map_layers;
use crate::Pattern;
use crate::error::{Error, Result};
use burn::module::{Module, ModuleMapper, Param};
use burn::tensor::{Tensor, TensorData};
use std::collections::HashSet;

/// Prunes by magnitude each linear layer that `pattern_of` gives a pattern for. It gets the layer's
/// path, such as `blocks.0.up`.
///
/// Our [`Linear`] is then packed. Burn's own gets zeros and stays dense, since a module's
/// types cannot change: [`SparseLinear::from_linear`] then makes one smaller and faster.
///
/// # Errors
/// If a chosen weight cannot be pruned. The message names the layer.
pub fn prune_module<M: Module>(
    module: M,
    mut pattern_of: impl FnMut(&str) -> Option<Pattern>,
) -> Result<M> {
    let mut ours = HashSet::new();
    let module = map_layers(module, |name, layer| {
        ours.insert(name.to_string());
        let Some(pattern) = pattern_of(name) else { return Ok(None) };
        let precision = layer.as_sparse().map(SparseLinear::precision).unwrap_or_default();
        let dense = layer.to_prunable()?;
        let packed = SparseLinear::prune(&dense, &pattern)?.quantize(precision)?;
        Ok(Some(Linear::in_place_of(dense, packed)))
    })?;
    let pattern_of = |name: &str| if ours.contains(name) { None } else { pattern_of(name) };
    let mut pruner = Pruner { pattern_of, path: Vec::new(), in_linear: false, fault: None };
    let module = module.map(&mut pruner);
    pruner.fault.map_or(Ok(module), Err)
}

struct Pruner<F> {
    pattern_of: F,
    path: Vec<String>,
    in_linear: bool,
    fault: Option<Error>,
}

impl<F: FnMut(&str) -> Option<Pattern>> ModuleMapper for Pruner<F> {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.in_linear = (name, container) == ("weight", "Struct:Linear");
        self.path.push(name.into());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.in_linear = false;
        self.path.pop();
    }

    fn map_float<const D: usize>(&mut self, weight: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if !self.in_linear || self.fault.is_some() {
            return weight;
        }
        let layer = self.path[..self.path.len() - 1].join(".");
        match (self.pattern_of)(&layer).map(|pattern| pruned(weight.val(), &pattern)) {
            Some(Ok(pruned)) => weight.map(|old| pruned.set_require_grad(old.is_require_grad())),
            Some(Err(error)) => {
                self.fault = Some(Error::new(format!("layer {layer:?}: {error}")));
                weight
            }
            None => weight,
        }
    }
}

fn pruned<const D: usize>(weight: Tensor<D>, pattern: &Pattern) -> Result<Tensor<D>> {
    let transposed = Transposed::of(weight.clone())?;
    let (keep, (outputs, inputs)) = (transposed.mask(pattern), transposed.dims);
    let places =
        (0..inputs).flat_map(|input| (0..outputs).map(move |output| output * inputs + input));
    let values = places.map(|at| if keep[at] == 0 { 0.0 } else { transposed.values[at] }).collect();
    Ok(Tensor::from_data(
        TensorData::new(values, weight.shape()),
        (&weight.device(), weight.dtype()),
    ))
}
