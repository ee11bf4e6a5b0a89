//! A checkpoint that is being written, whatever its tensors come from.

use super::destination::Destination;
use super::files::write_json;
use super::output_config::{self, Compressed};
use super::spool::{Group, Notes, Piece, Spool};
use super::{Checkpoint, side_files};
use crate::Pattern;
use crate::element::Float;
use crate::error::ensure;
use crate::format::checkpoint::levels::{self, THRESHOLD, Threshold};
use crate::format::checkpoint::{
    CONFIG_FILE, FILES_KEY, HEADS_KEY, KERNEL_SHAPE, PATTERN_KEY, Raw, STACK, TIED, VERSION_KEY,
    is_shortcut,
};
use crate::format::{Bitmask, Stored};
use crate::precision::Bits;
use candle_core::Result;
use safetensors::Dtype;
use std::collections::BTreeMap;
use std::path::Path;

pub(crate) struct Output {
    /// Its config and its other files go along.
    source: Option<Checkpoint>,
    pub(super) destination: Destination,
    spool: Spool,
    /// By the name that a model asks for.
    groups: BTreeMap<String, Group>,
    /// By the layer's name.
    pub(super) compressed: BTreeMap<String, Compressed>,
    pub(super) shard_bytes: usize,
}

impl Output {
    pub fn new(folder: &Path, replace: bool, source: Option<&Checkpoint>) -> Result<Self> {
        let destination = Destination::new(folder, replace, source)?;
        Ok(Self {
            source: source.cloned(),
            spool: Spool::new(destination.parent())?,
            destination,
            groups: BTreeMap::new(),
            compressed: BTreeMap::new(),
            // A model's own code opens one file by its name.
            shard_bytes: usize::MAX,
        })
    }

    pub(super) fn has(&self, tensor: &str) -> bool {
        self.groups.contains_key(tensor)
    }

    /// Stores the layer `name`, whose weight a model asks for as `tensor`, and returns its bytes. A convolution has
    /// the shape of its `kernel` too.
    pub fn put(
        &mut self,
        (name, tensor): (&str, String),
        (shape, kernel): (&[usize], Option<&[usize]>),
        (weight, float): (Stored, Float),
        pattern: &Pattern,
    ) -> Result<usize> {
        let (nnz, is_fp8) =
            (weight.nnz(), matches!(&weight, Stored::Levels(own) if own.bits() == Bits::Fp8));
        let mut parts = match weight {
            Stored::Levels(matrix) => levels::parts_of(&matrix, float, shape),
            Stored::Exact(matrix) => bitmask_parts(&matrix.into_bitmask()?, float, shape),
        };
        parts.extend(kernel.map(|sizes| (KERNEL_SHAPE, Raw::of_sizes(sizes.iter().copied()))));
        let start = tensor
            .strip_suffix("weight")
            .filter(|_| tensor != name)
            .map_or(format!("{name}.{STACK}."), Into::into);
        let pieces =
            parts.into_iter().map(|(part, raw)| self.spool.add(format!("{start}{part}"), raw));
        let notes = [(format!("{PATTERN_KEY}{name}"), pattern.to_string())].into();
        let group = Group { pieces: pieces.collect::<Result<_>>()?, notes };
        let (bytes, elements) = (group.bytes(), shape.iter().product());
        self.groups.insert(tensor, group);
        self.compressed
            .insert(name.into(), Compressed { is_fp8, pattern: *pattern, elements, nnz });
        Ok(bytes)
    }

    pub fn put_threshold(&mut self, name: &str, threshold: f32, share: f64) -> Result<()> {
        ensure!(
            (0.0..=f32::MAX).contains(&threshold) && (0.0..=1.0).contains(&share),
            "a threshold of {threshold} for a share of {share}: expected a finite one from 0, and 0 to 1"
        );
        self.add(
            format!("{name}.{THRESHOLD}"),
            Threshold { magnitude: threshold, share: share as f32 }.to_raw(),
        )
    }

    pub fn add(&mut self, name: String, raw: Raw) -> Result<()> {
        let piece = self.spool.add(name, raw)?;
        self.add_piece(piece);
        Ok(())
    }

    pub(super) fn add_piece(&mut self, piece: Piece) {
        self.groups.insert(piece.name.clone(), Group { pieces: vec![piece], ..Group::default() });
    }

    /// Gives the folder its name, and returns the bytes of all tensors. `layers` names every layer.
    pub fn finish(mut self, layers: &[&str]) -> Result<usize> {
        let skips = |name: &String| self.has(&format!("{name}.{THRESHOLD}"));
        if let Some((name, _)) =
            self.compressed.iter().find(|(name, own)| own.is_fp8 && skips(name))
        {
            crate::error::fail!(
                "layer {name:?} is fp8 and skips inputs: expected exact, int8 or int4"
            );
        }
        let version_of = |piece: &Piece| match piece.name.rsplit('.').next() {
            Some(levels::INPUT_SCALES | KERNEL_SHAPE) if !self.has(&piece.name) => 3,
            _ if piece.name.rsplit('.').nth(1) == Some(TIED) || is_shortcut(&piece.name) => 3,
            Some("rounding" | THRESHOLD) => 2,
            _ => 1,
        };
        let pieces = self.groups.values().flat_map(|group| &group.pieces);
        let lacks_heads = self.destination.config.as_ref().is_some_and(|own| own.is_set(HEADS_KEY));
        let version = if lacks_heads { 3 } else { pieces.map(version_of).max().unwrap_or(1) };
        if version > 1 {
            self.add(VERSION_KEY.into(), Raw::of_sizes([version]))?;
        }
        let config = self.destination.config.clone();
        let config = config
            .map(|config| output_config::updated(config.values, layers, &self.compressed, version));
        let groups: Vec<_> = self.groups.values().collect();
        self.destination.publish(|folder| {
            let mut checksums = side_files::copy(&self.destination.side_files, folder)?;
            if let Some(config) = &config {
                let path = folder.join(CONFIG_FILE);
                write_json(&path, config)?;
                checksums.insert(CONFIG_FILE.into(), side_files::checksum(&path)?);
            }
            let mut notes = Notes::from([
                ("format".into(), "pt".into()),
                (VERSION_KEY.into(), version.to_string()),
            ]);
            if !checksums.is_empty() {
                notes.insert(FILES_KEY.into(), serde_json::json!(checksums).to_string());
            }
            let files = self.source.as_ref().map(Checkpoint::files);
            self.spool.write_shards(files, &groups, &notes, self.shard_bytes, folder)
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
