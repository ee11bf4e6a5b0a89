//! What a model has asked a tracked builder for: its swapped layers, and its other tensors.

use super::gradient_check::GradientCheck;
use super::layer::Layer;
use super::linear::Linear;
use super::slot::{Hook, Slot};
use crate::error::ensure;
use crate::format::checkpoint::VERSION_KEY;
use crate::io::Checkpoint;
use crate::lock::locked;
use crate::{Pattern, SparseMatrix};
use candle_core::{DType, Device, Result, Tensor};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

pub(crate) struct Entry {
    pub name: String,
    pub slot: Arc<Slot<Linear>>,
    pub form: LayerForm,
    /// What the layer was last pruned to, where that is known.
    pub pattern: Mutex<Option<Pattern>>,
}

/// What a model expects of a layer, whatever stands in its slot.
#[derive(Debug, Clone)]
pub(crate) struct LayerForm {
    /// Outputs and inputs.
    pub dims: (usize, usize),
    pub has_bias: bool,
    pub dtype: DType,
    pub device: Device,
}

impl Entry {
    /// The layer with its present values.
    pub fn snapshot(&self) -> Result<Layer> {
        self.slot.current().snapshot()
    }

    pub fn replace(&self, layer: Layer) {
        self.slot.replace(Linear::of(layer))
    }

    /// Whether `train` has made variables of it.
    pub fn is_training(&self) -> bool {
        self.slot.current().training().is_some_and(|training| !training.vars.is_empty())
    }

    /// The pattern that `layer`, which is this entry's, follows.
    pub fn pattern_of(&self, layer: &Layer) -> Result<Pattern> {
        match (layer, *locked(&self.pattern)) {
            (Layer::Sparse(_), Some(known)) => Ok(known),
            (Layer::Sparse(sparse), None) => sparse.weight().detect_pattern(),
            _ => Ok(Pattern::DENSE),
        }
    }
}

/// Hooks on some layers, which are removed when this is dropped, even by a panic.
pub(crate) struct Hooks<'a>(&'a [Arc<Entry>]);

impl<'a> Hooks<'a> {
    /// `hook` gets each entry's index.
    pub fn new(entries: &'a [Arc<Entry>], hook: impl Fn(usize) -> Hook) -> Self {
        entries
            .iter()
            .enumerate()
            .for_each(|(index, entry)| entry.slot.set_hook(Some(hook(index))));
        Self(entries)
    }
}

impl Drop for Hooks<'_> {
    fn drop(&mut self) {
        self.0.iter().for_each(|entry| entry.slot.set_hook(None));
    }
}

#[derive(Clone)]
pub(crate) enum Served {
    Tensor(Tensor),
    /// A table that was loaded quantised, under the name of its weight.
    Levels(SparseMatrix),
}

#[derive(Default)]
pub(crate) struct Registry {
    /// In the order of their loading.
    pub layers: Mutex<Vec<Arc<Entry>>>,
    /// Each with how often the model has taken it.
    tensors: Mutex<BTreeMap<String, (Served, usize)>>,
    pub source: Option<Checkpoint>,
    pub gradients: GradientCheck,
}

impl Registry {
    pub fn new(source: Option<Checkpoint>) -> Self {
        Self { source, ..Self::default() }
    }

    /// The layer for the model to hold. A name that is loaded again gives the same one.
    pub fn add(
        &self,
        name: &str,
        layer: Linear,
        form: LayerForm,
        pattern: Option<Pattern>,
    ) -> Result<Linear> {
        let mut layers = locked(&self.layers);
        if let Some(earlier) = layers.iter().find(|entry| entry.name == name) {
            let kind = |form: &LayerForm| (form.dims, form.has_bias, form.dtype);
            ensure!(
                kind(&earlier.form) == kind(&form) && earlier.form.device.same_device(&form.device),
                "layer {name:?} is loaded again as {form:?}: expected {:?}, as before",
                earlier.form
            );
            return Ok(Linear::in_slot(earlier.slot.clone()));
        }
        let slot = Arc::new(Slot::new(layer));
        layers.push(
            Entry { name: name.into(), slot: slot.clone(), form, pattern: pattern.into() }.into(),
        );
        Ok(Linear::in_slot(slot))
    }

    /// Counts a tensor that the builder has served.
    pub fn count(&self, name: &str, tensor: &Tensor) {
        if name != VERSION_KEY {
            locked(&self.tensors)
                .entry(name.into())
                .or_insert((Served::Tensor(tensor.clone()), 0))
                .1 += 1;
        }
    }

    /// Takes back one count, for a tensor that a constructor read as a part of its layer.
    pub fn uncount(&self, name: &str) {
        let mut tensors = locked(&self.tensors);
        match tensors.get_mut(name) {
            Some((_, count @ 2..)) => *count -= 1,
            _ => drop(tensors.remove(name)),
        }
    }

    /// Says what the model holds under a name, which need not have passed through the builder as a tensor.
    pub fn set(&self, name: String, served: Served) {
        locked(&self.tensors)
            .entry(name)
            .and_modify(|own| *own = (served.clone(), own.1 + 1))
            .or_insert((served, 1));
    }

    pub fn tensors(&self) -> BTreeMap<String, Served> {
        locked(&self.tensors).iter().map(|(name, own)| (name.clone(), own.0.clone())).collect()
    }
}
