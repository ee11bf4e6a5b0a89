//! The softmax of queries in the lanes, a block of keys at a time.
//!
//! SAFETY, for every block here: the callers give the instructions and the memory.
#![allow(unsafe_op_in_unsafe_fn)]

use super::tokens::{levels, low_bytes};
use crate::cpu::attention::rounded::exp2;
use crate::cpu::simd::{LANES, Lanes, avx512::Avx512};
use std::arch::x86_64::*;
use std::f32::consts::LOG2_E;

/// Sixteen queries, and their softmax so far.
#[derive(Clone, Copy)]
pub struct Queries {
    /// Turns a product with a key into a power of two.
    pub scales: Avx512,
    /// The lanes that hold one.
    pub lanes: u16,
    /// For each, the first key that it sees, and the one after its last.
    pub seen: [[u32; LANES]; 2],
    /// Where the bias of the first query and key zero would be.
    pub bias: *const f32,
    /// A whole number that no score is above, so that a change of it scales the sums exactly.
    pub highest: Avx512,
    pub total: Avx512,
}

impl Queries {
    /// Adds the bias of some lanes to a key's scores. The strides are between queries and between keys.
    #[inline(always)]
    pub unsafe fn biased(
        &self,
        scores: Avx512,
        (key, lanes): (usize, u16),
        [across, along]: [isize; 2],
    ) -> Avx512 {
        let own = self.bias.wrapping_offset(key as isize * along);
        let added = match across {
            0 if lanes != 0 => _mm512_set1_ps(*own),
            _ => _mm512_maskz_loadu_ps(lanes, own),
        };
        scores.add_product(Avx512(added), Avx512::splat(LOG2_E))
    }

    /// Adds any bias to a key's scores, and hides it from the queries that do not see it.
    #[inline(always)]
    pub unsafe fn masked(&self, scores: Avx512, key: usize, strides: Option<[isize; 2]>) -> Avx512 {
        let (own, [starts, ends]) = (_mm512_set1_epi32(key as i32), &self.seen);
        let lanes = _mm512_cmpge_epu32_mask(own, _mm512_loadu_si512(starts.as_ptr().cast()))
            & _mm512_cmplt_epu32_mask(own, _mm512_loadu_si512(ends.as_ptr().cast()));
        let scores = match strides {
            Some(strides) => self.biased(scores, (key, lanes), strides),
            None => scores,
        };
        Avx512(_mm512_mask_mov_ps(_mm512_set1_ps(f32::NEG_INFINITY), lanes, scores.0))
    }
}

/// Turns the scores of some keys into weights of 8 bits, in their place. It gives what the earlier totals are multiplied by, and
/// the scale of these weights.
///
/// A weight includes the scale of its value. Its level is a difference of rounded running sums, so that many
/// small weights are not lost beside a large one.
#[inline(always)]
pub unsafe fn weigh<const N: usize>(
    queries: &mut [Queries; N],
    (scores, value_scales): (*mut Avx512, &[f32]),
    mut highest: [Avx512; N],
) -> [[Avx512; N]; 2] {
    let [mut decays, mut totals, mut running, mut factors] = [[Avx512::splat(0.0); N]; 4];
    let mut peaks = [Avx512::splat(1e-30); N];
    for most in &mut highest {
        most.0 = _mm512_roundscale_ps::<{ _MM_FROUND_TO_POS_INF }>(most.0);
    }
    for (place, &scale) in value_scales.iter().enumerate() {
        let scale = Avx512::splat(scale);
        for n in 0..N {
            let at = scores.add(place * N + n);
            let power = exp2(_mm512_sub_ps((*at).0, highest[n].0), !0);
            let weight = power.mul(scale);
            (totals[n], peaks[n]) = (totals[n].add(power), weight.max(peaks[n]));
            running[n] = running[n].add(weight);
            *at = running[n];
        }
    }
    for (n, own) in queries.iter_mut().enumerate() {
        let fall = _mm512_sub_ps(own.highest.0, highest[n].0);
        decays[n] = Avx512(_mm512_scalef_ps(_mm512_set1_ps(1.0), fall));
        (own.highest, own.total) = (highest[n], totals[n].add_product(own.total, decays[n]));
    }
    // Rounding both ends of a difference may add one to it.
    const TOP: f32 = 254.0;
    for n in 0..N {
        factors[n] = Avx512(_mm512_div_ps(_mm512_set1_ps(TOP), peaks[n].0));
        // A value that is not finite leaves its mark on the running sum alone.
        peaks[n] = peaks[n].mul(Avx512::splat(1.0 / TOP));
        peaks[n] = peaks[n].add_product(running[n], Avx512::splat(0.0));
    }
    let mut before = [_mm512_setzero_si512(); N];
    for step in 0..value_scales.len() / 4 {
        for n in 0..N {
            let mut four = [_mm512_setzero_si512(); 4];
            for (next, level) in four.iter_mut().enumerate() {
                let sum = levels(*scores.add((4 * step + next) * N + n), factors[n]);
                (*level, before[n]) = (_mm512_sub_epi32(sum, before[n]), sum);
            }
            *scores.add(step * N + n).cast() = low_bytes(four);
        }
    }
    [decays, peaks]
}
