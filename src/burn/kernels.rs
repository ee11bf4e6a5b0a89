//! CubeCL kernels. They use no plane operation, so a plane may have any size.
//!
//! ```text
//! starts   [rows + 1]
//! columns  [entries]      two to a word, the first in the low half, if they are narrow
//! order    [entries]      for a transpose: where each entry has its value
//! x        [cols][tokens] so that the units which share an entry read side by side
//! ```

use cubecl::prelude::*;

/// The units that share a row.
pub const TEAM: usize = 32;
/// The units of a cube.
pub const UNITS: usize = 256;

#[cube]
pub fn column_of(columns: &Tensor<u32>, entry: usize, #[comptime] narrow: bool) -> usize {
    if narrow {
        ((columns[entry / 2] >> (16 * (entry % 2) as u32)) & 0xffff) as usize
    } else {
        columns[entry] as usize
    }
}

/// A team takes a row and `span` tokens. Its units lie across the tokens first, then the entries.
#[cube(launch)]
#[allow(clippy::too_many_arguments, reason = "a kernel takes each buffer by itself")]
pub fn product<F: Float>(
    starts: &Tensor<u32>,
    columns: &Tensor<u32>,
    order: &Tensor<u32>,
    values: &Tensor<F>,
    x: &Tensor<F>,
    y: &mut Tensor<F>,
    rows: usize,
    tokens: usize,
    #[comptime] span: usize,
    #[comptime] narrow: bool,
    #[comptime] is_transposed: bool,
    #[define(F)] _dtype: ElemType,
) {
    let mut sums = Shared::<[f32]>::new_slice(UNITS);
    let unit = UNIT_POS as usize;
    let team = CUBE_POS * (UNITS / TEAM) + unit / TEAM;
    let row = team % rows;
    let token = team / rows * span + unit % span;
    let mut sum = 0f32;
    if token < tokens {
        let end = starts[row + 1] as usize;
        let mut entry = starts[row] as usize + unit % TEAM / span;
        while entry < end {
            // Without branches between them, the loads of several entries overlap.
            #[unroll]
            for step in 0..4usize {
                let wanted = entry + step * (TEAM / span);
                let at = min(wanted, end - 1);
                let value = if is_transposed { values[order[at] as usize] } else { values[at] };
                let input = x[column_of(columns, at, narrow) * tokens + token];
                sum += select(wanted < end, f32::cast_from(value) * f32::cast_from(input), 0.0);
            }
            entry += 4 * (TEAM / span);
        }
    }
    sums[unit] = sum;
    sync_cube();
    if unit % TEAM < span && token < tokens {
        #[unroll]
        for other in 1..TEAM / span {
            sum += sums[unit + other * span];
        }
        y[token * rows + row] = F::cast_from(sum);
    }
}

/// A team takes a row, and each unit whole entries. `left` and `right` lie `[tokens][..]`.
#[cube(launch)]
#[allow(clippy::too_many_arguments, reason = "a kernel takes each buffer by itself")]
pub fn sampled<F: Float>(
    starts: &Tensor<u32>,
    columns: &Tensor<u32>,
    left: &Tensor<F>,
    right: &Tensor<F>,
    sums: &mut Tensor<F>,
    rows: usize,
    cols: usize,
    tokens: usize,
    #[comptime] narrow: bool,
    #[define(F)] _dtype: ElemType,
) {
    let row = CUBE_POS * (UNITS / TEAM) + UNIT_POS as usize / TEAM;
    if row < rows {
        let mut entry = starts[row] as usize + UNIT_POS as usize % TEAM;
        while entry < starts[row + 1] as usize {
            let column = column_of(columns, entry, narrow);
            let mut sum = 0f32;
            for token in 0..tokens {
                sum += f32::cast_from(left[token * rows + row])
                    * f32::cast_from(right[token * cols + column]);
            }
            sums[entry] = F::cast_from(sum);
            entry += TEAM;
        }
    }
}

/// In the order of `cpu::Rule`. It looks at bits only, as shaders may assume that there is no NaN.
#[cube]
fn key_of<F: Float>(value: F, #[comptime] is_signed: bool) -> u32 {
    let bits = u32::reinterpret(f32::cast_from(value));
    let size = min(bits & 0x7fff_ffffu32, 0x7f80_0001u32);
    let is_below_zero = is_signed && bits > 0x8000_0000u32 && size <= 0x7f80_0000u32;
    select(is_below_zero, 0x8000_0000u32 - size, 0x8000_0000u32 + size)
}

/// Leaves in `counts[u]` the sum of `own` over the units up to `u`.
#[cube]
fn count_through(counts: &mut Shared<[u32]>, own: u32) {
    let unit = UNIT_POS as usize;
    sync_cube();
    counts[unit] = own;
    #[unroll]
    for level in 0..8usize {
        let distance = comptime![1usize << level];
        sync_cube();
        let earlier = select(unit >= distance, counts[(unit + UNITS - distance) % UNITS], 0);
        sync_cube();
        counts[unit] += earlier;
    }
    sync_cube();
}

/// A cube takes a token, and each unit a run of it. The cut is found a bit at a time.
#[cube(launch)]
pub fn top_k<F: Float>(
    x: &Tensor<F>,
    indices: &mut Tensor<i32>,
    tokens: usize,
    width: usize,
    k: u32,
    #[comptime] is_signed: bool,
    #[define(F)] _dtype: ElemType,
) {
    let mut counts = Shared::<[u32]>::new_slice(UNITS);
    let (unit, token) = (UNIT_POS as usize, min(CUBE_POS, tokens - 1));
    let run = width.div_ceil(UNITS);
    let (begin, end) = (min(unit * run, width), min((unit + 1) * run, width));
    let mut cut = 0u32;
    for bit in 0..32u32 {
        let tried = cut | (0x8000_0000u32 >> bit);
        let mut own = 0u32;
        for at in begin..end {
            own += u32::cast_from(key_of::<F>(x[token * width + at], is_signed) >= tried);
        }
        count_through(&mut counts, own);
        cut = select(counts[UNITS - 1] >= k, tried, cut);
    }
    let mut own_above = 0u32;
    let mut own_tied = 0u32;
    for at in begin..end {
        let key = key_of::<F>(x[token * width + at], is_signed);
        own_above += u32::cast_from(key > cut);
        own_tied += u32::cast_from(key == cut);
    }
    count_through(&mut counts, own_above);
    let ties = k - counts[UNITS - 1];
    let mut above = counts[unit] - own_above;
    count_through(&mut counts, own_tied);
    let mut tied = counts[unit] - own_tied;
    for at in begin..end {
        let key = key_of::<F>(x[token * width + at], is_signed);
        if CUBE_POS < tokens && (key > cut || (key == cut && tied < ties)) {
            indices[token * k as usize + (above + min(tied, ties)) as usize] = at as i32;
        }
        above += u32::cast_from(key > cut);
        tied += u32::cast_from(key == cut);
    }
}
