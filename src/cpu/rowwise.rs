//! What lies between a transformer's products, a row at a time: norms, activations and softmax.

use super::math::{exp2, gelu, larger, silu, tanh_gelu};
use super::simd::{InstructionSet, LANES, Lanes, vectorized};
use super::threads::{self, Shared};
use crate::error::{Result, reserved};
use std::mem::MaybeUninit;

/// Rows that may be part of wider ones. No size is zero.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub values: &'a [f32],
    pub count: usize,
    pub width: usize,
    pub stride: usize,
}

impl<'a> Rows<'a> {
    #[inline(always)]
    pub fn row(&self, index: usize) -> &'a [f32] {
        &self.values[index * self.stride..][..self.width]
    }
}

/// `N` new matrices like `rows`, on all cores. A row takes about `cycles` for each sixteen values.
///
/// # Safety
/// `fill` writes all of the rows that it gets.
pub(super) unsafe fn build<const N: usize>(
    Rows { count, width, .. }: Rows,
    cycles: usize,
    fill: impl Fn(usize, [&mut [MaybeUninit<f32>]; N]) + Sync,
) -> Result<[Vec<f32>; N]> {
    let mut results = [const { Vec::new() }; N];
    for result in &mut results {
        *result = reserved::<f32>(count * width)?;
    }
    let starts =
        results.each_mut().map(|result| Shared::new(result.spare_capacity_mut().as_mut_ptr()));
    let group = threads::items_per_task(count, cycles * width / LANES);
    threads::run(count.div_ceil(group), |task| {
        for row in task * group..count.min((task + 1) * group) {
            // SAFETY: each row belongs to one task.
            fill(
                row,
                starts.map(|start| unsafe {
                    std::slice::from_raw_parts_mut(start.at(row * width), width)
                }),
            );
        }
    });
    // SAFETY: the caller's.
    results.iter_mut().for_each(|result| unsafe { result.set_len(count * width) });
    Ok(results)
}

/// The sum of `value + shift`, or of its square.
///
/// # Safety
/// `V`'s instruction set is there, as for all that follows here and takes a `V`.
#[inline(always)]
pub(super) unsafe fn total<V: Lanes, const SQUARED: bool>(values: &[f32], shift: f32) -> f32 {
    let (whole, rest) = values.as_chunks::<LANES>();
    // SAFETY: the caller's.
    let sum = unsafe {
        let mut sums = [V::splat(0.0); 2];
        for values in whole {
            let shifted = V::load(values.as_ptr()).add(V::splat(shift));
            sums = [
                sums[1],
                if SQUARED { sums[0].add_product(shifted, shifted) } else { sums[0].add(shifted) },
            ];
        }
        sums[0].add(sums[1]).sum()
    };
    rest.iter().fold(sum, |sum, value| sum + (value + shift).powi(1 + i32::from(SQUARED)))
}

/// The largest of `start` and those values that are not NaN.
#[inline(always)]
pub(super) unsafe fn highest<V: Lanes>(values: &[f32], start: f32) -> f32 {
    let (whole, rest) = values.as_chunks::<LANES>();
    let larger_of = |most, &value| larger(value, most);
    if whole.is_empty() {
        return rest.iter().fold(start, larger_of);
    }
    // SAFETY: the caller's.
    let lanes = unsafe {
        let mut most = V::splat(start);
        for values in whole {
            most = V::load(values.as_ptr()).max(most);
        }
        most.to_array()
    };
    lanes.iter().chain(rest).fold(start, larger_of)
}

/// Writes `to`, and gives it back as numbers.
#[inline(always)]
pub(super) fn written(
    to: &mut [MaybeUninit<f32>],
    values: impl ExactSizeIterator<Item = f32>,
) -> &mut [f32] {
    assert_eq!(to.len(), values.len());
    for (to, value) in to.iter_mut().zip(values) {
        to.write(value);
    }
    // SAFETY: all were just written.
    unsafe { to.assume_init_mut() }
}

#[derive(Clone, Copy)]
pub struct Norm<'a> {
    pub weight: &'a [f32],
    pub bias: Option<&'a [f32]>,
    pub epsilon: f32,
    pub removes_mean: bool,
}

impl Norm<'_> {
    #[inline(always)]
    unsafe fn in_place<V: Lanes>(&self, row: &mut [f32]) {
        let count = row.len() as f32;
        // SAFETY: the caller's.
        let (mean, variance) = unsafe {
            let mean = if self.removes_mean { total::<V, false>(row, 0.0) / count } else { 0.0 };
            (mean, total::<V, true>(row, -mean) / count)
        };
        let scale = 1.0 / (variance + self.epsilon).sqrt();
        let weighted = row.iter_mut().zip(self.weight);
        match self.bias {
            Some(bias) => {
                for ((x, weight), bias) in weighted.zip(bias) {
                    *x = (*x - mean) * scale * weight + bias;
                }
            }
            None => {
                for (x, weight) in weighted {
                    *x = (*x - mean) * scale * weight;
                }
            }
        }
    }

    /// The norm of `x + residual` and, if `N` is 2, that sum.
    pub fn apply<const N: usize>(&self, x: Rows, residual: Option<Rows>) -> Result<[Vec<f32>; N]> {
        let set = InstructionSet::current();
        let fill = |row: usize, mut to: [&mut [MaybeUninit<f32>]; N]| {
            vectorized!(set, V => {
                let (normed, others) = to.split_at_mut(1);
                let sum = match residual {
                    Some(residual) => written(normed[0], x.row(row).iter().zip(residual.row(row)).map(|(a, b)| a + b)),
                    None => written(normed[0], x.row(row).iter().copied()),
                };
                for other in others {
                    other.write_copy_of_slice(sum);
                }
                // SAFETY: the set is enabled.
                unsafe { self.in_place::<V>(sum) };
            })
        };
        // SAFETY: it writes the first, and copies that to the other.
        unsafe { build(x, 5, fill) }
    }
}

/// `(x - mean) × scale + bias`, with those three for each channel. The channels are the columns, or else the rows in turn.
pub fn shift_and_scale(
    x: Rows,
    [means, scales, biases]: [&[f32]; 3],
    are_columns: bool,
) -> Result<Vec<f32>> {
    let set = InstructionSet::current();
    let fill = |row: usize, [to]: [&mut [MaybeUninit<f32>]; 1]| {
        vectorized!(set, _V => if are_columns {
            let each = x.row(row).iter().zip(means).zip(scales).zip(biases);
            written(to, each.map(|(((x, mean), scale), bias)| (x - mean) * scale + bias));
        } else {
            let [mean, scale, bias] = [means, scales, biases].map(|all| all[row % means.len()]);
            written(to, x.row(row).iter().map(|x| (x - mean) * scale + bias));
        })
    };
    // SAFETY: `written` fills the row.
    unsafe { build(x, 3, fill) }.map(|[result]| result)
}

/// The activations that have kernels. Their numbers are those of `kernels/rowwise.cu`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Curve {
    Gelu,
    TanhGelu,
    Silu,
    Relu,
}

/// Evaluates an expression with a name bound to a curve's function.
macro_rules! with_curve {
    ($curve:expr, $lanes:ty, $function:ident => $body:expr) => {
        match $curve {
            Curve::Gelu => with_curve!(@as gelu::<$lanes>, $function => $body),
            Curve::TanhGelu => with_curve!(@as tanh_gelu::<$lanes>, $function => $body),
            Curve::Silu => with_curve!(@as silu::<$lanes>, $function => $body),
            Curve::Relu => with_curve!(@as |x| larger(0.0, x), $function => $body),
        }
    };
    (@as $value:expr, $function:ident => $body:expr) => {{
        let $function = $value;
        $body
    }};
}

/// A second matrix would push this one out of the cache.
pub fn activate_in_place(curve: Curve, values: &mut [f32]) {
    let (set, count) = (InstructionSet::current(), values.len());
    let piece = LANES * threads::items_per_task(count.div_ceil(LANES), 10);
    let start = Shared::new(values.as_mut_ptr());
    threads::run(count.div_ceil(piece), |task| {
        // SAFETY: each task has a piece of its own.
        let own = unsafe {
            std::slice::from_raw_parts_mut(start.at(task * piece), piece.min(count - task * piece))
        };
        vectorized!(set, V => with_curve!(curve, V, function => for x in own {
            *x = function(*x);
        }))
    });
}

/// The curve of `x`, times `factors` if there are any.
pub fn activate(curve: Curve, x: Rows, factors: Option<Rows>) -> Result<Vec<f32>> {
    let set = InstructionSet::current();
    let fill = |row: usize, [to]: [&mut [MaybeUninit<f32>]; 1]| {
        vectorized!(set, V => {
            with_curve!(curve, V, function => for (to, &x) in to.iter_mut().zip(x.row(row)) {
                to.write(function(x));
            });
            if let Some(factors) = factors {
                // SAFETY: the row of x is as long as this one.
                for (to, factor) in unsafe { to.assume_init_mut() }.iter_mut().zip(factors.row(row)) {
                    *to *= factor;
                }
            }
        })
    };
    // SAFETY: as above.
    unsafe { build(x, 10, fill) }.map(|[result]| result)
}

/// Turns scores into `2^((score - highest) × unit)`, and returns their sum.
#[inline(always)]
pub(super) unsafe fn exponentiate<V: Lanes>(scores: &mut [f32], highest: f32, unit: f32) -> f32 {
    for score in scores.iter_mut() {
        *score = exp2::<V>((*score - highest) * unit);
    }
    // SAFETY: the caller's.
    unsafe { total::<V, false>(scores, 0.0) }
}

pub fn softmax(x: Rows) -> Result<Vec<f32>> {
    let set = InstructionSet::current();
    let fill = |row: usize, [to]: [&mut [MaybeUninit<f32>]; 1]| {
        vectorized!(set, V => {
            let row = to.write_copy_of_slice(x.row(row));
            // SAFETY: the set is enabled.
            let scale = 1.0 / unsafe { exponentiate::<V>(row, highest::<V>(row, f32::NEG_INFINITY), std::f32::consts::LOG2_E) };
            for value in row {
                *value *= scale;
            }
        })
    };
    // SAFETY: it starts with a copy of the whole row.
    unsafe { build(x, 8, fill) }.map(|[result]| result)
}

/// Rotates each head of each token of `x`, whose halves are the pairs. The waves are `[tokens][size / 2]`,
/// and start again for each text.
pub fn rotate(x: Rows, [cosines, sines]: [&[f32]; 2], size: usize) -> Result<Vec<f32>> {
    assert!(size.is_multiple_of(2) && x.width.is_multiple_of(size));
    let (set, half) = (InstructionSet::current(), size / 2);
    let fill = |row: usize, [to]: [&mut [MaybeUninit<f32>]; 1]| {
        vectorized!(set, _V => {
            let first = row * half % cosines.len();
            let waves = || cosines[first..][..half].iter().zip(&sines[first..][..half]);
            for (to, head) in to.chunks_exact_mut(size).zip(x.row(row).chunks_exact(size)) {
                let ((to_low, to_high), (low, high)) = (to.split_at_mut(half), head.split_at(half));
                written(to_low, low.iter().zip(high).zip(waves()).map(|((a, b), (cos, sin))| a * cos - b * sin));
                written(to_high, low.iter().zip(high).zip(waves()).map(|((a, b), (cos, sin))| b * cos + a * sin));
            }
        })
    };
    // SAFETY: the heads make up the row, and the halves each head.
    unsafe { build(x, 4, fill) }.map(|[result]| result)
}
