//! A model's `config.json`. Each key means what it does to transformers, which reads some for one architecture and
//! passes over them for another.

use super::arch::{Architecture, ROWS, row_of};
use super::parts::sizes::Sizes;
use super::parts::sublayer::{Mixer, Sublayer};
use crate::error::{ensure, fail};
use crate::format::checkpoint::{CONFIG_FILE, HEADS_KEY, check_quantization_config};
use crate::format::text::Settings;
use crate::io::Checkpoint;
use candle_core::{Error, Result};
use candle_nn::VarBuilder;
use std::sync::Arc;

/// The architecture and the sizes of a model. `docs/command.md` lists the architectures.
#[derive(Debug, Clone)]
pub struct Config {
    pub(crate) model_type: &'static str,
    pub(crate) sizes: Sizes,
    pub(super) architecture: Arc<dyn Architecture>,
    /// For a model that has lost heads: each block's groups of heads that share their keys, by their first numbers.
    pub(super) kept_heads: Option<Arc<[Vec<usize>]>>,
    /// What stands before a text. Models without such a token saw texts follow each other's ends.
    pub(crate) first_token: u32,
    pub(crate) end_tokens: Vec<u32>,
}

/// One token or a list of them. Some configs have -1 for none.
fn tokens(config: &Settings, key: &str) -> Result<Option<Vec<u32>>> {
    let as_token = |token: i64| u32::try_from(token).ok();
    Ok(config.list(key)?.map(|all| all.into_iter().filter_map(as_token).collect()))
}

impl Config {
    /// Reads the text of a `config.json`.
    ///
    /// # Errors
    /// If the architecture is another, the checkpoint is quantised in a way that we do not read, or a
    /// field is missing, absurd, or asks for a model that we do not build.
    pub fn from_json(text: &str) -> Result<Self> {
        let start = format!("{CONFIG_FILE}: ");
        let named =
            |error: Error| Error::Msg(start.clone() + error.to_string().trim_start_matches(&start));
        Self::read(&Settings::parse(text, CONFIG_FILE.into())?).map_err(named)
    }

    fn read(config: &Settings) -> Result<Self> {
        check_quantization_config(config)?;
        let Some(row) = row_of(config) else {
            let known = Vec::from_iter(ROWS.iter().map(|row| row.model_type)).join(", ");
            fail!("the architecture {}: expected one of {known}", config["model_type"])
        };
        ensure!(
            !config.is_set("per_layer_config"),
            "per_layer_config: expected layers that are all alike"
        );
        let (mut sizes, architecture) = (row.read)(config)?;
        let kept_heads = config.get::<Vec<Vec<usize>>>(HEADS_KEY)?;
        if let Some(all) = &kept_heads {
            let is_valid = |own: &Vec<usize>| {
                own.len() == all[0].len()
                    && own.is_sorted_by(|a, b| a < b)
                    && own.last().is_some_and(|&last| last < sizes.key_heads)
            };
            ensure!(
                all.len() == sizes.blocks && all.iter().all(is_valid),
                "{HEADS_KEY}: expected {} rising lists of one length, of numbers below {}",
                sizes.blocks,
                sizes.key_heads
            );
            (sizes.heads, sizes.key_heads) =
                (sizes.heads / sizes.key_heads * all[0].len(), all[0].len());
        }
        let usual = architecture.ties_head().is_some();
        let stated = config.get_or("is_causal", usual)?;
        ensure!(stated == usual, "is_causal is {stated}: expected {usual} for this architecture");
        let end_tokens = tokens(config, "eos_token_id")?.unwrap_or_default();
        let starts = tokens(config, "bos_token_id")?.unwrap_or_default();
        let first_token = starts.first().or(end_tokens.first()).copied().unwrap_or(0);
        Ok(Self {
            model_type: row.model_type,
            sizes,
            architecture,
            kept_heads: kept_heads.map(Into::into),
            first_token,
            end_tokens,
        })
    }

    /// Reads a checkpoint's `config.json`, and the end tokens of its `generation_config.json`.
    ///
    /// # Errors
    /// As for [`from_json`](Self::from_json), and if either file is damaged.
    pub fn from_checkpoint(checkpoint: &Checkpoint) -> Result<Self> {
        let config = Self::from_json(&checkpoint.config()?)?;
        let ends = tokens(&checkpoint.settings("generation_config.json")?, "eos_token_id")?;
        Ok(Self { end_tokens: ends.unwrap_or(config.end_tokens), ..config })
    }

    /// The most tokens that the model takes at once.
    pub fn context(&self) -> usize {
        self.sizes.context
    }

    /// How many different tokens it knows.
    pub fn vocabulary(&self) -> usize {
        self.sizes.vocabulary
    }

    /// Whether it is a model for [`Llama`](super::Llama), and not for [`Bert`](super::Bert).
    pub fn is_decoder(&self) -> bool {
        self.architecture.ties_head().is_some()
    }

    pub(crate) fn embeddings(
        &self,
        vb: &VarBuilder,
    ) -> Result<super::parts::embeddings::Embeddings> {
        self.architecture.embeddings(vb, &self.sizes)
    }

    /// Even indices are a block's attention, and odd ones its MLP.
    pub(crate) fn sublayer(&self, vb: &VarBuilder, index: usize) -> Result<Sublayer> {
        let mut sublayer = self.architecture.sublayer(vb, &self.sizes, index)?;
        if let (Mixer::Attention(attention), Some(all)) = (&mut sublayer.mixer, &self.kept_heads) {
            attention.kept_heads =
                Some(crate::calibrate::units::places_of(&all[index / 2], 1, vb.device())?);
        }
        Ok(sublayer)
    }

    pub(crate) fn final_norm(&self, vb: &VarBuilder) -> Result<Option<crate::ops::fused::Norm>> {
        self.architecture.final_norm(vb, &self.sizes)
    }

    pub(crate) fn has_experts(&self) -> bool {
        self.architecture.has_experts()
    }

    pub(crate) fn check_no_experts(&self, job: &str) -> Result<()> {
        ensure!(
            !self.has_experts(),
            "{} is a mixture of experts, which {job} does not take: expected a model without them",
            self.model_type
        );
        Ok(())
    }

    /// For a model that predicts the next token, whether its head is tied. Fails for any other.
    pub(crate) fn ties_head(&self) -> Result<bool> {
        let Some(is_tied) = self.architecture.ties_head() else {
            fail!(
                "an encoder, such as BERT, predicts no next token: expected a decoder, such as Llama"
            )
        };
        Ok(is_tied)
    }
}
