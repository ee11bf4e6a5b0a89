//! A model's folder, or one file of tensors.

use super::files::parent_of;
use crate::error::{ensure, in_layer};
use crate::format::checkpoint::{CONFIG_FILE, Form, TensorFiles, Weight};
use crate::format::text::{Settings, read_text};
use candle_core::{DType, Device, Result, Tensor};

use std::path::Path;
use std::sync::Arc;

/// The tensors of a Hugging Face model folder, dense or compressed. They are read as they are asked
/// for, so the files should not change while it is open.
#[derive(Clone)]
pub struct Checkpoint(Arc<TensorFiles>);

impl Checkpoint {
    /// Opens a folder with `model.safetensors`, `pytorch_model.bin` or an index of shards of either
    /// kind, or one such file.
    ///
    /// # Errors
    /// If a file is missing or damaged, or is of a newer format version, or the folder holds an
    /// adapter that is not merged into the weights.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let (path, adapter) = (path.as_ref(), "adapter_config.json");
        ensure!(
            !path.join(adapter).exists(),
            "{path:?} holds {adapter}: expected a model with its adapter merged in"
        );
        Ok(Self(Arc::new(TensorFiles::open(path, Some(super::pickle::index))?)))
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
        Ok(read_text(&self.folder().join(CONFIG_FILE))?)
    }

    /// A JSON file of the folder. It is empty if there is no such file.
    pub(crate) fn settings(&self, name: &str) -> Result<Settings> {
        Ok(Settings::read(&self.folder().join(name))?)
    }

    pub(crate) fn folder(&self) -> &Path {
        self.own_folder().unwrap_or(parent_of(&self.0.path))
    }

    /// The folder, unless a single file was opened.
    pub(crate) fn own_folder(&self) -> Option<&Path> {
        Some(self.0.path.as_path()).filter(|path| path.is_dir())
    }

    /// Whether its files have kept their names since it was opened.
    pub(crate) fn is_still_there(&self) -> bool {
        self.0.paths().all(|path| path.exists())
    }

    pub(crate) fn files(&self) -> &TensorFiles {
        &self.0
    }

    pub(crate) fn form(&self, name: &str) -> Result<Option<Form>> {
        Ok(Form::of(self.files(), name)?)
    }

    pub(crate) fn read(&self, name: &str) -> Result<Weight> {
        let Some(form) = self.form(name)? else {
            crate::error::fail!("{:?} holds no tensor {name:?}", self.0.path)
        };
        Ok(form.read(self.files())?)
    }

    /// With its zeros, however it is stored.
    pub(crate) fn tensor(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        self.read(name).and_then(|weight| weight.into_tensor(dtype, device)).map_err(in_layer(name))
    }
}

impl std::fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Checkpoint({:?}, {} tensors)", self.folder(), self.0.names().len())
    }
}
