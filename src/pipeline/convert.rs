//! Converts a matrix file, packs a model that holds zeros, or unpacks one.

use super::event::{Event, task};
use crate::SparseMatrix;
use crate::error::ensure;
use crate::io::{Checkpoint, CheckpointWriter, check_apart};
use candle_core::{DType, Device, Result};
use std::path::Path;

/// Whether a name is that of a matrix file, and not of a model.
pub fn is_matrix_file(path: impl AsRef<Path>) -> bool {
    let ending = path.as_ref().extension().unwrap_or_default();
    !path.as_ref().is_dir()
        && ["mtx", "mm", "gz", "npz"].iter().any(|known| ending.eq_ignore_ascii_case(known))
}

/// Writes a matrix file in another format, or a model with its sparse layers packed. With `dense`, a model's zeros
/// are written out instead. Returns the bytes before and after.
///
/// # Errors
/// If a model has no layer to pack, or the output exists. `force` replaces a matrix file, or a model of ours.
pub fn convert(
    input: &Path,
    output: &Path,
    dense: bool,
    force: bool,
    mut listener: impl FnMut(Event),
) -> Result<[usize; 2]> {
    if is_matrix_file(input) {
        ensure!(!dense, "--dense with the matrix file {input:?}: expected a model");
        ensure!(
            is_matrix_file(output),
            "{output:?}: expected a name that ends in .mtx, .mtx.gz or .npz"
        );
        check_apart(output, &[input])?;
        ensure!(force || !output.exists(), "{output:?} exists: expected a new name, or --force");
        SparseMatrix::load(input, DType::F32, &Device::Cpu)?.save(output)?;
        return Ok([input.metadata()?.len() as usize, output.metadata()?.len() as usize]);
    }
    ensure!(
        !is_matrix_file(output),
        "{output:?} names a matrix file: expected a folder for the model"
    );
    let checkpoint = Checkpoint::open(input)?;
    let mut writer = CheckpointWriter::new(&checkpoint, output, force)?;
    if dense {
        crate::models::pruner::slicing::restore_heads(&checkpoint, &mut writer)?;
        return Ok([checkpoint.size_in_bytes(), writer.finish_dense()?]);
    }
    let (layers, mut packed) = (checkpoint.layers()?, 0);
    let mut advance = task(&mut listener, "packing layers", layers.len());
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
        advance(1);
    }
    ensure!(
        packed > 0,
        "no layer of {input:?} is over 20% zeros: expected a pruned model. `candle-sparse prune` makes one"
    );
    Ok([checkpoint.size_in_bytes(), writer.finish()?])
}
