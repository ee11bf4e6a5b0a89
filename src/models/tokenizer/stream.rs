//! Turns tokens into text as they come.

use super::Tokenizer;
use candle_core::Result;

/// A token's text depends on those before it, and a letter may take several tokens.
pub struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    /// The last tokens whose text was given out, and then those that wait.
    tokens: Vec<u32>,
    given: usize,
}

impl<'a> TextStream<'a> {
    pub fn after(prompt: &[u32], tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, tokens: prompt.into(), given: prompt.len() }
    }

    /// The text that a token adds. It is empty while later tokens may still change it.
    pub fn push(&mut self, token: u32) -> Result<String> {
        self.tokens.push(token);
        // A run of byte tokens is decoded as a whole, and one stray byte spoils all of it.
        let name = self.tokenizer.inner.id_to_token(token).unwrap_or_default();
        let is_byte = name.len() == 6 && name.starts_with("<0x");
        let waiting = self.tokenizer.decode(&self.tokens[self.given..])?;
        if is_byte
            || waiting.ends_with(char::REPLACEMENT_CHARACTER)
            || self.tokenizer.inner.get_added_vocabulary().is_special_token(&name)
        {
            return Ok(String::new());
        }
        self.flush()
    }

    /// The text of the tokens that wait.
    pub fn flush(&mut self) -> Result<String> {
        let (before, after) = (
            self.tokenizer.decode(&self.tokens[..self.given])?,
            self.tokenizer.decode(&self.tokens)?,
        );
        let same = before.chars().zip(after.chars()).take_while(|(old, new)| old == new).count();
        let added = String::from_iter(after.chars().skip(same));
        if !added.is_empty() {
            self.tokens.drain(..self.given);
            self.given = self.tokens.len();
        }
        Ok(added)
    }
}
