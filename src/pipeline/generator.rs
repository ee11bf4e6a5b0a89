//! A decoder's folder, from a prompt to text.

use super::{devices::activation_dtype, generation::Generation};
use crate::error::{ensure, fail};
use crate::format::checkpoint::CONFIG_FILE;
use crate::format::text::Settings;
use crate::io::Checkpoint;
use crate::models::decoder::constraints::Constraints;
use crate::models::tokenizer::TextStream;
use crate::models::{Config, Llama, Tokenizer};
use candle_core::{Device, Error, Result};
use std::path::Path;
use std::sync::OnceLock;

/// A decoder with its tokenizer and its chat template. It runs in f32 on the CPU, and in bf16 on a GPU.
///
/// ```no_run
/// use candle_sparse::pipeline::{Generator, fetch};
///
/// let model = Generator::load(fetch("HuggingFaceTB/SmolLM2-135M-Instruct")?, &candle_core::Device::Cpu)?;
/// let answer = model.chat("Why is the sky blue?", &Default::default(), |piece| print!("{piece}"))?;
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Debug)]
pub struct Generator {
    checkpoint: Checkpoint,
    pub(super) config: Config,
    pub(super) tokenizer: Tokenizer,
    /// Of `generation_config.json` or, without one, `config.json`.
    settings: Settings,
    device: Device,
    model: OnceLock<Llama>,
}

impl Generator {
    /// Loads a folder, dense or compressed.
    ///
    /// # Errors
    /// If it holds no decoder of [`Llama`]'s kinds with a tokenizer.
    pub fn load(folder: impl AsRef<Path>, device: &Device) -> Result<Self> {
        let generator = Self::open(folder, device)?;
        generator.model()?;
        Ok(generator)
    }

    /// As [`load`](Self::load), but reads the weights when they are first needed, so that a bad prompt is refused
    /// at once.
    pub fn open(folder: impl AsRef<Path>, device: &Device) -> Result<Self> {
        const FILE: &str = "generation_config.json";
        let checkpoint = Checkpoint::open(&folder)?;
        let config = Config::from_checkpoint(&checkpoint)?;
        config.ties_head()?;
        let settings = checkpoint.settings(if checkpoint.folder().join(FILE).exists() {
            FILE
        } else {
            CONFIG_FILE
        })?;
        let tokenizer = Tokenizer::open(checkpoint.folder())?;
        Ok(Self {
            checkpoint,
            config,
            tokenizer,
            settings,
            device: device.clone(),
            model: OnceLock::new(),
        })
    }

    pub(super) fn model(&self) -> Result<&Llama> {
        if let Some(model) = self.model.get() {
            return Ok(model);
        }
        let vb = self.checkpoint.var_builder(activation_dtype(&self.device), &self.device);
        let model = Llama::load(vb, &self.config)?.with_cuda_graphs();
        Ok(self.model.get_or_init(|| model))
    }

    /// Whether it is a model to [`chat`](Self::chat) with.
    pub fn has_chat_template(&self) -> bool {
        self.tokenizer.template().is_ok_and(|template| template.is_some())
    }

    /// The text that continues a prompt. `each` gets its pieces as they come.
    ///
    /// # Errors
    /// If the prompt is empty or longer than the model's context, or a setting is out of its range.
    pub fn generate(
        &self,
        prompt: &str,
        settings: &Generation,
        each: impl FnMut(&str),
    ) -> Result<String> {
        self.continuation(prompt, settings)?.whole(each)
    }

    /// The answer to a prompt, which goes into the model's chat template. A special token that it spells stays text.
    ///
    /// # Errors
    /// As for [`generate`](Self::generate), and if the model has no template, or asks for a search that we do not do.
    pub fn chat(
        &self,
        prompt: &str,
        settings: &Generation,
        each: impl FnMut(&str),
    ) -> Result<String> {
        self.answer(prompt, settings)?.whole(each)
    }

    /// As [`generate`](Self::generate), as an iterator.
    pub fn continuation(&self, prompt: &str, settings: &Generation) -> Result<Pieces<'_>> {
        let tokens = self.tokenizer.first_tokens(prompt.chars(), self.config.context() + 1)?;
        self.pieces(
            if tokens.len() > self.config.context() {
                tokens
            } else {
                self.tokenizer.encode(prompt)?
            },
            settings,
            None,
        )
    }

    /// As [`chat`](Self::chat), as an iterator.
    pub fn answer(&self, prompt: &str, settings: &Generation) -> Result<Pieces<'_>> {
        self.pieces(
            self.conversation(settings.system.as_deref(), prompt)?,
            settings,
            Some(&self.settings),
        )
    }

    fn conversation(&self, system: Option<&str>, prompt: &str) -> Result<Vec<u32>> {
        let Some(template) = self.tokenizer.template()? else {
            fail!("a chat with a model that has no chat template: expected an instruct model")
        };
        let encode =
            |text: &str| self.tokenizer.first_tokens(text.chars(), self.config.context() + 1);
        let added = self.tokenizer.inner.get_added_tokens_decoder();
        let spells_special =
            |text: &str| added.values().any(|token| token.special && text.contains(&token.content));
        if !spells_special(prompt) && !system.is_some_and(spells_special) {
            return encode(&template.render(system, prompt, true)?);
        }
        // What the user wrote stays text, even where it spells a token that would end their turn.
        let mut literal = self.tokenizer.inner.clone();
        literal.set_encode_special_tokens(true);
        let (mut tokens, frame) =
            (Vec::new(), template.render(system.map(|_| "\0system\0"), "\0user\0", true)?);
        for (index, part) in frame.split('\0').enumerate() {
            let message = match (index % 2, part) {
                (0, _) => {
                    tokens.extend(encode(part)?);
                    continue;
                }
                (_, "user") => prompt,
                (_, "system") => system.unwrap_or_default(),
                _ => fail!(
                    "the chat template changes its messages: expected a prompt with no special token"
                ),
            };
            tokens.extend(literal.encode_fast(message, false).map_err(Error::msg)?.get_ids());
        }
        Ok(tokens)
    }

    fn pieces(
        &self,
        prompt: Vec<u32>,
        settings: &Generation,
        own: Option<&Settings>,
    ) -> Result<Pieces<'_>> {
        let (count, context) = (prompt.len(), self.config.context());
        ensure!(count > 0, "a prompt of 0 tokens: expected 1 to {context}");
        ensure!(count <= context, "a prompt of {count} tokens or more: expected 1 to {context}");
        let (mut sampler, most) = settings.sampler(own, count)?;
        sampler.constraints =
            Constraints::read(&self.settings, &self.config.end_tokens, count, most)?;
        let (stops, before) = (
            self.settings.list("stop_strings")?.unwrap_or_default(),
            self.tokenizer.decode(&prompt)?,
        );
        let text = TextStream::after(&prompt, &self.tokenizer);
        // The model loads at the first token.
        let tokens = std::iter::once((prompt, sampler)).flat_map(|(prompt, sampler)| {
            let (model, failure) = self
                .model()
                .map_or_else(|error| (None, Some(Err(error))), |model| (Some(model), None));
            model.map(|model| model.generate(&prompt, sampler)).into_iter().flatten().chain(failure)
        });
        Ok(Pieces {
            tokens: Some(Box::new(tokens.take(most))),
            text,
            stops,
            so_far: before,
            counts: (count, 0),
        })
    }
}

/// The text that a [`Generator`] writes. Each item is what a token adds, which is empty while a letter is incomplete.
pub struct Pieces<'a> {
    /// `None` once the text has ended.
    tokens: Option<Box<dyn Iterator<Item = Result<u32>> + 'a>>,
    text: TextStream<'a>,
    /// The text ends with the token that completes one of these.
    stops: Vec<String>,
    /// The prompt, and the pieces so far.
    so_far: String,
    counts: (usize, usize),
}

impl Pieces<'_> {
    /// The tokens of the prompt.
    pub fn prompt_tokens(&self) -> usize {
        self.counts.0
    }

    /// The tokens that the model has written so far.
    pub fn tokens(&self) -> usize {
        self.counts.1
    }

    fn whole(self, mut each: impl FnMut(&str)) -> Result<String> {
        self.map(|piece| piece.inspect(|piece| each(piece))).collect()
    }
}

impl Iterator for Pieces<'_> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Result<String>> {
        let Some(token) = self.tokens.as_mut()?.next() else {
            self.tokens = None;
            return Some(self.text.flush())
                .filter(|rest| !rest.as_ref().is_ok_and(String::is_empty));
        };
        self.counts.1 += 1;
        Some(token.and_then(|token| self.text.push(token)).inspect(|piece| {
            self.so_far += piece;
            let tail = |stop: &str| {
                self.so_far.ceil_char_boundary(
                    (self.so_far.len() + 1).saturating_sub(piece.len() + stop.len()),
                )
            };
            if self
                .stops
                .iter()
                .any(|stop| !stop.is_empty() && self.so_far[tail(stop)..].contains(stop))
            {
                self.tokens = None;
            }
        }))
    }
}

impl std::fmt::Debug for Pieces<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Pieces({} tokens after {})", self.counts.1, self.counts.0)
    }
}
