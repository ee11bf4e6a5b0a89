//! What the models need of a `config.json`. Each key means what it does to transformers, which
//! reads some for one architecture and passes over them for another.

use super::rope::Rope;
use crate::error::{ensure, fail};
use crate::format::checkpoint::check_quantization_config;
use crate::io::Checkpoint;
use candle_core::{Error, Result};
use candle_nn::Activation;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub(super) const SUPPORTED: &str =
    "llama, mistral, qwen2, qwen3, bert, roberta, xlm-roberta, distilbert or mpnet";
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
    #[serde(alias = "xlm-roberta", alias = "camembert")]
    Roberta,
    DistilBert,
    MpNet,
}

impl Family {
    fn is_decoder(self) -> bool {
        matches!(self, Self::Llama | Self::Mistral | Self::Qwen2 | Self::Qwen3)
    }

    /// Its name for a key that most families share.
    fn key(self, usual: &'static str) -> &'static str {
        match (self, usual) {
            (Self::DistilBert, "hidden_size") => "dim",
            (Self::DistilBert, "intermediate_size") => "hidden_dim",
            (Self::DistilBert, "num_attention_heads") => "n_heads",
            (Self::DistilBert, "num_hidden_layers") => "n_layers",
            (Self::DistilBert, "hidden_act") => "activation",
            _ => usual,
        }
    }
}

/// The architecture and the sizes of a model: a Llama, Mistral, Qwen2 or Qwen3 decoder, or a BERT,
/// RoBERTa, XLM-RoBERTa, DistilBERT or MPNet encoder.
#[derive(Debug, Clone)]
pub struct Config(pub(super) Fields);

#[derive(Debug, Clone)]
pub(super) struct Fields {
    pub family: Family,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub blocks: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub head_size: usize,
    pub context: usize,
    pub activation: Activation,
    pub epsilon: f64,
    pub rope: Rope,
    windows: Windows,
    pub tie_word_embeddings: bool,
    /// Of q, k and v, of the attention's output, and of the MLP.
    pub biases: [bool; 3],
    pub type_vocab_size: usize,
    /// The padding token of an encoder whose positions start after that token's number.
    pub padding: Option<u32>,
    /// The rows of MPNet's table of relative positions.
    pub buckets: usize,
    #[cfg_attr(not(feature = "embed"), allow(dead_code))]
    pub labels: usize,
    start_token: Option<u32>,
    end_tokens: Vec<u32>,
}

/// Which blocks see only so many positions.
#[derive(Debug, Clone)]
enum Windows {
    From(usize, Option<usize>),
    Listed(Vec<Option<usize>>),
}

struct Keys<'a>(&'a Value);

impl Keys<'_> {
    /// `None` for a key that is missing or null.
    fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        Option::deserialize(&self.0[key]).map_err(|error| Error::Msg(format!("{key}: {error}")))
    }

    fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.get(key)?.unwrap_or(false))
    }

    fn size(&self, key: &str, usual: Option<usize>) -> Result<usize> {
        let Some(size) = self.get(key)?.or(usual) else { fail!("missing field `{key}`") };
        ensure!((1..=MAX_SIZE).contains(&size), "{key} is {size}: expected 1 to {MAX_SIZE}");
        Ok(size)
    }

    /// One token or a list of them.
    fn tokens(&self, key: &str) -> Result<Option<Vec<u32>>> {
        let as_token = |token: i64| u32::try_from(token).ok();
        let listed = if self.0[key].is_array() {
            self.get(key)?
        } else {
            self.get(key)?.map(|one| vec![one])
        };
        Ok(listed.map(|tokens: Vec<i64>| tokens.into_iter().filter_map(as_token).collect()))
    }

    fn windows(&self, family: Family, blocks: usize) -> Result<Windows> {
        let slides = match family {
            Family::Mistral => true,
            Family::Qwen2 | Family::Qwen3 => self.flag("use_sliding_window")?,
            _ => return Ok(Windows::From(0, None)),
        };
        let window = if self.0.get("sliding_window").is_some() {
            self.get("sliding_window")?
        } else {
            Some(4096)
        };
        let window = window.filter(|_| slides);
        ensure!(window != Some(0), "sliding_window is 0: expected 1 or more, or null");
        let Some(kinds) = self.get::<Vec<String>>("layer_types")? else {
            let first = if family == Family::Mistral {
                0
            } else {
                self.get("max_window_layers")?.unwrap_or(28)
            };
            return Ok(Windows::From(first, window));
        };
        ensure!(kinds.len() == blocks, "{} layer_types: expected {blocks}", kinds.len());
        let window_of = |kind: &String| match kind.as_str() {
            "full_attention" => Ok(None),
            "sliding_attention" if window.is_some() => Ok(window),
            _ => fail!(
                "layer_types has {kind:?}: expected full_attention or, with a sliding window in use, sliding_attention"
            ),
        };
        kinds.iter().map(window_of).collect::<Result<_>>().map(Windows::Listed)
    }

    /// Refuses the settings under which transformers builds a model that we do not.
    fn check_variants(&self, is_decoder: bool) -> Result<()> {
        let is_causal = self.get("is_causal")?.unwrap_or(is_decoder);
        ensure!(
            is_causal == is_decoder,
            "is_causal is {is_causal}: expected {is_decoder} for this architecture"
        );
        let layers = self.0["per_layer_config"].as_object();
        ensure!(
            layers.is_none_or(|layers| layers.is_empty()),
            "per_layer_config: expected layers that are all alike"
        );
        if !is_decoder {
            for key in ["is_decoder", "add_cross_attention"] {
                ensure!(!self.flag(key)?, "{key} is true: expected an encoder");
            }
            let positions = self.get("position_embedding_type")?.unwrap_or("absolute".to_string());
            ensure!(positions == "absolute", "positions {positions:?}: expected \"absolute\"");
        }
        Ok(())
    }
}

impl Config {
    /// Reads the text of a `config.json`.
    ///
    /// # Errors
    /// If the architecture is another, the checkpoint is quantised in a way that we do not read, or a
    /// field is missing, absurd, or asks for a model that we do not build.
    pub fn from_json(text: &str) -> Result<Self> {
        let read = || {
            let json = crate::format::text::parse_json(text).map_err(Error::msg)?;
            Fields::read(&json)
        };
        read().map(Self).map_err(|error| Error::Msg(format!("config.json: {error}")))
    }

    /// Reads a checkpoint's `config.json`, and the end tokens of its `generation_config.json`.
    ///
    /// # Errors
    /// As for [`from_json`](Self::from_json), and if either file is damaged.
    pub fn from_checkpoint(checkpoint: &Checkpoint) -> Result<Self> {
        const FILE: &str = "generation_config.json";
        let (mut config, generation) =
            (Self::from_json(&checkpoint.config()?)?, checkpoint.settings(FILE)?.values.into());
        let ends = Keys(&generation)
            .tokens("eos_token_id")
            .map_err(|error| Error::Msg(format!("{FILE}: {error}")))?;
        config.0.end_tokens = ends.unwrap_or(config.0.end_tokens);
        Ok(config)
    }

    /// The most tokens that the model takes at once.
    pub fn context(&self) -> usize {
        self.0.context
    }

    /// How many different tokens it knows.
    pub fn vocabulary(&self) -> usize {
        self.0.vocab_size
    }

    #[cfg(feature = "pipeline")]
    pub(crate) fn end_tokens(&self) -> &[u32] {
        &self.0.end_tokens
    }

    #[cfg(feature = "pipeline")]
    pub(crate) fn labels(&self) -> usize {
        self.0.labels
    }

    /// Whether it is a model for [`Llama`](super::Llama), and not for [`Bert`](super::Bert).
    pub fn is_decoder(&self) -> bool {
        self.0.family.is_decoder()
    }
}

impl Fields {
    fn read(json: &Value) -> Result<Self> {
        check_quantization_config(&crate::format::text::Settings::new(
            json.clone(),
            "config.json".into(),
        )?)?;
        let (keys, name) = (Keys(json), &json["model_type"]);
        let Ok(family) = Family::deserialize(name) else {
            fail!("the architecture {name}: expected {SUPPORTED}")
        };
        let is_decoder = family.is_decoder();
        keys.check_variants(is_decoder)?;
        let (hidden_size, heads) = (
            keys.size(family.key("hidden_size"), None)?,
            keys.size(family.key("num_attention_heads"), None)?,
        );
        let (key_heads, head_size) = match family {
            _ if !is_decoder => (heads, hidden_size / heads),
            _ => {
                let usual = if family == Family::Qwen3 { 128 } else { hidden_size / heads };
                (
                    keys.size("num_key_value_heads", Some(heads))?,
                    keys.size("head_dim", Some(usual))?,
                )
            }
        };
        ensure!(
            is_decoder || hidden_size % heads == 0,
            "a hidden_size of {hidden_size}: expected a multiple of its {heads} heads"
        );
        ensure!(
            head_size <= MAX_HEAD_SIZE,
            "heads of size {head_size}: expected at most {MAX_HEAD_SIZE}"
        );
        ensure!(heads % key_heads == 0, "{heads} heads: expected a multiple of {key_heads}");
        let (blocks, context) = (
            keys.size(family.key("num_hidden_layers"), None)?,
            keys.size("max_position_embeddings", None)?,
        );
        let rope =
            Rope::from_config(if is_decoder { json } else { &Value::Null }, head_size, context)?;
        let (activation, epsilon) = match is_decoder {
            true => (Activation::Silu, keys.get("rms_norm_eps")?.unwrap_or(1e-6)),
            false if family == Family::DistilBert => (Activation::Gelu, 1e-12),
            false => (Activation::Gelu, keys.get("layer_norm_eps")?.unwrap_or(1e-12)),
        };
        ensure!(epsilon >= 0.0, "expected a norm's eps of 0 or more");
        let padding = match family {
            Family::Roberta => Some(keys.get("pad_token_id")?.unwrap_or(1)),
            Family::MpNet => Some(1u32),
            _ => None,
        };
        let unused = padding.map_or(0, |padding| padding as usize + 1);
        ensure!(
            context > unused,
            "max_position_embeddings is {context}: expected more than {unused}"
        );
        let context = context - unused;
        let named_labels = json["id2label"].as_object().map(|labels| labels.len());
        let attention_bias = keys.flag("attention_bias")?;
        let end_tokens = keys.tokens("eos_token_id")?.unwrap_or_default();
        let start_token =
            keys.tokens("bos_token_id")?.into_iter().flatten().chain(end_tokens.clone()).next();
        Ok(Self {
            vocab_size: keys.size("vocab_size", None)?,
            intermediate_size: keys.size(family.key("intermediate_size"), None)?,
            context: rope.reach.map_or(context, |reach| reach.clamp(context, MAX_SIZE)),
            activation: keys.get(family.key("hidden_act"))?.unwrap_or(activation),
            windows: keys.windows(family, blocks)?,
            tie_word_embeddings: keys.flag("tie_word_embeddings")?,
            biases: match family {
                Family::Llama => [attention_bias, attention_bias, keys.flag("mlp_bias")?],
                Family::Mistral => [false; 3],
                Family::Qwen2 => [true, false, false],
                Family::Qwen3 => [attention_bias, attention_bias, false],
                _ => [true; 3],
            },
            type_vocab_size: keys.get("type_vocab_size")?.unwrap_or(2),
            buckets: keys.size("relative_attention_num_buckets", Some(32))?,
            labels: keys.get("num_labels")?.or(named_labels).unwrap_or(2),
            padding,
            family,
            hidden_size,
            blocks,
            heads,
            key_heads,
            head_size,
            epsilon,
            rope,
            start_token,
            end_tokens,
        })
    }

    /// How many positions a token of this block sees, itself included, where that is limited.
    pub fn window(&self, block: usize) -> Option<usize> {
        match &self.windows {
            Windows::From(first, window) => window.filter(|_| block >= *first),
            Windows::Listed(windows) => windows[block],
        }
    }

    /// What stands before a text. Models without such a token saw texts follow each other's ends.
    pub fn first_token(&self) -> u32 {
        self.start_token.unwrap_or(0)
    }

    pub fn is_end(&self, token: u32) -> bool {
        self.end_tokens.contains(&token)
    }
}
