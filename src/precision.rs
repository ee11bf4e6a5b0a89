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
    /// 8-bit floats (E4M3), times a scale for each output. For many tokens, Hopper's tensor cores multiply
    /// dense and 2:4 ones as they are, by inputs that are rounded to FP8 too. Otherwise a GPU widens them as it
    /// reads them, and the CPU holds them in 16 bits.
    Fp8,
}

/// The narrow precisions. Their values are called levels, and each is held as an `i8`, its code.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Bits {
    Eight,
    Four,
    Fp8,
}

/// Moved to their places in an f32, the bits of FP8 are short of their value by the biases' difference.
const FP8_BIASES: f32 = f32::from_bits((127 + 120) << 23);

impl Precision {
    /// `None` for exact values.
    pub(crate) fn bits(self) -> Option<Bits> {
        match self {
            Self::Exact => None,
            Self::Int8 => Some(Bits::Eight),
            Self::Int4 => Some(Bits::Four),
            Self::Fp8 => Some(Bits::Fp8),
        }
    }
}

impl Bits {
    pub fn count(self) -> usize {
        if self == Self::Four { 4 } else { 8 }
    }

    /// The number that stands for it in a file.
    pub fn tag(self) -> usize {
        if self == Self::Fp8 { 43 } else { self.count() }
    }

    pub fn of_tag(tag: i64) -> Option<Self> {
        [Self::Eight, Self::Four, Self::Fp8].into_iter().find(|bits| bits.tag() as i64 == tag)
    }

    /// The lowest level and the highest.
    #[inline(always)]
    pub fn range(self) -> (f32, f32) {
        match self {
            Self::Eight => (-128.0, 127.0),
            Self::Four => (-8.0, 7.0),
            Self::Fp8 => (-448.0, 448.0),
        }
    }

    /// The nearest level. `f32::round` would not be vectorised.
    #[inline(always)]
    pub fn nearest(self, value: f32) -> f32 {
        let value = value.clamp(self.range().0, self.range().1);
        let spacing = match self {
            Self::Fp8 => f32::from_bits((value.to_bits() & 0xff << 23).max(121 << 23)) / 8.0,
            _ => 1.0,
        };
        // A sum this large has no bits below the spacing.
        let shift = spacing * 12_582_912.0;
        value + shift - shift
    }

    #[inline(always)]
    pub fn code(self, level: f32) -> i8 {
        match self {
            Self::Fp8 => {
                let bits = (level / FP8_BIASES).to_bits();
                (bits >> 24 & 0x80 | bits >> 20 & 0x7f) as i8
            }
            _ => level as i8,
        }
    }

    /// FP8 has two codes for NaN, and none for infinity.
    #[inline(always)]
    pub fn level(self, code: i8) -> f32 {
        match self {
            Self::Fp8 if code & 0x7f == 0x7f => f32::NAN,
            Self::Fp8 => {
                f32::from_bits(((i32::from(code) << 20) as u32) & 0x87f0_0000) * FP8_BIASES
            }
            _ => code.into(),
        }
    }
}

impl From<Bits> for Precision {
    fn from(bits: Bits) -> Self {
        match bits {
            Bits::Eight => Self::Int8,
            Bits::Four => Self::Int4,
            Bits::Fp8 => Self::Fp8,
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
