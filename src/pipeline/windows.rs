//! Prose as windows of tokens.

use super::lines::first_tokens;
use crate::error::ensure;
use crate::models::Tokenizer;
use candle_core::Result;
use std::path::Path;

/// The most that a job takes of a text.
pub const MOST_TOKENS: usize = 1 << 22;

/// How many windows, and the tokens in each: 512 unless given, or the model's context if that is shorter.
pub fn sizes(count: usize, length: Option<usize>, context: usize) -> Result<(usize, usize)> {
    let length = length.unwrap_or(context.min(512));
    ensure!(
        count > 0 && length > 0,
        "{count} windows of {length} tokens: expected at least one of each"
    );
    ensure!(
        length <= context,
        "a window of {length} tokens: expected at most {context}, the model's context"
    );
    ensure!(
        count <= MOST_TOKENS / length,
        "{count} windows of {length} tokens: expected at most {MOST_TOKENS} tokens in all"
    );
    Ok((count, length))
}

/// The tokens of a file's first `count` windows, and up to `spare` more. None is special.
pub fn read(
    path: &Path,
    tokenizer: &Tokenizer,
    (count, length): (usize, usize),
    spare: usize,
) -> Result<Vec<u32>> {
    let (needed, tokens) = (count * length, first_tokens(path, tokenizer, count * length + spare)?);
    ensure!(
        tokens.len() >= needed,
        "{path:?} has {} tokens: {count} windows of {length} need {needed}. Lower --windows or --window",
        tokens.len()
    );
    Ok(tokens)
}

/// The tokens that the tokenizer puts before a text, unless they would fill a window of this length.
pub fn start_tokens(tokenizer: &Tokenizer, length: usize) -> Result<Vec<u32>> {
    Ok(Some(tokenizer.start_tokens()?).filter(|start| start.len() < length).unwrap_or_default())
}

/// Windows of the `start` tokens and `length` others.
pub fn marked(tokens: &[u32], start: &[u32], length: usize) -> Vec<Vec<u32>> {
    tokens.chunks(length).map(|window| [start, window].concat()).collect()
}
