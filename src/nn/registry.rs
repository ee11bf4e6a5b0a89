//! What a model has asked a tracked builder for: its swapped layers, and its other tensors.

use super::gradient_check::GradientCheck;
use super::layer::Layer;
use super::linear::Linear;

use super::slot::{Hook, Slot};
use crate::error::ensure;
use crate::format::checkpoint::VERSION_KEY;
use crate::format::matrix_dims;
use crate::io::Checkpoint;
use crate::lock::locked;
use crate::{Pattern, SparseMatrix};
use candle_core::{DType, Device, Result, Tensor, TensorId};
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

/// The start of the names of a layer's tensors.
pub(crate) fn start_of(layer: &str) -> String {
    if layer.is_empty() { String::new() } else { format!("{layer}.") }
}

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
    /// Of its dense weight.
    pub shape: Vec<usize>,
    /// Of its matrix.
    pub dims: (usize, usize),
    pub dtype: DType,
    pub device: Device,
    /// The name of its weight.
    pub weight: String,
    pub bias: Option<BiasOrigin>,
}

#[derive(Debug, Clone)]
pub(crate) enum BiasOrigin {
    /// The builder's tensor of this name.
    Named(String),
    /// The model worked it out, and will again when it loads.
    Computed(Tensor),
}

impl PartialEq for BiasOrigin {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Named(own), Self::Named(other)) => own == other,
            (Self::Computed(own), Self::Computed(other)) => own.id() == other.id(),
            _ => false,
        }
    }
}

impl LayerForm {
    /// Of the layer `name` as a constructor loads it, with no bias.
    pub fn new(name: &str, shape: &[usize], (dtype, device): (DType, &Device)) -> Self {
        let (dims, weight) = (matrix_dims(shape), format!("{}weight", start_of(name)));
        Self { shape: shape.into(), dims, dtype, device: device.clone(), weight, bias: None }
    }

    /// A matrix in the shape of the dense weight.
    pub fn shaped(&self, matrix: &Tensor) -> Result<Tensor> {
        crate::ops::convolution::as_kernel(matrix, &self.shape[2..])
    }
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
    /// The names of the vectors that it has taken, which it may give to a layer as its bias.
    vectors: Mutex<HashMap<TensorId, String>>,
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
            let kind = |form: &LayerForm| (form.shape.clone(), form.bias.clone(), form.dtype);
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

    /// For a layer that now has another shape.
    pub fn reshape(&self, entry: &Arc<Entry>, form: LayerForm) {
        for own in locked(&self.layers).iter_mut().filter(|own| Arc::ptr_eq(own, entry)) {
            *own = Entry {
                name: entry.name.clone(),
                slot: entry.slot.clone(),
                form: form.clone(),
                pattern: None.into(),
            }
            .into();
        }
    }

    /// Counts a tensor that the builder has served.
    pub fn count(&self, name: &str, tensor: &Tensor) {
        if tensor.rank() == 1 {
            locked(&self.vectors).insert(tensor.id(), name.into());
        }
        if name != VERSION_KEY {
            locked(&self.tensors)
                .entry(name.into())
                .or_insert((Served::Tensor(tensor.clone()), 0))
                .1 += 1;
        }
    }

    pub fn name_of(&self, vector: &Tensor) -> Option<String> {
        locked(&self.vectors).get(&vector.id()).cloned()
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
