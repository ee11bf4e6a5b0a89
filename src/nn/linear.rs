//! As `candle_nn::linear`, with a layer that is sparse where its builder asked for that.

pub use super::load::{linear, linear_b, linear_no_bias};

use super::input::{Apply, Input};
use super::layer::Layer;
use super::slot::{KeepAlive, Slot};
use super::sparse_input::SparseInputLinear;
use super::sparse_linear::SparseLinear;
use super::training::Training;
use crate::Precision;
use crate::ops::convolution::as_kernel;
use crate::ops::pool::among_candles;
use crate::ops::storage::tensor_of;
use candle_core::{CpuStorage, Module, Result, Storage, Tensor};
use std::sync::{Arc, LazyLock, OnceLock};

/// A linear layer that is sparse where its builder asked for that, and dense otherwise.
///
/// # Shapes
/// `[.., inputs]` gives `[.., outputs]`.
#[derive(Clone)]
pub struct Linear(State);

#[derive(Clone)]
enum State {
    /// With its expanded weight, once that has been asked for.
    Fixed(Layer, OnceLock<Tensor>),
    Training(Arc<Training>),
    /// The slot's layer is never tracked itself.
    Tracked(Arc<Slot<Linear>>, KeepAlive<Linear>),
    /// `new` cannot fail, so a dense layer waits with the reason why it is not what its builder asked for.
    Failed(Box<Linear>, String),
}

impl Linear {
    /// A layer of a weight of `[outputs, inputs]`, as `candle_nn::Linear::new` makes.
    ///
    /// If that is a tensor as one of our builders served it, and the builder still lives, the layer is pruned, rounded, tracked
    /// and saved under the tensor's name, less any `.weight`. If that fails, each call of the layer gives the reason. Any other
    /// weight stays dense.
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> Self {
        if weight.rank() == 2 {
            super::provenance::layer_of(weight, bias)
        } else {
            candle_nn::Linear::new(weight, bias).into()
        }
    }

    pub(super) fn failed(dense: candle_nn::Linear, reason: String) -> Self {
        Self(State::Failed(Box::new(dense.into()), reason))
    }

    /// The same as [`new`](Self::new), under the name that candle-transformers' models call.
    pub fn from_weights(weight: Tensor, bias: Option<Tensor>) -> Self {
        Self::new(weight, bias)
    }

    pub(crate) fn of(layer: Layer) -> Self {
        Self(State::Fixed(layer, OnceLock::new()))
    }

    pub(super) fn in_training(training: Training) -> Self {
        Self(State::Training(training.into()))
    }

    pub(super) fn in_slot(slot: Arc<Slot<Self>>) -> Self {
        Self(State::Tracked(slot, KeepAlive::default()))
    }

    /// The layer, unless it is tracked or trains.
    pub(crate) fn fixed(&self) -> Option<&Layer> {
        if let State::Fixed(layer, _) = &self.0 { Some(layer) } else { None }
    }

    pub(super) fn training(&self) -> Option<&Training> {
        if let State::Training(training) = &self.0 { Some(training) } else { None }
    }

    /// The layer with its present values, packed if it trains.
    pub(crate) fn snapshot(&self) -> Result<Layer> {
        match &self.0 {
            State::Fixed(layer, _) => Ok(layer.clone()),
            State::Training(training) => training.frozen(),
            State::Tracked(slot, _) => slot.current().snapshot(),
            State::Failed(_, reason) => crate::error::fail!("{reason}"),
        }
    }

    /// What stands in a tracked layer's place now, for a reference into it.
    fn present(&self) -> &Self {
        match &self.0 {
            State::Tracked(slot, lent) => lent.keep(slot.current()),
            State::Failed(dense, _) => dense,
            _ => self,
        }
    }

    /// The layer that reads the present weights, unless it is a sparse one that trains.
    fn layer(&self) -> Option<&Layer> {
        self.present().fixed().or_else(|| self.present().training()?.whole())
    }

    /// The weight, `[outputs, inputs]`, as `candle_nn::Linear::weight` gives it. While the layer trains, each call
    /// gives the present values, and gradients pass through them.
    ///
    /// A compressed layer expands it at the first call and keeps that copy, which undoes its saving of memory. Where
    /// [`try_weight`](Self::try_weight) fails, this prints the error and gives a tensor of no elements, which no
    /// product takes.
    pub fn weight(&self) -> &Tensor {
        self.weight_as(&[])
    }

    /// As a convolution's kernel, if that has any sizes. A layer is always asked with the same.
    pub(super) fn weight_as(&self, kernel: &[usize]) -> &Tensor {
        static EMPTY: LazyLock<Tensor> =
            LazyLock::new(|| tensor_of(Storage::Cpu(CpuStorage::F32(Vec::new())), (0, 0)));
        let weight = match &self.0 {
            State::Fixed(Layer::Dense(dense), _)
                if kernel.is_empty() || dense.weight().rank() > 2 =>
            {
                Ok(dense.weight())
            }
            State::Fixed(layer, expanded) => match expanded.get() {
                Some(weight) => Ok(weight),
                None => layer
                    .weight()
                    .and_then(|weight| as_kernel(&weight, kernel))
                    .map(|weight| expanded.get_or_init(|| weight)),
            },
            State::Training(training) => training.lend_weight(kernel),
            State::Tracked(..) | State::Failed(..) => Ok(self.present().weight_as(kernel)),
        };
        weight.unwrap_or_else(|error| {
            eprintln!("error: candle-sparse cannot expand a layer's weight: {error}");
            &EMPTY
        })
    }

    /// As [`weight`](Self::weight), in a copy that the layer does not keep.
    ///
    /// # Errors
    /// If the device has no room for it, or it has 2³¹ elements or more.
    pub fn try_weight(&self) -> Result<Tensor> {
        match &self.0 {
            State::Fixed(layer, _) => layer.weight(),
            State::Training(training) => training.weight(),
            State::Tracked(slot, _) => slot.current().try_weight(),
            State::Failed(dense, _) => dense.try_weight(),
        }
    }

    /// The layer, if it is sparse and its weights are finite. While it trains, this packs a copy of the present
    /// values, which stays in memory as long as the layer does.
    pub fn as_sparse(&self) -> Option<&SparseLinear> {
        match self.layer() {
            Some(Layer::Sparse(layer)) => Some(layer),
            _ => self.present().training()?.lend_sparse().ok()?,
        }
    }

    /// The layer, if it skips inputs.
    pub fn as_sparse_input(&self) -> Option<&SparseInputLinear> {
        if let Layer::SparseInput(layer) = self.layer()? { Some(layer) } else { None }
    }

    /// The layer, if it is dense.
    pub fn as_dense(&self) -> Option<&candle_nn::Linear> {
        if let Layer::Dense(layer) = self.layer()? { Some(layer) } else { None }
    }

    /// The bias, `[outputs]`.
    pub fn bias(&self) -> Option<&Tensor> {
        self.present().fixed().map_or_else(|| self.present().training()?.bias(), Layer::bias)
    }

    /// The bytes that the weight and the bias hold.
    pub fn size_in_bytes(&self) -> usize {
        match &self.0 {
            State::Fixed(layer, _) => layer.size_in_bytes(),
            State::Training(training) => training.bytes,
            State::Tracked(slot, _) => slot.current().size_in_bytes(),
            State::Failed(dense, _) => dense.size_in_bytes(),
        }
    }

    /// `forward` on threads of our own, for a model that runs none of Candle's operators between its layers.
    pub(crate) fn product(&self, x: &Tensor) -> Result<Tensor> {
        self.apply(Input::linear(x))
    }

    pub(crate) fn precision(&self) -> Precision {
        match &self.0 {
            State::Fixed(layer, _) => layer.precision(),
            State::Training(training) => training.precision,
            State::Tracked(slot, _) => slot.current().precision(),
            State::Failed(dense, _) => dense.precision(),
        }
    }

    /// One layer with the outputs of several, if all are fixed and alike.
    pub(crate) fn stacked(layers: &[&Self]) -> Result<Option<Self>> {
        let Some(layers) = layers.iter().map(|layer| layer.fixed()).collect::<Option<Vec<_>>>()
        else {
            return Ok(None);
        };
        Ok(Layer::stacked(&layers)?.map(Self::of))
    }
}

impl From<candle_nn::Linear> for Linear {
    fn from(layer: candle_nn::Linear) -> Self {
        Self::of(Layer::Dense(layer))
    }
}

impl From<SparseLinear> for Linear {
    fn from(layer: SparseLinear) -> Self {
        Self::of(Layer::Sparse(layer))
    }
}

impl From<SparseInputLinear> for Linear {
    fn from(layer: SparseInputLinear) -> Self {
        Self::of(Layer::SparseInput(layer))
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        among_candles(x, || self.product(x))
    }
}

impl Apply for Linear {
    fn apply(&self, input: Input) -> Result<Tensor> {
        match &self.0 {
            State::Fixed(layer, _) => layer.apply(input),
            State::Training(training) => training.apply(input),
            State::Tracked(slot, _) => slot.apply(input),
            State::Failed(_, reason) => crate::error::fail!("{reason}"),
        }
    }
}

impl std::fmt::Debug for Linear {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.0 {
            State::Fixed(layer, _) => layer.fmt(f),
            State::Training(training) => write!(f, "Training[{}]", training.precision),
            State::Tracked(slot, _) => slot.current().fmt(f),
            State::Failed(_, reason) => write!(f, "Failed[{reason}]"),
        }
    }
}
