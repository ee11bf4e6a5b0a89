//! Draws the next token.

use crate::error::ensure;
use candle_core::{Result, Tensor};
use rand::distr::{Distribution, weighted::WeightedIndex};
use rand::{SeedableRng, rngs::StdRng};

/// Draws tokens from logits, the same ones for the same seed.
#[derive(Debug, Clone)]
pub struct Sampler {
    temperature: f32,
    cutoff: f32,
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
            generator: StdRng::seed_from_u64(seed),
        })
    }

    /// Draws one token.
    ///
    /// # Shapes
    /// `logits` is `[vocabulary]` in f32.
    ///
    /// # Errors
    /// If it has another rank or dtype, or its best value is not finite.
    pub fn sample(&mut self, logits: &Tensor) -> Result<u32> {
        let logits = logits.to_vec1::<f32>()?;
        let best = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        ensure!(best.is_finite(), "the model's best logit is {best}: expected a finite number");
        if self.temperature == 0.0 {
            return Ok(logits.iter().position(|&logit| logit == best).unwrap_or(0) as u32);
        }
        let lowest = best + self.temperature * self.cutoff.ln();
        let weight = |&logit: &f32| {
            if logit >= lowest { f64::from(((logit - best) / self.temperature).exp()) } else { 0.0 }
        };
        let weights =
            WeightedIndex::new(logits.iter().map(weight)).map_err(candle_core::Error::msg)?;
        Ok(weights.sample(&mut self.generator) as u32)
    }
}
