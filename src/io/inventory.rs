//! What a checkpoint holds: its tensors under the names that a model asks for, and its layers.

use super::Checkpoint;
use crate::error::{fail, in_layer};
use crate::format::checkpoint::levels::Threshold;
use crate::format::checkpoint::{
    CONFIG_FILE, Form, NEURON_CUTOFFS, as_matrix, check_quantization_config, logical_tensors,
};
use crate::format::matrix_dims;
use crate::{Pattern, SparseMatrix};
use candle_core::{DType, Device, Result};
use std::collections::BTreeMap;

/// A matrix `NAME.weight` of f32, f16 or bf16 in a checkpoint: a linear layer or an embedding. The
/// stacked matrices of a mixture of experts count as one, with all their rows. So does a convolution whose groups have
/// several channels, as `[outputs, kernel positions × inputs]`.
#[derive(Debug, Clone, PartialEq)]
pub struct StoredLayer {
    name: String,
    pub(crate) tensor: String,
    pub(crate) shape: Vec<usize>,
    dtype: DType,
    bytes: usize,
    is_compressed: bool,
    pattern: Option<Pattern>,
    pub(crate) threshold: Option<Threshold>,
    /// Whether it lies as `[inputs, outputs]`.
    pub(crate) is_transposed: bool,
    is_convolution: bool,
}

impl StoredLayer {
    /// Without `.weight`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Rows and columns.
    pub fn dims(&self) -> (usize, usize) {
        if self.is_convolution { matrix_dims(&self.shape) } else { as_matrix(&self.shape) }
    }

    /// The shape of its dense weight, if it is a convolution.
    pub fn kernel_shape(&self) -> Option<&[usize]> {
        self.is_convolution.then_some(&self.shape)
    }

    /// The type of its values in the file.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The bytes of its weight in the file.
    pub fn size_in_bytes(&self) -> usize {
        self.bytes
    }

    /// Whether it is stored without its zeros, or rounded.
    pub fn is_compressed(&self) -> bool {
        self.is_compressed
    }

    /// The pattern that it was pruned to, where the file says so.
    pub fn pattern(&self) -> Option<Pattern> {
        self.pattern
    }

    /// The magnitude up to which it skips its inputs, if it does.
    pub fn input_threshold(&self) -> Option<f32> {
        self.threshold.map(|threshold| threshold.magnitude)
    }
}

impl Checkpoint {
    /// Its layers, with numbers in their names in rising order.
    ///
    /// # Errors
    /// If a compressed layer lacks a part, or the checkpoint is quantised in a way that
    /// `docs/formats.md` does not list.
    pub fn layers(&self) -> Result<Vec<StoredLayer>> {
        let described = self.tensors()?.into_iter().filter_map(|(tensor, form)| {
            let name = tensor.strip_suffix(".weight").unwrap_or(&tensor);
            self.describe(name, &tensor, &form).map_err(in_layer(name)).transpose()
        });
        let mut layers = described.collect::<Result<Vec<_>>>()?;
        // GPT-2's `Conv1D` shares its names with true linear layers, whose attention has more rows than columns.
        if layers
            .iter()
            .any(|layer| layer.name.ends_with("c_attn") && layer.dims().0 < layer.dims().1)
        {
            for layer in &mut layers {
                layer.is_transposed = ["c_attn", "q_attn", "c_proj", "c_fc"]
                    .iter()
                    .any(|end| layer.name.ends_with(end));
            }
        }
        let key = |part: &str| (part.parse::<u64>().ok(), part.to_string());
        layers.sort_by_cached_key(|layer| layer.name.split('.').map(key).collect::<Vec<_>>());
        Ok(layers)
    }

    /// The non-zeros of the layer `name`, in the file's dtype, however they are stored.
    ///
    /// # Errors
    /// If there is no such layer, or it is damaged or not finite.
    pub fn sparse_weight(&self, name: &str, device: &Device) -> Result<SparseMatrix> {
        let load = || {
            let tensor = self.weight_of(name)?;
            let weight = self.read(&tensor)?;
            crate::error::ensure!(
                weight.shape.len() >= 2,
                "a weight of shape {:?}: expected a matrix",
                weight.shape
            );
            let layer = self.describe(name, &tensor, &Form::required(self.files(), &tensor)?)?;
            let weight = if layer.is_some_and(|layer| layer.is_convolution) {
                weight.into_patch_order()?
            } else {
                weight
            };
            weight.into_matrix(self.stored_dtype(&tensor)?, device)
        };
        load().map_err(in_layer(name))
    }

    /// The prefixes of its gated MLPs and layers of experts that skip neurons.
    pub fn skipping_neurons(&self) -> Vec<&str> {
        let starts = self.files().names().filter_map(|name| name.strip_suffix(NEURON_CUTOFFS));
        starts.map(|start| start.trim_end_matches('.')).collect()
    }

    /// The name of a layer's tensor. Stacked experts often have no `.weight`.
    fn weight_of(&self, layer: &str) -> Result<String> {
        Ok(if self.form(layer)?.is_some() { layer.into() } else { format!("{layer}.weight") })
    }

    /// Each tensor under the name that a model asks for.
    pub(crate) fn tensors(&self) -> Result<BTreeMap<String, Form>> {
        check_quantization_config(&self.settings(CONFIG_FILE)?)?;
        let tensors = logical_tensors(self.files(), self.files().names())?;
        let is_there = |layer: &&str| {
            tensors.contains_key(*layer)
                || tensors.contains_key(format!("{layer}.weight").trim_start_matches('.'))
        };
        match self.files().noted_layers().find(|layer| !is_there(layer)) {
            Some(layer) => {
                fail!("the metadata names the layer {layer:?}, whose tensors are missing")
            }
            None => Ok(tensors),
        }
    }

    pub(crate) fn stored_dtype(&self, name: &str) -> Result<DType> {
        match Form::required(self.files(), name)?.header(self.files())?.1 {
            Some(float) => Ok(float.into()),
            None => fail!("{name:?} has another type: expected f32, f16 or bf16"),
        }
    }

    fn describe(&self, name: &str, tensor: &str, form: &Form) -> Result<Option<StoredLayer>> {
        let files = self.files();
        let (shape, Some(float)) = form.header(files)? else { return Ok(None) };
        let is_expert = |part: &str| part.contains("experts") || part.contains("moe");
        let is_stack = shape.len() == 3 && name.split('.').any(is_expert);
        let is_convolution = form.kernel_part(files).is_some()
            || (3..=4).contains(&shape.len()) && !is_stack && name != tensor && shape[1] > 1;
        let is_layer = is_stack
            || is_convolution
            || shape.len() == 2
                && (name != tensor || form.is_compressed() && files.pattern(name).is_some());
        if !is_layer || shape.contains(&0) {
            return Ok(None);
        }
        crate::format::check_dense_dims(as_matrix(&shape))?;
        Ok(Some(StoredLayer {
            name: name.into(),
            tensor: tensor.into(),
            shape,
            dtype: float.into(),
            bytes: form.parts(files)?.iter().map(|part| files.size_of(part)).sum(),
            is_compressed: form.is_compressed(),
            pattern: files.pattern(name),
            is_transposed: false,
            is_convolution,
            threshold: Threshold::read(files, &format!("{name}."))?,
        }))
    }
}
