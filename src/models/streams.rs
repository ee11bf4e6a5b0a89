//! The calibration tokens on their way through a model that is pruned as they go.

use super::attention::Positions;
use super::bert::Text;
use super::config::Config;
use super::job::Job;
use super::sublayer::{Layer, Sublayer};
use super::{bert, llama};
use crate::cpu::Rule;
use crate::fit::{Statistics, Subject};
use crate::format::checkpoint::levels::Threshold;
use crate::nn::Linear;
use crate::ops::fused::Norm;
use crate::ops::selection::masked;
use crate::ops::storage::with_floats;
use crate::{Precision, SparseInputLinear, SparseLinear};
use candle_core::{D, DType, Module, Result, Tensor};
use candle_nn::VarBuilder;

/// How many tokens go through a layer together, unless one window has more.
const PIECE_TOKENS: usize = 1024;

/// The residual stream before the next sublayer, in pieces of `[windows, tokens, hidden]`.
pub struct Streams {
    pruned: Vec<Tensor>,
    /// That of the dense model, if layers are fitted to it.
    dense: Option<Vec<Tensor>>,
    positions: Vec<Positions>,
}

fn rows(x: &Tensor) -> Result<Tensor> {
    x.flatten_to(D::Minus2)
}

/// The magnitude up to which a share of a layer's inputs lies, judged by an even sample of each piece.
fn threshold(pieces: impl ExactSizeIterator<Item = Result<Tensor>>, share: f64) -> Result<f32> {
    const SAMPLE: usize = 1 << 22;
    let (mut sample, count) = (Vec::new(), pieces.len());
    for piece in pieces.filter(|_| share > 0.0) {
        let piece = rows(&piece?)?;
        let (width, stride) = (piece.dim(1)?, (piece.elem_count() * count).div_ceil(SAMPLE));
        with_floats(&piece, |values| {
            sample.extend(values.chunks(width).rev().step_by(stride).flatten());
            Ok(())
        })?;
    }
    Ok(crate::prune::threshold(sample, share)?)
}

/// What a layer with this threshold sees of x.
fn above(x: Tensor, threshold: f32, job: &Job) -> Result<Tensor> {
    if threshold > 0.0 {
        masked(&x, Rule::calibrated(threshold, job.skipped as f32))
    } else {
        Ok(x)
    }
}

impl Streams {
    /// No text is empty.
    pub fn embed(
        vb: &VarBuilder,
        config: &Config,
        texts: &[Vec<u32>],
        follows_dense: bool,
    ) -> Result<Self> {
        let mut pieces = Vec::new();
        if config.is_decoder() {
            let (table, rotary) =
                (llama::load_embedding(vb, &config.0)?, llama::rotary(&config.0, vb.device())?);
            for alike in texts.chunk_by(|a, b| a.len() == b.len()) {
                let tokens = alike[0].len();
                llama::check_context(&config.0, tokens)?;
                for piece in alike.chunks((PIECE_TOKENS / tokens).max(1)) {
                    let ids = Tensor::from_vec(piece.concat(), (piece.len(), tokens), vb.device())?;
                    pieces.push((
                        table.look_up(&ids)?,
                        Positions { rotation: Some(rotary.at(0..tokens)), ..Positions::default() },
                    ));
                }
            }
        } else {
            let tables = bert::Embeddings::load(vb, &config.0)?;
            let texts: Vec<_> = texts
                .iter()
                .map(|tokens| Text { tokens: tokens.clone(), types: Vec::new() })
                .collect();
            for piece in bert::in_batches(&texts, 2 * PIECE_TOKENS) {
                pieces.push((tables.look_up(piece)?, tables.positions(piece)?));
            }
        }
        let (pruned, positions): (Vec<_>, _) = pieces.into_iter().unzip();
        Ok(Self { dense: follows_dense.then(|| pruned.clone()), pruned, positions })
    }

    /// Prunes a dense sublayer's chosen layers, and moves the streams past it.
    pub fn prune_sublayer(&mut self, original: Sublayer, job: &mut Job) -> Result<()> {
        let mut sublayer = original.clone();
        self.prune_in_projections(
            &mut sublayer.in_projections.layers,
            |stream| original.input(stream),
            job,
        )?;
        let mix = |sublayer: &Sublayer, stream: &Tensor, piece: usize| {
            sublayer.mix(&sublayer.input(stream)?, &self.positions[piece], None)
        };
        let mixed = self
            .pruned
            .iter()
            .enumerate()
            .map(|(piece, stream)| mix(&sublayer, stream, piece))
            .collect::<Result<Vec<_>>>()?;
        let is_chosen = job.pending.contains_key(&sublayer.out_projection.name);
        let mut statistics = Statistics::default();
        let threshold =
            threshold(mixed.iter().cloned().map(Ok), if is_chosen { job.skipped } else { 0.0 })?;
        for (piece, mixed) in mixed.iter().enumerate() {
            let x = above(rows(mixed)?, threshold, job)?;
            if let Some(dense) = &mut self.dense {
                let sum = (original.out_projection.linear.forward(&mix(
                    &original,
                    &dense[piece],
                    piece,
                )?)? + &dense[piece])?;
                // The output projection aims at the dense stream, so that it also mends what earlier layers lost.
                let mut wanted = rows(&(&sum - &self.pruned[piece])?)?;
                if let Some(bias) = original.out_projection.linear.bias() {
                    wanted = wanted.broadcast_sub(bias)?;
                }
                // The next norm divides an error by its token's size, and a few tokens are huge.
                let importance = (rows(&sum)?.sqr()?.mean_keepdim(1)? + 1e-12)?.sqrt()?.recip()?;
                if is_chosen {
                    statistics.add_with_outputs(
                        &x.broadcast_mul(&importance)?,
                        &wanted.broadcast_mul(&importance)?,
                    )?;
                }
                if threshold > 0.0 {
                    let tokens = importance.sqr()?.sum_all()?.to_scalar::<f32>()?;
                    statistics.hold_rare_inputs(threshold, tokens.into());
                }
                dense[piece] = original.finish(sum)?;
            } else if is_chosen {
                statistics.add(&x, None)?;
                statistics.hold_rare_inputs(threshold, x.dim(0)? as f64);
            }
        }
        prune_layers(
            Vec::from_iter(is_chosen.then_some(&mut sublayer.out_projection)),
            (statistics, threshold),
            job,
        )?;
        for (stream, mixed) in self.pruned.iter_mut().zip(&mixed) {
            *stream =
                sublayer.finish((sublayer.out_projection.linear.forward(mixed)? + &*stream)?)?;
        }
        Ok(())
    }

    pub fn prune_head(&self, name: &str, norm: &Norm, weight: Tensor, job: &mut Job) -> Result<()> {
        let head = Layer { name: name.into(), linear: Linear::new(weight, None) };
        self.prune_in_projections(&mut [head], |stream| norm.of(stream, None), job)
    }

    /// For layers that all take `input` of the stream.
    fn prune_in_projections(
        &self,
        projections: &mut [Layer],
        input: impl Fn(&Tensor) -> Result<Tensor>,
        job: &mut Job,
    ) -> Result<()> {
        let chosen: Vec<_> =
            projections.iter_mut().filter(|layer| job.pending.contains_key(&layer.name)).collect();
        let mut statistics = Statistics::default();
        let threshold = threshold(
            self.pruned.iter().map(&input),
            if chosen.is_empty() { 0.0 } else { job.skipped },
        )?;
        for (piece, stream) in self.pruned.iter().enumerate().filter(|_| !chosen.is_empty()) {
            let x = above(rows(&input(stream)?)?, threshold, job)?;
            let dense =
                self.dense.as_ref().map(|dense| rows(&input(&dense[piece])?)).transpose()?;
            statistics.add(&x, dense.as_ref())?;
            statistics.hold_rare_inputs(threshold, x.dim(0)? as f64);
        }
        prune_layers(chosen, (statistics, threshold), job)
    }
}

/// Replaces dense layers that share an input by pruned ones, unless there are no samples.
fn prune_layers(
    layers: Vec<&mut Layer>,
    (statistics, threshold): (Statistics<Tensor>, f32),
    job: &mut Job,
) -> Result<()> {
    let mut subjects = Vec::new();
    for Layer { name, linear } in layers.iter().map(|layer| &**layer) {
        let (dtype, recipe) = job.pending[name];
        subjects.push(Subject {
            name,
            weight: linear.try_weight()?,
            float: dtype.try_into()?,
            recipe,
        });
    }
    let fitted = statistics.fit(job.method, &subjects)?;
    for (layer, (weight, error)) in layers.into_iter().zip(fitted) {
        let runnable =
            if weight.device().is_cpu() { weight.clone() } else { weight.to_dtype(DType::F32)? };
        let bias = layer.linear.bias().cloned();
        layer.linear = match threshold > 0.0 {
            true => SparseInputLinear::exact(
                &candle_nn::Linear::new(runnable.to_dtype(DType::F32)?.to_dense()?, bias),
                Threshold { magnitude: threshold, share: job.skipped as f32 }.into(),
            )?
            .into(),
            // A GPU would round these inputs and results to bf16.
            false if weight.device().is_cuda() => {
                SparseLinear::new(runnable.quantize(Precision::Exact)?, bias)?.into()
            }
            false => SparseLinear::new(runnable, bias)?.into(),
        };
        job.pending.remove(&layer.name);
        (job.sink)(&layer.name, weight, error, threshold)?;
    }
    Ok(())
}
