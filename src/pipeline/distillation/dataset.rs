//! The text that a distillation trains on, and the part of it that is held out.

use super::{
    batches::{Pool, Split},
    models::Models,
};
use crate::error::ensure;
use crate::models::Tokenizer;
use crate::models::embed::Reader;
use crate::models::parts::embeddings::Text;
use crate::pipeline::agreement::{HELD_OUT_LINES, HeldOut, Texts, query_of};
use crate::pipeline::event::{Event, Listener, warn};
use crate::pipeline::general::{Source, sentences};
use crate::pipeline::windows::{MOST_TOKENS, marked, start_tokens};
use crate::pipeline::writing::Author;
use crate::pipeline::{lines, task::Task};
use crate::recover::{settings::Budget, state};
use candle_core::{Device, Error, Result, Tensor};
use rayon::prelude::*;
use std::collections::{HashSet, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::time::{Duration, Instant};

const WINDOW: usize = 512;
/// The share of a run's time that a decoder writes for.
const WRITING_SHARE: f64 = 0.15;
/// In a run of so many steps, each token that it wrote is trained on this often.
const EPOCHS: usize = 4;
const FROM_FILE: &str = "the end of the text";

pub struct Dataset {
    pub split: Split,
    /// The same held-out text, as the agreement takes it.
    pub held_out: HeldOut,
    /// How long it took to write.
    pub spent: Duration,
}

/// The end of a text is held out, since calibration takes its start.
fn hold_out(mut training: Vec<Text>, count: usize) -> Pool {
    Pool { held_out: training.split_off(training.len() - count), training }
}

/// A line as a model takes it. A model of pairs reads it after a query, which is in turn the start of that line and of
/// the one before, so that it meets texts that answer and texts that do not.
fn read(
    reader: &Reader,
    task: Task,
    (index, line): (usize, &str),
    before: Option<&str>,
) -> Result<Text> {
    let source = before.filter(|_| index % 2 == 1).unwrap_or(line);
    Ok(match task {
        Task::Rank | Task::ClassifyPairs | Task::Extract => {
            reader.read(&query_of(source), Some(line))?.0
        }
        _ => reader.read(line, None)?.0,
    })
}

/// Each line that has any tokens.
fn read_all<'a>(
    reader: &Reader,
    task: Task,
    lines: impl Iterator<Item = &'a str>,
) -> Result<Vec<Text>> {
    let lines = Vec::from_iter(lines);
    let each = |index: usize| {
        read(reader, task, (index, lines[index]), lines.get(index.wrapping_sub(1)).copied())
    };
    let all = (0..lines.len()).into_par_iter().map(each).collect::<Result<Vec<_>>>()?;
    Ok(Vec::from_iter(all.into_iter().filter(|text| !text.tokens.is_empty())))
}

/// The sentences of the texts to train on, and of those that are held out. They stand for queries.
fn pool_of_sentences(reader: &Reader, task: Task, texts: [&[String]; 2]) -> Result<Pool> {
    let [training, held_out] =
        texts.map(|texts| read_all(reader, task, texts.iter().flat_map(|text| sentences(text))));
    Ok(Pool { training: training?, held_out: held_out? })
}

impl Dataset {
    fn of_windows(
        windows: Vec<Vec<u32>>,
        models: &Models,
        origin: &'static str,
        spent: Duration,
    ) -> Self {
        let count =
            (windows.len() / 10).clamp(1, models.held_out_tokens().div_ceil(windows[0].len()));
        let last = Texts::Windows(windows[windows.len() - count..].into());
        let texts = windows.into_iter().map(|tokens| Text { tokens, types: Vec::new() });
        Self {
            held_out: HeldOut { texts: last, origin },
            split: Split::in_turn(vec![hold_out(texts.collect(), count)]),
            spent,
        }
    }

    /// For a model that takes one text a line: whole texts, and their sentences. The `unseen` lines are left out.
    pub fn of_lines(
        (path, unseen): (&Path, &[String]),
        folder: &Path,
        task: Task,
        listener: Listener,
    ) -> Result<Self> {
        const LEAST_LINES: usize = 48;
        const MOST_LINES: usize = 1 << 18;
        /// More than a usual token has. Sentences come from about as much of a line as the model reads.
        const TOKEN_BYTES: usize = 8;
        let (reader, mut last, mut texts, mut total) =
            (Reader::open(folder)?, VecDeque::<String>::new(), Vec::new(), 0);
        let (unseen, mut starts) = (HashSet::<&String>::from_iter(unseen), Vec::new());
        for line in lines::texts(path)?.take(MOST_LINES) {
            let line = line?;
            let text = read(&reader, task, (texts.len(), &line), last.front().map(String::as_str))?;
            let line = lines::clipped(line);
            if !text.tokens.is_empty() && !unseen.contains(&line) {
                total += text.tokens.len();
                starts
                    .push(line[..line.floor_char_boundary(TOKEN_BYTES * text.tokens.len())].into());
                texts.push(text);
                last.push_front(line);
                last.truncate(HELD_OUT_LINES.end);
            }
            if total >= MOST_TOKENS {
                break;
            }
        }
        ensure!(
            texts.len() >= LEAST_LINES,
            "{path:?} has {} texts: expected at least {LEAST_LINES}, one a line",
            texts.len()
        );
        let count =
            (texts.len() / 10).clamp(HELD_OUT_LINES.start, HELD_OUT_LINES.end).min(texts.len() / 4);
        if count < HELD_OUT_LINES.start {
            let (chance, enough) = (10.0 / (count - 1) as f64, 4 * HELD_OUT_LINES.start);
            warn(
                listener,
                format!(
                    "only {count} texts are held out, so chance alone gives an agreement of {chance:.2}. Give {enough} or more"
                ),
            );
        }
        let short = pool_of_sentences(&reader, task, starts.split_at(starts.len() - count).into())?;
        let pools = [hold_out(texts, count), short];
        let split = Split::in_turn(pools.into_iter().filter(Pool::is_filled).collect());
        let held_out = HeldOut {
            texts: Texts::Lines(last.into_iter().take(count).rev().collect()),
            origin: FROM_FILE,
        };
        Ok(Self { split, held_out, spent: Duration::ZERO })
    }

    /// The `unseen` windows are left out.
    pub fn of_prose(
        (path, unseen): (&Path, &[Vec<u32>]),
        folder: &Path,
        models: &Models,
    ) -> Result<Self> {
        const LEAST_TOKENS: usize = 64;
        let tokenizer = Tokenizer::open(folder)?;
        let mut tokens = lines::first_tokens(path, &tokenizer, MOST_TOKENS)?;
        for window in unseen {
            // Its first token may be the tokenizer's own.
            let own = window.get(1..).filter(|own| !own.is_empty()).unwrap_or(window);
            if let Some(at) = tokens.windows(own.len()).position(|other| other == own) {
                tokens.drain(at..at + own.len());
            }
        }
        ensure!(
            tokens.len() >= LEAST_TOKENS,
            "{path:?} has {} tokens: expected at least {LEAST_TOKENS}",
            tokens.len()
        );
        let length = WINDOW.min(models.context()).min(tokens.len() / 4);
        let start = start_tokens(&tokenizer, length)?;
        let inner = length - start.len();
        Ok(Self::of_windows(
            marked(&tokens[..tokens.len() / inner * inner], &start, inner),
            models,
            FROM_FILE,
            Duration::ZERO,
        ))
    }

    /// A decoder's own text.
    pub fn written(
        author: &Author,
        models: &Models,
        writing: Writing,
        listener: Listener,
    ) -> Result<Self> {
        let (texts, spent) = writing.run(author, WINDOW.min(models.context()), listener)?;
        Ok(Self::of_windows(texts, models, "the teacher's own text", spent))
    }

    /// General text for a model that takes lines: whole texts, and their sentences. It takes turns with the user's `own`.
    pub fn with_general(
        own: Option<Self>,
        (source, writing): (&Source, Writing),
        (folder, task): (&Path, Task),
        device: &Device,
        listener: Listener,
    ) -> Result<Self> {
        const LEAST_TEXTS: usize = 8;
        let (reader, mut spent) = (Reader::open(folder)?, Duration::ZERO);
        let texts = source.texts(device, |author, length| {
            writing.run(author, length, listener).map(|(texts, time)| {
                spent = time;
                texts
            })
        })?;
        ensure!(
            texts.len() >= LEAST_TEXTS,
            "{} general texts: expected at least {LEAST_TEXTS}",
            texts.len()
        );
        let (training, held_out) =
            texts.split_at(texts.len() - (texts.len() / 10).clamp(1, HELD_OUT_LINES.start));
        let whole = |texts: &[String]| read_all(&reader, task, texts.iter().map(String::as_str));
        let general = [
            Pool { training: whole(training)?, held_out: whole(held_out)? },
            pool_of_sentences(&reader, task, [training, held_out])?,
        ];
        let general = Vec::from_iter(general.into_iter().filter(Pool::is_filled));
        ensure!(!general.is_empty(), "general texts that have no tokens: expected some");
        let (pools, held_out) = match own {
            Some(own) => (own.split.pools, own.held_out),
            None => {
                let lines =
                    held_out.iter().flat_map(|text| sentences(text)).take(HELD_OUT_LINES.end);
                let lines = Vec::from_iter(lines.map(String::from));
                let enough = lines.len() >= HELD_OUT_LINES.start;
                (
                    Vec::new(),
                    if enough {
                        HeldOut { texts: Texts::Lines(lines), origin: "general text" }
                    } else {
                        HeldOut::built_in(folder)?
                    },
                )
            }
        };
        Ok(Self { split: Split::alternating(pools, general), held_out, spent })
    }
}

/// How much a decoder is to write: enough for the steps, or for the time.
#[derive(Clone, Copy)]
pub struct Writing<'a> {
    /// It keeps the text for a run that goes on.
    pub file: &'a Path,
    pub seed: u64,
    pub budget: Budget,
    pub batch_tokens: usize,
}

impl Writing<'_> {
    /// The texts, and how long they took.
    fn run(
        self,
        author: &Author,
        length: usize,
        listener: Listener,
    ) -> Result<(Vec<Vec<u32>>, Duration)> {
        const MOST_WRITTEN: usize = 1 << 27;
        let (Self { file, seed, budget, batch_tokens }, mut hasher) = (self, DefaultHasher::new());
        (author.fingerprint, seed, budget).hash(&mut hasher);
        if let Some(stored) = state::read(file, hasher.finish())?
            && let Some((texts, spent)) = stored.get("texts").zip(stored.get("seconds"))
        {
            let (texts, spent) = (
                texts.to_vec2::<u32>()?,
                Duration::try_from_secs_f64(spent.to_scalar()?).map_err(Error::msg)?,
            );
            ensure!(
                texts.len() > 1 && texts[0].len() == length,
                "{file:?} is damaged: expected texts of {length} tokens"
            );
            return Ok((texts, spent));
        }
        let (started, least) = (Instant::now(), 2 * batch_tokens);
        let texts = author.write(length, seed, |done| {
            let total = MOST_WRITTEN.min(match budget {
                Budget::Steps(steps) => {
                    (steps / EPOCHS).saturating_add(2).saturating_mul(batch_tokens)
                }
                Budget::Time(_) if done < least => least,
                Budget::Time(time) => {
                    (done as f64 * WRITING_SHARE * time.div_duration_f64(started.elapsed()))
                        as usize
                }
            });
            listener(Event::Progress { task: "writing text", done, total: Some(total) });
            // A round for a few more texts would take nearly as long as one for many.
            let rest = total.saturating_sub(done);
            if matches!(budget, Budget::Time(_)) && rest < done / 20 { 0 } else { rest }
        })?;
        let (spent, all) = (
            started.elapsed(),
            Tensor::from_vec(texts.concat(), (texts.len(), length), &Device::Cpu)?,
        );
        let seconds = Tensor::new(spent.as_secs_f64(), &Device::Cpu)?;
        state::write(
            file,
            hasher.finish(),
            [("texts".into(), all), ("seconds".into(), seconds)].into(),
        )?;
        Ok((texts, spent))
    }
}
