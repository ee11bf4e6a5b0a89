//! The constructors: from a builder and its request to a layer.

use super::linear::Linear;
use super::loaded::Loaded;
use super::registry::{BiasOrigin, LayerForm, Served, start_of};
use super::request::{Origin, Request, requesting};
use crate::error::{ensure, in_layer};
use crate::format::checkpoint::levels::Threshold;
use crate::format::checkpoint::{Form, TIED, Tensors, check_version_tensor};
use crate::io::tensors::BuilderTensors;
use candle_core::Result;
use candle_nn::{Embedding, Init, VarBuilder};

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
    layer(&[out_dim, in_dim], bias, &vb)
}

/// Loads a linear layer or a convolution, whose dense weight has this shape.
pub(super) fn layer(shape: &[usize], bias: bool, vb: &VarBuilder) -> Result<Linear> {
    let request = Request::of(vb);
    // Where the layer's weight is an embedding too, a changed layer is stored beside that.
    let (tied, mut own) = (vb.pp(TIED), request.clone());
    own.origin
        .iter_mut()
        .for_each(|origin| origin.layer = format!("{}{TIED}", start_of(&origin.layer)));
    own.tracker.iter_mut().for_each(|(_, name)| *name = format!("{}{TIED}", start_of(name)));
    let loaded = match form_of(&own, &tied).map_err(in_layer(&vb.prefix()))? {
        Some(_) => load(shape, bias, &own, &tied),
        None => load(shape, bias, &request, vb),
    };
    register(loaded?.packed(vb)?, shape, &request, vb)
}

/// The tensors that Candle's constructor would take, with its initial values for those that are new.
pub(super) fn dense(shape: &[usize], has_bias: bool, vb: &VarBuilder) -> Result<candle_nn::Linear> {
    let weight = vb.get_with_hints(shape, "weight", candle_nn::init::DEFAULT_KAIMING_NORMAL)?;
    let bound = 1.0 / (shape[1] as f64).sqrt();
    let bias = has_bias
        .then(|| vb.get_with_hints(shape[0], "bias", Init::Uniform { lo: -bound, up: bound }));
    Ok(candle_nn::Linear::new(weight, bias.transpose()?))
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
        load(&[count, size], false, &request, &vb)?.packed(&vb)?.try_weight()?.contiguous()?;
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
    let loaded =
        each().map(|((out_dim, vb), request)| load(&[*out_dim, in_dim], bias, request, vb));
    join(loaded.collect::<Result<_>>()?, in_dim, layers, &requests)
}

/// The rest of `joined`, for layers that are loaded as their requests ask.
pub(super) fn join(
    mut loaded: Vec<Loaded>,
    in_dim: usize,
    layers: &[(usize, VarBuilder)],
    requests: &[Request],
) -> Result<Vec<Linear>> {
    Loaded::round_together(&mut loaded).map_err(in_layer(&layers[0].1.prefix()))?;
    if layers.len() > 1
        && requests.iter().all(|request| request.tracker.is_none())
        && let Some(whole) = Loaded::stacked(&loaded)?
    {
        loaded = vec![whole];
    }
    let finish = |(layer, ((out_dim, vb), request)): (Loaded, (&(usize, VarBuilder), _))| {
        register(layer.packed(vb)?, &[*out_dim, in_dim], request, vb)
    };
    loaded.into_iter().zip(layers.iter().zip(requests)).map(finish).collect()
}

/// The layer that the model is to hold: the same one or, if the builder is tracked, a handle on it.
pub(crate) fn register(
    layer: Linear,
    shape: &[usize],
    request: &Request,
    vb: &VarBuilder,
) -> Result<Linear> {
    let Some((registry, name)) = &request.tracker else { return Ok(layer) };
    let bias = layer.bias().map(|_| BiasOrigin::Named(format!("{}bias", start_of(name))));
    let form = LayerForm { bias, ..LayerForm::new(name, shape, (vb.dtype(), vb.device())) };
    registry.add(
        name,
        layer,
        form,
        request.pattern.or(request.origin.as_ref().and_then(Origin::pattern)),
    )
}

/// A builder for a layer's parts, which a registry does not count among the model's other tensors. What is noted of
/// them for `Linear::new` goes with it.
pub(super) fn for_parts<'a>(request: &Request, vb: &VarBuilder<'a>) -> VarBuilder<'a> {
    let (own, tracker) = (start_of(&vb.prefix()), request.tracker.clone());
    let uncount = move |name: &str, _: &_| {
        if let Some(((registry, layer), part)) = tracker.as_ref().zip(name.strip_prefix(&own)) {
            registry.uncount(&format!("{}{part}", start_of(layer)))
        }
    };
    requesting(vb.clone(), |_, _| {}, uncount)
}

pub(crate) fn load(
    shape: &[usize],
    bias: bool,
    request: &Request,
    vb: &VarBuilder,
) -> Result<Loaded> {
    let (prefix, vb) = (vb.prefix(), &for_parts(request, vb));
    let stored = match &request.origin {
        Some(origin @ Origin { shard: Some(shard), .. }) => super::shard::load(
            origin,
            *shard,
            (crate::format::matrix_dims(shape).into(), bias),
            request.pattern,
            vb,
        ),
        Some(Origin { packs: false, .. }) => {
            dense(shape, bias, vb).map(|layer| (Loaded::Ready(layer.into()), None))
        }
        _ => with_tensors(request, vb, |source, start| as_stored(source, start, shape, bias, vb)),
    };
    let requested = |(layer, threshold): (Loaded, _)| {
        layer.requested(threshold, request, shape, (vb.dtype(), vb.device()))
    };
    stored.and_then(requested).map_err(in_layer(&prefix))
}

/// Lends the tensors behind a builder, and the start of its own names among them.
pub(super) fn with_tensors<R>(
    request: &Request,
    vb: &VarBuilder,
    using: impl FnOnce(&dyn Tensors, &str) -> Result<R>,
) -> Result<R> {
    match &request.origin {
        Some(origin) => using(origin.checkpoint.files(), &start_of(&origin.layer)),
        None => using(&BuilderTensors::new(vb), &start_of(&vb.prefix())),
    }
}

/// How the builder's own weight is stored, if it is.
pub(crate) fn form_of(request: &Request, vb: &VarBuilder) -> Result<Option<Form>> {
    with_tensors(request, vb, |source, start| Ok(Form::of(source, &format!("{start}weight"))?))
}

/// Whether the weight is compressed, and to be loaded so.
pub(crate) fn is_packed(form: Option<&Form>, request: &Request) -> bool {
    form.is_some_and(|form| !form.is_plain())
        && request.origin.as_ref().is_none_or(|origin| origin.packs)
}

fn as_stored(
    source: &dyn Tensors,
    start: &str,
    dims: &[usize],
    has_bias: bool,
    vb: &VarBuilder,
) -> Result<(Loaded, Option<Threshold>)> {
    check_version_tensor(source)?;
    let (dtype, device) = (vb.dtype(), vb.device());
    let threshold = Threshold::read(source, start)?;
    // What Candle's builders hold as it is comes from them, since it may be a variable.
    let form = |part: &str| {
        let form = Form::of(source, &format!("{start}{part}"));
        form.map(|form| form.filter(|form| !form.is_plain() || !source.hides_types()))
    };
    let Some(weight) = form("weight")?.map(|form| form.read(source)).transpose()? else {
        return Ok((Loaded::Ready(dense(dims, has_bias, vb)?.into()), threshold));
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
