//! One handle on every swapped layer of a model.

use super::Linear;
use super::registry::{Entry, Registry, Served};
use super::request::{IMPORT_ADVICE, Request, requesting};
use super::trainee::Trainee;
use crate::error::{ensure, in_layer};
use crate::lock::locked;
use crate::{Pattern, Precision};
use candle_core::{Module, Result, Var};
use candle_nn::VarBuilder;
use std::fmt;
use std::sync::Arc;

/// The layers that a model loaded through [`tracked`]. What is done to them is done to the model, and to its
/// clones. Printing it lists each layer's layout and bytes.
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
    let source = Request::origin_of(&vb).map(|origin| origin.checkpoint);
    let registry =
        Arc::new(Registry { layers: Default::default(), tensors: Default::default(), source });
    let (of_layers, of_tensors) = (registry.clone(), registry.clone());
    let vb = requesting(
        vb,
        move |layer, request| request.tracker = Some((of_layers.clone(), layer.into())),
        move |name, tensor| of_tensors.note(name, Served::Tensor(tensor.clone())),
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

    /// All of them, which are at least one.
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
            entries.iter().all(|entry| locked(&entry.trainee).is_none()),
            "the layers are training: expected `freeze` first"
        );
        Ok(entries)
    }

    /// Makes every layer's kept weights and bias variables, for any optimiser, until [`freeze`](Self::freeze).
    /// Removed weights stay zero. A second call gives the same variables.
    ///
    /// Candle's fused norms, softmax and rope cut gradients without an error. Those of [`nn`](crate::nn) do not.
    ///
    /// # Errors
    /// If no layer is tracked.
    pub fn train(&self) -> Result<Vec<Var>> {
        let (entries, mut vars) = (self.entries()?, Vec::new());
        let trainee = |entry: &Arc<Entry>| {
            let earlier = locked(&entry.trainee).clone();
            earlier
                .map_or_else(|| Trainee::new(&entry.snapshot()?), Ok)
                .map_err(in_layer(&entry.name))
        };
        for (entry, trainee) in
            entries.iter().zip(entries.iter().map(trainee).collect::<Result<Vec<_>>>()?)
        {
            vars.extend(trainee.vars());
            *locked(&entry.trainee) = Some(trainee.clone());
            entry.slot.divert(Some(Arc::new(move |x| trainee.forward(x))));
        }
        Ok(vars)
    }

    /// Packs the layers that train for inference, each with its mask and its precision. Their variables no longer
    /// reach the model.
    ///
    /// # Errors
    /// If no layer is tracked, or a weight is not finite. All then go on training.
    pub fn freeze(&self) -> Result<()> {
        let mut entries = self.entries()?;
        entries.retain(|entry| locked(&entry.trainee).is_some());
        let frozen = entries.iter().map(|entry| entry.snapshot().map_err(in_layer(&entry.name)));
        for (entry, layer) in entries.iter().zip(frozen.collect::<Result<Vec<_>>>()?) {
            entry.slot.replace(layer.into());
            entry.slot.divert(None);
            *locked(&entry.trainee) = None;
        }
        Ok(())
    }
}

impl Entry {
    /// The pattern that `layer`, which is this entry's, follows.
    pub(crate) fn pattern_of(&self, layer: &Linear) -> Result<Pattern> {
        match (layer.as_sparse(), *locked(&self.pattern)) {
            (Some(_), Some(known)) => Ok(known),
            (Some(sparse), None) => sparse.weight().detect_pattern(),
            (None, _) => Ok(Pattern::unstructured(0.0)?),
        }
    }

    fn layout(&self) -> String {
        let layer = self.slot.current();
        let mut parts = vec![match self.pattern_of(&layer) {
            Ok(pattern) if pattern.sparsity() == 0.0 => "dense".into(),
            Ok(pattern) => pattern.to_string(),
            Err(_) => "sparse".into(),
        }];
        parts.extend(
            Some(layer.precision())
                .filter(|&own| own != Precision::Exact)
                .map(|own| own.to_string()),
        );
        parts.extend(layer.as_sparse_input().map(|_| "skips inputs".into()));
        parts.extend(locked(&self.trainee).as_ref().map(|_| "training".into()));
        parts.join(", ")
    }
}

impl fmt::Display for TrackedLayers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries = match self.entries() {
            Ok(entries) => entries,
            Err(error) => return write!(f, "{error}"),
        };
        let width = entries.iter().map(|entry| entry.name.len()).max().unwrap_or(0).clamp(5, 200);
        writeln!(f, "{:width$}  {:>11}  {:>12}  layout", "layer", "shape", "bytes")?;
        for entry in &entries {
            let (name, (rows, cols)) = (entry.name.escape_debug().to_string(), entry.form.dims);
            let (shape, bytes) = (format!("{rows}x{cols}"), entry.slot.current().size_in_bytes());
            writeln!(f, "{name:width$}  {shape:>11}  {bytes:>12}  {}", entry.layout())?;
        }
        write!(f, "{} layers, {} bytes", entries.len(), self.size_in_bytes())
    }
}

impl fmt::Debug for TrackedLayers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TrackedLayers{:?}", self.names())
    }
}
