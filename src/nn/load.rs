//! The constructors of the one-import swap: from a builder and its request to a layer.

use super::linear::Linear;
use super::loaded::Loaded;
use super::registry::{LayerForm, Served};
use super::request::{Origin, Request, requesting};
use crate::error::{ensure, in_layer};
use crate::format::checkpoint::levels::Threshold;
use crate::format::checkpoint::{Form, Tensors, check_version_tensor};
use crate::io::tensors::BuilderTensors;
use candle_core::Result;
use candle_nn::{Embedding, VarBuilder};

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
    joined(in_dim, &[(out_dim, vb)], bias).map(|mut layers| layers.remove(0))
}

/// Loads a table of `count` vectors, as `candle_nn::embedding` does. One that the checkpoint holds compressed, as
/// `prune --values` leaves a model's words, is expanded.
///
/// # Errors
/// As [`linear_b`].
pub fn embedding(count: usize, size: usize, vb: VarBuilder) -> Result<Embedding> {
    let request = Request::about(&vb);
    if !is_packed(form_of(&request, &vb)?.as_ref(), &request) {
        return candle_nn::embedding(count, size, vb);
    }
    let table =
        load([count, size], false, &request, &vb)?.packed(&vb)?.try_weight()?.contiguous()?;
    if let Some((registry, name)) = &request.tracker {
        registry.set(format!("{}weight", start_of(name)), Served::Tensor(table.clone()));
    }
    Ok(Embedding::new(table, size))
}

/// Loads layers that share their input. Quantised ones of one kind become one, which has all their outputs.
pub(crate) fn joined(
    in_dim: usize,
    layers: &[(usize, VarBuilder)],
    bias: bool,
) -> Result<Vec<Linear>> {
    let requests = Vec::from_iter(layers.iter().map(|(_, vb)| Request::of(vb)));
    let each = || layers.iter().zip(&requests);
    let loaded = each().map(|((out_dim, vb), request)| load([*out_dim, in_dim], bias, request, vb));
    let mut loaded = loaded.collect::<Result<Vec<_>>>()?;
    Loaded::round_together(&mut loaded).map_err(in_layer(&layers[0].1.prefix()))?;
    if layers.len() > 1
        && requests.iter().all(|request| request.tracker.is_none())
        && let Some(whole) = Loaded::stacked(&loaded)?
    {
        loaded = vec![whole];
    }
    let finish = |(layer, ((out_dim, vb), request)): (Loaded, (&(usize, VarBuilder), _))| {
        register(layer.packed(vb)?, (*out_dim, in_dim), request, vb)
    };
    loaded.into_iter().zip(each()).map(finish).collect()
}

/// The layer that the model is to hold: the same one or, if the builder is tracked, a handle on it.
pub(crate) fn register(
    layer: Linear,
    dims: (usize, usize),
    request: &Request,
    vb: &VarBuilder,
) -> Result<Linear> {
    let Some((registry, name)) = &request.tracker else { return Ok(layer) };
    let form = LayerForm {
        dims,
        has_bias: layer.bias().is_some(),
        dtype: vb.dtype(),
        device: vb.device().clone(),
    };
    let stored =
        request.origin.as_ref().and_then(|origin| origin.checkpoint.files().pattern(&origin.layer));
    registry.add(name, layer, form, request.pattern.or(stored))
}

/// A builder for a layer's parts, which a registry does not count among the model's other tensors.
fn for_parts<'a>(request: &Request, vb: &VarBuilder<'a>) -> VarBuilder<'a> {
    let Some((registry, name)) = request.tracker.clone() else { return vb.clone() };
    let (own, tracked) = (start_of(&vb.prefix()), start_of(&name));
    let uncount = move |name: &str, _: &_| {
        name.strip_prefix(&own)
            .into_iter()
            .for_each(|part| registry.uncount(&format!("{tracked}{part}")))
    };
    requesting(vb.clone(), |_, _| {}, uncount)
}

pub(crate) fn load(
    dims: [usize; 2],
    bias: bool,
    request: &Request,
    vb: &VarBuilder,
) -> Result<Loaded> {
    let (prefix, vb) = (vb.prefix(), &for_parts(request, vb));
    let stored = match &request.origin {
        Some(origin @ Origin { shard: Some(shard), .. }) => {
            super::shard::load(origin, *shard, (dims, bias), request.pattern, vb)
        }
        Some(Origin { packs: false, .. }) => {
            candle_nn::linear_b(dims[1], dims[0], bias, vb.clone())
                .map(|layer| (Loaded::Ready(layer.into()), None))
        }
        Some(origin) => as_stored(origin.checkpoint.files(), &origin.layer, dims, bias, vb),
        None => as_stored(&BuilderTensors::new(vb), &prefix, dims, bias, vb),
    };
    let requested = |(layer, threshold): (Loaded, _)| {
        layer.requested(threshold, request, (vb.dtype(), vb.device()))
    };
    stored.and_then(requested).map_err(in_layer(&prefix))
}

/// How the builder's own weight is stored, if it is.
pub(crate) fn form_of(request: &Request, vb: &VarBuilder) -> Result<Option<Form>> {
    match &request.origin {
        Some(origin) => origin.checkpoint.form(&format!("{}weight", start_of(&origin.layer))),
        None => {
            Ok(Form::of(&BuilderTensors::new(vb), &format!("{}weight", start_of(&vb.prefix())))?)
        }
    }
}

/// Whether the weight is compressed, and to be loaded so.
pub(crate) fn is_packed(form: Option<&Form>, request: &Request) -> bool {
    form.is_some_and(|form| !form.is_plain())
        && request.origin.as_ref().is_none_or(|origin| origin.packs)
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
    Ok((Loaded::of(weight, bias, (dtype, device))?, threshold))
}
