//! What the models need of a `config.json`.

use crate::error::ensure;
use crate::io::refuse_quantised;
use candle_core::Result;
use candle_nn::Activation;
use serde::Deserialize;
use serde_json::Value;

pub(super) const SUPPORTED: &str = "llama, mistral, qwen2, qwen3 or bert";
/// No size of a real model comes near this, and products of two sizes cannot overflow.
const MAX_SIZE: usize = 1 << 24;
/// The tables of rotations are built from it before any weight is seen.
const MAX_HEAD_SIZE: usize = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    Bert,
}

/// The architecture and the sizes of a Llama, Mistral, Qwen2, Qwen3 or BERT model.
#[derive(Debug, Clone)]
pub struct Config(pub(super) Fields);

#[derive(Debug, Clone, Deserialize)]
pub(super) struct Fields {
    pub model_type: Family,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    pub max_position_embeddings: usize,
    hidden_act: Option<Activation>,
    rms_norm_eps: Option<f64>,
    layer_norm_eps: Option<f64>,
    rope_theta: Option<f64>,
    rope_scaling: Option<Rope>,
    /// From version 5, transformers writes both of the above here.
    rope_parameters: Option<Rope>,
    sliding_window: Option<usize>,
    use_sliding_window: Option<bool>,
    max_window_layers: Option<usize>,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    #[serde(default)]
    pub attention_bias: bool,
    #[serde(default)]
    pub mlp_bias: bool,
    pub type_vocab_size: Option<usize>,
    position_embedding_type: Option<String>,
    bos_token_id: Option<u32>,
    #[serde(default)]
    eos_token_id: Value,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Rope {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<f64>,
    factor: f64,
    low_freq_factor: f64,
    high_freq_factor: f64,
    original_max_position_embeddings: f64,
}

impl Rope {
    fn kind(&self) -> &str {
        self.rope_type.as_deref().or(self.r#type.as_deref()).unwrap_or("default")
    }

    /// Llama 3 slows the long waves by its factor, keeps the short ones and blends between them.
    fn scale(&self, frequency: f64) -> f64 {
        if self.kind() != "llama3" {
            return frequency;
        }
        let turns = self.original_max_position_embeddings * frequency / std::f64::consts::TAU;
        let kept = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor);
        let kept = kept.clamp(0.0, 1.0);
        frequency * (kept + (1.0 - kept) / self.factor)
    }
}

impl Config {
    /// Reads the text of a `config.json`.
    ///
    /// # Errors
    /// If the architecture is another, the checkpoint is quantised, or a field is missing or absurd.
    pub fn from_json(text: &str) -> Result<Self> {
        let bad = |error| candle_core::Error::Msg(format!("config.json: {error}"));
        let json: Value = serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(bad)?;
        refuse_quantised(&json)?;
        let family = &json["model_type"];
        ensure!(
            Family::deserialize(family).is_ok(),
            "the architecture {family}: expected {SUPPORTED}"
        );
        let fields = Fields::deserialize(json).map_err(bad)?;
        fields.check()?;
        Ok(Self(fields))
    }

    /// The most tokens that the model takes at once.
    pub fn context(&self) -> usize {
        self.0.max_position_embeddings
    }

    /// Whether it is a model for [`Llama`](super::Llama), and not for [`Bert`](super::Bert).
    pub fn is_decoder(&self) -> bool {
        self.0.model_type != Family::Bert
    }
}

impl Fields {
    fn check(&self) -> Result<()> {
        let sizes = [
            ("vocab_size", self.vocab_size),
            ("hidden_size", self.hidden_size),
            ("intermediate_size", self.intermediate_size),
            ("num_hidden_layers", self.num_hidden_layers),
            ("num_attention_heads", self.num_attention_heads),
            ("num_key_value_heads", self.key_heads()),
            ("head_dim", self.head_size()),
            ("max_position_embeddings", self.max_position_embeddings),
        ];
        for (name, size) in sizes {
            ensure!(
                (1..=MAX_SIZE).contains(&size),
                "config.json: {name} is {size}: expected 1 to {MAX_SIZE}"
            );
        }
        ensure!(
            self.window(self.num_hidden_layers - 1) != Some(0),
            "config.json: sliding_window is 0: expected 1 or more, or null"
        );
        let size = self.head_size();
        ensure!(
            size <= MAX_HEAD_SIZE,
            "config.json: heads of size {size}: expected at most {MAX_HEAD_SIZE}"
        );
        let theta = self.rope().rope_theta.or(self.rope_theta);
        ensure!(
            theta.is_none_or(|theta| theta > 0.0),
            "config.json: expected a rope_theta above 0"
        );
        let epsilons = [self.rms_norm_eps, self.layer_norm_eps];
        ensure!(
            epsilons.iter().flatten().all(|&epsilon| epsilon >= 0.0),
            "config.json: expected a norm's eps of 0 or more"
        );
        let (heads, key_heads) = (self.num_attention_heads, self.key_heads());
        ensure!(
            heads % key_heads == 0,
            "config.json: {heads} heads: expected a multiple of {key_heads}"
        );
        let (rope, positions) =
            (self.rope(), self.position_embedding_type.as_deref().unwrap_or("absolute"));
        let is_known = rope.kind() == "default"
            || rope.kind() == "llama3"
                && rope.factor > 0.0
                && rope.high_freq_factor > rope.low_freq_factor;
        ensure!(
            is_known,
            "config.json: rope scaling {:?}: expected none, or a whole \"llama3\"",
            rope.kind()
        );
        ensure!(
            positions == "absolute",
            "config.json: positions {positions:?}: expected \"absolute\""
        );
        Ok(())
    }

    fn rope(&self) -> Rope {
        self.rope_parameters.as_ref().or(self.rope_scaling.as_ref()).cloned().unwrap_or_default()
    }

    pub fn rope_frequencies(&self) -> Vec<f64> {
        let (rope, size) = (self.rope(), self.head_size());
        let theta = rope.rope_theta.or(self.rope_theta).unwrap_or(10_000.0);
        (0..size / 2).map(|pair| rope.scale(theta.powf(-2.0 * pair as f64 / size as f64))).collect()
    }

    pub fn key_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn head_size(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads.max(1))
    }

    pub fn activation(&self) -> Activation {
        let is_bert = self.model_type == Family::Bert;
        self.hidden_act.unwrap_or(if is_bert { Activation::Gelu } else { Activation::Silu })
    }

    pub fn epsilon(&self) -> f64 {
        match self.model_type {
            Family::Bert => self.layer_norm_eps.unwrap_or(1e-12),
            _ => self.rms_norm_eps.unwrap_or(1e-6),
        }
    }

    /// How many positions a token of this block sees, itself included, where that is limited.
    pub fn window(&self, block: usize) -> Option<usize> {
        let qwen_slides =
            self.use_sliding_window == Some(true) && block >= self.max_window_layers.unwrap_or(0);
        self.sliding_window.filter(|_| self.model_type == Family::Mistral || qwen_slides)
    }

    /// What stands before a text. Models without such a token saw texts follow each other's ends.
    pub fn first_token(&self) -> u32 {
        let end = self.eos_token_id.as_u64().or(self.eos_token_id[0].as_u64());
        self.bos_token_id.or(end.map(|end| end as u32)).unwrap_or(0)
    }

    pub fn is_end(&self, token: u32) -> bool {
        let end = &self.eos_token_id;
        *end == token || end.as_array().is_some_and(|ends| ends.contains(&token.into()))
    }
}
