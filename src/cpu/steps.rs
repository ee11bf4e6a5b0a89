//! The layout for sparse weights, whose bytes and time follow the non-zeros, and its kernels.
//!
//! ```text
//! steps   [band][entry]          u8: how far the entry lies past the one before, or past column 0
//! values  [band][entry][HEIGHT]  zero for the entries that only bridge a gap or fill the last four
//! ```
//!
//! A band is `HEIGHT` rows: one, or four where the non-zeros come in columns of four, which then
//! share a step and the loads of x.

use super::panels::{GemmArgs, Panel, Panels, Scratch, with_constant};
use super::simd::{LANES, Lanes, prefetch, vectorized};
use super::{Filled, threads};
use crate::element::Element;
use crate::format::{Csr, Host};
use rayon::prelude::*;
use std::ops::Range;

const LONGEST_STEP: usize = u8::MAX as usize;
/// A band holds a multiple of this many entries.
const UNROLL: usize = 4;
/// A task's bands all go through this many bytes of a panel before they move on.
const WINDOW_BYTES: usize = 256 << 10;
const MOST_ROWS: usize = 128;

pub struct Steps<const HEIGHT: usize> {
    starts: Vec<u32>,
    steps: Vec<u8>,
}

impl<const HEIGHT: usize> Steps<HEIGHT> {
    pub fn new<T: Element>(matrix: &Host) -> (Self, Vec<T>) {
        let rows = matrix.dims().0;
        let encode = |first| Self::encode(matrix, first..rows.min(first + HEIGHT));
        let bands: Vec<_> = (0..rows).into_par_iter().step_by(HEIGHT).map(encode).collect();
        // A kernel loads whole vectors, so the last one may reach past the last entry.
        let total = bands.iter().map(Vec::len).sum::<usize>() + LANES;
        let mut starts = vec![0; bands.len() + 1];
        let mut arrays = (Vec::with_capacity(total), Vec::with_capacity(total));
        for (band, entries) in bands.into_iter().enumerate() {
            arrays.extend(entries);
            starts[band + 1] = arrays.0.len() as u32;
        }
        arrays.extend([(0, [T::default(); HEIGHT]); LANES]);
        (Self { starts, steps: arrays.0 }, arrays.1.into_flattened())
    }

    fn encode<T: Element>(matrix: &Host, rows: Range<usize>) -> Vec<(u8, [T; HEIGHT])> {
        let (mut placed, zeros) = (Vec::new(), [T::default(); HEIGHT]);
        for row in rows {
            matrix.visit_row(row, |column, value| placed.push((column, row % HEIGHT, value)));
        }
        placed.sort_by_key(|place| place.0);
        let (mut entries, mut last) = (Vec::with_capacity(placed.len() / HEIGHT + UNROLL), 0);
        for places in placed.chunk_by(|a, b| a.0 == b.0) {
            let (column, mut values) = (places[0].0, zeros);
            while column - last > LONGEST_STEP {
                entries.push((u8::MAX, zeros));
                last += LONGEST_STEP;
            }
            places.iter().for_each(|&(_, row, value)| values[row] = T::narrow(value));
            entries.push(((column - last) as u8, values));
            last = column;
        }
        entries.resize(entries.len().next_multiple_of(UNROLL), (0, zeros));
        entries
    }

    pub fn size_in_bytes(&self) -> usize {
        size_of_val(&self.starts[..]) + self.steps.len()
    }

    #[inline(always)]
    fn entries(&self, band: usize) -> Range<usize> {
        self.starts[band] as usize..self.starts[band + 1] as usize
    }
}

impl<T: Element, const HEIGHT: usize> Filled<'_, Steps<HEIGHT>, T> {
    pub fn to_csr(&self, (rows, cols): (usize, usize)) -> Csr {
        let mut matrix = Csr::with_capacity(cols, self.values.len());
        for row in 0..rows {
            let mut column = 0;
            for entry in self.entries(row / HEIGHT) {
                column += usize::from(self.steps[entry]);
                matrix.push(column, self.values[entry * HEIGHT + row % HEIGHT].widen());
            }
            matrix.end_row();
        }
        matrix
    }

    pub fn multiply(&self, args: &GemmArgs) {
        if args.tokens == 1 { self.multiply_one(args) } else { self.multiply_many(args) }
    }

    /// One token: sixteen values at a time gather their inputs.
    fn multiply_one(&self, args: &GemmArgs) {
        // The last vector of a row walks on through the next row's steps, into these zeros.
        let padded = args.cols + LANES * LONGEST_STEP;
        let mut scratch = Scratch::for_inputs(padded);
        let x = &mut scratch.floats()[..padded];
        x[..args.cols].copy_from_slice(args.x);
        x[args.cols..].fill(0.0);
        let bands = self.starts.len() - 1;
        let group = threads::items_per_task(bands, 2 * self.steps.len() / bands + 20);
        threads::run(bands.div_ceil(group), |task| {
            let bands = task * group..bands.min((task + 1) * group);
            // SAFETY: x is padded as said above, and each task has bands of its own.
            vectorized!(args.set, V => unsafe { self.gather_bands::<V>(args, x, bands) });
        });
    }

    #[inline(always)]
    unsafe fn gather_bands<V: Lanes>(&self, args: &GemmArgs, x: &[f32], bands: Range<usize>) {
        let (steps, values) = (self.steps.as_ptr(), self.values.as_ptr());
        for band in bands {
            let Range { start: mut entry, end } = self.entries(band);
            // SAFETY: sixteen entries follow any position, and the caller vouches for x and y.
            unsafe {
                let (mut sums, mut at) = (V::splat(0.0), x.as_ptr());
                while entry + LANES / HEIGHT <= end {
                    prefetch(values.wrapping_add(entry * HEIGHT + 512));
                    let inputs = V::walk::<HEIGHT>(&mut at, steps.add(entry));
                    sums = sums.add_product(V::load(values.add(entry * HEIGHT)), inputs);
                    entry += LANES / HEIGHT;
                }
                if HEIGHT == 1 && entry < end {
                    let last = V::expand((1 << (end - entry)) - 1, values.add(entry));
                    sums = sums.add_product(last, V::walk::<HEIGHT>(&mut at, steps.add(entry)));
                }
                for row in band * HEIGHT..args.rows.min((band + 1) * HEIGHT) {
                    let own = sums.to_array().into_iter().skip(row % HEIGHT).step_by(HEIGHT);
                    let sum = if HEIGHT == 1 { sums.sum() } else { own.sum() };
                    *args.y.at(row) = sum + args.bias.map_or(0.0, |bias| bias[row]);
                }
            }
        }
    }

    /// More tokens lie in the lanes: each value is one broadcast against a column of a panel.
    fn multiply_many(&self, args: &GemmArgs) {
        let vectors = (args.set.registers() / 2 / HEIGHT).clamp(1, 4);
        let panels = Panels::new(args, &[16, 32, 48, 64][..vectors]);
        let (panels, rows) = (&panels.all, args.rows);
        let group = threads::items_per_task(rows * panels.len(), 4 * self.steps.len() / rows + 20);
        let group = group.next_multiple_of(LANES).min(MOST_ROWS);
        let groups = rows.div_ceil(group);
        threads::run(groups * panels.len(), |task| {
            let (first, panel) = (task % groups * group, &panels[task / groups]);
            with_constant!(panel.width / LANES, [1, 2, 3, 4], VECTORS => {
                // SAFETY: the panel has this width, and no other task has these rows with it.
                vectorized!(args.set, V => unsafe {
                    self.multiply_rows::<V, VECTORS>(args, panel, first..rows.min(first + group))
                })
            });
        });
    }

    #[inline(always)]
    unsafe fn multiply_rows<V: Lanes, const VECTORS: usize>(
        &self,
        args: &GemmArgs,
        panel: &Panel,
        rows: Range<usize>,
    ) {
        assert!(VECTORS == 1 || 2 * HEIGHT * VECTORS <= V::REGISTERS, "this width is never chosen");
        let (width, window) = (VECTORS * LANES, WINDOW_BYTES / size_of::<f32>());
        let mut scratch = Scratch::for_sums(rows.len().next_multiple_of(LANES) * width);
        let sums = scratch.floats().as_mut_ptr();
        let bands = rows.start / HEIGHT..rows.end.div_ceil(HEIGHT);
        let mut cursors: Vec<_> = bands.map(|band| (self.entries(band), panel.x.at(0))).collect();
        // SAFETY: the cursors start at the panel's column 0, and the sums are padded to whole bands.
        unsafe {
            for passed in 1..=(args.cols * width).div_ceil(window) {
                for (band, cursor) in cursors.iter_mut().enumerate() {
                    let (limit, sums) =
                        (panel.x.at(passed * window), sums.add(band * HEIGHT * width));
                    self.add_window::<V, VECTORS>(cursor, limit, sums);
                }
            }
            args.store_transposed::<V>(panel, rows, sums);
        }
    }

    /// Adds a band's entries, until their inputs pass `limit`, to sums of `[HEIGHT][panel's width]`.
    #[inline(always)]
    unsafe fn add_window<V: Lanes, const VECTORS: usize>(
        &self,
        (entries, position): &mut (Range<usize>, *mut f32),
        limit: *mut f32,
        stored: *mut f32,
    ) {
        // Few sums take turns over several sets, to hide the latency of each addition.
        let sets = (V::REGISTERS.min(16) / 2 / (HEIGHT * VECTORS)).clamp(1, UNROLL);
        let (mut entry, mut x) = (entries.start, *position);
        // SAFETY: bands hold whole groups of entries, whose columns are in the panel.
        unsafe {
            let mut sums = [[[V::splat(0.0); VECTORS]; HEIGHT]; UNROLL];
            while entry < entries.end && x < limit {
                prefetch(self.values.as_ptr().wrapping_add(entry * HEIGHT + 256));
                self.add_entry(entry, &mut sums[0], &mut x);
                self.add_entry(entry + 1, &mut sums[1 % sets], &mut x);
                self.add_entry(entry + 2, &mut sums[2 % sets], &mut x);
                self.add_entry(entry + 3, &mut sums[3 % sets], &mut x);
                entry += UNROLL;
            }
            for at in 0..HEIGHT * VECTORS {
                let mut total = V::load(stored.add(at * LANES));
                for set in &sums[..sets] {
                    total = total.add(set.as_flattened()[at]);
                }
                total.store(stored.add(at * LANES));
            }
        }
        (entries.start, *position) = (entry, x);
    }

    #[inline(always)]
    unsafe fn add_entry<V: Lanes, const VECTORS: usize>(
        &self,
        entry: usize,
        sums: &mut [[V; VECTORS]; HEIGHT],
        x: &mut *mut f32,
    ) {
        // SAFETY: the caller's.
        unsafe {
            *x = x.add(usize::from(*self.steps.get_unchecked(entry)) * VECTORS * LANES);
            for (row, sums) in sums.iter_mut().enumerate() {
                let weight = V::splat_from(self.values.as_ptr().add(entry * HEIGHT + row));
                for (vector, sum) in sums.iter_mut().enumerate() {
                    *sum = sum.add_product(weight, V::load(x.add(vector * LANES)));
                }
            }
        }
    }
}
