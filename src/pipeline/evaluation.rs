//! Scores a model on a file of text.

use super::agreement::{Agreement, Reference, Texts};
use super::event::{Event, task};
use super::macros::{results, settings};
use super::retrieval::{self, Retrieval};
use super::{generator::Generator, lines, task::Task, windows};
use crate::error::ensure;
use crate::models::Embedder;
use candle_core::{Device, Result};
use std::path::Path;

settings! {
    /// How much of a text is scored.
    pub struct Evaluation {
        /// For a decoder, how many windows from the start of the text: 32 unless set.
        with_windows => windows: usize,
        /// The tokens in each: 512 unless set, or the model's context if that is shorter.
        with_window => window: usize,
        /// Any other model takes one text a line, and cuts it here in place of its own limit.
        with_max_tokens => max_tokens: usize,
    }
}

results! {
    /// How well a decoder predicts a text. Lower is better.
    pub struct Perplexity {
        /// The exponential of the mean loss of a token.
        perplexity: f64,
        /// How many windows were scored.
        windows: usize,
        /// The tokens in each.
        window: usize,
    }
}

impl Evaluation {
    fn windows_of(&self, text: &Path, model: &Generator, context: usize) -> Result<Vec<Vec<u32>>> {
        let sizes = windows::sizes(self.windows.unwrap_or(32), self.window, context)?;
        Ok(windows::marked(&windows::read(text, &model.tokenizer, sizes, 0)?, &[], sizes.1))
    }

    /// The perplexity of a decoder's folder on a file of prose.
    ///
    /// # Errors
    /// If the model is no decoder, or the file is shorter than the windows.
    pub fn perplexity(
        &self,
        model: impl AsRef<Path>,
        text: impl AsRef<Path>,
        device: &Device,
        mut listener: impl FnMut(Event),
    ) -> Result<Perplexity> {
        let model = Generator::open(model, device)?;
        let windows = self.windows_of(text.as_ref(), &model, model.config.context())?;
        let (mut advance, mut loss) =
            (task(&mut listener, "evaluating windows", windows.len()), 0.0);
        for window in &windows {
            loss += model.model()?.loss(window)? / windows.len() as f64;
            ensure!(
                loss.is_finite(),
                "the model's loss is {loss}: check its weights and config.json"
            );
            advance(1);
        }
        Ok(Perplexity { perplexity: loss.exp(), windows: windows.len(), window: windows[0].len() })
    }

    /// Scores an embedder on files of one document and one query a line, with its prompts for those. Each line of
    /// `relevant` has the numbers of a query's line and of a relevant document's, from 1.
    ///
    /// # Errors
    /// If a file cannot be read, or `relevant` names a line that is not there.
    pub fn retrieval(
        &self,
        model: impl AsRef<Path>,
        [documents, queries, relevant]: [&Path; 3],
        device: &Device,
        mut listener: impl FnMut(Event),
    ) -> Result<Retrieval> {
        let embedder = self
            .max_tokens
            .into_iter()
            .try_fold(Embedder::load(model, device)?, Embedder::with_max_tokens)?;
        retrieval::score(embedder, [documents, queries, relevant], &mut listener)
    }

    /// How many of the answers of `source` a `model` keeps, by the result of the source's [`Task`].
    ///
    /// # Errors
    /// If the two are not of one kind with one tokenizer, or the text is too short.
    pub fn agreement(
        &self,
        model: impl AsRef<Path>,
        source: impl AsRef<Path>,
        text: impl AsRef<Path>,
        device: &Device,
        mut listener: impl FnMut(Event),
    ) -> Result<Agreement> {
        let (model, source, text) = (model.as_ref(), source.as_ref(), text.as_ref());
        let (task, other) = (Task::of(source)?, Task::of(model)?);
        ensure!(
            task == other,
            "a model to {other:?} against one to {task:?}: expected two of one kind"
        );
        let texts = if task == Task::Generate {
            let (own, other) = (Generator::open(model, device)?, Generator::open(source, device)?);
            ensure!(
                own.tokenizer.inner.get_vocab(true) == other.tokenizer.inner.get_vocab(true),
                "the two models have different tokens: expected one tokenizer"
            );
            Texts::Windows(self.windows_of(
                text,
                &own,
                own.config.context().min(other.config.context()),
            )?)
        } else {
            let lines = lines::texts(text)?.collect::<Result<Vec<_>>>()?;
            // With fewer, every text is every other's neighbour.
            let least = if task == Task::Embed { retrieval::DEPTH + 2 } else { 2 };
            ensure!(
                lines.len() >= least,
                "{text:?} has {} texts: expected at least {least}, one a line",
                lines.len()
            );
            Texts::Lines(lines)
        };
        Reference::new(texts, self.max_tokens, source, device, &mut listener)?
            .agreement(model, &mut listener)
    }
}
