//! What a layer's weight, or any other tensor, can be once it is read.

use super::raw::Raw;
use crate::element::Float;
use crate::error::Result;
use crate::format::{Host, Rounded};
#[cfg(feature = "burn")]
use {
    super::raw::{as_matrix, float_of},
    crate::{
        error::ensure,
        format::{Bitmask, Stored},
    },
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

    /// Its non-zeros or its levels.
    #[cfg(feature = "burn")]
    pub fn into_stored(self) -> Result<Stored> {
        match self.values {
            Values::Dense(raw) => {
                ensure!(
                    float_of(raw.dtype).is_some(),
                    "values of {:?}: expected f32, f16 or bf16",
                    raw.dtype
                );
                let host = Host::Bitmask(Bitmask::from_dense(
                    &raw.floats()?,
                    as_matrix(&raw.shape),
                    None,
                )?);
                host.check_finite().map(|()| Stored::Exact(host))
            }
            Values::Sparse(host, _) => Ok(Stored::Exact(host)),
            Values::Rounded(matrix, _) => Ok(Stored::Levels(matrix)),
        }
    }
}
