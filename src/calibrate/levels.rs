//! The levels that a layer's kept weights may take, as tensors for the methods to project on.

use crate::element::Float;
use crate::format::{Mask, Rounded, Scales};
use crate::ops::storage::with_floats;
use crate::precision::Bits;
use crate::prune::round::{fit_scales, round_to};
use candle_core::{Result, Tensor};
use std::sync::Arc;

pub struct Grid {
    pub bits: Bits,
    pub mask: Arc<Mask>,
    pub scales: Scales,
}

impl Grid {
    /// For the non-zeros of `weight`. `importance` is `[1, inputs]`: how much each column's error costs.
    pub fn fit(
        weight: &Tensor,
        values: (Bits, Float),
        importance: Option<&Tensor>,
    ) -> Result<Self> {
        let importance = importance.map(|row| row.flatten_all()?.to_vec1::<f32>()).transpose()?;
        with_floats(weight, |dense| {
            crate::prune::check_finite(dense, weight.dim(1)?, "the fitted weights")?;
            let mask = Mask::of(dense, weight.dims2()?, |&value| value != 0.0)?;
            let scales = fit_scales(dense, &mask, values, importance.as_deref());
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
    pub fn round(self, weight: &Tensor) -> Result<Rounded> {
        with_floats(weight, |dense| Ok(round_to(dense, self.mask, self.bits, self.scales)?))
    }
}
