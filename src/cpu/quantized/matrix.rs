//! Packed matrices of int8 and int4, and the table that picks their structure.

use super::bitmap::Bitmap;
use super::by_input::ByInput;
use super::regular::Regular;
use super::values::{BLOCK, Levels, SlabScales};
use crate::cpu::simd::{LANES, bytes::VECTOR};
use crate::error::Result;
use crate::format::Rounded;

#[derive(Clone)]
pub(super) enum Structure {
    Regular(Regular),
    Bitmap(Bitmap),
    ByInput(ByInput),
}

#[derive(Clone)]
pub struct Quantized {
    pub(super) structure: Structure,
    pub(super) levels: Levels,
    pub(super) scales: SlabScales,
}

impl Quantized {
    /// `by_input` is for a layer that skips inputs, all of whose weights are entries.
    pub fn new(matrix: &Rounded, by_input: bool) -> Self {
        let (structure, stream) = if by_input {
            let (structure, stream) = ByInput::new(matrix);
            (Structure::ByInput(structure), stream)
        } else if let Some((structure, stream)) = Regular::new(matrix) {
            (Structure::Regular(structure), stream)
        } else {
            let (structure, stream) = Bitmap::new(matrix);
            (Structure::Bitmap(structure), stream)
        };
        Self {
            structure,
            levels: Levels::new(matrix.bits(), &stream),
            scales: SlabScales::new(matrix, by_input),
        }
    }

    pub fn to_rounded(&self, dims: (usize, usize)) -> Result<Rounded> {
        let holes = if let Structure::Regular(regular) = &self.structure {
            &regular.holes[..]
        } else {
            &[]
        };
        let (levels, values) = (&self.levels, (self.levels.bits, self.scales.unpacked(dims.0)));
        Rounded::unpacked(values, dims, holes, |slab, band| match &self.structure {
            Structure::Regular(structure) => structure.unpack(levels, slab, band),
            Structure::Bitmap(structure) => structure.unpack(levels, slab, band),
            Structure::ByInput(structure) => structure.unpack(levels, dims.1, slab, band),
        })
    }

    /// The rows at some ids, if it is dense.
    pub fn look_up(&self, ids: &[u32], cols: usize) -> Option<Vec<f32>> {
        let Structure::Regular(Regular { position_bits: 0, .. }) = self.structure else {
            return None;
        };
        let mut rows = Vec::with_capacity(ids.len() * cols);
        for row in ids.iter().map(|&id| id as usize) {
            let first = row / LANES * LANES * cols.next_multiple_of(BLOCK) + row % LANES * 4;
            for (group, left) in (0..cols).step_by(self.scales.group).enumerate() {
                let (scale, columns) =
                    (self.scales.at(row, group), left..cols.min(left + self.scales.group));
                rows.extend(columns.map(|column| {
                    f32::from(self.levels.at(first + column / 4 * VECTOR + column % 4)) * scale
                }));
            }
        }
        Some(match &self.scales.inputs {
            Some(scales) => crate::cpu::scaled_columns(&rows, scales),
            None => rows,
        })
    }

    pub fn size_in_bytes(&self) -> usize {
        let structure = match &self.structure {
            Structure::Regular(structure) => structure.size_in_bytes(),
            Structure::Bitmap(structure) => structure.size_in_bytes(),
            Structure::ByInput(_) => 0,
        };
        structure + self.levels.size_in_bytes() + self.scales.size_in_bytes()
    }
}
