//! Layers that a model makes by `new`, from a tensor that it took from one of our builders.
//!
//! Such a call has no builder to ask. So each builder notes its request for every weight that it serves, under the
//! tensor's id, and keeps the note as long as it lives itself.

use super::layer::Layer;
use super::linear::Linear;

use super::loaded::Loaded;
use super::registry::{BiasOrigin, LayerForm, start_of};
use super::request::{Origin, Request};
use crate::element::Float;
use crate::error::in_layer;
use crate::format::checkpoint::levels::Threshold;
use crate::format::checkpoint::{TIED, Values, check_version_tensor};
use crate::lock::locked;
use candle_core::{Result, Tensor, TensorId};
use candle_nn::Init;
use std::collections::HashMap;
use std::sync::{LazyLock, Mutex};

static NOTES: LazyLock<Mutex<HashMap<TensorId, Note>>> = LazyLock::new(Mutex::default);

#[derive(Clone)]
struct Note {
    request: Request,
    /// The tensor's name at the outermost builder, and its layer's.
    tensor: String,
    layer: String,
    /// Whether an embedding holds it, and so still needs it whole.
    is_table: bool,
}

/// The tensors that one builder has noted.
#[derive(Default)]
pub(super) struct Notes(Mutex<Vec<TensorId>>);

impl Drop for Notes {
    fn drop(&mut self) {
        let ids = std::mem::take(&mut *locked(&self.0));
        ids.iter().for_each(|id| drop(take(id)));
    }
}

fn take(id: &TensorId) -> Option<Note> {
    locked(&NOTES).remove(id)
}

impl Notes {
    /// Has `amend` add to the request that the builders inside this one noted, if a layer could be made of the tensor.
    /// Returns the tensor to serve.
    pub fn add(
        &self,
        name: &str,
        tensor: Tensor,
        init: Init,
        amend: impl Fn(&str, &mut Request),
    ) -> Result<Tensor> {
        if !(2..=4).contains(&tensor.rank())
            || Float::try_from(tensor.dtype()).is_err()
            || tensor.elem_count() == 0
        {
            return Ok(tensor);
        }
        let layer =
            if name == "weight" { "" } else { name.strip_suffix(".weight").unwrap_or(name) };
        let mut request = take(&tensor.id()).map_or_else(Request::for_a_layer, |note| note.request);
        amend(layer, &mut request);
        // Another builder may serve the same tensor, so a constant gets an id of its own. A variable must stay itself.
        let tensor = if tensor.track_op() { tensor } else { tensor.reshape(tensor.shape())? };
        // Candle's `embedding` alone asks with this hint.
        let is_table = matches!(init, Init::Randn { mean: 0.0, stdev: 1.0 });
        locked(&NOTES).insert(
            tensor.id(),
            Note { request, tensor: name.into(), layer: layer.into(), is_table },
        );
        locked(&self.0).push(tensor.id());
        Ok(tensor)
    }
}

/// The layer that the weight's builder asks for, or else a dense one. A convolution's weight is its kernel.
pub(super) fn layer_of(weight: Tensor, bias: Option<Tensor>) -> Linear {
    let note = if weight.track_op() {
        take(&weight.id())
    } else {
        locked(&NOTES).get(&weight.id()).cloned()
    };
    let dense = candle_nn::Linear::new(weight, bias);
    let Some(note) = note else { return dense.into() };
    note.request.acknowledge();
    note.layer(&dense)
        .map_err(in_layer(&note.layer))
        .unwrap_or_else(|error| Linear::failed(dense, error.to_string()))
}

impl Note {
    /// The tensor's name, for a builder that calls its layer so.
    fn tensor_of(&self, layer: &str) -> String {
        if self.tensor == self.layer { layer.into() } else { format!("{}weight", start_of(layer)) }
    }

    fn layer(&self, dense: &candle_nn::Linear) -> Result<Linear> {
        let (Self { request, .. }, weight) = (self, dense.weight());
        let place = (weight.dtype(), weight.device());
        let origin =
            request.origin.as_ref().filter(|origin| origin.packs && origin.shard.is_none());
        let (stored, threshold) =
            origin.map_or(Ok((None, None)), |origin| self.stored(origin, dense))?;
        let loaded =
            stored.unwrap_or_else(|| Loaded::Ready(Linear::of(Layer::Dense(dense.clone()))));
        let layer = loaded
            .requested(threshold, request, weight.dims(), place)?
            .packed_for(place.0, place.1)?;
        let Some((registry, name)) = &request.tracker else { return Ok(layer) };
        let bias = dense.bias().map(|bias| match registry.name_of(bias) {
            Some(name) => BiasOrigin::Named(name),
            None => BiasOrigin::Computed(bias.clone()),
        });
        let form = LayerForm {
            weight: self.tensor_of(name),
            bias,

            ..LayerForm::new(name, weight.dims(), place)
        };
        let layer = registry.add(
            name,
            layer,
            form,
            request.pattern.or(origin.and_then(Origin::pattern)),
        )?;
        if !self.is_table {
            registry.uncount(&self.tensor_of(name));
        }
        Ok(layer)
    }

    /// The layer as its checkpoint has it, unless the tensor says it all.
    fn stored(
        &self,
        Origin { checkpoint, layer, .. }: &Origin,
        dense: &candle_nn::Linear,
    ) -> Result<(Option<Loaded>, Option<Threshold>)> {
        check_version_tensor(checkpoint.files())?;
        let tied = format!("{}{TIED}.", start_of(layer));
        let is_tied = checkpoint.form(&format!("{tied}weight"))?.is_some();
        let (start, tensor) = if is_tied {
            (tied.clone(), tied + "weight")
        } else {
            (start_of(layer), self.tensor_of(layer))
        };
        let (weight, given) = (checkpoint.read(&tensor)?, dense.weight());
        crate::error::ensure!(
            weight.shape == given.dims(),
            "a stored weight of shape {:?}: expected {:?}",
            weight.shape,
            given.dims()
        );
        let is_same =
            !is_tied && matches!(&weight.values, Values::Dense(raw) if !raw.is_mostly_pruned());
        let loaded = (!is_same)
            .then(|| Loaded::of(weight, dense.bias().cloned(), (given.dtype(), given.device())));
        Ok((loaded.transpose()?, Threshold::read(checkpoint.files(), &start)?))
    }
}
