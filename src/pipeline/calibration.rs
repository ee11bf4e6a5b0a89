//! The tokens that a model is calibrated on.

use super::agreement::{HELD_OUT_LINES, HeldOut, Texts};
use super::event::{Event, Listener, task, warn};
use super::general::GeneralText;
use super::windows::{self, MOST_TOKENS, marked};
use super::{devices::activation_dtype, lines, recipe::Recipe, task::Task};
use crate::Pattern;
use crate::calibrate::Method;
use crate::error::{ensure, fail};
use crate::io::Checkpoint;
use crate::models::embed::Reader;
use crate::models::{Config, Llama, Sampler, Tokenizer};
use candle_core::{Device, Result};
use std::collections::HashSet;
use std::path::Path;

const FROM_FILE: &str = "the calibration file";

#[derive(Default)]
pub struct Samples {
    /// Each has the special tokens that the model's texts have when it runs.
    pub fitted: Vec<Vec<u32>>,
    pub held_out: Option<HeldOut>,
}

/// What a compression asks of its text.
pub struct Sampling<'a> {
    pub folder: &'a Path,
    pub file: Option<&'a Path>,
    pub windows: Option<usize>,
    pub window: Option<usize>,
    pub seed: u64,
    /// For a model that cannot write its own text, if there is no file.
    pub general: &'a GeneralText,
    pub purpose: Purpose,
}

/// What the text serves. Each needs more of it than the one before.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    /// No layer is fitted to it.
    Check,
    /// Only the size of each input is taken from it.
    Balance,
    Values,
    Mask,
}

impl Purpose {
    pub fn of(recipe: &Recipe, method: Method) -> Self {
        let of_layers = match method {
            Method::Magnitude if recipe.skipped() == 0.0 => Self::Check,
            _ if recipe.removes_weights() || !recipe.removals.is_empty() => Self::Mask,
            Method::Wanda if recipe.skipped() == 0.0 => Self::Balance,
            _ => Self::Values,
        };
        if recipe.screens_head || recipe.has_thresholds() {
            of_layers.max(Self::Values)
        } else {
            of_layers
        }
    }
}

impl Sampling<'_> {
    fn is_fitted(&self) -> bool {
        self.purpose > Purpose::Check
    }

    pub fn samples(&self, device: &Device, listener: Listener) -> Result<Samples> {
        if !self.is_fitted() && self.file.is_none() {
            return Ok(Samples::default());
        }
        let samples = Task::of(self.folder).and_then(|task| match task {
            Task::Generate => self.in_windows(device, listener),
            _ => self.by_lines(device, listener),
        });
        let samples = if self.is_fitted() { samples? } else { samples.unwrap_or_default() };
        warn_if_repetitive(&samples.fitted.concat(), listener);
        Ok(samples)
    }

    /// Reads the file as `embed` does.
    fn by_lines(&self, device: &Device, listener: Listener) -> Result<Samples> {
        let usual: usize = if self.purpose == Purpose::Balance { 1 << 13 } else { 1 << 17 };
        let reader = self
            .window
            .into_iter()
            .try_fold(Reader::open(self.folder)?, Reader::with_max_tokens)?;
        let mut lines: Box<dyn Iterator<Item = _>> = match self.file {
            Some(path) => Box::new(lines::texts(path)?),
            None => Box::new(self.general_lines(usual, device, listener)?.into_iter().map(Ok)),
        };
        let (path, mut fitted, mut total) =
            (self.file.unwrap_or("--general".as_ref()), Vec::new(), 0);
        while self.is_fitted()
            && self.windows.map_or(total < usual, |count| fitted.len() < count)
            && let Some(line) = lines.next()
        {
            fitted.push(reader.tokens(&line?)?);
            total += fitted[fitted.len() - 1].len();
            ensure!(
                total <= MOST_TOKENS,
                "{} texts of {total} tokens: expected at most {MOST_TOKENS} tokens in all",
                fitted.len()
            );
        }
        ensure!(total > 0 || !self.is_fitted(), "{path:?} has no text: expected one a line");
        if (1..usual / 32).contains(&total) {
            let count = fitted.len();
            warn(
                listener,
                format!(
                    "only {total} tokens in {count} lines to calibrate on. Each line is one text, which is cut at the model's limit"
                ),
            );
        }
        let rest = Vec::from_iter(
            lines.map_while(Result::ok).map(lines::clipped).take(HELD_OUT_LINES.end),
        );
        let held_out = (rest.len() >= HELD_OUT_LINES.start).then_some(HeldOut {
            texts: Texts::Lines(rest),
            origin: if self.file.is_some() { FROM_FILE } else { "general text" },
        });
        Ok(Samples { fitted, held_out })
    }

    /// About so many tokens, unless there are to be so many windows.
    fn general_lines(
        &self,
        tokens: usize,
        device: &Device,
        listener: Listener,
    ) -> Result<Vec<String>> {
        const ADVICE: &str = "an encoder cannot write its own calibration: expected --calibration FILE, or --method magnitude";
        let source = self
            .general
            .source(listener)
            .map_err(|cause| candle_core::Error::Msg(format!("{ADVICE} ({cause})")))?;
        let Some(source) = source else { fail!("{ADVICE}") };
        source.texts(device, |author, length| {
            // Writing takes far longer than fitting, so there is less of this text than of a file.
            let total = self
                .windows
                .map_or(tokens / 2, |count| count.saturating_mul(length).min(MOST_TOKENS));
            author.write(length, self.seed, |done| {
                listener(Event::Progress {
                    task: "writing calibration text",
                    done,
                    total: Some(total),
                });
                total.saturating_sub(done)
            })
        })
    }

    fn in_windows(&self, device: &Device, listener: Listener) -> Result<Samples> {
        const HELD_OUT_TOKENS: usize = 2048;
        let checkpoint = Checkpoint::open(self.folder)?;
        let config = Config::from_checkpoint(&checkpoint)?;
        let (usual, window) = match self.purpose {
            Purpose::Balance => (16, self.window.or(Some(config.context().min(64)))),
            // A model's own text is less even than prose, and choosing a mask on it takes twice as much.
            Purpose::Mask if self.file.is_none() => (64, self.window),
            _ => (32, self.window),
        };
        let (count, length) =
            windows::sizes(self.windows.unwrap_or(usual), window, config.context())?;
        // A model can write its own text without a tokenizer.
        let has_tokenizer =
            self.file.is_some() || checkpoint.folder().join("tokenizer.json").exists();
        let tokenizer = has_tokenizer.then(|| Tokenizer::open(checkpoint.folder())).transpose()?;
        let start = tokenizer
            .as_ref()
            .map_or(Ok(Vec::new()), |tokenizer| windows::start_tokens(tokenizer, length))?;
        let (inner, count) = (length - start.len(), if self.is_fitted() { count } else { 0 });
        let held_out = |tokens: &[u32], inner, origin| {
            (!tokens.is_empty())
                .then(|| HeldOut { texts: Texts::Windows(marked(tokens, &start, inner)), origin })
        };
        if let Some((path, tokenizer)) = self.file.zip(tokenizer) {
            let spare = HELD_OUT_TOKENS.next_multiple_of(inner);
            let tokens = windows::read(path, &tokenizer, (count, inner), spare)?;
            let (fitted, rest) = tokens.split_at(count * inner);
            let held_out = held_out(rest, inner, FROM_FILE).filter(|_| rest.len() == spare);
            return Ok(Samples { fitted: marked(fitted, &start, inner), held_out });
        }
        // Packed layers stay in the file's 16 bits on the CPU, where Candle's would be widened.
        let vb =
            crate::pruned(checkpoint.dense_var_builder(activation_dtype(device), device), |name| {
                (device.is_cpu() && name.contains("layers")).then_some(Pattern::DENSE)
            });
        let (model, short) = (Llama::load(vb, &config)?.with_cuda_graphs(), inner.min(128));
        let mut written = |count: usize, length: usize, seed| {
            let advance = task(listener, "writing calibration text", count * length);
            model
                .write_texts(count, length, Sampler::new(1.0, 0.0, seed)?, advance)?
                .flatten_all()?
                .to_vec1::<u32>()
        };
        Ok(Samples {
            fitted: marked(&written(count, inner, self.seed)?, &start, inner),
            held_out: held_out(
                &written(HELD_OUT_TOKENS / 128, short, !self.seed)?,
                short,
                "the model's own text",
            ),
        })
    }
}

/// Layers fit such text almost exactly, and nothing else. In prose, most runs of four tokens are new.
fn warn_if_repetitive(tokens: &[u32], listener: Listener) {
    let (all, different) =
        (tokens.windows(4).len(), tokens.windows(4).collect::<HashSet<_>>().len());
    if 4 * different < all {
        warn(
            listener,
            format!(
                "the calibration repeats itself, with only {different} different runs of four tokens in {all}. \
             Each layer's error will look small, and the model may be ruined: give more varied text"
            ),
        );
    }
}
