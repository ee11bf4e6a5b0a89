//! What a layer's weight, or any other tensor, can be once it is read.

use super::raw::Raw;
use crate::element::Float;
use crate::error::Result;
use crate::format::Stored;

pub struct Weight {
    pub shape: Vec<usize>,
    pub values: Values,
}

pub enum Values {
    /// Any tensor, as its file has it.
    Dense(Raw),
    /// It is finite, and has all sizes of the shape but its last as its rows. The file names this type for it.
    Matrix(Stored, Float),
}

impl Weight {
    pub fn dense(raw: Raw) -> Self {
        Self { shape: raw.shape.clone(), values: Values::Dense(raw) }
    }

    /// With its zeros.
    pub fn into_raw(self) -> Result<Raw> {
        Ok(match self.values {
            Values::Dense(raw) => raw,
            Values::Matrix(matrix, float) => Raw::of_floats(&matrix.to_dense()?, float, self.shape),
        })
    }

    /// Its non-zeros or its levels.
    #[cfg(feature = "burn")]
    pub fn into_stored(self) -> Result<Stored> {
        use super::raw::{as_matrix, float_of};
        use crate::format::{Bitmask, Host};
        let raw = match self.values {
            Values::Dense(raw) => raw,
            Values::Matrix(matrix, _) => return Ok(matrix),
        };
        crate::error::ensure!(
            float_of(raw.dtype).is_some(),
            "values of {:?}: expected f32, f16 or bf16",
            raw.dtype
        );
        let host = Host::Bitmask(Bitmask::from_dense(&raw.floats()?, as_matrix(&raw.shape), None)?);
        host.check_finite().map(|()| Stored::Exact(host))
    }
}
