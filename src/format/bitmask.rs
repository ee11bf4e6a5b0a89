//! A mask, and the non-zeros in row-major order.

use super::Csr;
use super::mask::{Mask, pack_bits};
use crate::error::Result;
use std::sync::Arc;

#[derive(Debug, Clone, PartialEq)]
pub struct Bitmask {
    pub(super) mask: Arc<Mask>,
    pub(super) values: Vec<f32>,
}

impl Bitmask {
    /// The non-zeros of a row-major matrix, less those whose byte in `keep` is zero.
    pub fn from_dense(dense: &[f32], dims: (usize, usize), keep: Option<&[u8]>) -> Result<Self> {
        let cols = dims.1;
        let mask = Mask::build(dims, |row, bits| {
            for (byte, values) in bits.iter_mut().zip(dense[row * cols..][..cols].chunks(8)) {
                *byte = pack_bits(values.iter().map(|&value| value != 0.0));
            }
            let keep = keep.map_or(&[][..], |keep| &keep[row * cols..][..cols]);
            for (byte, keep) in bits.iter_mut().zip(keep.chunks(8)) {
                *byte &= pack_bits(keep.iter().map(|&kept| kept != 0));
            }
        })?;
        Ok(Self { values: mask.gather(dense), mask: mask.into() })
    }

    pub fn from_csr(matrix: Csr) -> Result<Self> {
        let mask = Mask::build(matrix.dims(), |row, bits| {
            for &column in matrix.row(row).0 {
                bits[column as usize / 8] |= 1 << (column % 8);
            }
        })?;
        Ok(Self { mask: mask.into(), values: matrix.values })
    }

    pub fn dims(&self) -> (usize, usize) {
        self.mask.dims()
    }

    pub fn mask(&self) -> &Arc<Mask> {
        &self.mask
    }

    pub fn values(&self) -> &[f32] {
        &self.values
    }

    #[inline]
    pub fn visit_row(&self, row: usize, mut visit: impl FnMut(usize, f32)) {
        let values = &self.values[self.mask.starts()[row] as usize..];
        self.mask.visit_row(row, |at, column| visit(column, values[at]));
    }

    pub fn to_csr(&self) -> Csr {
        let mut matrix = Csr::with_capacity(self.dims().1, self.values.len());
        for row in 0..self.dims().0 {
            self.visit_row(row, |column, value| matrix.push(column, value));
            matrix.end_row();
        }
        matrix
    }
}
