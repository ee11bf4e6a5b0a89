//! The layer of the one-import swap.

use super::slot::{Slot, Tenant};
use super::{SparseInputLinear, SparseLinear};
use crate::ops::storage::{bytes_of, tensor_of};
use crate::prune::Ranking;
use crate::{Pattern, Precision, SparseMatrix};
use candle_core::{CpuStorage, Module, Result, Storage, Tensor};
use std::sync::{Arc, OnceLock};

/// A linear layer that is sparse where its builder asked for that, and dense otherwise.
///
/// # Shapes
/// `[.., inputs]` gives `[.., outputs]`.
#[derive(Debug, Clone)]
pub struct Linear {
    kind: Kind,
    /// The weight with its zeros, once it has been asked for.
    expanded: OnceLock<Tensor>,
}

#[derive(Debug, Clone)]
enum Kind {
    Dense(candle_nn::Linear),
    Sparse(SparseLinear),
    SparseInput(SparseInputLinear),
    Masked(Box<Masked>),
    Tracked(Tenant<Linear>),
}

/// A pruned layer whose weight is a variable of the user's, and still trains.
#[derive(Debug, Clone)]
struct Masked {
    dense: candle_nn::Linear,
    keep: Tensor,
    as_loaded: SparseLinear,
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

    fn of(kind: Kind) -> Self {
        Self { kind, expanded: OnceLock::new() }
    }

    pub(super) fn in_slot(slot: Arc<Slot<Self>>) -> Self {
        Self::of(Kind::Tracked(Tenant::new(slot)))
    }

    pub(crate) fn is_tracked(&self) -> bool {
        matches!(self.kind, Kind::Tracked(_))
    }

    /// The layer as it stands, where a variable of the user's is under its mask.
    pub(crate) fn settled(&self) -> Result<Self> {
        match &self.kind {
            Kind::Masked(_) => Ok(SparseLinear::from_linear(&self.to_dense()?)?.into()),
            _ => Ok(self.clone()),
        }
    }

    /// Never `Tracked`.
    fn present(&self) -> &Kind {
        if let Kind::Tracked(tenant) = &self.kind { tenant.lend().present() } else { &self.kind }
    }

    /// The weight, `[outputs, inputs]`, as `candle_nn::Linear::weight` gives it.
    ///
    /// A compressed layer expands it at the first call and keeps that copy, which undoes its saving of memory.
    /// The copy is a constant. If the device has no room for it, it has no elements.
    pub fn weight(&self) -> &Tensor {
        match &self.kind {
            Kind::Dense(layer) => layer.weight(),
            Kind::Tracked(tenant) => tenant.lend().weight(),
            _ => self.expanded.get_or_init(|| match self.to_dense() {
                Ok(layer) => layer.weight().detach(),
                Err(_) => tensor_of(Storage::Cpu(CpuStorage::F32(Vec::new())), (0, 0)),
            }),
        }
    }

    /// `changed`, which was made of `dense`, reading that layer's weight instead of a copy if it is a
    /// variable.
    pub(super) fn training(
        changed: Self,
        dense: &candle_nn::Linear,
        pattern: Option<Pattern>,
    ) -> Result<Self> {
        let weight = dense.weight();
        Ok(match (changed.kind, pattern) {
            (Kind::Sparse(as_loaded), Some(pattern)) if weight.track_op() => {
                let keep = crate::ops::mask::mask(&weight.detach(), Ranking::Magnitude, &pattern)?;
                let keep = keep.to_dtype(weight.dtype())?;
                Self::of(Kind::Masked(Masked { dense: dense.clone(), keep, as_loaded }.into()))
            }
            (Kind::SparseInput(layer), _) if weight.track_op() => {
                layer.reading(weight, dense.bias())?.into()
            }
            (other, _) => Self::of(other),
        })
    }

    /// The layer, if it is sparse. Where its weight is a variable, this is a copy from before any training.
    pub fn as_sparse(&self) -> Option<&SparseLinear> {
        match self.present() {
            Kind::Sparse(layer) => Some(layer),
            Kind::Masked(layer) => Some(&layer.as_loaded),
            _ => None,
        }
    }

    /// The layer, if it skips inputs.
    pub fn as_sparse_input(&self) -> Option<&SparseInputLinear> {
        if let Kind::SparseInput(layer) = self.present() { Some(layer) } else { None }
    }

    /// The layer with its zeros, taking all its inputs.
    pub(crate) fn to_dense(&self) -> Result<candle_nn::Linear> {
        let weight = match &self.kind {
            Kind::Tracked(tenant) => return tenant.slot.current().to_dense(),
            Kind::Dense(layer) => layer.weight().clone(),
            Kind::Sparse(layer) => layer.weight().to_dense()?,
            Kind::SparseInput(layer) => layer.to_dense()?,
            Kind::Masked(layer) => (layer.dense.weight() * &layer.keep)?,
        };
        Ok(candle_nn::Linear::new(weight, self.bias().cloned()))
    }

    /// The layer, if it is dense.
    pub fn as_dense(&self) -> Option<&candle_nn::Linear> {
        if let Kind::Dense(layer) = self.present() { Some(layer) } else { None }
    }

    /// The bias, `[outputs]`.
    pub fn bias(&self) -> Option<&Tensor> {
        match &self.kind {
            Kind::Tracked(tenant) => tenant.lend().bias(),
            Kind::Dense(layer) => layer.bias(),
            Kind::Sparse(layer) => layer.bias(),
            Kind::SparseInput(layer) => layer.bias(),
            Kind::Masked(layer) => layer.dense.bias(),
        }
    }

    /// The bytes that the weight and the bias hold.
    pub fn size_in_bytes(&self) -> usize {
        let weight = match &self.kind {
            Kind::Tracked(tenant) => return tenant.slot.current().size_in_bytes(),
            Kind::Dense(layer) => bytes_of(layer.weight()),
            Kind::Sparse(layer) => layer.weight().size_in_bytes(),
            Kind::SparseInput(layer) => layer.size_in_bytes(),
            Kind::Masked(layer) => layer.as_loaded.weight().size_in_bytes(),
        };
        weight + self.bias().map_or(0, bytes_of)
    }

    pub(crate) fn precision(&self) -> Precision {
        match &self.kind {
            Kind::Tracked(tenant) => tenant.slot.current().precision(),
            Kind::Sparse(layer) => layer.weight().precision(),
            Kind::SparseInput(layer) => layer.precision(),
            Kind::Dense(_) | Kind::Masked(_) => Precision::Exact,
        }
    }

    /// On the CPU, a constant dense layer in our own kernels, which are faster than Candle's.
    #[cfg(feature = "embed")]
    pub(crate) fn packed(self) -> Result<Self> {
        match &self.kind {
            Kind::Dense(dense)
                if dense.weight().device().is_cpu() && !dense.weight().track_op() =>
            {
                Ok(SparseLinear::from_linear(dense)?.into())
            }
            _ => Ok(self),
        }
    }

    /// One layer with the outputs of several. There is none unless all are
    /// constant, and all dense or all of one layout and about one density.
    pub(crate) fn stacked(layers: &[&Self]) -> Result<Option<Self>> {
        if layers.iter().any(|layer| layer.is_tracked()) {
            return Ok(None);
        }
        let biases: Vec<_> = layers.iter().filter_map(|layer| layer.bias()).collect();
        if biases.iter().any(|bias| bias.track_op()) || ![0, layers.len()].contains(&biases.len()) {
            return Ok(None);
        }
        let bias = (!biases.is_empty()).then(|| Tensor::cat(&biases, 0)).transpose()?;
        let constant = |layer: &&Self| {
            layer.as_dense().map(|dense| dense.weight().clone()).filter(|weight| !weight.track_op())
        };
        if let Some(weights) = layers.iter().map(constant).collect::<Option<Vec<_>>>() {
            return Ok(Some(Self::new(Tensor::cat(&weights, 0)?, bias)));
        }
        let packed = |layer: &&Self| {
            if let Kind::Sparse(layer) = &layer.kind { Some(layer.weight().clone()) } else { None }
        };
        let Some(weights) = layers.iter().map(packed).collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };
        let whole = SparseMatrix::stacked(&weights)?.map(|whole| SparseLinear::new(whole, bias));
        Ok(whole.transpose()?.map(Self::from))
    }
}

impl From<candle_nn::Linear> for Linear {
    fn from(layer: candle_nn::Linear) -> Self {
        Self::of(Kind::Dense(layer))
    }
}

impl From<SparseLinear> for Linear {
    fn from(layer: SparseLinear) -> Self {
        Self::of(Kind::Sparse(layer))
    }
}

impl From<SparseInputLinear> for Linear {
    fn from(layer: SparseInputLinear) -> Self {
        Self::of(Kind::SparseInput(layer))
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match &self.kind {
            Kind::Dense(layer) => layer.forward(x),
            Kind::Sparse(layer) => layer.forward(x),
            Kind::SparseInput(layer) => layer.forward(x),
            Kind::Masked(_) => self.to_dense()?.forward(x),
            Kind::Tracked(tenant) => tenant.forward(x),
        }
    }
}
