//! Text that a decoder writes from nothing, many texts at once.

use crate::models::parts::sizes::Sizes;
use crate::models::{Cache, Config, Llama};
use crate::ops::fused::logits::draw;
use crate::recover::memory;
use candle_core::{Device, Result, Tensor};
use rand::{Rng, SeedableRng, rngs::StdRng};

pub struct Author<'a> {
    pub model: &'a Llama,
    pub config: &'a Config,
    pub device: &'a Device,
    /// Tells it from other models.
    pub fingerprint: u64,
}

impl Author<'_> {
    /// Texts of a length, for as long as `wanted` asks for more tokens. That gets their number so far, after each step
    /// of a round.
    pub fn write(
        &self,
        length: usize,
        seed: u64,
        mut wanted: impl FnMut(usize) -> usize,
    ) -> Result<Vec<Vec<u32>>> {
        let Sizes { blocks, key_heads, head_size, vocabulary, .. } = self.config.sizes;
        let of_text = 4 * (2 * blocks * key_heads * head_size * length.max(512) + 2 * vocabulary);
        let together = match self.device.is_cpu() {
            true => ((1 << 30) / of_text).clamp(1, 64),
            false => (memory::free_bytes(self.device)?.unwrap_or(0) / of_text).clamp(1, 2048),
        };
        let (_retention, mut generator, mut texts) =
            (memory::retained(self.device)?, StdRng::seed_from_u64(seed), Vec::new());
        loop {
            let (before, mut cache) = (texts.len() * length, Cache::default());
            let count = wanted(before).div_ceil(length).min(together);
            if count == 0 {
                return Ok(texts);
            }
            let mut steps =
                vec![Tensor::new(vec![self.config.first_token; count], self.device)?.unsqueeze(1)?];
            for step in 0..length {
                steps.push(draw(
                    &self.model.next_logits(&steps[step], &mut cache)?,
                    generator.random(),
                )?);
                wanted(before + count * step);
            }
            texts.extend(Tensor::cat(&steps[1..], 1)?.to_vec2::<u32>()?);
        }
    }
}
