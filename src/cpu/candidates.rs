//! Int8 weights whose rows each lie together, for a product of which only a few outputs are wanted.

use super::simd::{InstructionSet, LANES, Lanes, prefetch, vectorized};
use super::threads::{self, Shared};
use crate::error::ask_for_huge_pages;
use crate::format::{InputScales, Rounded, visit_bits};
use crate::precision::Bits;

/// The rows of one task.
const PART: usize = 4096;
/// How many wanted rows ahead the kernel asks for. The processor cannot guess them.
const LOOKAHEAD: usize = 6;
/// A threshold is judged by one estimate in so many, which costs far less than ranking them all.
const SAMPLE_STEP: usize = 37;

pub struct Rows {
    levels: Vec<i8>,
    scales: Vec<f32>,
    input_scales: Option<InputScales>,
    cols: usize,
}

impl Rows {
    /// There are none for other levels than int8.
    pub fn new(matrix: &Rounded) -> Option<Self> {
        let scales = matrix.scales();
        if matrix.bits() != Bits::Eight {
            return None;
        }
        let mut levels = Vec::with_capacity(matrix.levels().len());
        // In small pages, nearly every wanted row would be in a page of its own.
        ask_for_huge_pages(levels.spare_capacity_mut());
        levels.extend_from_slice(matrix.levels());
        Some(Self {
            levels,
            scales: scales.values.clone(),
            input_scales: scales.inputs.clone(),
            cols: matrix.dims().1,
        })
    }

    pub fn size_in_bytes(&self) -> usize {
        self.levels.len() + size_of_val(&self.scales[..])
    }

    /// Replaces about `count` of each token's highest `estimates`, `[tokens][rows]`, by their products with `x`.
    /// The others get their token's offset added.
    pub fn refine(&self, x: &[f32], (estimates, offsets): (&mut [f32], &[f32]), count: usize) {
        let (rows, cols, set) = (self.scales.len(), self.cols, InstructionSet::current());
        assert!(x.len() / cols * rows == estimates.len());
        let x = self
            .input_scales
            .as_ref()
            .map_or_else(|| x.to_vec(), |scales| super::scaled_columns(x, scales));
        let threshold = |estimates: &[f32]| {
            let mut sample = Vec::from_iter(estimates.iter().step_by(SAMPLE_STEP).copied());
            let place = (count / SAMPLE_STEP).min(sample.len() - 1);
            *sample.select_nth_unstable_by(place, |a, b| b.total_cmp(a)).1
        };
        let thresholds = Vec::from_iter(estimates.chunks(rows).map(threshold));
        let (parts, all) = (rows.div_ceil(PART), Shared::new(estimates.as_mut_ptr()));
        // Tokens that follow each other want many of the same rows.
        threads::run(thresholds.len() * parts, |task| {
            let (token, first) = (task % thresholds.len(), task / thresholds.len() * PART);
            // SAFETY: each task has its own part of one token's estimates.
            let own = unsafe {
                std::slice::from_raw_parts_mut(all.at(token * rows + first), PART.min(rows - first))
            };
            let (x, threshold, offset) =
                (&x[token * cols..][..cols], thresholds[token], offsets[token]);
            let levels = |row: u16| &self.levels[(first + usize::from(row)) * cols..][..cols];
            // SAFETY: the set is the one that was detected.
            vectorized!(set, V => unsafe {
                let (mut wanted, mut found) = ([0u16; PART], 0);
                let masks = own.chunks_mut(64).map(|estimates| {
                    let mut mask = 0;
                    for (at, estimate) in estimates.iter_mut().enumerate() {
                        mask |= u64::from(*estimate >= threshold) << at;
                        *estimate += offset;
                    }
                    mask
                });
                visit_bits(masks, |row| (wanted[found], found) = (row as u16, found + 1));
                let wanted = &wanted[..found];
                for &row in wanted.iter().take(LOOKAHEAD) {
                    levels(row).chunks(64).for_each(|line| prefetch(line.as_ptr()));
                }
                for (at, &row) in wanted.iter().enumerate() {
                    let (ahead, scale) = (levels(wanted[(at + LOOKAHEAD).min(found - 1)]), self.scales[first + usize::from(row)]);
                    own[usize::from(row)] = dot::<V>(levels(row), x, ahead) * scale;
                }
            });
        });
    }
}

/// It asks for the row `ahead` as it goes.
///
/// # Safety
/// `V`'s instruction set is there.
#[inline(always)]
unsafe fn dot<V: Lanes>(levels: &[i8], x: &[f32], ahead: &[i8]) -> f32 {
    let ((levels, last_levels), (x, last)) =
        (levels.as_chunks::<{ 2 * LANES }>(), x.as_chunks::<{ 2 * LANES }>());
    // SAFETY: the caller's, and each load is from a whole chunk.
    unsafe {
        let mut sums = [V::splat(0.0); 2];
        prefetch(&ahead[ahead.len() - 1]);
        for (chunk, (levels, x)) in levels.iter().zip(x).enumerate() {
            prefetch(ahead.as_ptr().wrapping_add(2 * LANES * chunk));
            let mut wide = [0f32; 2 * LANES];
            for (wide, &level) in wide.iter_mut().zip(levels) {
                *wide = level.into();
            }
            for (half, sum) in sums.iter_mut().enumerate() {
                let at = half * LANES;
                *sum = sum.add_product(V::load(wide.as_ptr().add(at)), V::load(x.as_ptr().add(at)));
            }
        }
        let whole = sums[0].add(sums[1]).sum();
        last_levels.iter().zip(last).fold(whole, |sum, (&level, x)| sum + f32::from(level) * x)
    }
}
