//! A weight in host memory, whichever its precision: what is read, fitted and written.

use super::{Host, Rounded};
use crate::error::Result;

#[derive(Debug, Clone)]
pub enum Stored {
    Exact(Host),
    Levels(Rounded),
}

impl Stored {
    #[cfg(feature = "burn")]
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

    #[cfg(feature = "candle")]
    pub fn mask(&self) -> Result<std::sync::Arc<super::Mask>> {
        Ok(match self {
            Self::Exact(Host::Bitmask(matrix)) => matrix.mask().clone(),
            Self::Exact(matrix) => matrix.clone().into_bitmask()?.mask().clone(),
            Self::Levels(matrix) => matrix.mask().clone(),
        })
    }

    /// Row-major.
    pub fn to_dense(&self) -> Result<Vec<f32>> {
        match self {
            Self::Exact(matrix) => matrix.to_dense(),
            Self::Levels(matrix) => Ok(matrix.to_dense()),
        }
    }

    /// The weights as exact values, less those that are zero.
    #[cfg(feature = "burn")]
    pub fn into_host(self) -> Host {
        match self {
            Self::Exact(matrix) => matrix,
            Self::Levels(matrix) => matrix.to_host(),
        }
    }
}
