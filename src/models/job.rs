//! A pruning run, as its sublayers see it.

use crate::calibrate::Method;
use crate::{Pattern, SparseMatrix};
use candle_core::{DType, Result};
use std::collections::BTreeMap;

/// Takes each layer's name, its pruned weight and its error.
pub(super) type Sink<'a> = &'a mut dyn FnMut(&str, SparseMatrix, f64) -> Result<()>;

/// What the sublayers need to know of the job.
pub(super) struct Job<'a> {
    pub pattern: Pattern,
    pub method: Method,
    /// The chosen layers that are not yet pruned, with their dtypes.
    pub pending: BTreeMap<String, DType>,
    pub sink: Sink<'a>,
}
