//! The files of a checkpoint's tensors. Each tensor is read when it is asked for, and not mapped:
//! a mapping is undefined behaviour once another program changes the file.

use super::raw::{Raw, Tensors};
use crate::Pattern;
use crate::error::{Result, at, ensure, fail, reserved};
use crate::format::text::{Settings, read_text};
use crate::lock::locked;
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Component, Path, PathBuf};
use std::sync::Mutex;

pub const CONFIG_FILE: &str = "config.json";
pub const SINGLE_FILE: &str = "model.safetensors";
pub const INDEX_FILE: &str = "model.safetensors.index.json";
/// In the order in which transformers looks for them. It leaves an old index behind when it saves a
/// single file.
pub const WEIGHT_FILES: [&str; 4] =
    [SINGLE_FILE, INDEX_FILE, "pytorch_model.bin", "pytorch_model.bin.index.json"];
/// In a config, the file that transformers reads in place of those.
pub const WEIGHTS_KEY: &str = "transformers_weights";
/// In `config.json`, for each block: which of the groups of heads that share their keys are left.
pub const HEADS_KEY: &str = "candle_sparse_kept_heads";
pub const VERSION_KEY: &str = "candle_sparse.version";
/// A layer's name follows it.
pub const PATTERN_KEY: &str = "candle_sparse.pattern.";
/// The other files that were written beside the tensors, each with its checksum.
pub const FILES_KEY: &str = "candle_sparse.files";
const NEWEST_VERSION: u32 = 3;
/// As in the safetensors crate.
const LONGEST_HEADER: u64 = 100_000_000;

pub(super) fn check_version(version: &str) -> Result<()> {
    ensure!(
        version.parse().is_ok_and(|version: u32| (1..=NEWEST_VERSION).contains(&version)),
        "format version {version:?}: expected at most {NEWEST_VERSION}. Update candle-sparse"
    );
    Ok(())
}

/// Where a tensor lies in its file, which holds all of it.
pub struct Entry {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Range<u64>,
    /// In elements, unless it is row-major.
    pub strides: Option<Vec<usize>>,
}

/// Lists the tensors of a PyTorch pickle, which takes a framework.
pub type PickleIndex = fn(&File) -> Result<Vec<(String, Entry)>>;

pub struct TensorFiles {
    /// What was opened.
    pub path: PathBuf,
    files: Vec<(PathBuf, Mutex<File>)>,
    entries: BTreeMap<String, (usize, Entry)>,
    notes: BTreeMap<String, String>,
    scale_blocks: Vec<[usize; 2]>,
}

fn inside_folder(name: &str) -> Result<String> {
    let is_inside = Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
    ensure!(is_inside, "it names the weights {name:?}: expected a file inside the model's folder");
    Ok(name.into())
}

/// The files that an index names.
pub fn shards_in(index: &Path) -> Result<BTreeSet<String>> {
    let json = Settings::parse(&read_text(index)?, format!("{index:?}"))?;
    let names = json["weight_map"]
        .as_object()
        .and_then(|map| map.values().map(Value::as_str).collect::<Option<Vec<_>>>());
    let Some(names) = names else {
        fail!("{index:?}: expected a weight_map from tensors to files")
    };
    names.into_iter().map(inside_folder).collect::<Result<_>>().map_err(at(index))
}

fn weight_files(folder: &Path, config: &Settings) -> Result<Vec<PathBuf>> {
    let named = config[WEIGHTS_KEY].as_str();
    let name = match named
        .filter(|name| name.ends_with(".safetensors") || name.ends_with(".index.json"))
    {
        Some(name) => inside_folder(name).map_err(|error| config.error(error))?,
        None => WEIGHT_FILES
            .into_iter()
            .find(|name| folder.join(name).exists())
            .unwrap_or(SINGLE_FILE)
            .into(),
    };
    let names =
        if name.ends_with(".index.json") { shards_in(&folder.join(name))? } else { [name].into() };
    Ok(names.iter().map(|name| folder.join(name)).collect())
}

fn read_range(mut file: &File, bytes: Range<u64>) -> Result<Vec<u8>> {
    let (size, failed) =
        (bytes.end - bytes.start, |error: std::io::Error| crate::Error::new(error.to_string()));
    let mut data = reserved(size as usize)?;
    file.seek(SeekFrom::Start(bytes.start)).map_err(failed)?;
    file.take(size).read_to_end(&mut data).map_err(failed)?;
    ensure!(data.len() as u64 == size, "the file ends early: expected {} bytes or more", bytes.end);
    Ok(data)
}

type Listing = (Vec<(String, Entry)>, BTreeMap<String, String>);

fn list_safetensors(file: &File, size: u64) -> Result<Listing> {
    let length = bytemuck::pod_read_unaligned::<u64>(&read_range(file, 0..8)?);
    ensure!(
        length <= LONGEST_HEADER.min(size),
        "a header of {length} bytes: expected a safetensors file"
    );
    let start = 8 + length;
    let header: Metadata = match serde_json::from_slice(&read_range(file, 8..start)?) {
        Ok(header) => header,
        // The parser's errors quote the file.
        Err(error) => fail!("{}", error.to_string().escape_debug()),
    };
    let notes: BTreeMap<_, _> = header.metadata().clone().into_iter().flatten().collect();
    notes.get(VERSION_KEY).map_or(Ok(()), |version| check_version(version))?;
    let expected = start.saturating_add(header.data_len() as u64);
    ensure!(size == expected, "{size} bytes: expected {expected}, as its header says");
    let entries = header.tensors().into_iter().map(|(name, info)| {
        let bytes = start + info.data_offsets.0 as u64..start + info.data_offsets.1 as u64;
        (name, Entry { dtype: info.dtype, shape: info.shape.clone(), bytes, strides: None })
    });
    Ok((entries.collect(), notes))
}

fn list(file: &File, path: &Path, pickles: Option<PickleIndex>) -> Result<Listing> {
    let size = file.metadata().map_err(|error| crate::Error::new(error.to_string()))?.len();
    ensure!(
        !read_range(file, 0..size.min(64))?.starts_with(b"version https://git-lfs"),
        "a Git LFS pointer: expected the weights. Run `git lfs pull`"
    );
    let is_pickle = ["bin", "pt", "pth"]
        .iter()
        .any(|ending| path.extension().is_some_and(|own| own.eq_ignore_ascii_case(ending)));
    match pickles {
        _ if !is_pickle => list_safetensors(file, size),
        Some(index) => Ok((index(file)?, BTreeMap::new())),
        None => {
            fail!("a PyTorch pickle: expected safetensors, which `candle-sparse convert` writes")
        }
    }
}

impl TensorFiles {
    /// Opens a model's folder, or one file of tensors.
    pub fn open(path: &Path, pickles: Option<PickleIndex>) -> Result<Self> {
        // A config that is damaged gets its error from whoever needs the rest of it.
        let folder = if path.is_dir() { path } else { path.parent().unwrap_or(path) };
        let config = Settings::read(&folder.join(CONFIG_FILE)).unwrap_or_default();
        let paths =
            if path.is_dir() { weight_files(path, &config)? } else { vec![path.to_path_buf()] };
        let mut all = Self {
            path: path.into(),
            files: Vec::new(),
            entries: BTreeMap::new(),
            notes: BTreeMap::new(),
            scale_blocks: super::scaled::blocks_in(&config),
        };
        for (index, own) in paths.into_iter().enumerate() {
            let file = File::open(&own).map_err(at(&own))?;
            let (entries, notes) = list(&file, &own, pickles).map_err(at(&own))?;
            for (name, entry) in entries {
                ensure!(!all.has(&name), "{path:?} holds the tensor {name:?} twice");
                all.entries.insert(name, (index, entry));
            }
            all.notes.extend(notes);
            all.files.push((own, Mutex::new(file)));
        }
        Ok(all)
    }

    /// The bytes of all tensors.
    pub fn size_in_bytes(&self) -> usize {
        self.names().map(|name| self.size_of(name)).sum()
    }

    /// The bytes of one, or 0 if there is none.
    pub fn size_of(&self, name: &str) -> usize {
        let size =
            |entry: &Entry| entry.shape.iter().product::<usize>() * entry.dtype.bitsize() / 8;
        self.entries.get(name).map_or(0, |(_, entry)| size(entry))
    }

    /// The files of its tensors.
    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.files.iter().map(|file| &file.0)
    }

    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> + Clone {
        self.entries.keys().map(String::as_str)
    }

    /// The layers that the files' metadata names as compressed.
    pub fn noted_layers(&self) -> impl Iterator<Item = &str> {
        self.notes.keys().filter_map(|key| key.strip_prefix(PATTERN_KEY))
    }

    /// From the files' metadata.
    pub fn note(&self, key: &str) -> Option<&str> {
        self.notes.get(key).map(String::as_str)
    }

    /// What the layer was pruned to, if its file says.
    pub fn pattern(&self, layer: &str) -> Option<Pattern> {
        self.note(&format!("{PATTERN_KEY}{layer}"))?.parse().ok()
    }

    fn entry(&self, name: &str) -> Result<&(usize, Entry)> {
        self.entries.get(name).map_or_else(|| fail!("{:?} holds no tensor {name:?}", self.path), Ok)
    }

    fn read_in(&self, file: usize, bytes: Range<u64>) -> Result<Vec<u8>> {
        let (path, file) = &self.files[file];
        read_range(&locked(file), bytes).map_err(at(path))
    }
}

impl Tensors for TensorFiles {
    fn has(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    fn scale_blocks(&self) -> &[[usize; 2]] {
        &self.scale_blocks
    }

    fn header(&self, name: &str) -> Result<(Dtype, Vec<usize>)> {
        self.entry(name).map(|(_, entry)| (entry.dtype, entry.shape.clone()))
    }

    fn read(&self, name: &str, _: Dtype) -> Result<Raw> {
        let shape = self.header(name)?.1;
        self.read_spans(name, std::slice::from_ref(&(0..shape.iter().product())))
            .map(|raw| Raw { shape, ..raw })
    }

    fn read_spans(&self, name: &str, spans: &[Range<usize>]) -> Result<Raw> {
        let (file, Entry { dtype, shape, bytes, strides }) = self.entry(name)?;
        let offset = |element: usize| element * dtype.bitsize() / 8;
        let bytes = match strides {
            None => {
                let mut all = Vec::new();
                for run in spans.chunk_by(|before, after| before.end == after.start) {
                    let [start, end] = [run[0].start, run[run.len() - 1].end]
                        .map(|at| bytes.start + offset(at) as u64);
                    let part = self.read_in(*file, start..end)?;
                    if all.is_empty() { all = part } else { all.extend(part) }
                }
                all
            }
            Some(strides) => {
                let stored = self.read_in(*file, bytes.clone())?;
                let step = |(rest, sum): (usize, usize), (size, stride): (&usize, &usize)| {
                    (rest / size, sum + rest % size * stride)
                };
                let stored_at = |at: usize| shape.iter().zip(strides).rev().fold((at, 0), step).1;
                spans
                    .iter()
                    .cloned()
                    .flatten()
                    .flat_map(|at| &stored[offset(stored_at(at))..][..offset(1)])
                    .copied()
                    .collect()
            }
        };
        Ok(Raw { dtype: *dtype, shape: vec![spans.iter().map(Range::len).sum()], bytes })
    }
}
