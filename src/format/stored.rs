//! A weight in host memory, whichever its precision.

use super::{Host, Rounded};
use crate::error::Result;

#[derive(Debug, Clone)]
pub enum Stored {
    Exact(Host),
    Levels(Rounded),
}

impl Stored {
    pub fn dims(&self) -> (usize, usize) {
        match self {
            Self::Exact(matrix) => matrix.dims(),
            Self::Levels(matrix) => matrix.dims(),
        }
    }

    pub fn nnz(&self) -> usize {
        match self {
            Self::Exact(matrix) => matrix.values().len(),
            Self::Levels(matrix) => matrix.mask().count(),
        }
    }

    /// Row-major.
    pub fn to_dense(&self) -> Result<Vec<f32>> {
        match self {
            Self::Exact(matrix) => matrix.to_dense(),
            Self::Levels(matrix) => Ok(matrix.to_dense()),
        }
    }

    /// The weights as exact values, less those that are zero.
    pub fn into_host(self) -> Host {
        match self {
            Self::Exact(matrix) => matrix,
            Self::Levels(matrix) => matrix.to_host(),
        }
    }
}
