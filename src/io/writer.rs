//! Writes a checkpoint of format version 1, a layer at a time.

use super::Checkpoint;
use super::checkpoint::CONFIG_FILE;
use super::destination::Destination;
use super::files::{Draft, at, write_json};
use super::{companions, refuse_quantised};
use crate::element::{Element, with_element};
use crate::error::ensure;
use crate::format::tensor_files::{INDEX_FILE, PATTERN_KEY, SINGLE_FILE, VERSION, VERSION_KEY};
use crate::nn::stored::Parts;
use crate::{Pattern, SparseMatrix};
use candle_core::{Device, Result};
use safetensors::Dtype;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::Path;

/// Writes a copy of a checkpoint in which some layers are replaced by compressed ones.
///
/// Layers go to the disk as they come, so memory does not grow with the model. The folder appears
/// when [`finish`](Self::finish) succeeds, and a writer that is dropped leaves nothing behind.
pub struct CheckpointWriter {
    source: Checkpoint,
    destination: Destination,
    /// A file without a name, which holds the new tensors until every size is known.
    spool: File,
    /// By the name that a model asks for. A group is never split between shards.
    groups: BTreeMap<String, Group>,
    shard_bytes: usize,
}

#[derive(Default)]
struct Group {
    pieces: Vec<Piece>,
    compressed: Option<Compressed>,
}

struct Compressed {
    pattern: Pattern,
    elements: usize,
    nnz: usize,
}

struct Piece {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: usize,
    /// Where it starts in the spool, unless it is copied from the source.
    spooled: Option<u64>,
}

impl Group {
    fn bytes(&self) -> usize {
        self.pieces.iter().map(|piece| piece.bytes).sum()
    }
}

impl CheckpointWriter {
    /// A writer for a folder that is new or empty or, with `replace`, holds an earlier model
    /// and nothing else.
    ///
    /// # Errors
    /// If the folder is anything else, or holds the source, or the source is quantised.
    pub fn new(source: &Checkpoint, folder: impl AsRef<Path>, replace: bool) -> Result<Self> {
        refuse_quantised(&source.config_json()?.into())?;
        let destination = Destination::new(folder.as_ref(), replace, source)?;
        let spool =
            tempfile::tempfile_in(destination.parent()).map_err(at(destination.parent()))?;
        Ok(Self {
            source: source.clone(),
            destination,
            spool,
            groups: BTreeMap::new(),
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
    /// If a value is not finite, the matrix has 2³¹ elements or more, or the disk is full.
    pub fn put(&mut self, name: &str, weight: &SparseMatrix, pattern: &Pattern) -> Result<usize> {
        let (host, (rows, cols)) = (weight.held().to_host()?, weight.dims());
        ensure!(
            rows > 0 && cols > 0,
            "layer {name:?} is {rows} x {cols}: expected at least one row and column"
        );
        host.check_finite().map_err(|error| crate::nn::in_layer(name)(error.into()))?;
        let (bits, starts, values) = host.into_bitmask()?.into_parts();
        let longs = |numbers: &[u32]| {
            numbers.iter().flat_map(|&number| i64::from(number).to_le_bytes()).collect::<Vec<_>>()
        };
        let narrowed: Vec<u8> = with_element!(weight.dtype().try_into()?, T => {
            bytemuck::pod_collect_to_vec(&values.iter().map(|&value| T::narrow(value)).collect::<Vec<_>>())
        });
        let pieces = vec![
            self.spool(
                format!("{name}.shape"),
                Dtype::I64,
                vec![2],
                &longs(&[rows as u32, cols as u32]),
            )?,
            self.spool(
                format!("{name}.compressed"),
                weight.dtype().into(),
                vec![values.len()],
                &narrowed,
            )?,
            self.spool(format!("{name}.bitmask"), Dtype::U8, vec![rows, cols.div_ceil(8)], &bits)?,
            self.spool(
                format!("{name}.row_offsets"),
                Dtype::I64,
                vec![rows],
                &longs(&starts[..rows]),
            )?,
        ];
        let group = Group {
            pieces,
            compressed: Some(Compressed {
                pattern: *pattern,
                elements: rows * cols,
                nnz: values.len(),
            }),
        };
        let bytes = group.bytes();
        self.groups.insert(format!("{name}.weight"), group);
        Ok(bytes)
    }

    /// Adds the source's other tensors, its tokenizer and its configs, and gives the folder its name.
    /// Returns the bytes of all tensors.
    ///
    /// # Errors
    /// If a tensor of the source is damaged, or writing fails. An earlier model in the folder stays.
    pub fn finish(mut self) -> Result<usize> {
        for layer in self.source.layers()? {
            let name = format!("{}.weight", layer.name());
            if !self.groups.contains_key(&name) && self.source.form(&name).is_some() {
                let weight = self.source.sparse_weight(layer.name(), &Device::Cpu)?;
                self.put(
                    layer.name(),
                    &weight,
                    &layer.pattern().map_or_else(|| weight.detect_pattern(), Ok)?,
                )?;
            }
        }
        self.finish_dense()
    }

    /// As [`finish`](Self::finish), but writes the layers that the source holds compressed with their
    /// zeros. With no layer put, that gives an ordinary checkpoint for other tools.
    pub fn finish_dense(mut self) -> Result<usize> {
        let source = self.source.clone();
        for name in source.tensors().into_keys() {
            if self.groups.contains_key(&name) {
                continue;
            }
            let piece = if source.has(&name) {
                let view = source.view(&name)?;
                Piece {
                    name: name.clone(),
                    dtype: view.dtype(),
                    shape: view.shape().to_vec(),
                    bytes: view.data().len(),
                    spooled: None,
                }
            } else {
                let dense = source.tensor(&name, source.stored_dtype(&name)?, &Device::Cpu)?;
                self.spool(
                    name.clone(),
                    dense.dtype().into(),
                    dense.dims().to_vec(),
                    &crate::ops::storage::bytes_in(&dense)?,
                )?
            };
            self.groups.insert(name, Group { pieces: vec![piece], compressed: None });
        }
        self.destination.publish(|folder| {
            self.write_shards(folder)?;
            companions::copy(&source, folder)?;
            write_json(&folder.join(CONFIG_FILE), &self.config()?)
        })?;
        Ok(self.groups.values().map(Group::bytes).sum())
    }

    fn spool(
        &mut self,
        name: String,
        dtype: Dtype,
        shape: Vec<usize>,
        bytes: &[u8],
    ) -> Result<Piece> {
        let start = self.spool.seek(SeekFrom::End(0))?;
        self.spool.write_all(bytes).map_err(at(self.destination.parent()))?;
        Ok(Piece { name, dtype, shape, bytes: bytes.len(), spooled: Some(start) })
    }

    fn write_shards(&self, folder: &Path) -> Result<()> {
        let (mut shards, mut bytes) = (vec![Vec::new()], 0);
        for (name, group) in &self.groups {
            if bytes > 0 && bytes + group.bytes() > self.shard_bytes {
                shards.push(Vec::new());
                bytes = 0;
            }
            bytes += group.bytes();
            shards.last_mut().expect("there is a first shard").push((name.as_str(), group));
        }
        if let [only] = &shards[..] {
            return self.write_shard(&folder.join(SINGLE_FILE), only);
        }
        let mut weight_map = BTreeMap::new();
        for (index, groups) in shards.iter().enumerate() {
            let file = format!("model-{:05}-of-{:05}.safetensors", index + 1, shards.len());
            self.write_shard(&folder.join(&file), groups)?;
            weight_map.extend(
                groups
                    .iter()
                    .flat_map(|(_, group)| &group.pieces)
                    .map(|piece| (&piece.name, file.clone())),
            );
        }
        let total_size: usize = self.groups.values().map(Group::bytes).sum();
        write_json(
            &folder.join(INDEX_FILE),
            &json!({"metadata": {"total_size": total_size}, "weight_map": weight_map}),
        )
    }

    /// The safetensors crate would want every tensor in memory, and writes notes in a random order.
    fn write_shard(&self, path: &Path, groups: &[(&str, &Group)]) -> Result<()> {
        let mut notes = BTreeMap::from([
            ("format".to_string(), "pt".to_string()),
            (VERSION_KEY.into(), VERSION.to_string()),
        ]);
        notes.extend(groups.iter().filter_map(|(name, group)| {
            Some((
                format!("{PATTERN_KEY}{}", name.strip_suffix(".weight")?),
                group.compressed.as_ref()?.pattern.to_string(),
            ))
        }));
        // With the widest types first, every tensor is aligned.
        let mut pieces: Vec<_> = groups.iter().flat_map(|(_, group)| &group.pieces).collect();
        pieces.sort_by_key(|piece| std::cmp::Reverse(piece.dtype.bitsize()));
        let (mut header, mut end) = (json!({"__metadata__": notes}), 0);
        for Piece { name, dtype, shape, bytes, .. } in &pieces {
            ensure!(header.get(name).is_none(), "the tensor {name:?} would be written twice");
            header[name] =
                json!({"dtype": dtype, "shape": shape, "data_offsets": [end, end + bytes]});
            end += bytes;
        }
        let mut header = header.to_string().into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');
        let draft = Draft::write(path, |file| {
            file.write_all(&[&(header.len() as u64).to_le_bytes()[..], &header].concat())?;
            for piece in pieces {
                let Some(start) = piece.spooled else {
                    file.write_all(self.source.view(&piece.name)?.data())?;
                    continue;
                };
                (&self.spool).seek(SeekFrom::Start(start))?;
                std::io::copy(&mut (&self.spool).take(piece.bytes as u64), file)?;
            }
            Ok(())
        });
        draft?.publish()
    }

    /// The source's, with the entry that compressed-tensors looks for.
    fn config(&self) -> Result<Value> {
        let mut config = self.source.config_json()?;
        config.remove("quantization_config");
        let compressed = || self.groups.values().filter_map(|group| group.compressed.as_ref());
        if compressed().next().is_none() {
            return Ok(config.into());
        }
        let is_compressed = |layer: &str| {
            self.groups
                .get(&format!("{layer}.weight"))
                .is_some_and(|group| group.compressed.is_some())
        };
        let layers = self.source.layers()?;
        let names = layers.iter().map(|layer| layer.name()).chain(["lm_head"]);
        let ignore: std::collections::BTreeSet<_> =
            names.filter(|name| !is_compressed(name)).collect();
        if is_compressed("lm_head") {
            config.insert("tie_word_embeddings".into(), false.into());
        }
        let (nnz, elements) = compressed()
            .fold((0, 0), |(nnz, elements), layer| (nnz + layer.nnz, elements + layer.elements));
        let is_two_four =
            compressed().all(|layer| Pattern::n_of_m(2, 4).is_ok_and(|own| own == layer.pattern));
        let sparsity_config = json!({
            "format": "sparse-bitmask",
            "global_sparsity": 1.0 - nnz as f64 / elements as f64,
            "ignore": ignore,
            "registry_requires_subclass": false,
            "sparsity_structure": if is_two_four { "2:4" } else { "unstructured" },
            "targets": ["Linear"],
        });
        let entry = json!({"quant_method": "compressed-tensors", "sparsity_config": sparsity_config, "transform_config": {}, "version": "0.14.0"});
        config.insert("quantization_config".into(), entry);
        Ok(config.into())
    }
}
