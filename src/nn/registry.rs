//! What a model has asked a tracked builder for: its swapped layers, and its other tensors.

use super::Linear;
use super::slot::Slot;
use super::trainee::Trainee;
use crate::error::ensure;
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
    /// What it was last pruned to, where that is known.
    pub pattern: Mutex<Option<Pattern>>,
    pub trainee: Mutex<Option<Trainee>>,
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
    /// A constant with the layer's present values.
    pub fn snapshot(&self) -> Result<Linear> {
        let trainee = locked(&self.trainee).clone();
        trainee.map_or_else(|| self.slot.current().settled(), |trainee| trainee.frozen())
    }
}

#[derive(Clone)]
pub(crate) enum Served {
    Tensor(Tensor),
    /// A table that was loaded narrow, under the name of its weight.
    Levels(SparseMatrix),
}

pub(crate) struct Registry {
    /// In the order of their loading.
    pub layers: Mutex<Vec<Arc<Entry>>>,
    pub tensors: Mutex<BTreeMap<String, Served>>,
    pub source: Option<Checkpoint>,
}

impl Registry {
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
        let (name, pattern, trainee) = (name.into(), pattern.into(), Mutex::default());
        layers.push(Entry { name, slot: slot.clone(), form, pattern, trainee }.into());
        Ok(Linear::in_slot(slot))
    }

    pub fn note(&self, name: &str, served: Served) {
        locked(&self.tensors).insert(name.into(), served);
    }
}
