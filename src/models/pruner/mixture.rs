//! Fits the experts of one mixture, each to the tokens that its router sends it.

use super::job::Job;
use crate::SparseMatrix;
use crate::error::{fail, in_layer};
use crate::fit::{Method, Recipe, Statistics, Subject, column_sizes};
use crate::format::Rounded;
use crate::lock::locked;
use crate::models::parts::mixture::Mixture;
use crate::nn::experts::{Expert, Storage};
use crate::nn::{Experts, Linear};
use crate::ops::routes::Routes;
use crate::prune::balance::Balance;
use candle_core::{DType, Result, Tensor};

/// An expert's fit is held to its weights as if so many tokens more had come for each of its inputs, each with that
/// input alone. That keeps an expert of few tokens from fitting them and nothing else.
const PRIOR_TOKENS_AN_INPUT: f64 = 0.1;

/// The calibration, as a mixture gets it.
pub struct Routed {
    /// `[tokens, hidden]`.
    x: Tensor,
    /// `[pairs, 1]`.
    weights: Tensor,
    routes: Routes,
}

impl Routed {
    pub fn new(mixture: &Mixture, x: Tensor, logits: &Tensor) -> Result<Self> {
        let (chosen, weights) = mixture.route(logits)?;
        let routes = Routes::of(&chosen, mixture.experts.count())?;
        Ok(Self { x, weights: weights.reshape(((), 1))?, routes })
    }

    /// An expert's tokens and their weights, if it has any.
    fn of(&self, expert: usize) -> Result<Option<(Tensor, Tensor)>> {
        let Some((_, pairs)) = self.routes.groups.iter().find(|group| group.0 == expert) else {
            return Ok(None);
        };
        let weights = self.weights.index_select(&Tensor::new(&pairs[..], self.x.device())?, 0)?;
        Ok(Some((self.routes.tokens_of(&self.x, pairs)?, weights)))
    }
}

/// A layer of the checkpoint that is to be compressed, with the matrices of it that are fitted so far.
struct Target {
    name: String,
    dtype: DType,
    recipe: Recipe,
    fitted: Vec<(SparseMatrix, f64)>,
}

/// The name of the layer that holds an expert's gate (0), up (1) or down (2).
fn layer_of(mixture: &Mixture, expert: usize, which: usize) -> String {
    match mixture.storage {
        Storage::Apart(names) => format!("{}.{expert}.{}", mixture.name, names[which]),
        Storage::Stacked(names) => {
            format!("{}.{}", mixture.name, names[which / 2].trim_end_matches(".weight"))
        }
    }
}

/// Compresses the pending layers of a dense mixture, and gives the mixture that results.
pub fn fit(original: &Mixture, routed: Option<&Routed>, job: &mut Job) -> Result<Mixture> {
    let (mut targets, mut fitted) = (Vec::<Target>::new(), Vec::new());
    let is_stacked = matches!(original.storage, Storage::Stacked(_));
    // A stack has one scale for each input. Its gates and ups do share their inputs, and its downs do not.
    let mut of_readers = None;
    for (index, dense) in original.experts.all.iter().enumerate() {
        let places = [0, 1, 2].map(|which| {
            let name = layer_of(original, index, which);
            if let Some((dtype, recipe)) = job.pending.remove(&name) {
                targets.push(Target { name: name.clone(), dtype, recipe, fitted: Vec::new() });
            }
            targets.iter().position(|target| target.name == name)
        });
        let mut expert = dense.clone();
        if places.iter().all(Option::is_none) {
            fitted.push(expert);
            continue;
        }
        let samples = routed
            .filter(|_| job.method != Method::Magnitude)
            .map(|own| own.of(index))
            .transpose()?;
        if let Some(own) = &samples {
            let tokens = own.as_ref().map_or(0, |own| own.0.dims()[0]);
            if tokens < dense.readers[0].try_weight()?.dim(1)? {
                locked(job.findings)
                    .rare_experts
                    .push((format!("{}.{index}", original.name), tokens));
            }
        }
        let samples = samples.flatten();
        if let Some(first) = places[0].or(places[1]) {
            let mut statistics = weighted(samples.as_ref().map(|(x, weights)| (x, None, weights)))?;
            if is_stacked && of_readers.is_none() {
                let x = routed.filter(|_| job.method != Method::Magnitude).map(|own| &own.x);
                of_readers = Some(shared_balance(original, x, &targets[first])?);
            }
            statistics.balance = of_readers.clone();
            let layers = places.iter().zip(&mut expert.readers);
            settle(&statistics, job.method, layers.collect(), &mut targets)?;
        }
        if places[2].is_some() {
            let neurons = |own: &Expert| samples.as_ref().map(|(x, _)| own.neurons(x)).transpose();
            let wanted = if job.method == Method::Refit { neurons(dense)? } else { None };
            let (given, weights) = (neurons(&expert)?, samples.as_ref().map(|own| &own.1));
            let mut statistics = weighted(
                given.as_ref().zip(weights).map(|(x, weights)| (x, wanted.as_ref(), weights)),
            )?;
            statistics.balance = is_stacked.then_some(Balance::Given(None));
            settle(&statistics, job.method, vec![(&places[2], &mut expert.down)], &mut targets)?;
        }
        fitted.push(expert);
        if !is_stacked {
            hand_over(&mut targets, job)?;
        }
    }
    hand_over(&mut targets, job)?;
    Ok(Mixture {
        experts: Experts::new(fitted, original.experts.hidden, None)?,
        ..original.clone()
    })
}

/// Of a layer's inputs, those of the dense model if they differ, and the tokens' weights. Without any, a fit goes by
/// magnitude.
fn weighted(samples: Option<(&Tensor, Option<&Tensor>, &Tensor)>) -> Result<Statistics<Tensor>> {
    let mut statistics = Statistics::default();
    let Some((x, dense, weights)) = samples else { return Ok(statistics) };
    let (x, dense) =
        (x.broadcast_mul(weights)?, dense.map(|dense| dense.broadcast_mul(weights)).transpose()?);
    statistics.add(&x, dense.as_ref())?;
    let of_token = x.sqr()?.sum(1)?.mean_all()?.to_scalar::<f32>()?;
    statistics.hold(PRIOR_TOKENS_AN_INPUT * f64::from(of_token));
    Ok(statistics)
}

/// For the gates and ups of all experts, on all tokens.
fn shared_balance(mixture: &Mixture, x: Option<&Tensor>, target: &Target) -> Result<Balance> {
    let Some(bits) = target.recipe.bits else { return Ok(Balance::Given(None)) };
    let readers = mixture.experts.all.iter().flat_map(|expert| &expert.readers);
    let weights = readers.map(Linear::try_weight).collect::<Result<Vec<_>>>()?;
    let norms = x.map(|x| x.sqr()?.mean(0)?.sqrt()?.to_vec1::<f32>()).transpose()?;
    let sizes = column_sizes(&weights).map_err(in_layer(&target.name))?;
    Ok(Balance::Given(sizes.input_scales(norms.as_deref(), (bits, target.dtype.try_into()?))))
}

/// Fits and replaces those of some layers that have a target.
fn settle(
    statistics: &Statistics<Tensor>,
    method: Method,
    layers: Vec<(&Option<usize>, &mut Linear)>,
    targets: &mut [Target],
) -> Result<()> {
    let layers =
        Vec::from_iter(layers.into_iter().filter_map(|(place, layer)| Some(((*place)?, layer))));
    let subject = |(place, layer): &(usize, &mut Linear)| {
        let Target { name, dtype, recipe, .. } = &targets[*place];
        Ok(Subject {
            name,
            weight: layer.try_weight()?,
            float: (*dtype).try_into()?,
            recipe: *recipe,
        })
    };
    let fitted =
        statistics.fit(method, &layers.iter().map(subject).collect::<Result<Vec<_>>>()?)?;
    for ((place, layer), (weight, error)) in layers.into_iter().zip(fitted) {
        *layer = super::job::in_f32(&weight, None)?;
        targets[place].fitted.push((weight, error));
    }
    Ok(())
}

fn hand_over(targets: &mut Vec<Target>, job: &mut Job) -> Result<()> {
    for Target { name, fitted, .. } in targets.drain(..) {
        let (parts, errors): (Vec<_>, Vec<_>) = fitted.into_iter().unzip();
        let error =
            (errors.iter().map(|error| error * error).sum::<f64>() / errors.len() as f64).sqrt();
        (job.sink)(&name, stacked(&parts).map_err(in_layer(&name))?, error, 0.0)?;
    }
    Ok(())
}

/// The rows of matrices that have one precision, and one scale for each input.
fn stacked(parts: &[SparseMatrix]) -> Result<SparseMatrix> {
    if let [only] = parts {
        return Ok(only.clone());
    }
    let levels = parts.iter().map(SparseMatrix::to_rounded).collect::<Result<Option<Vec<_>>>>()?;
    let Some(levels) = levels else {
        let dense = parts.iter().map(SparseMatrix::to_dense).collect::<Result<Vec<_>>>()?;
        return SparseMatrix::from_dense(&Tensor::cat(&dense, 0)?);
    };
    // An expert with many zeros of its own has wider groups.
    let group = levels.iter().map(|own| own.scales().group).min().unwrap_or(1);
    let levels = Vec::from_iter(levels.into_iter().map(|own| own.in_groups(group)));
    match Rounded::stacked(&Vec::from_iter(&levels))? {
        Some(whole) => SparseMatrix::from_rounded(&whole, parts[0].dtype(), parts[0].device()),
        None => fail!("experts that were rounded differently: expected one stack"),
    }
}
