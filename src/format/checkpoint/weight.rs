//! What a layer's weight, or any other tensor, can be once it is read.

use super::raw::Raw;
use crate::element::Float;
use crate::error::Result;
use crate::format::{Host, Rounded};
#[cfg(feature = "burn")]
use {
    super::raw::{as_matrix, float_of},
    crate::{error::fail, format::Bitmask},
};

pub struct Weight {
    pub shape: Vec<usize>,
    pub values: Values,
}

/// The sparse kinds are finite, and have all sizes of the shape but its last as their rows.
pub enum Values {
    Dense(Raw),
    Sparse(Host, Float),
    Rounded(Rounded, Float),
}

impl Weight {
    pub fn dense(raw: Raw) -> Self {
        Self { shape: raw.shape.clone(), values: Values::Dense(raw) }
    }

    /// With its zeros.
    pub fn into_raw(self) -> Result<Raw> {
        Ok(match self.values {
            Values::Dense(raw) => raw,
            Values::Sparse(host, float) => Raw::of_floats(&host.to_dense()?, float, self.shape),
            Values::Rounded(matrix, float) => Raw::of_floats(&matrix.to_dense(), float, self.shape),
        })
    }

    /// Its non-zeros as exact values, and their type in the file.
    #[cfg(feature = "burn")]
    pub fn into_host(self) -> Result<(Host, Float)> {
        match self.values {
            Values::Dense(raw) => {
                let Some(float) = float_of(raw.dtype) else {
                    fail!("values of {:?}: expected f32, f16 or bf16", raw.dtype)
                };
                let host = Host::Bitmask(Bitmask::from_dense(
                    &raw.floats()?,
                    as_matrix(&raw.shape),
                    None,
                )?);
                host.check_finite().map(|()| (host, float))
            }
            Values::Sparse(host, float) => Ok((host, float)),
            Values::Rounded(matrix, float) => Ok((matrix.to_host().rounded(float)?, float)),
        }
    }
}
