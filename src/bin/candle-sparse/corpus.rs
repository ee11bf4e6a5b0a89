//! The text that `recover` trains on, and the part of it that is held out.

use crate::calibration::{HELD_OUT_LINES, HeldOut, Texts, first_marks};
use crate::lines::Lines;
use crate::output::Progress;
use crate::{source, text};
use anyhow::{Result, ensure};
use candle_core::{Device, Tensor};
use candle_sparse::models::Config;
use candle_sparse::tuning::{Budget, Corpus, Reader, Tuition, read_state, write_state};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::time::{Duration, Instant};

const WINDOW: usize = 512;
/// The share of a run's time that a decoder writes for.
const WRITING_SHARE: f64 = 0.15;
/// In a run of so many steps, each token that it wrote is trained on this often.
const EPOCHS: usize = 4;

pub struct Material {
    pub corpus: Corpus,
    /// The same held-out text, as the check takes it.
    pub held_out: HeldOut,
    /// How long it took to write.
    pub spent: Duration,
}

/// The end of a text is held out, since calibration takes its start.
fn split(mut training: Vec<Vec<u32>>, count: usize) -> Corpus {
    Corpus { held_out: training.split_off(training.len() - count), training }
}

fn of_windows(
    windows: Vec<Vec<u32>>,
    tuition: &Tuition,
    origin: &'static str,
    spent: Duration,
) -> Material {
    let count = (windows.len() / 10).clamp(1, tuition.held_out_tokens().div_ceil(windows[0].len()));
    let corpus = split(windows, count);
    Material {
        held_out: HeldOut { texts: Texts::Windows(corpus.held_out.clone()), origin },
        corpus,
        spent,
    }
}

/// An encoder takes one text a line.
pub fn of_lines(path: &Path, folder: &Path) -> Result<Material> {
    const LEAST_LINES: usize = 48;
    let (reader, mut file, mut lines, mut texts, mut total) =
        (Reader::open(folder)?, Lines::open(path)?, Vec::new(), Vec::new(), 0);
    while total < text::MOST_TOKENS
        && let Some(line) = file.line()?
    {
        if let Some(tokens) = Some(reader.tokens(&line)?)
            .filter(|tokens| !tokens.is_empty() && !line.trim().is_empty())
        {
            total += tokens.len();
            texts.push(tokens);
            lines.push(line);
        }
    }
    ensure!(
        texts.len() >= LEAST_LINES,
        "{path:?} has {} texts: expected at least {}, one a line",
        texts.len(),
        LEAST_LINES
    );
    let count =
        (texts.len() / 10).clamp(HELD_OUT_LINES.start, HELD_OUT_LINES.end).min(texts.len() / 4);
    if count < HELD_OUT_LINES.start {
        eprintln!(
            "warning: only {count} texts are held out, so chance alone gives an agreement of {:.2}. Give {} or more",
            10.0 / (count - 1) as f64,
            4 * HELD_OUT_LINES.start
        );
    }
    let held_out = HeldOut {
        texts: Texts::Lines(lines.split_off(lines.len() - count)),
        origin: "the end of the text",
    };
    Ok(Material { corpus: split(texts, count), held_out, spent: Duration::ZERO })
}

pub fn of_prose(
    path: &Path,
    folder: &Path,
    config: &Config,
    tuition: &Tuition,
) -> Result<Material> {
    const LEAST_TOKENS: usize = 64;
    let tokenizer = source::tokenizer(folder)?;
    let tokens = text::first_tokens(path, &tokenizer, text::MOST_TOKENS)?;
    ensure!(
        tokens.len() >= LEAST_TOKENS,
        "{path:?} has {} tokens: expected at least {LEAST_TOKENS}",
        tokens.len()
    );
    let length = WINDOW.min(config.context()).min(tokens.len() / 4);
    let first = first_marks(&tokenizer, length)?;
    let windows = tokens.chunks_exact(length - first.len()).map(|window| [&first, window].concat());
    Ok(of_windows(windows.collect(), tuition, "the end of the text", Duration::ZERO))
}

/// A decoder's own text, which `file` keeps for a run that goes on. There is enough for the steps, or for the time.
pub fn written(
    file: &Path,
    config: &Config,
    tuition: &Tuition,
    seed: u64,
    budget: Budget,
) -> Result<Material> {
    const MOST_TOKENS: usize = 1 << 27;
    let (origin, length, mut hasher) =
        ("the teacher's own text", WINDOW.min(config.context()), DefaultHasher::new());
    (tuition.fingerprint, seed, budget).hash(&mut hasher);
    if let Some(stored) = read_state(file, hasher.finish())?
        && let Some((texts, spent)) = stored.get("texts").zip(stored.get("seconds"))
    {
        let (texts, spent) =
            (texts.to_vec2::<u32>()?, Duration::try_from_secs_f64(spent.to_scalar()?)?);
        ensure!(
            texts.len() > 1 && texts[0].len() == length,
            "{file:?} is damaged: expected texts of {length} tokens"
        );
        return Ok(of_windows(texts, tuition, origin, spent));
    }
    let (started, mut progress, mut shown) =
        (Instant::now(), Progress::open_ended("writing text"), 0);
    let least = 2 * tuition.batch_tokens;
    let texts = tuition.write(length, seed, |tokens| {
        let total = match budget {
            Budget::Steps(steps) => {
                (steps / EPOCHS).saturating_add(2).saturating_mul(tuition.batch_tokens)
            }
            Budget::Time(_) if tokens < least => least,
            Budget::Time(time) => {
                (tokens as f64 * WRITING_SHARE * time.div_duration_f64(started.elapsed())) as usize
            }
        };
        progress.expect(total.min(MOST_TOKENS));
        progress.advance(tokens.saturating_sub(std::mem::replace(&mut shown, tokens)));
        // A round for a few more texts would take nearly as long as one for many.
        let rest = total.min(MOST_TOKENS).saturating_sub(tokens);
        if matches!(budget, Budget::Time(_)) && rest < tokens / 20 { 0 } else { rest }
    })?;
    let (spent, all) =
        (started.elapsed(), Tensor::from_vec(texts.concat(), (texts.len(), length), &Device::Cpu)?);
    write_state(
        file,
        hasher.finish(),
        [
            ("texts".into(), all),
            ("seconds".into(), Tensor::new(spent.as_secs_f64(), &Device::Cpu)?),
        ]
        .into(),
    )?;
    Ok(of_windows(texts, tuition, origin, spent))
}
