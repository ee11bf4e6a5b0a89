//! The three products of training, for many tokens and values that change from call to call.
//!
//! ```text
//! masks  [bands][blocks of 64 columns][rows of the band]   a bit for each column
//! order  [entries, as the masks have them]                 where each has its value
//! ```
//!
//! Tokens lie in the lanes. A band's rows share each block of a panel while it is in L1.

use super::panels::{COLUMN_BLOCK, GemmArgs, Panel, Panels, Scratch, with_constant};
use super::simd::{InstructionSet, LANES, Lanes, vectorized};
use super::skipping::widest_panel;
use super::threads::{self, Shared};
use crate::error::{Result, filled};
use std::ops::Range;

/// A band's sums then stay in L2.
const MOST_BAND_ROWS: usize = 256;
/// Longer inputs go through in pieces, whose panels stay in L3.
const MOST_TOKENS: usize = 512;

pub struct Tiled {
    rows: usize,
    cols: usize,
    /// Of a band. The last one is padded.
    height: usize,
    masks: Vec<u64>,
    order: Vec<u32>,
    /// The entries before each band, and in all.
    starts: Vec<usize>,
}

impl Tiled {
    /// `entries` gives the different rows and columns in the order of their values.
    pub fn new(
        (rows, cols): (usize, usize),
        entries: impl Iterator<Item = (usize, usize)> + Clone,
    ) -> Result<Self> {
        let height =
            rows.div_ceil(4 * threads::count()).next_multiple_of(LANES).min(MOST_BAND_ROWS);
        let band_words = height * cols.div_ceil(COLUMN_BLOCK);
        let place = |(row, column): (usize, usize)| {
            let word = row / height * band_words + column / COLUMN_BLOCK * height + row % height;
            (word, 1u64 << (column % COLUMN_BLOCK))
        };
        let mut masks = filled(0u64, rows.div_ceil(height) * band_words)?;
        entries.clone().map(place).for_each(|(word, bit)| masks[word] |= bit);
        let mut before = filled(0u32, masks.len() + 1)?;
        (0..masks.len())
            .for_each(|word| before[word + 1] = before[word] + masks[word].count_ones());
        let mut order = filled(0u32, before[masks.len()] as usize)?;
        for ((word, bit), value) in entries.map(place).zip(0..) {
            order[(before[word] + (masks[word] & (bit - 1)).count_ones()) as usize] = value;
        }
        let starts = before.iter().step_by(band_words).map(|&count| count as usize).collect();
        Ok(Self { rows, cols, height, masks, order, starts })
    }

    fn band(&self, index: usize) -> (Range<usize>, &[u64], &[u32]) {
        let words = self.height * self.cols.div_ceil(COLUMN_BLOCK);
        (
            index * self.height..self.rows.min((index + 1) * self.height),
            &self.masks[index * words..][..words],
            &self.order[self.starts[index]..self.starts[index + 1]],
        )
    }

    /// `[tokens][cols]` to `[tokens][rows]`.
    pub fn multiply(&self, values: &[f32], x: &[f32]) -> Result<Vec<f32>> {
        let (rows, cols, set) = (self.rows, self.cols, InstructionSet::current());
        assert!(values.len() == self.order.len() && x.len().is_multiple_of(cols));
        let mut result = super::zeroed((x.len() / cols).saturating_mul(rows))?;
        for (x, y) in x.chunks(MOST_TOKENS * cols).zip(result.chunks_mut(MOST_TOKENS * rows)) {
            let (tokens, y) = (x.len() / cols, Shared::new(y.as_mut_ptr()));
            let args = GemmArgs { set, x, tokens, rows, cols, bias: None, y };
            let panels = Panels::new(&args, widths(set));
            let panels = &panels.all;
            threads::run(self.starts.len() - 1, |band| {
                let (rows, masks, order) = self.band(band);
                let mut scratch = Scratch::for_weights(order.len());
                let own = scratch.floats();
                own.iter_mut().zip(order).for_each(|(own, &at)| *own = values[at as usize]);
                for panel in panels {
                    let mut scratch = Scratch::for_sums(self.height * panel.width);
                    let sums = scratch.floats().as_mut_ptr();
                    with_constant!(panel.width / LANES, [1, 2, 3, 4], VECTORS => {
                        // SAFETY: the panel has this width and these columns, there is a value for each bit and a
                        // sum for each row, and no other task has the band.
                        vectorized!(set, V => unsafe {
                            add_band::<V, VECTORS>(masks.chunks(self.height), own.as_ptr(), panel, sums);
                            args.store_transposed::<V>(panel, rows.clone(), sums);
                        })
                    });
                }
            });
        }
        Ok(result)
    }

    /// For each entry, the sum over the tokens of its row of `left` times its column of `right`. They are
    /// `[tokens][rows]` and `[tokens][cols]`.
    pub fn sampled_product(&self, left: &[f32], right: &[f32]) -> Result<Vec<f32>> {
        let (rows, cols, set) = (self.rows, self.cols, InstructionSet::current());
        assert!(left.len().is_multiple_of(rows) && right.len() == left.len() / rows * cols);
        let mut result = super::zeroed::<f32>(self.order.len())?;
        let all = Shared::new(result.as_mut_ptr());
        for (left, right) in left.chunks(MOST_TOKENS * rows).zip(right.chunks(MOST_TOKENS * cols)) {
            let tokens = left.len() / rows;
            let panels = |x, cols| {
                Panels::new(
                    &GemmArgs { set, x, tokens, rows: 0, cols, bias: None, y: all },
                    widths(set),
                )
            };
            let (left, right) = (panels(left, rows), panels(right, cols));
            let (left, right) = (&left.all, &right.all);
            threads::run(self.starts.len() - 1, |band| {
                let (rows, masks, order) = self.band(band);
                let mut scratch = Scratch::for_sums(order.len());
                let sums = scratch.floats();
                for (left, right) in left.iter().zip(right) {
                    let blocks = masks.chunks(self.height).map(|masks| &masks[..rows.len()]);
                    with_constant!(left.width / LANES, [1, 2, 3, 4], VECTORS => {
                        // SAFETY: both panels have this width, and these rows or columns. There is a sum for each bit.
                        vectorized!(set, V => unsafe {
                            sample_band::<V, VECTORS>(blocks, rows.start, [left, right], sums.as_mut_ptr())
                        })
                    });
                }
                // SAFETY: each entry is in one band, and has a place of its own in the result.
                order
                    .iter()
                    .zip(sums)
                    .for_each(|(&at, sum)| unsafe { *all.at(at as usize) += *sum });
            });
        }
        Ok(result)
    }
}

fn widths(set: InstructionSet) -> &'static [usize] {
    &[16, 32, 48, 64][..widest_panel(set.registers()) / LANES]
}

#[inline(always)]
unsafe fn add_band<'a, V: Lanes, const VECTORS: usize>(
    blocks: impl Iterator<Item = &'a [u64]>,
    mut values: *const f32,
    panel: &Panel,
    all_sums: *mut f32,
) {
    for (block, masks) in blocks.enumerate() {
        let x = panel.x.at(block * COLUMN_BLOCK * VECTORS * LANES);
        for (row, mut bits) in masks.iter().copied().enumerate().filter(|own| own.1 != 0) {
            // SAFETY: the caller's.
            unsafe {
                let (stored, mut sums) =
                    (all_sums.add(row * VECTORS * LANES), [V::splat(0.0); VECTORS]);
                for (vector, sum) in sums.iter_mut().enumerate() {
                    *sum = V::load(stored.add(vector * LANES));
                }
                while bits != 0 {
                    let column = x.add(bits.trailing_zeros() as usize * VECTORS * LANES);
                    let weight = V::splat(*values);
                    (bits, values) = (bits & (bits - 1), values.add(1));
                    for (vector, sum) in sums.iter_mut().enumerate() {
                        *sum = sum.add_product(weight, V::load(column.add(vector * LANES)));
                    }
                }
                for (vector, sum) in sums.iter().enumerate() {
                    sum.store(stored.add(vector * LANES));
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn sample_band<'a, V: Lanes, const VECTORS: usize>(
    blocks: impl Iterator<Item = &'a [u64]>,
    first_row: usize,
    [left, right]: [&Panel; 2],
    mut sums: *mut f32,
) {
    // A panel's padding repeats its last token, which must count once.
    let real = |vector: usize| left.tokens.len().saturating_sub(vector * LANES).min(LANES);
    let is_full = left.tokens.len() == VECTORS * LANES;
    for (block, masks) in blocks.enumerate() {
        let x = right.x.at(block * COLUMN_BLOCK * VECTORS * LANES);
        for (row, mut bits) in masks.iter().copied().enumerate().filter(|own| own.1 != 0) {
            // SAFETY: the caller's.
            unsafe {
                let (stored, mut own) =
                    (left.x.at((first_row + row) * VECTORS * LANES), [V::splat(0.0); VECTORS]);
                for (vector, own) in own.iter_mut().enumerate() {
                    let from = stored.add(vector * LANES);
                    *own = if is_full { V::load(from) } else { V::load_first(from, real(vector)) };
                }
                while bits != 0 {
                    let column = x.add(bits.trailing_zeros() as usize * VECTORS * LANES);
                    let mut sum = own[0].mul(V::load(column));
                    for (vector, &own) in own.iter().enumerate().skip(1) {
                        sum = sum.add_product(own, V::load(column.add(vector * LANES)));
                    }
                    *sums += sum.sum();
                    (bits, sums) = (bits & (bits - 1), sums.add(1));
                }
            }
        }
    }
}
