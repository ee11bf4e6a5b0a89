//! A layer of gated experts.

mod load;
mod mlp;
mod neurons;
mod stack;

pub use load::experts;
pub(crate) use load::{Storage, load};
pub use mlp::{GatedMlp, gated_mlp};
pub(crate) use neurons::stored_cutoffs;

use super::layer::Layer;
use super::linear::Linear;
use crate::error::ensure;
use crate::ops::experts::{FusedExperts, Weight};
use crate::ops::fused::{activate, curve_of};
use crate::ops::pool::among_candles;
use crate::ops::routes::Routes;
use crate::ops::storage::check_device;
use candle_core::{DType, Result, Tensor};
use candle_nn::Activation;
use std::sync::Arc;

/// The experts of a mixture, each of which computes `down(activation(gate(x)) × up(x))`. [`experts`] loads them.
#[derive(Debug, Clone)]
pub struct Experts {
    pub(crate) all: Arc<[Expert]>,
    pub(crate) hidden: usize,
    cutoffs: Option<Tensor>,
    fused: Option<Arc<FusedExperts>>,
}

#[derive(Debug, Clone)]
pub(crate) struct Expert {
    /// Its gate and its up, or one layer with the outputs of both.
    pub readers: Vec<Linear>,
    pub activation: Activation,
    pub down: Linear,
}

impl Expert {
    /// The products of gate and of up.
    fn read(&self, x: &Tensor) -> Result<[Tensor; 2]> {
        let first = self.readers[0].product(x)?;
        let half = first.dim(1)? / 2;
        Ok(match self.readers.get(1) {
            Some(up) => [first, up.product(x)?],
            None => [first.narrow(1, 0, half)?, first.narrow(1, half, half)?],
        })
    }

    /// What `down` takes, if no neuron is skipped.
    pub fn neurons(&self, x: &Tensor) -> Result<Tensor> {
        let [gates, ups] = self.read(x)?;
        activate(self.activation, &gates, Some(&ups))
    }

    /// The output for some tokens, times their `[tokens, 1]` weights in f32. Those come before `down`, so that a
    /// calibration of that layer counts each token by its weight.
    fn weighted(&self, x: &Tensor, weights: &Tensor, cutoffs: Option<Tensor>) -> Result<Tensor> {
        let ([gates, ups], mut factors) = (self.read(x)?, weights.clone());
        if let Some(cutoffs) = cutoffs {
            let activations =
                activate(self.activation, &gates.detach(), None)?.to_dtype(DType::F32)?;
            let stays =
                activations.broadcast_mul(&weights.detach())?.abs()?.broadcast_gt(&cutoffs)?;
            factors = stays.to_dtype(DType::F32)?.broadcast_mul(weights)?;
        }
        let neurons = activate(self.activation, &gates, Some(&ups))?;
        self.down.product(&neurons.broadcast_mul(&factors.to_dtype(x.dtype())?)?)
    }

    pub fn layers(&self) -> impl Iterator<Item = &Linear> {
        self.readers.iter().chain([&self.down])
    }

    /// Its matrices, if they are constants with no biases, and cannot be replaced.
    fn constants(&self) -> Option<Vec<Weight>> {
        let weight = |layer: &Linear| match layer.fixed().filter(|own| own.bias().is_none())? {
            Layer::Dense(dense) => {
                (!dense.weight().track_op()).then(|| Weight::Plain(dense.weight().clone()))
            }
            other => {
                Some(Weight::Packed(other.matrix()?.clone(), other.selection().map(|own| own.0)))
            }
        };
        self.layers().map(weight).collect()
    }
}

impl Experts {
    /// The experts are at least one, and have one activation.
    pub(crate) fn new(all: Vec<Expert>, hidden: usize, cutoffs: Option<Tensor>) -> Result<Self> {
        let constants = all.iter().map(Expert::constants).collect::<Option<Vec<_>>>();
        let fused = match constants.zip(curve_of(all[0].activation)) {
            Some((weights, curve)) => FusedExperts::new(weights, curve, cutoffs.as_ref())?,
            None => None,
        };
        Ok(Self { all: all.into(), hidden, cutoffs, fused: fused.map(Arc::new) })
    }

    /// Each token's weighted sum of the outputs of its chosen experts. Gradients reach `x`, `weights` and the experts.
    ///
    /// # Shapes
    /// `x` is `[tokens, hidden]`, as the result is. `chosen`, of u32, and `weights` are `[tokens, choices]`.
    ///
    /// # Errors
    /// If the shapes or devices disagree, or a chosen expert does not exist. A GPU's own kernels cannot tell the host
    /// of that: they give NaN for such a token.
    pub fn forward(&self, x: &Tensor, chosen: &Tensor, weights: &Tensor) -> Result<Tensor> {
        among_candles(x, || self.product(x, chosen, weights))
    }

    fn check(&self, [x, chosen, weights]: [&Tensor; 3]) -> Result<()> {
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
        ensure!(chosen.dtype() == DType::U32, "experts of {:?}: expected u32", chosen.dtype());
        check_device("the experts' weights", weights, x.device())
    }

    /// `forward` on threads of our own.
    pub(crate) fn product(&self, x: &Tensor, chosen: &Tensor, weights: &Tensor) -> Result<Tensor> {
        self.check([x, chosen, weights])?;
        if chosen.elem_count() == 0 {
            return x.zeros_like();
        }
        if let Some(fused) = self.fused.as_ref().filter(|_| !x.track_op() && !weights.track_op()) {
            return fused.product(x, chosen, &weights.to_dtype(DType::F32)?);
        }
        let (routes, x) = (Routes::of(chosen, self.all.len())?, &x.contiguous()?);
        let weights = weights.to_dtype(DType::F32)?.reshape(((), 1))?.contiguous()?;
        let part = |(index, pairs): &(usize, Vec<u32>)| {
            let own = weights.index_select(&Tensor::new(&pairs[..], x.device())?, 0)?;
            let cutoffs = self.cutoffs.as_ref().map(|all| all.get(*index)).transpose()?;
            self.all[*index].weighted(&routes.tokens_of(x, pairs)?, &own, cutoffs)
        };
        let parts = routes.groups.iter().map(part).collect::<Result<Vec<_>>>()?;
        routes.in_order(&parts)?.reshape((x.dim(0)?, routes.choices, self.hidden))?.sum(1)
    }

    /// Whether a call that takes no gradient leaves the host out of its choices.
    pub(crate) fn is_fused(&self) -> bool {
        self.fused.is_some()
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
