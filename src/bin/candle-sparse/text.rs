//! A text file as windows of tokens.

use crate::source::encode;
use anyhow::{Context, Result, ensure};
use std::io::{BufRead, BufReader};
use std::num::NonZeroUsize;
use std::path::Path;
use tokenizers::Tokenizer;

#[derive(clap::Args)]
pub struct Windows {
    /// How many windows of text to take, from its start.
    #[arg(long, value_name = "N", default_value = "32")]
    windows: NonZeroUsize,
    /// The tokens in a window [default: 512, or the model's context if that is shorter].
    #[arg(long, value_name = "TOKENS")]
    window: Option<NonZeroUsize>,
}

impl Windows {
    /// How many, and the tokens in each.
    pub fn dims(&self, context: usize) -> Result<(usize, usize)> {
        const MOST_TOKENS: usize = 1 << 28;
        let (count, length) =
            (self.windows.get(), self.window.map_or(context.min(512), NonZeroUsize::get));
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
}

/// The first `count` windows of `length` tokens, with no special ones. Little more is read than that.
pub fn windows(
    path: &Path,
    tokenizer: &Tokenizer,
    (count, length): (usize, usize),
) -> Result<Vec<u32>> {
    /// The tokens at the end of a part may differ from those of the whole text.
    const MARGIN: usize = 64;
    let named = || format!("{path:?}");
    let (mut lines, needed) =
        (BufReader::new(std::fs::File::open(path).with_context(named)?), count * length);
    let (mut text, mut wanted_bytes, mut has_more) = (String::new(), 5 * (needed + MARGIN), true);
    loop {
        while has_more && text.len() < wanted_bytes {
            has_more = lines.read_line(&mut text).with_context(named)? > 0;
        }
        let part = &text[..text.floor_char_boundary(wanted_bytes)];
        let tokens =
            encode(tokenizer, &part.trim_start_matches('\u{feff}').replace("\r\n", "\n"), false)?;
        if tokens.len() >= needed + MARGIN || !has_more && part.len() == text.len() {
            let got = tokens.len();
            ensure!(
                got >= needed,
                "{path:?} has {got} tokens: {count} windows of {length} need {needed}. Lower --windows or --window"
            );
            return Ok(tokens[..needed].to_vec());
        }
        wanted_bytes *= 2;
    }
}
