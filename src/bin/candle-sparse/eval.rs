//! `candle-sparse eval`.

use crate::decoder::Decoder;
use crate::output::{Progress, Report};
use crate::{DeviceOption, embed, retrieval, source, text};
use anyhow::{Context, Result, ensure};
use candle_core::Device;
use candle_sparse::io::Checkpoint;
use candle_sparse::models::Config;
use serde_json::json;
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
pub struct Options {
    model: String,
    /// UTF-8 text: for a decoder's perplexity, or for --against. An encoder takes one text a line.
    #[arg(
        long,
        value_name = "FILE",
        required_unless_present = "documents",
        conflicts_with = "documents"
    )]
    text: Option<PathBuf>,
    /// Also print the agreement with this model, from 0 to 1.
    #[arg(long, value_name = "DENSE", requires = "text")]
    against: Option<String>,
    /// For an encoder's nDCG and recall: one document a line.
    #[arg(long, value_name = "FILE", requires_all = ["queries", "relevant"])]
    documents: Option<PathBuf>,
    /// One query a line.
    #[arg(long, value_name = "FILE", requires = "documents")]
    queries: Option<PathBuf>,
    /// On each line, the number of a query's line and that of a relevant document's, from 1.
    #[arg(long, value_name = "FILE", requires = "documents")]
    relevant: Option<PathBuf>,
    /// Cut each of an encoder's texts to this many tokens [default: the model's own limit].
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    #[command(flatten)]
    windows: text::Windows,
    #[command(flatten)]
    device: DeviceOption,
}

pub fn run(options: &Options) -> Result<Report> {
    let device = options.device.open()?;
    let embedder = |model: &str| embed::load(model, options.max_tokens, &device);
    if let (Some(documents), Some(queries), Some(relevant)) =
        (&options.documents, &options.queries, &options.relevant)
    {
        return retrieval::by_labels(|| embedder(&options.model), [documents, queries, relevant]);
    }
    let (folder, text) =
        (source::locate(&options.model)?, options.text.as_deref().context("expected --text")?);
    // Only an encoder's weights may lie in a folder of their own.
    if folder.join("config.json").exists()
        && Config::from_checkpoint(&Checkpoint::open(&folder)?)?.is_decoder()
        || !folder.join("modules.json").exists() && options.against.is_none()
    {
        return of_decoder(options, &folder, text, &device);
    }
    let other = options.against.as_deref().context("an encoder, such as BERT, has no perplexity: expected --against DENSE, or --documents, --queries and --relevant")?;
    retrieval::agreement([embedder(&options.model)?, embedder(other)?], text)
}

fn of_decoder(options: &Options, folder: &Path, text: &Path, device: &Device) -> Result<Report> {
    let decoder = Decoder::open(folder)?;
    let other =
        options.against.as_deref().map(|name| Decoder::open(&source::locate(name)?)).transpose()?;
    let (count, length) = options.windows.dims(
        32,
        other.iter().chain([&decoder]).map(|one| one.config.context()).min().unwrap_or(0),
    )?;
    let tokens = text::windows(text, &decoder.tokenizer, (count, length))?;
    if let Some(other) = &other {
        ensure!(
            other.tokenizer.get_vocab(true) == decoder.tokenizer.get_vocab(true),
            "the two models have different tokens: expected one tokenizer"
        );
    }
    let (model, mut progress, mut loss, mut best) = (
        decoder.load(device)?,
        Progress::new("evaluating windows", count * (1 + other.iter().len())),
        0.0,
        Vec::new(),
    );
    for window in tokens.chunks(length) {
        loss += model.loss(window)? / count as f64;
        ensure!(loss.is_finite(), "the model's loss is {loss}: check its weights and config.json");
        best.extend(other.as_ref().map(|_| model.top_tokens(window)).transpose()?);
        progress.advance(1);
    }
    drop(model);
    let mut report = Report {
        text: format!("perplexity {:.2} over {count} windows of {length} tokens", loss.exp()),
        json: json!({"perplexity": loss.exp(), "tokens": tokens.len(), "windows": count, "window": length}),
    };
    if let Some(other) = other {
        let (model, mut staying) = (other.load(device)?, 0);
        for (window, best) in tokens.chunks(length).zip(best) {
            staying += model
                .top_tokens(window)?
                .into_iter()
                .zip(best)
                .filter(|(theirs, ours)| theirs == ours)
                .count();
            progress.advance(1);
        }
        let agreement = staying as f64 / tokens.len() as f64;
        report.text += &format!("\nagreement {agreement:.3} on the top token");
        report.json["agreement"] = agreement.into();
    }
    Ok(report)
}
