//! The layout of `kernels/by_output.cuh`, which `experts` multiplies. By itself it is expanded for cuBLAS.

use super::dense::Dense;
use super::experts::{Addresses, NEURON_KERNELS};
use super::format::TILE_COLS;
use super::gpu::{Argument, Gpu, Grid};
use super::memory::Buffer;
use crate::element::Float;
use crate::format::{Band, Order, Rounded};
use crate::precision::Bits;
use candle_core::Result;
use rayon::prelude::*;

pub struct ByOutput {
    dims: (usize, usize),
    bits: Bits,
    float: Float,
    levels: Buffer,
    scales: Buffer,
}

/// The bit of a row at which a column's level starts.
fn bit_of(column: usize, bits: usize) -> usize {
    let (each, register) = (16 / bits, column % TILE_COLS / 8);
    let place =
        column % 8 / 2 * 16 + register / each * 2 * each + column % 2 * each + register % each;
    (column / TILE_COLS * TILE_COLS + place) * bits
}

impl ByOutput {
    /// `float` is f16 or bf16.
    pub fn upload(gpu: &Gpu, matrix: &Rounded, float: Float) -> Result<Self> {
        assert!(matrix.scales().group.is_multiple_of(Order::GROUP_UNIT));
        let ((rows, cols), bits) = (matrix.dims(), matrix.bits());
        let (width, tiles) = (bits.count(), cols.div_ceil(TILE_COLS));
        let starts = Vec::from_iter((0..cols).map(|column| bit_of(column, width)));
        let mut levels = vec![0u8; rows * tiles * 8 * width];
        let both = levels.par_chunks_mut(tiles * 8 * width).zip(matrix.levels().par_chunks(cols));
        both.for_each(|(bytes, row)| {
            for (&level, bit) in row.iter().zip(&starts) {
                bytes[bit / 8] |= (level as u8 & u8::MAX >> (8 - width)) << (bit % 8);
            }
        });
        let (groups, kind) = if bits == Bits::Four { (tiles, float) } else { (1, Float::F32) };
        let scale = |at: usize| matrix.scale(at % rows, at / rows * TILE_COLS);
        let scales: Vec<_> = (0..groups * rows).into_par_iter().map(scale).collect();
        let (levels, scales) = (gpu.upload(&levels)?, gpu.upload_values(&scales, kind)?);
        Ok(Self { dims: (rows, cols), bits, float, levels, scales })
    }

    pub fn size_in_bytes(&self) -> usize {
        self.levels.size() + self.scales.size()
    }

    pub fn addresses(&self) -> Addresses {
        Addresses { levels: self.levels.at, scales: self.scales.at, input_scales: 0 }
    }

    /// Downloads the levels, for a function that sets those of one band of rows.
    pub fn unpacker(&self, gpu: &Gpu) -> Result<impl Fn(usize, &mut Band) + Sync + use<>> {
        let (bytes, (rows, cols)) =
            (gpu.download::<u8>(&self.levels, self.levels.size())?, self.dims);
        let width = self.bits.count();
        Ok(move |index: usize, band: &mut Band| {
            let own = bytes.chunks(bytes.len() / rows).skip(index * Band::HEIGHT);
            for (row, bytes) in own.take(Band::HEIGHT).enumerate() {
                for (column, bit) in (0..cols).map(|column| (column, bit_of(column, width))) {
                    band.set(
                        row,
                        column,
                        (bytes[bit / 8] << (8 - width - bit % 8)) as i8 >> (8 - width),
                    );
                }
            }
        })
    }

    pub fn expand(&self, gpu: &Gpu) -> Result<Dense> {
        let dense = Dense::new(gpu, self.dims, self.float)?;
        let name = format!("expand_{}_{}", self.float.name(), self.bits.count());
        let [rows, cols, stride] = [self.dims.0, self.dims.1, dense.stride].map(|size| size as u32);
        let arguments: [&dyn Argument; _] =
            [&self.addresses(), &rows, &cols, &stride, &dense.values.at];
        // SAFETY: the dense matrix has this one's size, and its padding lies inside the last tile.
        unsafe {
            gpu.launch(&NEURON_KERNELS, name, Grid::threads(self.dims.0 * dense.stride), &arguments)
        }?;
        Ok(dense)
    }
}
