//! Seeded random matrices that follow a pattern.

use super::mask::{Ranking, mask};
use crate::element::Float;
use crate::error::{Result, ensure, filled};
use crate::pattern::Pattern;
use rand::{Rng, SeedableRng, rngs::StdRng};
use rayon::prelude::*;
use std::ops::Range;

/// A dense row-major matrix with exactly the pattern's zeros. The rest is drawn evenly from the
/// non-zero numbers of `values` that the type can hold.
pub fn random_weights(
    (rows, cols): (usize, usize),
    pattern: &Pattern,
    values: Range<f64>,
    float: Float,
    seed: u64,
) -> Result<Vec<f32>> {
    let Range { start, end } = values;
    let fits = |bound: f64| float.round(bound as f32).is_finite();
    let name = float.name();
    ensure!(
        start < end && fits(start) && fits(end),
        "values {start}..{end}: expected a rising range that {name} can hold"
    );
    // A generator a row keeps the result independent of the number of threads.
    let generator = |row: usize, purpose: u64| {
        StdRng::from_seed(bytemuck::cast([seed, row as u64, purpose, 0].map(u64::to_le)))
    };
    let mut weights = filled(0f32, rows * cols)?;
    weights.par_chunks_mut(cols.max(1)).enumerate().for_each(|(row, scores)| {
        let mut generator = generator(row, 0);
        scores.fill_with(|| generator.random::<f32>() - 0.5);
    });
    let keep = mask(&weights, (rows, cols), Ranking::Signed, pattern);
    let rows = weights.par_chunks_mut(cols.max(1)).zip(keep.par_chunks(cols.max(1)));
    rows.enumerate().try_for_each(|(row, (weights, keep))| {
        let mut generator = generator(row, 1);
        for (weight, &kept) in weights.iter_mut().zip(keep) {
            *weight = 0.0;
            if kept == 1 {
                let draws = (0..100).map(|_| start + (end - start) * generator.random::<f64>());
                let usable = |value: &f32| *value != 0.0 && values.contains(&f64::from(*value));
                let drawn = draws.map(|value| float.round(value as f32)).find(usable);
                ensure!(drawn.is_some(), "values {start}..{end}: expected non-zero {name} numbers");
                *weight = drawn.unwrap_or_default();
            }
        }
        Ok(())
    })?;
    Ok(weights)
}
