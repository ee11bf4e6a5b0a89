//! How a `VarBuilder` tells the constructors what to make of a layer.
//!
//! A builder can only serve tensors, so a request is served as text, in one with a reserved name.

use crate::Pattern;
use candle_core::{DType, Device, Result, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};

/// Prune the layer to this pattern.
pub(crate) const PATTERN: &str = "candle-sparse:pattern";
/// Keep this share of the layer's inputs.
pub(crate) const INPUT_RATIO: &str = "candle-sparse:inputs";
/// The layer's weight has this dtype in its file.
pub(crate) const STORED_DTYPE: &str = "candle-sparse:dtype";

/// Has the layers that `pattern_of` names pruned by magnitude as they load, one at a time.
///
/// `pattern_of` gets a layer's name, such as `model.layers.0.mlp.up_proj`. The model must take its
/// layers from [`nn`](crate::nn); those for which it returns `None` load as they would without it.
///
/// ```
/// use candle_core::{DType, Device};
/// use candle_nn::{VarBuilder, VarMap};
/// use candle_sparse::{Pattern, nn::linear};
///
/// let pattern = Pattern::n_of_m(2, 4)?;
/// let vb = VarBuilder::from_varmap(&VarMap::new(), DType::F32, &Device::Cpu);
/// let vb = candle_sparse::pruned(vb, |name| name.contains("mlp").then_some(pattern));
/// assert!(linear(64, 64, vb.pp("mlp.up"))?.as_sparse().is_some());
/// assert!(linear(64, 64, vb.pp("head"))?.as_sparse().is_none());
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn pruned<'a, 'b: 'a>(
    vb: VarBuilder<'b>,
    pattern_of: impl Fn(&str) -> Option<Pattern> + Send + Sync + 'a,
) -> VarBuilder<'a> {
    requesting(vb, PATTERN, move |layer| pattern_of(layer).map(|pattern| pattern.to_string()))
}

/// Has the dense layers that `ratio_of` names keep only that share of each token's inputs, as
/// [`SparseInputLinear::keep_ratio`](crate::SparseInputLinear::keep_ratio) does. Otherwise as
/// [`pruned`](crate::pruned). Loading fails for a layer that is pruned as well.
pub fn with_sparse_inputs<'a, 'b: 'a>(
    vb: VarBuilder<'b>,
    ratio_of: impl Fn(&str) -> Option<f64> + Send + Sync + 'a,
) -> VarBuilder<'a> {
    requesting(vb, INPUT_RATIO, move |layer| ratio_of(layer).map(|ratio| ratio.to_string()))
}

/// A builder that also serves, under `LAYER.key`, the text that `request_of` gives for the layer.
pub(crate) fn requesting<'a, 'b: 'a>(
    vb: VarBuilder<'b>,
    key: &'static str,
    request_of: impl Fn(&str) -> Option<String> + Send + Sync + 'a,
) -> VarBuilder<'a> {
    let backend = Requests { inner: vb.root(), key, request_of };
    let root = VarBuilder::from_backend(Box::new(backend), vb.dtype(), vb.device().clone());
    let prefix = vb.prefix();
    if prefix.is_empty() { root } else { root.set_prefix(prefix) }
}

/// The request for the builder's own layer.
pub(crate) fn request(vb: &VarBuilder, key: &str) -> Result<Option<String>> {
    // `VarBuilder::zeros` claims to hold every name, and then serves none without a shape.
    let served = vb.contains_tensor(key).then(|| vb.get_unchecked_dtype(key, DType::U8).ok());
    let bytes = served.flatten().map(|text| text.to_vec1::<u8>()).transpose()?;
    Ok(bytes.map(String::from_utf8).transpose()?)
}

struct Requests<'a, F> {
    inner: VarBuilder<'a>,
    key: &'static str,
    request_of: F,
}

impl<F: Fn(&str) -> Option<String>> Requests<'_, F> {
    fn request(&self, name: &str) -> Option<String> {
        let layer = name.strip_suffix(self.key)?;
        (self.request_of)(layer.strip_suffix('.').unwrap_or(layer))
    }
}

impl<F: Fn(&str) -> Option<String> + Send + Sync> SimpleBackend for Requests<'_, F> {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        init: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        self.inner.clone().set_device(device.clone()).get_with_hints_dtype(shape, name, init, dtype)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        match self.request(name) {
            Some(text) => Tensor::new(text.as_bytes(), &Device::Cpu),
            None => self.inner.clone().set_device(device.clone()).get_unchecked_dtype(name, dtype),
        }
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.request(name).is_some() || self.inner.contains_tensor(name)
    }
}
