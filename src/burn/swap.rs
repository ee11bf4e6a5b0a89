//! The `Linear` that a model takes in place of Burn's, with one changed import.

use super::SparseLinear;
use super::host::trains;
use crate::error::{self, ensure};
use burn::config::Config;
use burn::module::{Content, Devices, DisplaySettings, Module, ModuleDisplay};
use burn::module::{ModuleDisplayDefault, ModuleMapper, ModuleVisitor, Param};
use burn::nn::{self, Initializer, LinearLayout};
use burn::tensor::{Device, Tensor};
use std::cell::Cell;
use std::fmt;
use std::sync::Arc;

/// The fields, the defaults and the JSON of `burn::nn::LinearConfig`, for a [`Linear`].
#[derive(Config, Debug)]
pub struct LinearConfig {
    /// The size of the input features.
    pub d_input: usize,
    /// The size of the output features.
    pub d_output: usize,
    /// Whether it has a bias.
    #[config(default = true)]
    pub bias: bool,
    /// What its parameters start as.
    #[config(default = "nn::LinearConfig::new(1, 1).initializer")]
    pub initializer: Initializer,
    /// How its weight lies while it is dense.
    #[config(default = "LinearLayout::Row")]
    pub layout: LinearLayout,
}

impl LinearConfig {
    /// A dense layer, initialised as Burn does.
    pub fn init(&self, device: &Device) -> Linear {
        let Self { d_input, d_output, bias, initializer, layout } = self.clone();
        nn::LinearConfig { d_input, d_output, bias, initializer, layout }.init(device).into()
    }
}

/// A layer that is Burn's own `Linear` inside, with its records, until [`compress_module`](super::compress_module)
/// or [`calibrate_module`](super::calibrate_module) makes it a [`SparseLinear`], with that one's.
#[derive(Clone)]
pub struct Linear {
    inner: Inner,
    /// It answers for the layer while a model is calibrated.
    stand_in: Option<OfMatrix<Tensor<2>>>,
    /// Makes a parameter like the dense weight that it once had, which a `LinearLayout::Col` transposes in records.
    like_dense: Option<OfMatrix<Param<Tensor<2>>>>,
}

type OfMatrix<T> = Arc<dyn Fn(Tensor<2>) -> T + Send + Sync>;

#[derive(Clone)]
enum Inner {
    Dense(nn::Linear),
    Sparse(Box<SparseLinear>),
}

/// The same expression for either kind of layer.
macro_rules! either {
    ($inner:expr, $layer:ident => $body:expr) => {
        match $inner {
            Inner::Dense($layer) => $body,
            Inner::Sparse($layer) => $body,
        }
    };
}

/// Burn's mappers see parameters and never layers, so a layer hands itself to ours on the side.
#[derive(Default)]
pub(super) enum Offer {
    #[default]
    Closed,
    Open,
    /// The mapper's next `enter_module` takes it, and leaves its successor.
    Made(Box<Linear>),
}

thread_local!(pub(super) static OFFER: Cell<Offer> = const { Cell::new(Offer::Closed) });

impl Linear {
    /// Applies the layer.
    ///
    /// # Shapes
    /// `[.., d_input]` gives `[.., d_output]`.
    ///
    /// # Panics
    /// As Burn's own does, for an input of another width.
    #[track_caller]
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let Some(stand_in) = self.stand_in.as_ref().filter(|_| input.shape().num_elements() > 0)
        else {
            return either!(&self.inner, layer => layer.forward(input));
        };
        let mut dims = input.dims();
        let y = stand_in(input.reshape([dims[..D - 1].iter().product(), dims[D - 1]]));
        dims[D - 1] = y.dims()[1];
        y.reshape(dims)
    }

    /// Burn's layer with its `weight` and `bias`, if it is dense.
    pub fn as_dense(&self) -> Option<&nn::Linear> {
        if let Inner::Dense(layer) = &self.inner { Some(layer) } else { None }
    }

    /// The packed layer, if it is one.
    pub fn as_sparse(&self) -> Option<&SparseLinear> {
        if let Inner::Sparse(layer) = &self.inner { Some(layer) } else { None }
    }

    /// Burn's layer, with zeros for removed weights.
    ///
    /// # Errors
    /// If a loaded record was damaged.
    pub fn to_linear(&self) -> error::Result<nn::Linear> {
        match &self.inner {
            Inner::Dense(layer) => Ok(layer.clone()),
            Inner::Sparse(layer) => {
                let nn::Linear { mut weight, bias } = layer.to_linear()?;
                if let Some(like_dense) = &self.like_dense {
                    weight = like_dense(weight.val());
                }
                Ok(nn::Linear { weight: weight.set_require_grad(!layer.weight.is_frozen()), bias })
            }
        }
    }

    /// As `to_linear`, for a layer that is to be pruned.
    pub(super) fn to_prunable(&self) -> error::Result<nn::Linear> {
        let threshold = self.as_sparse().map(|layer| layer.weight.threshold()).transpose()?;
        ensure!(threshold.flatten().is_none(), "it skips inputs: expected a layer that takes all");
        self.to_linear()
    }

    /// A packed layer in the place of a dense one, which trains if that did.
    pub(super) fn in_place_of(dense: nn::Linear, mut layer: SparseLinear) -> Self {
        if !trains(&dense.weight) {
            layer.weight = layer.weight.no_grad();
        }
        let (id, _, mapper) = dense.weight.consume();
        let like_dense = move |weight| Param::from_mapped_value(id, weight, mapper.clone());
        Self { like_dense: Some(Arc::new(like_dense)), ..layer.into() }
    }

    pub(super) fn diverted(
        self,
        stand_in: impl Fn(Tensor<2>) -> Tensor<2> + Send + Sync + 'static,
    ) -> Self {
        Self { stand_in: Some(Arc::new(stand_in)), ..self }
    }
}

impl From<nn::Linear> for Linear {
    fn from(layer: nn::Linear) -> Self {
        Self { inner: Inner::Dense(layer), stand_in: None, like_dense: None }
    }
}

impl From<SparseLinear> for Linear {
    fn from(layer: SparseLinear) -> Self {
        Self { inner: Inner::Sparse(layer.into()), stand_in: None, like_dense: None }
    }
}

/// The layer with what an expression makes of the inner one.
macro_rules! changed {
    ($linear:expr, $layer:ident => $body:expr) => {{
        let Linear { inner, stand_in, like_dense } = $linear;
        Linear { stand_in, like_dense, ..either!(inner, $layer => Linear::from($body)) }
    }};
}

impl Module for Linear {
    fn collect_devices(&self, devices: Devices) -> Devices {
        either!(&self.inner, layer => layer.collect_devices(devices))
    }

    fn fork(self, device: &Device) -> Self {
        changed!(self, layer => layer.fork(device))
    }

    fn to_device(self, device: &Device) -> Self {
        changed!(self, layer => layer.to_device(device))
    }

    fn train(self) -> Self {
        changed!(self, layer => layer.train())
    }

    fn valid(&self) -> Self {
        changed!(self.clone(), layer => layer.valid())
    }

    fn materialize(self) -> Self {
        changed!(self, layer => layer.materialize())
    }

    fn num_params(&self) -> usize {
        match &self.inner {
            Inner::Dense(layer) => Module::num_params(layer),
            Inner::Sparse(layer) => Module::num_params(&**layer),
        }
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        either!(&self.inner, layer => layer.visit(visitor))
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        if let Offer::Closed = OFFER.take() {
            return changed!(self, layer => layer.map(mapper));
        }
        OFFER.set(Offer::Made(self.into()));
        mapper.enter_module("", "");
        mapper.exit_module("", "");
        match OFFER.replace(Offer::Open) {
            Offer::Made(successor) => *successor,
            _ => unreachable!("a mapper leaves a layer for each that it takes"),
        }
    }
}

impl ModuleDisplayDefault for Linear {
    fn content(&self, content: Content) -> Option<Content> {
        either!(&self.inner, layer => layer.content(content))
    }

    fn num_params(&self) -> usize {
        Module::num_params(self)
    }
}

impl ModuleDisplay for Linear {
    fn format(&self, settings: DisplaySettings) -> String {
        either!(&self.inner, layer => layer.format(settings))
    }
}

impl fmt::Display for Linear {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        either!(&self.inner, layer => fmt::Display::fmt(layer, f))
    }
}

impl fmt::Debug for Linear {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        either!(&self.inner, layer => fmt::Debug::fmt(layer, f))
    }
}
