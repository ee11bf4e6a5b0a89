//! Products with row-major dense weights of any type, for the few tokens of a decode step.

use super::simd::{InstructionSet, LANES, Lanes, prefetch, vectorized};
use super::threads::{self, Shared};
use crate::element::Element;

/// `[tokens][cols]` times the transpose of `[rows][cols]`, where `cols` is not zero.
pub fn multiply_dense<T: Element>(weights: &[T], x: &[f32], cols: usize) -> Vec<f32> {
    let (set, rows, tokens) = (InstructionSet::current(), weights.len() / cols, x.len() / cols);
    let mut result = vec![0f32; tokens * rows];
    let (y, height) =
        (Shared::new(result.as_mut_ptr()), threads::items_per_task(rows, x.len() / 4));
    threads::run(rows.div_ceil(height), |task| {
        // SAFETY: each task has rows of its own.
        vectorized!(set, V => unsafe {
            for row in task * height..rows.min((task + 1) * height) {
                for (token, x) in x.chunks_exact(cols).enumerate() {
                    *y.at(token * rows + row) = dot::<V, T>(&weights[row * cols..][..cols], x);
                }
            }
        });
    });
    result
}

/// # Safety
/// `right` is at least as long as `left`, and `V`'s instruction set is there.
#[inline(always)]
pub unsafe fn dot<V: Lanes, T: Element>(left: &[T], right: &[f32]) -> f32 {
    let (a, b, mut at) = (left.as_ptr(), right.as_ptr(), 0);
    // SAFETY: no load passes the length of `left`.
    unsafe {
        let (mut even, mut odd) = (V::splat(0.0), V::splat(0.0));
        while at + 2 * LANES <= left.len() {
            prefetch(a.wrapping_add(at + 1024));
            even = even.add_product(V::load(a.add(at)), V::load(b.add(at)));
            odd = odd.add_product(V::load(a.add(at + LANES)), V::load(b.add(at + LANES)));
            at += 2 * LANES;
        }
        if at + LANES <= left.len() {
            even = even.add_product(V::load(a.add(at)), V::load(b.add(at)));
            at += LANES;
        }
        left[at..]
            .iter()
            .zip(&right[at..])
            .fold(even.add(odd).sum(), |sum, (a, b)| sum + a.widen() * b)
    }
}
