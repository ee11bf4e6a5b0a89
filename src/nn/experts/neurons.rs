//! Which neurons a layer of experts skips.
//!
//! A neuron's score is |its router's weight × its activation| × its size, which is the root mean square of its product
//! with up, times the norm of its column of down. One threshold serves the layer, and a neuron's cutoff is that over
//! its size.

use super::{Expert, Experts};
use crate::error::{ensure, in_layer};
use crate::format::Order;
use crate::format::checkpoint::NEURON_CUTOFFS;
use crate::nn::layer::Layer;
use crate::nn::linear::Linear;
use crate::nn::load::{for_parts, with_tensors};
use crate::nn::loaded::Loaded;
use crate::nn::registry::{Served, start_of};
use crate::nn::request::Request;
use crate::ops::fused::activate;
use crate::ops::routes::Routes;
use crate::ops::storage::with_floats;
use candle_core::{DType, Device, Result, Tensor};
use candle_nn::VarBuilder;

/// More would cost time, and hardly move the threshold.
const MOST_TOKENS: usize = 4096;
const MOST_SCORES: usize = 1 << 22;
/// The weights of up count as much as so many tokens, which settles the sizes in an expert of few.
const PRIOR_TOKENS: f64 = 8.0;

/// The `[count, width]` cutoffs under a builder's prefix, unless it has none or serves its model dense.
pub(crate) fn stored_cutoffs(
    [count, width]: [usize; 2],
    vb: &VarBuilder,
) -> Result<Option<Tensor>> {
    let request = Request::about(vb);
    let read = with_tensors(&request, &for_parts(&request, vb), |source, start| {
        let name = format!("{start}{NEURON_CUTOFFS}");
        if !source.has(&name) || request.origin.as_ref().is_some_and(|origin| !origin.packs) {
            return Ok(None);
        }
        ensure!(
            request.origin.as_ref().is_none_or(|origin| origin.shard.is_none()),
            "it skips neurons, which a model on several ranks cannot: expected one without --skip-neurons"
        );
        let values = source.read(&name, safetensors::Dtype::F32)?.floats()?;
        ensure!(
            Some(values.len()) == count.checked_mul(width)
                && values.iter().all(|value| *value >= 0.0),
            "{} cutoffs of neurons: expected {count} x {width} numbers from 0",
            values.len()
        );
        Tensor::new(values, vb.device()).map(Some)
    });
    let cutoffs = read.map_err(in_layer(&vb.prefix()))?;
    if let Some(((registry, name), cutoffs)) = request.tracker.zip(cutoffs.clone()) {
        registry.set(format!("{}{NEURON_CUTOFFS}", start_of(&name)), Served::Tensor(cutoffs));
    }
    cutoffs.map(|own| own.reshape((count, width))).transpose()
}

/// How the gate, the up and the down of an expert lie if it skips neurons. A GPU has one kernel for the first two.
pub(super) fn orders(device: &Device) -> [Order; 3] {
    [if device.is_cuda() { Order::ByOutput } else { Order::Usual }, Order::ByOutput, Order::ByInput]
}

impl Expert {
    /// With those of its layers that are rounded, and not tracked, in the orders that skip neurons.
    fn reordered(&self) -> Result<Self> {
        let mut layers = Vec::new();
        for (at, layer) in self.layers().enumerate() {
            let matrix =
                layer.fixed().filter(|own| own.selection().is_none()).and_then(Layer::matrix);
            let levels = matrix.map(|own| own.to_rounded()).transpose()?.flatten();
            let is_both = at == 0 && self.readers.len() == 1;
            let Some((matrix, levels)) = matrix.zip(levels) else {
                layers.push(layer.clone());
                continue;
            };
            let (rows, cols) = levels.dims();
            let parts = match is_both {
                true => [0..rows / 2, rows / 2..rows]
                    .map(|own| levels.window(own, 0..cols))
                    .into_iter()
                    .collect(),
                false => Ok(Some(vec![levels])),
            };
            let place = (matrix.dtype(), matrix.device());
            let first = if at == self.readers.len() { 2 } else { at };
            match parts? {
                Some::<Vec<_>>(parts) => {
                    for (part, order) in parts.into_iter().zip(&orders(place.1)[first..]) {
                        let loaded = Loaded::Levels(part, layer.bias().cloned(), None);
                        layers.push(loaded.in_order(*order, place)?.packed_for(place.0, place.1)?);
                    }
                }
                None => layers.push(layer.clone()),
            }
        }
        let down: Linear = layers.remove(layers.len() - 1);
        Ok(Self { readers: layers, activation: self.activation, down })
    }

    /// Each neuron's size, `[1, width]`, from any products with up, and the mean square of each input.
    fn sizes(&self, ups: Option<&Tensor>, inputs: &Tensor) -> Result<Tensor> {
        let squares = |layer: &Linear| layer.try_weight()?.detach().to_dtype(DType::F32)?.sqr();
        let (of_down, last) =
            (squares(&self.down)?.sum_keepdim(0)?, squares(&self.readers[self.readers.len() - 1])?);
        let (rows, width) = (last.dim(0)?, of_down.dim(1)?);
        let prior = inputs.matmul(&last.narrow(0, rows - width, width)?.t()?)?;
        let of_up = match ups {
            Some(ups) => {
                let all = (ups.sqr()?.sum_keepdim(0)? + (prior * PRIOR_TOKENS)?)?;
                (all / (ups.dim(0)? as f64 + PRIOR_TOKENS))?
            }
            None => prior,
        };
        (of_up * of_down)?.sqrt()
    }
}

impl Experts {
    /// The layer, set to skip the least important `share` of the neurons that some sample tokens reach. After the gate's
    /// product, their rows of up and their columns of down are not read.
    ///
    /// That saves time on few tokens, where the weights are dense int8 or int4 and not tracked. Others give the same results.
    ///
    /// # Shapes
    /// The samples are as for [`forward`](Self::forward). Some thousands of tokens are enough.
    ///
    /// # Errors
    /// As for [`forward`](Self::forward), and if the share is not from 0 and below 1, or the samples are none or not finite.
    pub fn skip_neurons(
        &self,
        share: f64,
        x: &Tensor,
        chosen: &Tensor,
        weights: &Tensor,
    ) -> Result<Self> {
        let cutoffs = self.cutoffs_for(share, [x, chosen, weights])?;
        Self::new(
            self.all.iter().map(Expert::reordered).collect::<Result<_>>()?,
            self.hidden,
            Some(cutoffs),
        )
    }

    /// If it skips neurons: for each of `[count, width]`, the magnitude of its activation times its router's weight, up to
    /// which it is skipped. [`put_neuron_cutoffs`](crate::io::CheckpointWriter::put_neuron_cutoffs) stores them.
    pub fn neuron_cutoffs(&self) -> Option<&Tensor> {
        self.cutoffs.as_ref()
    }

    pub(crate) fn cutoffs_for(&self, share: f64, samples: [&Tensor; 3]) -> Result<Tensor> {
        ensure!(
            (0.0..1.0).contains(&share),
            "a share of {share} of the neurons to skip: expected one from 0, and below 1"
        );
        self.check(samples)?;
        ensure!(
            samples[1].elem_count() > 0,
            "0 sample tokens: expected at least 1 to skip neurons by"
        );
        let tokens = samples[0].dim(0)?;
        let taken = |all: &Tensor| {
            let places = (0..tokens as u32).rev().step_by(tokens.div_ceil(MOST_TOKENS));
            all.detach().contiguous()?.index_select(&Tensor::from_iter(places, all.device())?, 0)
        };
        let (x, routes) = (taken(samples[0])?, Routes::of(&taken(samples[1])?, self.count())?);
        let weights = taken(samples[2])?.to_dtype(DType::F32)?.reshape(((), 1))?;
        let inputs = x.to_dtype(DType::F32)?.sqr()?.mean_keepdim(0)?;
        let (mut all_sizes, mut scores) = (Vec::new(), Vec::new());
        for (index, expert) in self.all.iter().enumerate() {
            let Some((_, pairs)) = routes.groups.iter().find(|group| group.0 == index) else {
                all_sizes.push(expert.sizes(None, &inputs)?);
                continue;
            };
            let [gates, ups] = expert
                .read(&routes.tokens_of(&x, pairs)?)?
                .map(|own| own.detach().to_dtype(DType::F32));
            let sizes = expert.sizes(Some(&ups?), &inputs)?;
            let own = weights.index_select(&Tensor::new(&pairs[..], x.device())?, 0)?;
            let scored = activate(expert.activation, &gates?, None)?
                .broadcast_mul(&own)?
                .broadcast_mul(&sizes)?;
            with_floats(&scored, |scored| {
                crate::prune::check_finite(
                    scored,
                    sizes.elem_count(),
                    "the neurons of the samples",
                )?;
                // An odd step does not keep to the same few neurons.
                let step = (weights.elem_count() * sizes.elem_count()).div_ceil(MOST_SCORES) | 1;
                scores.extend(scored.iter().step_by(step));
                Ok(())
            })?;
            all_sizes.push(sizes);
        }
        let (threshold, sizes) =
            (crate::prune::threshold(scores, share)?, Tensor::cat(&all_sizes, 0)?);
        let cutoffs = with_floats(&sizes, |sizes| {
            Ok(Vec::from_iter(sizes.iter().map(|size| (threshold / size).min(f32::MAX))))
        })?;
        Tensor::from_vec(cutoffs, sizes.shape(), x.device())
    }
}
