//! Chooses the scales of a matrix's levels, and rounds to them.

use super::balance::Balance;
use crate::element::Float;
use crate::error::Result;
use crate::format::{InputScales, Mask, Rounded, Scales};
use crate::precision::Bits;
use rayon::prelude::*;
use std::sync::Arc;

/// An int4 scale serves about this many kept weights or more, which makes 4.25 bits of each.
const LEAST_SHARING: usize = 64;
/// The levels that a group's largest weight is tried at. The scale takes the sign that puts it
/// below zero, where there is one level more.
const PEAK_LEVELS: [f32; 12] = [7.0, 7.3, 7.6, 7.8, 8.0, 8.2, 8.45, 8.7, 9.0, 9.4, 9.9, 10.6];

/// The nearest level. A scale of zero gives zero.
#[inline(always)]
pub fn level(value: f32, scale: f32, bits: Bits) -> f32 {
    if scale == 0.0 { 0.0 } else { bits.nearest(value / scale) }
}

/// The columns that share a scale, in a matrix with so many entries.
pub fn group_width((rows, cols): (usize, usize), entries: usize, bits: Bits) -> usize {
    let thinning = (0.99 * (rows * cols) as f64 / entries.max(1) as f64).ceil() as usize;
    match bits {
        Bits::Eight | Bits::Fp8 => Scales::whole_rows(cols),
        Bits::Four => (LEAST_SHARING * thinning.next_power_of_two()).min(Scales::whole_rows(cols)),
    }
}

/// The scales for row-major weights, which are finite, and zero outside the mask. With the `importance`
/// of each column, large weights may be clipped to serve the others. Without, none is off by more than
/// a fourteenth of its group's largest, once they are divided by their inputs' scales.
pub fn fit_scales(
    dense: &[f32],
    mask: &Mask,
    (bits, float): (Bits, Float),
    inputs: Option<InputScales>,
    importance: Option<&[f32]>,
) -> Scales {
    let (cols, group) = (mask.dims().1, group_width(mask.dims(), mask.count(), bits));
    let evenly = vec![1.0; cols];
    let of_inputs = inputs.as_deref().unwrap_or(&evenly);
    let cost = |(importance, scale): (&f32, &f32)| importance * scale * scale;
    let columns: Vec<_> =
        importance.map_or(evenly.clone(), |own| own.iter().zip(of_inputs).map(cost).collect());
    let of_group = |(weights, columns): (&[f32], &[f32])| {
        let peak = weights
            .iter()
            .fold(0f32, |peak, &next| if next.abs() > peak.abs() { next } else { peak });
        if bits != Bits::Four {
            return peak.abs() / bits.range().1;
        }
        let allowed = if importance.is_some() { f32::INFINITY } else { 1.0 / 14.0 };
        let tried = if importance.is_some() { &PEAK_LEVELS[..] } else { &PEAK_LEVELS[..7] };
        let (mut least, mut best) = (f32::INFINITY, 0.0);
        for (index, at) in tried.iter().enumerate() {
            // The tensor cores scale in 16 bits: in bf16, unless the layer is f16.
            let scale = float.round(Float::BF16.round(-peak / at));
            let (squares, worst) = errors(weights, columns, scale, peak);
            if squares < least && (index == 0 || worst <= allowed) {
                (least, best) = (squares, scale);
            }
        }
        best
    };
    let of_row = |row: &[f32]| {
        let balanced =
            Vec::from_iter(row.iter().zip(of_inputs).map(|(weight, scale)| weight / scale));
        Vec::from_iter(balanced.chunks(group).zip(columns.chunks(group)).map(of_group))
    };
    let values = dense.par_chunks(cols).flat_map_iter(of_row).collect();
    Scales { group, values, inputs }
}

/// The weighted sum of the squared errors of four bits, and the largest error, in units of the peak.
fn errors(weights: &[f32], importance: &[f32], scale: f32, peak: f32) -> (f32, f32) {
    const LANES: usize = 8;
    let (mut squares, mut worst) = ([0f32; LANES], [0f32; LANES]);
    let (inverse, unit) = (1.0 / scale, (scale / peak).abs());
    let mut add = |lane: usize, weight: f32, importance: f32| {
        let exact = weight * inverse;
        let error = (exact - Bits::Four.nearest(exact)).abs();
        squares[lane] += importance * error * error;
        worst[lane] = if error > worst[lane] { error } else { worst[lane] };
    };
    let ((weights, rest), (importance, of_rest)) =
        (weights.as_chunks::<LANES>(), importance.as_chunks::<LANES>());
    for (weights, importance) in weights.iter().zip(importance) {
        (0..LANES).for_each(|lane| add(lane, weights[lane], importance[lane]));
    }
    rest.iter().zip(of_rest).for_each(|(&weight, &importance)| add(0, weight, importance));
    (squares.iter().sum::<f32>() * unit * unit, worst.into_iter().fold(0.0, f32::max) * unit)
}

/// Rounds each of the row-major weights, which are zero outside the mask, to its nearest level.
pub fn round_to(dense: &[f32], mask: Arc<Mask>, bits: Bits, scales: Scales) -> Result<Rounded> {
    let cols = mask.dims().1;
    let mut levels = crate::error::filled(0i8, dense.len())?;
    let rows = levels.par_chunks_mut(cols).zip(dense.par_chunks(cols)).enumerate();
    rows.for_each_init(
        || vec![0.0; cols],
        |steps, (row, (levels, dense))| {
            scales.steps(row, steps);
            for ((to, &weight), &step) in levels.iter_mut().zip(dense).zip(&*steps) {
                *to = bits.code(level(weight, step, bits));
            }
        },
    );
    Rounded::new(bits, mask, levels, scales)
}

/// Fits the groups' scales and rounds to them. No size is zero.
pub fn round(
    dense: &[f32],
    mask: Arc<Mask>,
    values: (Bits, Float),
    balance: Balance,
) -> Result<Rounded> {
    let inputs = balance.input_scales(dense, mask.dims().1, values);

    let scales = fit_scales(dense, &mask, values, inputs, None);
    round_to(dense, mask, values.0, scales)
}
