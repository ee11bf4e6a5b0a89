//! `candle-sparse inspect`.

use crate::flags::folder;
use crate::output::{Report, bytes, percent, shape, table};
use crate::plot::Plot;
use crate::progress::listener;
use anyhow::Result;
use candle_core::{DType, Device};
use candle_sparse::SparseMatrix;
use candle_sparse::io::Checkpoint;
use candle_sparse::pipeline::{Event, is_matrix_file};
use serde_json::json;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Options {
    /// A model, a .safetensors file, or a matrix in .mtx, .mtx.gz or .npz.
    path: String,
    /// Draw the non-zeros into an .svg file, with names, or a .png file.
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
}

pub fn run(options: &Options) -> Result<Report> {
    let input = if is_matrix_file(&options.path) {
        options.path.as_str().into()
    } else {
        folder(&options.path)?
    };
    let mut plot = options.plot.as_deref().map(|path| Plot::new(path, &input)).transpose()?;
    let (mut layers, mut rows, mut total) = (Vec::new(), Vec::new(), 0);
    let mut add = |name: &str,
                   matrix: SparseMatrix,
                   size: usize,
                   threshold: Option<f32>|
     -> Result<()> {
        let (pattern, dtype) = (matrix.detect_pattern()?.to_string(), matrix.dtype().as_str());
        let share =
            1.0 - matrix.nnz() as f64 / (matrix.dims().0 as f64 * matrix.dims().1 as f64).max(1.0);
        layers.push(json!({"name": name, "shape": matrix.dims(), "dtype": dtype, "precision": matrix.precision().to_string(), "input_threshold": threshold, "nnz": matrix.nnz(), "sparsity": share, "pattern": pattern, "bytes": size}));
        let pattern = if let Some(threshold) = threshold {
            format!("inputs above {threshold:.3}")
        } else if share < 0.1 {
            "dense".into()
        } else if pattern.contains(':') {
            pattern
        } else {
            "unstructured".into()
        };
        rows.push([
            name.into(),
            shape(matrix.dims()),
            dtype.into(),
            matrix.precision().to_string(),
            matrix.nnz().to_string(),
            percent(share),
            pattern,
            bytes(size),
        ]);
        total += size;
        plot.as_mut().map_or(Ok(()), |plot| plot.add(name, &matrix))
    };
    let mut skipping = Vec::new();
    if is_matrix_file(&options.path) {
        let matrix = SparseMatrix::load(&options.path, DType::F32, &Device::Cpu)?;
        add(&options.path, matrix, std::fs::metadata(&options.path)?.len() as usize, None)?;
    } else {
        let checkpoint = Checkpoint::open(input)?;
        skipping.extend(checkpoint.skipping_neurons().into_iter().map(String::from));
        let (stored, mut show) = (checkpoint.layers()?, listener());
        for (done, layer) in stored.iter().enumerate() {
            show(Event::Progress { task: "reading layers", done, total: Some(stored.len()) });
            add(
                layer.name(),
                checkpoint.sparse_weight(layer.name(), &Device::Cpu)?,
                layer.size_in_bytes(),
                layer.input_threshold(),
            )?;
        }
    }
    plot.map_or(Ok(()), Plot::save)?;
    let text = table(
        ["layer", "shape", "dtype", "values", "non-zeros", "sparsity", "pattern", "on disk"],
        rows,
    );
    let note = if skipping.is_empty() {
        String::new()
    } else {
        format!(", and {} MLPs or mixtures skip neurons", skipping.len())
    };
    Ok(Report {
        text: format!("{text}\n{} in all{note}", bytes(total)),
        json: json!({"layers": layers, "bytes": total, "skipping_neurons": skipping}),
    })
}
