//! A sparse layer whose kept weights train.

use super::sparse_linear::SparseLinear;
use crate::format::{Csr, Host};
use crate::lock::locked;
use crate::ops::product::{EmptyProduct, add_bias};
use crate::ops::storage::{check_operand, output_shape, upload, with_floats};
use crate::prune::{Ranking, balance::Balance};
use crate::{Pattern, Precision, SparseMatrix, Structure};
use candle_core::{Module, Result, Tensor, Var};
use std::sync::{Arc, Mutex, MutexGuard};

/// A sparse layer whose kept weights and bias are variables for candle-nn's optimisers.
///
/// Only kept weights have a value, a gradient and optimiser state, so the removed ones stay zero.
/// It is slower than [`SparseLinear`]: [`freeze`](Self::freeze) it when training ends. Clones
/// share their variables and their mask.
///
/// # Shapes
/// `[.., inputs]` gives `[.., outputs]`.
///
/// ```
/// use candle_core::{DType, Device, Module, Tensor};
/// use candle_nn::{AdamW, Optimizer};
/// use candle_sparse::{SparseLinear, SparseMatrix, TrainableSparseLinear};
///
/// let weight = SparseMatrix::random((8, 16), &"2:4".parse()?, -1.0..1.0, 0, DType::F32, &Device::Cpu)?;
/// let layer = TrainableSparseLinear::new(&SparseLinear::new(weight, None)?)?;
/// let x = Tensor::randn(0f32, 1., (4, 16), &Device::Cpu)?;
/// AdamW::new_lr(layer.vars(), 1e-2)?.backward_step(&layer.forward(&x)?.sqr()?.mean_all()?)?;
/// assert_eq!(layer.freeze()?.weight().nnz(), 64);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone)]
pub struct TrainableSparseLinear {
    structure: Structure,
    values: Var,
    /// Zero for the values that `prune` has removed, and one for the others. Clones share it, as
    /// they share the variables.
    alive: Arc<Mutex<Option<Tensor>>>,
    bias: Option<Var>,
}

impl TrainableSparseLinear {
    /// Starts from a copy of a layer's non-zeros and bias.
    pub fn new(layer: &SparseLinear) -> Result<Self> {
        let weight = layer.weight();
        let variable = |tensor: &Tensor| Var::from_tensor(&tensor.detach());
        Ok(Self {
            values: variable(&weight.values()?)?,
            structure: weight.structure()?,
            alive: Arc::default(),
            bias: layer.bias().map(variable).transpose()?,
        })
    }

    /// The kept weights in row-major order, `[nnz]`.
    pub fn values(&self) -> &Var {
        &self.values
    }

    /// The bias, `[outputs]`.
    pub fn bias(&self) -> Option<&Var> {
        self.bias.as_ref()
    }

    /// What to give to an optimiser.
    pub fn vars(&self) -> Vec<Var> {
        std::iter::once(&self.values).chain(&self.bias).cloned().collect()
    }

    /// Removes more weights, by their present magnitude, and for good. The variables stay the same
    /// ones, so an optimiser carries on. With a [`CubicSchedule`](crate::CubicSchedule) this is
    /// gradual pruning.
    ///
    /// # Errors
    /// If a weight is not finite, or the layer has 2³¹ elements or more.
    pub fn prune(&mut self, pattern: &Pattern) -> Result<()> {
        let (cols, (starts, columns)) = (self.structure.dims().1, self.structure.arrays()?);
        crate::format::check_dense_dims(self.structure.dims())?;
        let rows = self.rows()?;
        rows.check_finite()?;
        let dense = rows.into_csr().to_dense()?;
        let keep = crate::prune::mask(&dense, self.structure.dims(), Ranking::Magnitude, pattern);
        let places = crate::format::entry_rows(&starts).zip(&columns);
        let kept =
            places.map(|(row, &column)| f32::from(keep[row as usize * cols + column as usize]));
        if !columns.is_empty() {
            let kept =
                upload(kept.collect(), columns.len(), self.values.dtype(), self.values.device())?;
            let alive = self.alive().as_ref().map_or(Ok(kept.clone()), |alive| alive * &kept)?;
            *self.alive() = Some(alive);
            self.values.set(&self.live_values()?.detach())?;
        }
        Ok(())
    }

    /// The layer as it stands, packed for inference.
    pub fn freeze(&self) -> Result<SparseLinear> {
        let weight =
            SparseMatrix::from_host(self.rows()?, self.values.dtype(), self.values.device())?;
        SparseLinear::new(weight, self.bias().map(|bias| bias.detach().copy()).transpose()?)
    }

    /// As [`freeze`](Self::freeze), with levels at all the places that train.
    pub(super) fn freeze_as(&self, precision: Precision, balance: Balance) -> Result<SparseLinear> {
        let exact = self.freeze()?;
        let Some(bits) = precision.bits() else { return Ok(exact) };
        let ((starts, columns), dims) = (self.structure.arrays()?, self.structure.dims());
        let ones = vec![1.0; columns.len()];
        let places = Host::Csr(Csr::from_places(dims.1, starts, columns, ones)).into_bitmask()?;
        let levels = crate::ops::round_at(
            &exact.weight().to_dense()?,
            Some(places.mask().clone()),
            balance,
            bits,
        )?;
        let weight =
            SparseMatrix::from_rounded(&levels, self.values.dtype(), self.values.device())?;
        SparseLinear::new(weight, exact.bias().cloned())
    }

    /// `[outputs, inputs]`, with its zeros, as a function of the variables.
    pub(super) fn dense_weight(&self) -> Result<Tensor> {
        match self.live_values()? {
            values if values.elem_count() == 0 => {
                Tensor::zeros(self.structure.dims(), values.dtype(), values.device())
            }
            values => self.structure.dense(&values),
        }
    }

    fn rows(&self) -> Result<Host> {
        let ((starts, columns), cols) = (self.structure.arrays()?, self.structure.dims().1);
        with_floats(&self.live_values()?, |values| {
            Ok(Host::Csr(Csr::from_places(cols, starts, columns, values.to_vec())))
        })
    }

    fn alive(&self) -> MutexGuard<'_, Option<Tensor>> {
        locked(&self.alive)
    }

    /// An optimiser's momentum may still move a removed value, which this hides.
    fn live_values(&self) -> Result<Tensor> {
        self.alive()
            .as_ref()
            .map_or_else(|| Ok(self.values.as_tensor().clone()), |alive| self.values.mul(alive))
    }
}

impl Module for TrainableSparseLinear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (dims, bias) = (self.structure.dims(), self.bias().map(Var::as_tensor));
        check_operand("an input", x, self.values.dtype(), self.values.device())?;
        let shape = output_shape(x, dims)?;
        if x.elem_count() == 0 || self.values.elem_count() == 0 {
            return add_bias(EmptyProduct::of(x, shape)?, bias);
        }
        self.structure.linear(&self.live_values()?, x, bias, shape)
    }
}

impl std::fmt::Debug for TrainableSparseLinear {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "TrainableSparseLinear[{:?}; values {:?}]",
            self.structure.dims(),
            self.values.as_tensor()
        )
    }
}
