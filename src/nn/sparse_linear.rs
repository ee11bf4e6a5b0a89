//! The layer that replaces `candle_nn::Linear`.

use crate::error::ensure;
use crate::ops::storage::{check_operand, contiguous};
use crate::{Pattern, Precision, SparseMatrix};
use candle_core::{DType, Device, Module, Result, Tensor};

/// `y = x Wᵀ + b` with a sparse weight.
///
/// Gradients reach the input, and the bias if it is a variable. The weight is a constant.
///
/// # Shapes
/// `[.., inputs]` of any rank and strides gives a contiguous `[.., outputs]`. The input has the
/// weight's dtype; on the CPU it may always be f32, and the result is then f32 too.
///
/// ```
/// use candle_core::{Device, Module, Tensor};
/// use candle_sparse::{Pattern, SparseLinear};
///
/// let dense = candle_nn::Linear::new(Tensor::randn(0f32, 1., (64, 128), &Device::Cpu)?, None);
/// let layer = SparseLinear::prune(&dense, &Pattern::unstructured(0.5)?)?;
/// let y = layer.forward(&Tensor::randn(0f32, 1., (2, 5, 128), &Device::Cpu)?)?;
/// assert_eq!(y.dims(), [2, 5, 64]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct SparseLinear {
    weight: SparseMatrix,
    bias: Option<Tensor>,
}

impl SparseLinear {
    /// A layer of a matrix that is already packed.
    ///
    /// # Shapes
    /// `weight` is `[outputs, inputs]`, and `bias` is `[outputs]`.
    ///
    /// # Errors
    /// If the bias has another shape, device or dtype. On the CPU it may always be f32.
    pub fn new(weight: SparseMatrix, bias: Option<Tensor>) -> Result<Self> {
        let bias = checked_bias(bias.as_ref(), weight.dims().0, weight.dtype(), weight.device())?;
        Ok(Self { weight, bias })
    }

    /// Prunes a dense layer by magnitude, as [`SparseMatrix::prune`] does.
    pub fn prune(linear: &candle_nn::Linear, pattern: &Pattern) -> Result<Self> {
        Self::new(SparseMatrix::prune(linear.weight(), pattern)?, linear.bias().cloned())
    }

    /// Packs a dense layer that is already pruned, as [`SparseMatrix::from_dense`] does.
    pub fn from_linear(linear: &candle_nn::Linear) -> Result<Self> {
        Self::new(SparseMatrix::from_dense(linear.weight())?, linear.bias().cloned())
    }

    /// The layer with its weight rounded, as by [`SparseMatrix::quantize`]. For a dense quantised layer,
    /// start from the pattern `0`.
    pub fn quantize(&self, precision: Precision) -> Result<Self> {
        Ok(Self { weight: self.weight.quantize(precision)?, bias: self.bias.clone() })
    }

    /// The weight, `[outputs, inputs]`.
    pub fn weight(&self) -> &SparseMatrix {
        &self.weight
    }

    /// The bias, `[outputs]`.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }
}

impl Module for SparseLinear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.weight.linear(x, self.bias.as_ref())
    }
}

pub(super) fn checked_bias(
    bias: Option<&Tensor>,
    outputs: usize,
    dtype: DType,
    device: &Device,
) -> Result<Option<Tensor>> {
    let Some(bias) = bias else { return Ok(None) };
    ensure!(bias.dims() == [outputs], "a bias of shape {:?}: expected [{outputs}]", bias.dims());
    check_operand("a bias", bias, dtype, device)?;
    contiguous(bias).map(Some)
}
