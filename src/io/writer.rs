//! Writes a checkpoint, a layer at a time.

use super::output::Output;
use super::output_config::{Compressed, HEAD};
use super::spool::Piece;
use super::{Checkpoint, StoredLayer};
use crate::element::Float;
use crate::error::{ensure, fail, in_layer};
use crate::format::checkpoint::levels::THRESHOLD;
use crate::format::checkpoint::{NEURON_CUTOFFS, Raw, SCREEN, Values, is_shortcut};
use crate::nn::Screen;
use crate::ops::storage::with_floats;
use crate::{Pattern, SparseMatrix};
use candle_core::{Device, Result, Tensor};
use std::path::Path;

/// Writes a copy of a checkpoint in which some layers are replaced by compressed ones.
///
/// Layers go to the disk as they come, so memory does not grow with the model. The folder appears
/// when [`finish`](Self::finish) succeeds, and a writer that is dropped leaves nothing behind.
pub struct CheckpointWriter {
    source: Checkpoint,
    layers: Vec<StoredLayer>,
    output: Output,
}

impl CheckpointWriter {
    /// A writer for a folder that is new or empty or, with `replace`, holds an earlier model of
    /// ours, as it was written.
    ///
    /// # Errors
    /// If the folder is anything else, or holds the source, or [`Checkpoint::layers`] refuses that.
    pub fn new(source: &Checkpoint, folder: impl AsRef<Path>, replace: bool) -> Result<Self> {
        let layers = source.layers()?;
        let output = Output::new(folder.as_ref(), replace, Some(source))?;
        Ok(Self { source: source.clone(), layers, output }.with_shard_bytes(5_000_000_000))
    }

    /// Starts a new shard before a file passes this size, and not at 5 GB.
    pub fn with_shard_bytes(mut self, shard_bytes: usize) -> Self {
        self.output.shard_bytes = shard_bytes;
        self
    }

    /// Stores `weight` for the layer `name`, and returns its bytes in the file. A head that was tied
    /// to the embedding is untied by giving it a weight.
    ///
    /// # Errors
    /// If the source has no such layer, the weight has another shape or keeps more than `pattern`
    /// allows, a value is not finite, or the disk is full.
    pub fn put(&mut self, name: &str, weight: &SparseMatrix, pattern: &Pattern) -> Result<usize> {
        self.put_weight(name, weight, pattern).map_err(in_layer(name))
    }

    fn put_weight(
        &mut self,
        name: &str,
        weight: &SparseMatrix,
        pattern: &Pattern,
    ) -> Result<usize> {
        let (tensor, layer) = self.target(name, weight.dims())?;
        let (kernel, (rows, cols)) = (layer.kernel_shape(), layer.dims());
        let shape = if kernel.is_some() { vec![rows, cols] } else { layer.shape.clone() };
        let stored = weight.to_stored()?;
        let mask = &stored.mask()?;
        let follows = match self.layers.iter().find(|layer| layer.name() == name) {
            Some(layer) if layer.is_transposed => {
                crate::prune::follows(&mask.transposed()?, pattern)
            }
            // The matrices of a stack may lie either way round, so only the share says anything of them.
            _ if shape.len() > 2 => {
                crate::prune::follows(mask, &Pattern::unstructured(pattern.sparsity())?)
            }
            _ => crate::prune::follows(mask, pattern),
        };
        ensure!(
            follows,
            "a weight that keeps {} of {}: expected one that follows the pattern {pattern}",
            mask.count(),
            shape.iter().product::<usize>()
        );
        self.output.put(
            (name, tensor),
            (&shape, kernel),
            (stored, weight.dtype().try_into()?),
            pattern,
        )
    }

    /// The tensor that holds a layer's weight, and the layer whose shape it has.
    fn target(&self, name: &str, dims: (usize, usize)) -> Result<(String, StoredLayer)> {
        let own = self.layers.iter().find(|layer| layer.name() == name);
        let embedding = || {
            self.layers.iter().find(|layer| name == HEAD && layer.name().ends_with("embed_tokens"))
        };
        let Some(layer) = own.or_else(embedding) else {
            let example = self.layers.last().map_or("", StoredLayer::name);
            fail!("the source has no such layer: expected a name like {example:?}")
        };
        ensure!(layer.dims() == dims, "a weight of shape {dims:?}: expected {:?}", layer.dims());
        Ok((own.map_or(format!("{name}.weight"), |own| own.tensor.clone()), layer.clone()))
    }

    /// Has the dense layer `name` skip the inputs whose magnitude is at most `threshold`, as a
    /// [`SparseInputLinear`](crate::SparseInputLinear) does. `share` is how many that is expected to be.
    /// A token that would keep under a third of the rest keeps all.
    ///
    /// # Errors
    /// If the source has no such layer, or a number is out of its range.
    pub fn put_input_threshold(&mut self, name: &str, threshold: f32, share: f64) -> Result<()> {
        ensure!(
            self.output.compressed.contains_key(name)
                || self.layers.iter().any(|layer| layer.name() == name),
            "layer {name:?}: the source has no such layer"
        );
        self.output.put_threshold(name, threshold, share)
    }

    /// Has the gated MLP or the layer of experts under the prefix `name` skip neurons, by its
    /// [`neuron_cutoffs`](crate::nn::Experts::neuron_cutoffs).
    ///
    /// # Errors
    /// If the source has no layer under that prefix, a cutoff is below 0, or the disk is full.
    pub fn put_neuron_cutoffs(&mut self, name: &str, cutoffs: &Tensor) -> Result<()> {
        let start = crate::nn::registry::start_of(name);
        ensure!(
            self.layers.iter().any(|layer| layer.name().starts_with(&start)),
            "cutoffs for {name:?}: the source has no layer under that prefix"
        );
        let raw = with_floats(cutoffs, |values| {
            ensure!(
                values.iter().all(|value| *value >= 0.0),
                "cutoffs for {name:?}: expected numbers from 0"
            );
            Ok(Raw::of_floats(values, Float::F32, vec![values.len()]))
        })?;
        self.output.add(format!("{start}{NEURON_CUTOFFS}"), raw)
    }

    /// Stores a screen for the head `name`, in the place of any that the source has.
    ///
    /// # Errors
    /// If its layers are tracked, or the disk is full.
    pub fn put_screen(&mut self, name: &str, screen: &Screen) -> Result<()> {
        for (part, layer) in [("project", &screen.project), ("score", &screen.score)] {
            let Some((matrix, bias)) = layer.fixed().and_then(|own| own.matrix().zip(own.bias()))
            else {
                fail!("a screen that a builder has changed: expected one as it was fitted")
            };
            let (name, (rows, cols)) = (format!("{name}.{SCREEN}.{part}"), matrix.dims());
            let names = (name.as_str(), format!("{name}.weight"));
            self.output.put(
                names,
                (&[rows, cols], None),
                (matrix.to_stored()?, Float::F32),
                &Pattern::DENSE,
            )?;
            let bias = with_floats(bias, |bias| Ok(Raw::of_floats(bias, Float::F32, vec![rows])))?;
            self.output.add(format!("{name}.bias"), bias)?;
        }
        Ok(())
    }

    /// Adds the source's other tensors and all its files that are not weights, and gives the folder
    /// its name. Returns the bytes of all tensors.
    ///
    /// # Errors
    /// If a tensor of the source is damaged, or writing fails. An earlier model in the folder stays.
    pub fn finish(mut self) -> Result<usize> {
        for layer in self.layers.clone() {
            let name = layer.name();
            let can_skip = |own: &Compressed| own.pattern.sparsity() == 0.0 && !own.is_fp8;
            let threshold =
                layer.threshold.filter(|_| self.output.compressed.get(name).is_none_or(can_skip));
            if let Some(threshold) =
                threshold.filter(|_| !self.output.has(&format!("{name}.{THRESHOLD}")))
            {
                self.put_input_threshold(name, threshold.magnitude, threshold.share.into())?;
            }
            if self.output.compressed.contains_key(name)
                || self.source.form(&layer.tensor)?.is_some_and(|form| form.is_plain())
            {
                continue;
            }
            let weight = self.source.read(&layer.tensor).map_err(in_layer(name))?;
            if !matches!(weight.values, Values::Dense(_)) {
                let weight = if layer.kernel_shape().is_some() {
                    weight.into_patch_order()?
                } else {
                    weight
                };
                let weight = weight.into_matrix(layer.dtype(), &Device::Cpu)?;
                self.put(
                    name,
                    &weight,
                    &layer.pattern().map_or_else(|| weight.detect_pattern(), Ok)?,
                )?;
            }
        }
        self.finish_with(|_| true)
    }

    /// As [`finish`](Self::finish), but writes the layers that the source holds compressed with their
    /// zeros, and without their thresholds, their neurons' cutoffs or a head's screen. With no layer put, that gives an ordinary checkpoint for
    /// other tools.
    pub fn finish_dense(self) -> Result<usize> {
        self.finish_with(|name| !is_shortcut(name))
    }

    /// Stores a layer as [`put`](Self::put) does or, if it is exact and has no pattern, as an ordinary tensor.
    #[cfg(feature = "pipeline")]
    pub(crate) fn put_plainly(
        &mut self,
        name: &str,
        weight: &SparseMatrix,
        pattern: &Pattern,
    ) -> Result<usize> {
        let (tensor, layer) = self.target(name, weight.dims())?;
        if pattern.sparsity() > 0.0
            || weight.precision() != crate::Precision::Exact
            || layer.is_compressed()
        {
            return self.put(name, weight, pattern);
        }
        let dense = weight.to_dense()?.reshape(&layer.shape[..])?;
        self.put_tensor(tensor, &dense).map(|()| crate::ops::storage::bytes_of(&dense))
    }

    #[cfg(feature = "pipeline")]
    pub(crate) fn put_tensor(&mut self, name: String, tensor: &Tensor) -> Result<()> {
        let bytes = crate::ops::storage::bytes_in(&tensor.contiguous()?)?;
        self.output
            .add(name, Raw { dtype: tensor.dtype().into(), shape: tensor.dims().into(), bytes })
    }

    /// Stores a tensor of the source under a name, with its zeros.
    #[cfg(feature = "pipeline")]
    pub(crate) fn put_copy(&mut self, name: String, of_source: &str) -> Result<()> {
        self.output.add(name, self.source.read(of_source)?.into_raw()?)
    }

    /// The keys of the new `config.json`.
    #[cfg(feature = "pipeline")]
    pub(crate) fn config_mut(&mut self) -> &mut serde_json::Map<String, serde_json::Value> {
        &mut self
            .output
            .destination
            .config
            .as_mut()
            .expect("a source has settings, if only empty ones")
            .values
    }

    /// As [`finish`](Self::finish), with none of the source's tensors.
    #[cfg(feature = "pipeline")]
    pub(crate) fn finish_alone(self) -> Result<usize> {
        self.finish_with(|_| false)
    }

    /// Adds those of the source's tensors that stay and are still missing, with their zeros.
    fn finish_with(mut self, stays: impl Fn(&str) -> bool) -> Result<usize> {
        let source = self.source.clone();
        for (name, form) in source.tensors()? {
            if self.output.has(&name) || !stays(&name) {
                continue;
            }
            if form.is_plain() {
                self.output.add_piece(Piece::copied(source.files(), &name)?);
            } else {
                let raw = form
                    .read(source.files())
                    .and_then(|weight| weight.into_raw())
                    .map_err(in_layer(&name))?;
                self.output.add(name, raw)?;
            }
        }
        self.output.finish(&Vec::from_iter(self.layers.iter().map(StoredLayer::name)))
    }
}
