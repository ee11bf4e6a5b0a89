//! How long a recovery runs, and how.

use std::path::PathBuf;
use std::time::Duration;

/// The settings of [`TrackedLayers::recover`](crate::TrackedLayers::recover).
#[derive(Debug, Clone)]
pub struct Recovery {
    pub(crate) budget: Budget,
    /// How far a step moves a weight at most, as a share of its layer's root mean square.
    pub(crate) rate: f64,
    pub(super) moves_mask: bool,
    pub(super) on_logits: bool,
    pub(super) state_file: Option<PathBuf>,
}

/// When a recovery ends.
#[derive(Debug, Clone, Copy, Hash)]
pub enum Budget {
    /// After so many batches.
    Steps(usize),
    /// After this long, over all its runs.
    Time(Duration),
}

impl Recovery {
    fn new(budget: Budget) -> Self {
        Self { budget, rate: 0.003, moves_mask: true, on_logits: false, state_file: None }
    }

    /// For so many batches. On the CPU, the same batches give the same weights.
    pub fn for_steps(steps: usize) -> Self {
        Self::new(Budget::Steps(steps))
    }

    /// For as many batches as fit in this time.
    pub fn for_time(time: Duration) -> Self {
        Self::new(Budget::Time(time))
    }

    /// Keeps each removed weight removed. Otherwise the mask moves within its pattern.
    pub fn with_fixed_mask(self) -> Self {
        Self { moves_mask: false, ..self }
    }

    /// Takes the last dimension of the outputs as logits, and compares their likelihoods. Otherwise it is a vector,
    /// and the loss its squared distance from the teacher's, relative to that one's length.
    pub fn on_logits(self) -> Self {
        Self { on_logits: true, ..self }
    }

    /// Saves the state in this file as it goes, and goes on from it if it is there. A finished recovery removes it.
    pub fn with_state_file(self, path: impl Into<PathBuf>) -> Self {
        Self { state_file: Some(path.into()), ..self }
    }
}
