//! A dense layer that skips its small inputs.

use super::sparse_linear::checked_bias;
use crate::cpu::Rule;
use crate::element::Float;
use crate::error::ensure;
use crate::format::check_selection;
use crate::ops::product::{EmptyProduct, add_bias};
use crate::ops::selection::{fused_product, gathering_wins, masked};
use crate::ops::storage::{check_operand, contiguous, output_shape, with_floats};
use crate::pattern::{Pattern, kept_by_ratio};
use candle_core::{Module, Result, Tensor};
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
    weight: Tensor,
    bias: Option<Tensor>,
    rule: Rule,
    /// The share of the inputs that is expected to stay.
    share: f64,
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
        let mut magnitudes = with_floats(samples, |values| {
            crate::prune::check_finite(values, dims.1, "the samples")?;
            Ok(values.iter().map(|value| value.abs()).collect::<Vec<_>>())
        })?;
        let dropped = magnitudes.len() - Pattern::unstructured(sparsity)?.kept(magnitudes.len());
        let threshold = dropped
            .checked_sub(1)
            .map_or(0.0, |last| *magnitudes.select_nth_unstable_by(last, f32::total_cmp).1);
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
        Ok(Self { weight: contiguous(&weight.detach().t()?)?, bias, rule, share })
    }

    /// The threshold, if it has one: keep it to make the layer again without samples.
    pub fn threshold(&self) -> Option<f32> {
        if let Rule::Above(threshold) = self.rule { Some(threshold) } else { None }
    }

    /// The bias, `[outputs]`.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }

    /// The layer on a variable of `[outputs, inputs]`, in place of its copy.
    pub(super) fn reading(self, weight: &Tensor) -> Result<Self> {
        Ok(Self { weight: weight.t()?, ..self })
    }

    pub(super) fn to_dense(&self) -> Result<Tensor> {
        self.weight.t()
    }

    pub(super) fn weight_bytes(&self) -> usize {
        crate::ops::storage::bytes_of(&self.weight)
    }
}

impl Module for SparseInputLinear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let ((inputs, outputs), bias) = (self.weight.dims2()?, self.bias());
        check_operand("an input", x, self.weight.dtype(), self.weight.device())?;
        let shape = output_shape(x, (outputs, inputs))?;
        let (tokens, _) = check_selection(x.dims(), 0)?;
        if x.elem_count() == 0 || outputs == 0 {
            return add_bias(EmptyProduct::of(x, shape)?, bias);
        }
        let is_training =
            x.track_op() || self.weight.track_op() || bias.is_some_and(Tensor::track_op);
        if !is_training && gathering_wins(x, tokens, self.share) {
            return fused_product(x, self.rule, &self.weight, bias, shape);
        }
        // Candle's 16-bit products on the CPU are slow, and sum in 16 bits.
        let dtype = if x.device().is_cpu() { candle_core::DType::F32 } else { x.dtype() };
        let kept = masked(x, self.rule)?.to_dtype(dtype)?.reshape((tokens, inputs))?;
        add_bias(kept.matmul(&self.weight.to_dtype(dtype)?)?, bias)?
            .to_dtype(x.dtype())?
            .reshape(shape)
    }
}
