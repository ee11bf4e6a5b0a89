//! How a `VarBuilder` tells the constructors what to make of a layer.
//!
//! A builder can only serve tensors. So a constructor puts an empty [`Request`] into this thread's
//! slot and asks for a reserved name, and each of our wrappers that the question passes fills in its part.

use super::Linear;
use super::registry::{LayerForm, Registry};
use crate::io::Checkpoint;
use crate::{Pattern, Precision};
use candle_core::{DType, Device, Result, Shape, Tensor};
use candle_nn::var_builder::{Shard, SimpleBackend};
use candle_nn::{Init, VarBuilder};
use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// What a model's author must do for its layers to be ours.
pub(crate) const IMPORT_ADVICE: &str = "import `linear`, `linear_b`, `linear_no_bias` and `Linear` from \
    `candle_sparse::nn`, in place of those of `candle_nn` or `with_tracing`";
const QUESTION: &str = "candle-sparse:request";

thread_local! {
    static SLOT: Cell<Option<Request>> = const { Cell::new(None) };
    static IS_OWN_READ: Cell<bool> = const { Cell::new(false) };
}

#[derive(Default)]
pub(crate) struct Request {
    /// Prune the layer to this.
    pub pattern: Option<Pattern>,
    /// Round its values to this.
    pub precision: Option<Precision>,
    /// Keep this share of its inputs.
    pub input_ratio: Option<f64>,
    pub origin: Option<Origin>,
    /// Enter it here, under this name.
    pub tracker: Option<(Arc<Registry>, String)>,
}

/// Runs a constructor's reads, which the wrappers do not count as tensors that the model holds.
pub(crate) fn reading_parts<R>(read: impl FnOnce() -> R) -> R {
    let before = IS_OWN_READ.replace(true);
    let result = read();
    IS_OWN_READ.set(before);
    result
}

/// The checkpoint behind a builder, which knows more of a layer than tensors can say.
pub(crate) struct Origin {
    pub checkpoint: Checkpoint,
    /// The layer's name there.
    pub layer: String,
    /// Whether compressed layers load as they are stored, and not with their zeros.
    pub packs: bool,
    /// The part of it that a rank of a parallel model loads.
    pub shard: Option<Shard>,
}

impl Request {
    /// For the builder's own layer.
    pub fn of(vb: &VarBuilder) -> Self {
        let outer = SLOT.replace(Some(Self::default()));
        vb.contains_tensor(QUESTION);
        SLOT.replace(outer).unwrap_or_default()
    }

    /// The checkpoint behind a builder, which no wrapper takes for a question about a layer.
    pub fn origin_of(vb: &VarBuilder) -> Option<Origin> {
        reading_parts(|| Self::of(vb)).origin
    }

    /// The layer that the model is to hold for one that was loaded from `vb`.
    pub fn entered(&self, layer: Linear, dims: (usize, usize), vb: &VarBuilder) -> Result<Linear> {
        let Some((registry, name)) = &self.tracker else { return Ok(layer) };
        let form = LayerForm {
            dims,
            has_bias: layer.bias().is_some(),
            dtype: vb.dtype(),
            device: vb.device().clone(),
        };
        let stored = self
            .origin
            .as_ref()
            .and_then(|origin| origin.checkpoint.files().pattern(&origin.layer));
        registry.add(name, layer, form, self.pattern.or(stored))
    }

    /// For a layer of exact values.
    pub fn changes_nothing(&self) -> bool {
        self.pattern.is_none()
            && self.precision.unwrap_or_default() == Precision::Exact
            && self.input_ratio.is_none()
    }
}

/// Has the layers that `pattern_of` names pruned by magnitude as they load, one at a time.
///
/// `pattern_of` gets a layer's name, such as `model.layers.0.mlp.up_proj`. The model must take its
/// layers from [`nn`](crate::nn); those for which it returns `None` load as they would without it.
/// If no layer came from there, a warning on stderr says so when the builder is dropped.
///
/// A weight that is a variable, as those of a `VarMap` are, goes on training: the layer multiplies
/// densely by that variable, under the mask of the values that it had when the layer was made.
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
    choosing("pruned", vb, move |layer, request| {
        request.pattern = pattern_of(layer).or(request.pattern)
    })
}

/// Has the layers that `precision_of` names rounded as they load, as by
/// [`SparseMatrix::quantize`](crate::SparseMatrix::quantize), after any pruning. It composes with
/// [`pruned`] and [`with_sparse_inputs`], in any order. A weight that is a variable is refused.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use candle_nn::VarBuilder;
/// use candle_sparse::{Precision, nn::linear_no_bias, pruned, quantized};
///
/// let weight = Tensor::randn(0f32, 1., (64, 64), &Device::Cpu)?;
/// let vb = VarBuilder::from_tensors([("up.weight".into(), weight)].into(), DType::F32, &Device::Cpu);
/// let vb = quantized(pruned(vb, |_| "2:4".parse().ok()), |_| Some(Precision::Int8));
/// let layer = linear_no_bias(64, 64, vb.pp("up"))?;
/// assert_eq!(layer.as_sparse().map(|layer| layer.weight().precision()), Some(Precision::Int8));
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn quantized<'a, 'b: 'a>(
    vb: VarBuilder<'b>,
    precision_of: impl Fn(&str) -> Option<Precision> + Send + Sync + 'a,
) -> VarBuilder<'a> {
    choosing("quantized", vb, move |layer, request| {
        request.precision = precision_of(layer).or(request.precision)
    })
}

/// Has the dense layers that `ratio_of` names keep only that share of each token's inputs, as
/// [`SparseInputLinear::keep_ratio`](crate::SparseInputLinear::keep_ratio) does. Otherwise as
/// [`pruned`]. Loading fails for a layer that is pruned as well.
pub fn with_sparse_inputs<'a, 'b: 'a>(
    vb: VarBuilder<'b>,
    ratio_of: impl Fn(&str) -> Option<f64> + Send + Sync + 'a,
) -> VarBuilder<'a> {
    choosing("with_sparse_inputs", vb, move |layer, request| {
        request.input_ratio = ratio_of(layer).or(request.input_ratio)
    })
}

/// Warns when it is dropped if a model took matrices from a builder, and none through our constructors.
struct Watch {
    function: &'static str,
    was_asked: AtomicBool,
    served_matrix: AtomicBool,
}

impl Drop for Watch {
    fn drop(&mut self) {
        if *self.served_matrix.get_mut() && !*self.was_asked.get_mut() {
            eprintln!(
                "warning: candle-sparse's `{}` changed no layer: {IMPORT_ADVICE}",
                self.function
            );
        }
    }
}

fn choosing<'a, 'b: 'a>(
    function: &'static str,
    vb: VarBuilder<'b>,
    amend: impl Fn(&str, &mut Request) + Send + Sync + 'a,
) -> VarBuilder<'a> {
    let watch = Arc::new(Watch { function, was_asked: false.into(), served_matrix: false.into() });
    let same = watch.clone();
    requesting(
        vb,
        move |layer, request| {
            if !IS_OWN_READ.get() {
                watch.was_asked.store(true, Relaxed);
                amend(layer, request)
            }
        },
        move |_, tensor| {
            same.served_matrix.fetch_or(tensor.rank() == 2, Relaxed);
        },
    )
}

/// A builder that has `amend` add to each layer's request, after the builders inside it, and shows `served`
/// each other tensor that the model takes.
pub(crate) fn requesting<'a, 'b: 'a>(
    vb: VarBuilder<'b>,
    amend: impl Fn(&str, &mut Request) + Send + Sync + 'a,
    served: impl Fn(&str, &Tensor) + Send + Sync + 'a,
) -> VarBuilder<'a> {
    let served = move |name: &str, tensor: &Tensor| {
        if !IS_OWN_READ.get() {
            served(name, tensor)
        }
    };
    let backend = Requesting { inner: vb.root(), amend, served };
    let root = VarBuilder::from_backend(Box::new(backend), vb.dtype(), vb.device().clone());
    let prefix = vb.prefix();
    if prefix.is_empty() { root } else { root.set_prefix(prefix) }
}

struct Requesting<'a, F, G> {
    inner: VarBuilder<'a>,
    amend: F,
    served: G,
}

impl<F, G> SimpleBackend for Requesting<'_, F, G>
where
    F: Fn(&str, &mut Request) + Send + Sync,
    G: Fn(&str, &Tensor) + Send + Sync,
{
    fn get(
        &self,
        shape: Shape,
        name: &str,
        init: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        self.inner
            .clone()
            .set_device(device.clone())
            .get_with_hints_dtype(shape, name, init, dtype)
            .inspect(|tensor| (self.served)(name, tensor))
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        self.inner
            .clone()
            .set_device(device.clone())
            .get_unchecked_dtype(name, dtype)
            .inspect(|tensor| (self.served)(name, tensor))
    }

    fn contains_tensor(&self, name: &str) -> bool {
        let answer = self.inner.contains_tensor(name);
        if let Some(layer) = name.strip_suffix(QUESTION) {
            let mut request = SLOT.take().unwrap_or_default();
            (self.amend)(layer.strip_suffix('.').unwrap_or(layer), &mut request);
            SLOT.set(Some(request));
        }
        answer
    }
}
