//! A pruning run, as its sublayers see it.

use crate::SparseMatrix;
use crate::fit::{Method, Recipe};
use candle_core::{DType, Result};
use std::collections::BTreeMap;

/// Takes each layer's name, its pruned weight, its error, and the threshold of its inputs.
pub(super) type Sink<'a> = &'a mut dyn FnMut(&str, SparseMatrix, f64, f32) -> Result<()>;

/// What the sublayers need to know of the job.
pub(super) struct Job<'a> {
    /// The share of each layer's inputs that it is to skip.
    pub skipped: f64,
    pub method: Method,
    /// The chosen layers that are not yet pruned, with their dtypes and recipes.
    pub pending: BTreeMap<String, (DType, Recipe)>,
    pub sink: Sink<'a>,
}
