//! AVX2, with or without AVX-VNNI: two registers.
//!
//! SAFETY, for every block here: the contract of [`Bytes`] gives the instructions and the memory.
#![allow(unsafe_op_in_unsafe_fn)]

use super::{Bytes, expansion};
use crate::cpu::simd::avx2::{Avx2, detected};
use std::arch::x86_64::*;

pub fn has_vnni() -> bool {
    detected() && is_x86_feature_detected!("avxvnni")
}

#[target_feature(enable = "avxvnni,avx2,fma,f16c,bmi1,bmi2,popcnt")]
pub fn with_vnni<R>(body: impl FnOnce() -> R) -> R {
    body()
}

#[derive(Clone, Copy)]
pub struct Pair<const VNNI: bool>(pub(super) [__m256i; 2]);

/// An expression for each register. A closure would not be compiled for the instruction set.
macro_rules! both {
    ($half:ident => $body:expr) => {
        [
            {
                let $half = 0;
                $body
            },
            {
                let $half = 1;
                $body
            },
        ]
    };
}

#[inline(always)]
unsafe fn expand_quarter(mask: u64, from: *const u8, quarter: usize) -> __m128i {
    let (start, [low, high]) = expansion(mask, quarter);
    _mm_shuffle_epi8(
        _mm_loadu_si128(from.add(start).cast()),
        _mm_set_epi64x(high as i64, low as i64),
    )
}

impl<const VNNI: bool> Bytes for Pair<VNNI> {
    type Floats = Avx2;
    const SATURATES: bool = !VNNI;

    #[inline(always)]
    unsafe fn splat(word: i32) -> Self {
        Self([_mm256_set1_epi32(word); 2])
    }

    #[inline(always)]
    unsafe fn load(from: *const u8) -> Self {
        Self(both!(i => _mm256_loadu_si256(from.add(32 * i).cast())))
    }

    #[inline(always)]
    unsafe fn load_quarter(from: *const u8) -> Self {
        Self([_mm256_broadcastsi128_si256(_mm_loadu_si128(from.cast())); 2])
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut u8) {
        to.cast::<[__m256i; 2]>().write_unaligned(self.0);
    }

    #[inline(always)]
    unsafe fn add_bytes(self, other: Self) -> Self {
        Self(both!(i => _mm256_add_epi8(self.0[i], other.0[i])))
    }

    #[inline(always)]
    unsafe fn field(self, shift: u32, mask: u8) -> Self {
        let (shift, mask) = (_mm_cvtsi32_si128(shift as i32), _mm256_set1_epi8(mask as i8));
        Self(both!(i => _mm256_and_si256(_mm256_srl_epi16(self.0[i], shift), mask)))
    }

    #[inline(always)]
    unsafe fn shuffle(self, positions: Self) -> Self {
        Self(both!(i => _mm256_shuffle_epi8(self.0[i], positions.0[i])))
    }

    #[inline(always)]
    unsafe fn dot(self, inputs: Self, weights: Self) -> Self {
        if VNNI {
            return Self(both!(i => _mm256_dpbusd_avx_epi32(self.0[i], inputs.0[i], weights.0[i])));
        }
        let pairs = Self(both!(i => _mm256_maddubs_epi16(inputs.0[i], weights.0[i])));
        let ones = _mm256_set1_epi16(1);
        Self(both!(i => _mm256_add_epi32(self.0[i], _mm256_madd_epi16(pairs.0[i], ones))))
    }

    #[inline(always)]
    unsafe fn to_floats(self) -> Self::Floats {
        Avx2(both!(i => _mm256_cvtepi32_ps(self.0[i])))
    }

    #[inline(always)]
    unsafe fn interleave(rows: [Self; 4]) -> [Self; 4] {
        let [Self(a), Self(b), Self(c), Self(d)] = rows;
        let low = both!(i => (_mm256_unpacklo_epi8(a[i], b[i]), _mm256_unpacklo_epi8(c[i], d[i])));
        let high = both!(i => (_mm256_unpackhi_epi8(a[i], b[i]), _mm256_unpackhi_epi8(c[i], d[i])));
        [
            Self(both!(i => _mm256_unpacklo_epi16(low[i].0, low[i].1))),
            Self(both!(i => _mm256_unpackhi_epi16(low[i].0, low[i].1))),
            Self(both!(i => _mm256_unpacklo_epi16(high[i].0, high[i].1))),
            Self(both!(i => _mm256_unpackhi_epi16(high[i].0, high[i].1))),
        ]
    }

    #[inline(always)]
    unsafe fn expand(mask: u64, from: *const u8) -> Self {
        Self(both!(i => {
            _mm256_set_m128i(expand_quarter(mask, from, 2 * i + 1), expand_quarter(mask, from, 2 * i))
        }))
    }
}
