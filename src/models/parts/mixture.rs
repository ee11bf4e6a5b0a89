//! A mixture of experts, from its router's logits to its output.

use crate::nn::Experts;
use crate::nn::experts::Storage;
use candle_core::{Result, Tensor};

#[derive(Debug, Clone)]
pub struct Mixture {
    pub experts: Experts,
    /// The experts' prefix, and how their tensors lie under it.
    pub name: String,
    pub storage: Storage,
    /// How many experts a token takes.
    pub choices: usize,
    /// Whether their weights add up to one, or are their shares among all experts.
    pub renormalizes: bool,
}

impl Mixture {
    /// The chosen experts and their weights, both `[tokens, choices]`, from `[tokens, experts]`.
    pub fn route(&self, logits: &Tensor) -> Result<(Tensor, Tensor)> {
        crate::ops::routes::choose(logits, self.choices, self.renormalizes)
    }

    /// `[texts, tokens, hidden]` gives the same.
    pub fn mix(&self, x: &Tensor, logits: &Tensor) -> Result<Tensor> {
        let (chosen, weights) = self.route(&logits.flatten_to(1)?)?;
        self.experts.product(&x.flatten_to(1)?, &chosen, &weights)?.reshape(x.shape())
    }
}
