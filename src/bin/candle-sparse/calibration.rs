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

/// Each text has the marks around it that the model's texts have when it runs.
pub fn tokens(
    options: &Options,
    (seed, removes_weights): (u64, bool),
    checkpoint: &Checkpoint,
    folder: &Path,
    device: &Device,
) -> Result<Vec<Vec<u32>>> {
    let config = Config::from_checkpoint(checkpoint)?;
    let texts = if config.is_decoder() {
        in_windows(options, (seed, removes_weights), (checkpoint, &config), folder, device)
    } else {
        by_lines(options, folder)
    }?;
    warn_if_repetitive(&texts.concat());
    Ok(texts)
}

/// An encoder reads the file as `embed` does.
fn by_lines(options: &Options, folder: &Path) -> Result<Vec<Vec<u32>>> {
    const USUAL_TOKENS: usize = 1 << 17;
    let path = options.calibration.as_ref().context("an encoder cannot write its own calibration: expected --calibration FILE, or --method magnitude")?;
    let (count, length) = options.windows.given();
    let reader = length.into_iter().try_fold(Reader::open(folder)?, Reader::with_max_tokens)?;
    let (mut lines, mut texts, mut total) = (Lines::open(path)?, Vec::new(), 0);
    while count.map_or(total < USUAL_TOKENS, |count| texts.len() < count)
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
    ensure!(total > 0, "{path:?} has no text: expected one a line");
    if total < USUAL_TOKENS / 32 {
        eprintln!(
            "warning: only {total} tokens in {} lines to calibrate on. Each line is one text, which is cut at the model's limit",
            texts.len()
        );
    }
    Ok(texts)
}

fn in_windows(
    options: &Options,
    (seed, removes_weights): (u64, bool),
    (checkpoint, config): (&Checkpoint, &Config),
    folder: &Path,
    device: &Device,
) -> Result<Vec<Vec<u32>>> {
    // A model's own text is less even than prose, and choosing a mask on it takes twice as much.
    let usual = if options.calibration.is_none() && removes_weights { 64 } else { 32 };
    let (count, length) = options.windows.dims(usual, config.context())?;
    // A model can write its own text without a tokenizer.
    let has_tokenizer = options.calibration.is_some() || folder.join("tokenizer.json").exists();
    let tokenizer = has_tokenizer.then(|| source::tokenizer(folder)).transpose()?;
    let first = tokenizer
        .as_ref()
        .map(first_marks)
        .transpose()?
        .filter(|first| first.len() < length)
        .unwrap_or_default();
    let inner = length - first.len();
    let tokens = match options.calibration.as_ref().zip(tokenizer.as_ref()) {
        Some((path, tokenizer)) => text::windows(path, tokenizer, (count, inner))?,
        None => written(checkpoint, config, (count, inner), seed, device)?,
    };
    Ok(tokens.chunks(inner).map(|window| [&first, window].concat()).collect())
}

/// The tokens that the tokenizer puts before a text.
fn first_marks(tokenizer: &Tokenizer) -> Result<Vec<u32>> {
    let encoding = tokenizer.encode("a", true).map_err(anyhow::Error::msg)?;
    let count = encoding.get_special_tokens_mask().iter().take_while(|&&flag| flag == 1).count();
    Ok(encoding.get_ids()[..count].into())
}

fn written(
    checkpoint: &Checkpoint,
    config: &Config,
    (count, length): (usize, usize),
    seed: u64,
    device: &Device,
) -> Result<Vec<u32>> {
    // Packed layers stay in the file's 16 bits on the CPU, where Candle's would be widened.
    let whole = Pattern::unstructured(0.0)?;
    let vb = checkpoint.dense_var_builder(source::fastest_dtype(device), device);
    let vb = candle_sparse::pruned(vb, |name| {
        (device.is_cpu() && name.contains("layers")).then_some(whole)
    });
    let mut progress = Progress::new("writing calibration text", count * length);
    let model = Llama::load(vb, config)?.with_cuda_graphs();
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
