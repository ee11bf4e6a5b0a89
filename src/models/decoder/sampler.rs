//! Draws the next token.

use super::constraints::Constraints;
use crate::error::ensure;
use candle_core::{Result, Tensor};
use rand::distr::{Distribution, weighted::WeightedIndex};
use rand::{SeedableRng, rngs::StdRng};
use std::collections::BTreeSet;

/// Draws tokens from logits, the same ones for the same seed.
#[derive(Debug, Clone)]
pub struct Sampler {
    temperature: f32,
    cutoff: f32,
    top_p: f64,
    top_k: usize,
    penalty: f32,
    /// The tokens of the text so far.
    text: Vec<u32>,
    pub(crate) constraints: Constraints,
    generator: StdRng,
}

impl Sampler {
    /// A temperature of 0 always takes the likeliest token. Tokens that are less than `cutoff`
    /// times as likely as that one are never drawn.
    ///
    /// # Errors
    /// If the temperature is negative or not finite, or the cutoff is not between 0 and 1.
    pub fn new(temperature: f64, cutoff: f64, seed: u64) -> Result<Self> {
        ensure!(
            (0.0..1e30).contains(&temperature),
            "temperature {temperature}: expected 0 or more"
        );
        ensure!((0.0..=1.0).contains(&cutoff), "cutoff {cutoff}: expected a share from 0 to 1");
        Ok(Self {
            temperature: temperature as f32,
            cutoff: cutoff as f32,
            top_p: 1.0,
            top_k: usize::MAX,
            penalty: 1.0,
            text: Vec::new(),
            constraints: Constraints::default(),
            generator: StdRng::seed_from_u64(seed),
        })
    }

    /// Draws only among the fewest likeliest tokens whose likelihoods add up to this share.
    ///
    /// # Errors
    /// Unless it is above 0, and at most 1.
    pub fn with_top_p(self, top_p: f64) -> Result<Self> {
        ensure!(
            top_p > 0.0 && top_p <= 1.0,
            "a top-p of {top_p}: expected a share above 0, and at most 1"
        );
        Ok(Self { top_p, ..self })
    }

    /// Draws only among so many of the likeliest tokens. 0 stands for all.
    pub fn with_top_k(self, top_k: usize) -> Self {
        Self { top_k: if top_k == 0 { usize::MAX } else { top_k }, ..self }
    }

    /// Divides the positive logits of the tokens that the text already has by `penalty`, and multiplies
    /// their negative ones, as transformers does. [`Llama::generate`](super::Llama::generate) counts the prompt's.
    ///
    /// # Errors
    /// Unless it is positive and finite.
    pub fn with_repetition_penalty(self, penalty: f64) -> Result<Self> {
        ensure!(
            (1e-30..1e30).contains(&penalty),
            "a repetition penalty of {penalty}: expected one above 0"
        );
        Ok(Self { penalty: penalty as f32, ..self })
    }

    /// Adds tokens to the text, such as those of a prompt.
    pub(super) fn note(&mut self, tokens: &[u32]) {
        self.text.extend(tokens);
    }

    /// Draws one token for a `text` that is one of several.
    pub(super) fn sample_after(&mut self, text: &mut Vec<u32>, logits: &Tensor) -> Result<u32> {
        std::mem::swap(&mut self.text, text);
        let token = self.sample(logits);
        std::mem::swap(&mut self.text, text);
        token
    }

    /// Draws one token.
    ///
    /// # Shapes
    /// `logits` is `[vocabulary]` in f32.
    ///
    /// # Errors
    /// If it has another rank or dtype, a value is NaN, or the best one is not finite.
    pub fn sample(&mut self, logits: &Tensor) -> Result<u32> {
        let mut logits = logits.to_vec1::<f32>()?;
        ensure!(
            !logits.iter().any(|logit| logit.is_nan()),
            "the model's logits hold NaN: check its weights"
        );
        self.constraints.apply(&self.text, &mut logits);
        let seen = BTreeSet::from_iter(if self.penalty == 1.0 { &[][..] } else { &self.text });
        for &token in seen {
            if let Some(logit) = logits.get_mut(token as usize) {
                *logit = if *logit > 0.0 { *logit / self.penalty } else { *logit * self.penalty };
            }
        }
        let token = self.draw(&logits)?;
        self.note(&[token]);
        Ok(token)
    }

    fn draw(&mut self, logits: &[f32]) -> Result<u32> {
        let best = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        ensure!(best.is_finite(), "the model's best logit is {best}: expected a finite number");
        if self.temperature == 0.0 {
            return Ok(logits.iter().position(|&logit| logit == best).unwrap_or(0) as u32);
        }
        let lowest = best + self.temperature * self.cutoff.ln();
        let mut open: Vec<_> =
            (0u32..).zip(logits.iter().copied()).filter(|token| token.1 >= lowest).collect();
        let likeliest_first =
            |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
        if self.top_k < open.len() {
            open.select_nth_unstable_by(self.top_k, likeliest_first);
            open.truncate(self.top_k);
        }
        let weight = |token: &(u32, f32)| f64::from(((token.1 - best) / self.temperature).exp());
        if self.top_p < 1.0 {
            let total: f64 = open.iter().map(weight).sum();
            // Tokens this unlikely cannot add up to the share that is left out, so they need no sorting.
            let negligible = (1.0 - self.top_p) * total / open.len() as f64;
            open.retain(|token| weight(token) >= negligible);
            open.sort_unstable_by(likeliest_first);
            let mut before = 0.0;
            open.retain(|token| {
                before += weight(token);
                before - weight(token) < self.top_p * total
            });
        }
        let weights =
            WeightedIndex::new(open.iter().map(weight)).map_err(candle_core::Error::msg)?;
        Ok(open[weights.sample(&mut self.generator)].0)
    }
}
