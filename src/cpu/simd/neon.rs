//! Arm's NEON: four registers.
//!
//! SAFETY, for every block here: the contract of [`Lanes`] gives the instructions and the memory.
#![allow(unsafe_op_in_unsafe_fn)]

use super::{LANES, Lanes};
use crate::element::{Element, Float};
use std::arch::aarch64::*;
use std::array::from_fn;

pub fn detected() -> bool {
    cfg!(target_endian = "little") && std::arch::is_aarch64_feature_detected!("neon")
}

#[target_feature(enable = "neon")]
pub fn enabled<R>(body: impl FnOnce() -> R) -> R {
    body()
}

#[derive(Clone, Copy)]
pub struct Neon(pub(super) [float32x4_t; 4]);

/// For each mask of four bits, the byte that each byte takes. An index past the end gives zero.
static SOURCES: [[u8; 16]; 16] = {
    let mut table = [[u8::MAX; 16]; 16];
    let mut at = 0;
    while at < 16 * 16 {
        let (mask, lane, byte) = (at / 16, at % 16 / 4, at % 4);
        if mask >> lane & 1 == 1 {
            table[mask][at % 16] = 4 * (mask & ((1 << lane) - 1)).count_ones() as u8 + byte as u8;
        }
        at += 1;
    }
    table
};

#[inline(always)]
unsafe fn load_four<T: Element>(from: *const T) -> float32x4_t {
    match T::FLOAT {
        Float::F32 => vld1q_f32(from.cast()),
        Float::F16 => vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from.cast()))),
        Float::BF16 => vreinterpretq_f32_u32(vshll_n_u16::<16>(vld1_u16(from.cast()))),
    }
}

impl Lanes for Neon {
    const REGISTERS: usize = 8;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self([vdupq_n_f32(value); 4])
    }

    #[inline(always)]
    unsafe fn load<T: Element>(from: *const T) -> Self {
        Self(from_fn(|i| load_four(from.add(4 * i))))
    }

    #[inline(always)]
    unsafe fn low_bytes(self) -> [u8; LANES] {
        let [a, b, c, d] = self.0.map(|four| vreinterpretq_u8_f32(four));
        let mut bytes = [0; LANES];
        vst1q_u8(bytes.as_mut_ptr(), vuzp1q_u8(vuzp1q_u8(a, b), vuzp1q_u8(c, d)));
        bytes
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        for (i, four) in self.0.into_iter().enumerate() {
            vst1q_f32(to.add(4 * i), four);
        }
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        Self(from_fn(|i| vaddq_f32(self.0[i], other.0[i])))
    }

    #[inline(always)]
    unsafe fn mul(self, other: Self) -> Self {
        Self(from_fn(|i| vmulq_f32(self.0[i], other.0[i])))
    }

    #[inline(always)]
    unsafe fn max(self, other: Self) -> Self {
        Self(from_fn(|i| vmaxnmq_f32(self.0[i], other.0[i])))
    }

    #[inline(always)]
    unsafe fn add_product(self, a: Self, b: Self) -> Self {
        Self(from_fn(|i| vfmaq_f32(self.0[i], a.0[i], b.0[i])))
    }

    #[inline(always)]
    unsafe fn sum(self) -> f32 {
        let [a, b, c, d] = self.0;
        vaddvq_f32(vaddq_f32(vaddq_f32(a, b), vaddq_f32(c, d)))
    }

    #[inline(always)]
    unsafe fn expand<T: Element>(mask: u16, mut from: *const T) -> Self {
        // The number of set bits in each nibble, as a table in a constant.
        const COUNTS: u64 = 0x4332_3221_3221_2110;
        Self(from_fn(|i| {
            let nibble = usize::from(mask >> (4 * i) & 15);
            let bytes = vreinterpretq_u8_f32(load_four(from));
            from = from.add((COUNTS >> (4 * nibble) & 15) as usize);
            vreinterpretq_f32_u8(vqtbl1q_u8(bytes, vld1q_u8(SOURCES[nibble].as_ptr())))
        }))
    }

    #[inline(always)]
    unsafe fn transpose(rows: [Self; LANES]) -> [Self; LANES] {
        let mut columns = rows;
        for (down, across) in (0..LANES).map(|block| (block / 4, block % 4)) {
            let mut block: [_; 4] = from_fn(|i| rows[4 * down + i].0[across]);
            for _ in 0..2 {
                let [a, b, c, d] = block;
                block = [vzip1q_f32(a, c), vzip2q_f32(a, c), vzip1q_f32(b, d), vzip2q_f32(b, d)];
            }
            for (i, four) in block.into_iter().enumerate() {
                columns[4 * across + i].0[down] = four;
            }
        }
        columns
    }
}
