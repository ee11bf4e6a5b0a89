//! One bit for each element, and the non-zeros in row-major order.

use super::{Csr, Host, check_dense_dims};
use crate::error::{Result, ensure, fail, filled};
use rayon::prelude::*;
use std::ops::Range;

/// Column `c` of a row is bit `c % 8` of its byte `c / 8`. Bits past the last column are zero.
#[derive(Debug, Clone, PartialEq)]
pub struct Bitmask {
    cols: usize,
    bits: Vec<u8>,
    starts: Vec<u32>,
    values: Vec<f32>,
}

impl Bitmask {
    /// The non-zeros of a row-major matrix, less those whose byte in `keep` is zero.
    pub fn from_dense(dense: &[f32], dims: (usize, usize), keep: Option<&[u8]>) -> Result<Self> {
        check_dense_dims(dims)?;
        let (rows, cols) = dims;
        let row_bytes = cols.div_ceil(8);
        let mut bits = vec![0u8; rows * row_bytes];
        bits.par_chunks_mut(row_bytes.max(1)).enumerate().for_each(|(row, bits)| {
            for (byte, values) in bits.iter_mut().zip(dense[row * cols..][..cols].chunks(8)) {
                *byte = pack_bits(values.iter().map(|&value| value != 0.0));
            }
            let keep = keep.map_or(&[][..], |keep| &keep[row * cols..][..cols]);
            for (byte, keep) in bits.iter_mut().zip(keep.chunks(8)) {
                *byte &= pack_bits(keep.iter().map(|&kept| kept != 0));
            }
        });
        let mut matrix = Self::without_values(dims, bits);
        let mut values = vec![0.0; matrix.starts[rows] as usize];
        let mut rest = &mut values[..];
        let lengths = matrix.starts.windows(2).map(|span| (span[1] - span[0]) as usize);
        let pieces: Vec<_> = lengths.filter_map(|length| rest.split_off_mut(..length)).collect();
        pieces.into_par_iter().enumerate().for_each(|(row, values)| {
            let dense = &dense[row * cols..];
            matrix.visit_columns(row, |at, column| values[at] = dense[column]);
        });
        matrix.values = values;
        Ok(matrix)
    }

    pub fn from_csr(matrix: Csr) -> Result<Self> {
        let (rows, cols) = matrix.dims();
        check_dense_dims((rows, cols))?;
        let row_bytes = cols.div_ceil(8);
        let mut bits = filled(0u8, rows * row_bytes)?;
        bits.par_chunks_mut(row_bytes.max(1)).enumerate().for_each(|(row, bits)| {
            for &column in matrix.row(row).0 {
                bits[column as usize / 8] |= 1 << (column % 8);
            }
        });
        Ok(Self { cols, bits, starts: matrix.starts, values: matrix.values })
    }

    fn without_values((rows, cols): (usize, usize), bits: Vec<u8>) -> Self {
        let mut matrix = Self { cols, bits, starts: vec![0; rows + 1], values: Vec::new() };
        for row in 0..rows {
            let count: u32 = matrix.words(row).map(u64::count_ones).sum();
            matrix.starts[row + 1] = matrix.starts[row] + count;
        }
        matrix
    }

    pub fn dims(&self) -> (usize, usize) {
        (self.starts.len() - 1, self.cols)
    }

    pub fn values(&self) -> &[f32] {
        &self.values
    }

    /// The bits, where each row starts and the last ends, and the values.
    pub fn into_parts(self) -> (Vec<u8>, Vec<u32>, Vec<f32>) {
        (self.bits, self.starts, self.values)
    }

    /// A row's bits, 64 at a time.
    #[inline]
    pub fn words(&self, row: usize) -> impl Iterator<Item = u64> {
        let row_bytes = self.cols.div_ceil(8);
        let (whole, rest) = self.bits[row * row_bytes..][..row_bytes].as_chunks::<8>();
        let last = rest.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
        let whole = whole.iter().map(|&bytes| u64::from_le_bytes(bytes));
        whole.chain((!rest.is_empty()).then_some(last))
    }

    /// Calls `visit` with each non-zero's position in its row's values, and its column.
    #[inline]
    fn visit_columns(&self, row: usize, mut visit: impl FnMut(usize, usize)) {
        let mut at = 0;
        visit_bits(self.words(row), |column| {
            visit(at, column);
            at += 1;
        });
    }

    #[inline]
    pub fn visit_row(&self, row: usize, mut visit: impl FnMut(usize, f32)) {
        let values = &self.values[self.starts[row] as usize..];
        self.visit_columns(row, |at, column| visit(column, values[at]));
    }

    pub fn to_csr(&self) -> Csr {
        let mut matrix = Csr::with_capacity(self.cols, self.values.len());
        for row in 0..self.dims().0 {
            self.visit_row(row, |column, value| matrix.push(column, value));
            matrix.end_row();
        }
        matrix
    }
}

/// The bits of a bitmask from a file, checked, before any of its values are read.
pub struct StoredBits(Bitmask);

impl StoredBits {
    /// `values` is how many the file holds.
    pub fn new(dims: (usize, usize), bits: Vec<u8>, values: usize) -> Result<Self> {
        check_dense_dims(dims)?;
        let (rows, cols) = dims;
        let (got, row_bytes) = (bits.len(), cols.div_ceil(8));
        ensure!(got == rows * row_bytes, "a bitmask of {got} bytes: expected {rows} x {row_bytes}");
        let spills = |row: &[u8]| cols % 8 != 0 && row[row_bytes - 1] >> (cols % 8) != 0;
        if let Some(row) = bits.chunks(row_bytes.max(1)).position(spills) {
            fail!("row {row} of the bitmask has a bit set past its {cols} columns");
        }
        let matrix = Bitmask::without_values(dims, bits);
        let set = matrix.starts[rows] as usize;
        ensure!(set == values, "{values} values: expected {set}, one for each set bit");
        Ok(Self(matrix))
    }

    pub fn check_row_offsets(&self, offsets: &[i64]) -> Result<()> {
        let (got, rows) = (offsets.len(), self.0.dims().0);
        ensure!(got == rows, "{got} row offsets: expected {rows}");
        for (row, (&got, &start)) in offsets.iter().zip(&self.0.starts).enumerate() {
            ensure!(got == i64::from(start), "offset {got} of row {row}: expected {start}");
        }
        Ok(())
    }

    /// Some writers store zeros among the values.
    pub fn with_values(mut self, values: Vec<f32>) -> Host {
        self.0.values = values;
        if self.0.values.contains(&0.0) {
            Host::Csr(self.0.to_csr())
        } else {
            Host::Bitmask(self.0)
        }
    }

    /// A part of the matrix. Only its values are asked of `value_at`.
    pub fn window(
        &self,
        rows: Range<usize>,
        cols: Range<usize>,
        value_at: impl Fn(usize) -> f32,
    ) -> Csr {
        let mut part = Csr::with_capacity(cols.len(), 0);
        for row in rows {
            self.0.visit_columns(row, |at, column| {
                if cols.contains(&column) {
                    part.push(column - cols.start, value_at(self.0.starts[row] as usize + at));
                }
            });
            part.end_row();
        }
        part
    }
}

#[inline]
fn pack_bits(flags: impl Iterator<Item = bool>) -> u8 {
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
