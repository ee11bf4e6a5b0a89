//! How the kept weights are stored.

use crate::error::{Error, Result, fail};
use std::{fmt, str::FromStr};

/// How a layer stores the weights that it keeps. As text, its name in lower case.
///
/// ```
/// use candle_sparse::Precision;
///
/// assert_eq!("int4".parse::<Precision>()?, Precision::Int4);
/// # Ok::<(), candle_sparse::Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Default)]
#[non_exhaustive]
pub enum Precision {
    /// In the layer's own float type.
    #[default]
    Exact,
    /// Whole numbers from -128 to 127, times a scale for each output.
    Int8,
    /// Whole numbers from -8 to 7, times a scale for every 64 kept weights or more of an output.
    Int4,
    /// 8-bit floats. No kernel takes them yet, so rounding to them is refused.
    Fp8,
}

/// The precisions that are whole numbers, which are called levels.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Bits {
    Eight,
    Four,
}

impl Precision {
    /// `None` for exact values.
    pub(crate) fn bits(self) -> Result<Option<Bits>> {
        match self {
            Self::Exact => Ok(None),
            Self::Int8 => Ok(Some(Bits::Eight)),
            Self::Int4 => Ok(Some(Bits::Four)),
            Self::Fp8 => {
                fail!("values of fp8, which no kernel takes: expected exact, int8 or int4")
            }
        }
    }
}

impl Bits {
    pub fn count(self) -> usize {
        match self {
            Self::Eight => 8,
            Self::Four => 4,
        }
    }

    /// The lowest level and the highest.
    pub fn range(self) -> (f32, f32) {
        let half = (1 << (self.count() - 1)) as f32;
        (-half, half - 1.0)
    }
}

impl From<Bits> for Precision {
    fn from(bits: Bits) -> Self {
        match bits {
            Bits::Eight => Self::Int8,
            Bits::Four => Self::Int4,
        }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_named = |precision: &Self| precision.to_string().eq_ignore_ascii_case(text.trim());
        match [Self::Exact, Self::Int8, Self::Int4, Self::Fp8].into_iter().find(is_named) {
            Some(precision) => Ok(precision),
            None => fail!("values {text:?}: expected exact, int8, int4 or fp8"),
        }
    }
}
