//! What the methods are given for one layer.

use crate::element::Float;
use crate::precision::Bits;
use crate::{Pattern, Precision};

/// One layer's part of the least-squares problem.
pub struct Problem<M> {
    /// `[outputs, inputs]`, and finite.
    pub weight: M,
    /// `Yᵀ X` for the wanted outputs `Y`, if those are not the layer's own.
    pub cross: Option<M>,
    /// The type of the result.
    pub float: Float,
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
