//! A tracked model as a checkpoint.

use super::registry::{Entry, Served};
use super::{load::start_of, tracked::TrackedLayers};
use crate::element::Float;
use crate::error::{ensure, fail, in_layer};
use crate::format::Stored;
use crate::format::checkpoint::Raw;
use crate::io::output::Output;

use crate::ops::storage::{bytes_in, with_floats};
use crate::{Pattern, SparseMatrix};
use candle_core::{Result, Tensor};
use std::path::Path;

impl TrackedLayers {
    /// Writes a folder with `model.safetensors`, which the same model loads by its usual code: the layers as they
    /// stand, even while they train, and every other tensor that the model asked its builder for. Each is
    /// stored in the smallest float type that holds it exactly.
    ///
    /// If the builder came from an [`io::Checkpoint`](crate::io::Checkpoint) whose folder is still there, its config
    /// and tokenizer go along. An earlier model of ours in the folder is replaced. With no such source, the
    /// folder keeps its own config and tokenizer.
    ///
    /// # Errors
    /// If the folder holds anything else or is the source, a compressed layer's weight is also an embedding, or
    /// a layer keeps its inputs by rank, which no file records. Nothing is then written.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let (entries, mut tensors) = (self.entries()?, self.0.tensors());
        let source = self.0.source.as_ref().filter(|source| source.is_still_there());
        let mut output = Output::new(folder.as_ref(), true, source)?;
        for entry in &entries {
            let shared = tensors.remove(&format!("{}weight", start_of(&entry.name)));
            if entry.form.has_bias {
                tensors.remove(&format!("{}bias", start_of(&entry.name)));
            }
            put_layer(&mut output, entry, shared).map_err(in_layer(&entry.name))?;
        }
        for (name, served) in tensors {
            match served {
                Served::Tensor(tensor) => output.add(name, raw(&tensor)?)?,
                Served::Levels(matrix) => put_matrix(
                    &mut output,
                    name.trim_end_matches(".weight"),
                    &matrix,
                    &Pattern::DENSE,
                )?,
            }
        }
        output.finish(&Vec::from_iter(entries.iter().map(|entry| entry.name.as_str()))).map(drop)
    }
}

/// `shared` is what the model took under the name of this layer's weight for another use.
fn put_layer(output: &mut Output, entry: &Entry, shared: Option<Served>) -> Result<()> {
    let (layer, start) = (entry.snapshot()?, start_of(&entry.name));
    if let Some(Served::Tensor(other)) = shared {
        let own = layer.weight()?.to_dtype(other.dtype())?.to_device(other.device())?;
        ensure!(
            own.shape() == other.shape() && own.eq(&other)?.min_all()?.to_scalar::<u8>()? == 1,
            "the model also uses its weight as it was, as a tied embedding does, and a file has one tensor of \
             a name: expected this layer to stay unchanged"
        );
        output.add(format!("{start}weight"), raw(&other)?)?;
    } else if let Some(matrix) = layer.matrix() {
        put_matrix(output, &entry.name, matrix, &entry.pattern_of(&layer)?)?;
    } else {
        output.add(format!("{start}weight"), raw(&layer.weight()?)?)?;
    }
    if let Some(selection) = layer.selection() {
        let Some(threshold) = selection.0.threshold() else {
            fail!(
                "it keeps its largest inputs by rank, which no file records: expected a threshold"
            )
        };
        output.put_threshold(&entry.name, threshold, 1.0 - selection.1)?;
    }
    layer.bias().map_or(Ok(()), |bias| output.add(format!("{start}bias"), raw(bias)?))
}

fn put_matrix(
    output: &mut Output,
    name: &str,
    matrix: &SparseMatrix,
    pattern: &Pattern,
) -> Result<()> {
    let (tensor, (rows, cols)) = (format!("{}weight", start_of(name)), matrix.dims());
    let stored = matrix.to_stored()?;
    let float = match &stored {
        Stored::Exact(exact) => Float::narrowest(exact.values()),
        Stored::Levels(_) => matrix.dtype().try_into()?,
    };
    output.put((name, tensor), &[rows, cols], (stored, float), pattern).map(drop)
}

fn raw(tensor: &Tensor) -> Result<Raw> {
    let shape = tensor.dims().to_vec();
    if Float::try_from(tensor.dtype()).is_err() {
        return Ok(Raw { dtype: tensor.dtype().into(), shape, bytes: bytes_in(tensor)? });
    }
    with_floats(tensor, |values| Ok(Raw::of_floats(values, Float::narrowest(values), shape)))
}
