//! Rounds the queries, keys and values of a head, each by its own largest magnitude.
//!
//! SAFETY, for every block here: the callers give the instructions and the memory.
#![allow(unsafe_op_in_unsafe_fn)]

use crate::cpu::attention::rounded::SIDE;
use crate::cpu::simd::{LANES, Lanes, ROUNDER, avx512::Avx512};
use crate::element::Element;
use std::arch::x86_64::*;
use std::ops::Range;

/// Gives a token of zeros a scale that has an inverse.
const LEAST_PEAK: f32 = 1e-15;

/// The larger magnitude of each lane, or NaN. As whole numbers the bits are in that order.
#[inline(always)]
unsafe fn larger(magnitudes: Avx512, values: Avx512) -> Avx512 {
    let [a, b] = [_mm512_castps_si512(magnitudes.0), _mm512_castps_si512(_mm512_abs_ps(values.0))];
    Avx512(_mm512_castsi512_ps(_mm512_max_epu32(a, b)))
}

/// Lanes whose low bits are the nearest whole numbers to `values × factor`.
#[inline(always)]
pub unsafe fn levels(values: Avx512, factor: Avx512) -> __m512i {
    _mm512_castps_si512(Avx512::splat(ROUNDER).add_product(values, factor).0)
}

/// Each lane holds the low bytes of that lane of the four.
#[inline(always)]
pub unsafe fn low_bytes(four: [__m512i; 4]) -> __m512i {
    let lowest = _mm512_set4_epi32(0x0c0c_0c0c, 0x0808_0808, 0x0404_0404, 0);
    let mut bytes = four[0];
    for (place, &next) in four.iter().enumerate().skip(1) {
        bytes = _mm512_mask_shuffle_epi8(bytes, 0x1111_1111_1111_1111 << place, next, lowest);
    }
    bytes
}

/// Sixteen tokens of one head, ready to be rounded. Those past the text's end repeat its last.
pub struct Tokens<T> {
    starts: [*const T; LANES],
    pub scales: Avx512,
    inverses: [f32; LANES],
}

impl<T: Element> Tokens<T> {
    /// Each one's largest magnitude becomes the level `top`.
    #[inline(always)]
    pub unsafe fn new(
        (start, stride): (*const T, usize),
        tokens: Range<usize>,
        size: usize,
        top: f32,
    ) -> Self {
        let (mut starts, mut peaks) = ([start; LANES], [Avx512::splat(0.0); LANES]);
        for (place, (own, peak)) in starts.iter_mut().zip(&mut peaks).enumerate() {
            *own = start.add((tokens.start + place).min(tokens.end - 1) * stride);
            for left in (0..size).step_by(SIDE) {
                *peak = larger(
                    larger(*peak, Avx512::load(own.add(left))),
                    Avx512::load(own.add(left + LANES)),
                );
            }
        }
        let mut peak = Avx512::splat(LEAST_PEAK);
        for column in Avx512::transpose(peaks) {
            peak = larger(peak, column);
        }
        let inverses = Avx512(_mm512_div_ps(_mm512_set1_ps(top), peak.0)).to_array();
        Self { starts, scales: peak.mul(Avx512::splat(1.0 / top)), inverses }
    }

    #[inline(always)]
    pub unsafe fn levels(&self, place: usize, left: usize) -> __m512i {
        levels(Avx512::load(self.starts[place].add(left)), Avx512::splat(self.inverses[place]))
    }

    /// Thirty-two channels of a token in 16 bits each. A lane has two that lie sixteen apart.
    #[inline(always)]
    pub unsafe fn pairs(&self, place: usize, left: usize) -> Avx512 {
        let high = _mm512_slli_epi32::<16>(self.levels(place, left + LANES));
        let both = _mm512_mask_blend_epi16(0xaaaa_aaaa, self.levels(place, left), high);
        Avx512(_mm512_castsi512_ps(both))
    }
}
