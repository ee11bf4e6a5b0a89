//! From a text to the tokens that an encoder gets.

use super::folder::{Folder, json};
use crate::error::ensure;
use crate::io::files::at;
use crate::io::{Checkpoint, tokenizer::tokenizer_json};
use crate::models::Config;
use crate::models::bert::Text;
use candle_core::{Error, Result};
use std::path::Path;
use tokenizers::{Encoding, PostProcessor, Tokenizer, TruncationDirection, TruncationParams};

/// A model's tokenizer, with its prompt and its limit.
pub struct Reader {
    pub(super) folder: Folder,
    pub(super) checkpoint: Checkpoint,
    pub(super) config: Config,
    tokenizer: Tokenizer,
    prompt: String,
    limit: TruncationParams,
}

impl Reader {
    /// It reads no weights.
    pub fn open(root: &Path) -> Result<Self> {
        let folder = Folder::open(root)?;
        let checkpoint = Checkpoint::open(&folder.encoder)?;
        let config = Config::from_checkpoint(&checkpoint)?;
        ensure!(
            !config.is_decoder(),
            "a decoder: expected an encoder (bert, roberta, xlm-roberta, distilbert or mpnet)"
        );
        let ((text, path), own) = (
            tokenizer_json(&folder.encoder)?,
            json(&folder.encoder.join("tokenizer_config.json"))?,
        );
        let mut tokenizer: Tokenizer = text.parse().map_err(at(&path))?;
        tokenizer.with_padding(None).with_truncation(None).map_err(at(&path))?;
        let stated =
            folder.settings["max_seq_length"].as_f64().or(own["model_max_length"].as_f64());
        let direction = if own["truncation_side"] == "left" {
            TruncationDirection::Left
        } else {
            TruncationDirection::Right
        };
        let max_length = stated.map_or(usize::MAX, |stated| stated as usize).min(config.context());
        let (prompt, limit) =
            (folder.prompt(None)?, TruncationParams { direction, ..Default::default() });
        Self { folder, checkpoint, config, tokenizer, prompt, limit }.with_max_tokens(max_length)
    }

    /// Puts one of the model's prompts before each text.
    pub fn with_prompt_name(self, name: &str) -> Result<Self> {
        Ok(Self { prompt: self.folder.prompt(Some(name))?, ..self })
    }

    /// Cuts each text to so many tokens, with its marks.
    pub fn with_max_tokens(self, max_length: usize) -> Result<Self> {
        let (least, most) = (self.marks(true) + 1, self.config.context());
        ensure!(
            (least..=most).contains(&max_length),
            "a limit of {max_length} tokens: expected {least} to {most}, the model's context"
        );
        Ok(Self { limit: TruncationParams { max_length, ..self.limit }, ..self })
    }

    pub(super) fn max_tokens(&self) -> usize {
        self.limit.max_length
    }

    fn marks(&self, is_pair: bool) -> usize {
        self.tokenizer.get_post_processor().map_or(0, |processor| processor.added_tokens(is_pair))
    }

    /// Without marks. Of a huge text, little more is tokenised than the limit keeps.
    fn encode(&self, text: &str) -> Result<Encoding> {
        /// The tokens at the edge of a part may differ from those of the whole text.
        const MARGIN: usize = 128;
        let mut bytes = 16 * (self.limit.max_length + MARGIN);
        loop {
            let part = match self.limit.direction {
                TruncationDirection::Right => &text[..text.floor_char_boundary(bytes)],
                TruncationDirection::Left => {
                    &text[text.ceil_char_boundary(text.len().saturating_sub(bytes))..]
                }
            };
            let encoding = match self.folder.settings["do_lower_case"] == true {
                true => self.tokenizer.encode_fast(part.to_lowercase(), false),
                false => self.tokenizer.encode_fast(part, false),
            };
            let encoding = encoding.map_err(Error::msg)?;
            if part.len() == text.len() || encoding.len() > self.limit.max_length + MARGIN {
                return Ok(encoding);
            }
            bytes *= 2;
        }
    }

    /// A text after the prompt, or a pair of them, and whether it was cut.
    pub(super) fn read(&self, first: &str, second: Option<&str>) -> Result<(Text, bool)> {
        let first = if self.prompt.is_empty() {
            self.encode(first)
        } else {
            self.encode(&format!("{}{first}", self.prompt))
        }?;
        let second = second.map(|text| self.encode(text)).transpose()?;
        let room = TruncationParams {
            max_length: self.limit.max_length - self.marks(second.is_some()),
            ..self.limit
        };
        let is_cut = first.len() + second.as_ref().map_or(0, Encoding::len) > room.max_length;
        let (mut first, mut second) =
            tokenizers::truncate_encodings(first, second, &room).map_err(Error::msg)?;
        [&mut first]
            .into_iter()
            .chain(&mut second)
            .for_each(|encoding| drop(encoding.take_overflowing()));
        let whole = self.tokenizer.post_process(first, second, true).map_err(Error::msg)?;
        // RoBERTa's tokenizers may mark a second text, though the model has one type.
        let types = if self.config.0.type_vocab_size > 1 { whole.get_type_ids() } else { &[] };
        Ok((Text { tokens: whole.get_ids().into(), types: types.into() }, is_cut))
    }

    /// The tokens of a text, as `Embedder` makes them.
    pub fn tokens(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.read(text, None)?.0.tokens)
    }

    /// How many tokens of each text are its first mark and its prompt.
    pub(super) fn prompt_tokens(&self) -> Result<usize> {
        let tokens = if self.prompt.is_empty() { Vec::new() } else { self.tokens("")? };
        let is_mark = |id: &u32| {
            self.tokenizer.get_added_tokens_decoder().get(id).is_some_and(|token| token.special)
        };
        Ok(tokens.len() - usize::from(tokens.last().is_some_and(is_mark)))
    }
}
