//! A layer of gated experts.

mod load;
mod stack;

pub use load::experts;
pub(crate) use load::{Storage, load};

use super::linear::Linear;
use crate::error::ensure;
use crate::ops::fused::activate;
use crate::ops::pool::among_candles;
use crate::ops::routes::Routes;
use crate::ops::storage::{check_device, with_floats};
use candle_core::{Result, Tensor};
use candle_nn::Activation;
use std::sync::Arc;

/// The experts of a mixture, each of which computes `down(activation(gate(x)) × up(x))`. [`experts`] loads them.
#[derive(Debug, Clone)]
pub struct Experts {
    pub(crate) all: Arc<[Expert]>,
    hidden: usize,
}

#[derive(Debug, Clone)]
pub(crate) struct Expert {
    /// Its gate and its up, or one layer with the outputs of both.
    pub readers: Vec<Linear>,
    pub activation: Activation,
    pub down: Linear,
}

impl Expert {
    /// What `down` takes.
    pub fn neurons(&self, x: &Tensor) -> Result<Tensor> {
        let first = self.readers[0].product(x)?;
        let parts = match self.readers.get(1) {
            Some(up) => vec![first, up.product(x)?],
            None => first.chunk(2, 1)?,
        };
        activate(self.activation, &parts[0], Some(&parts[1]))
    }

    pub fn layers(&self) -> impl Iterator<Item = &Linear> {
        self.readers.iter().chain([&self.down])
    }

    /// Whether it runs in our own kernels alone, and takes no gradient.
    fn is_packed(&self) -> bool {
        self.layers().all(|layer| layer.fixed().is_some_and(|layer| layer.matrix().is_some()))
    }
}

impl Experts {
    /// Each token's weighted sum of the outputs of its chosen experts. Gradients reach `x`, `weights` and the experts.
    ///
    /// # Shapes
    /// `x` is `[tokens, hidden]`, as the result is. `chosen`, of u32, and `weights` are `[tokens, choices]`.
    ///
    /// # Errors
    /// If the shapes or devices disagree, or a chosen expert does not exist.
    pub fn forward(&self, x: &Tensor, chosen: &Tensor, weights: &Tensor) -> Result<Tensor> {
        among_candles(x, || self.product(x, chosen, weights))
    }

    /// `forward` on threads of our own.
    pub(crate) fn product(&self, x: &Tensor, chosen: &Tensor, weights: &Tensor) -> Result<Tensor> {
        let (hidden, tokens) = (self.hidden, x.dims().first().copied().unwrap_or(0));
        ensure!(
            x.dims() == [tokens, hidden],
            "an input of shape {:?}: expected [tokens, {hidden}]",
            x.dims()
        );
        ensure!(
            matches!(chosen.dims(), &[rows, _] if rows == tokens)
                && weights.shape() == chosen.shape(),
            "chosen experts of shape {:?} with weights of {:?}: expected [{tokens}, choices] for both",
            chosen.dims(),
            weights.dims()
        );
        check_device("the experts' weights", weights, x.device())?;
        if chosen.elem_count() == 0 {
            return x.zeros_like();
        }
        let (routes, x) = (Routes::of(chosen, self.all.len())?, &x.contiguous()?);
        let is_packed = routes.groups.iter().all(|group| self.all[group.0].is_packed());
        if is_packed && x.device().is_cpu() && !x.track_op() && !weights.track_op() {
            let parts = routes.on_all_cores(|index, pairs| {
                let expert = &self.all[index];
                expert.down.product(&expert.neurons(&routes.tokens_of(x, pairs)?)?)
            })?;
            return with_floats(weights, |weights| routes.sum(&parts, weights));
        }
        let weights = weights.to_dtype(x.dtype())?.reshape(((), 1))?.contiguous()?;
        // The weight comes before `down`, so that a calibration of that layer counts each token by it.
        let part = |(index, pairs): &(usize, Vec<u32>)| {
            let own = weights.index_select(&Tensor::new(&pairs[..], x.device())?, 0)?;
            let expert = &self.all[*index];
            expert.down.product(&expert.neurons(&routes.tokens_of(x, pairs)?)?.broadcast_mul(&own)?)
        };
        let parts = routes.groups.iter().map(part).collect::<Result<Vec<_>>>()?;
        routes.in_order(&parts)?.reshape((tokens, routes.choices, hidden))?.sum(1)
    }

    /// How many experts there are.
    pub fn count(&self) -> usize {
        self.all.len()
    }

    /// The bytes of their weights.
    pub fn size_in_bytes(&self) -> usize {
        self.layers().map(Linear::size_in_bytes).sum()
    }

    pub(crate) fn layers(&self) -> impl Iterator<Item = &Linear> {
        self.all.iter().flat_map(Expert::layers)
    }
}
