//! Tensors that wait on the disk until every size is known, and then become safetensors files.

use super::files::{Draft, at, write_json};
use crate::error::ensure;
use crate::format::checkpoint::{INDEX_FILE, Raw, SINGLE_FILE, TensorFiles, Tensors};
use candle_core::Result;
use safetensors::Dtype;
use serde_json::json;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

pub type Notes = BTreeMap<String, String>;

/// Tensors that are never split between shards, and what their shard's metadata says of them.
#[derive(Default)]
pub struct Group {
    pub pieces: Vec<Piece>,
    pub notes: Notes,
}

impl Group {
    pub fn bytes(&self) -> usize {
        self.pieces.iter().map(|piece| piece.bytes).sum()
    }
}

pub struct Piece {
    pub name: String,
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: usize,
    /// Where it starts in the spool, unless it is copied from the source.
    spooled: Option<u64>,
}

impl Piece {
    pub fn copied(source: &TensorFiles, name: &str) -> Result<Self> {
        let (dtype, shape) = source.header(name)?;
        Ok(Self { name: name.into(), dtype, shape, bytes: source.size_of(name), spooled: None })
    }
}

/// A file without a name.
pub struct Spool(File, PathBuf);

impl Spool {
    pub fn new(folder: &Path) -> Result<Self> {
        Ok(Self(tempfile::tempfile_in(folder).map_err(at(folder))?, folder.into()))
    }

    pub fn add(&mut self, name: String, Raw { dtype, shape, bytes }: Raw) -> Result<Piece> {
        let start = self.0.seek(SeekFrom::End(0))?;
        self.0.write_all(&bytes).map_err(at(&self.1))?;
        Ok(Piece { name, dtype, shape, bytes: bytes.len(), spooled: Some(start) })
    }

    /// Writes one file, or shards of at most `shard_bytes` and their index. Each has the `notes`.
    pub fn write_shards(
        &self,
        source: Option<&TensorFiles>,
        groups: &[&Group],
        notes: &Notes,
        shard_bytes: usize,
        folder: &Path,
    ) -> Result<()> {
        let (mut shards, mut bytes) = (vec![Vec::new()], 0);
        for &group in groups {
            if bytes > 0 && bytes + group.bytes() > shard_bytes {
                shards.push(Vec::new());
                bytes = 0;
            }
            bytes += group.bytes();
            shards.last_mut().expect("there is a first shard").push(group);
        }
        if let [only] = &shards[..] {
            return self.write_shard(source, only, notes.clone(), &folder.join(SINGLE_FILE));
        }
        let mut weight_map = BTreeMap::new();
        for (index, groups) in shards.iter().enumerate() {
            let file = format!("model-{:05}-of-{:05}.safetensors", index + 1, shards.len());
            self.write_shard(source, groups, notes.clone(), &folder.join(&file))?;
            let pieces = groups.iter().flat_map(|group| &group.pieces);
            weight_map.extend(pieces.map(|piece| (&piece.name, file.clone())));
        }
        let total_size: usize = groups.iter().map(|group| group.bytes()).sum();
        write_json(
            &folder.join(INDEX_FILE),
            &json!({"metadata": {"total_size": total_size}, "weight_map": weight_map}),
        )
    }

    /// The safetensors crate writes notes in a random order, and cannot report a tensor that fails to be read.
    fn write_shard(
        &self,
        source: Option<&TensorFiles>,
        groups: &[&Group],
        mut notes: Notes,
        path: &Path,
    ) -> Result<()> {
        notes.extend(groups.iter().flat_map(|group| group.notes.clone()));
        // With the widest types first, every tensor is aligned.
        let mut pieces: Vec<_> = groups.iter().flat_map(|group| &group.pieces).collect();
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
                    let source = source.expect("only a source's pieces are copied");
                    file.write_all(&source.read(&piece.name, piece.dtype)?.bytes)?;
                    continue;
                };
                (&self.0).seek(SeekFrom::Start(start))?;
                std::io::copy(&mut (&self.0).take(piece.bytes as u64), file)?;
            }
            Ok(())
        });
        draft?.publish()
    }
}
