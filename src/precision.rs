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

/// The quantised precisions. Their values are called levels, and each is held as an `i8`, its code.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Bits {
    Eight,
    Four,
    Fp8,
}

/// Moved to their places in an f32, the bits of FP8 are short of their value by the biases' difference.
const FP8_BIASES: f32 = f32::from_bits((127 + 120) << 23);

/// What there is to know of a kind of levels, but for its kernels.
struct Row {
    bits: Bits,
    precision: Precision,
    /// The bits of one level.
    count: usize,
    /// The number that stands for it in a file.
    tag: usize,
    /// The lowest level and the highest.
    range: (f32, f32),
}

/// In the order of `Bits`.
#[rustfmt::skip]
const ROWS: [Row; 3] = [
    Row { bits: Bits::Eight, precision: Precision::Int8, count: 8, tag: 8, range: (-128.0, 127.0) },
    Row { bits: Bits::Four, precision: Precision::Int4, count: 4, tag: 4, range: (-8.0, 7.0) },
    Row { bits: Bits::Fp8, precision: Precision::Fp8, count: 8, tag: 43, range: (-448.0, 448.0) },
];

impl Precision {
    /// `None` for exact values.
    pub(crate) fn bits(self) -> Option<Bits> {
        ROWS.iter().find(|row| row.precision == self).map(|row| row.bits)
    }
}

impl Bits {
    #[inline(always)]
    pub fn count(self) -> usize {
        ROWS[self as usize].count
    }

    pub fn tag(self) -> usize {
        ROWS[self as usize].tag
    }

    pub fn of_tag(tag: i64) -> Option<Self> {
        ROWS.iter().find(|row| row.tag as i64 == tag).map(|row| row.bits)
    }

    #[inline(always)]
    pub fn range(self) -> (f32, f32) {
        ROWS[self as usize].range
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
        ROWS[bits as usize].precision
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
        match ROWS.iter().map(|row| row.precision).chain([Self::Exact]).find(is_named) {
            Some(precision) => Ok(precision),
            None => fail!("values {text:?}: expected exact, int8, int4 or fp8"),
        }
    }
}
