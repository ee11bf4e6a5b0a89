//! From a text to the tokens that sentence-transformers gives a model.

use super::folder::Folder;
use crate::error::ensure;
use crate::io::Checkpoint;
use crate::models::parts::embeddings::Text;
use crate::models::tokenizer::Template;
use crate::models::{Config, Tokenizer};
use candle_core::{Error, Result};
use std::path::Path;
use tokenizers::{Encoding, PostProcessor, Token, TruncationDirection, TruncationParams};

/// A model's tokenizer, with its prompt and its limit.
pub struct Reader {
    pub(crate) folder: Folder,
    pub(crate) checkpoint: Checkpoint,
    pub(crate) config: Config,
    tokenizer: Tokenizer,
    /// The chat template that each text goes into, with the prompt as the system's message.
    template: Option<Template>,
    prompt: String,
    has_several_types: bool,
    pub(super) max_tokens: usize,
}

impl Reader {
    /// It reads no weights.
    pub fn open(root: &Path) -> Result<Self> {
        Self::of(Folder::open(root)?)
    }

    pub(crate) fn of(folder: Folder) -> Result<Self> {
        let checkpoint = Checkpoint::open(&folder.transformer)?;
        let config = Config::from_checkpoint(&checkpoint)?;

        let mut tokenizer = Tokenizer::open(&folder.transformer)?;
        if folder.settings.get_or("do_lower_case", false)? {
            tokenizer.lower_case()?;
        }
        let limits = [
            &folder.settings["max_seq_length"],
            &tokenizer.settings["model_max_length"],
            &tokenizer.settings["max_len"],
        ];
        let stated = limits.into_iter().find_map(|limit| limit.as_f64());
        let max_tokens = stated.map_or(usize::MAX, |stated| stated as usize).min(config.context());
        let (prompt, template) = (
            folder.prompt(None)?,
            if folder.takes_messages() { tokenizer.template()? } else { None },
        );
        let has_several_types =
            checkpoint.settings("config.json")?.get_or("type_vocab_size", 2)? > 1;
        Self {
            folder,
            checkpoint,
            config,
            tokenizer,
            template,
            prompt,
            has_several_types,
            max_tokens,
        }
        .with_max_tokens(max_tokens)
    }

    /// Puts one of the model's prompts before each text.
    pub fn with_prompt_name(self, name: &str) -> Result<Self> {
        Ok(Self { prompt: self.folder.prompt(Some(name))?, ..self })
    }

    /// Cuts each text to so many tokens, the special ones included.
    pub fn with_max_tokens(self, max_tokens: usize) -> Result<Self> {
        let (least, most) = (self.special_tokens(true) + 1, self.config.context());
        ensure!(
            (least..=most).contains(&max_tokens),
            "a limit of {max_tokens} tokens: expected {least} to {most}, the model's context"
        );
        Ok(Self { max_tokens, ..self })
    }

    fn special_tokens(&self, is_pair: bool) -> usize {
        self.tokenizer
            .inner
            .get_post_processor()
            .map_or(0, |processor| processor.added_tokens(is_pair))
    }

    /// The tokens of a text after a prefix, up to one more than the limit.
    fn encode(&self, prefix: &str, text: &str) -> Result<Vec<u32>> {
        match self.tokenizer.truncation {
            TruncationDirection::Right => {
                self.tokenizer.first_tokens(prefix.chars().chain(text.chars()), self.max_tokens + 1)
            }
            TruncationDirection::Left => {
                self.tokenizer.last_tokens(prefix, text, self.max_tokens + 1)
            }
        }
    }

    /// A text after the prompt, or a pair of them, and whether it was cut.
    pub(crate) fn read(&self, first: &str, second: Option<&str>) -> Result<(Text, bool)> {
        if let Some(template) = &self.template {
            ensure!(
                second.is_none(),
                "a pair of texts for a chat template: expected a cross-encoder without one"
            );
            return self.read_message(template, first);
        }
        let encoding = |ids: Vec<u32>| {
            Encoding::from_tokens(
                ids.into_iter().map(|id| Token::new(id, String::new(), (0, 0))).collect(),
                0,
            )
        };
        let (first, second) = (
            self.encode(&self.prompt, first)?,
            second.map(|text| self.encode("", text)).transpose()?,
        );
        let max_length = self.max_tokens - self.special_tokens(second.is_some());
        let is_cut = first.len() + second.as_ref().map_or(0, Vec::len) > max_length;
        let room = TruncationParams {
            max_length,
            direction: self.tokenizer.truncation,
            ..Default::default()
        };
        let (mut first, mut second) =
            tokenizers::truncate_encodings(encoding(first), second.map(encoding), &room)
                .map_err(Error::msg)?;
        [&mut first]
            .into_iter()
            .chain(&mut second)
            .for_each(|encoding| drop(encoding.take_overflowing()));
        let whole = self.tokenizer.inner.post_process(first, second, true).map_err(Error::msg)?;
        // A tokenizer may mark a second text, though the model has one type.
        let types = if self.tokenizer.has_types && self.has_several_types {
            whole.get_type_ids()
        } else {
            &[]
        };
        Ok((Text { tokens: whole.get_ids().into(), types: types.into() }, is_cut))
    }

    /// A text that is cut still ends as the template does.
    fn read_message(&self, template: &Template, text: &str) -> Result<(Text, bool)> {
        let system = Some(&*self.prompt).filter(|prompt| !prompt.is_empty());
        let mut tokens = self.encode("", &template.render(system, text, false)?)?;
        let is_cut = tokens.len() > self.max_tokens;
        if is_cut && self.tokenizer.truncation == TruncationDirection::Left {
            tokens.remove(0);
        } else if is_cut {
            let of = |text| {
                self.tokenizer
                    .first_tokens(template.render(system, text, false)?.chars(), usize::MAX)
            };
            let (one, other) = (of("a")?, of("b c")?);
            let ending = one
                .iter()
                .rev()
                .zip(other.iter().rev())
                .take_while(|(a, b)| a == b)
                .take(self.max_tokens)
                .count();
            tokens.splice(self.max_tokens - ending.., one[one.len() - ending..].iter().copied());
        }
        Ok((Text { tokens, types: Vec::new() }, is_cut))
    }

    /// The tokens of a text, as `Embedder` makes them.
    pub fn tokens(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.read(text, None)?.0.tokens)
    }

    /// How many tokens of each text are its first special token and its prompt.
    pub(super) fn prompt_tokens(&self) -> Result<usize> {
        let tokens = if self.prompt.is_empty() || self.template.is_some() {
            Vec::new()
        } else {
            self.tokens("")?
        };
        let is_special = |id: &u32| {
            self.tokenizer
                .inner
                .get_added_tokens_decoder()
                .get(id)
                .is_some_and(|token| token.special)
        };
        Ok(tokens.len() - usize::from(tokens.last().is_some_and(is_special)))
    }
}
