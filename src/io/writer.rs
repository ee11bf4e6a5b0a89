//! Writes a checkpoint, a layer at a time.

use super::destination::Destination;
use super::files::write_json;
use super::output_config::{self, Compressed, HEAD};
use super::spool::{Group, Notes, Piece, Spool};
use super::{Checkpoint, StoredLayer, companions};
use crate::element::Float;
use crate::error::{ensure, fail, in_layer};
use crate::format::Bitmask;
use crate::format::checkpoint::levels::{self, THRESHOLD, Threshold};
use crate::format::checkpoint::{
    CONFIG_FILE, FILES_KEY, PATTERN_KEY, Raw, STACK, VERSION_KEY, Values, as_matrix,
};
use crate::{Pattern, SparseMatrix};
use candle_core::{Device, Result};
use safetensors::Dtype;
use std::collections::BTreeMap;
use std::path::Path;

/// Writes a copy of a checkpoint in which some layers are replaced by compressed ones.
///
/// Layers go to the disk as they come, so memory does not grow with the model. The folder appears
/// when [`finish`](Self::finish) succeeds, and a writer that is dropped leaves nothing behind.
pub struct CheckpointWriter {
    source: Checkpoint,
    layers: Vec<StoredLayer>,
    destination: Destination,
    spool: Spool,
    /// By the name that a model asks for.
    groups: BTreeMap<String, Group>,
    /// By the layer's name.
    compressed: BTreeMap<String, Compressed>,
    shard_bytes: usize,
}

impl CheckpointWriter {
    /// A writer for a folder that is new or empty or, with `replace`, holds an earlier model of
    /// ours, as it was written.
    ///
    /// # Errors
    /// If the folder is anything else, or holds the source, or [`Checkpoint::layers`] refuses that.
    pub fn new(source: &Checkpoint, folder: impl AsRef<Path>, replace: bool) -> Result<Self> {
        let layers = source.layers()?;
        let destination = Destination::new(folder.as_ref(), replace, source)?;
        Ok(Self {
            source: source.clone(),
            layers,
            spool: Spool::new(destination.parent())?,
            destination,
            groups: BTreeMap::new(),
            compressed: BTreeMap::new(),
            shard_bytes: 5_000_000_000,
        })
    }

    /// Starts a new shard before a file passes this size, and not at 5 GB.
    pub fn with_shard_bytes(self, shard_bytes: usize) -> Self {
        Self { shard_bytes, ..self }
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
        let ((tensor, shape), float) =
            (self.target(name, weight.dims())?, weight.dtype().try_into()?);
        let (mask, parts) = match weight.to_rounded()? {
            Some(matrix) => (matrix.mask().clone(), levels::parts_of(&matrix, float, &shape)),
            None => {
                let host = weight.held().to_host()?;
                host.check_finite()?;
                let matrix = host.into_bitmask()?;
                (matrix.mask().clone(), bitmask_parts(&matrix, float, &shape))
            }
        };
        // The matrices of a stack may lie either way round, so only the share says anything of them.
        let judged =
            if shape.len() == 2 { *pattern } else { Pattern::unstructured(pattern.sparsity())? };
        ensure!(
            crate::prune::follows(&mask, &judged),
            "a weight that keeps {} of {}: expected one that follows the pattern {pattern}",
            mask.count(),
            shape.iter().product::<usize>()
        );
        let start = if tensor == name { format!("{name}.{STACK}") } else { name.into() };
        let pieces =
            parts.into_iter().map(|(part, raw)| self.spool.add(format!("{start}.{part}"), raw));
        let notes = [(format!("{PATTERN_KEY}{name}"), pattern.to_string())].into();
        let group = Group { pieces: pieces.collect::<Result<_>>()?, notes };
        let (bytes, elements) = (group.bytes(), shape.iter().product());
        self.groups.insert(tensor, group);
        self.compressed
            .insert(name.into(), Compressed { pattern: *pattern, elements, nnz: mask.count() });
        Ok(bytes)
    }

    /// The tensor that holds a layer's weight, and its shape.
    fn target(&self, name: &str, dims: (usize, usize)) -> Result<(String, Vec<usize>)> {
        let own = self.layers.iter().find(|layer| layer.name() == name);
        let embedding = || {
            self.layers.iter().find(|layer| name == HEAD && layer.name().ends_with("embed_tokens"))
        };
        let Some(layer) = own.or_else(embedding) else {
            let example = self.layers.last().map_or("", StoredLayer::name);
            fail!("the source has no such layer: expected a name like {example:?}")
        };
        ensure!(
            as_matrix(&layer.shape) == dims,
            "a weight of shape {dims:?}: expected {:?}",
            layer.dims()
        );
        Ok((own.map_or(format!("{name}.weight"), |own| own.tensor.clone()), layer.shape.clone()))
    }

    /// Has the dense layer `name` skip the inputs whose magnitude is at most `threshold`, as a
    /// [`SparseInputLinear`](crate::SparseInputLinear) does. `share` is how many that is expected to be.
    ///
    /// # Errors
    /// If the source has no such layer, or a number is out of its range.
    pub fn put_input_threshold(&mut self, name: &str, threshold: f32, share: f64) -> Result<()> {
        ensure!(
            self.compressed.contains_key(name)
                || self.layers.iter().any(|layer| layer.name() == name),
            "layer {name:?}: the source has no such layer"
        );
        ensure!(
            (0.0..=f32::MAX).contains(&threshold) && (0.0..=1.0).contains(&share),
            "a threshold of {threshold} for a share of {share}: expected a finite one from 0, and 0 to 1"
        );
        self.add(
            format!("{name}.{THRESHOLD}"),
            Threshold { magnitude: threshold, share: share as f32 }.to_raw(),
        )
    }

    fn add(&mut self, name: String, raw: Raw) -> Result<()> {
        let pieces = vec![self.spool.add(name.clone(), raw)?];
        self.groups.insert(name, Group { pieces, ..Group::default() });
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
            let is_dense = |own: &Compressed| own.pattern.sparsity() == 0.0;
            let threshold =
                layer.threshold.filter(|_| self.compressed.get(name).is_none_or(is_dense));
            if let Some(threshold) =
                threshold.filter(|_| !self.groups.contains_key(&format!("{name}.{THRESHOLD}")))
            {
                self.put_input_threshold(name, threshold.magnitude, threshold.share.into())?;
            }
            if self.compressed.contains_key(name)
                || self.source.form(&layer.tensor)?.is_some_and(|form| form.is_plain())
            {
                continue;
            }
            let weight = self.source.read(&layer.tensor).map_err(in_layer(name))?;
            if !matches!(weight.values, Values::Dense(_)) {
                let weight = weight.into_matrix(layer.dtype(), &Device::Cpu)?;
                self.put(
                    name,
                    &weight,
                    &layer.pattern().map_or_else(|| weight.detect_pattern(), Ok)?,
                )?;
            }
        }
        self.finish_dense()
    }

    /// As [`finish`](Self::finish), but writes the layers that the source holds compressed with their
    /// zeros, and without their thresholds. With no layer put, that gives an ordinary checkpoint for
    /// other tools.
    pub fn finish_dense(mut self) -> Result<usize> {
        let source = self.source.clone();
        for (name, form) in source.tensors()? {
            if self.groups.contains_key(&name) {
                continue;
            }
            if form.is_plain() {
                let pieces = vec![Piece::copied(source.files(), &name)?];
                self.groups.insert(name, Group { pieces, ..Group::default() });
            } else {
                let raw = form
                    .read(source.files())
                    .and_then(|weight| weight.into_raw())
                    .map_err(in_layer(&name))?;
                self.add(name, raw)?;
            }
        }
        let mut pieces = self.groups.values().flat_map(|group| &group.pieces);
        let version = 1 + usize::from(
            pieces
                .any(|piece| piece.name.ends_with(".rounding") || piece.name.ends_with(THRESHOLD)),
        );
        if version > 1 {
            self.add(VERSION_KEY.into(), Raw::of_sizes([version]))?;
        }
        let config = output_config::updated(
            source.json(CONFIG_FILE)?,
            &self.layers,
            &self.compressed,
            version,
        );
        let groups: Vec<_> = self.groups.values().collect();
        self.destination.publish(|folder| {
            let checksums = companions::copy(&self.destination.companions, folder)?;
            let mut notes = Notes::from([
                ("format".into(), "pt".into()),
                (VERSION_KEY.into(), version.to_string()),
            ]);
            if !checksums.is_empty() {
                notes.insert(FILES_KEY.into(), serde_json::json!(checksums).to_string());
            }
            self.spool.write_shards(source.files(), &groups, &notes, self.shard_bytes, folder)?;
            write_json(&folder.join(CONFIG_FILE), &config)
        })?;
        Ok(groups.iter().map(|group| group.bytes()).sum())
    }
}

/// The tensors of version 1, by the ends of their names.
fn bitmask_parts(matrix: &Bitmask, float: Float, shape: &[usize]) -> Vec<(&'static str, Raw)> {
    let (mask, values, (rows, cols)) = (matrix.mask(), matrix.values(), matrix.dims());
    vec![
        ("shape", Raw::of_sizes(shape.iter().copied())),
        ("compressed", Raw::of_floats(values, float, vec![values.len()])),
        (
            "bitmask",
            Raw {
                dtype: Dtype::U8,
                shape: vec![rows, cols.div_ceil(8)],
                bytes: mask.bytes().to_vec(),
            },
        ),
        ("row_offsets", Raw::of_sizes(mask.starts()[..rows].iter().map(|&start| start as usize))),
    ]
}
