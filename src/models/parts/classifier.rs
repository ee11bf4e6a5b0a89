//! The head of a model that scores texts or tokens.

use super::sizes::Sizes;
use crate::error::ensure;
use crate::nn::{Linear, linear};
use crate::ops::fused::Norm;
use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;

/// What a head scores.
#[derive(Clone, Copy, PartialEq)]
pub enum Scored {
    Texts,
    Tokens,
    /// Each token as the start and as the end of an answer.
    Spans,
}

pub struct Classifier {
    /// Whether a text is the mean of its tokens' states, and not its first token's.
    pub takes_mean: bool,
    /// A layer, its activation and its norm.
    pub hidden: Option<(Linear, Box<dyn Module + Send + Sync>, Option<Norm>)>,
    pub output: Linear,
}

impl Classifier {
    /// `[rows, hidden]` gives `[rows, labels]`.
    pub fn logits(&self, states: &Tensor) -> Result<Tensor> {
        let Some((layer, activation, norm)) = &self.hidden else {
            return self.output.forward(states);
        };
        let x = activation.forward(&layer.forward(states)?)?;
        self.output.forward(&norm.as_ref().map_or(Ok(x.clone()), |norm| norm.of(&x, None))?)
    }
}

/// The last layer of a head, which a model that only embeds lacks.
pub fn output_layer(sizes: &Sizes, vb: VarBuilder) -> Result<Linear> {
    ensure!(
        vb.contains_tensor("bias"),
        "a model without the layer {:?}: expected a cross-encoder, with its classification head",
        vb.prefix()
    );
    linear(sizes.hidden, sizes.labels, vb)
}
