//! How far a compressed model's answers are from its source's. Each kind of model is judged by its own result.

use super::event::{Listener, task};
use super::macros::results;
use super::windows::marked;
use super::{devices::activation_dtype, retrieval, task::Task};
use crate::io::Checkpoint;
use crate::models::embed::{Reader, tagger::Tagger};
use crate::models::{Config, Embedder, Ranker, Tokenizer};
use crate::models::{decoder::scoring::top_tokens_in_turns, parts::classifier::Scored};
use candle_core::{Device, Result, Tensor};
use std::path::Path;

/// How many lines are held out. With fewer, chance alone would make many of them neighbours.
pub const HELD_OUT_LINES: std::ops::Range<usize> = 60..256;
const SAMPLE: &str = include_str!("sample.txt");
/// A model of pairs reads each query beside so many texts, of which the first is the query's source.
const CANDIDATES: usize = 16;

results! {
    /// How many of a model's answers are those of another.
    pub struct Agreement {
        /// From 0 to 1.
        share: f64,
        /// How many answers were compared.
        count: usize,
        /// What was compared, such as `the top token at 2048 places`.
        basis: String,
    }
}

impl std::fmt::Display for Agreement {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:.3} on {}", self.share, self.basis)
    }
}

#[derive(Debug, Clone)]
pub enum Texts {
    /// For a model that generates.
    Windows(Vec<Vec<u32>>),
    Lines(Vec<String>),
}

/// Texts that a model was not fitted to.
pub struct HeldOut {
    pub texts: Texts,
    /// Where they are from, for the user.
    pub origin: &'static str,
}

impl HeldOut {
    /// For a run that has no text to spare. To write one, a model would have to fit in memory.
    pub fn built_in(folder: &Path) -> Result<Self> {
        let origin = "built-in English sentences";
        if Task::of(folder)? != Task::Generate {
            return Ok(Self {
                texts: Texts::Lines(SAMPLE.lines().map(Into::into).collect()),
                origin,
            });
        }
        let config = Config::from_checkpoint(&Checkpoint::open(folder)?)?;
        let length = config.context().min(256);
        if !folder.join("tokenizer.json").exists() {
            let token = |at: u64| {
                ((at.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) % config.vocabulary() as u64) as u32
            };
            let texts = Texts::Windows(marked(&Vec::from_iter((0..1024).map(token)), &[], length));
            return Ok(Self { texts, origin: "arbitrary tokens, for want of a tokenizer" });
        }
        let tokenizer = Tokenizer::open(folder)?;
        let (tokens, start) = (
            tokenizer.first_tokens(SAMPLE.chars(), usize::MAX)?,
            super::windows::start_tokens(&tokenizer, length)?,
        );
        Ok(Self { texts: Texts::Windows(marked(&tokens, &start, length - start.len())), origin })
    }
}

/// The source's answers. Each is a list, of which some items may stay.
pub struct Reference {
    pub task: Task,
    pub texts: Texts,
    /// In place of the folders' own limits.
    max_tokens: Option<usize>,
    origin: Option<&'static str>,
    answers: Vec<Vec<u32>>,
    device: Device,
}

impl Reference {
    pub fn on(
        HeldOut { texts, origin }: HeldOut,
        folder: &Path,
        device: &Device,
        listener: Listener,
    ) -> Result<Self> {
        Ok(Self { origin: Some(origin), ..Self::new(texts, None, folder, device, listener)? })
    }

    pub fn new(
        texts: Texts,
        max_tokens: Option<usize>,
        folder: &Path,
        device: &Device,
        listener: Listener,
    ) -> Result<Self> {
        let new = Self {
            task: Task::of(folder)?,
            texts,
            max_tokens,
            origin: None,
            answers: Vec::new(),
            device: device.clone(),
        };
        Ok(Self { answers: new.answers_of(folder, listener)?, ..new })
    }

    /// The same model's answers on the built-in sentences, unless its own texts are those.
    pub fn on_general_text(&self, folder: &Path, listener: Listener) -> Result<Option<Self>> {
        let general = HeldOut::built_in(folder)?;
        let is_new = self.origin != Some(general.origin);
        is_new.then(|| Self::on(general, folder, &self.device, listener)).transpose()
    }

    pub fn agreement(&self, folder: &Path, listener: Listener) -> Result<Agreement> {
        let (other, count) = (self.answers_of(folder, listener)?, self.answers.len());
        let staying = self
            .answers
            .iter()
            .zip(&other)
            .map(|(own, other)| own.iter().filter(|item| other.contains(item)).count());
        let share = staying.sum::<usize>() as f64
            / self.answers.iter().map(Vec::len).sum::<usize>().max(1) as f64;
        let (share, basis) = match self.task {
            Task::Generate => (share, format!("the top token at {count} places")),
            Task::Embed => {
                (share, format!("the {} nearest neighbours of {count} texts", retrieval::DEPTH))
            }
            // Kendall's tau, since chance alone keeps half of the orders.
            Task::Rank => {
                ((2.0 * share - 1.0).max(0.0), format!("the order of {count} pairs of scores"))
            }
            Task::Classify => (share, format!("the class of {count} texts")),
            Task::ClassifyPairs => (share, format!("the class of {count} pairs")),
            Task::Tag => (share, format!("the class of {count} tokens")),
            Task::Extract => (share, format!("{count} starts and ends of answers")),
        };
        let origin = self.origin.map(|origin| format!(", held out from the fit: {origin}"));
        Ok(Agreement { share, count, basis: basis + &origin.unwrap_or_default() })
    }

    fn answers_of(&self, folder: &Path, listener: Listener) -> Result<Vec<Vec<u32>>> {
        let (device, limit) = (&self.device, self.max_tokens.into_iter());
        let lines = match &self.texts {
            Texts::Lines(lines) => Vec::from_iter(lines.iter().map(String::as_str)),
            Texts::Windows(windows) => {
                let checkpoint = Checkpoint::open(folder)?;
                let vb = checkpoint.var_builder(activation_dtype(device), device);
                let best =
                    top_tokens_in_turns(&vb, &Config::from_checkpoint(&checkpoint)?, windows)?;
                return Ok(best.into_iter().map(|token| vec![token]).collect());
            }
        };
        if self.task == Task::Embed {
            let embedder =
                { limit }.try_fold(Embedder::load(folder, device)?, Embedder::with_max_tokens)?;
            return retrieval::neighbours(&embedder, &lines, listener);
        }
        let best = |logits: Tensor, axis: usize| logits.argmax(axis)?.to_vec1::<u32>();
        type Answers<'a> = Box<dyn Fn(&[&str]) -> Result<Vec<u32>> + 'a>;
        let of_group: Answers = if let Task::Tag | Task::Extract = self.task {
            let (reader, tags) = (
                { limit }.try_fold(Reader::open(folder)?, Reader::with_max_tokens)?,
                self.task == Task::Tag,
            );
            let tagger =
                Tagger::load(reader, if tags { Scored::Tokens } else { Scored::Spans }, device)?;
            let of_text = move |text: &&str| match tags {
                true => best(tagger.logits(text, None)?, 1),
                false => best(tagger.logits(&query_of(text), Some(text))?, 0),
            };
            Box::new(move |group| {
                Ok(group.iter().map(&of_text).collect::<Result<Vec<_>>>()?.concat())
            })
        } else {
            let ranker =
                { limit }.try_fold(Ranker::load(folder, device)?, Ranker::with_max_tokens)?;
            Box::new(move |group| {
                let query = (self.task != Task::Classify).then(|| query_of(group[0]));
                let logits = ranker.logits(query.as_deref(), group)?.0;
                if self.task == Task::Rank { orders(&logits) } else { best(logits, 1) }
            })
        };
        let (mut advance, mut answers) =
            (task(listener, "checking texts", lines.len()), Vec::new());
        for group in lines.chunks(CANDIDATES) {
            answers.extend(of_group(group)?.into_iter().map(|answer| vec![answer]));
            advance(group.len());
        }
        Ok(answers)
    }
}

/// A query that a text answers: its first words.
pub fn query_of(text: &str) -> String {
    Vec::from_iter(text[..text.floor_char_boundary(256)].split_whitespace().take(8)).join(" ")
}

/// For every two scores, which of them is higher.
fn orders(scores: &Tensor) -> Result<Vec<u32>> {
    let scores = scores.flatten_all()?.to_vec1::<f32>()?;
    let against_earlier = |at: usize| {
        scores[..at]
            .iter()
            .map(|other| (scores[at].total_cmp(other) as i32 + 1) as u32)
            .collect::<Vec<_>>()
    };
    Ok((0..scores.len()).flat_map(against_earlier).collect())
}
