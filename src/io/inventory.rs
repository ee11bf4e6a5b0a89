//! What a checkpoint holds: its tensors under the names that a model asks for, and its layers.

use super::Checkpoint;
use crate::error::fail;
use crate::nn::in_layer;
use crate::nn::stored::{BITMASK_PARTS, Form, Parts};
use crate::{Pattern, SparseMatrix};
use candle_core::{DType, Device, Result};
use std::collections::{BTreeMap, BTreeSet};

/// A matrix `NAME.weight` of f32, f16 or bf16 in a checkpoint: a linear layer or an embedding.
#[derive(Debug, Clone, PartialEq)]
pub struct StoredLayer {
    name: String,
    dims: (usize, usize),
    dtype: DType,
    bytes: usize,
    is_compressed: bool,
    pattern: Option<Pattern>,
}

impl StoredLayer {
    /// Without `.weight`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Rows and columns.
    pub fn dims(&self) -> (usize, usize) {
        self.dims
    }

    /// The type of its values in the file.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The bytes of its weight in the file.
    pub fn size_in_bytes(&self) -> usize {
        self.bytes
    }

    /// Whether it is stored as a bitmask and non-zeros.
    pub fn is_compressed(&self) -> bool {
        self.is_compressed
    }

    /// The pattern that it was pruned to, where the file says so.
    pub fn pattern(&self) -> Option<Pattern> {
        self.pattern
    }
}

impl Checkpoint {
    /// Its layers, with numbers in their names in rising order.
    ///
    /// # Errors
    /// If a compressed layer lacks a part.
    pub fn layers(&self) -> Result<Vec<StoredLayer>> {
        let tensors = self.tensors();
        let names =
            tensors.iter().filter_map(|(name, parts)| Some((name.strip_suffix(".weight")?, parts)));
        let described = names.filter_map(|(name, parts)| {
            self.describe(name, parts).map_err(in_layer(name)).transpose()
        });
        let mut layers = described.collect::<Result<Vec<_>>>()?;
        let key = |part: &str| (part.parse::<u64>().ok(), part.to_string());
        layers.sort_by_cached_key(|layer| layer.name.split('.').map(key).collect::<Vec<_>>());
        Ok(layers)
    }

    /// The non-zeros of the layer `name`, in the file's dtype, however they are stored.
    ///
    /// # Errors
    /// If there is no such layer, or it is damaged or not finite.
    pub fn sparse_weight(&self, name: &str, device: &Device) -> Result<SparseMatrix> {
        let weight = format!("{name}.weight");
        let load = || match (self.form(&weight), self.stored_dtype(&weight)?) {
            (Some(form), dtype) => {
                SparseMatrix::from_host(self.matrix(&weight, &form)?.1, dtype, device)
            }
            (None, dtype) => SparseMatrix::from_dense(&self.tensor(&weight, dtype, device)?),
        };
        load().map_err(in_layer(name))
    }

    /// Each tensor's name, with those of the tensors that store it.
    pub(crate) fn tensors(&self) -> BTreeMap<String, Vec<String>> {
        let mut tensors = BTreeMap::new();
        for stored in self.files().names() {
            let (name, parts) = if let Some(start) = stored.strip_suffix(".bitmask") {
                let is_whole = start.ends_with(".weight") || start.ends_with(".bias");
                let name = if is_whole { start.into() } else { format!("{start}.weight") };
                (name, BITMASK_PARTS.map(|part| format!("{start}.{part}")).to_vec())
            } else if let Some(name) = stored.strip_suffix("_orig") {
                (name.into(), vec![stored.into(), format!("{name}_mask")])
            } else {
                continue;
            };
            if self.form(&name).is_some() {
                tensors.insert(
                    name,
                    parts.into_iter().filter(|part| self.has(part)).collect::<Vec<_>>(),
                );
            }
        }
        let parts: BTreeSet<String> = tensors.values().flatten().cloned().collect();
        tensors.extend(
            self.files()
                .names()
                .filter(|name| !parts.contains(*name))
                .map(|name| (name.into(), vec![name.into()])),
        );
        tensors
    }

    /// The name of the tensor that holds another's values.
    fn values_of(&self, name: &str) -> String {
        match self.form(name) {
            Some(Form::Bitmask(start)) => format!("{start}compressed"),
            Some(Form::OriginalAndMask) => format!("{name}_orig"),
            None => name.into(),
        }
    }

    pub(crate) fn stored_dtype(&self, name: &str) -> Result<DType> {
        self.view(&self.values_of(name))?.dtype().try_into()
    }

    fn describe(&self, name: &str, parts: &[String]) -> Result<Option<StoredLayer>> {
        let weight = format!("{name}.weight");
        let (form, values) = (self.form(&weight), self.view(&self.values_of(&weight))?);
        let shape = match &form {
            Some(Form::Bitmask(start)) => self.stored_shape(start)?,
            _ => values.shape().to_vec(),
        };
        let (dims, dtype) = match (&shape[..], values.dtype().try_into()) {
            (&[0, _] | &[_, 0], _) => return Ok(None),
            (&[rows, cols], Ok(dtype @ (DType::F32 | DType::F16 | DType::BF16))) => {
                ((rows, cols), dtype)
            }
            (&[_, _], _) if form.is_some() => {
                fail!("values of {:?}: expected f32, f16 or bf16", values.dtype())
            }
            _ => return Ok(None),
        };
        crate::format::check_dense_dims(dims)?;
        Ok(Some(StoredLayer {
            name: name.into(),
            dims,
            dtype,
            bytes: parts.iter().map(|part| Ok(self.view(part)?.data().len())).sum::<Result<_>>()?,
            is_compressed: matches!(form, Some(Form::Bitmask(_))),
            pattern: self.files().pattern(name),
        }))
    }
}
