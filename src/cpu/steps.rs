//! The layout for sparse weights, whose bytes and time follow the non-zeros, and its kernels.
//!
//! ```text
//! steps   [row][entry]  u8: how far the entry lies past the one before, or past column 0
//! values  [row][entry]  zero for the entries that only bridge a gap or fill the last four
//! ```

use super::panels::{Panel, Panels, Product, Scratch, with_constant};
use super::simd::{LANES, Lanes, prefetch, vectorized};
use super::threads;
use crate::element::Element;
use crate::format::{Csr, Host};
use rayon::prelude::*;
use std::ops::Range;

const LONGEST_STEP: usize = u8::MAX as usize;
/// A row holds a multiple of this many entries.
const UNROLL: usize = 4;
/// A task's rows all go through this many bytes of a panel before they move on.
const WINDOW_BYTES: usize = 256 << 10;
const MOST_ROWS: usize = 128;

pub struct Steps<T> {
    starts: Vec<u32>,
    steps: Vec<u8>,
    values: Vec<T>,
}

impl<T: Element> Steps<T> {
    pub fn new(matrix: &Host) -> Self {
        let encode = |row: usize| {
            let (mut entries, mut last) = (Vec::new(), 0);
            matrix.visit_row(row, |column, value| {
                while column - last > LONGEST_STEP {
                    entries.push((u8::MAX, T::default()));
                    last += LONGEST_STEP;
                }
                entries.push(((column - last) as u8, T::narrow(value)));
                last = column;
            });
            entries.resize(entries.len().next_multiple_of(UNROLL), (0, T::default()));
            entries
        };
        let rows: Vec<_> = (0..matrix.dims().0).into_par_iter().map(encode).collect();
        // A kernel loads whole vectors, so the last one may reach past the last entry.
        let total = rows.iter().map(Vec::len).sum::<usize>() + LANES;
        let mut starts = vec![0; rows.len() + 1];
        let mut arrays = (Vec::with_capacity(total), Vec::with_capacity(total));
        for (row, entries) in rows.into_iter().enumerate() {
            arrays.extend(entries);
            starts[row + 1] = arrays.0.len() as u32;
        }
        arrays.extend([(0, T::default()); LANES]);
        Self { starts, steps: arrays.0, values: arrays.1 }
    }

    pub fn size_in_bytes(&self) -> usize {
        size_of_val(&self.starts[..]) + self.steps.len() + size_of_val(&self.values[..])
    }

    #[inline(always)]
    fn entries(&self, row: usize) -> Range<usize> {
        self.starts[row] as usize..self.starts[row + 1] as usize
    }

    pub fn to_csr(&self, (rows, cols): (usize, usize)) -> Csr {
        let mut matrix = Csr::with_capacity(cols, self.values.len());
        for row in 0..rows {
            let mut column = 0;
            for entry in self.entries(row) {
                column += usize::from(self.steps[entry]);
                matrix.push(column, self.values[entry].widen());
            }
            matrix.end_row();
        }
        matrix
    }

    /// One token: sixteen entries at a time gather their inputs.
    pub fn multiply_one(&self, product: &Product) {
        // The last vector of a row walks on through the next row's steps, into these zeros.
        let padded = product.cols + LANES * LONGEST_STEP;
        let mut scratch = Scratch::for_inputs(padded);
        let x = &mut scratch.floats()[..padded];
        x[..product.cols].copy_from_slice(product.x);
        x[product.cols..].fill(0.0);
        let height =
            threads::items_per_task(product.rows, 2 * self.steps.len() / product.rows + 20);
        threads::run(product.rows.div_ceil(height), |task| {
            let rows = task * height..product.rows.min((task + 1) * height);
            // SAFETY: x is padded as said above, and each task has rows of its own.
            vectorized!(product.set, V => unsafe { self.gather_rows::<V>(product, x, rows) });
        });
    }

    #[inline(always)]
    unsafe fn gather_rows<V: Lanes>(&self, product: &Product, x: &[f32], rows: Range<usize>) {
        let (steps, values) = (self.steps.as_ptr(), self.values.as_ptr());
        for row in rows {
            let Range { start: mut entry, end } = self.entries(row);
            // SAFETY: sixteen entries follow any position, and the caller vouches for x and y.
            unsafe {
                let (mut sums, mut at) = (V::splat(0.0), x.as_ptr());
                while entry + LANES < end {
                    prefetch(values.wrapping_add(entry + 512));
                    sums = sums.add_product(
                        V::load(values.add(entry)),
                        V::walk(&mut at, steps.add(entry)),
                    );
                    entry += LANES;
                }
                let last = V::expand(((1u32 << (end - entry)) - 1) as u16, values.add(entry));
                sums = sums.add_product(last, V::walk(&mut at, steps.add(entry)));
                *product.y.at(row) = sums.sum() + product.bias.map_or(0.0, |bias| bias[row]);
            }
        }
    }

    /// More tokens lie in the lanes: each entry is one broadcast against a column of a panel.
    pub fn multiply(&self, product: &Product) {
        let vectors = (product.set.registers() / 2).min(4);
        let panels = Panels::new(product, &[16, 32, 48, 64][..vectors]);
        let (panels, rows) = (&panels.all, product.rows);
        let height = threads::items_per_task(rows * panels.len(), 4 * self.steps.len() / rows + 20);
        let height = height.next_multiple_of(LANES).min(MOST_ROWS);
        let bands = rows.div_ceil(height);
        threads::run(bands * panels.len(), |task| {
            let (first, panel) = (task % bands * height, &panels[task / bands]);
            with_constant!(panel.width / LANES, [1, 2, 3, 4], VECTORS => {
                // SAFETY: the panel has this width, and no other task has these rows with it.
                vectorized!(product.set, V => unsafe {
                    self.band::<V, VECTORS>(product, panel, first..rows.min(first + height))
                })
            });
        });
    }

    #[inline(always)]
    unsafe fn band<V: Lanes, const VECTORS: usize>(
        &self,
        product: &Product,
        panel: &Panel,
        rows: Range<usize>,
    ) {
        let width = VECTORS * LANES;
        let sets = (V::REGISTERS.min(8) / 2 / VECTORS).clamp(1, UNROLL);
        let mut scratch = Scratch::for_sums(rows.len().next_multiple_of(LANES) * width);
        let all_sums = scratch.floats().as_mut_ptr();
        let mut cursors: Vec<_> =
            rows.clone().map(|row| (self.entries(row), panel.x.at(0))).collect();
        let (steps, values) = (self.steps.as_ptr(), self.values.as_ptr());
        let window = WINDOW_BYTES / size_of::<f32>();
        // SAFETY: rows hold whole groups of entries, whose columns are in the panel.
        unsafe {
            for limit in
                (1..=(product.cols * width).div_ceil(window)).map(|i| panel.x.at(i * window))
            {
                for (row, (entries, position)) in cursors.iter_mut().enumerate() {
                    let (mut entry, mut x) = (entries.start, *position);
                    let mut sums = [[V::splat(0.0); VECTORS]; UNROLL];
                    while entry < entries.end && x < limit {
                        prefetch(values.wrapping_add(entry + 256));
                        for i in 0..UNROLL {
                            x = x.add(usize::from(*steps.add(entry + i)) * width);
                            let weight = V::splat_from(values.add(entry + i));
                            for (vector, sum) in sums[i % sets].iter_mut().enumerate() {
                                *sum = sum.add_product(weight, V::load(x.add(vector * LANES)));
                            }
                        }
                        entry += UNROLL;
                    }
                    (entries.start, *position) = (entry, x);
                    for vector in 0..VECTORS {
                        let stored = all_sums.add(row * width + vector * LANES);
                        let mut total = V::load(stored);
                        for set in &sums[..sets] {
                            total = total.add(set[vector]);
                        }
                        total.store(stored);
                    }
                }
            }
            product.store_turned::<V>(panel, rows, all_sums);
        }
    }
}
