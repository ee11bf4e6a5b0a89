//! Applies a pattern to a matrix of scores.

use super::select::{highest, key, mark_highest};
use crate::error::{Error, Result};
use crate::format::first_non_finite;
use crate::pattern::{Contest, Pattern};
use rayon::prelude::*;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ranking {
    Magnitude,
    Signed,
}

impl Ranking {
    #[inline]
    fn score(self, value: f32) -> f64 {
        f64::from(if self == Self::Magnitude { value.abs() } else { value })
    }
}

/// One byte for each of the row-major `scores`, which are finite: 1 where the weight stays.
pub fn mask(scores: &[f32], dims: (usize, usize), ranking: Ranking, pattern: &Pattern) -> Vec<u8> {
    if scores.is_empty() {
        return Vec::new();
    }
    let matrix = Scores { values: scores, cols: dims.1, ranking };
    match pattern.contest(dims) {
        Contest::Weights => {
            highest(scores, pattern.kept(scores.len()), |value| key(ranking.score(value)))
        }
        Contest::Blocks(height, width) => matrix.keep_blocks(height, width, pattern),
        Contest::InsideTiles(height, width) => matrix.keep_inside_tiles(height, width, pattern),
    }
}

struct Scores<'a> {
    values: &'a [f32],
    cols: usize,
    ranking: Ranking,
}

impl Scores<'_> {
    fn keep_blocks(&self, height: usize, width: usize, pattern: &Pattern) -> Vec<u8> {
        let across = self.cols.div_ceil(width);
        let bands = self.values.par_chunks(height * self.cols);
        let mut means = vec![0f64; bands.len() * across];
        means.par_chunks_mut(across).zip(bands).for_each(|(means, band)| {
            for row in band.chunks(self.cols) {
                for (sum, piece) in means.iter_mut().zip(row.chunks(width)) {
                    piece.iter().for_each(|&value| *sum += self.ranking.score(value));
                }
            }
            for (sum, piece) in means.iter_mut().zip(band[..self.cols].chunks(width)) {
                *sum /= (piece.len() * (band.len() / self.cols)) as f64;
            }
        });
        let kept_blocks = highest(&means, pattern.kept(means.len()), key);
        let mut keep = vec![0; self.values.len()];
        keep.par_chunks_mut(self.cols).enumerate().for_each(|(row, keep)| {
            for (piece, &kept) in keep.chunks_mut(width).zip(&kept_blocks[row / height * across..])
            {
                piece.fill(kept);
            }
        });
        keep
    }

    fn keep_inside_tiles(&self, height: usize, width: usize, pattern: &Pattern) -> Vec<u8> {
        let mut keep = vec![0; self.values.len()];
        let band = height * self.cols;
        keep.par_chunks_mut(band).zip(self.values.par_chunks(band)).for_each(|(keep, band)| {
            let (mut keys, mut spare) = (Vec::new(), Vec::new());
            let (rows, mut quota) = (band.len() / self.cols, (0, 0));
            for left in (0..self.cols).step_by(width) {
                let right = self.cols.min(left + width);
                keys.clear();
                for row in 0..rows {
                    let piece = &band[row * self.cols..][left..right];
                    keys.extend(piece.iter().map(|&value| key(self.ranking.score(value))));
                }
                if quota.0 != keys.len() {
                    quota = (keys.len(), pattern.kept(keys.len()));
                }
                let (mut row_start, mut column) = (0, left);
                mark_highest(&keys, quota.1, &mut spare, |kept| {
                    keep[row_start + column] = kept.into();
                    column += 1;
                    if column == right {
                        (row_start, column) = (row_start + self.cols, left);
                    }
                });
            }
        });
        keep
    }
}

/// Refuses NaN and infinity among the row-major `values`, which an error calls `what`.
pub fn check_finite(values: &[f32], cols: usize, what: &str) -> Result<()> {
    first_non_finite(values).map_or(Ok(()), |at| Err(non_finite(what, values[at], at, cols)))
}

pub fn non_finite(what: &str, value: f32, at: usize, cols: usize) -> Error {
    let (row, column) = (at / cols, at % cols);
    Error::new(format!(
        "{what} hold {value} at row {row}, column {column}: expected finite numbers"
    ))
}
