//! The layouts that cut a matrix into slabs of sixteen rows, so that a column is one vector.
//!
//! ```text
//! Bitmap   masks   [slab][column]  u16: bit r says whether row r holds a value
//!          values  [slab][column][the rows that hold one]
//! Listed   steps   [slab][stored column]  u16: how far it lies past the one before
//!          values  [slab][stored column][16]
//! ```
//!
//! A dense matrix is `Listed` with one list of steps for all slabs.

use super::Filled;
use super::panels::COLUMN_BLOCK;
use super::simd::{LANES, Lanes, prefetch};
use crate::element::Element;
use crate::format::{Csr, Host};
use rayon::prelude::*;

/// How many bytes ahead of its reads a kernel asks for memory.
const LOOKAHEAD: usize = 2048;

/// Where a matrix has its non-zeros, slab by slab.
pub struct Survey {
    pub masks: Vec<u16>,
    padded_cols: usize,
}

impl Survey {
    pub fn new(matrix: &Host) -> Self {
        let (rows, cols) = matrix.dims();
        let padded_cols = cols.next_multiple_of(COLUMN_BLOCK);
        let mut masks = vec![0u16; rows.div_ceil(LANES) * padded_cols];
        masks.par_chunks_mut(padded_cols).enumerate().for_each(|(slab, masks)| {
            for row in slab * LANES..rows.min((slab + 1) * LANES) {
                matrix.visit_row(row, |column, _| masks[column] |= 1 << (row % LANES));
            }
        });
        Self { masks, padded_cols }
    }

    /// How many columns of `height` rows, a power of two up to 16, hold a value.
    pub fn occupied(&self, height: usize) -> usize {
        let firsts = (0..LANES).step_by(height).fold(0, |bits, row| bits | 1u16 << row);
        let count = |mask: &u16| {
            let any = [1, 2, 4, 8].iter().fold(*mask, |any, &by| any | any >> (by % height));
            (any & firsts).count_ones() as usize
        };
        self.masks.par_chunks(1 << 16).map(|masks| masks.iter().map(count).sum::<usize>()).sum()
    }

    fn slabs(&self) -> impl IndexedParallelIterator<Item = &[u16]> {
        self.masks.par_chunks(self.padded_cols)
    }
}

/// Walks the stored columns of one slab.
pub trait Columns {
    /// The next column's weights and its index.
    ///
    /// # Safety
    /// The slab has another column, and `V`'s instruction set is there.
    unsafe fn next<V: Lanes>(&mut self) -> (V, usize);

    /// Asks for the memory that the next `columns` will need later on.
    fn look_ahead(&self, columns: usize);
}

/// A layout of slabs.
pub trait Slabs: Sync {
    /// A slab's columns, and how many they are.
    fn columns(&self, slab: usize) -> (impl Columns, usize);
    fn size_in_bytes(&self) -> usize;
}

/// Lays the slabs' values one after another. `fill` gets a slab, its rows and its zeroed piece.
fn pack_values<T: Element>(
    matrix: &Host,
    starts: &[usize],
    fill: impl Fn(usize, std::ops::Range<usize>, &mut [T]) + Sync,
) -> Vec<T> {
    // A kernel loads whole vectors, so the last one may reach past the last value.
    let mut values = vec![T::default(); starts[starts.len() - 1] + LANES];
    let mut rest = &mut values[..];
    let lengths = starts.windows(2).map(|span| span[1] - span[0]);
    let pieces: Vec<_> = lengths.filter_map(|length| rest.split_off_mut(..length)).collect();
    pieces.into_par_iter().enumerate().for_each(|(slab, values)| {
        fill(slab, slab * LANES..matrix.dims().0.min((slab + 1) * LANES), values);
    });
    values
}

fn running_sum(counts: impl IntoIterator<Item = usize>) -> Vec<usize> {
    let mut sums = vec![0];
    counts.into_iter().for_each(|count| sums.push(sums[sums.len() - 1] + count));
    sums.shrink_to_fit();
    sums
}

fn column_starts(masks: &[u16]) -> Vec<usize> {
    running_sum(masks.iter().map(|mask| mask.count_ones() as usize))
}

pub struct Bitmap {
    masks: Vec<u16>,
    padded_cols: usize,
    starts: Vec<usize>,
}

impl Bitmap {
    pub fn new<T: Element>(matrix: &Host, survey: Survey) -> (Self, Vec<T>) {
        let total = |masks: &[u16]| masks.iter().map(|mask| mask.count_ones() as usize).sum();
        let starts = running_sum(survey.slabs().map(total).collect::<Vec<usize>>());
        let Survey { masks, padded_cols } = survey;
        let values = pack_values(matrix, &starts, |slab, rows, values| {
            let mut places = column_starts(&masks[slab * padded_cols..][..padded_cols]);
            for row in rows {
                matrix.visit_row(row, |column, value| {
                    values[places[column]] = T::narrow(value);
                    places[column] += 1;
                });
            }
        });
        (Self { masks, padded_cols, starts }, values)
    }

    pub fn nnz(&self) -> usize {
        self.starts[self.starts.len() - 1]
    }

    pub fn size_in_bytes(&self) -> usize {
        size_of_val(&self.masks[..]) + size_of_val(&self.starts[..])
    }
}

impl<T: Element> Filled<'_, Bitmap, T> {
    pub fn walk(&self, slab: usize) -> BitmapColumns<T> {
        let masks = self.masks[slab * self.padded_cols..].as_ptr();
        BitmapColumns { masks, values: self.values[self.starts[slab]..].as_ptr(), column: 0 }
    }

    pub fn to_csr(&self, (rows, cols): (usize, usize)) -> Csr {
        let mut matrix = Csr::with_capacity(cols, self.values.len());
        for (slab, masks) in self.masks.chunks(self.padded_cols).enumerate() {
            let mut places = column_starts(masks);
            let values = &self.values[self.starts[slab]..];
            for row in 0..LANES.min(rows - slab * LANES) {
                for column in (0..cols).filter(|&column| masks[column] >> row & 1 == 1) {
                    matrix.push(column, values[places[column]].widen());
                    places[column] += 1;
                }
                matrix.end_row();
            }
        }
        matrix
    }
}

impl<T: Element> Slabs for Filled<'_, Bitmap, T> {
    #[inline(always)]
    fn columns(&self, slab: usize) -> (impl Columns, usize) {
        (self.walk(slab), self.padded_cols)
    }

    fn size_in_bytes(&self) -> usize {
        self.structure.size_in_bytes() + size_of_val(self.values)
    }
}

#[derive(Clone, Copy)]
pub struct BitmapColumns<T> {
    masks: *const u16,
    values: *const T,
    column: usize,
}

impl<T> BitmapColumns<T> {
    /// # Safety
    /// The walk stands at the start of a block of columns.
    #[inline(always)]
    pub unsafe fn next_masks<'a>(&self) -> &'a [u16; COLUMN_BLOCK] {
        // SAFETY: the masks are padded to whole blocks.
        unsafe { &*self.masks.add(self.column).cast() }
    }

    /// Asks for one of sixteen parts of the next block of columns. All at once, they would stall.
    #[inline(always)]
    pub fn request_part_of_tile(&self, part: usize) {
        // Enough lines for a matrix that is three quarters full.
        let lines = (3 * size_of::<T>()).div_ceil(4);
        for line in 0..lines {
            prefetch(self.values.wrapping_byte_add(64 * (part * lines + line)));
        }
        prefetch(self.masks.wrapping_add(self.column + part * COLUMN_BLOCK / LANES + 3));
    }
}

impl<T: Element> Columns for BitmapColumns<T> {
    #[inline(always)]
    unsafe fn next<V: Lanes>(&mut self) -> (V, usize) {
        // SAFETY: the column exists, and sixteen values follow any position.
        unsafe {
            let mask = *self.masks.add(self.column);
            let weights = V::expand(mask, self.values);
            self.values = self.values.add(u32::from(mask).count_ones() as usize);
            self.column += 1;
            (weights, self.column - 1)
        }
    }

    #[inline(always)]
    fn look_ahead(&self, columns: usize) {
        // Enough lines for a half-full matrix; the processor's own prefetcher does the rest.
        for line in 0..(columns * size_of::<T>()).div_ceil(8) {
            prefetch(self.values.wrapping_byte_add(LOOKAHEAD + 64 * line));
        }
    }
}

pub struct Listed {
    steps: Vec<u16>,
    is_dense: bool,
    starts: Vec<usize>,
}

impl Listed {
    pub fn new<T: Element>(matrix: &Host, survey: &Survey, is_dense: bool) -> (Self, Vec<T>) {
        let cols = matrix.dims().1;
        let list = |masks: &[u16]| {
            let (mut steps, mut last) = (Vec::new(), 0);
            for (column, &mask) in masks[..cols].iter().enumerate() {
                if mask != 0 || is_dense || column - last == usize::from(u16::MAX) {
                    steps.push((column - last) as u16);
                    last = column;
                }
            }
            steps
        };
        let lists: Vec<_> = survey.slabs().map(list).collect();
        let starts = running_sum(lists.iter().map(|steps| steps.len() * LANES));
        let values = pack_values(matrix, &starts, |slab, rows, values| {
            let mut places = vec![0; cols];
            stored_columns(&lists[slab]).enumerate().for_each(|(at, column)| places[column] = at);
            for row in rows {
                matrix.visit_row(row, |column, value| {
                    values[places[column] * LANES + row % LANES] = T::narrow(value);
                });
            }
        });
        let steps = lists[..if is_dense { 1 } else { lists.len() }].concat();
        (Self { steps, is_dense, starts }, values)
    }

    pub fn size_in_bytes(&self) -> usize {
        size_of_val(&self.steps[..]) + size_of_val(&self.starts[..])
    }
}

impl<T: Element> Filled<'_, Listed, T> {
    fn slab(&self, slab: usize) -> (&[u16], &[T]) {
        let (start, end) = (self.starts[slab], self.starts[slab + 1]);
        let steps =
            if self.is_dense { &self.steps } else { &self.steps[start / LANES..end / LANES] };
        (steps, &self.values[start..end])
    }

    pub fn to_csr(&self, (rows, cols): (usize, usize)) -> Csr {
        let mut matrix = Csr::with_capacity(cols, self.values.len());
        for row in 0..rows {
            let (steps, values) = self.slab(row / LANES);
            for (column, values) in stored_columns(steps).zip(values.chunks(LANES)) {
                matrix.push(column, values[row % LANES].widen());
            }
            matrix.end_row();
        }
        matrix
    }
}

fn stored_columns(steps: &[u16]) -> impl Iterator<Item = usize> {
    steps.iter().scan(0, |column, &step| {
        *column += usize::from(step);
        Some(*column)
    })
}

impl<T: Element> Slabs for Filled<'_, Listed, T> {
    #[inline(always)]
    fn columns(&self, slab: usize) -> (impl Columns, usize) {
        let (steps, values) = self.slab(slab);
        (ListedColumns { steps: steps.as_ptr(), values: values.as_ptr(), column: 0 }, steps.len())
    }

    fn size_in_bytes(&self) -> usize {
        self.structure.size_in_bytes() + size_of_val(self.values)
    }
}

struct ListedColumns<T> {
    steps: *const u16,
    values: *const T,
    column: usize,
}

impl<T: Element> Columns for ListedColumns<T> {
    #[inline(always)]
    unsafe fn next<V: Lanes>(&mut self) -> (V, usize) {
        // SAFETY: the column exists, with its step and its sixteen values.
        unsafe {
            let weights = V::load(self.values);
            self.column += usize::from(*self.steps);
            (self.steps, self.values) = (self.steps.add(1), self.values.add(LANES));
            (weights, self.column)
        }
    }

    #[inline(always)]
    fn look_ahead(&self, columns: usize) {
        for line in 0..(columns * size_of::<T>()).div_ceil(4) {
            prefetch(self.values.wrapping_byte_add(LOOKAHEAD + 64 * line));
        }
    }
}
