//! The CubeCL product over a mask, for any coding of the values. It uses no plane operation.
//!
//! ```text
//! places  [rows][steps]   for a step of 128 columns, four words of mask bits. An irregular mask adds the
//!                         entries before the step, and a word with a byte for those before each of its words
//! values  [entries]       row-major and packed into words, the first in the lowest bits
//! scales  [rows][groups]  the bits of f32
//! x       [tokens][cols]
//! ```
//!
//! A team takes a few rows and a few tokens. In each turn, each of its units has a run of four or eight neighbouring columns.

use crate::element::Float as FloatType;
use crate::precision::Bits;
use cubecl::prelude::*;

pub const TEAM: usize = 32;
pub const UNITS: usize = 128;
pub const STEP_WORDS: usize = 4;
const STEP: usize = 32 * STEP_WORDS;
/// Of the partial sums. It keeps the units that add them up in different banks.
const PITCH: usize = UNITS + 1;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Places {
    /// Every weight is an entry, so there is no mask.
    All,
    /// N:M: all words have as many entries, so no counts are stored.
    Regular,
    /// The same, with at most two entries in four columns.
    Pairs,
    Any,
}

impl Places {
    /// The words of a step.
    pub fn stride(self) -> usize {
        if self == Self::Any { STEP_WORDS + 2 } else { STEP_WORDS }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Coding {
    Exact(FloatType),
    Levels(Bits),
}

/// What the kernel has to know of a matrix.
#[derive(Debug, Clone, Copy)]
pub struct Form {
    pub rows: usize,
    pub cols: usize,
    pub places: Places,
    pub coding: Coding,
    /// Unless the mask is irregular, the entries of a row, and of a whole word.
    pub row_entries: usize,
    pub word_entries: usize,
    /// The columns that share a scale.
    pub group: usize,
}

/// Before its scale.
#[cube]
fn value_at(values: &Tensor<u32>, at: usize, #[comptime] coding: Coding) -> f32 {
    if comptime![coding == Coding::Exact(FloatType::F32)] {
        f32::reinterpret(values[at])
    } else {
        let width = comptime![match coding {
            Coding::Exact(_) => 16usize,
            Coding::Levels(bits) => bits.count(),
        }];
        let (count, spare) = (comptime![32 / width], comptime![32 - width as u32]);
        let on_top = (values[at / count] >> ((at % count * width) as u32)) << spare;
        if comptime![coding == Coding::Exact(FloatType::BF16)] {
            f32::reinterpret(on_top)
        } else if comptime![coding == Coding::Exact(FloatType::F16)] {
            widened_half(on_top)
        } else if comptime![coding == Coding::Levels(Bits::Fp8)] {
            widened_half((on_top & 0x8000_0000u32) | ((on_top & 0x7f00_0000u32) >> 1)) * 256.0
        } else {
            f32::cast_from(i32::reinterpret(on_top) >> comptime![spare as i32])
        }
    }
}

/// The finite f16 in a word's upper half. Many devices have no such type, and flush a subnormal f32.
#[cube]
fn widened_half(bits: u32) -> f32 {
    let size = bits & 0x7fff_0000u32;
    let normal = f32::reinterpret((size >> 3) + 0x3800_0000u32);
    let value =
        select(size < 0x0400_0000u32, f32::cast_from(size) / 1_099_511_627_776.0f32, normal);
    select(bits == size, value, -value)
}

/// One word of a step's bits, and its counts, as the three `masks` of row `own`.
#[cube]
fn read_mask(
    places: &Tensor<u32>,
    masks: &mut Array<u32>,
    step: usize,
    word: usize,
    own: usize,
    #[comptime] kind: Places,
) {
    let first = step * comptime![kind.stride()];
    if comptime![kind != Places::All] {
        masks[3 * own] = places[first + word];
    }
    if comptime![kind == Places::Any] {
        masks[3 * own + 1] = places[first + STEP_WORDS];
        masks[3 * own + 2] = places[first + STEP_WORDS + 1];
    }
}

#[cube(launch_unchecked)]
#[allow(clippy::too_many_arguments, reason = "a kernel takes each buffer by itself")]
pub fn product<F: Float, N: Size>(
    places: &Tensor<u32>,
    values: &Tensor<u32>,
    scales: &Tensor<u32>,
    x: &Tensor<Vector<F, N>>,
    y: &mut Tensor<F>,
    rows: usize,
    cols: usize,
    tokens: usize,
    row_entries: usize,
    word_entries: usize,
    group: usize,
    #[comptime] kind: Places,
    #[comptime] coding: Coding,
    #[comptime] height: usize,
    #[comptime] run: usize,
    #[comptime] span: usize,
    #[comptime] vector: usize,
    #[comptime] reads_ahead: bool,
    #[define(F)] _dtype: ElemType,
) {
    let unit = UNIT_POS as usize;
    let (lane, tiles) = (unit % TEAM, tokens.div_ceil(span));
    let first_token = CUBE_POS % tiles * span;
    let first_row = (CUBE_POS / tiles * (UNITS / TEAM) + unit / TEAM) * height;
    let (steps, groups) = (cols.div_ceil(STEP), cols.div_ceil(group));
    let (word, shift) = (run * lane / 32 % STEP_WORDS, (run * lane % 32) as u32);
    let mut sums = Array::<f32>::new(comptime![height * span]);
    #[unroll]
    for at in 0..comptime![height * span] {
        sums[at] = 0.0;
    }
    let mut weights = Array::<f32>::new(comptime![run * height]);
    let mut column = run * lane;
    let mut masks = Array::<u32>::new(comptime![3 * height]);
    if comptime![reads_ahead] {
        #[unroll]
        for own in 0..height {
            let step = min(first_row + own, rows - 1) * steps + min(column / STEP, steps - 1);
            read_mask(places, &mut masks, step, word, own, kind);
        }
    }
    while column < cols {
        #[unroll]
        for own in 0..height {
            let row = min(first_row + own, rows - 1);
            let mut kept = 255u32;
            let mut at = row * cols + column;
            if comptime![kind != Places::All] {
                if comptime![!reads_ahead] {
                    read_mask(places, &mut masks, row * steps + column / STEP, word, own, kind);
                }
                let bits = masks[3 * own];
                kept = bits >> shift;
                at = (bits & ((1u32 << shift) - 1)).count_ones() as usize;
                if comptime![kind == Places::Any] {
                    at += (masks[3 * own + 1] + ((masks[3 * own + 2] >> (8 * word as u32)) & 0xff))
                        as usize;
                } else {
                    at += row * row_entries + column / 32 * word_entries;
                }
                if comptime![reads_ahead] {
                    let next = min((column + TEAM * run) / STEP, steps - 1);
                    read_mask(places, &mut masks, row * steps + next, word, own, kind);
                }
            }
            let mut scale = 1f32;
            if comptime![coding == Coding::Levels(Bits::Four)] {
                scale = f32::reinterpret(scales[row * groups + column / group]);
            }
            // Without branches between them, the loads overlap.
            if comptime![kind == Places::Pairs] {
                #[unroll]
                for four in 0..comptime![run / 4] {
                    let mut next = value_at(values, at, coding) * scale;
                    let second = value_at(values, at + 1, coding) * scale;
                    #[unroll]
                    for place in comptime![4 * four]..comptime![4 * four + 4] {
                        let is_kept = kept & comptime![1u32 << place] != 0;
                        weights[run * own + place] = select(is_kept, next, 0.0);
                        next = select(is_kept, second, next);
                    }
                    at += (kept & 15).count_ones() as usize;
                }
            } else {
                #[unroll]
                for place in 0..run {
                    let bit = (kept >> place as u32) & 1;
                    let value = value_at(values, at, coding) * scale;
                    weights[run * own + place] = select(bit == 1, value, 0.0);
                    at += bit as usize;
                }
            }
        }
        #[unroll]
        for token in 0..span {
            let start = min(first_token + token, tokens - 1) * cols;
            #[unroll]
            for piece in 0..comptime![run / vector] {
                let wanted = column + piece * vector;
                let inputs = x[(start + min(wanted, cols - vector)) / vector];
                #[unroll]
                for place in 0..vector {
                    let mut input = f32::cast_from(inputs.extract(place));
                    if comptime![piece > 0] {
                        input = select(wanted < cols, input, 0.0);
                    }
                    #[unroll]
                    for own in 0..height {
                        sums[own * span + token] +=
                            weights[run * own + piece * vector + place] * input;
                    }
                }
            }
        }
        column += TEAM * run;
    }
    let mut partial = Shared::<[f32]>::new_slice(comptime![span * PITCH]);
    #[unroll]
    for own in 0..height {
        sync_cube();
        #[unroll]
        for token in 0..span {
            partial[token * PITCH + unit] = sums[own * span + token];
        }
        sync_cube();
        let row = first_row + own;
        if lane < span && first_token + lane < tokens && row < rows {
            let mut sum = 0f32;
            for other in 0..TEAM {
                sum += partial[lane * PITCH + unit - lane + other];
            }
            if comptime![matches!(coding, Coding::Levels(Bits::Eight | Bits::Fp8))] {
                sum *= f32::reinterpret(scales[row]);
            }
            y[(first_token + lane) * rows + row] = F::cast_from(sum);
        }
    }
}
