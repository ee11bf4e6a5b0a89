//! One gated expert, whose matrices are packed.

use super::rowwise::{Curve, Rows, activate};
use super::{Matrix, Rule};
use crate::error::Result;

/// A matrix, and which of its inputs stay if it skips some. It takes tokens as rows.
pub type Layer<'a> = (&'a Matrix, Option<Rule>);

pub struct Expert<'a> {
    /// Without an `up` of its own, it has the outputs of both.
    pub gate: Layer<'a>,
    pub up: Option<Layer<'a>>,
    pub down: Layer<'a>,
    pub curve: Curve,
    /// For each neuron, the weighted activation up to which it is skipped.
    pub cutoffs: Option<&'a [f32]>,
}

impl Expert<'_> {
    /// `[tokens][hidden]` gives the same. The router's weights only choose the neurons, and do not scale the result.
    pub fn apply(&self, x: &[f32], weights: &[f32]) -> Result<Vec<f32>> {
        let (first, count) = (self.gate.0.multiply_by(self.gate.1, x, None)?, weights.len());
        let stride = first.len() / count;
        let width = if self.up.is_some() { stride } else { stride / 2 };
        let gates = Rows { values: &first, count, width, stride };
        let joined_ups = self.up.is_none().then(|| Rows { values: &first[width..], ..gates });
        let mut neurons =
            activate(self.curve, gates, joined_ups.filter(|_| self.cutoffs.is_none()))?;
        if let Some(cutoffs) = self.cutoffs {
            for (token, (neurons, weight)) in neurons.chunks_mut(width).zip(weights).enumerate() {
                for (neuron, &cutoff) in neurons.iter_mut().zip(cutoffs) {
                    *neuron = if (*neuron * weight).abs() <= cutoff { 0.0 } else { *neuron };
                }
                if let Some(ups) = joined_ups {
                    neurons.iter_mut().zip(ups.row(token)).for_each(|(neuron, up)| *neuron *= up);
                }
            }
        }
        if let Some((up, rule)) = self.up {
            up.scale_by_product(rule, x, &mut neurons)?;
        }
        self.down.0.multiply_by(self.down.1, &neurons, None)
    }
}
