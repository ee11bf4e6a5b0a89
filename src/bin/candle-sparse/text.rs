//! A text file as windows of tokens.

use crate::source::encode;
use anyhow::{Context, Result, ensure};
use std::io::Read;
use std::num::NonZeroUsize;
use std::path::Path;
use tokenizers::Tokenizer;

/// The tokenizer holds up to a kilobyte for each.
pub const MOST_TOKENS: usize = 1 << 22;

#[derive(clap::Args)]
pub struct Windows {
    /// How many windows of text to take, from its start [default: 32; 64 of a model's own text to
    /// remove weights by; for an encoder, lines of 131,072 tokens in all].
    #[arg(long, value_name = "N")]
    windows: Option<NonZeroUsize>,
    /// The tokens in a window [default: 512, or the model's context if that is shorter].
    #[arg(long, value_name = "TOKENS")]
    window: Option<NonZeroUsize>,
}

impl Windows {
    /// As `dims`, where the user said so.
    pub fn given(&self) -> (Option<usize>, Option<usize>) {
        (self.windows.map(NonZeroUsize::get), self.window.map(NonZeroUsize::get))
    }

    /// How many, and the tokens in each.
    pub fn dims(&self, usual: usize, context: usize) -> Result<(usize, usize)> {
        let (count, length) = (
            self.given().0.unwrap_or(usual),
            self.window.map_or(context.min(512), NonZeroUsize::get),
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
}

/// The first `count` windows of `length` tokens, with no special ones. Little more is read than that.
pub fn windows(
    path: &Path,
    tokenizer: &Tokenizer,
    (count, length): (usize, usize),
) -> Result<Vec<u32>> {
    let (needed, tokens) = (count * length, first_tokens(path, tokenizer, count * length)?);
    ensure!(
        tokens.len() == needed,
        "{path:?} has {} tokens: {count} windows of {length} need {needed}. Lower --windows or --window",
        tokens.len()
    );
    Ok(tokens)
}

/// As many as are needed, or all that the file has.
pub fn first_tokens(path: &Path, tokenizer: &Tokenizer, needed: usize) -> Result<Vec<u32>> {
    /// The tokens at the end of a part may differ from those of the whole text.
    const MARGIN: usize = 64;
    let named = || format!("{path:?}");
    let mut file = std::fs::File::open(path).with_context(named)?;
    let (mut bytes, mut wanted_bytes) = (Vec::new(), 5 * (needed + MARGIN));
    loop {
        let missing = (wanted_bytes - bytes.len()) as u64;
        file.by_ref().take(missing).read_to_end(&mut bytes).with_context(named)?;
        let is_whole = bytes.len() < wanted_bytes;
        // The last character of a part may be cut.
        let last_start = bytes.iter().rposition(|byte| byte & 0xc0 != 0x80);
        let end = last_start.filter(|_| !is_whole).unwrap_or(bytes.len());
        let part =
            str::from_utf8(&bytes[..end]).with_context(|| format!("{path:?}: expected UTF-8"))?;
        ensure!(!part.contains('\0'), "{path:?} holds NUL bytes, as UTF-16 does: expected UTF-8");
        let part = part.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        let tokens = encode(tokenizer, &part, false)?;
        if tokens.len() >= needed + MARGIN || is_whole {
            return Ok(tokens[..needed.min(tokens.len())].to_vec());
        }
        wanted_bytes *= 2;
    }
}
