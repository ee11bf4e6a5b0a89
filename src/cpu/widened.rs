//! A matrix of FP8, for which no CPU has a product. Its levels are held in 16 bits, which loses nothing,
//! and each row's scale goes on its sums.

use super::exact::Exact;
use crate::error::Result;
use crate::format::{Band, Host, Rounded, Scales};
use crate::precision::Bits;
use std::borrow::Cow;

pub struct Widened {
    pub levels: Exact,
    scales: Scales,
    /// The row-major places of the entries that are zero, which `levels` leaves out.
    zeros: Vec<u32>,
}

impl Widened {
    pub fn new(matrix: &Rounded) -> Self {
        let (mask, (rows, cols), mut zeros) = (matrix.mask(), matrix.dims(), Vec::new());
        let mut levels = Vec::with_capacity(mask.count());
        for row in 0..rows {
            mask.visit_row(row, |_, column| {
                let level = Bits::Fp8.level(matrix.level(row, column));
                zeros.extend((level == 0.0).then_some((row * cols + column) as u32));
                levels.push(level);
            });
        }
        let levels = Exact::new(Host::at_mask(mask.clone(), levels));
        Self { levels, scales: matrix.scales().clone(), zeros }
    }

    pub fn size_in_bytes(&self) -> usize {
        self.levels.size_in_bytes() + 4 * (self.scales.values.len() + self.zeros.len())
    }

    pub fn to_rounded(&self, dims @ (rows, cols): (usize, usize)) -> Result<Rounded> {
        let levels = self.levels.to_csr(dims);
        Rounded::unpacked((Bits::Fp8, self.scales.clone()), dims, &[], |index, band| {
            let (top, bottom) = (index * Band::HEIGHT, rows.min((index + 1) * Band::HEIGHT));
            for row in top..bottom {
                let (columns, values) = levels.row(row);
                for (&column, &level) in columns.iter().zip(values) {
                    band.set(row - top, column as usize, Bits::Fp8.code(level));
                }
            }
            let [start, end] = [top, bottom]
                .map(|row| self.zeros.partition_point(|&at| (at as usize) < row * cols));
            for at in self.zeros[start..end].iter().map(|&at| at as usize) {
                band.set(at / cols - top, at % cols, 0);
            }
        })
    }

    /// x, which lies as `levels` takes it, times the inputs' scales.
    pub fn scaled_inputs<'a>(&self, x: &'a [f32]) -> Cow<'a, [f32]> {
        let Some(scales) = &self.scales.inputs else { return x.into() };
        if !self.levels.takes_columns() {
            return super::scaled_columns(x, scales).into();
        }
        let inputs = x.chunks(x.len() / scales.len()).zip(scales.iter());
        inputs.flat_map(|(tokens, scale)| tokens.iter().map(move |value| value * scale)).collect()
    }

    /// From the sums of the levels, as `levels` lays them, to the outputs.
    pub fn finish(&self, sums: &mut [f32], bias: Option<&[f32]>) {
        let (scales, zeros) = (&self.scales.values, vec![0.0; self.scales.values.len()]);
        let each_row = || scales.iter().zip(bias.unwrap_or(&zeros));
        let finish = |(sum, (scale, bias)): (&mut f32, (&f32, &f32))| *sum = *sum * scale + bias;
        if self.levels.takes_columns() {
            for (sums, own) in sums.chunks_mut(sums.len() / scales.len()).zip(each_row()) {
                sums.iter_mut().for_each(|sum| finish((sum, own)));
            }
        } else {
            for sums in sums.chunks_mut(scales.len()) {
                sums.iter_mut().zip(each_row()).for_each(finish);
            }
        }
    }
}
