//! A block of 32 x 32 sums in f32 from operands in bf16, on AMX or on AVX-512's dot product of pairs.
//!
//! ```text
//! left   [32 rows][pairs][2]
//! right  two halves, each [pairs][16 columns][2]
//! ```

use crate::cpu::simd::{LANES, amx::Tiles, bytes::VECTOR};
use std::arch::x86_64::*;
use std::mem::transmute;

pub trait BlockProduct {
    /// Sums over `16 × depth` pairs, for the first `rows` at least. Each operand comes with the bytes between its rows.
    ///
    /// # Safety
    /// The processor has the instructions, and all operands are whole blocks.
    unsafe fn multiply(
        &self,
        left: (*const f32, usize),
        right: ([*const f32; 2], usize),
        rows_and_depth: (usize, usize),
        to: (*mut f32, usize),
    );
}

impl BlockProduct for Tiles {
    #[inline(always)]
    unsafe fn multiply(
        &self,
        (left, left_stride): (*const f32, usize),
        (right, right_stride): ([*const f32; 2], usize),
        (_, depth): (usize, usize),
        (to, stride): (*mut f32, usize),
    ) {
        let (left, right, to) =
            (left.cast::<u8>(), right.map(|tile| tile.cast::<u8>()), to.cast::<u8>());
        // SAFETY: the caller's.
        unsafe {
            self.zero_sums();
            for step in 0..depth {
                self.load::<4>(left.add(step * VECTOR), left_stride);
                self.load::<6>(right[0].add(step * LANES * right_stride), right_stride);
                self.dot_halves::<0, 4, 6>();
                self.load::<7>(right[1].add(step * LANES * right_stride), right_stride);
                self.dot_halves::<1, 4, 7>();
                self.load::<5>(left.add(LANES * left_stride + step * VECTOR), left_stride);
                self.dot_halves::<2, 5, 6>();
                self.dot_halves::<3, 5, 7>();
            }
            self.store_sums(to, stride);
        }
    }
}

pub struct Dots;

impl BlockProduct for Dots {
    #[inline(always)]
    unsafe fn multiply(
        &self,
        (left, left_stride): (*const f32, usize),
        (right, right_stride): ([*const f32; 2], usize),
        (rows, depth): (usize, usize),
        (to, stride): (*mut f32, usize),
    ) {
        /// Sixteen sums cover the instruction's latency.
        const ROWS: usize = 8;
        // SAFETY: the caller's.
        unsafe {
            for top in (0..rows).step_by(ROWS) {
                let mut sums = [[_mm512_setzero_ps(); 2]; ROWS];
                for pair in 0..LANES * depth {
                    let low = _mm512_loadu_ps(right[0].byte_add(pair * right_stride));
                    let high = _mm512_loadu_ps(right[1].byte_add(pair * right_stride));
                    for (row, sums) in sums.iter_mut().enumerate() {
                        let own =
                            _mm512_set1_ps(*left.byte_add((top + row) * left_stride).add(pair));
                        for (sum, columns) in sums.iter_mut().zip([low, high]) {
                            *sum = _mm512_dpbf16_ps(
                                *sum,
                                transmute::<__m512, __m512bh>(columns),
                                transmute::<__m512, __m512bh>(own),
                            );
                        }
                    }
                }
                for (row, [low, high]) in sums.into_iter().enumerate() {
                    let to = to.byte_add((top + row) * stride);
                    _mm512_storeu_ps(to, low);
                    _mm512_storeu_ps(to.add(LANES), high);
                }
            }
        }
    }
}
