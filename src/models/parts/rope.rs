//! The frequencies of rotary positions, under each kind of scaling, as transformers computes them.

use crate::error::{ensure, fail};
use crate::ops::fused::Rotary;
use candle_core::{Device, Result};
use serde::Deserialize;
use serde_json::Value;
use std::f64::consts::TAU;

#[derive(Debug, Clone)]
pub struct Rope {
    /// Radians a position, for each pair of a head's values.
    pub frequencies: Vec<f64>,
    /// Multiplies the cosines and the sines.
    pub gain: f64,
    /// The positions that the scaling was made for, where it says.
    pub reach: Option<usize>,
}

#[derive(Default, Deserialize)]
struct Parameters {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<f64>,
    partial_rotary_factor: Option<f64>,
    factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    attention_factor: Option<f64>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    truncate: Option<bool>,
}

impl Rope {
    pub fn on(&self, device: &Device) -> Result<Rotary> {
        Rotary::new(&self.frequencies, self.gain, device)
    }

    /// For heads of `size` values, in a model of `context` positions.
    pub fn from_config(config: &Value, size: usize, context: usize) -> Result<Self> {
        ensure!(size.is_multiple_of(2), "heads of size {size}: expected an even one to rotate");
        let own = Parameters::of(config)?;
        let theta = own.rope_theta.or(config["rope_theta"].as_f64()).unwrap_or(10_000.0);
        ensure!(theta > 0.0, "expected a rope_theta above 0");
        let kind = own.rope_type.as_deref().or(own.r#type.as_deref()).unwrap_or("default");
        let part =
            own.partial_rotary_factor.or(config["partial_rotary_factor"].as_f64()).unwrap_or(1.0);
        ensure!(kind == "default" || part == 1.0, "a partial_rotary_factor of {part}: expected 1");
        let original = config["original_max_position_embeddings"]
            .as_f64()
            .or(own.original_max_position_embeddings);
        let original = original.unwrap_or(context as f64);
        let factor = own.factor.or((kind == "yarn").then_some(context as f64 / original));
        let plain = |pair: usize| theta.powf(-2.0 * pair as f64 / size as f64);
        // Each kind slows a pair by its factor, keeps it, or blends between the two.
        let blended = |factor: f64, kept: &dyn Fn(usize) -> f64| {
            let frequency = |pair| {
                let kept = kept(pair).clamp(0.0, 1.0);
                plain(pair) * (kept + (1.0 - kept) / factor)
            };
            Self { frequencies: (0..size / 2).map(frequency).collect(), gain: 1.0, reach: None }
        };
        let rope = match (
            kind,
            factor.filter(|&factor| factor > 0.0),
            own.low_freq_factor.zip(own.high_freq_factor),
        ) {
            // The dynamic kind changes nothing inside the context.
            ("default" | "dynamic", ..) => blended(1.0, &|_| 1.0),
            ("linear", Some(factor), _) => blended(factor, &|_| 0.0),
            ("llama3", Some(factor), Some((low, high))) if high > low => {
                blended(factor, &|pair| (original * plain(pair) / TAU - low) / (high - low))
            }
            ("yarn", Some(factor), _) => {
                let (low, high) = own.yarn_ramp(size, theta, original);
                let rope = blended(factor, &|pair| 1.0 - (pair as f64 - low) / (high - low));
                Self {
                    gain: own.yarn_gain(factor),
                    reach: Some((factor * original) as usize),
                    ..rope
                }
            }
            _ => fail!(
                "rope scaling {kind:?}: expected none, or a whole linear, dynamic, llama3 or yarn"
            ),
        };
        ensure!(
            rope.frequencies.iter().chain([&rope.gain]).all(|number| number.is_finite()),
            "rope scaling {kind:?}: expected parameters that give finite frequencies"
        );
        Ok(rope)
    }
}

impl Parameters {
    /// The older key replaces the newer one whole, its `rope_theta` too.
    fn of(config: &Value) -> Result<Self> {
        let is_set = |key: &&str| {
            !config[key].is_null() && config[key].as_object().is_none_or(|map| !map.is_empty())
        };
        let Some(key) = ["rope_scaling", "rope_parameters"].into_iter().find(is_set) else {
            return Ok(Self::default());
        };
        let is_flat =
            config[key].as_object().is_some_and(|map| !map.values().any(Value::is_object));
        ensure!(is_flat, "{key}: expected one set of parameters for all layers");
        Self::deserialize(&config[key])
            .map_err(|error| candle_core::Error::Msg(format!("{key}: {error}")))
    }

    /// The last pair that is kept, and the first that is slowed in full.
    fn yarn_ramp(&self, size: usize, theta: f64, original: f64) -> (f64, f64) {
        let pair_with = |turns: Option<f64>, usual: f64| {
            let turns = turns.filter(|&turns| turns != 0.0).unwrap_or(usual);
            size as f64 * (original / (turns * TAU)).ln() / (2.0 * theta.ln())
        };
        let (low, high) = (pair_with(self.beta_fast, 32.0), pair_with(self.beta_slow, 1.0));
        let (low, high) =
            if self.truncate.unwrap_or(true) { (low.floor(), high.ceil()) } else { (low, high) };
        let (low, high) = (low.max(0.0), high.min(size as f64 - 1.0));
        (low, if low == high { high + 0.001 } else { high })
    }

    fn yarn_gain(&self, factor: f64) -> f64 {
        let gain = |weight: f64| 0.1 * weight * factor.max(1.0).ln() + 1.0;
        self.attention_factor.unwrap_or(match self.mscale.zip(self.mscale_all_dim) {
            Some((own, all)) if own != 0.0 && all != 0.0 => gain(own) / gain(all),
            _ => gain(1.0),
        })
    }
}
