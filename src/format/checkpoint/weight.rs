//! What a layer's weight, or any other tensor, can be once it is read.

use super::raw::Raw;
use crate::element::Float;
use crate::error::Result;
use crate::format::{Stored, each_transposed, matrix_dims};

pub struct Weight {
    pub shape: Vec<usize>,
    pub values: Values,
}

pub enum Values {
    /// Any tensor, as its file has it.
    Dense(Raw),
    /// It is finite, and has all sizes of the shape but its last as its rows. The file names this type for it.
    Matrix(Stored, Float),
    /// The same for the matrix of a convolution, whose shape is that of its kernel.
    Convolution(Stored, Float),
}

impl Weight {
    pub fn dense(raw: Raw) -> Self {
        Self { shape: raw.shape.clone(), values: Values::Dense(raw) }
    }

    /// With its zeros. A compressed one comes in `float`, or else in the type that its file names.
    pub fn into_raw_as(self, float: Option<Float>) -> Result<Raw> {
        let (values, own) = match self.values {
            Values::Dense(raw) => return Ok(raw),
            Values::Matrix(matrix, own) => (matrix.to_dense()?, own),
            Values::Convolution(matrix, own) => (
                each_transposed(
                    &matrix.to_dense()?,
                    (self.shape[2..].iter().product(), self.shape[1]),
                    1,
                ),
                own,
            ),
        };
        Ok(Raw::of_floats(&values, float.unwrap_or(own), self.shape))
    }

    pub fn into_raw(self) -> Result<Raw> {
        self.into_raw_as(None)
    }

    /// A convolution's weight as its matrix. A matrix stays as it is.
    pub fn into_patch_order(self) -> Result<Self> {
        let ((rows, cols), 3..) = (matrix_dims(&self.shape), self.shape.len()) else {
            return Ok(self);
        };
        if let Values::Convolution(matrix, float) = self.values {
            return Ok(Self { shape: vec![rows, cols], values: Values::Matrix(matrix, float) });
        }
        let Raw { dtype, shape, bytes } = self.into_raw()?;
        let bytes =
            each_transposed(&bytes, (shape[1], shape[2..].iter().product()), dtype.bitsize() / 8);
        Ok(Self::dense(Raw { dtype, shape: vec![rows, cols], bytes }))
    }

    /// Its non-zeros or its levels.
    #[cfg(feature = "burn")]
    pub fn into_stored(self) -> Result<Stored> {
        use super::raw::{as_matrix, float_of};
        use crate::format::{Bitmask, Host};
        let raw = match self.values {
            Values::Dense(raw) => raw,
            Values::Matrix(matrix, _) | Values::Convolution(matrix, _) => return Ok(matrix),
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
