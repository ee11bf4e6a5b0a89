//! A matrix in either host layout, and the checks of its values.

use super::{Bitmask, Csr, Mask};
use crate::element::Float;
use crate::error::Result;
use rayon::prelude::*;
use std::sync::Arc;

pub(crate) fn first_non_finite(values: &[f32]) -> Option<usize> {
    // Without a branch for each value, the usual answer comes at the speed of memory.
    let clean = |chunk: &[f32]| chunk.iter().fold(true, |clean, value| clean & value.is_finite());
    let is_clean = values.par_chunks(1 << 16).all(clean);
    if is_clean { None } else { values.iter().position(|value| !value.is_finite()) }
}

/// A matrix that is ready to be packed.
#[derive(Debug, Clone)]
pub(crate) enum Host {
    Bitmask(Bitmask),
    Csr(Csr),
}

impl Host {
    /// One value for each entry of the mask. Those that are zero are dropped.
    pub fn at_mask(mask: Arc<Mask>, values: Vec<f32>) -> Self {
        let matrix = Bitmask { mask, values };
        if matrix.values.contains(&0.0) {
            Self::Csr(matrix.to_csr())
        } else {
            Self::Bitmask(matrix)
        }
    }

    /// Row-major.
    pub fn to_dense(&self) -> Result<Vec<f32>> {
        match self {
            Self::Bitmask(matrix) => matrix.mask.scatter(&matrix.values),
            Self::Csr(matrix) => matrix.to_dense(),
        }
    }

    pub fn dims(&self) -> (usize, usize) {
        match self {
            Self::Bitmask(matrix) => matrix.dims(),
            Self::Csr(matrix) => matrix.dims(),
        }
    }

    pub fn values(&self) -> &[f32] {
        match self {
            Self::Bitmask(matrix) => matrix.values(),
            Self::Csr(matrix) => matrix.values(),
        }
    }

    /// Calls `visit` with each column and value of a row, from left to right.
    #[inline]
    pub fn visit_row(&self, row: usize, mut visit: impl FnMut(usize, f32)) {
        match self {
            Self::Bitmask(matrix) => matrix.visit_row(row, visit),
            Self::Csr(matrix) => {
                let (columns, values) = matrix.row(row);
                columns.iter().zip(values).for_each(|(&c, &value)| visit(c as usize, value));
            }
        }
    }

    pub fn into_csr(self) -> Csr {
        match self {
            Self::Bitmask(matrix) => matrix.to_csr(),
            Self::Csr(matrix) => matrix,
        }
    }

    pub fn into_bitmask(self) -> Result<Bitmask> {
        match self {
            Self::Bitmask(matrix) => Ok(matrix),
            Self::Csr(matrix) => Bitmask::from_csr(matrix),
        }
    }

    pub fn check_finite(&self) -> Result<()> {
        match first_non_finite(self.values()).map(|at| self.values()[at]) {
            Some(value) => crate::error::fail!("the weights hold {value}: expected finite numbers"),
            None => Ok(()),
        }
    }

    /// Rounds the values and drops those that become zero. One that overflows is an error.
    pub fn rounded(self, float: Float) -> Result<Self> {
        if float.holds(self.values()) {
            return Ok(self);
        }
        let overflows = |value: &&f32| value.is_finite() && !float.round(**value).is_finite();
        if let Some(value) = self.values().iter().find(overflows) {
            crate::error::fail!("the value {value} is too large for {}", float.name());
        }
        Ok(Self::Csr(self.into_csr().map_values(|value| float.round(value))))
    }
}
