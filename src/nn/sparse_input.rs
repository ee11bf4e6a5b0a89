//! A dense layer that skips its small inputs.

use super::sparse_linear::checked_bias;
use crate::cpu::Rule;
use crate::element::Float;
use crate::error::ensure;
use crate::format::checkpoint::levels::Threshold;
use crate::format::{Order, Rounded, check_selection};
use crate::ops::product::{EmptyProduct, add_bias};
use crate::ops::selection::{fused_product, gathering_wins, masked};
use crate::ops::storage::{check_operand, contiguous, output_shape, with_floats};
use crate::pattern::kept_by_ratio;
use crate::prune::balance::Balance;
use crate::{Precision, SparseMatrix};
use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::Linear;

/// `y = x Wᵀ + b` over only the large entries of each token of `x`, so that a decode step reads
/// only their part of a dense weight. For many tokens it multiplies the masked input densely.
///
/// It holds a constant copy of the weight, transposed to `[inputs, outputs]`. Gradients reach the kept
/// inputs, and the bias if it is a variable.
///
/// # Shapes
/// `[.., inputs]` gives `[.., outputs]`. On the CPU the input may always be f32.
#[derive(Debug, Clone)]
pub struct SparseInputLinear {
    weight: Weight,
    bias: Option<Tensor>,
    rule: Rule,
    /// The share of the inputs that is expected to stay.
    share: f64,
}

#[derive(Debug, Clone)]
enum Weight {
    /// `[inputs, outputs]`.
    Exact(Tensor),
    /// It lies by input.
    Quantized(SparseMatrix),
}

/// Which inputs a layer keeps, and the share of them that is expected to stay.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Selection(pub Rule, pub f64);

impl Selection {
    pub fn by_ratio(inputs: usize, ratio: f64) -> Result<Self> {
        let k = kept_by_ratio(inputs, ratio)?;
        Ok(Self(Rule::Largest(k), k as f64 / inputs.max(1) as f64))
    }
}

impl From<Threshold> for Selection {
    fn from(threshold: Threshold) -> Self {
        Self(
            Rule::calibrated(threshold.magnitude, threshold.share),
            1.0 - f64::from(threshold.share),
        )
    }
}

impl SparseInputLinear {
    /// Keeps the `k` inputs of the largest magnitude in each token.
    ///
    /// # Errors
    /// If `k` is above the number of inputs, or the layer is not f32, f16 or bf16.
    pub fn top_k(linear: &Linear, k: usize) -> Result<Self> {
        let (_, inputs) = check_selection(linear.weight().dims(), k)?;
        Self::new(linear, Rule::Largest(k), k as f64 / inputs.max(1) as f64)
    }

    /// Keeps a share of each token, counted as by [`SparseActivations::keep_ratio`](crate::SparseActivations::keep_ratio).
    ///
    /// # Errors
    /// If the ratio is not between 0 and 1, or the layer is not f32, f16 or bf16.
    pub fn keep_ratio(linear: &Linear, ratio: f64) -> Result<Self> {
        Self::top_k(linear, kept_by_ratio(check_selection(linear.weight().dims(), 0)?.1, ratio)?)
    }

    /// Keeps the inputs whose magnitude is above a threshold, which is faster than ranking them.
    ///
    /// # Errors
    /// If the threshold is negative or not finite.
    pub fn above(linear: &Linear, threshold: f32) -> Result<Self> {
        ensure!(
            threshold >= 0.0 && threshold.is_finite(),
            "threshold {threshold}: expected a finite number from 0"
        );
        Self::new(linear, Rule::Above(threshold), 0.5)
    }

    /// Finds the threshold that drops a share of `samples`, which are `[.., inputs]`.
    ///
    /// # Errors
    /// If `sparsity` is not between 0 and 1, or the samples are empty, misshapen or not finite.
    pub fn calibrated(linear: &Linear, samples: &Tensor, sparsity: f64) -> Result<Self> {
        let dims = linear.weight().dims2()?;
        output_shape(samples, dims)?;
        ensure!(
            samples.elem_count() > 0,
            "samples of shape {:?}: expected at least one token",
            samples.dims()
        );
        let threshold = with_floats(samples, |values| {
            crate::prune::check_finite(values, dims.1, "the samples")?;
            Ok(crate::prune::threshold(values.to_vec(), sparsity)?)
        })?;
        Self::new(linear, Rule::Above(threshold), 1.0 - sparsity)
    }

    fn new(linear: &Linear, rule: Rule, share: f64) -> Result<Self> {
        let weight = linear.weight();
        ensure!(
            weight.rank() == 2,
            "weights of shape {:?}: expected [outputs, inputs]",
            weight.dims()
        );
        Float::try_from(weight.dtype())?;
        let bias = checked_bias(linear.bias(), weight.dim(0)?, weight.dtype(), weight.device())?;
        Ok(Self { weight: Weight::Exact(contiguous(&weight.detach().t()?)?), bias, rule, share })
    }

    pub(crate) fn exact(linear: &Linear, Selection(rule, share): Selection) -> Result<Self> {
        Self::new(linear, rule, share)
    }

    pub(crate) fn quantized(
        weight: Rounded,
        bias: Option<&Tensor>,
        Selection(rule, share): Selection,
        (dtype, device): (DType, &Device),
    ) -> Result<Self> {
        let bias = checked_bias(bias, weight.dims().0, dtype, device)?;
        Ok(Self {
            weight: Weight::Quantized(SparseMatrix::in_order(
                weight,
                Order::ByInput,
                dtype,
                device,
            )?),
            bias,
            rule,
            share,
        })
    }

    /// The layer with its weight rounded, as by [`SparseMatrix::quantize`]. One quantised copy serves both
    /// decoding and prompts.
    pub fn quantize(&self, precision: Precision) -> Result<Self> {
        if precision == self.precision() {
            return Ok(self.clone());
        }
        let (dense, selection) = (self.to_dense()?, self.selection());
        let levels = self.levels().map(SparseMatrix::to_rounded).transpose()?.flatten();

        match precision.bits() {
            None => Self::exact(&Linear::new(dense, self.bias.clone()), selection),
            Some(bits) => Self::quantized(
                crate::ops::round_at(&dense, None, Balance::as_in(levels.as_ref()), bits)?,
                self.bias(),
                selection,
                (dense.dtype(), dense.device()),
            ),
        }
    }

    /// How its weight is stored.
    pub fn precision(&self) -> Precision {
        if let Weight::Quantized(matrix) = &self.weight {
            matrix.precision()
        } else {
            Precision::Exact
        }
    }

    /// The threshold, if it has one: keep it to make the layer again without samples.
    pub fn threshold(&self) -> Option<f32> {
        self.rule.threshold()
    }

    /// The bias, `[outputs]`.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }

    /// A layer that reads the weight of `linear`, which may be a variable, and not a copy.
    pub(super) fn reading(linear: &Linear, Selection(rule, share): Selection) -> Result<Self> {
        Ok(Self {
            weight: Weight::Exact(linear.weight().t()?),
            bias: linear.bias().cloned(),
            rule,
            share,
        })
    }

    pub(crate) fn selection(&self) -> Selection {
        Selection(self.rule, self.share)
    }

    /// Its weight, if that is quantised.
    pub(crate) fn levels(&self) -> Option<&SparseMatrix> {
        if let Weight::Quantized(matrix) = &self.weight { Some(matrix) } else { None }
    }

    /// The weight that it multiplies by, `[outputs, inputs]`.
    pub fn to_dense(&self) -> Result<Tensor> {
        match &self.weight {
            Weight::Exact(weight) => weight.t(),
            Weight::Quantized(matrix) => matrix.to_dense(),
        }
    }

    /// The bytes that its weight holds.
    pub fn size_in_bytes(&self) -> usize {
        match &self.weight {
            Weight::Exact(weight) => crate::ops::storage::bytes_of(weight),
            Weight::Quantized(matrix) => matrix.size_in_bytes(),
        }
    }

    /// The same layer in memory of its own.
    pub(crate) fn copied(&self) -> Result<Self> {
        let weight = match &self.weight {
            Weight::Exact(weight) => Weight::Exact(weight.copy()?),
            Weight::Quantized(matrix) => Weight::Quantized(matrix.copied()?),
        };
        Ok(Self { weight, ..self.clone() })
    }

    /// Outputs and inputs.
    pub(crate) fn dims(&self) -> (usize, usize) {
        match &self.weight {
            Weight::Exact(weight) => (weight.dims()[1], weight.dims()[0]),
            Weight::Quantized(matrix) => matrix.dims(),
        }
    }
}

impl Module for SparseInputLinear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let ((outputs, inputs), bias) = (self.dims(), self.bias());
        match &self.weight {
            Weight::Exact(weight) => check_operand("an input", x, weight.dtype(), weight.device()),
            Weight::Quantized(matrix) => {
                check_operand("an input", x, matrix.dtype(), matrix.device())
            }
        }?;
        let shape = output_shape(x, (outputs, inputs))?;
        let (tokens, _) = check_selection(x.dims(), 0)?;
        if x.elem_count() == 0 || outputs == 0 {
            return add_bias(EmptyProduct::of(x, shape)?, bias);
        }
        let weight = match &self.weight {
            Weight::Exact(weight) => weight,
            Weight::Quantized(matrix) => return matrix.linear_over(x, self.rule, bias),
        };
        let is_training = x.track_op() || weight.track_op() || bias.is_some_and(Tensor::track_op);
        if !is_training && gathering_wins(x, tokens, self.share) {
            return fused_product(x, self.rule, weight, bias, shape);
        }
        // Candle's 16-bit products on the CPU are slow, and sum in 16 bits.
        let dtype = if x.device().is_cpu() { DType::F32 } else { x.dtype() };
        let kept = masked(x, self.rule)?.to_dtype(dtype)?.reshape((tokens, inputs))?;
        add_bias(kept.matmul(&weight.to_dtype(dtype)?)?, bias)?.to_dtype(x.dtype())?.reshape(shape)
    }
}
