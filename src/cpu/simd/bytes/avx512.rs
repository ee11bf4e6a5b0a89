//! AVX-512, with or without VNNI: one register.
//!
//! SAFETY, for every block here: the contract of [`Bytes`] gives the instructions and the memory.
#![allow(unsafe_op_in_unsafe_fn)]

use super::Bytes;
use super::avx2::Pair;
use crate::cpu::simd::avx512::Avx512;
use std::arch::x86_64::*;

#[inline]
pub fn has_vnni() -> bool {
    crate::cpu::simd::avx512::detected()
        && is_x86_feature_detected!("avx512vnni")
        && is_x86_feature_detected!("avx512dq")
}

#[target_feature(enable = "avx512vnni,avx512dq,avx512f,avx512bw,avx2,fma,f16c,bmi1,bmi2,popcnt")]
pub fn with_vnni<R>(body: impl FnOnce() -> R) -> R {
    body()
}

/// Whether a processor with VNNI can permute the bytes of a whole vector. The first ones cannot.
#[inline]
pub fn has_vbmi() -> bool {
    is_x86_feature_detected!("avx512vbmi")
}

#[derive(Clone, Copy)]
pub struct Single<const VNNI: bool, const VBMI: bool = false>(pub __m512i);

/// As assembly, since the kernels are not compiled for VBMI2, which the first chips with VNNI lack.
#[inline]
#[target_feature(enable = "avx512bw")]
unsafe fn expand_in_place(mask: u64, mut bytes: __m512i) -> __m512i {
    std::arch::asm!(
        "vpexpandb {bytes}{{{mask}}}{{z}}, {bytes}",
        bytes = inout(zmm_reg) bytes,
        mask = in(kreg) mask,
        options(nomem, nostack, preserves_flags),
    );
    bytes
}

/// As assembly, which stays in its place. The compiler would load all tokens first, and move sums to memory for them.
#[inline]
#[target_feature(enable = "avx512bw")]
unsafe fn permute(bytes: __m512i, positions: __m512i) -> __m512i {
    let result;
    std::arch::asm!(
        "vpermb {}, {}, {}",
        lateout(zmm_reg) result,
        in(zmm_reg) positions,
        in(zmm_reg) bytes,
        options(nomem, nostack, preserves_flags),
    );
    result
}

impl<const VNNI: bool, const VBMI: bool> Bytes for Single<VNNI, VBMI> {
    type Floats = Avx512;
    const IS_ROOMY: bool = true;
    const SATURATES: bool = !VNNI;

    #[inline(always)]
    unsafe fn splat(word: i32) -> Self {
        Self(_mm512_set1_epi32(word))
    }

    #[inline(always)]
    unsafe fn load(from: *const u8) -> Self {
        Self(_mm512_loadu_si512(from.cast()))
    }

    #[inline(always)]
    unsafe fn load_quarter(from: *const u8) -> Self {
        let sixteen = _mm_loadu_si128(from.cast());
        // On Zen 5 the broadcast takes about as long as a token's two products.
        Self(if VBMI { _mm512_zextsi128_si512(sixteen) } else { _mm512_broadcast_i32x4(sixteen) })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut u8) {
        _mm512_storeu_si512(to.cast(), self.0);
    }

    #[inline(always)]
    unsafe fn add_bytes(self, other: Self) -> Self {
        Self(_mm512_add_epi8(self.0, other.0))
    }

    #[inline(always)]
    unsafe fn field(self, shift: u32, mask: u8) -> Self {
        let shifted = _mm512_srl_epi16(self.0, _mm_cvtsi32_si128(shift as i32));
        Self(_mm512_and_si512(shifted, _mm512_set1_epi8(mask as i8)))
    }

    #[inline(always)]
    unsafe fn shuffle(self, positions: Self) -> Self {
        Self(match VBMI {
            true => permute(self.0, positions.0),
            false => _mm512_shuffle_epi8(self.0, positions.0),
        })
    }

    #[inline(always)]
    unsafe fn dot(self, inputs: Self, weights: Self) -> Self {
        if VNNI {
            return Self(_mm512_dpbusd_epi32(self.0, inputs.0, weights.0));
        }
        let pairs = _mm512_maddubs_epi16(inputs.0, weights.0);
        Self(_mm512_add_epi32(self.0, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1))))
    }

    #[inline(always)]
    unsafe fn to_floats(self) -> Self::Floats {
        Avx512(_mm512_cvtepi32_ps(self.0))
    }

    #[inline(always)]
    unsafe fn interleave(rows: [Self; 4]) -> [Self; 4] {
        let [Self(a), Self(b), Self(c), Self(d)] = rows;
        let low = (_mm512_unpacklo_epi8(a, b), _mm512_unpacklo_epi8(c, d));
        let high = (_mm512_unpackhi_epi8(a, b), _mm512_unpackhi_epi8(c, d));
        [
            Self(_mm512_unpacklo_epi16(low.0, low.1)),
            Self(_mm512_unpackhi_epi16(low.0, low.1)),
            Self(_mm512_unpacklo_epi16(high.0, high.1)),
            Self(_mm512_unpackhi_epi16(high.0, high.1)),
        ]
    }

    #[inline(always)]
    unsafe fn expand(mask: u64, from: *const u8) -> Self {
        let Pair([low, high]) = Pair::<false>::expand(mask, from);
        Self(_mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high))
    }

    #[inline(always)]
    fn expands_natively() -> bool {
        is_x86_feature_detected!("avx512vbmi2")
    }

    #[inline(always)]
    unsafe fn expand_natively(mask: u64, from: *const u8) -> Self {
        Self(expand_in_place(mask, Self::load(from).0))
    }
}
