//! `candle-sparse convert`.

use crate::flags::folder;
use crate::output::{Report, bytes};
use crate::progress::listener;
use anyhow::Result;
use candle_sparse::pipeline::{convert, is_matrix_file};
use serde_json::json;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Options {
    /// A matrix in .mtx, .mtx.gz or .npz, or a model.
    #[arg(value_name = "IN")]
    input: String,
    /// A matrix file, or the folder for a model.
    #[arg(value_name = "OUT")]
    output: PathBuf,
    /// Write a model's zeros out, for tools that read only ordinary checkpoints.
    #[arg(long)]
    dense: bool,
    /// Replace a matrix file or a model that is already there.
    #[arg(long)]
    force: bool,
}

pub fn run(Options { input, output, dense, force }: &Options) -> Result<Report> {
    let input = if is_matrix_file(input) { input.into() } else { folder(input)? };
    let [before, after] = convert(&input, output, *dense, *force, listener())?;
    Ok(Report {
        text: format!("{} -> {}, in {output:?}", bytes(before), bytes(after)),
        json: json!({"bytes_before": before, "bytes_after": after}),
    })
}
