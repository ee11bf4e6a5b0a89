//! A mixture of experts, from its router's logits to its output.

use crate::nn::Experts;
use crate::nn::experts::Storage;
use crate::ops::fused::softmax;
use crate::ops::storage::with_floats;
use candle_core::{DType, Result, Tensor};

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
        let ((tokens, count), logits) =
            (logits.dims2()?, logits.to_dtype(DType::F32)?.contiguous()?);
        let chosen = with_floats(&logits, |logits| {
            let mut chosen = Vec::with_capacity(tokens * self.choices);
            for row in logits.chunks(count) {
                let mut order = Vec::from_iter(0..count as u32);
                let larger =
                    |a: &u32, b: &u32| row[*b as usize].total_cmp(&row[*a as usize]).then(a.cmp(b));
                order.select_nth_unstable_by(self.choices - 1, larger);
                chosen.extend(&order[..self.choices]);
            }
            Tensor::from_vec::<_, u32>(chosen, (tokens, self.choices), &candle_core::Device::Cpu)
        })?
        .to_device(logits.device())?;
        let weights = match self.renormalizes {
            true => softmax(&logits.gather(&chosen, 1)?)?,
            false => softmax(&logits)?.gather(&chosen, 1)?,
        };
        Ok((chosen, weights))
    }

    /// `[texts, tokens, hidden]` gives the same.
    pub fn mix(&self, x: &Tensor, logits: &Tensor) -> Result<Tensor> {
        let (chosen, weights) = self.route(&logits.flatten_to(1)?)?;
        self.experts.product(&x.flatten_to(1)?, &chosen, &weights)?.reshape(x.shape())
    }
}
