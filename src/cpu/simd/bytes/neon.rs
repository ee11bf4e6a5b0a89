//! Arm's NEON with the dot product: four registers. Its inputs are signed.
//!
//! SAFETY, for every block here: the contract of [`Bytes`] gives the instructions and the memory.
#![allow(unsafe_op_in_unsafe_fn)]

use super::{Bytes, expansion};
use crate::cpu::simd::neon::Neon;
use std::arch::aarch64::*;
use std::array::from_fn;

#[inline]
pub fn detected() -> bool {
    std::arch::is_aarch64_feature_detected!("dotprod")
}

#[target_feature(enable = "neon,dotprod")]
pub fn enabled<R>(body: impl FnOnce() -> R) -> R {
    body()
}

#[derive(Clone, Copy)]
pub struct Dot([uint8x16_t; 4]);

/// Its intrinsic is not stable.
#[inline]
#[target_feature(enable = "neon,dotprod")]
unsafe fn sdot(mut sums: uint8x16_t, inputs: uint8x16_t, weights: uint8x16_t) -> uint8x16_t {
    std::arch::asm!(
        "sdot {sums:v}.4s, {inputs:v}.16b, {weights:v}.16b",
        sums = inout(vreg) sums,
        inputs = in(vreg) inputs,
        weights = in(vreg) weights,
        options(pure, nomem, nostack, preserves_flags),
    );
    sums
}

impl Dot {
    #[inline(always)]
    unsafe fn words(self, quarter: usize) -> int32x4_t {
        vreinterpretq_s32_u8(self.0[quarter])
    }
}

impl Bytes for Dot {
    type Floats = Neon;
    const LOWEST_INPUT: i32 = -128;

    #[inline(always)]
    unsafe fn splat(word: i32) -> Self {
        Self([vreinterpretq_u8_s32(vdupq_n_s32(word)); 4])
    }

    #[inline(always)]
    unsafe fn load(from: *const u8) -> Self {
        Self(from_fn(|i| vld1q_u8(from.add(16 * i))))
    }

    #[inline(always)]
    unsafe fn load_quarter(from: *const u8) -> Self {
        Self([vld1q_u8(from); 4])
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut u8) {
        to.cast::<[uint8x16_t; 4]>().write_unaligned(self.0);
    }

    #[inline(always)]
    unsafe fn add_bytes(self, other: Self) -> Self {
        Self(from_fn(|i| vaddq_u8(self.0[i], other.0[i])))
    }

    #[inline(always)]
    unsafe fn field(self, shift: u32, mask: u8) -> Self {
        Self(from_fn(|i| {
            vandq_u8(vshlq_u8(self.0[i], vdupq_n_s8(-(shift as i8))), vdupq_n_u8(mask))
        }))
    }

    #[inline(always)]
    unsafe fn shuffle(self, positions: Self) -> Self {
        Self(from_fn(|i| vqtbl1q_u8(self.0[i], positions.0[i])))
    }

    #[inline(always)]
    unsafe fn dot(self, inputs: Self, weights: Self) -> Self {
        let (Self(s), Self(x), Self(w)) = (self, inputs, weights);
        // A closure would not be compiled for the dot product.
        Self([
            sdot(s[0], x[0], w[0]),
            sdot(s[1], x[1], w[1]),
            sdot(s[2], x[2], w[2]),
            sdot(s[3], x[3], w[3]),
        ])
    }

    #[inline(always)]
    unsafe fn to_floats(self) -> Self::Floats {
        Neon(from_fn(|i| vcvtq_f32_s32(self.words(i))))
    }

    #[inline(always)]
    unsafe fn interleave(rows: [Self; 4]) -> [Self; 4] {
        let [Self(a), Self(b), Self(c), Self(d)] = rows;
        let quarters: [_; 4] = from_fn(|i| {
            let (ac, bd) = (vzipq_u8(a[i], c[i]), vzipq_u8(b[i], d[i]));
            let (low, high) = (vzipq_u8(ac.0, bd.0), vzipq_u8(ac.1, bd.1));
            [low.0, low.1, high.0, high.1]
        });
        from_fn(|result| Self(from_fn(|i| quarters[i][result])))
    }

    #[inline(always)]
    unsafe fn expand(mask: u64, from: *const u8) -> Self {
        Self(from_fn(|i| {
            let (start, positions) = expansion(mask, i);
            vqtbl1q_u8(vld1q_u8(from.add(start)), vld1q_u8(positions.as_ptr().cast()))
        }))
    }
}
