//! Packed matrices of int8 and int4, and the table that picks their structure.

use super::bitmap::Bitmap;
use super::blocks::Blocks;
use super::by_input::ByInput;
use super::by_output::ByOutput;
use super::regular::Regular;
use super::values::{BLOCK, Levels, SlabScales, lines};
use crate::cpu::panels::Line;
use crate::cpu::simd::{
    LANES,
    bytes::{Bytes, VECTOR},
};
use crate::error::Result;
use crate::format::{Order, Rounded};
use rayon::prelude::*;
use std::ops::Range;

#[derive(Clone)]
pub(super) enum Structure {
    Regular(Regular),
    Bitmap(Bitmap),
    Blocks(Blocks),
    ByInput(ByInput),
    ByOutput(ByOutput),
}

#[derive(Clone)]
pub struct Quantized {
    pub(super) structure: Structure,
    pub(super) levels: Levels,
    pub(super) scales: SlabScales,
    /// The sum of each row's levels.
    pub(super) row_sums: Vec<Line>,
}

impl Quantized {
    pub fn new(matrix: &Rounded, order: Order) -> Self {
        let (structure, stream) = if order == Order::ByOutput {
            let (structure, stream) = ByOutput::new(matrix);
            (Structure::ByOutput(structure), stream)
        } else if order == Order::ByInput {
            let (structure, stream) = ByInput::new(matrix);
            (Structure::ByInput(structure), stream)
        } else if let Some((structure, stream)) = Regular::new(matrix) {
            (Structure::Regular(structure), stream)
        } else if let Some((structure, stream)) = Blocks::new(matrix) {
            (Structure::Blocks(structure), stream)
        } else {
            let (structure, stream) = Bitmap::new(matrix);
            (Structure::Bitmap(structure), stream)
        };
        let ((rows, cols), levels) = (matrix.dims(), matrix.levels());
        let mut row_sums = lines(rows.div_ceil(LANES));
        let sums: &mut [f32] = bytemuck::cast_slice_mut(&mut row_sums);
        sums.par_iter_mut().zip(levels.par_chunks(cols.max(1))).for_each(|(sum, row)| {
            *sum = row.iter().map(|&level| i64::from(level)).sum::<i64>() as f32
        });
        Self {
            row_sums,
            structure,
            levels: Levels::new(matrix.bits(), &stream),
            scales: SlabScales::new(matrix, order == Order::ByInput),
        }
    }

    pub fn to_rounded(&self, dims: (usize, usize)) -> Result<Rounded> {
        let holes = match &self.structure {
            Structure::Regular(Regular { holes, .. }) | Structure::Blocks(Blocks { holes, .. }) => {
                &holes[..]
            }
            _ => &[],
        };
        let (levels, values) = (&self.levels, (self.levels.bits, self.scales.unpacked(dims.0)));
        Rounded::unpacked(values, dims, holes, |slab, band| match &self.structure {
            Structure::Regular(structure) => structure.unpack(levels, slab, band),
            Structure::Bitmap(structure) => structure.unpack(levels, slab, band),
            Structure::Blocks(structure) => structure.unpack(levels, slab, band),
            Structure::ByInput(structure) => structure.unpack(levels, dims.1, slab, band),
            Structure::ByOutput(structure) => structure.unpack(levels, slab, band),
        })
    }

    /// How many slabs are expanded at once.
    pub(super) fn slabs_together(&self) -> usize {
        if let Structure::ByInput(_) = self.structure {
            4 * 8 / self.levels.bits.count()
        } else {
            2
        }
    }

    /// Where a slab's levels start. It need not exist.
    #[inline(always)]
    pub(super) fn address_of(&self, slab: usize) -> *const u8 {
        self.levels.address(match &self.structure {
            Structure::Regular(regular) => slab * regular.blocks * regular.steps * VECTOR,
            Structure::Bitmap(bitmap) => bitmap.first_level(slab),
            Structure::Blocks(blocks) => blocks.start(slab) * VECTOR,
            Structure::ByInput(_) => 0,
            Structure::ByOutput(structure) => slab * LANES * structure.stride(),
        })
    }

    /// Writes the dense `steps` of some slabs, `apart` bytes apart.
    ///
    /// # Safety
    /// The slabs are those that go together, `to` has room for all such, and `spare` for one and four vectors more.
    /// `B`'s instruction set is there.
    #[inline(always)]
    pub(super) unsafe fn expand<B: Bytes>(
        &self,
        slabs: Range<usize>,
        steps: usize,
        (to, apart): (*mut u8, usize),
        spare: *mut u8,
    ) {
        // SAFETY: the caller's.
        unsafe {
            for (place, slab) in slabs.enumerate() {
                let own = to.add(place * apart);
                match &self.structure {
                    Structure::Regular(_) => unreachable!("each kernel unpacks it in its own way"),
                    Structure::Bitmap(bitmap) => bitmap.expand::<B>(&self.levels, slab, own, spare),
                    Structure::Blocks(blocks) => {
                        own.write_bytes(0, steps * VECTOR);
                        for index in blocks.start(slab)..blocks.start(slab + 1) {
                            self.levels.widen::<B>(
                                index,
                                1,
                                own.add(usize::from(blocks.steps[index]) * VECTOR),
                            );
                        }
                    }
                    Structure::ByOutput(structure) => {
                        structure.transpose::<B>(&self.levels, slab, steps, own)
                    }
                    Structure::ByInput(structure) => {
                        return structure.transpose::<B>(
                            &self.levels,
                            (slab / self.slabs_together(), steps),
                            (to, apart),
                        );
                    }
                }
            }
        }
    }

    /// The rows at some ids, if it is dense.
    pub fn look_up(&self, ids: &[u32], cols: usize) -> Option<Vec<f32>> {
        let Structure::Regular(Regular { position_bits: 0, .. }) = self.structure else {
            return None;
        };
        let (padded, mut rows) =
            (cols.next_multiple_of(BLOCK), Vec::with_capacity(ids.len() * cols));
        let mut steps = vec![[0; 4]; padded / 4];
        for row in ids.iter().map(|&id| id as usize) {
            let first = row / LANES * LANES * padded + row % LANES * 4;
            for (step, four) in steps.iter_mut().enumerate() {
                *four = self.levels.four_from(first + step * VECTOR);
            }
            for (group, levels) in
                steps.as_flattened()[..cols].chunks(self.scales.group).enumerate()
            {
                let scale = self.scales.at(row, group);
                rows.extend(levels.iter().map(|&level| f32::from(level) * scale));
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
            Structure::Blocks(structure) => structure.size_in_bytes(),
            Structure::ByOutput(structure) => structure.size_in_bytes(),
            Structure::ByInput(_) => 0,
        };
        structure
            + size_of_val(&self.row_sums[..])
            + self.levels.size_in_bytes()
            + self.scales.size_in_bytes()
    }
}
