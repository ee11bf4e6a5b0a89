//! The safetensors files of a checkpoint, mapped into memory.

use crate::Pattern;
use crate::error::{Result, at, ensure, fail};
use safetensors::tensor::{Metadata, SafeTensors, TensorView};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

pub const SINGLE_FILE: &str = "model.safetensors";
pub const INDEX_FILE: &str = "model.safetensors.index.json";
pub const VERSION_KEY: &str = "candle_sparse.version";
/// A layer's name follows it.
pub const PATTERN_KEY: &str = "candle_sparse.pattern.";
pub const VERSION: u32 = 1;

/// The files must not change while they are open.
pub struct TensorFiles {
    /// What was opened.
    pub path: PathBuf,
    files: Vec<File>,
    file_of: BTreeMap<String, usize>,
}

struct File {
    path: PathBuf,
    bytes: memmap2::Mmap,
    data_start: usize,
    header: Metadata,
}

impl File {
    fn open(path: &Path) -> Result<Self> {
        let file = std::fs::File::open(path).map_err(at(path))?;
        // SAFETY: whoever opens a checkpoint is told that its files must stay as they are.
        let bytes = unsafe { memmap2::Mmap::map(&file) }.map_err(at(path))?;
        ensure!(
            !bytes.starts_with(b"version https://git-lfs"),
            "{path:?} is a Git LFS pointer: expected the weights. Run `git lfs pull`"
        );
        // The parser's errors quote the file.
        let escaped = |error: safetensors::SafeTensorError| {
            at(path)(error.to_string().escape_debug().to_string())
        };
        let (header_bytes, header) = SafeTensors::read_metadata(&bytes).map_err(escaped)?;
        if let Some(version) = header.metadata().as_ref().and_then(|notes| notes.get(VERSION_KEY)) {
            ensure!(
                version.parse().is_ok_and(|version: u32| (1..=VERSION).contains(&version)),
                "{path:?} has format version {version:?}: expected {VERSION}. Update candle-sparse"
            );
        }
        Ok(Self { path: path.into(), bytes, data_start: size_of::<u64>() + header_bytes, header })
    }
}

#[derive(serde::Deserialize)]
struct Index {
    weight_map: BTreeMap<String, PathBuf>,
}

fn weight_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let index = folder.join(INDEX_FILE);
    // As in transformers, which leaves an old index behind when it saves a single file.
    if folder.join(SINGLE_FILE).exists() || !index.exists() {
        return Ok(vec![folder.join(SINGLE_FILE)]);
    }
    let text = std::fs::read_to_string(&index).map_err(at(&index))?;
    let Index { weight_map } =
        serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(at(&index))?;
    let names: BTreeSet<_> = weight_map.into_values().collect();
    let inside =
        |name: &PathBuf| name.components().all(|part| matches!(part, Component::Normal(_)));
    if let Some(name) = names.iter().find(|name| !inside(name)) {
        fail!("{index:?} names the shard {name:?}: expected a file inside the model's folder");
    }
    Ok(names.iter().map(|name| folder.join(name)).collect())
}

impl TensorFiles {
    /// Opens a folder with `model.safetensors` or an index of shards, or one safetensors file.
    pub fn open(path: &Path) -> Result<Self> {
        let paths = if path.is_dir() { weight_files(path)? } else { vec![path.to_path_buf()] };
        let files = paths.iter().map(|path| File::open(path)).collect::<Result<Vec<_>>>()?;
        let mut file_of = BTreeMap::new();
        for (index, file) in files.iter().enumerate() {
            for name in file.header.offset_keys() {
                let earlier = file_of.insert(name.clone(), index);
                ensure!(earlier.is_none(), "{path:?} holds the tensor {name:?} in two shards");
            }
        }
        Ok(Self { path: path.into(), files, file_of })
    }

    /// The bytes of all tensors.
    pub fn size_in_bytes(&self) -> usize {
        self.files.iter().map(|file| file.bytes.len() - file.data_start).sum()
    }

    /// What was opened, and the files of its tensors.
    pub fn paths(&self) -> Vec<PathBuf> {
        self.files.iter().map(|file| &file.path).chain([&self.path]).cloned().collect()
    }

    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.file_of.keys().map(String::as_str)
    }

    pub fn has(&self, name: &str) -> bool {
        self.file_of.contains_key(name)
    }

    /// What the layer was pruned to, if its file says.
    pub fn pattern(&self, layer: &str) -> Option<Pattern> {
        let key = format!("{PATTERN_KEY}{layer}");
        self.files.iter().find_map(|file| file.header.metadata().as_ref()?.get(&key))?.parse().ok()
    }

    pub fn view(&self, name: &str) -> Result<TensorView<'_>> {
        let file = self.file_of.get(name).map(|&index| &self.files[index]);
        let Some((file, info)) = file.and_then(|file| Some((file, file.header.info(name)?))) else {
            fail!("{:?} holds no tensor {name:?}", self.path);
        };
        let data = &file.bytes[file.data_start..][info.data_offsets.0..info.data_offsets.1];
        TensorView::new(info.dtype, info.shape.clone(), data).map_err(at(&file.path))
    }
}
