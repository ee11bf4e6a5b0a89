//! CubeCL kernels over compressed rows, whose indices lie as in `burn/kernels.rs`.
//!
//! ```text
//! long_rows  [..]             the rows of over LONG_ROW entries
//! values     [heads][entries]
//! x          [heads][cols][n]
//! ```
//!
//! One launch gives each short row a team of `TEAM` units, and another gives each long row a whole cube.

use crate::burn::entries::LONG_ROW;
use crate::burn::kernels::{UNITS, column_of};
use cubecl::prelude::*;

#[cube]
fn row_of(long_rows: &Tensor<u32>, index: usize, #[comptime] team: usize) -> usize {
    if team == UNITS { long_rows[index] as usize } else { index }
}

/// The sum, or the highest, of `own` over the units of a team that are a multiple of `span` apart.
#[cube]
fn combined(
    shared: &mut Shared<[f32]>,
    own: f32,
    #[comptime] team: usize,
    #[comptime] span: usize,
    #[comptime] is_highest: bool,
) -> f32 {
    let unit = UNIT_POS as usize;
    sync_cube();
    shared[unit] = own;
    sync_cube();
    let first = unit / team * team + unit % span;
    let mut all = shared[first];
    for other in 1..team / span {
        let next = shared[first + other * span];
        all = if is_highest { max(all, next) } else { all + next };
    }
    all
}

/// A team takes `span` columns of a row and a head. Its units lie across those first, then across the entries.
#[cube(launch)]
#[allow(clippy::too_many_arguments, reason = "a kernel takes each buffer by itself")]
pub fn product<F: Float>(
    starts: &Tensor<u32>,
    long_rows: &Tensor<u32>,
    columns: &Tensor<u32>,
    order: &Tensor<u32>,
    values: &Tensor<F>,
    x: &Tensor<F>,
    y: &mut Tensor<F>,
    rows: usize,
    #[comptime] team: usize,
    #[comptime] span: usize,
    #[comptime] narrow: bool,
    #[comptime] is_transposed: bool,
    #[define(F)] _dtype: ElemType,
) {
    let mut shared = Shared::<[f32]>::new_slice(UNITS);
    let (unit, n) = (UNIT_POS as usize, y.shape(2));
    let (job, pieces) = (CUBE_POS * (UNITS / team) + unit / team, n.div_ceil(span));
    let (head, row) = (job / pieces / rows, row_of(long_rows, job / pieces % rows, team));
    let (start, end) = (starts[row] as usize, starts[row + 1] as usize);
    let column = job % pieces * span + unit % span;
    let is_own = head < y.shape(0) && column < n && (team == UNITS || end - start <= LONG_ROW);
    let mut sum = 0f32;
    let mut entry = start + unit % team / span;
    while is_own && entry < end {
        #[unroll]
        for step in 0..4usize {
            let wanted = entry + step * (team / span);
            let at = min(wanted, end - 1);
            let place = if is_transposed { order[at] as usize } else { at };
            let value = values[head * values.shape(1) + place];
            let input = x[(head * x.shape(1) + column_of(columns, at, narrow)) * n + column];
            sum += select(wanted < end, f32::cast_from(value) * f32::cast_from(input), 0.0);
        }
        entry += 4 * (team / span);
    }
    let total = combined(&mut shared, sum, team, span, false);
    if is_own && unit % team < span {
        let at = (head * y.shape(1) + row) * n + column;
        y[at] = F::cast_from(total);
    }
}

/// A unit takes an entry of a head, and finds its row by halving.
#[cube(launch)]
pub fn sampled<F: Float>(
    starts: &Tensor<u32>,
    columns: &Tensor<u32>,
    left: &Tensor<F>,
    right: &Tensor<F>,
    sums: &mut Tensor<F>,
    #[comptime] narrow: bool,
    #[define(F)] _dtype: ElemType,
) {
    let (at, n) = (CUBE_POS * UNITS + UNIT_POS as usize, left.shape(2));
    let (head, entry) = (at / sums.shape(1), at % sums.shape(1));
    if head < sums.shape(0) {
        let mut row = 0usize;
        let mut end = left.shape(1);
        while end - row > 1 {
            let middle = (row + end) / 2;
            if starts[middle] as usize <= entry {
                row = middle;
            } else {
                end = middle;
            }
        }
        let own = (head * left.shape(1) + row) * n;
        let other = (head * right.shape(1) + column_of(columns, entry, narrow)) * n;
        let mut sum = 0f32;
        for column in 0..n {
            sum += f32::cast_from(left[own + column]) * f32::cast_from(right[other + column]);
        }
        sums[at] = F::cast_from(sum);
    }
}

/// A team takes a row of a head. For the gradient, `values` is the softmax, and `pulls` the gradient of that.
#[cube(launch)]
#[allow(clippy::too_many_arguments, reason = "a kernel takes each buffer by itself")]
pub fn softmax<F: Float>(
    starts: &Tensor<u32>,
    long_rows: &Tensor<u32>,
    values: &Tensor<F>,
    pulls: &Tensor<F>,
    result: &mut Tensor<F>,
    heads: usize,
    rows: usize,
    nnz: usize,
    #[comptime] team: usize,
    #[comptime] is_gradient: bool,
    #[define(F)] _dtype: ElemType,
) {
    let mut shared = Shared::<[f32]>::new_slice(UNITS);
    let unit = UNIT_POS as usize;
    let job = CUBE_POS * (UNITS / team) + unit / team;
    let (head, row) = (job / rows, row_of(long_rows, job % rows, team));
    let length = (starts[row + 1] - starts[row]) as usize;
    let is_own = head < heads && (team == UNITS || length <= LONG_ROW);
    let first = head * nnz + starts[row] as usize + unit % team;
    let steps = select(is_own, (length + team - 1 - unit % team) / team, 0);
    let mut sum = 0f32;
    if is_gradient {
        for step in 0..steps {
            sum += f32::cast_from(values[first + step * team])
                * f32::cast_from(pulls[first + step * team]);
        }
        let mean = combined(&mut shared, sum, team, 1usize, false);
        for step in 0..steps {
            let at = first + step * team;
            result[at] =
                F::cast_from(f32::cast_from(values[at]) * (f32::cast_from(pulls[at]) - mean));
        }
    } else {
        // Not minus infinity, so that a row of nothing else gives zeros.
        let mut highest = f32::new(-3.0e38f32);
        for step in 0..steps {
            highest = max(highest, f32::cast_from(values[first + step * team]));
        }
        let top = combined(&mut shared, highest, team, 1usize, true);
        for step in 0..steps {
            sum += (f32::cast_from(values[first + step * team]) - top).exp();
        }
        let total = max(combined(&mut shared, sum, team, 1usize, false), 1.0);
        for step in 0..steps {
            let at = first + step * team;
            result[at] = F::cast_from((f32::cast_from(values[at]) - top).exp() / total);
        }
    }
}
