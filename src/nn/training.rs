//! A layer whose weights are variables, and the way back to a constant one.

use super::gradient_check::GradientCheck;
use super::input::{Apply, Input};
use super::layer::Layer;
use super::slot::KeepAlive;
use super::sparse_input::SparseInputLinear;
use super::sparse_linear::SparseLinear;
use super::trainable::TrainableSparseLinear;

use crate::lock::locked;
use crate::ops::convolution::{as_kernel, as_matrix};
use crate::ops::derived::derived;
use crate::ops::storage::bytes_in;
use crate::prune::{Ranking, balance::Balance};
use crate::{Pattern, Precision, SparseMatrix};
use candle_core::{Module, Result, Tensor, Var};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex, OnceLock};

pub(crate) struct Training {
    weights: Weights,
    /// Those for an optimiser, unless they are the user's own.
    pub vars: Vec<Var>,
    /// The check of its gradients, and its name there.
    check: Option<(GradientCheck, String)>,
    /// What it is rounded to when it is frozen.
    pub precision: Precision,
    balance: Balance,
    /// Those of the constant layer.
    pub bytes: usize,
    /// The weight that `lend_weight` gives, whose values are brought up to date in place.
    lent_weight: OnceLock<Tensor>,
    /// The latest copy that `lend_sparse` gave, with a hash of the variables that it was made from.
    latest_copy: Mutex<Option<(u64, Arc<SparseLinear>)>>,
    lent_copies: KeepAlive<SparseLinear>,
}

enum Weights {
    /// A variable of the user's, of which a pattern keeps the largest.
    Masked(candle_nn::Linear, Pattern),
    /// A variable for the kept places only.
    Kept(TrainableSparseLinear),
    /// A dense layer, or one that skips inputs, that reads a variable.
    Whole(Layer),
}

fn constant(tensor: &Tensor) -> Result<Tensor> {
    tensor.detach().force_contiguous()
}

impl Training {
    fn of(weights: Weights, vars: Vec<Var>, before: &Layer) -> Result<Self> {
        let levels = before.matrix().map(SparseMatrix::to_rounded).transpose()?.flatten();
        Ok(Self {
            weights,
            vars,
            check: None,
            precision: before.precision(),
            balance: Balance::as_in(levels.as_ref()),
            bytes: before.size_in_bytes(),
            lent_weight: OnceLock::new(),
            latest_copy: Mutex::default(),
            lent_copies: KeepAlive::default(),
        })
    }

    /// For a layer whose weight is a variable.
    pub fn masked(dense: &candle_nn::Linear, pattern: Pattern) -> Result<Self> {
        let pruned =
            Layer::Sparse(SparseLinear::prune(&Layer::Dense(dense.clone()).to_dense()?, &pattern)?);
        Self::of(Weights::Masked(dense.clone(), pattern), Vec::new(), &pruned)
    }

    /// With new variables, which start from a constant layer's values.
    pub fn start(layer: &Layer, check: &GradientCheck, name: &str) -> Result<Self> {
        let (vars, weights) = if let Layer::Sparse(sparse) = layer {
            let trainable = TrainableSparseLinear::new(sparse)?;
            (trainable.vars(), Weights::Kept(trainable))
        } else {
            let variable = |tensor: &Tensor| Var::from_tensor(&tensor.detach());
            let (weight, bias) =
                (variable(&layer.weight()?)?, layer.bias().map(variable).transpose()?);
            let dense =
                candle_nn::Linear::new(weight.as_tensor().clone(), bias.as_deref().cloned());
            let whole = match layer.selection() {
                Some(selection) => {
                    Layer::SparseInput(SparseInputLinear::reading(&dense, selection)?)
                }
                None => Layer::Dense(dense),
            };
            ([weight].into_iter().chain(bias).collect(), Weights::Whole(whole))
        };
        Ok(Self { check: Some((check.clone(), name.into())), ..Self::of(weights, vars, layer)? })
    }

    /// The layer that reads its variables, unless it is sparse.
    pub fn whole(&self) -> Option<&Layer> {
        if let Weights::Whole(layer) = &self.weights { Some(layer) } else { None }
    }

    /// `[outputs, inputs]`, as a function of the variables.
    pub fn weight(&self) -> Result<Tensor> {
        match &self.weights {
            Weights::Masked(dense, pattern) => as_matrix(&masked(dense.weight(), *pattern)?),
            Weights::Kept(layer) => layer.dense_weight(),
            Weights::Whole(layer) => layer.weight(),
        }
    }

    /// As `weight`, or as a convolution's kernel of these sizes, in one tensor for all calls.
    /// Its graph leads to the same variables at every step.
    pub fn lend_weight(&self, kernel: &[usize]) -> Result<&Tensor> {
        let present = as_kernel(&self.weight()?, kernel)?;
        let lent = self.lent_weight.get_or_init(|| present.clone());
        if lent.id() != present.id() && (self.whole().is_none() || !kernel.is_empty()) {
            lent.slice_set(&present.detach(), 0, 0)?;
        }
        Ok(lent)
    }

    /// A packed copy of a sparse layer as it stands. A new one is made only if the variables have changed.
    pub fn lend_sparse(&self) -> Result<Option<&SparseLinear>> {
        let values = match &self.weights {
            Weights::Masked(dense, _) => dense.weight(),
            Weights::Kept(layer) => layer.values(),
            Weights::Whole(_) => return Ok(None),
        };
        let mut hasher = DefaultHasher::new();
        (bytes_in(values)?, self.bias().map(bytes_in).transpose()?).hash(&mut hasher);
        let latest = locked(&self.latest_copy).clone().filter(|latest| latest.0 == hasher.finish());
        let copy = match latest {
            Some((_, copy)) => copy,
            None => {
                let Layer::Sparse(copy) = self.frozen()? else { return Ok(None) };
                Arc::new(copy)
            }
        };
        *locked(&self.latest_copy) = Some((hasher.finish(), copy.clone()));
        Ok(Some(self.lent_copies.keep(copy)))
    }

    pub fn bias(&self) -> Option<&Tensor> {
        match &self.weights {
            Weights::Masked(dense, _) => dense.bias(),
            Weights::Kept(layer) => layer.bias().map(Var::as_tensor),
            Weights::Whole(layer) => layer.bias(),
        }
    }

    /// A constant copy, in the precision that the layer had.
    pub fn frozen(&self) -> Result<Layer> {
        if let Weights::Kept(layer) = &self.weights {
            return layer.freeze_as(self.precision, self.balance.clone()).map(Layer::Sparse);
        }
        let (weight, bias) = (constant(&self.weight()?)?, self.bias().map(constant).transpose()?);
        let selection = self.whole().and_then(Layer::selection);
        match (self.whole(), self.precision.bits()) {
            (Some(Layer::Dense(_)), _) => Ok(Layer::Dense(candle_nn::Linear::new(weight, bias))),
            (_, None) => Layer::exact(&candle_nn::Linear::new(weight, bias), selection),
            (_, Some(bits)) => {
                let levels = crate::ops::round_at(&weight, None, self.balance.clone(), bits)?;
                Layer::quantized(levels, bias, selection, (weight.dtype(), weight.device()))
            }
        }
    }
}

/// The weights of a variable that a pattern keeps. The mask follows from the values alone, so a `VarMap` that is saved
/// and loaded gives the same layer. The backward pass sets the others to zero, since a kept weight may train to below them.
fn masked(weight: &Tensor, pattern: Pattern) -> Result<Tensor> {
    let keep = move |values: &Tensor| {
        let kept = crate::ops::mask::mask(&as_matrix(values)?, Ranking::Magnitude, &pattern)?;
        as_kernel(&kept.to_dtype(values.dtype())?, &values.dims()[2..])
    };
    let values = weight.detach();
    if weight.device().is_metal() {
        return weight * keep(&values)?;
    }
    derived((&values * keep(&values)?)?, [weight], move |backward| {
        let ([values], gradient) = (backward.inputs, backward.gradient);
        let keep = keep(&values)?;
        if values.is_contiguous() {
            values.slice_set(&(&values * &keep)?, 0, 0)?;
        }
        Ok([Some((gradient * keep)?)])
    })
}

impl Apply for Training {
    fn apply(&self, input @ Input { x, convolution }: Input) -> Result<Tensor> {
        let y = match (&self.weights, convolution) {
            (Weights::Whole(layer), _) => layer.apply(input),
            (_, Some(own)) => {
                // On the CPU, a 16-bit layer may get f32.
                let bias = self.bias().map(|bias| bias.to_dtype(x.dtype())).transpose()?;
                own.dense(x, &self.weight()?.to_dtype(x.dtype())?, bias.as_ref(), None)
            }
            (Weights::Masked(..), None) => {
                Layer::Dense(candle_nn::Linear::new(self.weight()?, self.bias().cloned()))
                    .apply(input)
            }
            (Weights::Kept(layer), None) => layer.forward(x),
        }?;
        self.check.iter().try_fold(y, |y, (check, name)| check.watch(name, y))
    }
}
