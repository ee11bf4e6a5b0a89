//! The tokens that a model is calibrated on.

use crate::output::Progress;
use crate::{source, text};
use anyhow::{Result, ensure};
use candle_core::{Device, Tensor};
use candle_sparse::Pattern;
use candle_sparse::io::Checkpoint;
use candle_sparse::models::{Config, Llama, Sampler};
use std::collections::HashSet;
use std::path::{Path, PathBuf};
use tokenizers::Tokenizer;

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// UTF-8 text like that which the model will see. Without it, the model writes its own.
    #[arg(long, value_name = "FILE")]
    calibration: Option<PathBuf>,
    #[command(flatten)]
    windows: text::Windows,
}

/// `[windows, tokens]`. Each window has the marks around it that the model's texts have when it runs.
pub fn tokens(
    options: &Options,
    seed: u64,
    checkpoint: &Checkpoint,
    folder: &Path,
    device: &Device,
) -> Result<Tensor> {
    let config = Config::from_checkpoint(checkpoint)?;
    let (count, length) = options.windows.dims(config.context())?;
    // A model can write its own text without a tokenizer.
    let has_tokenizer = options.calibration.is_some() || folder.join("tokenizer.json").exists();
    let tokenizer = has_tokenizer.then(|| source::tokenizer(folder)).transpose()?;
    let (first, mut last) = tokenizer.as_ref().map(marks).transpose()?.unwrap_or_default();
    if config.is_decoder() {
        last.clear();
    }
    let (first, last) =
        if first.len() + last.len() < length { (first, last) } else { Default::default() };
    let inner = length - first.len() - last.len();
    let tokens = match options.calibration.as_ref().zip(tokenizer.as_ref()) {
        Some((path, tokenizer)) => text::windows(path, tokenizer, (count, inner))?,
        None => written(checkpoint, &config, (count, inner), seed, device)?,
    };
    warn_if_repetitive(&tokens);
    let framed = tokens.chunks(inner).flat_map(|window| [&first, window, &last].concat());
    Ok(Tensor::from_iter(framed, device)?.reshape((count, length))?)
}

/// The tokens that the tokenizer puts before a text, and after it.
fn marks(tokenizer: &Tokenizer) -> Result<(Vec<u32>, Vec<u32>)> {
    let encoding = tokenizer.encode("a", true).map_err(anyhow::Error::msg)?;
    let (ids, is_mark) = (encoding.get_ids(), |flag: &&u32| **flag == 1);
    let before = encoding.get_special_tokens_mask().iter().take_while(is_mark).count();
    let after =
        encoding.get_special_tokens_mask()[before..].iter().rev().take_while(is_mark).count();
    Ok((ids[..before].into(), ids[ids.len() - after..].into()))
}

fn written(
    checkpoint: &Checkpoint,
    config: &Config,
    (count, length): (usize, usize),
    seed: u64,
    device: &Device,
) -> Result<Vec<u32>> {
    ensure!(
        config.is_decoder(),
        "an encoder cannot write its own calibration: expected --calibration FILE, or --method magnitude"
    );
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
