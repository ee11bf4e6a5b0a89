//! Expands a regular structure to dense steps, for AMX, whose tiles cannot shuffle their inputs.
//!
//! ```text
//! a row's slots  [level 0][level 1][level 2][level 3]  at positions 1, 2, 9, 15
//! its four steps [0, level 0, level 1, 0] [0, 0, 0, 0] [0, level 2, 0, 0] [0, 0, 0, level 3]
//! ```
//!
//! Each lane makes a mask of its sixteen columns. Four bits of that pick the shuffle for a step, and say how many
//! slots the step has used up.

use super::kernel::Slab;
use super::values::BLOCK;
use crate::cpu::simd::bytes::{Bytes, VECTOR, avx512::Single};
use std::arch::x86_64::*;

/// For each mask of four columns: the slot that each column takes, and the bits of the slots that all take.
static TABLES: [[u32; 16]; 2] = {
    let (mut tables, mut at) = ([[0; 16]; 2], 0);
    while at < 16 * 4 {
        let (mask, column) = (at / 4, at % 4);
        let slot = if mask >> column & 1 == 1 {
            ((mask & ((1 << column) - 1)) as u32).count_ones()
        } else {
            0x80
        };
        tables[0][mask] |= slot << (8 * column);
        tables[1][mask] = 8 * (mask as u32).count_ones();
        at += 1;
    }
    tables
};

/// Writes the eight dense steps of each of `count` blocks.
///
/// # Safety
/// The slab has that many from where it stands, `to` has room, and the processor has AVX-512 with VNNI.
#[target_feature(enable = "avx512vnni,avx512f,avx512bw")]
pub unsafe fn scatter<const STEPS: usize, const LEVEL_BITS: usize, const POSITION_BITS: usize>(
    mut slab: Slab<STEPS, LEVEL_BITS, POSITION_BITS>,
    count: usize,
    to: *mut u8,
) {
    // SAFETY: the caller's.
    unsafe {
        let [shuffles, widths] =
            TABLES.each_ref().map(|table| _mm512_loadu_si512(table.as_ptr().cast()));
        let own_lane =
            _mm512_broadcast_i32x4(_mm_setr_epi32(0, 0x0404_0404, 0x0808_0808, 0x0c0c_0c0c));
        let bits = 0x8040_2010_0804_0201_u64 as i64;
        let [low_bits, high_bits] = [_mm_set_epi64x(0, bits), _mm_set_epi64x(bits, 0)]
            .map(|table| _mm512_broadcast_i32x4(table));
        for block in 0..count {
            let to = to.add(block * BLOCK / 4 * VECTOR);
            slab.look_ahead();
            for step in 0..if POSITION_BITS == 0 { STEPS } else { 0 } {
                slab.weights::<Single<true>>(step).store(to.add(step * VECTOR));
            }
            for half in 0..if POSITION_BITS == 0 { 0 } else { 2 } {
                let (mut slots, [mut low, mut high]) =
                    ([_mm512_setzero_si512(); 2], [_mm512_setzero_si512(); 2]);
                for (index, slots) in slots.iter_mut().enumerate().take(STEPS / 2) {
                    let step = half * STEPS / 2 + index;
                    let (Single(positions), ones) =
                        (slab.positions::<Single<true>>(step), _mm512_set1_epi8(1));
                    *slots = slab.weights::<Single<true>>(step).0;
                    // The first step of 2:4 lies in the first eight columns, and the second in the others.
                    if POSITION_BITS != 2 || index == 0 {
                        low = _mm512_dpbusd_epi32(
                            low,
                            _mm512_shuffle_epi8(low_bits, positions),
                            ones,
                        );
                    }
                    if POSITION_BITS != 2 || index == 1 {
                        high = _mm512_dpbusd_epi32(
                            high,
                            _mm512_shuffle_epi8(high_bits, positions),
                            ones,
                        );
                    }
                }
                for (step, mask) in
                    [low, _mm512_srli_epi32::<4>(low), high, _mm512_srli_epi32::<4>(high)]
                        .into_iter()
                        .enumerate()
                {
                    let shuffle =
                        _mm512_add_epi8(_mm512_permutexvar_epi32(mask, shuffles), own_lane);
                    let ([first, second], used) = (slots, _mm512_permutexvar_epi32(mask, widths));
                    Single::<true>(_mm512_shuffle_epi8(first, shuffle))
                        .store(to.add((4 * half + step) * VECTOR));
                    slots = match (STEPS, POSITION_BITS, step) {
                        (_, 2, 1) => [second; 2],
                        (_, 2, _) => [_mm512_srli_epi32::<16>(first), second],
                        (2, ..) => [_mm512_srlv_epi32(first, used), second],
                        _ => {
                            let carried = _mm512_sllv_epi32(
                                second,
                                _mm512_sub_epi32(_mm512_set1_epi32(32), used),
                            );
                            [
                                _mm512_or_si512(_mm512_srlv_epi32(first, used), carried),
                                _mm512_srlv_epi32(second, used),
                            ]
                        }
                    };
                }
            }
            slab.advance(1);
        }
    }
}
