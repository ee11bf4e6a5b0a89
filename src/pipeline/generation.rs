//! How a decoder samples: by the caller's settings, and by its `generation_config.json`.

use super::macros::settings;
use crate::error::ensure;
use crate::format::text::Settings;
use crate::models::Sampler;
use candle_core::Result;
use serde_json::json;

/// Ways to search and to sample that we do not follow, with the value at which each changes nothing.
const REFUSED_NUMBERS: [(&str, f64); 10] = [
    ("num_beams", 1.0),
    ("num_return_sequences", 1.0),
    ("guidance_scale", 1.0),
    ("penalty_alpha", 0.0),
    ("encoder_repetition_penalty", 1.0),
    ("encoder_no_repeat_ngram_size", 0.0),
    ("typical_p", 1.0),
    ("top_h", 1.0),
    ("epsilon_cutoff", 0.0),
    ("eta_cutoff", 0.0),
];
const REFUSED: [&str; 7] = [
    "constraints",
    "dola_layers",
    "exponential_decay_length_penalty",
    "force_words_ids",
    "max_time",
    "token_healing",
    "watermarking_config",
];

settings! {
    /// How a [`Generator`](super::Generator) writes. In a chat, what is not set is as the model's
    /// `generation_config.json` says.
    pub struct Generation {
        /// The most tokens to add: 80 unless set, or in a chat the model's own limit or 512.
        with_tokens => tokens: usize,
        /// 0 always takes the likeliest token. Outside a chat it is 0.7 unless set, among the
        /// tokens that are a twentieth as likely as the best.
        with_temperature => temperature: f64,
        /// Draws among the likeliest tokens whose likelihoods add up to this share.
        with_top_p => top_p: f64,
        /// Above 1, the tokens that the text already has become less likely.
        with_repetition_penalty => repetition_penalty: f64,
        /// The same seed draws the same tokens.
        with_seed => seed: u64,
        /// In a chat, the system's message before the prompt.
        with_system => system: String,
    }
}

impl Generation {
    /// The sampler, and the most tokens to add to a prompt. A chat has the model's `own` settings.
    pub(super) fn sampler(
        &self,
        own: Option<&Settings>,
        prompt: usize,
    ) -> Result<(Sampler, usize)> {
        let cutoff = if self.top_p.is_some() { 0.0 } else { 0.05 };
        let usual = json!({"do_sample": true, "temperature": 0.7, "min_p": cutoff, "top_k": 0, "max_new_tokens": 80});
        let usual = Settings::new(usual, String::new())?;
        let config = own.unwrap_or(&usual);
        config.refuse(&REFUSED)?;
        for (key, neutral) in REFUSED_NUMBERS {
            ensure!(
                config.get_or(key, neutral)? == neutral,
                "{} sets {key}, which candle-sparse does not follow: expected {neutral}",
                config.name
            );
        }
        ensure!(
            config["cache_implementation"] != "quantized",
            "{}: a quantized cache_implementation: expected an exact one",
            config.name
        );
        // What the file does not say is as in transformers.
        let samples = config.get_or("do_sample", false)? || self.top_p.is_some();
        let temperature = self.temperature.unwrap_or(if samples {
            config.get_or("temperature", 1.0)?
        } else {
            0.0
        });
        let sampler =
            Sampler::new(temperature, config.get_or("min_p", 0.0)?, self.seed.unwrap_or(0))?
                .with_top_k(config.get_or("top_k", 50)?)
                .with_top_p(self.top_p.unwrap_or(config.get_or("top_p", 1.0)?))?
                .with_repetition_penalty(
                    self.repetition_penalty.unwrap_or(config.get_or("repetition_penalty", 1.0)?),
                )?;
        let length = config.get::<usize>("max_length")?;
        let most = self.tokens.or(config.get("max_new_tokens")?);
        if let (None, Some(length)) = (most, length) {
            ensure!(
                prompt < length,
                "a prompt of {prompt} tokens: expected fewer than {length}, the max_length of {}",
                config.name
            );
        }
        Ok((sampler, most.or(length.map(|length| length.saturating_sub(prompt))).unwrap_or(512)))
    }
}
