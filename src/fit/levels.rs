//! The levels that a layer's kept weights may take, for the methods to project on.

use super::dense::{Dense, Fallible};
use crate::element::Float;
use crate::format::{Mask, Rounded, Scales};
use crate::precision::Bits;
use crate::prune::round::{fit_scales, round_to};
use std::sync::Arc;

pub struct Grid {
    pub bits: Bits,
    pub mask: Arc<Mask>,
    pub scales: Scales,
}

impl Grid {
    /// For the non-zeros of `weight`. `importance` is how much each column's error costs.
    pub fn fit<M: Dense>(
        weight: &M,
        values: (Bits, Float),
        importance: Option<&[f32]>,
    ) -> Fallible<M, Self> {
        weight.with_values(|dense| {
            crate::prune::check_finite(dense, weight.size().1, "the fitted weights")?;
            let mask = Mask::of(dense, weight.size(), |&value| value != 0.0)?;
            let scales = fit_scales(dense, &mask, values, importance);
            Ok(Self { bits: values.0, mask: mask.into(), scales })
        })
    }

    /// The distance between the levels of each weight, row-major. It is zero for those that are removed.
    pub fn steps(&self) -> Vec<f32> {
        let ((rows, cols), group) = (self.mask.dims(), self.scales.group);
        let mut steps = vec![0.0; rows * cols];
        for (row, (steps, scales)) in
            steps.chunks_mut(cols).zip(self.scales.values.chunks(cols.div_ceil(group))).enumerate()
        {
            self.mask.visit_row(row, |_, column| steps[column] = scales[column / group]);
        }
        steps
    }

    /// The nearest levels of a weight that is zero outside the mask.
    pub fn round<M: Dense>(self, weight: &M) -> Fallible<M, Rounded> {
        weight.with_values(|dense| Ok(round_to(dense, self.mask, self.bits, self.scales)?))
    }
}
