//! The architectures, each one file and a row for each of its names.

mod bert;
mod llama;
mod mixtures;
mod modernbert;

#[cfg(feature = "embed")]
use super::parts::classifier::{Classifier, Scored};
use super::parts::{embeddings::Embeddings, sizes::Sizes, sublayer::Sublayer};
use crate::format::text::Settings;
use crate::ops::fused::Norm;
use TokenizerClass::{Always, Usual};
use candle_core::Result;
use candle_nn::VarBuilder;
use std::sync::Arc;

pub const ROWS: &[Row] = &[
    Row { model_type: "llama", read: llama::read, tokenizer: Usual("TokenizersBackend") },
    Row { model_type: "mistral", read: llama::read, tokenizer: Always("TokenizersBackend") },
    Row { model_type: "qwen2", read: llama::read, tokenizer: Always("Qwen2Tokenizer") },
    Row { model_type: "qwen3", read: llama::read, tokenizer: Usual("Qwen2Tokenizer") },
    Row { model_type: "mixtral", read: llama::read, tokenizer: Always("TokenizersBackend") },
    Row { model_type: "qwen3_moe", read: llama::read, tokenizer: Usual("Qwen2Tokenizer") },
    Row { model_type: "granitemoe", read: llama::read, tokenizer: Always("TokenizersBackend") },
    Row { model_type: "bert", read: bert::read, tokenizer: Usual("BertTokenizer") },
    Row { model_type: "roberta", read: bert::read, tokenizer: Usual("RobertaTokenizer") },
    Row { model_type: "xlm-roberta", read: bert::read, tokenizer: Usual("XLMRobertaTokenizer") },
    Row { model_type: "camembert", read: bert::read, tokenizer: Usual("CamembertTokenizer") },
    Row { model_type: "distilbert", read: bert::read, tokenizer: Usual("DistilBertTokenizer") },
    Row { model_type: "mpnet", read: bert::read, tokenizer: Usual("MPNetTokenizer") },
    Row {
        model_type: "modernbert",
        read: modernbert::read,
        tokenizer: Always("TokenizersBackend"),
    },
];

/// A model's sizes, and how its parts are loaded.
pub type Model = (Sizes, Arc<dyn Architecture>);

/// Those of a `config.json`.
#[cfg(feature = "pipeline")]
type Keys = serde_json::Map<String, serde_json::Value>;

/// `Architecture::resize` for the sizes alone, under the names that `Sizes::read` takes.
#[cfg(feature = "pipeline")]
fn set_sizes(config: &mut Keys, names: [&str; 4], blocks: &[usize], width: usize) {
    config.extend([(names[1].into(), width.into()), (names[3].into(), blocks.len().into())]);
}

/// Says of each block whether its attention slides, where a rule by their numbers no longer would.
#[cfg(feature = "pipeline")]
fn set_layer_types(config: &mut Keys, blocks: &[usize], slides: impl Fn(usize) -> bool) {
    let kind = |&block: &usize| if slides(block) { "sliding_attention" } else { "full_attention" };
    config.insert("layer_types".into(), blocks.iter().map(kind).collect());
}

pub struct Row {
    /// As `config.json` has it.
    pub model_type: &'static str,
    pub read: fn(&Settings) -> Result<Model>,
    pub tokenizer: TokenizerClass,
}

/// The class that transformers' `AutoTokenizer` takes.
#[derive(Clone, Copy)]
pub enum TokenizerClass {
    /// Unless the folder names one.
    Usual(&'static str),
    Always(&'static str),
}

pub fn row_of(config: &Settings) -> Option<&'static Row> {
    ROWS.iter().find(|row| config["model_type"] == row.model_type)
}

/// How a model's parts are loaded. Each builder is at the checkpoint's root. The sizes are given, since one rank of
/// several has smaller ones than the config.
pub trait Architecture: std::fmt::Debug + Send + Sync {
    /// The builder of the table of words.
    fn words<'a>(&self, vb: &VarBuilder<'a>) -> VarBuilder<'a>;

    fn embeddings(&self, vb: &VarBuilder, sizes: &Sizes) -> Result<Embeddings>;

    /// Even indices are a block's attention, and odd ones its MLP.
    fn sublayer(&self, vb: &VarBuilder, sizes: &Sizes, index: usize) -> Result<Sublayer>;

    fn final_norm(&self, vb: &VarBuilder, sizes: &Sizes) -> Result<Option<Norm>>;

    /// Makes the keys of its config those of a model that has only some of its blocks, and MLPs of a width.
    #[cfg(feature = "pipeline")]
    fn resize(&self, config: &mut Keys, blocks: &[usize], width: usize);

    /// For a model that predicts the next token: whether its `lm_head` is tied to the table of words.
    fn ties_head(&self) -> Option<bool> {
        None
    }

    /// What multiplies a decoder's logits.
    fn logit_gain(&self) -> f64 {
        1.0
    }

    fn has_experts(&self) -> bool {
        false
    }

    /// The heads that stay dense, whose names do not say what they are.
    fn other_heads(&self) -> &[&str] {
        &[]
    }

    /// The type in which it embeds on a GPU. bf16 would cost most embeddings their fourth digit.
    #[cfg(feature = "embed")]
    fn half_type(&self) -> candle_core::DType {
        candle_core::DType::F16
    }

    #[cfg(feature = "embed")]
    fn classifier(&self, _: &VarBuilder, _: &Sizes, _: Scored) -> Result<Classifier> {
        crate::error::fail!("a decoder: expected a cross-encoder, with its classification head")
    }
}
