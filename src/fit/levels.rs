//! The levels that a layer's kept weights may take, for the methods to project on.

use super::dense::{Dense, Fallible};
use crate::element::Float;
use crate::format::{InputScales, Mask, Rounded, Scales};
use crate::precision::Bits;
use crate::prune::balance::ColumnSizes;
use crate::prune::round::{fit_scales, round_to};
use std::sync::Arc;

pub struct Grid {
    pub bits: Bits,
    pub mask: Arc<Mask>,
    pub scales: Scales,
}

/// Of some weights that share their inputs, which are at least one.
pub fn column_sizes<'a, M: Dense>(
    weights: impl IntoIterator<Item = &'a M>,
) -> Fallible<M, ColumnSizes> {
    let mut weights = weights.into_iter().peekable();
    let mut sizes = ColumnSizes::new(weights.peek().map_or(0, |first| first.size().1));
    for weight in weights {
        weight.with_values(|values| {
            crate::prune::check_finite(values, weight.size().1, "the fitted weights")?;
            sizes.add(values);
            Ok(())
        })?;
    }
    Ok(sizes)
}

impl Grid {
    /// For the non-zeros of a finite `weight`. `importance` is how much each column's error costs.
    pub fn fit<M: Dense>(
        weight: &M,
        values: (Bits, Float),
        inputs: Option<InputScales>,
        importance: Option<&[f32]>,
    ) -> Fallible<M, Self> {
        weight.with_values(|dense| {
            let mask = Mask::of(dense, weight.size(), |&value| value != 0.0)?;
            let scales = fit_scales(dense, &mask, values, inputs, importance);
            Ok(Self { bits: values.0, mask: mask.into(), scales })
        })
    }

    /// The distance between the levels of each weight, row-major. It is zero for those that are removed.
    pub fn steps(&self) -> Vec<f32> {
        let (rows, cols) = self.mask.dims();
        let (mut steps, mut of_row) = (vec![0.0; rows * cols], vec![0.0; cols]);
        for (row, steps) in steps.chunks_mut(cols).enumerate() {
            self.scales.steps(row, &mut of_row);
            self.mask.visit_row(row, |_, column| steps[column] = of_row[column]);
        }
        steps
    }

    /// The nearest levels of a weight that is zero outside the mask.
    pub fn round<M: Dense>(self, weight: &M) -> Fallible<M, Rounded> {
        weight.with_values(|dense| Ok(round_to(dense, self.mask, self.bits, self.scales)?))
    }
}
