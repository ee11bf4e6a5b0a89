//! `candle-sparse embed` and `candle-sparse rank`.

use crate::lines::{BLOCK_LINES, Lines};
use crate::output::{Report, printable};
use crate::vectors::Vectors;
use crate::{DeviceOption, source};
use anyhow::{Result, ensure};
use candle_sparse::models::{Embedder, Ranker};
use serde_json::json;
use std::path::PathBuf;
use std::time::Instant;

#[derive(clap::Args)]
pub struct EmbedOptions {
    model: String,
    /// UTF-8, with one text a line. - is the standard input.
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// An .npy or .safetensors file, which gets one row of f32 for each line.
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
    /// Put one of the model's prompts, such as query, before each text.
    #[arg(long, value_name = "NAME")]
    prompt_name: Option<String>,
    /// Cut each text to this many tokens [default: the model's own limit].
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// How many lines are embedded together. With 1, the speed is that of single queries.
    #[arg(long, value_name = "N", default_value_t = BLOCK_LINES as u16, value_parser = clap::value_parser!(u16).range(1..))]
    lines_at_once: u16,
    /// Replace an output file that this command did not write.
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    device: DeviceOption,
}

#[derive(clap::Args)]
pub struct RankOptions {
    model: String,
    #[arg(long, value_name = "TEXT")]
    query: String,
    /// UTF-8, with one text a line. - is the standard input.
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// Print only the best N.
    #[arg(long, value_name = "N")]
    top: Option<usize>,
    /// Cut each pair to this many tokens [default: the model's own limit].
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    #[command(flatten)]
    device: DeviceOption,
}

pub fn load(
    model: &str,
    max_tokens: Option<usize>,
    device: &candle_core::Device,
) -> Result<Embedder> {
    let embedder = Embedder::load(source::locate(model)?, device)?;
    Ok(max_tokens.into_iter().try_fold(embedder, Embedder::with_max_tokens)?)
}

pub fn embed(options: &EmbedOptions) -> Result<Report> {
    let (mut lines, device) = (Lines::open(&options.text)?, options.device.open()?);
    lines.block_lines = options.lines_at_once.into();
    let mut vectors = Vectors::create(&options.output, &options.text, options.force)?;
    let is_weights = |name| {
        source::locate(&options.model).ok().and_then(|folder| folder.join(name).canonicalize().ok())
            == options.output.canonicalize().ok()
    };
    ensure!(
        !options.output.exists()
            || !options.force
            || !is_weights(options.output.file_name().unwrap_or_default()),
        "{:?} is a part of the model: expected another file",
        options.output
    );
    let embedder = load(&options.model, options.max_tokens, &device)?;
    let embedder = options
        .prompt_name
        .iter()
        .try_fold(embedder, |embedder, name| embedder.with_prompt_name(name))?;
    let (start, mut cut) = (Instant::now(), 0);
    lines.in_blocks("embedding texts", |block| {
        let (rows, more) = embedder.embed_and_count_cuts(block)?;
        cut += more;
        vectors.add(&rows)
    })?;
    let (count, width, limit) = (lines.count, embedder.width(), embedder.max_tokens());
    let speed = count as f64 / start.elapsed().as_secs_f64();
    vectors.finish(width)?;
    Ok(Report {
        text: format!(
            "{count} texts x {width} in {:?}, {speed:.1} texts a second. {cut} were cut to {limit} tokens",
            options.output
        ),
        json: json!({"texts": count, "width": width, "cut": cut, "max_tokens": limit, "texts_per_second": speed}),
    })
}

pub fn rank(options: &RankOptions) -> Result<Report> {
    let (mut lines, device) = (Lines::open(&options.text)?, options.device.open()?);
    let ranker = Ranker::load(source::locate(&options.model)?, &device)?;
    let ranker = options.max_tokens.into_iter().try_fold(ranker, Ranker::with_max_tokens)?;
    let labels = ranker.score("", &[])?.0.dim(1)?;
    ensure!(
        labels <= 2,
        "a classifier of {labels} labels: expected a reranker, which has one or two"
    );
    let (start, mut cut, mut seen, mut ranked) = (Instant::now(), 0, 0, Vec::new());
    lines.in_blocks("ranking texts", |block| {
        let (scores, more) = ranker.score(&options.query, block)?;
        // Of two labels, the second says that the text fits.
        let scores = if labels == 2 { candle_nn::ops::softmax(&scores, 1)? } else { scores };
        let scores = scores.to_vec2::<f32>()?.into_iter().map(|row| row[labels - 1]);
        ranked.extend(
            scores
                .zip(seen + 1..)
                .zip(block)
                .map(|((score, line), text)| (score, line, text.to_string())),
        );
        (cut, seen) = (cut + more, seen + block.len());
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
        ranked.truncate(options.top.unwrap_or(usize::MAX));
        Ok(())
    })?;
    let speed = seen as f64 / start.elapsed().as_secs_f64();
    eprintln!("{seen} texts, {speed:.1} a second. {cut} were cut");
    let rows: Vec<_> = ranked
        .iter()
        .map(|(score, line, text)| format!("{line}\t{score:.4}\t{}", printable(text)))
        .collect();
    let results: Vec<_> = ranked
        .iter()
        .map(|(score, line, text)| json!({"line": line, "score": score, "text": text}))
        .collect();
    Ok(Report {
        text: rows.join("\n"),
        json: json!({"results": results, "texts": seen, "cut": cut, "texts_per_second": speed}),
    })
}
