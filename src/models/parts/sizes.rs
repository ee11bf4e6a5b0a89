//! The sizes that every transformer has.

use crate::error::{ensure, fail};
use crate::format::text::Settings;
use candle_core::Result;

/// No size of a real model comes near this, and products of two sizes cannot overflow.
pub const MAX_SIZE: usize = 1 << 24;
/// The tables of rotations are built from it before any weight is seen.
const MAX_HEAD_SIZE: usize = 4096;

#[derive(Debug, Clone, Copy)]
pub struct Sizes {
    pub vocabulary: usize,
    pub hidden: usize,
    /// The width of an MLP.
    pub intermediate: usize,
    pub blocks: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub head_size: usize,
    /// The most tokens of a text.
    pub context: usize,
    /// Of a classification head.
    pub labels: usize,
}

pub fn size(config: &Settings, key: &str, usual: Option<usize>) -> Result<usize> {
    let Some(size) = config.get(key)?.or(usual) else { fail!("missing field `{key}`") };
    ensure!((1..=MAX_SIZE).contains(&size), "{key} is {size}: expected 1 to {MAX_SIZE}");
    Ok(size)
}

pub fn epsilon(config: &Settings, key: &str, usual: f64) -> Result<f64> {
    let epsilon = config.get_or(key, usual)?;
    ensure!(epsilon >= 0.0, "{key} is {epsilon}: expected a norm's eps of 0 or more");
    Ok(epsilon)
}

impl Sizes {
    /// Most architectures' keys for the hidden size, the MLP's width, the heads and the blocks.
    pub const KEYS: [&str; 4] =
        ["hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers"];

    /// For heads that each have keys of their own, and share the hidden size out among them.
    pub fn read(config: &Settings, keys: [&str; 4]) -> Result<Self> {
        let [hidden, intermediate, heads, blocks] = keys.map(|key| size(config, key, None));
        let (hidden, heads, named) =
            (hidden?, heads?, config["id2label"].as_object().map(|labels| labels.len()));
        Ok(Self {
            vocabulary: size(config, "vocab_size", None)?,
            hidden,
            intermediate: intermediate?,
            blocks: blocks?,
            heads,
            key_heads: heads,
            head_size: hidden / heads,
            context: size(config, "max_position_embeddings", None)?,
            labels: config.get("num_labels")?.or(named).unwrap_or(2),
        })
    }

    /// Unless the heads may have any size, they must fill the hidden size.
    pub fn checked(self, has_free_heads: bool) -> Result<Self> {
        let Self { hidden, heads, key_heads, head_size, .. } = self;
        ensure!(
            has_free_heads || hidden % heads == 0,
            "a hidden_size of {hidden}: expected a multiple of its {heads} heads"
        );
        ensure!(
            head_size <= MAX_HEAD_SIZE,
            "heads of size {head_size}: expected at most {MAX_HEAD_SIZE}"
        );
        ensure!(heads % key_heads == 0, "{heads} heads: expected a multiple of {key_heads}");
        Ok(self)
    }

    /// Each block is two: its attention, and then its MLP.
    pub fn sublayers(&self) -> usize {
        2 * self.blocks
    }
}
