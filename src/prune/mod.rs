//! From scores to masks, and random sparse matrices.

pub(crate) mod balance;
mod detect;
mod mask;
mod random;
pub(crate) mod round;
mod schedule;
mod select;
mod stats;

pub(crate) use detect::{detect_pattern, follows};
#[cfg(feature = "cuda")]
pub(crate) use mask::non_finite;
pub(crate) use mask::{Ranking, check_finite, mask};
pub(crate) use random::random_weights;
pub use schedule::CubicSchedule;
pub(crate) use select::threshold;
pub(crate) use select::{highest, key, mark_highest};
pub(crate) use stats::BlockCounter;
pub use stats::BlockStats;
