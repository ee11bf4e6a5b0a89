//! SparseGPT (Frantar and Alistarh, 2023). The products between panels of columns run on the
//! weights' device, and the short sweep inside a panel on the host.

use super::algebra::{inverse_root, total};
use super::dense::{Dense, Fallible, Unary};
use super::levels::Grid;
use crate::pattern::{Contest, Pattern};
use crate::precision::Bits;
use crate::prune::round::level;
use crate::prune::{self, Ranking};
use rayon::prelude::*;

const PANEL: usize = 128;
/// Of the Gram matrix's mean diagonal, which is one.
const DAMPING: f64 = 0.01;

/// When a weight's fate is settled.
enum Choice {
    /// As its panel begins, against the panel's other weights.
    ByPanel,
    /// As its tile of this height and width begins.
    ByTile(usize, usize),
    /// Beforehand, where competitors lie in different panels: one byte a weight.
    Fixed(Vec<u8>),
    /// Each moves to the nearest multiple of its step, which is zero for those that go.
    Levels(Vec<f32>, Bits),
}

pub fn prune<'a, M: Dense>(
    gram: &M,
    weights: impl Iterator<Item = &'a M>,
    pattern: &Pattern,
) -> Fallible<M, Vec<M>> {
    let root = inverse_root(gram, DAMPING)?;
    weights.map(|weight| prune_one(weight, &root, pattern)).collect()
}

/// A second sweep from the dense weights, which pushes on both the removals of the first and the rounding.
pub fn round<'a, M: Dense>(
    gram: &M,
    weights: impl Iterator<Item = &'a M>,
    grids: &[Grid],
) -> Fallible<M, Vec<M>> {
    // The damping is even over the balanced inputs, so that a few loud ones do not set it for all.
    let size = gram.size().0;
    let scales = grids[0].scales.inputs.as_deref().map_or(vec![1.0; size], Vec::from);
    let scales = gram.beside(scales, (1, size))?;
    let balanced = gram.times(&scales)?.times(&scales.transposed()?)?;
    let mean = total(&balanced.diagonal()?)? / size as f64;
    let (root, unused) = (inverse_root(&balanced, DAMPING * mean)?.times(&scales)?, Pattern::DENSE);
    weights
        .zip(grids)
        .map(|(weight, grid)| {
            sweep(weight, &root, (Choice::Levels(grid.steps(), grid.bits), PANEL), &unused)
        })
        .collect()
}

fn prune_one<M: Dense>(weight: &M, root: &M, pattern: &Pattern) -> Fallible<M> {
    let choice = match pattern.contest(weight.size()) {
        Contest::Weights => (Choice::ByPanel, PANEL),
        Contest::InsideTiles(height, width) if width <= PANEL => {
            (Choice::ByTile(height, width), PANEL / width * width)
        }
        _ => {
            let costs =
                weight.mapped(Unary::Square)?.over(&root.mapped(Unary::Square)?.sums(0)?)?;
            let keep = costs.mask(Ranking::Signed, pattern)?;
            (
                Choice::Fixed(
                    keep.with_values(|keep| Ok(keep.iter().map(|&kept| kept as u8).collect()))?,
                ),
                PANEL,
            )
        }
    };
    sweep(weight, root, choice, pattern)
}

fn sweep<M: Dense>(
    weight: &M,
    root: &M,
    (choice, panel_width): (Choice, usize),
    pattern: &Pattern,
) -> Fallible<M> {
    let (rows, cols) = weight.size();
    // Transposed, so that the finished columns' errors are one contiguous piece.
    let (mut errors, mut finished) = (weight.zeros_beside((cols, rows))?, Vec::new());
    for left in (0..cols).step_by(panel_width) {
        let width = panel_width.min(cols - left);
        let columns = || left..left + width;
        let mut values = weight.part(0..rows, columns())?;
        let original = values.listed()?;
        if left > 0 {
            let earlier = errors.part(0..left, 0..rows)?.transposed()?;
            values = values.minus(&earlier.product(&root.part(0..left, columns())?)?)?;
        }
        let (mut values, mut pushed) = (values.listed()?, vec![0.0; rows * width]);
        let root = root.part(columns(), columns())?.listed()?;
        let panel = Panel { root: &root, original: &original, width, left, cols };
        panel.sweep(&mut values, &mut pushed, &choice, pattern);
        errors.set_rows(left, &weight.beside(pushed, (rows, width))?.transposed()?)?;
        finished.push(weight.beside(values, (rows, width))?);
    }
    M::joined(&finished, 1)
}

struct Panel<'a> {
    /// The root's `[width, width]` block on the diagonal.
    root: &'a [f32],
    /// The weights before any error was pushed into them. Those that were zero stay so.
    original: &'a [f32],
    width: usize,
    left: usize,
    cols: usize,
}

impl Panel<'_> {
    /// `values` and `errors` are `[rows, width]`.
    fn sweep(&self, values: &mut [f32], errors: &mut [f32], choice: &Choice, pattern: &Pattern) {
        let (width, rows) = (self.width, values.len() / self.width);
        let mut by_rows = |values: &mut [f32], keep: &[u8], stride: usize| {
            let rows = values
                .par_chunks_mut(width)
                .zip(errors.par_chunks_mut(width))
                .zip(keep.par_chunks(stride));
            rows.enumerate().for_each(|(index, ((row, errors), keep))| {
                self.remove((index, row), errors, 0, &keep[..width])
            });
        };
        match *choice {
            Choice::Fixed(ref keep) => by_rows(values, &keep[self.left..], self.cols),
            Choice::Levels(ref steps, bits) => {
                let rows = values.par_chunks_mut(width).zip(errors.par_chunks_mut(width));
                rows.zip(steps.par_chunks(self.cols)).for_each(|((row, errors), steps)| {
                    for (column, &step) in steps[self.left..][..width].iter().enumerate() {
                        errors[column] =
                            self.settle(row, column, level(row[column], step, bits) * step);
                    }
                });
            }
            Choice::ByPanel => {
                let count =
                    pattern.kept(rows * (self.left + width)) - pattern.kept(rows * self.left);
                let keep = prune::highest(&self.costs((0, values), 0..width), count, |cost| {
                    prune::key(cost.into())
                });
                by_rows(values, &keep, width);
            }
            Choice::ByTile(height, across) => {
                let bands = values
                    .par_chunks_mut(height * width)
                    .zip(errors.par_chunks_mut(height * width));
                bands.enumerate().for_each(|(index, (band, errors))| {
                    self.sweep_tiles((index * height, band), errors, across, pattern)
                });
            }
        }
    }

    fn sweep_tiles(
        &self,
        (top, band): (usize, &mut [f32]),
        errors: &mut [f32],
        across: usize,
        pattern: &Pattern,
    ) {
        let (mut keep, mut spare) = (Vec::new(), Vec::new());
        for first in (0..self.width).step_by(across) {
            let columns = first..self.width.min(first + across);
            let keys: Vec<u64> = self
                .costs((top, band), columns.clone())
                .into_iter()
                .map(|cost| prune::key(cost.into()))
                .collect();
            keep.clear();
            prune::mark_highest(&keys, pattern.kept(keys.len()), &mut spare, |kept| {
                keep.push(u8::from(kept))
            });
            let rows = band.chunks_mut(self.width).zip(errors.chunks_mut(self.width));
            rows.zip(keep.chunks(columns.len())).zip(top..).for_each(
                |(((row, errors), keep), index)| self.remove((index, row), errors, first, keep),
            );
        }
    }

    /// The root of what removing each weight of some columns would add to the squared error.
    fn costs(&self, (top, values): (usize, &[f32]), columns: std::ops::Range<usize>) -> Vec<f32> {
        let cost = |index: usize, row: &[f32], column: usize| match self.was_removed(index, column)
        {
            true => 0.0,
            false => (row[column] / self.root[column * (self.width + 1)]).abs(),
        };
        let rows = values.chunks(self.width).zip(top..);
        rows.flat_map(|(row, index)| columns.clone().map(move |column| cost(index, row, column)))
            .collect()
    }

    fn was_removed(&self, row: usize, column: usize) -> bool {
        self.original[row * self.width + column] == 0.0
    }

    /// Removes a row's weights from column `first` on where `keep` is zero, and mends the later ones.
    fn remove(
        &self,
        (index, row): (usize, &mut [f32]),
        errors: &mut [f32],
        first: usize,
        keep: &[u8],
    ) {
        for (column, _) in (first..)
            .zip(keep)
            .filter(|&(column, &kept)| kept == 0 || self.was_removed(index, column))
        {
            errors[column] = self.settle(row, column, 0.0);
        }
    }

    /// Gives a weight its final value, mends the later ones of the panel, and returns the error.
    fn settle(&self, row: &mut [f32], column: usize, value: f32) -> f32 {
        let root = &self.root[column * self.width..][column..self.width];
        let error = (row[column] - value) / root[0];
        row[column..].iter_mut().zip(root).for_each(|(value, root)| *value -= error * root);
        row[column] = value;
        error
    }
}
