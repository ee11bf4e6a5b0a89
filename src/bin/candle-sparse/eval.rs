//! `candle-sparse eval`.

use crate::flags::{DeviceOption, Windows, folder};
use crate::output::Report;
use crate::progress::listener;
use anyhow::{Context, Result, ensure};
use candle_sparse::pipeline::{Evaluation, Task};
use serde_json::json;
use std::path::PathBuf;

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
    windows: Windows,
    #[command(flatten)]
    device: DeviceOption,
}

pub fn run(options: &Options) -> Result<Report> {
    let (device, model) = (options.device.open()?, folder(&options.model)?);
    let evaluation = Evaluation::default()
        .with_windows(options.windows.windows.map(usize::from))
        .with_window(options.windows.window.map(usize::from))
        .with_max_tokens(options.max_tokens);
    if let (Some(documents), Some(queries), Some(relevant)) =
        (&options.documents, &options.queries, &options.relevant)
    {
        let own =
            evaluation.retrieval(model, [documents, queries, relevant], &device, listener())?;
        let (ndcg, recall, queries, cut) = (own.ndcg(), own.recall(), own.queries(), own.cut());
        return Ok(Report {
            text: format!(
                "ndcg {ndcg:.2} and recall {recall:.2}, at 10, over {queries} queries. {cut} texts were cut"
            ),
            json: json!(own),
        });
    }
    let (text, generates) =
        (options.text.as_deref().context("expected --text")?, Task::of(&model)? == Task::Generate);
    ensure!(
        generates || options.against.is_some(),
        "an encoder, such as BERT, has no perplexity: expected --against DENSE, or --documents, --queries and --relevant"
    );
    let (mut lines, mut json) = (Vec::new(), json!({}));
    let agreement = |other: &str| {
        Ok::<_, anyhow::Error>(evaluation.agreement(
            &model,
            folder(other)?,
            text,
            &device,
            listener(),
        )?)
    };
    let agreement = options.against.as_deref().map(agreement).transpose()?;
    if generates {
        let own = evaluation.perplexity(&model, text, &device, listener())?;
        lines.push(format!(
            "perplexity {:.2} over {} windows of {} tokens",
            own.perplexity(),
            own.windows(),
            own.window()
        ));
        json = json!(own);
        json["tokens"] = json!(own.windows() * own.window());
    }
    if let Some(own) = agreement {
        lines.push(format!("agreement {own}"));
        json["agreement"] = own.share().into();
        json[if generates { "tokens" } else { "texts" }] = own.count().into();
    }
    Ok(Report { text: lines.join("\n"), json })
}
