//! Tokenises a text of any length in overlapping windows, since the tokenizer takes up to a kilobyte for each token.

use super::Tokenizer;
use candle_core::{Error, Result};

/// The bytes that a window sees on either side of those whose tokens it keeps. Tokens further from an edge are
/// those of the whole text.
const CONTEXT: usize = 1024;
const MOST_LETTERS: usize = 64 << 10;

impl Tokenizer {
    /// The first tokens of a text, with no special ones around them. Little more of it is read than they take.
    pub(crate) fn first_tokens(
        &self,
        text: impl Iterator<Item = char>,
        most: usize,
    ) -> Result<Vec<u32>> {
        let (mut text, step) =
            (text.peekable(), most.saturating_mul(8).clamp(4 * CONTEXT, MOST_LETTERS));
        // The tokens that start before `done` are taken.
        let (mut window, mut done, mut tokens) = (String::new(), 0, Vec::new());
        while tokens.len() < most && text.peek().is_some() {
            window.extend(text.by_ref().take(step));
            let is_last = text.peek().is_none();
            if is_last && done == 0 {
                tokens
                    .extend(self.inner.encode_fast(&*window, false).map_err(Error::msg)?.get_ids());
                break;
            }
            let encoding = self.inner.encode(&*window, false).map_err(Error::msg)?;
            let end = if is_last { usize::MAX } else { window.len() - CONTEXT };
            let starts = || encoding.get_offsets().iter().map(|offsets| offsets.0);
            tokens.extend(
                starts()
                    .zip(encoding.get_ids())
                    .filter(|(start, _)| (done..end).contains(start))
                    .map(|own| own.1),
            );
            if !is_last {
                // Starting at a token keeps a long run of one letter in step.
                let next =
                    starts().rfind(|start| (end - 2 * CONTEXT..=end - CONTEXT).contains(start));
                let next = window.floor_char_boundary(next.unwrap_or(end - CONTEXT));
                window.drain(..next);
                done = end - next;
            }
        }
        tokens.truncate(most);
        Ok(tokens)
    }

    /// As [`first_tokens`](Self::first_tokens), from the end of a text that follows a `prefix`.
    pub(crate) fn last_tokens(&self, prefix: &str, text: &str, most: usize) -> Result<Vec<u32>> {
        let mut bytes = 8 * most + CONTEXT;
        loop {
            let start = text.floor_char_boundary(text.len().saturating_sub(bytes));
            let prefix = if start == 0 { prefix } else { "" };
            let mut tokens =
                self.first_tokens(prefix.chars().chain(text[start..].chars()), usize::MAX)?;
            if start == 0 || tokens.len() > most + CONTEXT / 8 {
                return Ok(tokens.split_off(tokens.len().saturating_sub(most)));
            }
            bytes *= 2;
        }
    }
}
