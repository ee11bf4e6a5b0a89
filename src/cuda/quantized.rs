//! Packs levels into the tiles of `kernels/tiles/quantized.cuh` on the host, and unpacks them.

use super::format::{Format, TILE_COLS, TILE_ROWS};
use crate::element::Float;
use crate::format::{Band, Rounded, Slots};
use crate::precision::Bits;
use rayon::prelude::*;

const WARP: usize = 32;

pub struct Packed {
    pub format: Format,
    pub words: Vec<u32>,
    /// Empty for a regular format.
    pub table: Vec<u32>,
    /// Bytes of the largest tile.
    pub capacity: usize,
    pub row_scales: Option<Vec<f32>>,
}

fn strip_row(lane: usize, half: usize) -> usize {
    lane / 8 * 4 + half * 2 + lane / 4 % 2
}

/// The row and the column of one half of a register of a dense fragment.
fn dense_place(lane: usize, register: usize, high: usize) -> (usize, usize) {
    (strip_row(lane, register % 2), register / 2 * 8 + lane % 4 * 2 + high)
}

/// Which four columns a register of a 2:4 fragment takes its two from.
fn group_of_four(lane: usize, register: usize) -> usize {
    register / 2 * 4 + lane % 4
}

/// The lane, the row, the column and the mask's bit of each value in a bitmap, in their order.
fn bitmap_slots() -> impl Iterator<Item = (usize, usize, usize, usize)> {
    (0..32 * WARP).map(|at| {
        let (run, lane, is_second) = (at / (8 * WARP), at / 8 % WARP, at % 8 / 4);
        let value = if is_second == 1 { at % 4 } else { 3 - at % 4 };
        let column = 32 * is_second + lane % 4 * 8 + 2 * run + value / 2;
        (lane, strip_row(lane, value % 2), column, 16 * is_second + run + 4 * value)
    })
}

/// How levels and scales become bits.
#[derive(Clone, Copy)]
struct Coding {
    bits: usize,
    is_two_four: bool,
    /// What is added to a level.
    offset: i8,
}

impl Coding {
    fn of(format: Format, bits: Bits) -> Self {
        let offset = match (format, bits) {
            (_, Bits::Four) => 8,
            (Format::BitmapInt8, _) => i8::MIN,
            _ => 0,
        };
        Self { bits: bits.count(), is_two_four: format.is_two_four(), offset }
    }

    fn encode(self, level: i8) -> u32 {
        u32::from(level.wrapping_add(self.offset) as u8)
    }

    fn decode(self, bits: u32) -> i8 {
        ((bits & ((1 << self.bits) - 1)) as i8).wrapping_sub(self.offset)
    }

    fn registers(self) -> usize {
        if self.is_two_four { 8 } else { 16 }
    }

    /// The words of a regular tile's levels.
    fn level_words(self) -> usize {
        WARP * self.registers() * self.bits / 16
    }

    /// The lane, the register and its half, for each level of a regular tile.
    fn regular_slots(self) -> impl Iterator<Item = (usize, usize, usize)> {
        let each = 2 * self.registers();
        (0..WARP * each).map(move |at| (at / each, at % each / 2, at % 2))
    }

    /// The word of a regular tile that holds one half of a register, and the shift there.
    #[inline]
    fn regular_place(self, lane: usize, register: usize, high: usize) -> (usize, usize) {
        let (word, plane) = (register * self.bits / 16, (self.level_words() / WARP).min(4));
        (word / 4 * 4 * WARP + lane * plane + word % 4, register * self.bits % 16 + 16 * high)
    }
}

/// One tile of a matrix.
struct Source<'a> {
    matrix: &'a Rounded,
    top: usize,
    left: usize,
    coding: Coding,
    float: Float,
}

impl Source<'_> {
    fn entries(&self) -> [u64; TILE_ROWS] {
        let word =
            |row, half| u64::from(self.matrix.mask().word(self.top + row, self.left / 32 + half));
        std::array::from_fn(|row| word(row, 0) | word(row, 1) << 32)
    }

    fn level(&self, row: usize, column: usize) -> u32 {
        self.coding.encode(self.matrix.level(self.top + row, self.left + column))
    }

    /// Those of row(g, 0) and row(g, 1).
    fn scales(&self, g: usize, column: usize) -> u32 {
        let of = |half| {
            u32::from(self.float.to_half_bits(
                self.matrix.scale(self.top + strip_row(4 * g, half), self.left + column),
            ))
        };
        of(0) | of(1) << 16
    }

    fn add_regular(&self, words: &mut Vec<u32>) {
        let (coding, start) = (self.coding, words.len());
        let around = |entries: u64| {
            [entries as u32, (entries >> 32) as u32].map(|half| Slots::TWO_FOUR.around(half))
        };
        let slots =
            if coding.is_two_four { self.entries().map(around) } else { Default::default() };
        let kept = |row: usize, group: usize| {
            let four = slots[row][group / 8] >> (group % 8 * 4) & 15;
            [four.trailing_zeros() as usize, four.ilog2() as usize]
        };
        words.resize(start + coding.level_words(), 0);
        for (lane, register, high) in coding.regular_slots() {
            let (row, column) = dense_place(lane, register, high);
            let group = group_of_four(lane, register);
            let column =
                if coding.is_two_four { 4 * group + kept(row, group)[high] } else { column };
            let (word, shift) = coding.regular_place(lane, register, high);
            words[start + word] |= self.level(row, column) << shift;
        }
        if coding.is_two_four {
            let nibble = |lane: usize, at: usize| {
                let [first, second] = kept(strip_row(lane, at / 4), lane % 4 * 4 + at % 4);
                ((first | second << 2) << (4 * at)) as u32
            };
            words.extend((0..WARP).map(|lane| (0..8).map(|at| nibble(lane, at)).sum::<u32>()));
        }
        if coding.bits == 4 {
            words.extend((0..8).map(|g| self.scales(g, 0)));
        }
    }

    fn add_bitmap(&self, words: &mut Vec<u32>) {
        let (entries, start, mut bit) = (self.entries(), words.len(), 0);
        let count: u32 = entries.iter().map(|row| row.count_ones()).sum();
        if count == 0 {
            return;
        }
        words.resize(start + WARP, 0);
        if self.coding.bits == 4 {
            words.extend((0..16).map(|at| self.scales(at / 2, at % 2 * 32)));
        }
        let first = words.len();
        words.resize(
            (first + (count as usize * self.coding.bits).div_ceil(32) + 2).next_multiple_of(4),
            0,
        );
        for (lane, row, column, flag) in bitmap_slots() {
            let is_entry = (entries[row] >> column & 1) as u32;
            words[start + lane] |= is_entry << flag;
            words[first + bit / 32] |= (self.level(row, column) * is_entry) << (bit % 32);
            bit += is_entry as usize * self.coding.bits;
        }
    }
}

impl Packed {
    /// Whether dense tiles are to hold a matrix that has no regular format, so that its mask stays on the host. A bitmap
    /// of int4 would then save under a fifth of their bytes, and take about twice their time.
    pub fn fills(matrix: &Rounded) -> bool {
        const LEAST_DENSITY: f64 = 0.45;
        let ((rows, cols), mask) = (matrix.dims(), matrix.mask());
        matrix.bits() == Bits::Four
            && matrix.scales().group.is_multiple_of(TILE_COLS)
            && mask.count() as f64 >= LEAST_DENSITY * (rows * cols) as f64
            && !mask.is_full()
            && Slots::TWO_FOUR.holes(mask).is_none()
    }

    /// With the holes of a regular format. `float` is f16 or bf16.
    pub fn new(matrix: &Rounded, float: Float) -> (Self, Vec<u32>) {
        let ((rows, cols), bits) = (matrix.dims(), matrix.bits());
        // A regular tile has one scale for each row.
        let fitting = [Slots::TWO_FOUR, Slots::ALL]
            .into_iter()
            .filter(|_| matrix.scales().group.is_multiple_of(TILE_COLS));
        let (slots, holes) = match Self::fills(matrix) {
            true => (Some(Slots::ALL), None),
            false => fitting
                .filter_map(|slots| Some((slots, slots.holes(matrix.mask())?)))
                .next()
                .unzip(),
        };
        let kinds = match slots {
            Some(Slots::TWO_FOUR) => [Format::TwoFourInt8, Format::TwoFourInt4, Format::TwoFourFp8],
            Some(_) => [Format::DenseInt8, Format::DenseInt4, Format::DenseFp8],
            None => [Format::BitmapInt8, Format::BitmapInt4, Format::BitmapFp8],
        };
        let format = kinds[bits as usize];
        let coding = Coding::of(format, bits);
        let pack_strip = |strip: usize| {
            let (mut words, mut sizes) = (Vec::new(), Vec::new());
            for left in (0..cols).step_by(TILE_COLS) {
                let (tile, start) =
                    (Source { matrix, top: strip * TILE_ROWS, left, coding, float }, words.len());
                if slots.is_some() {
                    tile.add_regular(&mut words)
                } else {
                    tile.add_bitmap(&mut words)
                }
                sizes.push((words.len() - start) as u32 / 4);
            }
            (words, sizes)
        };
        let (mut strips, sizes): (Vec<_>, Vec<_>) =
            (0..rows.div_ceil(TILE_ROWS)).into_par_iter().map(pack_strip).unzip();
        let (capacity, mut table) =
            (16 * sizes.iter().flatten().copied().max().unwrap_or(0) as usize, Vec::new());
        if slots.is_some() {
            // `kernels/quantized_stream.cu` may read one tile past the last.
            strips.push(strips[0][..capacity / 4].to_vec());
        } else {
            table.push(0);
            sizes.iter().flatten().for_each(|size| table.push(table[table.len() - 1] + size));
        }
        // `BiasedInt8` widens to a 128th of its levels.
        let gain = if format == Format::BitmapInt8 { 128.0 } else { 1.0 };
        let row_scales = (bits != Bits::Four).then(|| {
            (0..rows.next_multiple_of(TILE_ROWS)).map(|row| gain * matrix.scale(row, 0)).collect()
        });
        (
            Self { format, words: strips.concat(), table, capacity, row_scales },
            holes.unwrap_or_default(),
        )
    }

    pub fn unpack(&self, (bits, cols): (Bits, usize), strip: usize, band: &mut Band) {
        let (coding, per_strip) = (Coding::of(self.format, bits), cols.div_ceil(TILE_COLS));
        for (index, left) in (strip * per_strip..).zip((0..cols).step_by(TILE_COLS)) {
            if self.format.is_regular() {
                unpack_regular(&self.words[index * self.capacity / 4..], coding, left, band);
            } else if self.table[index] < self.table[index + 1] {
                unpack_bitmap(&self.words[4 * self.table[index] as usize..], coding, left, band);
            }
        }
    }
}

fn unpack_regular(words: &[u32], coding: Coding, left: usize, band: &mut Band) {
    for (lane, register, high) in coding.regular_slots() {
        let (row, mut column) = dense_place(lane, register, high);
        if coding.is_two_four {
            let group = group_of_four(lane, register);
            let places = words[coding.level_words() + lane / 4 * 4 + group / 4];
            column = 4 * group
                + (places >> (16 * (register % 2) + 4 * (group % 4) + 2 * high) & 3) as usize;
        }
        let (word, shift) = coding.regular_place(lane, register, high);
        band.set(row, left + column, coding.decode(words[word] >> shift));
    }
}

fn unpack_bitmap(words: &[u32], coding: Coding, left: usize, band: &mut Band) {
    let mut bit = 32 * (WARP + if coding.bits == 4 { 16 } else { 0 });
    for (_, row, column, _) in bitmap_slots().filter(|slot| words[slot.0] >> slot.3 & 1 == 1) {
        band.set(row, left + column, coding.decode(words[bit / 32] >> (bit % 32)));
        bit += coding.bits;
    }
}
