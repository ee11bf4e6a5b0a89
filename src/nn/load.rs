//! The constructors of the one-import swap: from a builder and its request to a layer.

use super::request::{Origin, Request};
use super::{Linear, SparseInputLinear, SparseLinear};
use crate::error::{ensure, fail, in_layer};
use crate::format::checkpoint::levels::Threshold;
use crate::format::checkpoint::{Form, Tensors, Values, check_version_tensor};
use crate::io::tensors::BuilderTensors;
use candle_core::Result;
use candle_nn::VarBuilder;

/// Loads a layer with a bias, as `candle_nn::linear` does. See [`linear_b`].
pub fn linear(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(in_dim, out_dim, true, vb)
}

/// Loads a layer without a bias, as `candle_nn::linear_no_bias` does. See [`linear_b`].
pub fn linear_no_bias(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(in_dim, out_dim, false, vb)
}

/// Loads a layer, as `candle_nn::linear_b` does. It is sparse if [`pruned`](crate::pruned) names it,
/// or if the checkpoint holds it compressed, in which case no dense copy is made.
///
/// # Errors
/// If a tensor is missing or has another shape, the weights cannot be pruned, or the checkpoint is of
/// a newer version or of a quantised format that `docs/formats.md` does not list. The message names
/// the layer.
pub fn linear_b(in_dim: usize, out_dim: usize, bias: bool, vb: VarBuilder) -> Result<Linear> {
    let (request, prefix) = (Request::of(&vb), vb.prefix());
    let dims = [out_dim, in_dim];
    let stored = match &request.origin {
        Some(Origin { packs: false, .. }) => {
            candle_nn::linear_b(in_dim, out_dim, bias, vb).map(|layer| (layer.into(), None))
        }
        Some(origin) => as_stored(origin.checkpoint.files(), &origin.layer, dims, bias, &vb),
        None => as_stored(&BuilderTensors::new(&vb), &prefix, dims, bias, &vb),
    };
    stored
        .and_then(|(layer, threshold)| as_requested(layer, threshold, &request))
        .map_err(in_layer(&prefix))
}

/// The start of the names of a layer's tensors.
pub(crate) fn start_of(layer: &str) -> String {
    if layer.is_empty() { String::new() } else { format!("{layer}.") }
}

fn as_stored(
    source: &dyn Tensors,
    layer: &str,
    dims: [usize; 2],
    has_bias: bool,
    vb: &VarBuilder,
) -> Result<(Linear, Option<Threshold>)> {
    check_version_tensor(source)?;
    let (start, dtype, device) = (start_of(layer), vb.dtype(), vb.device());
    let threshold = Threshold::read(source, &start)?;
    // What Candle's builders hold as it is comes from them, since it may be a variable.
    let form = |part: &str| {
        let form = Form::of(source, &format!("{start}{part}"));
        form.map(|form| form.filter(|form| !form.is_plain() || !source.hides_types()))
    };
    let Some(weight) = form("weight")?.map(|form| form.read(source)).transpose()? else {
        return Ok((
            candle_nn::linear_b(dims[1], dims[0], has_bias, vb.clone())?.into(),
            threshold,
        ));
    };
    ensure!(weight.shape == dims, "a stored weight of shape {:?}: expected {dims:?}", weight.shape);
    let load_bias = || {
        let Some(form) = form("bias")? else { return vb.get(dims[0], "bias") };
        let bias = form.read(source)?;
        ensure!(
            bias.shape == dims[..1],
            "a bias of shape {:?}: expected [{}]",
            bias.shape,
            dims[0]
        );
        bias.into_tensor(dtype, device)
    };
    let bias = has_bias.then(load_bias).transpose()?;
    let layer = match &weight.values {
        Values::Dense(raw) if !raw.is_mostly_pruned() => {
            Linear::new(weight.into_tensor(dtype, device)?, bias)
        }
        _ => SparseLinear::new(weight.into_matrix(dtype, device)?, bias)?.into(),
    };
    Ok((layer, threshold))
}

pub(crate) fn as_requested(
    layer: Linear,
    threshold: Option<Threshold>,
    request: &Request,
) -> Result<Linear> {
    if request.changes_nothing() && threshold.is_none() {
        return Ok(layer);
    }
    let dense = layer.to_dense()?;
    let changed = match (request.pattern, request.input_ratio, threshold) {
        (Some(pattern), None, None) => SparseLinear::prune(&dense, &pattern)?.into(),
        (None, Some(ratio), _) => SparseInputLinear::keep_ratio(&dense, ratio)?.into(),
        (None, None, Some(threshold)) => {
            SparseInputLinear::above(&dense, threshold.magnitude)?.into()
        }
        _ => fail!("both sparse weights and sparse inputs: expected one"),
    };
    Linear::training(changed, &dense, request.pattern)
}
