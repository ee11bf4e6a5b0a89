//! The constructors of the one-import swap: from a builder and its request to a layer.

use super::request::{Origin, Request};
use super::sparse_input::Selection;
use super::{Linear, SparseInputLinear, SparseLinear};
use crate::error::{ensure, in_layer};
use crate::format::Rounded;
use crate::format::checkpoint::levels::Threshold;
use crate::format::checkpoint::{Form, Tensors, Values, check_version_tensor};
use crate::io::tensors::BuilderTensors;
use crate::ops::mask::{check_matrix, mask};
use crate::ops::storage::upload;
use crate::prune::Ranking;
use crate::{Precision, SparseMatrix};
use candle_core::{DType, Device, Result, Tensor};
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
        Some(Origin { packs: false, .. }) => candle_nn::linear_b(in_dim, out_dim, bias, vb.clone())
            .map(|layer| (Stored::Ready(layer.into()), None)),
        Some(origin) => as_stored(origin.checkpoint.files(), &origin.layer, dims, bias, &vb),
        None => as_stored(&BuilderTensors::new(&vb), &prefix, dims, bias, &vb),
    };
    stored
        .and_then(|(layer, threshold)| {
            as_requested(layer, threshold, &request, (vb.dtype(), vb.device()))
        })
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
) -> Result<(Stored, Option<Threshold>)> {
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
            Stored::Ready(candle_nn::linear_b(dims[1], dims[0], has_bias, vb.clone())?.into()),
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
    let layer = match weight.values {
        Values::Rounded(levels, _) => return Ok((Stored::Levels(levels, bias), threshold)),
        Values::Dense(ref raw) if !raw.is_mostly_pruned() => {
            Linear::new(weight.into_tensor(dtype, device)?, bias)
        }
        _ => SparseLinear::new(weight.into_matrix(dtype, device)?, bias)?.into(),
    };
    Ok((Stored::Ready(layer), threshold))
}

/// A layer's weight on its way from a file to a device.
pub(crate) enum Stored {
    Ready(Linear),
    /// Not yet packed, since the layout depends on whether it skips inputs.
    Levels(Rounded, Option<Tensor>),
}

pub(crate) fn as_requested(
    stored: Stored,
    threshold: Option<Threshold>,
    request: &Request,
    (dtype, device): (DType, &Device),
) -> Result<Linear> {
    let bits = request.precision.map(Precision::bits).transpose()?;
    let selection = |inputs| match request.input_ratio {
        Some(ratio) => Selection::by_ratio(inputs, ratio).map(Some),
        None => Ok(threshold.map(Selection::from)),
    };
    let pack = |levels: Rounded, bias: Option<Tensor>, dtype| -> Result<Linear> {
        Ok(match selection(levels.dims().1)? {
            Some(selection) => {
                SparseInputLinear::narrow(levels, bias.as_ref(), selection, (dtype, device))?.into()
            }
            None => {
                SparseLinear::new(SparseMatrix::from_rounded(&levels, dtype, device)?, bias)?.into()
            }
        })
    };
    let (dense, bits) = match stored {
        Stored::Ready(layer) if request.changes_nothing() && threshold.is_none() => {
            return Ok(layer);
        }
        Stored::Ready(layer) => (layer.to_dense()?, bits.flatten()),
        Stored::Levels(levels, bias) => {
            let bits = bits.unwrap_or(Some(levels.bits()));
            if request.pattern.is_none() && bits == Some(levels.bits()) {
                return pack(levels, bias, dtype);
            }
            (
                candle_nn::Linear::new(
                    upload(levels.to_dense(), levels.dims(), dtype, device)?,
                    bias,
                ),
                bits,
            )
        }
    };
    let (weight, selection) = (dense.weight(), selection(dense.weight().dim(1)?)?);
    // The pattern `0` removes nothing.
    let pattern = request.pattern.filter(|pattern| selection.is_none() || pattern.sparsity() > 0.0);
    ensure!(
        pattern.is_none() || selection.is_none(),
        "both sparse weights and sparse inputs: expected one"
    );
    if let Some(bits) = bits {
        ensure!(
            !weight.track_op(),
            "a variable to round to {}, which would cut its gradient: expected a constant weight",
            Precision::from(bits)
        );
        check_matrix("weights", weight)?;
        let kept = |pattern| {
            weight * mask(weight, Ranking::Magnitude, &pattern)?.to_dtype(weight.dtype())?
        };
        let levels = crate::ops::round(&pattern.map_or(Ok(weight.clone()), kept)?, None, bits)?;
        return pack(levels, dense.bias().cloned(), weight.dtype());
    }
    let changed = match (pattern, selection) {
        (Some(pattern), _) => SparseLinear::prune(&dense, &pattern)?.into(),
        (None, Some(selection)) => SparseInputLinear::exact(&dense, selection)?.into(),
        (None, None) => SparseLinear::from_linear(&dense)?.into(),
    };
    Linear::training(changed, &dense, pattern)
}
