//! The text that a distillation trains on, and the part of it that is held out.

use super::{batches::Split, models::Models};
use crate::error::ensure;
use crate::models::Tokenizer;
use crate::models::embed::Reader;
use crate::models::parts::embeddings::Text;
use crate::pipeline::agreement::{HELD_OUT_LINES, HeldOut, Texts, query_of};
use crate::pipeline::event::{Event, Listener, warn};
use crate::pipeline::windows::{MOST_TOKENS, marked, start_tokens};
use crate::pipeline::{lines, task::Task};
use crate::recover::{settings::Budget, state};
use candle_core::{Device, Error, Result, Tensor};
use std::collections::VecDeque;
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
fn hold_out(mut training: Vec<Text>, count: usize) -> Split {
    Split { held_out: training.split_off(training.len() - count), training }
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
            split: hold_out(texts.collect(), count),
            spent,
        }
    }

    /// For a model that takes one text a line. A model of pairs reads each after a query, which is in turn the start
    /// of that line and of the one before, so that it meets texts that answer and texts that do not.
    pub fn of_lines(path: &Path, folder: &Path, task: Task, listener: Listener) -> Result<Self> {
        const LEAST_LINES: usize = 48;
        const MOST_LINES: usize = 1 << 18;
        let (reader, mut last, mut texts, mut total) =
            (Reader::open(folder)?, VecDeque::<String>::new(), Vec::new(), 0);
        let takes_pairs = matches!(task, Task::Rank | Task::ClassifyPairs | Task::Extract);
        for line in lines::texts(path)?.take(MOST_LINES) {
            let line = line?;
            let (text, _) = if takes_pairs {
                let source = last.front().filter(|_| texts.len() % 2 == 1).unwrap_or(&line);
                reader.read(&query_of(source), Some(&line))?
            } else {
                reader.read(&line, None)?
            };
            if !text.tokens.is_empty() {
                total += text.tokens.len();
                texts.push(text);
                last.push_front(lines::clipped(line));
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
        let held_out = HeldOut {
            texts: Texts::Lines(last.into_iter().take(count).rev().collect()),
            origin: FROM_FILE,
        };
        Ok(Self { split: hold_out(texts, count), held_out, spent: Duration::ZERO })
    }

    pub fn of_prose(path: &Path, folder: &Path, models: &Models) -> Result<Self> {
        const LEAST_TOKENS: usize = 64;
        let tokenizer = Tokenizer::open(folder)?;
        let tokens = lines::first_tokens(path, &tokenizer, MOST_TOKENS)?;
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

    /// A decoder's own text, which `file` keeps for a run that goes on. There is enough for the steps, or for the time.
    pub fn written(
        file: &Path,
        models: &Models,
        seed: u64,
        budget: Budget,
        listener: Listener,
    ) -> Result<Self> {
        const MOST_WRITTEN: usize = 1 << 27;
        let (origin, length, mut hasher) =
            ("the teacher's own text", WINDOW.min(models.context()), DefaultHasher::new());
        (models.fingerprint, seed, budget).hash(&mut hasher);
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
            return Ok(Self::of_windows(texts, models, origin, spent));
        }
        let (started, least) = (Instant::now(), 2 * models.batch_tokens);
        let texts = models.write(length, seed, |done| {
            let total = MOST_WRITTEN.min(match budget {
                Budget::Steps(steps) => {
                    (steps / EPOCHS).saturating_add(2).saturating_mul(models.batch_tokens)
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
        Ok(Self::of_windows(texts, models, origin, spent))
    }
}
