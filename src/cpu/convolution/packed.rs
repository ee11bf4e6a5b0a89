//! A packed matrix as a convolution: pieces of patches go through its own kernels while they are in the cache.
//!
//! ```text
//! x  -- gather or transpose -->  [tokens of a piece][patch]  -- product -->  [tokens][outputs]  -- transpose -->  planes
//! ```

use super::patches::gather;
use crate::cpu::Matrix;
use crate::cpu::panels::Scratch;
use crate::cpu::simd::{InstructionSet, LANES, prefetch, vectorized};
use crate::cpu::threads::{self, Shared};
use crate::cpu::transpose::{copy_run, transpose, transposed};
use crate::error::{Result, reserved};
use crate::format::{ConvShape, Positions};
use std::ops::Range;

/// A piece's patches and results, which stay in the second cache.
const PIECE_BYTES: usize = 512 << 10;
/// Fewer do not outweigh the reading and the unpacking of the weights.
const FEWEST_TOKENS: usize = 96;
const MOST_TOKENS: usize = 432;
/// Panels of 12, 16 and 48 tokens divide it.
const TOKEN_UNIT: usize = 48;

struct Problem<'a> {
    set: InstructionSet,
    shape: &'a ConvShape,
    x: &'a [f32],
    is_planar: bool,
    /// One for each group.
    matrices: &'a [&'a Matrix],
    bias: Option<&'a [f32]>,
    y: Shared<f32>,
}

/// `x` has its channels last, or is planar if a patch is one pixel.
pub fn convolve_packed(
    shape: &ConvShape,
    (x, is_planar): (&[f32], bool),
    matrices: &[&Matrix],
    bias: Option<&[f32]>,
) -> Result<Vec<f32>> {
    assert!(
        x.len() == shape.images * shape.pixels() * shape.channels
            && (!is_planar || shape.reads_single_pixels())
    );
    assert!(matrices.len() == shape.convolution.groups);
    let (set, tokens, cores) = (InstructionSet::current(), shape.tokens(), threads::count());
    let mut result = reserved::<f32>(tokens * shape.outputs)?;
    let problem =
        Problem { set, shape, x, is_planar, matrices, bias, y: Shared::new(result.as_mut_ptr()) };
    let pieces = |count: usize| {
        let edge = |index: usize| {
            if index == count {
                tokens
            } else {
                (index * tokens / count + TOKEN_UNIT / 2) / TOKEN_UNIT * TOKEN_UNIT
            }
        };
        Vec::from_iter(
            (0..count)
                .map(|index| edge(index)..edge(index + 1).min(tokens))
                .filter(|piece| !piece.is_empty()),
        )
    };
    if tokens * matrices.len() < cores * FEWEST_TOKENS {
        // The threads share each piece's weights.
        for piece in pieces(tokens.div_ceil(MOST_TOKENS)) {
            (0..matrices.len()).try_for_each(|group| problem.piece(piece.clone(), group))?;
        }
    } else {
        let fitting = PIECE_BYTES / (4 * (shape.cols() + shape.group_outputs()));
        let count = tokens.div_ceil(fitting.clamp(FEWEST_TOKENS, MOST_TOKENS));
        let pieces = pieces(count.next_multiple_of(cores.div_ceil(matrices.len())));
        let task =
            |at: usize| problem.piece(pieces[at / matrices.len()].clone(), at % matrices.len());
        threads::each_alone(pieces.len() * matrices.len(), task)
            .into_iter()
            .collect::<Result<()>>()?;
    }
    // SAFETY: the pieces and the groups cover the result.
    unsafe { result.set_len(tokens * shape.outputs) };
    Ok(result)
}

impl Problem<'_> {
    fn piece(&self, tokens: Range<usize>, group: usize) -> Result<()> {
        let Self { set, shape, x, .. } = *self;
        let (cols, rows, plane) = (shape.cols(), shape.group_outputs(), shape.positions());
        let mut scratch = Scratch::for_patches(tokens.len() * cols);
        let room = &mut scratch.floats()[..tokens.len() * cols];
        let to = Shared::new(room.as_mut_ptr());
        let patches = if self.is_planar {
            // SAFETY: the parts are inside x and the patches, and apart.
            self.in_parts(&tokens, cols, |channels, at, (image, position), count| unsafe {
                self.pixels(
                    channels.clone(),
                    (image, position..position + count),
                    to.at(at * cols + channels.start),
                )
            });
            &*room
        } else if shape.is_pointwise() {
            &x[tokens.start * cols..tokens.end * cols]
        } else {
            // SAFETY: x was checked, and the scratch space has room.
            unsafe {
                gather(
                    shape,
                    x,
                    group,
                    Positions { first: tokens.start, step: 1, count: tokens.len() },
                    to,
                )
            };
            &*room
        };
        let (matrix, bias) =
            (self.matrices[group], self.bias.map(|all| &all[group * rows..][..rows]));
        let y = match matrix.takes_columns() {
            true => transposed(
                &matrix.multiply(&transposed(patches, (tokens.len(), cols))?, bias)?,
                (rows, tokens.len()),
            )?,
            false => matrix.multiply(patches, bias)?,
        };
        assert!(y.len() == tokens.len() * rows);
        // SAFETY: the parts are inside y and the result, of which no other piece has these tokens of this group.
        self.in_parts(&tokens, rows, |channels, at, (image, position), count| unsafe {
            let to = self
                .y
                .at((image * shape.outputs + group * rows + channels.start) * plane + position);
            transpose(
                set,
                (y.as_ptr().add(at * rows + channels.start), rows),
                (count, channels.len()),
                (to, plane),
                false,
            )
        });
        Ok(())
    }

    /// Writes some channels of the patches at some positions of a planar image.
    unsafe fn pixels(
        &self,
        channels: Range<usize>,
        (image, positions): (usize, Range<usize>),
        to: *mut f32,
    ) {
        let (&Self { set, shape, .. }, count) = (self, positions.len());
        let (plane, [down, across], width) =
            (shape.pixels(), shape.convolution.stride, shape.output[1]);
        let from = self.x.as_ptr().wrapping_add((image * shape.channels + channels.start) * plane);
        if shape.is_pointwise() {
            // SAFETY: the caller's.
            return unsafe {
                transpose(
                    set,
                    (from.add(positions.start), plane),
                    (channels.len(), count),
                    (to, shape.channels),
                    true,
                )
            };
        }
        let mut scratch = Scratch::for_inputs(LANES * count);
        let kept = scratch.floats().as_mut_ptr();
        for first in (0..channels.len()).step_by(LANES) {
            let height = LANES.min(channels.len() - first);
            // SAFETY: the caller's, and the scratch space has room for sixteen channels.
            vectorized!(set, V => unsafe {
                for row in positions.start / width..positions.end.div_ceil(width) {
                    let own = (row * width).max(positions.start)..positions.end.min((row + 1) * width);
                    let pixel = row * down * shape.input[1] + (own.start - row * width) * across;
                    for channel in 0..height {
                        let to = kept.add(channel * count + own.start - positions.start);
                        let from = from.add((first + channel) * plane + pixel);
                        // The rows that are passed over hide the stream from the processor.
                        (0..=own.len() * across).step_by(LANES).for_each(|at| prefetch(from.wrapping_add(LANES * plane + at)));
                        copy_run::<V>((from, across), to, own.len());
                    }
                }
            });
            // SAFETY: as above.
            unsafe {
                transpose(
                    set,
                    (kept, count),
                    (height, count),
                    (to.add(first), shape.channels),
                    true,
                )
            }
        }
    }

    /// Calls `each`, on all cores, with some channels and some tokens of one image: their place among `tokens`, their
    /// image and first position, and their number.
    fn in_parts(
        &self,
        tokens: &Range<usize>,
        channels: usize,
        each: impl Fn(Range<usize>, usize, (usize, usize), usize) + Sync,
    ) {
        let (band, plane) = (
            LANES * threads::items_per_task(channels.div_ceil(LANES), 8 * tokens.len()),
            self.shape.positions(),
        );
        threads::run(channels.div_ceil(band), |task| {
            let mut token = tokens.start;
            while token < tokens.end {
                let count = (plane - token % plane).min(tokens.end - token);
                each(
                    task * band..channels.min((task + 1) * band),
                    token - tokens.start,
                    (token / plane, token % plane),
                    count,
                );
                token += count;
            }
        });
    }
}
