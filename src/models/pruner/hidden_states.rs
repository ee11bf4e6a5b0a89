//! The calibration tokens on their way through a model, whose sublayers the engine compresses one at a time.

use super::job::Job;
use super::mixture::{self, Routed};
use super::neurons;
use super::spread::{Costs, MEASURED};
use crate::cpu::Rule;
use crate::fit::{Group, Method, Passes, Place, Version, Watches};
use crate::models::parts::attention::Positions;
use crate::models::parts::embeddings::{Embeddings, Text, in_batches};
use crate::models::parts::mixture::Mixture;
use crate::models::parts::sublayer::{Layer, Mixer, Sublayer};
use crate::ops::selection::masked;
use crate::ops::{
    dense::as_rows,
    fused::Norm,
    storage::{bytes_of, with_floats},
};
use candle_core::{Result, Tensor};

/// How many tokens go through a layer together, unless one text has more.
const PIECE_TOKENS: usize = 1024;

/// The residual stream before the next sublayer, in pieces of `[texts, tokens, hidden]`.
#[derive(Default, Clone)]
pub struct HiddenStates {
    pruned: Vec<Tensor>,
    /// That of the dense model, if layers are fitted to it.
    dense: Vec<Tensor>,
    positions: Vec<Positions>,
}

impl HiddenStates {
    /// No text is empty.
    pub fn embed(embeddings: &Embeddings, texts: &[Text], method: Method) -> Result<Self> {
        let pieces = in_batches(texts, PIECE_TOKENS).map(|piece| embeddings.look_up(piece));
        let (pruned, positions): (Vec<_>, _) = pieces.collect::<Result<_>>()?;
        let dense = if method == Method::Refit { pruned.clone() } else { Vec::new() };
        Ok(Self { pruned, dense, positions })
    }

    fn group(&self, members: std::ops::Range<usize>, place: Place) -> Option<Group> {
        let (calls, bytes) = (self.pruned.len(), self.dense.iter().map(bytes_of).sum());
        (!members.is_empty()).then(|| Group { members: members.collect(), calls, bytes, place })
    }

    /// Shows `input` of each piece to the layers that read the stream, if the engine watches them.
    fn show(
        &self,
        version: Version,
        watches: Watches<Tensor>,
        input: impl Fn(&Tensor) -> Result<Tensor>,
    ) -> Result<()> {
        let Some(watch) = watches(0) else { return Ok(()) };
        let streams = if version == Version::Original { &self.dense } else { &self.pruned };
        streams.iter().try_for_each(|stream| watch(&as_rows(&input(stream)?)?, None))
    }

    /// What the output projection takes for one piece.
    fn mix(&self, sublayer: &Sublayer, (piece, stream): (usize, &Tensor)) -> Result<Tensor> {
        sublayer.mix(&sublayer.input(stream)?, &self.positions[piece], None)
    }

    fn pruned_mixes(&self, sublayer: &Sublayer) -> Result<Vec<Tensor>> {
        self.pruned.iter().enumerate().map(|piece| self.mix(sublayer, piece)).collect()
    }

    /// What a sublayer's projections take, `[all tokens, hidden]`.
    fn inputs(&self, sublayer: &Sublayer) -> Result<Tensor> {
        let inputs = self.pruned.iter().map(|stream| as_rows(&sublayer.input(stream)?));
        Tensor::cat(&inputs.collect::<Result<Vec<_>>>()?, 0)
    }

    /// Where a sublayer's router sends the tokens, if there are any.
    fn routed(&self, sublayer: &Sublayer, mixture: &Mixture) -> Result<Option<Routed>> {
        if self.pruned.is_empty() {
            return Ok(None);
        }
        let x = self.inputs(sublayer)?;
        let logits = sublayer.in_projections.read(&x)?;
        Routed::new(mixture, x, &logits[0]).map(Some)
    }

    /// The dense streams with a sublayer's outputs added.
    fn dense_sums(&self, sublayer: &Sublayer) -> Result<Vec<Tensor>> {
        let sum = |piece| sublayer.project(self.mix(sublayer, piece)?)? + piece.1;
        self.dense.iter().enumerate().map(sum).collect()
    }

    /// Moves the dense streams past a sublayer of the teacher that the model has lost.
    pub fn pass_removed(&mut self, teacher: &Sublayer) -> Result<()> {
        self.dense = self
            .dense_sums(teacher)?
            .into_iter()
            .map(|sum| teacher.finish(sum))
            .collect::<Result<_>>()?;
        Ok(())
    }

    #[cfg(feature = "pipeline")]
    pub fn streams(&self) -> &[Tensor] {
        &self.pruned
    }

    /// Moves the streams past a sublayer as it is. It may sum up the products of its output projection's inputs.
    #[cfg(feature = "pipeline")]
    pub fn pass(&mut self, sublayer: &Sublayer, sums_products: bool) -> Result<Option<Tensor>> {
        let mut products = crate::fit::Sum::default();
        for (stream, positions) in self.pruned.iter_mut().zip(&self.positions) {
            let mixed = sublayer.mix(&sublayer.input(stream)?, positions, None)?;
            let sum = (sublayer.project(mixed.clone())? + &*stream)?;
            if sums_products {
                // The next norm divides an error by its token's size, and a few tokens are huge.
                let sizes = (as_rows(&sum)?.sqr()?.mean_keepdim(1)? + 1e-12)?.sqrt()?;
                products.add(crate::fit::gram(&as_rows(&mixed)?.broadcast_div(&sizes)?)?)?;
            }
            *stream = sublayer.finish(sum)?;
        }
        Ok(products.0)
    }

    /// Compresses a dense sublayer's chosen layers, and moves the streams past it. The dense streams go through
    /// `teacher`, which is the same one with any heads or channels that it has lost.
    pub fn prune_sublayer(
        &mut self,
        original: &Sublayer,
        teacher: &Sublayer,
        job: &mut Job,
    ) -> Result<()> {
        let members = job.take(original.layers());
        let writer = original.out_projection.as_ref().map(|layer| layer.name.as_str());
        let readers = members.iter().filter(|own| Some(own.name()) != writer).count();
        let groups = [
            self.group(0..readers, Place::AfterNorm),
            self.group(readers..members.len(), Place::BeforeSum),
        ];
        let latest = || {
            let mut sublayer = original.clone();
            sublayer
                .layers_mut()
                .for_each(|layer| members.iter().for_each(|own| own.replace(layer)));
            sublayer
        };
        // Each is computed once: when the engine first asks for it, or else at the end.
        let (mut sums, mut mixes) = (None, None);
        let mut run = |version, watches: Watches<Tensor>| {
            if readers > 0 {
                self.show(version, watches, |stream| original.input(stream))?;
            }
            let Some(watch) = watches(readers) else { return Ok(()) };
            let (inputs, streams) = if version == Version::Original {
                let sums = &*sums.insert(self.dense_sums(teacher)?);
                (sums, sums)
            } else {
                let all = mixes.take().map_or_else(|| self.pruned_mixes(&latest()), Ok)?;
                (&*mixes.insert(all), &self.pruned)
            };
            let mut pieces = inputs.iter().zip(streams);
            pieces.try_for_each(|(x, stream)| watch(&as_rows(x)?, Some(&as_rows(stream)?)))
        };
        if !members.is_empty() {
            let groups = groups.into_iter().flatten().collect();
            Passes::fit(job.method, members.clone(), groups, &mut run)?;
        }
        let (mut latest, sums) = (latest(), sums.map_or_else(|| self.dense_sums(teacher), Ok)?);
        if let Mixer::Experts(dense) = &original.mixer {
            let routed = self.routed(&latest, dense)?;
            latest.mixer = Mixer::Experts(mixture::fit(dense, routed.as_ref(), job)?);
        }
        if job.skipped_neurons > 0.0 && neurons::has_neurons(&latest) {
            (latest, mixes) = (neurons::skipping(latest, &self.inputs(original)?, job)?, None);
        }
        self.dense = sums.into_iter().map(|sum| original.finish(sum)).collect::<Result<_>>()?;
        let mixes = mixes.map_or_else(|| self.pruned_mixes(&latest), Ok)?;
        for (stream, x) in self.pruned.iter_mut().zip(mixes) {
            *stream = latest.finish((latest.project(x)? + &*stream)?)?;
        }
        job.hand_over(&members)
    }

    /// What it would cost to skip inputs in some of the layers that read the stream, and in the one that writes it. The
    /// streams then move past the dense sublayer.
    pub fn costs_of_skipping(
        &mut self,
        sublayer: &Sublayer,
        skips: impl Fn(&Layer) -> bool,
    ) -> Result<Vec<Costs>> {
        let costs_of = |layers: &[Layer]| {
            let own = Vec::from_iter(layers.iter().filter(|layer| skips(layer)));
            let weights = own.iter().map(|layer| layer.linear.weight().elem_count()).sum();
            Costs {
                layers: own.iter().map(|layer| layer.name.clone()).collect(),
                weights,
                errors: Default::default(),
            }
        };
        let mut all = [
            costs_of(&sublayer.in_projections.layers),
            costs_of(sublayer.out_projection.as_slice()),
        ];
        let kept = |x: &Tensor, share: f64| {
            let threshold =
                with_floats(x, |values| Ok(crate::prune::threshold(values.to_vec(), share)?))?;
            masked(x, Rule::calibrated(threshold, share as f32))
        };
        for (stream, positions) in self.pruned.iter_mut().zip(&self.positions) {
            let input = sublayer.input(stream)?;
            let mixed = sublayer.mix(&input, positions, None)?;
            let output = sublayer.project(mixed.clone())?;
            let sum = (&output + &*stream)?;
            // The next norm divides an error by its token's size, and a few tokens are huge.
            let sizes = (sum.sqr()?.sum(2)? + 1e-12)?;
            for (group, costs) in all.iter_mut().enumerate().filter(|own| own.1.weights > 0) {
                for (error, share) in costs.errors.iter_mut().zip(MEASURED) {
                    let changed = match group {
                        0 => sublayer.mix(&kept(&input, share)?, positions, None)?,
                        _ => kept(&mixed, share)?,
                    };
                    let errors = ((sublayer.project(changed)? - &output)?.sqr()?.sum(2)? / &sizes)?;
                    *error += f64::from(errors.sum_all()?.to_scalar::<f32>()?);
                }
            }
            *stream = sublayer.finish(sum)?;
        }
        Ok(all.into_iter().filter(|costs| costs.weights > 0).collect())
    }

    pub fn prune_head(&self, head: &Layer, norm: Option<&Norm>, job: &mut Job) -> Result<()> {
        let (members, group) = (job.take([head].into_iter()), self.group(0..1, Place::AfterNorm));
        let input = |x: &Tensor| norm.map_or(Ok(x.clone()), |norm| norm.of(x, None));
        let mut run = |version, watches: Watches<Tensor>| self.show(version, watches, input);
        Passes::fit(job.method, members.clone(), Vec::from_iter(group), &mut run)?;
        job.hand_over(&members)
    }
}
