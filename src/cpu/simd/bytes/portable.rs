//! Plain arrays, which the compiler vectorises for the target's baseline.
//!
//! SAFETY, for every block here: the contract of [`Bytes`] gives the instructions and the memory.
#![allow(unsafe_op_in_unsafe_fn)]

use super::{Bytes, VECTOR};
use crate::cpu::simd::LANES;
use crate::cpu::simd::portable::Portable;
use std::array::from_fn;

#[derive(Clone, Copy)]
pub struct Array([u8; VECTOR]);

impl Array {
    #[inline(always)]
    fn of_words(words: [i32; LANES]) -> Self {
        Self(bytemuck::cast(words))
    }

    #[inline(always)]
    fn words(self) -> [i32; LANES] {
        bytemuck::cast(self.0)
    }
}

impl Bytes for Array {
    type Floats = Portable;

    #[inline(always)]
    unsafe fn splat(word: i32) -> Self {
        Self::of_words([word; LANES])
    }

    #[inline(always)]
    unsafe fn load(from: *const u8) -> Self {
        Self(from.cast::<[u8; VECTOR]>().read())
    }

    #[inline(always)]
    unsafe fn load_quarter(from: *const u8) -> Self {
        Self(bytemuck::cast([from.cast::<[u8; 16]>().read(); 4]))
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut u8) {
        to.cast::<[u8; VECTOR]>().write(self.0);
    }

    #[inline(always)]
    unsafe fn add_bytes(self, other: Self) -> Self {
        Self(from_fn(|i| self.0[i].wrapping_add(other.0[i])))
    }

    #[inline(always)]
    unsafe fn field(self, shift: u32, mask: u8) -> Self {
        Self(self.0.map(|byte| byte >> shift & mask))
    }

    #[inline(always)]
    unsafe fn shuffle(self, positions: Self) -> Self {
        Self(from_fn(|i| self.0[i & !15 | usize::from(positions.0[i] & 15)]))
    }

    #[inline(always)]
    unsafe fn dot(self, inputs: Self, weights: Self) -> Self {
        let products: [i16; VECTOR] =
            from_fn(|i| i16::from(inputs.0[i]) * i16::from(weights.0[i] as i8));
        let (sums, fours) = (self.words(), products.as_chunks::<4>().0);
        Self::of_words(from_fn(|lane| {
            fours[lane].iter().fold(sums[lane], |sum, &product| sum + i32::from(product))
        }))
    }

    #[inline(always)]
    unsafe fn to_floats(self) -> Self::Floats {
        Portable(self.words().map(|sum| sum as f32))
    }

    #[inline(always)]
    unsafe fn interleave(rows: [Self; 4]) -> [Self; 4] {
        from_fn(|result| Self(from_fn(|i| rows[i % 4].0[(i & !15) + 4 * result + i % 16 / 4])))
    }

    #[inline(always)]
    unsafe fn expand(mask: u64, from: *const u8) -> Self {
        let mut next = from;
        Self(from_fn(|i| {
            let (byte, bit) = (*next, (mask >> i & 1) as u8);
            next = next.wrapping_add(bit.into());
            byte * bit
        }))
    }
}
