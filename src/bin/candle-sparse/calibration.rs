//! The tokens that a model is calibrated on.

use crate::lines::Lines;
use crate::output::Progress;
use crate::{source, text};
use anyhow::{Context, Result, ensure};
use candle_core::Device;
use candle_sparse::Pattern;
use candle_sparse::io::Checkpoint;
use candle_sparse::models::{Config, Llama, Sampler};
use candle_sparse::tuning::Reader;
use std::collections::HashSet;
use std::path::{Path, PathBuf};
use tokenizers::Tokenizer;

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// UTF-8 text like that which the model will see. Without it, a decoder writes its own. An encoder
    /// takes one text a line.
    #[arg(long, value_name = "FILE")]
    calibration: Option<PathBuf>,
    #[command(flatten)]
    windows: text::Windows,
}

pub enum Texts {
    Windows(Vec<Vec<u32>>),
    Lines(Vec<String>),
}

pub struct HeldOut {
    pub texts: Texts,
    /// Where they are from, for the user.
    pub origin: &'static str,
}

#[derive(Default)]
pub struct Samples {
    /// Each has the marks around it that the model's texts have when it runs.
    pub fitted: Vec<Vec<u32>>,
    pub held_out: Option<HeldOut>,
}

/// What a run asks of its text.
#[derive(Clone, Copy)]
pub struct Need {
    pub seed: u64,
    pub is_fitted: bool,
    pub removes_weights: bool,
}

/// With fewer, chance alone would make many of them neighbours.
pub const HELD_OUT_LINES: std::ops::Range<usize> = 60..256;
const FROM_FILE: &str = "the calibration file";

pub fn samples(
    options: &Options,
    need: Need,
    checkpoint: &Checkpoint,
    folder: &Path,
    device: &Device,
) -> Result<Samples> {
    let config = match Config::from_checkpoint(checkpoint) {
        Ok(config) if need.is_fitted || options.calibration.is_some() => config,
        Err(error) if need.is_fitted => return Err(error.into()),
        _ => return Ok(Samples::default()),
    };
    let samples = match config.is_decoder() {
        true => in_windows(options, need, (checkpoint, &config), folder, device),
        false => by_lines(options, need, folder),
    };
    // With nothing to fit, the text would only have served the check.
    let samples = samples
        .or_else(|error| if need.is_fitted { Err(error) } else { Ok(Samples::default()) })?;
    warn_if_repetitive(&samples.fitted.concat());
    Ok(samples)
}

/// An encoder reads the file as `embed` does.
fn by_lines(options: &Options, need: Need, folder: &Path) -> Result<Samples> {
    const USUAL_TOKENS: usize = 1 << 17;
    let path = options.calibration.as_ref().context("an encoder cannot write its own calibration: expected --calibration FILE, or --method magnitude")?;
    let (count, length) = options.windows.given();
    let reader = length.into_iter().try_fold(Reader::open(folder)?, Reader::with_max_tokens)?;
    let (mut lines, mut texts, mut total) = (Lines::open(path)?, Vec::new(), 0);
    while need.is_fitted
        && count.map_or(total < USUAL_TOKENS, |count| texts.len() < count)
        && let Some(line) = lines.line()?
    {
        if !line.trim().is_empty() {
            texts.push(reader.tokens(&line)?);
            total += texts[texts.len() - 1].len();
        }
        ensure!(
            total <= text::MOST_TOKENS,
            "{} texts of {total} tokens: expected at most {} tokens in all",
            texts.len(),
            text::MOST_TOKENS
        );
    }
    ensure!(total > 0 || !need.is_fitted, "{path:?} has no text: expected one a line");
    if (1..USUAL_TOKENS / 32).contains(&total) {
        eprintln!(
            "warning: only {total} tokens in {} lines to calibrate on. Each line is one text, which is cut at the model's limit",
            texts.len()
        );
    }
    let rest =
        std::iter::from_fn(|| lines.line().ok().flatten()).filter(|line| !line.trim().is_empty());
    let rest = Some(Vec::from_iter(rest.take(HELD_OUT_LINES.end)))
        .filter(|rest| rest.len() >= HELD_OUT_LINES.start);
    Ok(Samples {
        fitted: texts,
        held_out: rest.map(|rest| HeldOut { texts: Texts::Lines(rest), origin: FROM_FILE }),
    })
}

fn in_windows(
    options: &Options,
    need: Need,
    (checkpoint, config): (&Checkpoint, &Config),
    folder: &Path,
    device: &Device,
) -> Result<Samples> {
    const HELD_OUT_TOKENS: usize = 2048;
    // A model's own text is less even than prose, and choosing a mask on it takes twice as much.
    let usual = if options.calibration.is_none() && need.removes_weights { 64 } else { 32 };
    let (count, length) = options.windows.dims(usual, config.context())?;
    // A model can write its own text without a tokenizer.
    let has_tokenizer = options.calibration.is_some() || folder.join("tokenizer.json").exists();
    let tokenizer = has_tokenizer.then(|| source::tokenizer(folder)).transpose()?;
    let first = tokenizer
        .as_ref()
        .map(|tokenizer| first_marks(tokenizer, length))
        .transpose()?
        .unwrap_or_default();
    let (inner, count) = (length - first.len(), if need.is_fitted { count } else { 0 });
    let marked = |tokens: &[u32], inner: usize| {
        tokens.chunks(inner).map(|window| [&first, window].concat()).collect()
    };
    if let Some((path, tokenizer)) = options.calibration.as_ref().zip(tokenizer.as_ref()) {
        let longer =
            text::windows(path, tokenizer, (count + HELD_OUT_TOKENS.div_ceil(inner), inner));
        let tokens = longer.or_else(|_| text::windows(path, tokenizer, (count, inner)))?;
        let (fitted, rest) = tokens.split_at(count * inner);
        let held_out = (!rest.is_empty())
            .then(|| HeldOut { texts: Texts::Windows(marked(rest, inner)), origin: FROM_FILE });
        return Ok(Samples { fitted: marked(fitted, inner), held_out });
    }
    let (model, short) = (writer(checkpoint, config, device)?, inner.min(128));
    let fitted = marked(&written(&model, (count, inner), need.seed)?, inner);
    let rest = marked(&written(&model, (HELD_OUT_TOKENS / 128, short), !need.seed)?, short);
    Ok(Samples {
        fitted,
        held_out: Some(HeldOut { texts: Texts::Windows(rest), origin: "the model's own text" }),
    })
}

/// The tokens that the tokenizer puts before a text, unless they would fill a window of this length.
pub fn first_marks(tokenizer: &Tokenizer, length: usize) -> Result<Vec<u32>> {
    let encoding = tokenizer.encode("a", true).map_err(anyhow::Error::msg)?;
    let count = encoding.get_special_tokens_mask().iter().take_while(|&&flag| flag == 1).count();
    Ok(encoding.get_ids()[..if count < length { count } else { 0 }].into())
}

fn writer(checkpoint: &Checkpoint, config: &Config, device: &Device) -> Result<Llama> {
    // Packed layers stay in the file's 16 bits on the CPU, where Candle's would be widened.
    let whole = Pattern::unstructured(0.0)?;
    let vb = checkpoint.dense_var_builder(source::fastest_dtype(device), device);
    let vb = candle_sparse::pruned(vb, |name| {
        (device.is_cpu() && name.contains("layers")).then_some(whole)
    });
    Ok(Llama::load(vb, config)?.with_cuda_graphs())
}

fn written(model: &Llama, (count, length): (usize, usize), seed: u64) -> Result<Vec<u32>> {
    let mut progress = Progress::new("writing calibration text", count * length);
    let texts = model.write_texts(count, length, Sampler::new(1.0, 0.0, seed)?, |tokens| {
        progress.advance(tokens)
    })?;
    Ok(texts.flatten_all()?.to_vec1()?)
}

/// Layers fit such text almost exactly, and nothing else. In prose, most runs of four tokens are new.
fn warn_if_repetitive(tokens: &[u32]) {
    let (all, different) =
        (tokens.windows(4).len(), tokens.windows(4).collect::<HashSet<_>>().len());
    if 4 * different < all {
        eprintln!(
            "warning: the calibration repeats itself, with only {different} different runs of four tokens in {all}. \
             Each layer's error will look small, and the model may be ruined: give more varied text"
        );
    }
}
