//! A tracked model as a checkpoint.

use super::registry::{BiasOrigin, Entry, Served, start_of};
use super::tracked::TrackedLayers;
use crate::element::Float;
use crate::error::{ensure, fail, in_layer};
use crate::format::Stored;
use crate::format::checkpoint::{Raw, TIED};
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
    /// A model that makes layers by `new` loads the folder through [`Checkpoint::var_builder`](crate::io::Checkpoint::var_builder).
    ///
    /// If the builder came from an [`io::Checkpoint`](crate::io::Checkpoint) whose folder is still there, its config
    /// and tokenizer go along. An earlier model of ours in the folder is replaced. With no such source, the
    /// folder keeps its own config and tokenizer.
    ///
    /// # Errors
    /// If the folder holds anything else or is the source, or no file could record a layer: it keeps its inputs by rank, or a
    /// bias that the model computes has trained. Nothing is then written.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let (entries, mut tensors) = (self.entries()?, self.0.tensors());
        let source = self.0.source.as_ref().filter(|source| source.is_still_there());
        let mut output = Output::new(folder.as_ref(), true, source)?;
        for entry in &entries {
            let shared = tensors.remove(&entry.form.weight);
            if let Some(BiasOrigin::Named(name)) = &entry.form.bias {
                tensors.remove(name);
            }
            put_layer(&mut output, entry, shared).map_err(in_layer(&entry.name))?;
        }
        for (name, served) in tensors {
            match served {
                Served::Tensor(tensor) => output.add(name, raw(&tensor)?)?,
                Served::Levels(matrix) => put_matrix(
                    &mut output,
                    (name.trim_end_matches(".weight"), name.clone()),
                    (&matrix, &[]),
                    &Pattern::DENSE,
                )?,
            }
        }
        output.finish(&Vec::from_iter(entries.iter().map(|entry| entry.name.as_str()))).map(drop)
    }
}

/// `shared` is what the model took under the name of this layer's weight for another use, as a tied embedding does. If the
/// layer has changed, both are stored.
fn put_layer(output: &mut Output, entry: &Entry, shared: Option<Served>) -> Result<()> {
    let (layer, form) = (entry.snapshot()?, &entry.form);
    let (mut name, mut tensor, mut is_stored) = (entry.name.clone(), form.weight.clone(), false);
    if let Some(Served::Tensor(other)) = shared {
        is_stored = are_equal(&form.shaped(&layer.weight()?)?, &other)?;
        output.add(tensor.clone(), raw(&other)?)?;
        if !is_stored {
            name = format!("{}{TIED}", start_of(&name));
            tensor = format!("{name}.weight");
            // A constructor looks for it beside the weight.
            layer.bias().map_or(Ok(()), |bias| output.add(format!("{name}.bias"), raw(bias)?))?;
        }
    }
    match layer.matrix() {
        _ if is_stored => {}
        Some(matrix) => {
            put_matrix(output, (&name, tensor), (matrix, &form.shape), &entry.pattern_of(&layer)?)?
        }
        None => output.add(tensor, raw(&form.shaped(&layer.weight()?)?)?)?,
    }
    if let Some(selection) = layer.selection() {
        let Some(threshold) = selection.0.threshold() else {
            fail!(
                "it keeps its largest inputs by rank, which no file records: expected a threshold"
            )
        };
        output.put_threshold(&name, threshold, 1.0 - selection.1)?;
    }
    match layer.bias().zip(form.bias.as_ref()) {
        Some((bias, BiasOrigin::Named(name))) => output.add(name.clone(), raw(bias)?)?,
        Some((bias, BiasOrigin::Computed(given))) => ensure!(
            are_equal(bias, given)?,
            "its bias has trained, and is no tensor of the builder's: expected one that has a name to be saved under"
        ),
        None => {}
    }
    Ok(())
}

fn are_equal(own: &Tensor, other: &Tensor) -> Result<bool> {
    let own = own.to_dtype(other.dtype())?.to_device(other.device())?;
    Ok(own.shape() == other.shape() && own.eq(other)?.min_all()?.to_scalar::<u8>()? == 1)
}

/// `shape` is that of a convolution's dense weight, if it has more than two sizes.
fn put_matrix(
    output: &mut Output,
    names: (&str, String),
    (matrix, shape): (&SparseMatrix, &[usize]),
    pattern: &Pattern,
) -> Result<()> {
    let (stored, (rows, cols)) = (matrix.to_stored()?, matrix.dims());
    let float = match &stored {
        Stored::Exact(exact) => Float::narrowest(exact.values()),
        Stored::Levels(_) => matrix.dtype().try_into()?,
    };
    output
        .put(
            names,
            (&[rows, cols], Some(shape).filter(|shape| shape.len() > 2)),
            (stored, float),
            pattern,
        )
        .map(drop)
}

fn raw(tensor: &Tensor) -> Result<Raw> {
    let shape = tensor.dims().to_vec();
    if Float::try_from(tensor.dtype()).is_err() {
        return Ok(Raw { dtype: tensor.dtype().into(), shape, bytes: bytes_in(tensor)? });
    }
    with_floats(tensor, |values| Ok(Raw::of_floats(values, Float::narrowest(values), shape)))
}
