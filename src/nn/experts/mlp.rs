//! A gated MLP, as the one expert that takes every token.

use super::Experts;
use super::load::{USUAL, apart};
use super::neurons::stored_cutoffs;
use crate::error::ensure;
use crate::ops::pool::among_candles;
use crate::ops::storage::output_shape;
use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::VarBuilder;

/// Up to so many tokens take a route that is made already, which spares a decode step two launches.
const READY_TOKENS: usize = 64;

/// `down(activation(gate(x)) × up(x))`, which can skip neurons. [`gated_mlp`] loads it.
///
/// # Shapes
/// `[.., hidden]` gives the same.
#[derive(Debug, Clone)]
pub struct GatedMlp {
    pub(crate) expert: Experts,
    route: [Tensor; 2],
}

/// Loads the layers `gate_proj`, `up_proj` and `down_proj`, with no biases, and the cutoffs of their neurons if those
/// are stored.
///
/// ```
/// use candle_core::{DType, Device, Module, Tensor};
/// use candle_nn::{VarBuilder, VarMap};
/// use candle_sparse::nn::{Activation, gated_mlp};
///
/// let vb = VarBuilder::from_varmap(&VarMap::new(), DType::F32, &Device::Cpu);
/// let samples = Tensor::randn(0f32, 1., (512, 64), &Device::Cpu)?;
/// let mlp = gated_mlp(64, 256, Activation::Silu, vb.pp("mlp"))?.skip_neurons(0.5, &samples)?;
/// assert_eq!(mlp.forward(&samples)?.dims(), [512, 64]);
/// # Ok::<(), candle_core::Error>(())
/// ```
///
/// # Errors
/// If a size is 0, and as for [`linear_b`](crate::nn::linear_b).
pub fn gated_mlp(
    hidden: usize,
    width: usize,
    activation: crate::nn::Activation,
    vb: VarBuilder,
) -> Result<GatedMlp> {
    ensure!(
        hidden > 0 && width > 0,
        "{width} neurons for {hidden} inputs: expected at least one of each"
    );
    GatedMlp::load(
        [hidden, width],
        (activation.into(), false),
        stored_cutoffs([1, width], &vb)?,
        &vb,
    )
}

fn route_of(tokens: usize, device: &Device) -> Result<[Tensor; 2]> {
    Ok([
        Tensor::zeros((tokens, 1), DType::U32, device)?,
        Tensor::ones((tokens, 1), DType::F32, device)?,
    ])
}

impl GatedMlp {
    pub(crate) fn of(expert: Experts, device: &Device) -> Result<Self> {
        Ok(Self { expert, route: route_of(READY_TOKENS, device)? })
    }

    pub(crate) fn load(
        sizes: [usize; 2],
        (activation, has_biases): (candle_nn::Activation, bool),
        cutoffs: Option<Tensor>,
        vb: &VarBuilder,
    ) -> Result<Self> {
        let expert = apart(
            USUAL.map(|name| vb.pp(name)),
            sizes,
            (activation, has_biases),
            cutoffs.is_some(),
        )?;
        Self::of(Experts::new(vec![expert], sizes[0], cutoffs)?, vb.device())
    }

    /// `x` as `[tokens, hidden]`, with each token's one choice and its weight.
    pub(crate) fn routed(&self, x: &Tensor) -> Result<[Tensor; 3]> {
        let hidden = self.expert.hidden;
        let tokens = output_shape(x, (hidden, hidden))?.elem_count() / hidden;
        let [chosen, weights] = match &self.route {
            [chosen, weights] if tokens <= READY_TOKENS => {
                [chosen.narrow(0, 0, tokens)?, weights.narrow(0, 0, tokens)?]
            }
            _ => route_of(tokens, x.device())?,
        };
        Ok([x.reshape((tokens, hidden))?, chosen, weights])
    }

    /// As [`Experts::skip_neurons`], on sample inputs of `[.., hidden]`.
    pub fn skip_neurons(&self, share: f64, samples: &Tensor) -> Result<Self> {
        let [x, chosen, weights] = self.routed(samples)?;
        Ok(Self { expert: self.expert.skip_neurons(share, &x, &chosen, &weights)?, ..self.clone() })
    }

    /// As [`Experts::neuron_cutoffs`]: `[1, width]`.
    pub fn neuron_cutoffs(&self) -> Option<&Tensor> {
        self.expert.neuron_cutoffs()
    }

    /// The bytes of its weights.
    pub fn size_in_bytes(&self) -> usize {
        self.expert.size_in_bytes()
    }

    /// `forward` on threads of our own.
    pub(crate) fn product(&self, x: &Tensor) -> Result<Tensor> {
        let [tokens, chosen, weights] = self.routed(x)?;
        self.expert.product(&tokens, &chosen, &weights)?.reshape(x.shape())
    }
}

impl Module for GatedMlp {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        among_candles(x, || self.product(x))
    }
}
