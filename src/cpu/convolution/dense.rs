//! A dense kernel as Candle holds it, on planar images. Positions lie in the lanes and weights are broadcast from where
//! they are, so nothing is packed, and a weight that trains needs no copy.
//!
//! ```text
//! a panel  [channel][tap][positions]        sums  [output][positions]  =  kernel [output][channel][tap] x panel
//! ```

use super::copy_run;
use crate::cpu::panels::{Scratch, with_constant};
use crate::cpu::simd::{InstructionSet, LANES, Lanes, vectorized};
use crate::cpu::threads::{self, Shared};
use crate::error::{Result, reserved};
use crate::format::ConvShape;
use std::ops::Range;

/// The rows of a panel that are gathered at once, which stay in the second cache.
const DEPTH: usize = 1024;
/// Each band of outputs gathers its panel anew, so a thinner one does not pay.
const THINNEST_BAND: usize = 64;

/// Neighbouring positions of one row of the result, for which a tap reads no padding.
struct Run {
    tap: usize,
    /// The first of them in the panel, and the pixel that it reads.
    place: usize,
    pixel: usize,
    count: usize,
}

/// One group of one image, at some positions.
struct Task<'a> {
    shape: &'a ConvShape,
    /// The group's planes.
    x: &'a [f32],
    positions: Range<usize>,
    /// The band's rows of the kernel and of the bias.
    kernel: &'a [f32],
    bias: Option<&'a [f32]>,
    /// The first position of the band's first plane.
    y: *mut f32,
}

pub fn convolve_dense(
    shape: &ConvShape,
    x: &[f32],
    kernel: &[f32],
    bias: Option<&[f32]>,
) -> Result<Vec<f32>> {
    let (set, cols, rows, plane) =
        (InstructionSet::current(), shape.cols(), shape.group_outputs(), shape.positions());
    let (groups, planes) = (shape.convolution.groups, shape.group_channels() * shape.pixels());
    assert!(x.len() == shape.images * groups * planes && kernel.len() == shape.outputs * cols);
    let vectors = plane.div_ceil(LANES);
    let panels = vectors.div_ceil(if set.registers() >= 32 { 4 } else { 1 });
    let wanted = (4 * threads::count()).div_ceil(shape.images * groups * panels);
    let band = rows.div_ceil(wanted).max(THINNEST_BAND).next_multiple_of(24).min(rows);
    let (bands, mut result) =
        (rows.div_ceil(band), reserved::<f32>(shape.tokens() * shape.outputs)?);
    let y = Shared::new(result.as_mut_ptr());
    threads::run(shape.images * groups * bands * panels, |task| {
        let (panel, top, part) =
            (task % panels, task / panels % bands * band, task / (panels * bands));
        let edge = |panel: usize| (panel * vectors / panels * LANES).min(plane);
        let (first, count) = (part % groups * rows + top, band.min(rows - top));
        let task = Task {
            shape,
            x: &x[part * planes..][..planes],
            positions: edge(panel)..edge(panel + 1),
            kernel: &kernel[first * cols..][..count * cols],
            bias: bias.map(|all| &all[first..][..count]),
            y: y.at((part * rows + top) * plane + edge(panel)),
        };
        with_constant!(task.positions.len().div_ceil(LANES), [1, 2, 3, 4], VECTORS => {
            // SAFETY: no other task has these positions of these planes.
            vectorized!(set, V => unsafe {
                const ROWS: usize = if V::REGISTERS < 8 { 2 } else if V::REGISTERS < 32 || VECTORS == 4 { 6 } else { 8 };
                if VECTORS == 1 || V::REGISTERS >= 32 {
                    task.run::<V, ROWS, VECTORS>()
                }
            })
        });
    });
    // SAFETY: the tasks cover the result.
    unsafe { result.set_len(shape.tokens() * shape.outputs) };
    Ok(result)
}

impl Task<'_> {
    fn runs(&self) -> Vec<Run> {
        let (Self { shape, positions, .. }, mut runs) = (self, Vec::new());
        let (across, width) = (shape.convolution.kernel[1], shape.output[1]);
        for tap in 0..shape.taps() {
            let inside = shape.inside(1, tap % across);
            for row in positions.start / width..positions.end.div_ceil(width) {
                let own = (row * width + inside.start).max(positions.start)
                    ..(row * width + inside.end).min(positions.end);
                let source = shape.source(0, row, tap / across).zip(shape.source(
                    1,
                    own.start - row * width,
                    tap % across,
                ));
                let Some((y, x)) = source.filter(|_| !own.is_empty()) else { continue };
                let (place, pixel) = (own.start - positions.start, y * shape.input[1] + x);
                match runs.last_mut() {
                    Some(Run { tap: last, place: start, pixel: from, count })
                        if (
                            *last,
                            *start + *count,
                            *from + *count * shape.convolution.stride[1],
                        ) == (tap, place, pixel) =>
                    {
                        *count += own.len()
                    }
                    _ => runs.push(Run { tap, place, pixel, count: own.len() }),
                }
            }
        }
        runs
    }

    #[inline(always)]
    unsafe fn run<V: Lanes, const ROWS: usize, const VECTORS: usize>(&self) {
        let (shape, width, runs) = (self.shape, VECTORS * LANES, self.runs());
        let (taps, all) = (shape.taps(), shape.group_channels());
        let channels = all.div_ceil(shape.cols().div_ceil(DEPTH));
        let mut scratch = Scratch::for_patches(channels * taps * width);
        let panel = &mut scratch.floats()[..channels * taps * width];
        // What no run covers is padding for every channel.
        if runs.iter().map(|run| run.count).sum::<usize>() < taps * width {
            panel.fill(0.0);
        }
        for first in (0..all).step_by(channels) {
            let own = first..all.min(first + channels);
            // SAFETY: the caller's. A run lies inside its plane, and inside its row of the panel.
            unsafe {
                for channel in own.clone() {
                    let (from, to) = (
                        self.x.as_ptr().add(channel * shape.pixels()),
                        panel.as_mut_ptr().add((channel - first) * taps * width),
                    );
                    for run in &runs {
                        copy_run::<V>(
                            (from.add(run.pixel), shape.convolution.stride[1]),
                            to.add(run.tap * width + run.place),
                            run.count,
                        );
                    }
                }
                self.multiply::<V, ROWS, VECTORS>(panel.as_ptr(), own.start * taps..own.end * taps);
            }
        }
    }

    /// Adds the product of some columns to the result, which the first ones start.
    #[inline(always)]
    unsafe fn multiply<V: Lanes, const ROWS: usize, const VECTORS: usize>(
        &self,
        panel: *const f32,
        columns: Range<usize>,
    ) {
        let (cols, plane) = (self.shape.cols(), self.shape.positions());
        let (rows, last) = (self.kernel.len() / cols, self.positions.len() - (VECTORS - 1) * LANES);
        let count = |vector: usize| if vector + 1 < VECTORS { LANES } else { last };
        for top in (0..rows).step_by(ROWS) {
            // SAFETY: the caller's. Past the band's end its last row is repeated, to the same result.
            unsafe {
                let own: [usize; ROWS] = std::array::from_fn(|row| (top + row).min(rows - 1));
                let (mut sums, mut weights) =
                    ([[V::splat(0.0); VECTORS]; ROWS], [self.kernel.as_ptr(); ROWS]);
                for row in 0..ROWS {
                    weights[row] = weights[row].add(own[row] * cols + columns.start);
                    for (vector, sum) in sums[row].iter_mut().enumerate() {
                        *sum = match columns.start {
                            0 => V::splat(
                                self.bias.map_or(0.0, |bias| *bias.get_unchecked(own[row])),
                            ),
                            _ => V::load_first(
                                self.y.add(own[row] * plane + vector * LANES),
                                count(vector),
                            ),
                        };
                    }
                }
                for at in 0..columns.len() {
                    let mut inputs = [V::splat(0.0); VECTORS];
                    for (vector, input) in inputs.iter_mut().enumerate() {
                        *input = V::load(panel.add((at * VECTORS + vector) * LANES));
                    }
                    for (sums, weights) in sums.iter_mut().zip(weights) {
                        let weight = V::splat(*weights.add(at));
                        for (sum, &input) in sums.iter_mut().zip(&inputs) {
                            *sum = sum.add_product(weight, input);
                        }
                    }
                }
                for (sums, row) in sums.iter().zip(own) {
                    for (vector, sum) in sums.iter().enumerate() {
                        sum.store_first(self.y.add(row * plane + vector * LANES), count(vector));
                    }
                }
            }
        }
    }
}
