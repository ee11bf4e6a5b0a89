//! AVX2 with FMA and F16C: two registers.
//!
//! SAFETY, for every block here: the contract of [`Lanes`] gives the instructions and the memory.
#![allow(unsafe_op_in_unsafe_fn)]

use super::{LANES, Lanes};
use crate::element::{Element, Float};
use std::arch::x86_64::*;

pub fn detected() -> bool {
    is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
        && is_x86_feature_detected!("f16c")
        && is_x86_feature_detected!("bmi1")
        && is_x86_feature_detected!("bmi2")
        && is_x86_feature_detected!("popcnt")
}

#[target_feature(enable = "avx2,fma,f16c,bmi1,bmi2,popcnt")]
pub fn enabled<R>(body: impl FnOnce() -> R) -> R {
    body()
}

#[derive(Clone, Copy)]
pub struct Avx2(pub(super) [__m256; 2]);

#[repr(align(32))]
struct Sources([[i32; 8]; 256]);

/// For each mask, the value that each lane takes, or -1 for none.
static SOURCES: Sources = {
    let mut table = [[-1; 8]; 256];
    let mut at = 0;
    while at < 256 * 8 {
        let (mask, lane) = (at / 8, at % 8);
        if mask >> lane & 1 == 1 {
            table[mask][lane] = (mask & ((1 << lane) - 1)).count_ones() as i32;
        }
        at += 1;
    }
    Sources(table)
};

#[inline(always)]
unsafe fn load_eight<T: Element>(from: *const T) -> __m256 {
    match T::FLOAT {
        Float::F32 => _mm256_loadu_ps(from.cast()),
        Float::F16 => _mm256_cvtph_ps(_mm_loadu_si128(from.cast())),
        Float::BF16 => {
            let wide = _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()));
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(wide))
        }
    }
}

#[inline(always)]
unsafe fn expand_eight<T: Element>(mask: u8, from: *const T) -> __m256 {
    let sources = _mm256_load_si256(SOURCES.0[usize::from(mask)].as_ptr().cast());
    let spread = _mm256_permutevar8x32_ps(load_eight(from), sources);
    _mm256_blendv_ps(spread, _mm256_setzero_ps(), _mm256_castsi256_ps(sources))
}

#[inline(always)]
unsafe fn transpose_eight(mut rows: [__m256; 8]) -> [__m256; 8] {
    // Two interleavings transpose each 4 x 4 quarter; then two of the quarters change places.
    for _ in 0..2 {
        let before = rows;
        for i in [0, 1, 4, 5] {
            let to = i + i % 4;
            rows[to] = _mm256_unpacklo_ps(before[i], before[i + 2]);
            rows[to + 1] = _mm256_unpackhi_ps(before[i], before[i + 2]);
        }
    }
    let before = rows;
    for i in 0..4 {
        rows[i] = _mm256_permute2f128_ps::<0x20>(before[i], before[i + 4]);
        rows[i + 4] = _mm256_permute2f128_ps::<0x31>(before[i], before[i + 4]);
    }
    rows
}

impl Lanes for Avx2 {
    const REGISTERS: usize = 8;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self([_mm256_set1_ps(value); 2])
    }

    #[inline(always)]
    unsafe fn splat_from<T: Element>(from: *const T) -> Self {
        Self(
            [match T::FLOAT {
                Float::F32 => _mm256_set1_ps(*from.cast()),
                Float::F16 => _mm256_cvtph_ps(_mm_set1_epi16(*from.cast())),
                Float::BF16 => {
                    _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_set1_epi16(*from.cast())))
                }
            }; 2],
        )
    }

    #[inline(always)]
    unsafe fn load<T: Element>(from: *const T) -> Self {
        Self([load_eight(from), load_eight(from.add(8))])
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        _mm256_storeu_ps(to, self.0[0]);
        _mm256_storeu_ps(to.add(8), self.0[1]);
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        Self([_mm256_add_ps(self.0[0], other.0[0]), _mm256_add_ps(self.0[1], other.0[1])])
    }

    #[inline(always)]
    unsafe fn mul(self, other: Self) -> Self {
        Self([_mm256_mul_ps(self.0[0], other.0[0]), _mm256_mul_ps(self.0[1], other.0[1])])
    }

    #[inline(always)]
    unsafe fn max(self, other: Self) -> Self {
        Self([_mm256_max_ps(self.0[0], other.0[0]), _mm256_max_ps(self.0[1], other.0[1])])
    }

    #[inline(always)]
    unsafe fn add_product(self, Self(a): Self, Self(b): Self) -> Self {
        Self([_mm256_fmadd_ps(a[0], b[0], self.0[0]), _mm256_fmadd_ps(a[1], b[1], self.0[1])])
    }

    #[inline(always)]
    unsafe fn low_bytes(self) -> [u8; LANES] {
        let picks = _mm256_set1_epi32(0x0c08_0400);
        let low = _mm256_shuffle_epi8(_mm256_castps_si256(self.0[0]), picks);
        let both = _mm256_blend_epi32::<0x22>(
            low,
            _mm256_shuffle_epi8(_mm256_castps_si256(self.0[1]), picks),
        );
        let ordered = _mm256_permutevar8x32_epi32(both, _mm256_setr_epi32(0, 4, 1, 5, 0, 0, 0, 0));
        bytemuck::cast(_mm256_castsi256_si128(ordered))
    }

    #[inline(always)]
    unsafe fn peak(self) -> f32 {
        let sign = _mm256_set1_ps(-0.0);
        let low = _mm256_castps_si256(_mm256_andnot_ps(sign, self.0[0]));
        let eight = _mm256_max_epi32(low, _mm256_castps_si256(_mm256_andnot_ps(sign, self.0[1])));
        let four =
            _mm_max_epi32(_mm256_castsi256_si128(eight), _mm256_extracti128_si256::<1>(eight));
        let two = _mm_max_epi32(four, _mm_shuffle_epi32::<0x4e>(four));
        f32::from_bits(_mm_cvtsi128_si32(_mm_max_epi32(two, _mm_shuffle_epi32::<0xb1>(two))) as u32)
    }

    #[inline(always)]
    unsafe fn sum(self) -> f32 {
        let eight = _mm256_add_ps(self.0[0], self.0[1]);
        let four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
        let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
    }

    #[inline(always)]
    unsafe fn expand<T: Element>(mask: u16, from: *const T) -> Self {
        let [low, high] = mask.to_le_bytes();
        Self([expand_eight(low, from), expand_eight(high, from.add(low.count_ones() as usize))])
    }

    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        let left = _mm256_sub_epi32(
            _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7),
            _mm256_set1_epi32(count as i32),
        );
        let right = _mm256_add_epi32(left, _mm256_set1_epi32(8));
        Self([_mm256_maskload_ps(from, left), _mm256_maskload_ps(from.wrapping_add(8), right)])
    }

    #[inline(always)]
    unsafe fn transpose(rows: [Self; LANES]) -> [Self; LANES] {
        let mut columns = rows;
        for (down, across) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            let mut block = [_mm256_setzero_ps(); 8];
            for (vector, row) in block.iter_mut().zip(&rows[8 * down..]) {
                *vector = row.0[across];
            }
            for (column, vector) in columns[8 * across..].iter_mut().zip(transpose_eight(block)) {
                column.0[down] = vector;
            }
        }
        columns
    }

    #[inline(always)]
    unsafe fn at_least(keys: &[i32; LANES], lowest: i32) -> u16 {
        let mut bits = 0;
        for half in 0..2 {
            let keys = _mm256_loadu_si256(keys.as_ptr().add(8 * half).cast());
            let above = _mm256_cmpgt_epi32(keys, _mm256_set1_epi32(lowest - 1));
            bits |= _mm256_movemask_ps(_mm256_castsi256_ps(above)) << (8 * half);
        }
        bits as u16
    }

    #[inline(always)]
    unsafe fn transpose_bits(columns: &[u16; 64]) -> [u64; LANES] {
        let mut rows = [0; LANES];
        for side in 0..2 {
            let from = columns.as_ptr().add(32 * side).cast::<__m256i>();
            let (mut left, mut right) = (_mm256_loadu_si256(from), _mm256_loadu_si256(from.add(1)));
            for eight in rows.as_chunks_mut::<8>().0.iter_mut().rev() {
                let tops = _mm256_packus_epi16(
                    _mm256_srli_epi16::<8>(left),
                    _mm256_srli_epi16::<8>(right),
                );
                let mut bytes = _mm256_permute4x64_epi64::<0b11_01_10_00>(tops);
                for row in eight.iter_mut().rev() {
                    *row |= u64::from(_mm256_movemask_epi8(bytes) as u32) << (32 * side);
                    bytes = _mm256_add_epi8(bytes, bytes);
                }
                (left, right) = (_mm256_slli_epi16::<8>(left), _mm256_slli_epi16::<8>(right));
            }
        }
        rows
    }
}
