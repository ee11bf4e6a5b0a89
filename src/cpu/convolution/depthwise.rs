//! The direct kernel for groups of one channel.
//!
//! ```text
//! a band of a plane  -- padded, and dealt out by the stride -->  [phase][rows][width]
//! ```
//!
//! A phase has every `stride`th pixel along both axes. Each tap then reads one phase at a fixed distance from the position,
//! with rows and columns counted as one line, so small planes fill their vectors too.

use crate::cpu::panels::Scratch;
use crate::cpu::simd::{InstructionSet, LANES, Lanes, vectorized};
use crate::cpu::threads::{self, Shared};
use crate::cpu::transpose::copy_run;
use crate::error::{Result, reserved};
use crate::format::{ConvShape, Convolution};

/// The positions of a tile, whose phases stay in the first or the second cache.
const TILE: usize = 4096;

/// Where the taps of one axis find their pixels.
struct Axis {
    /// The places of the result in a tile, and those of a phase.
    outputs: usize,
    size: usize,
    /// The tap that each phase starts at.
    phases: Vec<usize>,
    /// Each tap's phase, and its distance in that.
    taps: Vec<(usize, usize)>,
}

impl Axis {
    fn new(shape: &ConvShape, axis: usize, outputs: usize) -> Self {
        let Convolution { kernel, stride, dilation, .. } = shape.convolution;
        let (mut phases, mut taps) = (Vec::new(), Vec::new());
        for tap in 0..kernel[axis] {
            let distance = |first: usize| (tap - first) * dilation[axis];
            // A tap far from the others gets a phase of its own, so that nothing between them is copied.
            let shares = |&first: &usize| {
                distance(first).is_multiple_of(stride[axis])
                    && distance(first) / stride[axis] <= outputs.max(LANES)
            };
            let phase = phases.iter().position(shares).unwrap_or(phases.len());
            phases.extend((phase == phases.len()).then_some(tap));
            taps.push((phase, distance(phases[phase]) / stride[axis]));
        }
        Self {
            outputs,
            size: outputs + taps.iter().map(|tap| tap.1).max().unwrap_or(0),
            phases,
            taps,
        }
    }
}

struct Problem<'a> {
    shape: &'a ConvShape,
    axes: [Axis; 2],
    /// Where each tap starts among the phases.
    offsets: Vec<usize>,
}

pub fn convolve_depthwise(
    shape: &ConvShape,
    x: &[f32],
    kernel: &[f32],
    bias: Option<&[f32]>,
) -> Result<Vec<f32>> {
    let (set, taps, copies) = (InstructionSet::current(), shape.taps(), shape.group_outputs());
    assert!(
        x.len() == shape.images * shape.channels * shape.pixels()
            && kernel.len() == shape.outputs * taps
    );
    let width = shape.output[1].min(TILE);
    let [down, across] =
        [Axis::new(shape, 0, shape.output[0].min(TILE / width)), Axis::new(shape, 1, width)];
    let start = |((row_phase, y), (phase, x)): ((usize, usize), (usize, usize))| {
        ((row_phase * across.phases.len() + phase) * down.size + y) * across.size + x
    };
    let pairs =
        down.taps.iter().flat_map(|&row| across.taps.iter().map(move |&column| (row, column)));
    let offsets = pairs.map(start).collect();
    let counts = [shape.output[0].div_ceil(down.outputs), shape.output[1].div_ceil(width)];
    let (tiles, line) =
        (shape.images * shape.channels * counts[0] * counts[1], down.outputs * across.size);
    let room = down.phases.len() * across.phases.len() * down.size * across.size + 4 * LANES;
    let problem = Problem { shape, axes: [down, across], offsets };
    let mut result = reserved::<f32>(shape.tokens() * shape.outputs)?;
    let (y, each) = (
        Shared::new(result.as_mut_ptr()),
        threads::items_per_task(tiles, copies * line * taps / LANES),
    );
    threads::run(tiles.div_ceil(each), |task| {
        let mut scratch = Scratch::for_patches(room + line + 4 * LANES);
        let (phases, sums) = scratch.floats().split_at_mut(room);
        // SAFETY: the scratch space has room for the phases and a line, each with the vectors that run over. The
        // planes exist, and each task has tiles of its own.
        vectorized!(set, V => unsafe {
            for tile in task * each..tiles.min((task + 1) * each) {
                let (plane, [down, across]) = (tile / (counts[0] * counts[1]), &problem.axes);
                let corner = [tile / counts[1] % counts[0] * down.outputs, tile % counts[1] * width];
                let size = [down.outputs.min(shape.output[0] - corner[0]), width.min(shape.output[1] - corner[1])];
                // Whole planes have their padding in the same places.
                if counts != [1, 1] || tile == task * each {
                    phases.fill(0.0);
                }
                problem.deal::<V>(x.as_ptr().add(plane * shape.pixels()), corner, phases.as_mut_ptr());
                for output in plane * copies..(plane + 1) * copies {
                    let own = output % shape.outputs;
                    let (weights, bias) = (&kernel[own * taps..][..taps], bias.map_or(0.0, |all| all[own]));
                    problem.sum::<V>(phases.as_ptr(), (weights, bias), &mut sums[..(size[0] - 1) * across.size + size[1]]);
                    for row in 0..size[0] {
                        let to = y.at(output * shape.positions() + (corner[0] + row) * shape.output[1] + corner[1]);
                        copy_run::<V>((sums.as_ptr().add(row * across.size), 1), to, size[1]);
                    }
                }
            }
        })
    });
    // SAFETY: the tiles cover the result.
    unsafe { result.set_len(shape.tokens() * shape.outputs) };
    Ok(result)
}

impl Problem<'_> {
    /// Writes the pixels of the phases of the tile at `corner`, and leaves their padding as it is.
    #[inline(always)]
    unsafe fn deal<V: Lanes>(&self, plane: *const f32, corner: [usize; 2], mut to: *mut f32) {
        let (shape, [down, across]) = (self.shape, &self.axes);
        let Convolution { stride, padding, dilation, .. } = shape.convolution;
        for &row_tap in &down.phases {
            for &tap in &across.phases {
                let left = corner[1] * stride[1] + tap * dilation[1];
                let first_at =
                    |edge: usize| edge.saturating_sub(left).div_ceil(stride[1]).min(across.size);
                let inside = first_at(padding[1])..first_at(padding[1] + shape.input[1]);
                for row in 0..down.size {
                    // SAFETY: the caller's, and only places inside the plane are read.
                    unsafe {
                        if let Some(y) =
                            shape.source(0, corner[0] + row, row_tap).filter(|_| !inside.is_empty())
                        {
                            let from = plane.add(
                                y * shape.input[1] + left + inside.start * stride[1] - padding[1],
                            );
                            copy_run::<V>((from, stride[1]), to.add(inside.start), inside.len());
                        }
                        to = to.add(across.size);
                    }
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn sum<V: Lanes>(
        &self,
        phases: *const f32,
        (weights, bias): (&[f32], f32),
        line: &mut [f32],
    ) {
        const VECTORS: usize = 4;
        for first in (0..line.len()).step_by(VECTORS * LANES) {
            // SAFETY: the caller's.
            unsafe {
                let mut sums = [V::splat(bias); VECTORS];
                for (&offset, &weight) in self.offsets.iter().zip(weights) {
                    for (vector, sum) in sums.iter_mut().enumerate() {
                        *sum = sum.add_product(
                            V::splat(weight),
                            V::load(phases.add(first + offset + vector * LANES)),
                        );
                    }
                }
                for (vector, sum) in sums.iter().enumerate() {
                    sum.store_first(
                        line.as_mut_ptr().wrapping_add(first + vector * LANES),
                        line.len().saturating_sub(first + vector * LANES).min(LANES),
                    );
                }
            }
        }
    }
}
