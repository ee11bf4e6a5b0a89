//! A dense kernel as Candle holds it, on planar images. It is the left matrix of `strided`, so a weight that trains needs no
//! copy.
//!
//! ```text
//! a panel  [channel][tap][positions]        sums  [output][positions]  =  kernel [output][channel][tap] x panel
//! ```

use crate::cpu::panels::Scratch;
use crate::cpu::simd::{InstructionSet, LANES, vectorized};
use crate::cpu::strided::{Band, DEPTH, ROW_UNIT, Start, widest_panel};
use crate::cpu::threads::{self, Shared};
use crate::cpu::transpose::copy_run;
use crate::error::{Result, reserved};
use crate::format::ConvShape;
use std::ops::Range;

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
    let panels = vectors.div_ceil(widest_panel(set));
    let wanted = (4 * threads::count()).div_ceil(shape.images * groups * panels);
    let band = rows.div_ceil(wanted).max(THINNEST_BAND).next_multiple_of(ROW_UNIT).min(rows);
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
        // SAFETY: no other task has these positions of these planes.
        unsafe { task.run(set) }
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

    unsafe fn run(&self, set: InstructionSet) {
        let (shape, width, runs) =
            (self.shape, self.positions.len().next_multiple_of(LANES), self.runs());
        let (taps, all, cols) = (shape.taps(), shape.group_channels(), shape.cols());
        let channels = all.div_ceil(cols.div_ceil(DEPTH));
        let mut scratch = Scratch::for_patches(channels * taps * width);
        let panel = &mut scratch.floats()[..channels * taps * width];
        // What no run covers is padding for every channel.
        if runs.iter().map(|run| run.count).sum::<usize>() < taps * width {
            panel.fill(0.0);
        }
        for first in (0..all).step_by(channels) {
            let (count, panel) = (channels.min(all - first), panel.as_mut_ptr());
            let band = Band {
                left: (self.kernel[first * taps..].as_ptr(), cols),
                y: (self.y, shape.positions()),
                rows: self.kernel.len() / cols,
            };
            let start =
                if first > 0 { Start::Sums } else { self.bias.map_or(Start::Zero, Start::Rows) };
            // SAFETY: the caller's. A run lies inside its plane, and inside its row of the panel.
            vectorized!(set, V => unsafe {
                for channel in 0..count {
                    let from = self.x.as_ptr().add((first + channel) * shape.pixels());
                    for run in &runs {
                        let to = panel.add((channel * taps + run.tap) * width + run.place);
                        copy_run::<V>((from.add(run.pixel), shape.convolution.stride[1]), to, run.count);
                    }
                }
            });
            // SAFETY: the caller's, and the panel was just filled.
            unsafe { band.multiply(set, panel, (count * taps, self.positions.len()), start) }
        }
    }
}
