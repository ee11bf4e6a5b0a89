//! A folder of safetensors files, mapped into memory.

use super::files::{parent_of, read_json, read_text};
use crate::error::ensure;
use crate::format::TensorFiles;
use crate::nn::request::{PATTERN, STORED_DTYPE, requesting};
use crate::nn::stored::{Form, Parts};
use candle_core::safetensors::Load;
use candle_core::{DType, Device, Result, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use safetensors::tensor::TensorView;
use serde_json::{Map, Value};
use std::path::Path;
use std::sync::Arc;

pub(super) const CONFIG_FILE: &str = "config.json";
/// A dense weight with this share of zeros is smaller and faster packed. It is judged on a sample,
/// in which a layer that is pruned by a quarter must not fall short.
const LEAST_ZEROS: f64 = 0.22;

/// The tensors of a Hugging Face model folder, dense or compressed. They are read as they are asked
/// for, and the files must not change while it is open.
#[derive(Clone)]
pub struct Checkpoint(Arc<TensorFiles>);

impl Checkpoint {
    /// Opens a folder with `model.safetensors` or an index of shards, or one safetensors file.
    ///
    /// # Errors
    /// If a file is missing or damaged, or is of a newer format version.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self(Arc::new(TensorFiles::open(path.as_ref())?)))
    }

    /// The bytes of all its tensors.
    pub fn size_in_bytes(&self) -> usize {
        self.0.size_in_bytes()
    }

    /// The text of the folder's `config.json`.
    ///
    /// # Errors
    /// If there is none, or it is not UTF-8.
    pub fn config(&self) -> Result<String> {
        read_text(&self.folder().join(CONFIG_FILE))
    }

    /// The same, parsed. It is empty if there is no such file.
    pub(crate) fn config_json(&self) -> Result<Map<String, Value>> {
        let path = self.folder().join(CONFIG_FILE);
        if path.exists() { read_json(&path) } else { Ok(Map::new()) }
    }

    /// Serves the tensors to a model. Through [`nn`](crate::nn), compressed layers load packed, and
    /// so do dense ones of which about a quarter or more is zero. Other code gets every tensor dense.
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

    pub(super) fn files(&self) -> &TensorFiles {
        &self.0
    }

    pub(crate) fn view(&self, name: &str) -> Result<TensorView<'_>> {
        Ok(self.0.view(name)?)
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

pub fn refuse_quantised(config: &Value) -> Result<()> {
    let entry = &config["quantization_config"];
    let has_groups = entry["config_groups"].as_object().is_some_and(|groups| !groups.is_empty());
    if !entry.is_null() && (entry["sparsity_config"].is_null() || has_groups) {
        let method = &entry["quant_method"];
        crate::error::fail!(
            "a checkpoint quantised by {method}: expected f32, f16 or bf16, dense or sparse-bitmask"
        );
    }
    Ok(())
}

impl Parts for Checkpoint {
    fn has(&self, name: &str) -> bool {
        self.0.has(name)
    }

    fn part(&self, name: &str, dtype: DType) -> Result<Tensor> {
        self.view(name)?.load(&Device::Cpu)?.to_dtype(dtype)
    }
}

impl std::fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Checkpoint({:?}, {} tensors)", self.folder(), self.0.names().len())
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
