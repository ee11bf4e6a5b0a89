//! AVX-512 F and BW: one register.
//!
//! SAFETY, for every block here: the contract of [`Lanes`] gives the instructions and the memory.
#![allow(unsafe_op_in_unsafe_fn)]

use super::{LANES, Lanes};
use crate::element::{Element, Float};
use std::arch::x86_64::*;

pub fn detected() -> bool {
    super::avx2::detected()
        && is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
}

#[target_feature(enable = "avx512f,avx512bw,avx2,fma,f16c,bmi1,bmi2,popcnt")]
pub fn enabled<R>(body: impl FnOnce() -> R) -> R {
    body()
}

#[derive(Clone, Copy)]
pub struct Avx512(pub __m512);

#[inline(always)]
fn first(count: usize) -> u16 {
    ((1u32 << count) - 1) as u16
}

/// On AMD the instruction is slow from memory, and waits for its destination's old value. The
/// compiler would fold the load into it, and chain a loop's expansions through one register.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn expand_in_place(mask: u16, mut values: __m512) -> __m512 {
    std::arch::asm!(
        "vexpandps {values}{{{mask}}}{{z}}, {values}",
        values = inout(zmm_reg) values,
        mask = in(kreg) mask,
        options(pure, nomem, nostack, preserves_flags),
    );
    values
}

impl Lanes for Avx512 {
    const REGISTERS: usize = 32;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self(_mm512_set1_ps(value))
    }

    #[inline(always)]
    unsafe fn splat_from<T: Element>(from: *const T) -> Self {
        Self(match T::FLOAT {
            Float::F32 => _mm512_set1_ps(*from.cast()),
            Float::F16 => _mm512_cvtph_ps(_mm256_set1_epi16(*from.cast())),
            Float::BF16 => {
                _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_set1_epi16(*from.cast())))
            }
        })
    }

    #[inline(always)]
    unsafe fn load<T: Element>(from: *const T) -> Self {
        Self(match T::FLOAT {
            Float::F32 => _mm512_loadu_ps(from.cast()),
            Float::F16 => _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())),
            Float::BF16 => {
                let wide = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()));
                _mm512_castsi512_ps(_mm512_slli_epi32::<16>(wide))
            }
        })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        _mm512_storeu_ps(to, self.0);
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        Self(_mm512_add_ps(self.0, other.0))
    }

    #[inline(always)]
    unsafe fn mul(self, other: Self) -> Self {
        Self(_mm512_mul_ps(self.0, other.0))
    }

    #[inline(always)]
    unsafe fn max(self, other: Self) -> Self {
        Self(_mm512_max_ps(self.0, other.0))
    }

    #[inline(always)]
    unsafe fn add_product(self, a: Self, b: Self) -> Self {
        Self(_mm512_fmadd_ps(a.0, b.0, self.0))
    }

    #[inline(always)]
    unsafe fn low_bytes(self) -> [u8; LANES] {
        bytemuck::cast(_mm512_cvtepi32_epi8(_mm512_castps_si512(self.0)))
    }

    #[inline(always)]
    unsafe fn peak(self) -> f32 {
        f32::from_bits(_mm512_reduce_max_epu32(_mm512_castps_si512(_mm512_abs_ps(self.0))))
    }

    #[inline(always)]
    unsafe fn sum(self) -> f32 {
        _mm512_reduce_add_ps(self.0)
    }

    #[inline(always)]
    unsafe fn expand<T: Element>(mask: u16, from: *const T) -> Self {
        Self(expand_in_place(mask, Self::load(from).0))
    }

    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        Self(_mm512_maskz_loadu_ps(first(count), from))
    }

    #[inline(always)]
    unsafe fn load_evens(from: *const f32, count: usize) -> Self {
        let wanted = u32::MAX >> (33 - 2 * count);
        let low = _mm512_maskz_loadu_ps(wanted as u16, from);
        let high = _mm512_maskz_loadu_ps((wanted >> 16) as u16, from.wrapping_add(LANES));
        let evens = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
        Self(_mm512_permutex2var_ps(low, evens, high))
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        _mm512_mask_storeu_ps(to, first(count), self.0);
    }

    #[inline(always)]
    unsafe fn gather(table: *const f32, indices: *const u32) -> Self {
        Self(_mm512_i32gather_ps::<4>(_mm512_loadu_si512(indices.cast()), table))
    }

    #[inline(always)]
    unsafe fn transpose(mut rows: [Self; LANES]) -> [Self; LANES] {
        // Interleaving row i with row i + 8, four times over, is a transposition.
        let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
        let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
        for _ in 0..4 {
            let before = rows;
            for i in 0..8 {
                rows[2 * i].0 = _mm512_permutex2var_ps(before[i].0, low, before[i + 8].0);
                rows[2 * i + 1].0 = _mm512_permutex2var_ps(before[i].0, high, before[i + 8].0);
            }
        }
        rows
    }

    #[inline(always)]
    unsafe fn at_least(keys: &[i32; LANES], lowest: i32) -> u16 {
        _mm512_cmpge_epi32_mask(_mm512_loadu_si512(keys.as_ptr().cast()), _mm512_set1_epi32(lowest))
    }

    #[inline(always)]
    unsafe fn transpose_bits(columns: &[u16; 64]) -> [u64; LANES] {
        let left = _mm512_loadu_si512(columns.as_ptr().cast());
        let right = _mm512_loadu_si512(columns.as_ptr().add(32).cast());
        let halves = [(left, right), (_mm512_srli_epi16::<8>(left), _mm512_srli_epi16::<8>(right))];
        let mut rows = [0; LANES];
        for (half, (left, right)) in halves.into_iter().enumerate() {
            let left = _mm512_castsi256_si512(_mm512_cvtepi16_epi8(left));
            let bytes = _mm512_inserti64x4::<1>(left, _mm512_cvtepi16_epi8(right));
            for bit in 0..8 {
                rows[8 * half + bit] = _mm512_test_epi8_mask(bytes, _mm512_set1_epi8(1 << bit));
            }
        }
        rows
    }
}
