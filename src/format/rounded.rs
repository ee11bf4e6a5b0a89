//! A matrix whose values are levels of a few bits, times a scale for each group.

use super::{Host, Mask, first_non_finite};
use crate::element::Float;
use crate::error::{Result, ensure, fail};
use crate::precision::Bits;
use rayon::prelude::*;
use std::ops::Range;
use std::sync::Arc;

/// The columns that share a scale are a multiple of this many, or the whole row.
pub const GROUP_UNIT: usize = 32;
/// Added to the tag of the bits.
const INPUT_SCALES_TAG: usize = 256;

/// One positive, finite factor for each column. Kernels multiply the inputs by them before they round those.
pub type InputScales = Arc<[f32]>;

/// A weight is its level, times the scale of its group of columns in its row, times that of its input.
#[derive(Debug, Clone, PartialEq)]
pub struct Scales {
    /// For whole rows, their length rounded up to a multiple of 64.
    pub group: usize,
    /// `[rows][groups]`.
    pub values: Vec<f32>,
    pub inputs: Option<InputScales>,
}

impl Scales {
    /// The distance between the levels of each weight of a row.
    pub fn steps(&self, row: usize, steps: &mut [f32]) {
        let own = &self.values[row * steps.len().div_ceil(self.group)..];
        steps.chunks_mut(self.group).zip(own).for_each(|(steps, &scale)| steps.fill(scale));
        if let Some(inputs) = &self.inputs {
            steps.iter_mut().zip(inputs.iter()).for_each(|(step, scale)| *step *= scale);
        }
    }

    /// The inputs' scales for some columns.
    pub fn inputs_in(&self, cols: Range<usize>) -> Option<InputScales> {
        self.inputs.as_ref().map(|scales| scales[cols].into())
    }

    pub fn whole_rows(cols: usize) -> usize {
        cols.max(1).next_multiple_of(2 * GROUP_UNIT)
    }
}

/// An entry may have a level of zero. Eight bits have one scale a row. No size is zero.
#[derive(Debug, Clone, PartialEq)]
pub struct Rounded {
    bits: Bits,
    mask: Arc<Mask>,
    /// Their codes: row-major, and zero outside the mask.
    levels: Vec<i8>,
    scales: Scales,
}

/// Sixteen rows of a matrix that is being unpacked.
pub struct Band<'a> {
    cols: usize,
    levels: &'a mut [i8],
    bits: &'a mut [u8],
}

impl Band<'_> {
    pub const HEIGHT: usize = 16;

    /// Makes an entry, unless the place is outside the matrix.
    #[inline]
    pub fn set(&mut self, row: usize, column: usize, level: i8) {
        if column < self.cols && row * self.cols < self.levels.len() {
            self.levels[row * self.cols + column] = level;
            self.bits[row * self.cols.div_ceil(8) + column / 8] |= 1 << (column % 8);
        }
    }
}

/// The codes in some bytes of `Rounded::packed_levels`.
pub fn unpack_levels(bits: Bits, bytes: Vec<u8>) -> Vec<i8> {
    if bits != Bits::Four {
        return bytemuck::cast_vec(bytes);
    }
    let pairs: Vec<_> =
        bytes.iter().map(|&byte| [(byte << 4) as i8 >> 4, byte as i8 >> 4]).collect();
    pairs.into_flattened()
}

impl Rounded {
    /// `fill` sets the slots of each band. Those among the row-major `holes` are no entries.
    pub fn unpacked(
        (bits, scales): (Bits, Scales),
        (rows, cols): (usize, usize),
        holes: &[u32],
        fill: impl Fn(usize, &mut Band) + Sync,
    ) -> Result<Self> {
        let (mut levels, row_bytes) = (crate::error::filled(0, rows * cols)?, cols.div_ceil(8));
        let mut mask = vec![0; rows * row_bytes];
        let bands = levels
            .par_chunks_mut(Band::HEIGHT * cols)
            .zip(mask.par_chunks_mut(Band::HEIGHT * row_bytes));
        bands
            .enumerate()
            .for_each(|(index, (levels, bits))| fill(index, &mut Band { cols, levels, bits }));
        for (row, column) in holes.iter().map(|&at| (at as usize / cols, at as usize % cols)) {
            mask[row * row_bytes + column / 8] &= !(1 << (column % 8));
        }
        Self::new(bits, Mask::from_bytes((rows, cols), mask)?.into(), levels, scales)
    }

    /// The same weights, with every zero as an entry.
    pub fn with_all_entries(self) -> Result<Self> {
        Ok(Self { mask: Mask::full(self.dims())?.into(), ..self })
    }

    /// The same weights, which are zero outside this mask.
    #[cfg(feature = "cuda")]
    pub fn within(self, mask: Arc<Mask>) -> Self {
        Self { mask, ..self }
    }

    /// The same, for the kernels that skip inputs, which multiply whole numbers.
    pub fn for_skipping(self) -> Result<Self> {
        ensure!(
            self.bits != Bits::Fp8,
            "fp8 in a layer that skips inputs: expected exact, int8 or int4"
        );
        self.with_all_entries()
    }

    /// The levels fit in their bits, and are zero outside the mask.
    pub fn new(bits: Bits, mask: Arc<Mask>, levels: Vec<i8>, mut scales: Scales) -> Result<Self> {
        let ((rows, cols), group) = (mask.dims(), scales.group);
        ensure!(rows > 0 && cols > 0, "a matrix of {rows} x {cols}: expected a row and a column");
        assert_eq!(levels.len(), rows * cols);
        if group >= cols {
            scales.group = Scales::whole_rows(cols);
        } else {
            ensure!(
                bits == Bits::Four && group > 0 && group.is_multiple_of(GROUP_UNIT),
                "a scale for every {group} inputs: expected one a row or, for int4, a multiple of {GROUP_UNIT}"
            );
        }
        let (got, expected) = (scales.values.len(), rows * cols.div_ceil(scales.group));
        ensure!(got == expected, "{got} scales: expected {expected}");
        if let Some(at) = first_non_finite(&scales.values) {
            fail!("a scale of {}: expected finite numbers", scales.values[at]);
        }
        if let Some(inputs) = &scales.inputs {
            ensure!(inputs.len() == cols, "{} input scales: expected {cols}", inputs.len());
            if let Some(scale) = inputs.iter().find(|scale| !scale.is_normal() || **scale < 0.0) {
                fail!("an input scale of {scale}: expected positive, finite numbers");
            }
        }
        ensure!(
            bits != Bits::Fp8 || !levels.par_iter().any(|&code| bits.level(code).is_nan()),
            "the weights hold NaN: expected finite numbers"
        );
        Ok(Self { bits, mask, levels, scales })
    }

    /// From what `packed_levels` gives, which more bytes may follow.
    pub fn from_packed(bits: Bits, mask: Mask, bytes: Vec<u8>, scales: Scales) -> Result<Self> {
        let mut levels = unpack_levels(bits, bytes);
        levels.truncate(mask.count());
        let levels = if mask.is_full() { levels } else { mask.scatter(&levels)? };
        Self::new(bits, mask.into(), levels, scales)
    }

    /// The levels of its entries, row-major. Of two in a byte, the first is in the low half.
    pub fn packed_levels(&self) -> Vec<u8> {
        let levels: Vec<u8> = bytemuck::cast_vec(self.mask.gather(&self.levels));
        match self.bits {
            Bits::Eight | Bits::Fp8 => levels,
            Bits::Four => levels
                .chunks(2)
                .map(|pair| pair[0] & 15 | pair.get(1).map_or(0, |high| high << 4))
                .collect(),
        }
    }

    /// The number that stands for its kind in a file.
    pub fn tag(&self) -> usize {
        self.bits.tag() + if self.scales.inputs.is_some() { INPUT_SCALES_TAG } else { 0 }
    }

    /// The bits that a tag names, and whether the inputs have scales.
    pub fn kind_of_tag(tag: i64) -> Option<(Bits, bool)> {
        let flag = tag & INPUT_SCALES_TAG as i64;
        Bits::of_tag(tag - flag).map(|bits| (bits, flag != 0))
    }

    pub fn dims(&self) -> (usize, usize) {
        self.mask.dims()
    }

    pub fn bits(&self) -> Bits {
        self.bits
    }

    pub fn mask(&self) -> &Arc<Mask> {
        &self.mask
    }

    pub fn levels(&self) -> &[i8] {
        &self.levels
    }

    pub fn scales(&self) -> &Scales {
        &self.scales
    }

    pub fn groups(&self) -> usize {
        self.dims().1.div_ceil(self.scales.group)
    }

    /// Zero outside the matrix, which is how the packed layouts pad it.
    #[inline]
    pub fn level(&self, row: usize, column: usize) -> i8 {
        let (rows, cols) = self.dims();
        if row < rows && column < cols { self.levels[row * cols + column] } else { 0 }
    }

    /// The scale of a column's group. Rows outside the matrix have zero, and columns the row's last.
    #[inline]
    pub fn scale(&self, row: usize, column: usize) -> f32 {
        let (groups, group) = (self.groups(), column / self.scales.group);
        self.scales.values.get(row * groups + group.min(groups - 1)).copied().unwrap_or(0.0)
    }

    /// Row-major, and not yet rounded to a layer's type.
    pub fn to_dense(&self) -> Vec<f32> {
        let (cols, bits) = (self.dims().1, self.bits);
        let mut dense = vec![0.0; self.levels.len()];
        let rows = dense.par_chunks_mut(cols).zip(self.levels.par_chunks(cols));
        rows.enumerate().for_each(|(row, (dense, levels))| {
            self.scales.steps(row, dense);
            // Adding zero turns the -0 of a negative scale into 0.
            dense.iter_mut().zip(levels).for_each(|(to, &code)| *to = bits.level(code) * *to + 0.0);
        });
        dense
    }

    /// The weights as exact values, less those that are zero.
    pub fn to_host(&self) -> Host {
        Host::at_mask(self.mask.clone(), self.mask.gather(&self.to_dense()))
    }

    /// Refuses weights that a layer of this type could not give back.
    pub fn check_range(&self, float: Float) -> Result<()> {
        let fits = |value: &f32| float.round(*value).is_finite();
        let of_input =
            self.scales.inputs.iter().flat_map(|all| all.iter()).fold(1.0, |a, &b| b.max(a));
        if self.scales.values.iter().all(|scale| fits(&(scale * of_input * self.bits.range().0))) {
            return Ok(());
        }
        match self.to_dense().iter().find(|value| !fits(value)) {
            Some(value) => fail!("the value {value} is too large for {}", float.name()),
            None => Ok(()),
        }
    }

    /// A part of the matrix, unless its columns start inside a unit of a scale's group.
    pub fn window(&self, rows: Range<usize>, cols: Range<usize>) -> Result<Option<Self>> {
        let (dims, own) = ((rows.len(), cols.len()), self.scales.group);
        let group = if cols.start / own == (cols.end.max(1) - 1) / own {
            Scales::whole_rows(dims.1)
        } else {
            (1..=own)
                .rev()
                .find(|by| own.is_multiple_of(*by) && cols.start.is_multiple_of(*by))
                .unwrap_or(1)
        };
        if dims.0 * dims.1 == 0 || !group.is_multiple_of(GROUP_UNIT) {
            return Ok(None);
        }
        let mask = self.mask.window(rows.clone(), cols.clone())?;
        let levels = Vec::from_iter(
            rows.clone().map(|row| &self.levels[row * self.dims().1..][cols.clone()]),
        )
        .concat();
        let values =
            rows.flat_map(|row| cols.clone().step_by(group).map(move |at| self.scale(row, at)));
        let scales =
            Scales { group, values: values.collect(), inputs: self.scales.inputs_in(cols.clone()) };
        Self::new(self.bits, mask.into(), levels, scales).map(Some)
    }

    /// The same weights, with a scale for each `group` of inputs, which divides its own groups.
    pub fn in_groups(mut self, group: usize) -> Self {
        let (rows, cols) = self.dims();
        let places = (0..rows).flat_map(|row| (0..cols).step_by(group).map(move |at| (row, at)));
        self.scales.values = places.map(|(row, at)| self.scale(row, at)).collect();
        self.scales.group = group;
        self
    }

    /// The rows of several matrices, unless their widths, bits, groups or input scales differ.
    pub fn stacked(parts: &[&Self]) -> Result<Option<Self>> {
        let kind =
            |part: &Self| (part.dims().1, part.bits, part.scales.group, part.scales.inputs.clone());
        if parts.iter().any(|part| kind(part) != kind(parts[0])) {
            return Ok(None);
        }
        let (cols, bits, group, inputs) = kind(parts[0]);
        let dims = (parts.iter().map(|part| part.dims().0).sum(), cols);
        let mask = Mask::from_bytes(
            dims,
            parts.iter().map(|p| p.mask.bytes()).collect::<Vec<_>>().concat(),
        )?;
        let levels = parts.iter().map(|part| part.levels()).collect::<Vec<_>>().concat();
        let values = parts.iter().flat_map(|part| &part.scales.values).copied().collect();
        Self::new(bits, mask.into(), levels, Scales { group, values, inputs }).map(Some)
    }
}
