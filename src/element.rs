//! The number types that weights are held in.

use half::{bf16, f16};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Precision {
    F32,
    F16,
    BF16,
}

impl Precision {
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
}

pub(crate) trait Element: bytemuck::Pod + Default + Send + Sync {
    const PRECISION: Precision;

    fn narrow(value: f32) -> Self;
    fn widen(self) -> f32;
}

macro_rules! element {
    ($type:ty, $precision:ident, $narrow:expr) => {
        impl Element for $type {
            const PRECISION: Precision = Precision::$precision;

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

/// Evaluates an expression with a type name bound to the element of a precision.
macro_rules! with_element {
    ($precision:expr, $name:ident => $body:expr) => {
        match $precision {
            $crate::element::Precision::F32 => {
                type $name = f32;
                $body
            }
            $crate::element::Precision::F16 => {
                type $name = half::f16;
                $body
            }
            $crate::element::Precision::BF16 => {
                type $name = half::bf16;
                $body
            }
        }
    };
}
pub(crate) use with_element;

#[cfg(feature = "candle")]
impl From<Precision> for candle_core::DType {
    fn from(precision: Precision) -> Self {
        with_element!(precision, T => <T as candle_core::WithDType>::DTYPE)
    }
}

#[cfg(feature = "candle")]
impl TryFrom<candle_core::DType> for Precision {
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
