//! What the two kernels that round their operands share.

use super::operands::Attention;
use crate::cpu::simd::{LANES, Lanes, avx512::Avx512};
use crate::cpu::threads;
use std::arch::x86_64::*;
use std::ops::Range;

/// The queries of a block, and the numbers of 16 bits in a vector.
pub const SIDE: usize = 2 * LANES;

/// Whether it may be rounded, has heads of whole vectors, and has enough queries to pay for packing the keys.
pub fn is_roundable<T>(Attention { geometry, may_round, .. }: &Attention<T>) -> bool {
    *may_round && geometry.queries >= LANES && geometry.size.is_multiple_of(SIDE)
}

/// A task's queries. Of every `parts` blocks of one head, it has the one at `part`, so that a causal text is shared evenly.
#[derive(Clone, Copy)]
pub struct Share {
    pub text: usize,
    pub head: usize,
    part: usize,
    parts: usize,
}

impl Share {
    /// Its blocks, in a text of so many queries.
    #[inline(always)]
    pub fn blocks(self, queries: usize) -> impl Iterator<Item = Range<usize>> {
        let starts = (self.part * SIDE..queries).step_by(self.parts * SIDE);
        starts.map(move |first| first..queries.min(first + SIDE))
    }
}

/// Deals all queries of all heads out to the threads.
pub fn in_shares<T>(problem: &Attention<T>, task: impl Fn(Share) + Sync) {
    let (geometry, threads) = (problem.geometry, threads::count());
    let heads = geometry.texts * geometry.heads;
    let parts = (4 * (threads - 1)).div_ceil(heads).clamp(1, geometry.queries.div_ceil(SIDE));
    threads::run(heads * parts, |index| {
        let (text, head) = (index / parts / geometry.heads, index / parts % geometry.heads);
        task(Share { text, head, part: index % parts, parts })
    });
}

/// `2^x` to 1e-4 of its value in some lanes. The others are zero, as are those below -100.
#[inline(always)]
pub unsafe fn exp2(x: __m512, lanes: u16) -> Avx512 {
    // SAFETY: the caller's.
    unsafe {
        let fraction = Avx512(_mm512_reduce_ps::<{ _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC }>(x));
        let mut near_one = Avx512::splat(0.078_024_52);
        for coefficient in [0.226_067_16, 0.695_833_56, 0.999_925_2] {
            near_one = Avx512::splat(coefficient).add_product(near_one, fraction);
        }
        let counts = _mm512_mask_cmp_ps_mask::<_CMP_NLT_UQ>(lanes, x, _mm512_set1_ps(-100.0));
        Avx512(_mm512_maskz_scalef_ps(counts, near_one.0, x))
    }
}
