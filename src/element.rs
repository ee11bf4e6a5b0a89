//! The number types that weights are held in.

use half::{bf16, f16};
use rayon::prelude::*;

/// The type of a layer: that of its inputs, its results and its exact weights.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Float {
    F32,
    F16,
    BF16,
}

impl Float {
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
        }
    }

    pub fn bytes(self) -> usize {
        with_element!(self, T => size_of::<T>())
    }

    pub fn round(self, value: f32) -> f32 {
        with_element!(self, T => T::narrow(value).widen())
    }

    /// The bits of a value in f16 or, for the other types, in bf16.
    #[cfg(feature = "cuda")]
    pub fn to_half_bits(self, value: f32) -> u16 {
        if self == Self::F16 {
            f16::from_f32(value).to_bits()
        } else {
            bf16::from_f32(value).to_bits()
        }
    }

    /// The smallest type that holds all of `values` exactly.
    pub fn narrowest(values: &[f32]) -> Self {
        [Self::BF16, Self::F16].into_iter().find(|float| float.holds(values)).unwrap_or(Self::F32)
    }

    pub fn holds(self, values: &[f32]) -> bool {
        let exact = |&value: &f32| self.round(value).to_bits() == value.to_bits();
        self == Self::F32 || values.par_chunks(1 << 16).all(|chunk| chunk.iter().all(exact))
    }

    /// The inverse of `to_bytes`.
    pub fn to_floats(self, bytes: &[u8]) -> Vec<f32> {
        with_element!(self, T => bytes.chunks_exact(size_of::<T>()).map(|one| bytemuck::pod_read_unaligned::<T>(one).widen()).collect())
    }

    /// The values rounded to this type, as bytes.
    pub fn to_bytes(self, values: &[f32]) -> Vec<u8> {
        with_element!(self, T => {
            bytemuck::pod_collect_to_vec(&values.iter().map(|&v| T::narrow(v)).collect::<Vec<_>>())
        })
    }
}

pub(crate) trait Element: bytemuck::Pod + Default + Send + Sync {
    const FLOAT: Float;

    fn narrow(value: f32) -> Self;
    fn widen(self) -> f32;
}

macro_rules! element {
    ($type:ty, $float:ident, $narrow:expr) => {
        impl Element for $type {
            const FLOAT: Float = Float::$float;

            #[inline(always)]
            fn narrow(value: f32) -> Self {
                $narrow(value)
            }

            #[inline(always)]
            fn widen(self) -> f32 {
                self.into()
            }
        }
    };
}
element!(f32, F32, std::convert::identity);
element!(f16, F16, f16::from_f32);
element!(bf16, BF16, bf16::from_f32);

/// Evaluates an expression with a type name bound to the element of a float type.
macro_rules! with_element {
    ($float:expr, $name:ident => $body:expr) => {
        match $float {
            $crate::element::Float::F32 => {
                type $name = f32;
                $body
            }
            $crate::element::Float::F16 => {
                type $name = half::f16;
                $body
            }
            $crate::element::Float::BF16 => {
                type $name = half::bf16;
                $body
            }
        }
    };
}
pub(crate) use with_element;

#[cfg(feature = "candle")]
impl From<Float> for candle_core::DType {
    fn from(float: Float) -> Self {
        with_element!(float, T => <T as candle_core::WithDType>::DTYPE)
    }
}

#[cfg(feature = "candle")]
impl TryFrom<candle_core::DType> for Float {
    type Error = crate::Error;

    fn try_from(dtype: candle_core::DType) -> Result<Self, Self::Error> {
        match dtype {
            candle_core::DType::F32 => Ok(Self::F32),
            candle_core::DType::F16 => Ok(Self::F16),
            candle_core::DType::BF16 => Ok(Self::BF16),
            other => crate::error::fail!("dtype {}: expected f32, f16 or bf16", other.as_str()),
        }
    }
}
