//! Where a matrix has its entries, as one bit for each element.

use super::check_dense_dims;
use crate::error::{Result, ensure, fail, filled};
use rayon::prelude::*;
use std::ops::Range;

/// Column `c` of a row is bit `c % 8` of its byte `c / 8`. Bits past the last column are zero.
#[derive(Debug, Clone, PartialEq)]
pub struct Mask {
    cols: usize,
    bits: Vec<u8>,
    /// How many entries lie before each row, and in all.
    starts: Vec<u32>,
}

impl Mask {
    /// `fill` sets the bits of a row, which start as zeros, and none past the last column.
    pub fn build(dims: (usize, usize), fill: impl Fn(usize, &mut [u8]) + Sync) -> Result<Self> {
        check_dense_dims(dims)?;
        let row_bytes = dims.1.div_ceil(8);
        let mut bits = filled(0u8, dims.0 * row_bytes)?;
        bits.par_chunks_mut(row_bytes.max(1)).enumerate().for_each(|(row, bits)| fill(row, bits));
        Ok(Self::counted(dims, bits))
    }

    /// The places of the row-major `items` that pass a test.
    pub fn of<T: Sync>(
        items: &[T],
        dims: (usize, usize),
        is_kept: impl Fn(&T) -> bool + Sync,
    ) -> Result<Self> {
        Self::build(dims, |row, bits| {
            for (byte, items) in bits.iter_mut().zip(items[row * dims.1..][..dims.1].chunks(8)) {
                *byte = pack_bits(items.iter().map(&is_kept));
            }
        })
    }

    pub fn full(dims: (usize, usize)) -> Result<Self> {
        Self::build(dims, |_, bits| {
            bits.fill(u8::MAX);
            bits[bits.len() - 1] >>= 8 * bits.len() - dims.1;
        })
    }

    /// The bits from a file, checked.
    pub fn from_bytes(dims: (usize, usize), bits: Vec<u8>) -> Result<Self> {
        check_dense_dims(dims)?;
        let (rows, cols) = dims;
        let (got, row_bytes) = (bits.len(), cols.div_ceil(8));
        ensure!(got == rows * row_bytes, "a bitmask of {got} bytes: expected {rows} x {row_bytes}");
        let spills = |row: &[u8]| cols % 8 != 0 && row[row_bytes - 1] >> (cols % 8) != 0;
        if let Some(row) = bits.chunks(row_bytes.max(1)).position(spills) {
            fail!("row {row} of the bitmask has a bit set past its {cols} columns");
        }
        Ok(Self::counted(dims, bits))
    }

    fn counted((rows, cols): (usize, usize), bits: Vec<u8>) -> Self {
        let mut mask = Self { cols, bits, starts: vec![0; rows + 1] };
        for row in 0..rows {
            let count: u32 = mask.words(row).map(u64::count_ones).sum();
            mask.starts[row + 1] = mask.starts[row] + count;
        }
        mask
    }

    #[cfg(feature = "candle")]
    pub fn transposed(&self) -> Result<Self> {
        let (rows, cols) = self.dims();
        let mut bytes = vec![0; cols * rows.div_ceil(8)];
        for row in 0..rows {
            self.visit_row(row, |_, column| {
                bytes[column * rows.div_ceil(8) + row / 8] |= 1 << (row % 8)
            });
        }
        Self::from_bytes((cols, rows), bytes)
    }

    /// Some rows and columns, which lie inside it.
    pub fn window(&self, rows: Range<usize>, cols: Range<usize>) -> Result<Self> {
        Self::build((rows.len(), cols.len()), |row, bits| {
            let own = &self.row(rows.start + row)[cols.start / 8..];
            for (at, byte) in bits.iter_mut().enumerate() {
                let pair = u16::from_le_bytes([own[at], own.get(at + 1).copied().unwrap_or(0)]);
                *byte = (pair >> (cols.start % 8)) as u8;
            }
            bits[bits.len() - 1] &= u8::MAX >> (8 * bits.len() - cols.len());
        })
    }

    pub fn dims(&self) -> (usize, usize) {
        (self.starts.len() - 1, self.cols)
    }

    pub fn count(&self) -> usize {
        self.starts[self.starts.len() - 1] as usize
    }

    pub fn is_full(&self) -> bool {
        self.count() == self.dims().0 * self.cols
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bits
    }

    pub fn starts(&self) -> &[u32] {
        &self.starts
    }

    #[inline]
    pub fn row(&self, row: usize) -> &[u8] {
        let row_bytes = self.cols.div_ceil(8);
        &self.bits[row * row_bytes..][..row_bytes]
    }

    /// The bits of a row's 32 columns from `32 × index`. Those outside the matrix are zero.
    #[inline]
    pub fn word(&self, row: usize, index: usize) -> u32 {
        let bytes = if row < self.dims().0 { self.row(row) } else { &[] };
        let bytes = bytes.get(4 * index..).unwrap_or_default();
        match bytes.first_chunk() {
            Some(&whole) => u32::from_le_bytes(whole),
            None => bytes.iter().rev().fold(0, |word, &byte| word << 8 | u32::from(byte)),
        }
    }

    /// A row's bits, 64 at a time.
    #[inline]
    pub fn words(&self, row: usize) -> impl Iterator<Item = u64> {
        let (whole, rest) = self.row(row).as_chunks::<8>();
        let last = rest.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
        let whole = whole.iter().map(|&bytes| u64::from_le_bytes(bytes));
        whole.chain((!rest.is_empty()).then_some(last))
    }

    /// Calls `visit` with each entry's position among those of its row, and its column.
    #[inline]
    pub fn visit_row(&self, row: usize, mut visit: impl FnMut(usize, usize)) {
        let mut at = 0;
        visit_bits(self.words(row), |column| {
            visit(at, column);
            at += 1;
        });
    }

    /// The most entries among any `width` aligned neighbours of a row, for a width of 4, 8 or 16.
    pub fn fullest_group(&self, width: u32) -> u32 {
        let fullest = |word: u64| {
            (0..64 / width).map(|at| (word << (at * width) >> (64 - width)).count_ones()).max()
        };
        let in_row = |row| self.words(row).filter_map(fullest).max();
        (0..self.dims().0).into_par_iter().filter_map(in_row).max().unwrap_or(0)
    }

    /// The row-major `dense` items at its entries.
    pub fn gather<T: Copy + Default + Send + Sync>(&self, dense: &[T]) -> Vec<T> {
        let mut items = vec![T::default(); self.count()];
        let mut rest = &mut items[..];
        let lengths = self.starts.windows(2).map(|span| (span[1] - span[0]) as usize);
        let pieces: Vec<_> = lengths.filter_map(|length| rest.split_off_mut(..length)).collect();
        pieces.into_par_iter().enumerate().for_each(|(row, items)| {
            let dense = &dense[row * self.cols..];
            self.visit_row(row, |at, column| items[at] = dense[column]);
        });
        items
    }

    /// The inverse of `gather`, with zeros elsewhere.
    pub fn scatter<T: Copy + Default + Send + Sync>(&self, items: &[T]) -> Result<Vec<T>> {
        let mut dense = filled(T::default(), self.dims().0 * self.cols)?;
        dense.par_chunks_mut(self.cols.max(1)).enumerate().for_each(|(row, dense)| {
            let items = &items[self.starts[row] as usize..];
            self.visit_row(row, |at, column| dense[column] = items[at]);
        });
        Ok(dense)
    }
}

#[inline]
pub(super) fn pack_bits(flags: impl Iterator<Item = bool>) -> u8 {
    flags.enumerate().fold(0, |byte, (bit, flag)| byte | u8::from(flag) << bit)
}

/// Calls `visit` with the index of each set bit, in rising order.
#[inline]
pub fn visit_bits(words: impl Iterator<Item = u64>, mut visit: impl FnMut(usize)) {
    words.enumerate().for_each(|(index, mut word)| {
        while word != 0 {
            visit(64 * index + word.trailing_zeros() as usize);
            word &= word - 1;
        }
    });
}

/// Sets the lowest clear bits of `bits` until `count` are set: the slots of a group that has fewer
/// entries than its pattern allows.
#[inline]
pub fn padded_to(mut bits: u32, count: u32) -> u32 {
    while bits.count_ones() < count {
        bits |= bits + 1;
    }
    bits
}
