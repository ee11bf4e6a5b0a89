//! A packed matrix as a convolution: pieces of patches go through its own kernels while they are in the cache.
//!
//! ```text
//! x  -- gather or transpose -->  [tokens of a piece][patch]  -- product -->  [tokens][outputs]  -- transpose -->  planes
//! ```

use super::patches::gather;
use crate::cpu::Matrix;
use crate::cpu::panels::Scratch;
use crate::cpu::simd::{InstructionSet, LANES};
use crate::cpu::threads::{self, Shared};
use crate::cpu::transpose::{transpose, transposed};
use crate::error::{Result, reserved};
use crate::format::{ConvShape, Positions};
use crate::lock::locked;
use std::ops::Range;
use std::sync::Mutex;

/// A piece's patches and results, which stay in the second cache.
const PIECE_BYTES: usize = 512 << 10;
/// Fewer do not outweigh the reading and the unpacking of the weights.
const FEWEST_TOKENS: usize = 192;
const MOST_TOKENS: usize = 480;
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

/// `x` has its channels last, or is planar if the convolution is pointwise.
pub fn convolve_packed(
    shape: &ConvShape,
    (x, is_planar): (&[f32], bool),
    matrices: &[&Matrix],
    bias: Option<&[f32]>,
) -> Result<Vec<f32>> {
    assert!(
        x.len() == shape.images * shape.pixels() * shape.channels
            && (!is_planar || shape.is_pointwise())
    );
    assert!(matrices.len() == shape.convolution.groups);
    let (set, tokens, cores) = (InstructionSet::current(), shape.tokens(), threads::count());
    let mut result = reserved::<f32>(tokens * shape.outputs)?;
    let problem =
        Problem { set, shape, x, is_planar, matrices, bias, y: Shared::new(result.as_mut_ptr()) };
    let pieces = |count: usize| {
        let size = tokens.div_ceil(count).next_multiple_of(TOKEN_UNIT);
        Vec::from_iter((0..tokens).step_by(size).map(|first| first..tokens.min(first + size)))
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
        let outcome = Mutex::new(Ok(()));
        threads::run(pieces.len() * matrices.len(), |task| {
            let (piece, group) = (pieces[task / matrices.len()].clone(), task % matrices.len());
            if let Err(error) = set.scope(|| threads::alone(|| problem.piece(piece, group))) {
                *locked(&outcome) = Err(error);
            }
        });
        locked(&outcome).clone()?;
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
                let from = x.as_ptr().add((image * cols + channels.start) * plane + position);
                transpose(
                    set,
                    (from, plane),
                    (channels.len(), count),
                    (to.at(at * cols + channels.start), cols),
                    true,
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
