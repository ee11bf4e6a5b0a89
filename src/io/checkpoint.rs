//! A folder of safetensors files, mapped into memory.

use super::files::{at, parent_of, read_json, read_text};
use crate::error::{ensure, fail};
use crate::nn::request::{PATTERN, STORED_DTYPE, requesting};
use crate::nn::stored::{Form, Parts};
use candle_core::safetensors::Load;
use candle_core::{DType, Device, Result, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use safetensors::tensor::{Metadata, SafeTensors, TensorView};
use serde_json::{Map, Value};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

pub(super) const CONFIG_FILE: &str = "config.json";
pub(super) const SINGLE_FILE: &str = "model.safetensors";
pub(super) const INDEX_FILE: &str = "model.safetensors.index.json";
pub(super) const VERSION_KEY: &str = "candle_sparse.version";
/// A layer's name follows it.
pub(super) const PATTERN_KEY: &str = "candle_sparse.pattern.";
pub(super) const VERSION: u32 = 1;
/// A dense weight with this share of zeros is smaller and faster packed.
const LEAST_ZEROS: f64 = 0.25;

/// The tensors of a Hugging Face model folder, dense or compressed. They are read as they are asked
/// for, and the files must not change while it is open.
#[derive(Clone)]
pub struct Checkpoint(Arc<Files>);

struct Files {
    /// What was opened.
    path: PathBuf,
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
        // SAFETY: the type's documentation asks that the file stays as it is.
        let bytes = unsafe { memmap2::Mmap::map(&file) }.map_err(at(path))?;
        let (header_bytes, header) = SafeTensors::read_metadata(&bytes).map_err(at(path))?;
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
    if !index.exists() {
        return Ok(vec![folder.join(SINGLE_FILE)]);
    }
    let names: BTreeSet<_> = read_json::<Index>(&index)?.weight_map.into_values().collect();
    let inside =
        |name: &PathBuf| name.components().all(|part| matches!(part, Component::Normal(_)));
    if let Some(name) = names.iter().find(|name| !inside(name)) {
        fail!("{index:?} names the shard {name:?}: expected a file inside the model's folder");
    }
    Ok(names.iter().map(|name| folder.join(name)).collect())
}

impl Checkpoint {
    /// Opens a folder with `model.safetensors` or an index of shards, or one safetensors file.
    ///
    /// # Errors
    /// If a file is missing or damaged, or is of a newer format version.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let paths = if path.is_dir() { weight_files(path)? } else { vec![path.to_path_buf()] };
        let files = paths.iter().map(|path| File::open(path)).collect::<Result<Vec<_>>>()?;
        let mut file_of = BTreeMap::new();
        for (index, file) in files.iter().enumerate() {
            for name in file.header.offset_keys() {
                let earlier = file_of.insert(name.clone(), index);
                ensure!(earlier.is_none(), "{path:?} holds the tensor {name:?} in two shards");
            }
        }
        Ok(Self(Arc::new(Files { path: path.into(), files, file_of })))
    }

    /// The bytes of all its tensors.
    pub fn size_in_bytes(&self) -> usize {
        self.0.files.iter().map(|file| file.bytes.len() - file.data_start).sum()
    }

    /// The text of the folder's `config.json`.
    pub fn config(&self) -> Result<String> {
        read_text(&self.folder().join(CONFIG_FILE))
    }

    /// The same, parsed. It is empty if there is no such file.
    pub(crate) fn config_json(&self) -> Result<Map<String, Value>> {
        let path = self.folder().join(CONFIG_FILE);
        if path.exists() { read_json(&path) } else { Ok(Map::new()) }
    }

    /// Serves the tensors to a model. Through [`nn`](crate::nn), compressed layers load packed, and
    /// so do dense ones of which a quarter or more is zero. Other code gets every tensor dense.
    pub fn var_builder(&self, dtype: DType, device: &Device) -> VarBuilder<'static> {
        let checkpoint = self.clone();
        let pattern_of = move |layer: &str| {
            is_mostly_pruned(&checkpoint.view(&format!("{layer}.weight")).ok()?).then(|| "0".into())
        };
        requesting(self.builder(false, dtype, device), PATTERN, pattern_of)
    }

    /// Serves every tensor with its zeros, to [`nn`](crate::nn) too.
    pub fn dense_var_builder(&self, dtype: DType, device: &Device) -> VarBuilder<'static> {
        self.builder(true, dtype, device)
    }

    fn builder(&self, hides_forms: bool, dtype: DType, device: &Device) -> VarBuilder<'static> {
        let (backend, checkpoint) =
            (Backend { checkpoint: self.clone(), hides_forms }, self.clone());
        let dtype_of = move |layer: &str| {
            Some(checkpoint.stored_dtype(&format!("{layer}.weight")).ok()?.as_str().into())
        };
        requesting(
            VarBuilder::from_backend(Box::new(backend), dtype, device.clone()),
            STORED_DTYPE,
            dtype_of,
        )
    }

    fn folder(&self) -> &Path {
        self.own_folder().unwrap_or(parent_of(&self.0.path))
    }

    /// The folder, unless a single file was opened.
    pub(super) fn own_folder(&self) -> Option<&Path> {
        Some(self.0.path.as_path()).filter(|path| path.is_dir())
    }

    /// What was opened, and the files of its tensors.
    pub(super) fn paths(&self) -> Vec<PathBuf> {
        self.0.files.iter().map(|file| &file.path).chain([&self.0.path]).cloned().collect()
    }

    pub(super) fn stored_names(&self) -> impl Iterator<Item = &str> {
        self.0.file_of.keys().map(String::as_str)
    }

    pub(super) fn note(&self, key: &str) -> Option<&String> {
        self.0.files.iter().find_map(|file| file.header.metadata().as_ref()?.get(key))
    }

    pub(crate) fn view(&self, name: &str) -> Result<TensorView<'_>> {
        let file = self.0.file_of.get(name).map(|&index| &self.0.files[index]);
        let Some((file, info)) = file.and_then(|file| Some((file, file.header.info(name)?))) else {
            fail!("{:?} holds no tensor {name:?}", self.0.path);
        };
        let data = &file.bytes[file.data_start..][info.data_offsets.0..info.data_offsets.1];
        Ok(TensorView::new(info.dtype, info.shape.clone(), data)?)
    }

    pub(crate) fn form(&self, name: &str) -> Option<Form> {
        Form::of(name, |name| self.has(name))
    }

    /// With its zeros, however it is stored.
    pub(crate) fn tensor(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        match self.form(name) {
            Some(form) => {
                self.expanded(name, &form, dtype, device).map_err(crate::nn::in_layer(name))
            }
            None => self.view(name)?.load(device)?.to_dtype(dtype),
        }
    }
}

/// Judges by a sample, so that loading a dense model does not read it twice.
fn is_mostly_pruned(view: &TensorView) -> bool {
    const SAMPLES: u64 = 4096;
    let size = view.dtype().bitsize() / 8;
    let count = (view.data().len() / size.max(1)) as u64;
    let is_zero = |sample: &u64| {
        // A multiplicative hash falls in step with no pattern.
        let at = (sample.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 16) % count;
        let (sign, rest) =
            view.data()[at as usize * size..][..size].split_last().unwrap_or((&1, &[]));
        sign & 0x7f == 0 && rest.iter().all(|&byte| byte == 0)
    };
    count > 0 && (0..SAMPLES).filter(is_zero).count() as f64 >= LEAST_ZEROS * SAMPLES as f64
}

impl Parts for Checkpoint {
    fn has(&self, name: &str) -> bool {
        self.0.file_of.contains_key(name)
    }

    fn part(&self, name: &str, dtype: DType) -> Result<Tensor> {
        self.view(name)?.load(&Device::Cpu)?.to_dtype(dtype)
    }
}

impl std::fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Checkpoint({:?}, {} tensors)", self.folder(), self.0.file_of.len())
    }
}

struct Backend {
    checkpoint: Checkpoint,
    hides_forms: bool,
}

impl SimpleBackend for Backend {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        _: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let tensor = self.checkpoint.tensor(name, dtype, device)?;
        ensure!(
            tensor.shape() == &shape,
            "{name:?} has shape {:?}: expected {shape:?}",
            tensor.dims()
        );
        Ok(tensor)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        self.checkpoint.tensor(name, dtype, device)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.checkpoint.has(name) || self.hides_forms && self.checkpoint.form(name).is_some()
    }
}
