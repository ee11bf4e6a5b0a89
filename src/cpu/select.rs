//! Finds the entries of each token that stay, by bisection over SIMD counts.

use super::simd::{InstructionSet, LANES, Lanes, vectorized};
use super::threads::{self, Shared};
use crate::format::visit_bits;

/// Which entries of a token stay. NaN ranks highest, and ties go to the lower index.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Rule {
    /// This many, of the largest magnitude.
    Largest(usize),
    /// This many, of the highest value.
    Highest(usize),
    /// Those whose magnitude is above this.
    Above(f32),
    /// The same, unless those are fewer than so many 65,536ths of the token: then all stay that are not zero.
    AboveOrAll(f32, u32),
}

impl Rule {
    /// A threshold that a model was calibrated to skip a share of its inputs by. A token that would keep under a
    /// third of what is usual keeps all. Attention sinks are such tokens: one huge input shrinks their others in
    /// the norm, and without those a decoder's perplexity can double.
    pub fn calibrated(threshold: f32, share: f32) -> Self {
        Self::AboveOrAll(threshold, ((1.0 - share) / 3.0 * 65_536.0) as u32)
    }

    pub fn threshold(self) -> Option<f32> {
        if let Self::Above(threshold) | Self::AboveOrAll(threshold, _) = self {
            Some(threshold)
        } else {
            None
        }
    }

    /// Whether a token keeps all its entries in spite of the threshold.
    #[inline(always)]
    pub fn spares(self, token: &[f32]) -> bool {
        let Self::AboveOrAll(threshold, least) = self else { return false };
        let count: u32 = token
            .iter()
            .map(|&value| u32::from(magnitude_key(value) > magnitude_key(threshold)))
            .sum();
        u64::from(count) << 16 < u64::from(least) * token.len() as u64
    }
}

/// An integer in the order of the magnitudes. No key is `i32::MIN`, which pads a token.
#[inline(always)]
fn magnitude_key(value: f32) -> i32 {
    (value.abs().to_bits() as i32).min(f32::INFINITY.to_bits() as i32 + 1)
}

#[inline(always)]
pub(super) fn value_key(value: f32) -> i32 {
    if value < 0.0 { -magnitude_key(value) } else { magnitude_key(value) }
}

/// One thread's memory for selecting.
#[derive(Default)]
struct Selector {
    keys: Vec<i32>,
    kept: Vec<u32>,
}

impl Selector {
    /// Leaves the indices that stay in `kept`, in rising order.
    fn select(&mut self, set: InstructionSet, x: &[f32], rule: Rule) {
        // SAFETY: the instruction set is all that it needs.
        vectorized!(set, V => unsafe { self.select_with::<V>(x, rule) });
    }

    #[inline(always)]
    unsafe fn select_with<V: Lanes>(&mut self, x: &[f32], rule: Rule) {
        let Self { keys, kept } = self;
        keys.resize(x.len().next_multiple_of(64), 0);
        keys[x.len()..].fill(i32::MIN);
        let is_signed = matches!(rule, Rule::Highest(_));
        for (key, &value) in keys.iter_mut().zip(x) {
            *key = if is_signed { value_key(value) } else { magnitude_key(value) };
        }
        let (lowest, mut ties) = match rule {
            Rule::AboveOrAll(..) if rule.spares(x) => (1, usize::MAX),
            Rule::Above(threshold) | Rule::AboveOrAll(threshold, _) => {
                (magnitude_key(threshold) + 1, usize::MAX)
            }
            Rule::Largest(k) | Rule::Highest(k) => find_cut(keys, k, x.len()),
        };
        kept.clear();
        for (block, keys) in keys.as_chunks::<64>().0.iter().enumerate() {
            let mut bits = 0;
            for (i, keys) in keys.as_chunks::<LANES>().0.iter().enumerate() {
                // SAFETY: the caller's.
                bits |= u64::from(unsafe { V::at_least(keys, lowest) }) << (i * LANES);
            }
            visit_bits(std::iter::once(bits), |at| {
                if keys[at] > lowest || ties > 0 {
                    ties -= usize::from(keys[at] == lowest);
                    kept.push((64 * block + at) as u32);
                }
            });
        }
    }
}

/// The lowest key that stays, and how many of its holders may.
#[inline(always)]
fn find_cut(keys: &[i32], k: usize, width: usize) -> (i32, usize) {
    // At least k keys reach `low`, and fewer reach `high`.
    let (mut low, mut high) = (i32::MIN + 1, i32::MAX);
    let (mut from_low, mut from_high) = (width, 0);
    while from_low > k && low + 1 < high {
        let middle = low.midpoint(high);
        let mut count = 0u32;
        for &key in keys {
            count += u32::from(key >= middle);
        }
        if count as usize >= k {
            (low, from_low) = (middle, count as usize)
        } else {
            (high, from_high) = (middle, count as usize)
        }
    }
    (low, if from_low == k { k } else { k - from_high })
}

/// Calls `emit` with each token's number and kept indices, on all cores. `width` is not zero.
fn for_each_token(x: &[f32], width: usize, rule: Rule, emit: impl Fn(usize, &[u32]) + Sync) {
    let (set, tokens) = (InstructionSet::current(), x.len() / width);
    let group = threads::items_per_task(tokens, 3 * width);
    threads::run(tokens.div_ceil(group), |task| {
        let mut selector = Selector::default();
        for token in task * group..tokens.min((task + 1) * group) {
            selector.select(set, &x[token * width..][..width], rule);
            emit(token, &selector.kept);
        }
    });
}

/// The indices of each token's `k` entries that stay under `rule`, which keeps that many.
pub fn top_k(x: &[f32], width: usize, rule: Rule, k: usize) -> Vec<u32> {
    let mut indices = vec![0; x.len() / width * k];
    let out = Shared::new(indices.as_mut_ptr());
    for_each_token(x, width, rule, |token, kept| {
        // SAFETY: each token has its own `k` places.
        unsafe { std::slice::from_raw_parts_mut(out.at(token * k), k) }.copy_from_slice(kept);
    });
    indices
}

/// `source` where the entry of `x` stays, and zero elsewhere.
pub fn mask(x: &[f32], width: usize, rule: Rule, source: &[f32]) -> Vec<f32> {
    let mut masked = vec![0.0; x.len()];
    let out = Shared::new(masked.as_mut_ptr());
    for_each_token(x, width, rule, |token, kept| {
        for at in kept.iter().map(|&index| token * width + index as usize) {
            // SAFETY: the index lies in this token, which no other task has.
            unsafe { *out.at(at) = source[at] };
        }
    });
    masked
}

/// Each token's indices and values that stay.
pub fn kept_entries(x: &[f32], width: usize, rule: Rule) -> Vec<(Vec<u32>, Vec<f32>)> {
    let mut entries = vec![(Vec::new(), Vec::new()); x.len() / width];
    let out = Shared::new(entries.as_mut_ptr());
    for_each_token(x, width, rule, |token, kept| {
        let values = kept.iter().map(|&index| x[token * width + index as usize]).collect();
        // SAFETY: each token has a place of its own.
        unsafe { *out.at(token) = (kept.to_vec(), values) };
    });
    entries
}
