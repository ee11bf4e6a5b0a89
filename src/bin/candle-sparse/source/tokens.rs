//! A model's tokenizer.

use anyhow::{Result, anyhow};
use std::path::Path;
use tokenizers::Tokenizer;

/// The model's tokenizer, set to neither cut nor pad a text.
pub fn tokenizer(folder: &Path) -> Result<Tokenizer> {
    let (text, path) = candle_sparse::tuning::tokenizer_json(folder)?;
    let named = |error| anyhow!("{path:?}: {error}");
    let mut tokenizer: Tokenizer = text.parse().map_err(named)?;
    tokenizer.with_padding(None).with_truncation(None).map_err(named)?;
    Ok(tokenizer)
}

pub fn encode(tokenizer: &Tokenizer, text: &str, with_special_tokens: bool) -> Result<Vec<u32>> {
    let encoding = tokenizer.encode_fast(text, with_special_tokens).map_err(anyhow::Error::msg)?;
    Ok(encoding.get_ids().to_vec())
}
