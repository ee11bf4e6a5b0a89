//! How a `VarBuilder` tells the constructors what to make of a layer.
//!
//! A builder can only serve tensors. So a constructor files an empty [`Request`] under a ticket, and asks whether
//! the builder has a reserved name that ends in that ticket. Each of our wrappers that the question passes fills in
//! its part. Nothing belongs to a thread, since a model may load its layers on several.

use super::provenance::Notes;
use super::registry::Registry;
use crate::io::Checkpoint;
use crate::lock::locked;
use crate::{Pattern, Precision};
use candle_core::{DType, Device, Result, Shape, Tensor};
use candle_nn::var_builder::{Shard, SimpleBackend};
use candle_nn::{Init, VarBuilder};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

/// What a model's author must do for its layers to be ours.
pub(crate) const IMPORT_ADVICE: &str = "run `candle-sparse adopt` in the project, or import the layers and their \
    constructors from `candle_sparse::nn`, in place of those of `candle_nn` or `with_tracing`";
const QUESTION: &str = "candle-sparse:request:";

static NEXT_TICKET: AtomicU64 = AtomicU64::new(0);
/// The requests whose questions are on their way, by ticket.
static OPEN: Mutex<BTreeMap<u64, Request>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Default)]
pub(crate) struct Request {
    /// What to prune the layer to.
    pub pattern: Option<Pattern>,
    /// What to round its values to.
    pub precision: Option<Precision>,
    /// The share of its inputs to keep.
    pub input_ratio: Option<f64>,
    pub origin: Option<Origin>,
    /// The registry that tracks the layer, and the layer's name in it.
    pub tracker: Option<(Arc<Registry>, String)>,
    /// False where only the builder's checkpoint is wanted, which the user's filters are not asked about.
    is_for_a_layer: bool,
    /// Those of the builders that chose for it.
    watches: Vec<Arc<Watch>>,
}

/// The checkpoint behind a builder, which knows more of a layer than tensors can say.
#[derive(Clone)]
pub(crate) struct Origin {
    pub checkpoint: Checkpoint,
    /// The layer's name there.
    pub layer: String,
    /// Whether compressed layers load as they are stored, and not with their zeros.
    pub packs: bool,
    /// The part of the layer that a rank of a parallel model loads.
    pub shard: Option<Shard>,
}

impl Origin {
    /// What the layer was pruned to, if its file says.
    pub fn pattern(&self) -> Option<Pattern> {
        self.checkpoint.files().pattern(&self.layer)
    }
}

impl Request {
    /// For the builder's own layer.
    pub fn of(vb: &VarBuilder) -> Self {
        let request = Self::for_a_layer().filled_by(vb);
        request.acknowledge();
        request
    }

    pub(super) fn for_a_layer() -> Self {
        Self { is_for_a_layer: true, ..Self::default() }
    }

    /// Tells its builders that a layer of ours takes it.
    pub(super) fn acknowledge(&self) {
        self.watches.iter().for_each(|watch| watch.was_asked.store(true, Relaxed));
    }

    /// With only what the builder is made of: its checkpoint and its registry.
    pub fn about(vb: &VarBuilder) -> Self {
        Self::default().filled_by(vb)
    }

    fn filled_by(self, vb: &VarBuilder) -> Self {
        let ticket = NEXT_TICKET.fetch_add(1, Relaxed);
        locked(&OPEN).insert(ticket, self);
        vb.contains_tensor(&format!("{QUESTION}{ticket}"));
        locked(&OPEN).remove(&ticket).unwrap_or_default()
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
/// layers from [`nn`](crate::nn); those for which it returns `None` load as they would without it. It is also asked about
/// each other tensor of two to four sizes, less any `.weight`, since the model may yet make a layer of it.
/// If no layer came from there, a warning on stderr says so when the builder is dropped.
///
/// A weight that is a variable, as those of a `VarMap` are, goes on training: the layer multiplies
/// densely by the weights that the pattern keeps of its present values. A backward pass sets the others to zero, so the
/// mask stays as it is from then on, and the `VarMap` saves and loads the pruned layer.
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
            if request.is_for_a_layer {
                request.watches.push(watch.clone());
                amend(layer, request)
            }
        },
        move |_, tensor| {
            same.served_matrix.fetch_or(tensor.rank() >= 2, Relaxed);
        },
    )
}

/// A builder that has `amend` add to each layer's request, after the builders inside it, and shows `served`
/// each tensor that is taken from it.
pub(crate) fn requesting<'a, 'b: 'a>(
    vb: VarBuilder<'b>,
    amend: impl Fn(&str, &mut Request) + Send + Sync + 'a,
    served: impl Fn(&str, &Tensor) + Send + Sync + 'a,
) -> VarBuilder<'a> {
    let backend = Requesting { inner: vb.root(), amend, served, notes: Notes::default() };
    let root = VarBuilder::from_backend(Box::new(backend), vb.dtype(), vb.device().clone());
    let prefix = vb.prefix();
    if prefix.is_empty() { root } else { root.set_prefix(prefix) }
}

struct Requesting<'a, F, G> {
    inner: VarBuilder<'a>,
    amend: F,
    served: G,
    notes: Notes,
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
        let tensor = self
            .inner
            .clone()
            .set_device(device.clone())
            .get_with_hints_dtype(shape, name, init, dtype)?;
        (self.served)(name, &tensor);
        self.notes.add(name, tensor, init, &self.amend)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        let tensor =
            self.inner.clone().set_device(device.clone()).get_unchecked_dtype(name, dtype)?;
        (self.served)(name, &tensor);
        // The parts of a compressed layer come this way too.
        if name.ends_with("weight") {
            self.notes.add(name, tensor, Init::default(), &self.amend)
        } else {
            Ok(tensor)
        }
    }

    fn contains_tensor(&self, name: &str) -> bool {
        let answer = self.inner.contains_tensor(name);
        let question = name
            .rsplit_once(QUESTION)
            .and_then(|(layer, ticket)| Some((layer, ticket.parse().ok()?)));
        let Some((layer, ticket)) = question else { return answer };
        // The user's filter runs with no lock held.
        let request = locked(&OPEN).remove(&ticket);
        if let Some(mut request) = request {
            (self.amend)(layer.strip_suffix('.').unwrap_or(layer), &mut request);
            locked(&OPEN).insert(ticket, request);
        }
        answer
    }
}
