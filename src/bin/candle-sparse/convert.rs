//! `candle-sparse convert`.

use crate::output::{Progress, Report, bytes};
use crate::source;
use anyhow::{Result, ensure};
use candle_core::{DType, Device};
use candle_sparse::SparseMatrix;
use candle_sparse::io::{Checkpoint, CheckpointWriter};
use serde_json::json;
use std::path::{Path, PathBuf};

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

pub fn is_matrix_file(path: impl AsRef<Path>) -> bool {
    let ending = path.as_ref().extension().unwrap_or_default();
    !path.as_ref().is_dir()
        && ["mtx", "mm", "gz", "npz"].iter().any(|known| ending.eq_ignore_ascii_case(known))
}

pub fn run(options: &Options) -> Result<Report> {
    let (before, after) =
        if is_matrix_file(&options.input) { matrix(options) } else { model(options) }?;
    Ok(Report {
        text: format!("{} -> {}, in {:?}", bytes(before), bytes(after), options.output),
        json: json!({"bytes_before": before, "bytes_after": after}),
    })
}

fn matrix(Options { input, output, dense, force }: &Options) -> Result<(usize, usize)> {
    ensure!(!dense, "--dense with the matrix file {input:?}: expected a model");
    ensure!(
        is_matrix_file(output),
        "{output:?}: expected a name that ends in .mtx, .mtx.gz or .npz"
    );
    if output.exists() {
        ensure!(
            Path::new(input).canonicalize().ok() != Some(output.canonicalize()?),
            "{output:?} is the input: expected another file"
        );
        ensure!(force, "{output:?} exists: expected a new name, or --force");
    }
    SparseMatrix::load(input, DType::F32, &Device::Cpu)?.save(output)?;
    Ok((std::fs::metadata(input)?.len() as usize, output.metadata()?.len() as usize))
}

fn model(Options { input, output, dense, force }: &Options) -> Result<(usize, usize)> {
    ensure!(
        !is_matrix_file(output),
        "{output:?} names a matrix file: expected a folder for the model"
    );
    let checkpoint = Checkpoint::open(source::locate(input)?)?;
    let mut writer = CheckpointWriter::new(&checkpoint, output, *force)?;
    if *dense {
        return Ok((checkpoint.size_in_bytes(), writer.finish_dense()?));
    }
    let (layers, mut packed) = (checkpoint.layers()?, 0);
    let mut progress = Progress::new("packing layers", layers.len());
    for layer in &layers {
        let (weight, (rows, cols)) =
            (checkpoint.sparse_weight(layer.name(), &Device::Cpu)?, layer.dims());
        // With fewer zeros, the bitmask takes most of what they save.
        if layer.is_compressed() || 5 * weight.nnz() < 4 * rows * cols {
            writer.put(
                layer.name(),
                &weight,
                &layer.pattern().map_or_else(|| weight.detect_pattern(), Ok)?,
            )?;
            packed += 1;
        }
        progress.advance(1);
    }
    ensure!(
        packed > 0,
        "no layer of {input:?} is over 20% zeros: expected a pruned model. `candle-sparse prune` makes one"
    );
    Ok((checkpoint.size_in_bytes(), writer.finish()?))
}
