//! The constructors of the one-import swap: from a builder and its request to a layer.

use super::loaded::Loaded;
use super::request::{Origin, Request, reading_parts};
use super::{Linear, SparseLinear};
use crate::error::{ensure, in_layer};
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
    let request = Request::of(&vb);
    request.entered(
        load([out_dim, in_dim], bias, &request, &vb)?.packed(&vb)?,
        (out_dim, in_dim),
        &vb,
    )
}

/// Loads layers that share their input. Narrow ones of one kind become one, which has all their outputs.
pub(crate) fn joined(
    in_dim: usize,
    layers: &[(usize, VarBuilder)],
    bias: bool,
) -> Result<Vec<Linear>> {
    if layers.iter().any(|(_, vb)| Request::of(vb).tracker.is_some()) {
        return layers
            .iter()
            .map(|(out_dim, vb)| linear_b(in_dim, *out_dim, bias, vb.clone()))
            .collect();
    }
    let each =
        layers.iter().map(|(out_dim, vb)| load([*out_dim, in_dim], bias, &Request::of(vb), vb));
    let mut all = each.collect::<Result<Vec<_>>>()?;
    if let Some(whole) = Loaded::stacked(&all)? {
        all = vec![whole];
    }
    all.into_iter().zip(layers).map(|(layer, (_, vb))| layer.packed(vb)).collect()
}

pub(crate) fn load(
    dims: [usize; 2],
    bias: bool,
    request: &Request,
    vb: &VarBuilder,
) -> Result<Loaded> {
    let prefix = vb.prefix();
    let stored = reading_parts(|| match &request.origin {
        Some(origin @ Origin { shard: Some(shard), .. }) => {
            super::shard::load(origin, *shard, (dims, bias), request.pattern, vb)
        }
        Some(Origin { packs: false, .. }) => {
            candle_nn::linear_b(dims[1], dims[0], bias, vb.clone())
                .map(|layer| (Loaded::Ready(layer.into()), None))
        }
        Some(origin) => as_stored(origin.checkpoint.files(), &origin.layer, dims, bias, vb),
        None => as_stored(&BuilderTensors::new(vb), &prefix, dims, bias, vb),
    });
    stored
        .and_then(|(layer, threshold)| {
            layer.requested(threshold, request, (vb.dtype(), vb.device()))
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
) -> Result<(Loaded, Option<Threshold>)> {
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
            Loaded::Ready(candle_nn::linear_b(dims[1], dims[0], has_bias, vb.clone())?.into()),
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
        Values::Rounded(levels, _) => return Ok((Loaded::Levels(levels, bias, None), threshold)),
        Values::Dense(ref raw) if !raw.is_mostly_pruned() => {
            Linear::new(weight.into_tensor(dtype, device)?, bias)
        }
        _ => SparseLinear::new(weight.into_matrix(dtype, device)?, bias)?.into(),
    };
    Ok((Loaded::Ready(layer), threshold))
}
