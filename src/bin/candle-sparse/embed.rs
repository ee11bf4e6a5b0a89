//! `candle-sparse embed` and `candle-sparse rank`.

use crate::flags::{DeviceOption, folder};
use crate::output::{Report, printable};
use crate::progress::listener;
use anyhow::Result;
use candle_sparse::pipeline::{Embedding, RankedText, Ranking};
use serde_json::json;
use std::path::PathBuf;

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
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = clap::value_parser!(u16).range(1..))]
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

pub fn embed(options: &EmbedOptions) -> Result<Report> {
    let EmbedOptions { model, text, output, device, .. } = options;
    let result = Embedding::default()
        .with_prompt_name(options.prompt_name.clone())
        .with_max_tokens(options.max_tokens)
        .with_lines_at_once(usize::from(options.lines_at_once))
        .with_force(options.force)
        .run(folder(model)?, text, output, &device.open()?, listener())?;
    let (texts, width, speed) = (result.texts(), result.width(), result.texts_per_second());
    let (cut, limit) = (result.cut(), result.max_tokens());
    Ok(Report {
        text: format!(
            "{texts} texts x {width} in {output:?}, {speed:.1} texts a second. {cut} were cut to {limit} tokens"
        ),
        json: json!(result),
    })
}

pub fn rank(
    RankOptions { model, query, text, top, max_tokens, device }: &RankOptions,
) -> Result<Report> {
    let ranking = Ranking::default().with_top(*top).with_max_tokens(*max_tokens);
    let result = ranking.run(folder(model)?, query, text, &device.open()?, listener())?;
    eprintln!(
        "{} texts, {:.1} a second. {} were cut",
        result.texts(),
        result.texts_per_second(),
        result.cut()
    );
    let row =
        |own: RankedText| format!("{}\t{:.4}\t{}", own.line(), own.score(), printable(&own.text()));
    Ok(Report {
        text: Vec::from_iter(result.results().into_iter().map(row)).join("\n"),
        json: json!(result),
    })
}
