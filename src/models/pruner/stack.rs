//! The experts of a mixture, stacked into one tensor.

use crate::error::fail;
use crate::io::StoredLayer;
use crate::{Pattern, SparseMatrix};
use candle_core::{Result, Tensor};
use serde_json::Value;

/// Whether each expert lies as `[inputs, outputs]`, by which of its sides is the model's width.
fn is_transposed(layer: &StoredLayer, config: &Value) -> Option<bool> {
    const ALWAYS: [&str; 3] = ["gpt_oss", "llama4", "aria"];
    let family = config["model_type"].as_str().unwrap_or("");
    let width = config["hidden_size"].as_u64().or(config["text_config"]["hidden_size"].as_u64())?;
    let last = layer.name().rsplit('.').next()?;
    let writes = ["down", "output", "w2", "fc2"].iter().any(|part| last.contains(part));
    match [1, 2].map(|axis| layer.shape[axis] as u64 == width) {
        [true, true] => Some(ALWAYS.iter().any(|start| family.starts_with(start))),
        [false, false] => None,
        [is_first, _] => Some(is_first != writes),
    }
}

/// Prunes each expert by itself, and gives all their rows as they are stored.
pub(super) fn prune(
    stack: &Tensor,
    layer: &StoredLayer,
    pattern: &Pattern,
    config: &Value,
) -> Result<SparseMatrix> {
    let is_transposed = match is_transposed(layer, config) {
        Some(known) => known,
        None if Pattern::unstructured(pattern.sparsity())? == *pattern => false,
        None => fail!(
            "experts of shape {:?}, of which no side is config.json's hidden_size: expected an unstructured pattern, which needs no side",
            layer.shape
        ),
    };
    let upright = |matrix: Tensor| if is_transposed { matrix.t() } else { Ok(matrix) };
    let expert =
        |index| upright(SparseMatrix::prune(&upright(stack.get(index)?)?, pattern)?.to_dense()?);
    SparseMatrix::from_dense(&Tensor::cat(
        &(0..stack.dim(0)?).map(expert).collect::<Result<Vec<_>>>()?,
        0,
    )?)
}
