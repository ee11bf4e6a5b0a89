//! What the methods are given for one layer.

use crate::precision::Bits;
use crate::{Pattern, Precision};
use candle_core::{DType, Result, Tensor};

/// One layer's part of the least-squares problem.
pub struct Problem {
    /// `[outputs, inputs]`, finite and in f32.
    pub weight: Tensor,
    /// `Yᵀ X` for the wanted outputs `Y`, if those are not the layer's own.
    pub cross: Option<Tensor>,
    /// The type of the result.
    pub dtype: DType,
}

/// `values` where the byte of `keep` is not zero, and zero elsewhere.
pub(super) fn kept(values: &Tensor, keep: &Tensor) -> Result<Tensor> {
    values * keep.to_dtype(DType::F32)?
}

/// What is to become of a layer.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Recipe {
    pub pattern: Pattern,
    /// `None` for exact values.
    pub bits: Option<Bits>,
}

impl Recipe {
    pub fn precision(&self) -> Precision {
        self.bits.map_or(Precision::Exact, Into::into)
    }
}
