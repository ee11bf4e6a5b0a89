//! Fits a model's layers one after another, by running its forward function again and again.
//!
//! The groups of layers go in rounds. For refit, a round opens with a run of the model as it was, which records
//! their inputs. Runs of the model as pruned so far then gather statistics, each for the groups whose
//! turn it is. A group that is called once is fitted on the spot, so the same run serves the next one too.

use super::method::Method;
use super::problem::Recipe;
use super::statistics::{Statistics, Subject};
use super::trace::{Diversion, Group};
use crate::element::Float;
use crate::nn::Linear;
use crate::nn::registry::{Entry, locked};
use crate::ops::storage::with_floats;
use crate::{SparseLinear, SparseMatrix};
use candle_core::{DType, Module, Result, Tensor};
use std::ops::Range;
use std::sync::{Arc, Mutex};

/// A round has at most so many groups, with so many bytes of recorded inputs unless it is one group.
const ROUND_GROUPS: usize = 8;
const ROUND_BYTES: usize = 1 << 30;
/// Where more groups than this need a run each, neighbours share one, as the layers of a block do in SparseGPT.
const MOST_RUNS: usize = 32;
/// Below this correlation, a token's inputs in the two models are taken to be those of different tokens.
const LEAST_CORRELATION: f64 = 0.4;

/// One layer's part of the job.
pub(super) struct Member {
    pub entry: Arc<Entry>,
    pub original: Arc<Linear>,
    pub recipe: Recipe,
    /// With its error.
    pub fitted: Mutex<Option<(Arc<Linear>, f64)>>,
}

impl Member {
    pub fn subject(&self) -> Result<Subject<'_>> {
        let weight = self.original.to_dense()?.weight().detach().contiguous()?;
        // Weights that came from a 16-bit file stay in 16 bits, which halves what the CPU reads.
        let dtype = match weight.dtype() {
            DType::F32 => with_floats(&weight, |values| Ok(Float::narrowest(values).into()))?,
            other => Float::try_from(other)?.into(),
        };
        Ok(Subject {
            name: &self.entry.name,
            weight: weight.to_dtype(DType::F32)?,
            dtype,
            recipe: self.recipe,
        })
    }

    pub fn settle(&self, weight: &SparseMatrix, error: f64) -> Result<()> {
        let bias = self.original.bias().map(Tensor::detach);
        let layer = SparseLinear::new(weight.to_dtype(self.entry.form.dtype)?, bias)?;
        *locked(&self.fitted) = Some((Arc::new(layer.into()), error));
        Ok(())
    }

    /// The layer as pruned so far.
    pub fn latest(&self) -> Arc<Linear> {
        locked(&self.fitted).as_ref().map_or(self.original.clone(), |fitted| fitted.0.clone())
    }
}

#[derive(Default)]
struct Progress {
    /// The dense model's input in each call, and their mean token.
    dense: Vec<Tensor>,
    mean: Option<Tensor>,
    calls: usize,
    is_open: bool,
    is_done: bool,
    statistics: Option<Statistics>,
}

pub(super) struct Passes {
    method: Method,
    members: Arc<[Member]>,
    groups: Vec<Group>,
    progress: Vec<Mutex<Progress>>,
    /// How many groups may gather in one run.
    width: usize,
}

impl Passes {
    /// Gives `fitted` to each member that gets samples. The model's own layers stay as they are.
    pub fn fit(
        method: Method,
        members: Arc<[Member]>,
        groups: Vec<Group>,
        run: &mut dyn FnMut() -> Result<Tensor>,
    ) -> Result<()> {
        let repeated = groups.iter().filter(|group| group.calls > 1).count();
        let (width, progress) = (
            repeated.div_ceil(MOST_RUNS).clamp(1, ROUND_GROUPS),
            groups.iter().map(|_| Mutex::default()),
        );
        let passes =
            Arc::new(Self { method, members, progress: progress.collect(), groups, width });
        let mut start = 0;
        while start < passes.groups.len() {
            let round = passes.round_from(start);
            // Before the first fit, the two models are one.
            let follows_dense = method == Method::Refit && round != (0..1);
            if follows_dense {
                passes.record(round.clone(), run)?;
            }
            while let Some(first) = passes.first_pending(round.clone()) {
                passes.gather(first..round.end, run)?;
            }
            start = round.end;
        }
        Ok(())
    }

    fn round_from(&self, start: usize) -> Range<usize> {
        let mut bytes = 0;
        let fits = |group: &&Group| {
            bytes += group.bytes;
            bytes <= ROUND_BYTES || self.method != Method::Refit
        };
        let most = ROUND_GROUPS / self.width * self.width;
        start..start + self.groups[start..].iter().take(most).take_while(fits).count().max(1)
    }

    fn first_pending(&self, mut groups: Range<usize>) -> Option<usize> {
        groups.find(|&group| !locked(&self.progress[group]).is_done)
    }

    /// Runs the model on the layers that `layer_of` gives, after `watch` has seen the inputs of some groups.
    fn watched(
        self: &Arc<Self>,
        groups: Range<usize>,
        layer_of: fn(&Member) -> Arc<Linear>,
        watch: impl Fn(&Self, usize, &Tensor) -> Result<()> + Clone + Send + Sync + 'static,
        run: &mut dyn FnMut() -> Result<Tensor>,
    ) -> Result<()> {
        let entries: Vec<_> = self.members.iter().map(|member| member.entry.clone()).collect();
        let _diversion = Diversion::new(&entries, |index| {
            let led = groups.clone().find(|&group| self.groups[group].members[0] == index);
            let (passes, watch, inputs) = (self.clone(), watch.clone(), entries[index].form.dims.1);
            Arc::new(move |x| {
                if let Some(group) =
                    led.filter(|_| x.elem_count() > 0 && x.dims().last() == Some(&inputs))
                {
                    watch(&passes, group, &x.detach().reshape(((), inputs))?)?;
                }
                Ok(layer_of(&passes.members[index]).forward(x)?.detach())
            })
        });
        run().map(drop)
    }

    fn record(
        self: &Arc<Self>,
        round: Range<usize>,
        run: &mut dyn FnMut() -> Result<Tensor>,
    ) -> Result<()> {
        // A copy, since the model may write to its tensor later, or it may be a small part of a large one.
        let keep = |passes: &Self, group: usize, x: &Tensor| {
            x.force_contiguous().map(|x| locked(&passes.progress[group]).dense.push(x))
        };
        self.watched(round.clone(), |member| member.original.clone(), keep, run)?;
        for progress in &self.progress[round] {
            let dense = locked(progress).dense.clone();
            let sums = dense
                .iter()
                .map(|x| x.to_dtype(DType::F32)?.sum_keepdim(0))
                .collect::<Result<Vec<_>>>()?;
            let tokens: usize = dense.iter().map(|x| x.dims()[0]).sum();
            if tokens > 0 {
                locked(progress).mean =
                    Some((Tensor::cat(&sums, 0)?.sum_keepdim(0)? / tokens as f64)?);
            }
        }
        Ok(())
    }

    /// One run, which finishes at least the first of the groups.
    fn gather(
        self: &Arc<Self>,
        groups: Range<usize>,
        run: &mut dyn FnMut() -> Result<Tensor>,
    ) -> Result<()> {
        for progress in &self.progress[groups.clone()] {
            locked(progress).calls = 0;
        }
        let own = groups.clone();
        let see = move |passes: &Self, group: usize, x: &Tensor| passes.see(own.clone(), group, x);
        self.watched(groups.clone(), Member::latest, see, run)?;
        for group in groups.clone() {
            // A group whose turn came, and which this run did not call, has no samples to wait for.
            if locked(&self.progress[group]).is_open || group == groups.start {
                self.finish(group)?;
            }
        }
        Ok(())
    }

    /// No lock is held over a product, whose threads may run other parts of the model meanwhile.
    fn see(&self, groups: Range<usize>, group: usize, x: &Tensor) -> Result<()> {
        let first = self.first_pending(groups);
        let (dense, mean) = {
            let mut progress = locked(&self.progress[group]);
            let has_turn = first.is_some_and(|first| group < first + self.width);
            if progress.calls == 0 && has_turn && !progress.is_done {
                progress.is_open = true;
                // Groups that share a run do not see each other's fits. If each mended the damage of earlier
                // layers, the mends would add up, so the first one alone does.
                if first != Some(group) {
                    (progress.dense, progress.mean) = (Vec::new(), None);
                }
            }
            progress.calls += 1;
            if !progress.is_open {
                return Ok(());
            }
            (progress.dense.get(progress.calls - 1).cloned(), progress.mean.clone())
        };
        let x = x.to_dtype(DType::F32)?.contiguous()?;
        let dense = match (dense, mean) {
            (Some(dense), Some(mean)) if dense.shape() == x.shape() => {
                Some(paired(&x, &dense.to_dtype(DType::F32)?, &mean)?)
            }
            (_, mean) => mean.map(|_| x.clone()),
        };
        let mut sum = Statistics::default();
        if self.method == Method::Refit {
            let importance = importance(&x)?;
            let dense = dense.map(|dense| dense.broadcast_mul(&importance)).transpose()?;
            sum.add(&x.broadcast_mul(&importance)?, dense.as_ref())?;
        } else {
            sum.add(&x, None)?;
        }
        while let Some(earlier) = self.deposit(group, &mut sum) {
            sum.merge(earlier)?;
        }
        if self.groups[group].calls == 1 { self.finish(group) } else { Ok(()) }
    }

    /// Leaves `sum` with the group, unless one is there: that is taken out instead.
    fn deposit(&self, group: usize, sum: &mut Statistics) -> Option<Statistics> {
        let place = &mut locked(&self.progress[group]).statistics;
        place.take().or_else(|| place.replace(std::mem::take(sum)))
    }

    fn finish(&self, group: usize) -> Result<()> {
        let done = Progress { is_done: true, ..Progress::default() };
        let statistics = std::mem::replace(&mut *locked(&self.progress[group]), done).statistics;
        let Some(statistics) = statistics else { return Ok(()) };
        let members = || self.groups[group].members.iter().map(|&index| &self.members[index]);
        let subjects = members().map(Member::subject).collect::<Result<Vec<_>>>()?;
        let fitted = statistics.fit(self.method, &subjects)?;
        members()
            .zip(fitted)
            .try_for_each(|(member, (weight, error))| member.settle(&weight, error))
    }
}

/// Each token's dense input, or its own where the two models have gone apart: a router chose other tokens, or a
/// decoding loop other words.
fn paired(x: &Tensor, dense: &Tensor, mean: &Tensor) -> Result<Tensor> {
    let energy = |tokens: Tensor| tokens.sqr()?.sum_keepdim(1);
    let spread = (energy(x.broadcast_sub(mean)?)? + energy(dense.broadcast_sub(mean)?)?)?;
    let is_same = energy((x - dense)?)?.le(&(spread * (1.0 - LEAST_CORRELATION))?)?;
    is_same.broadcast_as(x.shape())?.where_cond(dense, x)
}

/// A factor for each token, which shrinks the large ones to the typical size. A few tokens of a transformer are
/// huge and would take over the fit, although the next norm divides their errors by their size.
fn importance(x: &Tensor) -> Result<Tensor> {
    let sizes = x.sqr()?.sum(1)?.sqrt()?.to_vec1::<f32>()?;
    let logarithms = Vec::from_iter(sizes.iter().filter(|&&size| size > 0.0).map(|size| size.ln()));
    let typical = (logarithms.iter().sum::<f32>() / logarithms.len() as f32).exp();
    let factors = sizes.iter().map(|&size| if size > typical { typical / size } else { 1.0 });
    Tensor::from_iter(factors, x.device())?.unsqueeze(1)
}
