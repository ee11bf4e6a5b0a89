//! One handle on every swapped layer of a model.

use super::layer::Layer;
use super::linear::Linear;
use super::registry::{Entry, Registry, Served};
use super::request::{IMPORT_ADVICE, Request, requesting};
use super::training::Training;
use crate::Precision;
use crate::error::{ensure, in_layer};
use crate::lock::locked;
use candle_core::{Result, Var};
use candle_nn::VarBuilder;
use std::fmt;
use std::sync::Arc;

/// The layers that a model loaded through [`tracked`]. What is done to them is done to the model, and to its
/// clones. Printing it lists each layer's layout and bytes, and the weights that stayed dense outside them.
#[derive(Clone)]
pub struct TrackedLayers(pub(crate) Arc<Registry>);

/// A builder for a model whose layers come from [`nn`](crate::nn), and a handle that then prunes, trains and
/// saves them in place. Layers of one name are one layer.
///
/// ```
/// use candle_core::{DType, Device, Module, Tensor};
/// use candle_nn::{VarBuilder, VarMap};
/// use candle_sparse::{Pattern, calibrate::Method, nn::linear};
///
/// let vb = VarBuilder::from_varmap(&VarMap::new(), DType::F32, &Device::Cpu);
/// let (vb, layers) = candle_sparse::tracked(vb);
/// let (up, down) = (linear(16, 64, vb.pp("up"))?, linear(64, 16, vb.pp("down"))?);
/// let samples = Tensor::randn(0f32, 1., (512, 16), &Device::Cpu)?;
/// let run = || down.forward(&up.forward(&samples)?.relu()?);
/// let pattern = Pattern::n_of_m(2, 4)?;
/// let report = layers.prune(|_| Some(pattern), Method::Refit, run)?;
/// println!("{report}\n{layers}");
/// assert!(down.as_sparse().is_some());
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn tracked<'a>(vb: VarBuilder<'a>) -> (VarBuilder<'a>, TrackedLayers) {
    let registry =
        Arc::new(Registry::new(Request::about(&vb).origin.map(|origin| origin.checkpoint)));
    let (of_layers, of_tensors) = (registry.clone(), registry.clone());
    let vb = requesting(
        vb,
        move |layer, request| request.tracker = Some((of_layers.clone(), layer.into())),
        move |name, tensor| of_tensors.count(name, tensor),
    );
    (vb, TrackedLayers(registry))
}

impl TrackedLayers {
    /// The layers' names, in the order in which they were loaded.
    pub fn names(&self) -> Vec<String> {
        locked(&self.0.layers).iter().map(|entry| entry.name.clone()).collect()
    }

    /// The bytes that the layers hold for inference.
    pub fn size_in_bytes(&self) -> usize {
        locked(&self.0.layers).iter().map(|entry| entry.slot.current().size_in_bytes()).sum()
    }

    /// The weights that the model holds as plain tensors, each with its bytes: embeddings, depthwise and transposed
    /// convolutions, and whatever it multiplies by itself. No recipe reaches them.
    pub fn untracked(&self) -> Vec<(String, usize)> {
        let listed = |(name, served): (String, Served)| match served {
            Served::Tensor(tensor)
                if tensor.dims().iter().filter(|&&size| size > 1).count() > 1 =>
            {
                Some((name, crate::ops::storage::bytes_of(&tensor)))
            }
            _ => None,
        };
        self.0.tensors().into_iter().filter_map(listed).collect()
    }

    /// The tracked layers. Fails if there are none.
    pub(crate) fn entries(&self) -> Result<Vec<Arc<Entry>>> {
        let entries = locked(&self.0.layers).clone();
        ensure!(
            !entries.is_empty(),
            "no layer is tracked: load the model from the builder that `tracked` gave, and {IMPORT_ADVICE}"
        );
        Ok(entries)
    }

    /// As `entries`, for work that replaces them.
    pub(crate) fn frozen_entries(&self) -> Result<Vec<Arc<Entry>>> {
        let entries = self.entries()?;
        ensure!(
            !entries.iter().any(|entry| entry.is_training()),
            "the layers are training: expected `freeze` first"
        );
        Ok(entries)
    }

    /// Makes every layer's kept weights and bias variables, for any optimiser, until [`freeze`](Self::freeze).
    /// Removed weights stay zero. A second call gives the same variables.
    ///
    /// A layer that is called and that no gradient reaches is an error, in the model's third step or else in `freeze`.
    /// Candle's fused norms, softmax and rope cut gradients, and those of [`nn`](crate::nn) do not.
    ///
    /// # Errors
    /// If no layer is tracked.
    pub fn train(&self) -> Result<Vec<Var>> {
        self.train_only(|_| true)
    }

    /// As [`train`](Self::train), for the layers whose names are chosen.
    ///
    /// # Errors
    /// If none is.
    pub fn train_only(&self, mut is_chosen: impl FnMut(&str) -> bool) -> Result<Vec<Var>> {
        let mut entries = self.entries()?;
        entries.retain(|entry| is_chosen(&entry.name));
        ensure!(!entries.is_empty(), "the filter names no tracked layer: expected one to train");
        let start = |entry: &Arc<Entry>| {
            let training = || Training::start(&entry.snapshot()?, &self.0.gradients, &entry.name);
            (!entry.is_training()).then(training).transpose().map_err(in_layer(&entry.name))
        };
        let mut vars = Vec::new();
        for (entry, started) in
            entries.iter().zip(entries.iter().map(start).collect::<Result<Vec<_>>>()?)
        {
            started
                .into_iter()
                .for_each(|training| entry.slot.replace(Linear::in_training(training)));
            vars.extend(
                entry.slot.current().training().into_iter().flat_map(|own| own.vars.clone()),
            );
        }
        Ok(vars)
    }

    /// Packs the layers that train for inference, each with its mask and its precision. Their variables no longer
    /// reach the model.
    ///
    /// # Errors
    /// If no layer is tracked, or a weight is not finite: all then go on training. If no gradient ever reached a layer
    /// that the model called: all are packed even so.
    pub fn freeze(&self) -> Result<()> {
        let mut entries = self.entries()?;
        entries.retain(|entry| entry.is_training());
        let frozen = |entry: &Entry| match entry.snapshot()? {
            Layer::Dense(dense) => Ok(Layer::Dense(candle_nn::Linear::new(
                entry.form.shaped(dense.weight())?,
                dense.bias().cloned(),
            ))),
            other => Result::Ok(other),
        };
        let frozen = entries.iter().map(|entry| frozen(entry).map_err(in_layer(&entry.name)));
        for (entry, layer) in entries.iter().zip(frozen.collect::<Result<Vec<_>>>()?) {
            entry.replace(layer);
        }
        self.0.gradients.finish()
    }
}

fn layout(entry: &Entry) -> Result<String> {
    let layer = entry.snapshot()?;
    let pattern = entry.pattern_of(&layer)?;
    let mut parts =
        vec![if pattern.sparsity() == 0.0 { "dense".into() } else { pattern.to_string() }];
    parts.extend((layer.precision() != Precision::Exact).then(|| layer.precision().to_string()));
    parts.extend(layer.selection().map(|_| "skips inputs".into()));
    parts.extend(entry.is_training().then(|| "training".into()));
    Ok(parts.join(", "))
}

impl fmt::Display for TrackedLayers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries = match self.entries() {
            Ok(entries) => entries,
            Err(error) => return write!(f, "{error}"),
        };
        let width = entries.iter().map(|entry| entry.name.len()).max().unwrap_or(0).clamp(5, 200);
        writeln!(f, "{:width$}  {:>14}  {:>12}  layout", "layer", "shape", "bytes")?;
        for entry in &entries {
            let (name, sizes) = (
                entry.name.escape_debug().to_string(),
                entry.form.shape.iter().map(usize::to_string),
            );
            let (shape, bytes) =
                (Vec::from_iter(sizes).join("x"), entry.slot.current().size_in_bytes());
            writeln!(
                f,
                "{name:width$}  {shape:>14}  {bytes:>12}  {}",
                layout(entry).unwrap_or_else(|error| error.to_string())
            )?;
        }
        for (name, bytes) in self.untracked() {
            writeln!(
                f,
                "{:width$}  {:>14}  {bytes:>12}  stays dense: no layer of ours took it",
                name.escape_debug().to_string(),
                ""
            )?;
        }
        write!(f, "{} layers, {} bytes", entries.len(), self.size_in_bytes())
    }
}

impl fmt::Debug for TrackedLayers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TrackedLayers{:?}", self.names())
    }
}
