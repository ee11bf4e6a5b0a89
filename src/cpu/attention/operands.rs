//! What the attention kernels are given.

use crate::format::{Geometry, Starts};
use std::ops::Range;

/// Heads of contiguous values, with the strides between texts, heads and tokens.
#[derive(Clone, Copy)]
pub struct Heads<'a, T> {
    pub values: &'a [T],
    pub strides: [usize; 3],
}

impl<T> Heads<'_, T> {
    /// A text's tokens for one head, checked to be there: the first, and the stride.
    #[inline]
    pub(super) fn tokens(
        &self,
        (text, head): (usize, usize),
        tokens: Range<usize>,
        size: usize,
    ) -> (*const T, usize) {
        let [of_text, of_head, stride] = self.strides;
        let first = text * of_text + head * of_head + tokens.start * stride;
        let length = if tokens.is_empty() { 0 } else { (tokens.len() - 1) * stride + size };
        (self.values[first.min(self.values.len())..][..length].as_ptr(), stride)
    }
}

/// Added to the scores: the value at `first`, moved by the strides of text, head, query and key.
#[derive(Clone, Copy)]
pub struct Bias<'a> {
    pub values: &'a [f32],
    pub first: usize,
    pub strides: [isize; 4],
}

impl Bias<'_> {
    #[inline(always)]
    pub fn index(&self, place: [usize; 4]) -> usize {
        place.iter().zip(self.strides).fold(self.first, |at, (&index, stride)| {
            at.wrapping_add_signed(index as isize * stride)
        })
    }

    /// Asserts that a query's values for some keys are there.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub(super) fn check(&self, [text, head, query]: [usize; 3], keys: Range<usize>) {
        let is_there = |key| self.index([text, head, query, key]) < self.values.len();
        assert!(keys.is_empty() || is_there(keys.start) && is_there(keys.end - 1));
    }
}

#[derive(Clone, Copy)]
pub struct Attention<'a, T> {
    pub geometry: Geometry,
    pub queries: Heads<'a, f32>,
    pub keys: Heads<'a, T>,
    pub values: Heads<'a, T>,
    /// With these, the strides between texts are zero.
    pub starts: Option<&'a Starts>,
    pub bias: Option<Bias<'a>>,
    /// Whether the operands of its products may be rounded.
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    pub may_round: bool,
}

impl<T> Attention<'_, T> {
    /// A text's queries and keys, and its first row of the result.
    pub(super) fn text(&self, index: usize) -> ([Range<usize>; 2], usize) {
        let Geometry { queries, keys, .. } = self.geometry;
        match self.starts {
            Some(starts) => (starts.of(index), starts.queries[index] as usize),
            None => ([0..queries, 0..keys], index * queries),
        }
    }
}
