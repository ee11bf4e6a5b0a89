//! Plain arrays, which the compiler vectorises for the target's baseline.

use super::{LANES, Lanes};
use crate::element::Element;
use std::array::from_fn;

#[derive(Clone, Copy)]
pub struct Portable(pub(super) [f32; LANES]);

impl Lanes for Portable {
    const REGISTERS: usize = 4;
    const HAS_FMA: bool = false;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self([value; LANES])
    }

    #[inline(always)]
    unsafe fn load<T: Element>(from: *const T) -> Self {
        // SAFETY: the caller's.
        Self(unsafe { from.cast::<[T; LANES]>().read() }.map(T::widen))
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller's.
        unsafe { to.cast::<[f32; LANES]>().write(self.0) }
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        Self(from_fn(|lane| self.0[lane] + other.0[lane]))
    }

    #[inline(always)]
    unsafe fn mul(self, other: Self) -> Self {
        Self(from_fn(|lane| self.0[lane] * other.0[lane]))
    }

    #[inline(always)]
    unsafe fn max(self, other: Self) -> Self {
        Self(from_fn(
            |lane| if self.0[lane] > other.0[lane] { self.0[lane] } else { other.0[lane] },
        ))
    }

    #[inline(always)]
    unsafe fn add_product(self, a: Self, b: Self) -> Self {
        Self(from_fn(|lane| self.0[lane] + a.0[lane] * b.0[lane]))
    }

    #[inline(always)]
    unsafe fn sum(self) -> f32 {
        let x = self.0;
        let quarter: [f32; 4] =
            from_fn(|lane| x[lane] + x[lane + 4] + (x[lane + 8] + x[lane + 12]));
        quarter.iter().sum()
    }

    #[inline(always)]
    unsafe fn expand<T: Element>(mask: u16, from: *const T) -> Self {
        let mut next = from;
        Self(from_fn(|lane| {
            let bit = u32::from(mask >> lane & 1);
            // SAFETY: at most fifteen steps were taken from the first of sixteen values.
            let value = unsafe { *next }.widen();
            next = next.wrapping_add(bit as usize);
            f32::from_bits(value.to_bits() & bit.wrapping_neg())
        }))
    }
}
