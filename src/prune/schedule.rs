//! Sparsity that rises as training goes on.

use crate::error::{Result, ensure};
use std::ops::Range;

/// Prunes quickly at first, while there is much to spare, and ever more slowly towards the end.
///
/// ```
/// let schedule = candle_sparse::CubicSchedule::new(0.0..0.8, 100..300)?;
/// assert_eq!([50, 300, 999].map(|step| schedule.sparsity_at(step)), [0.0, 0.8, 0.8]);
/// assert!((schedule.sparsity_at(200) - 0.7).abs() < 1e-12);
/// # Ok::<(), candle_sparse::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
pub struct CubicSchedule {
    sparsity: Range<f64>,
    steps: Range<usize>,
}

impl CubicSchedule {
    /// Goes from the first sparsity at the first step to the second at the second.
    ///
    /// # Errors
    /// If either range falls, or a sparsity is not between 0 and 1.
    pub fn new(sparsity: Range<f64>, steps: Range<usize>) -> Result<Self> {
        let rises = 0.0 <= sparsity.start && sparsity.start <= sparsity.end && sparsity.end <= 1.0;
        ensure!(rises, "sparsity {sparsity:?}: expected a rising range within 0 to 1");
        ensure!(steps.start <= steps.end, "steps {steps:?}: expected a rising range");
        Ok(Self { sparsity, steps })
    }

    /// The sparsity for a step, which stays level before the schedule starts and after it ends.
    pub fn sparsity_at(&self, step: usize) -> f64 {
        let Range { start: first, end: last } = self.sparsity;
        match step {
            _ if step >= self.steps.end => last,
            _ if step <= self.steps.start => first,
            _ => {
                last - (last - first)
                    * ((self.steps.end - step) as f64 / self.steps.len() as f64).powi(3)
            }
        }
    }
}
