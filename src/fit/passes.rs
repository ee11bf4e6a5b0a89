//! The one engine that compresses: it fits layers one after another, by running a function of them again and again.
//! That is a tracked model's forward function, or one sublayer of a checkpoint.
//!
//! The groups of layers go in rounds. For refit, a round opens with a run of the model as it was, which records
//! their inputs. Runs of the model as pruned so far then gather statistics, each for the groups whose
//! turn it is. A group that is called once is fitted on the spot, so the same run serves the next one too.

use super::calls::{Group, Place};
use super::dense::{Dense, Fallible, Unary};
use super::method::Method;
use super::statistics::{Statistics, Subject};
use crate::error::ensure;
use crate::lock::locked;
use std::ops::Range;
use std::sync::{Arc, Mutex};

/// A round has at most so many groups, with so many bytes of recorded inputs unless it is one group.
const ROUND_GROUPS: usize = 8;
const ROUND_BYTES: usize = 1 << 30;
/// Where more groups than this need a run each, neighbours share one, as the layers of a block do in SparseGPT.
const MOST_RUNS: usize = 32;
/// Below this correlation, a token's inputs in the two models are taken to be those of different tokens.
const LEAST_CORRELATION: f32 = 0.4;

/// One layer's part of the job.
pub trait Member<M: Dense>: Send + Sync + 'static {
    fn subject(&self) -> Fallible<M, Subject<'_, M>>;
    /// Takes its fitted weight, that one's error, and the threshold of its inputs or 0.
    fn settle(&self, weight: M::Packed, error: f64, threshold: f32) -> Fallible<M, ()>;
    /// The share of its inputs that it is to skip.
    fn skipped(&self) -> f64 {
        0.0
    }
    /// What it sees of `x`, if it skips by this threshold.
    fn kept(&self, x: M, _threshold: f32) -> Fallible<M> {
        Ok(x)
    }
    /// `[1, outputs]`, which a layer [`Place::BeforeSum`] must give if it has one.
    fn bias(&self) -> Option<M> {
        None
    }
}

/// Which of its layers a member is in a run.
#[derive(Clone, Copy, PartialEq)]
pub enum Version {
    Original,
    /// The fitted one, from the moment that there is one.
    Latest,
}

/// Sees a layer's input before the layer does: `[tokens, inputs]`, with at least one token. A layer
/// [`Place::BeforeSum`] also shows its residual stream: in the original with its output added, and else without.
pub type Watch<M> = Arc<dyn Fn(&M, Option<&M>) -> Fallible<M, ()> + Send + Sync>;
/// From a member's index.
pub type Watches<'a, M> = &'a dyn Fn(usize) -> Option<Watch<M>>;
type Run<'a, M> = &'a mut dyn FnMut(Version, Watches<M>) -> Fallible<M, ()>;

struct Progress<M> {
    /// The dense model's input in each call, or its residual stream, and their mean token.
    dense: Vec<M>,
    mean: Option<M>,
    calls: usize,
    is_open: bool,
    is_done: bool,
    statistics: Option<Statistics<M>>,
    /// An even sample of its inputs, and then the magnitude up to which it skips them.
    sample: Vec<f32>,
    threshold: f32,
}

impl<M> Progress<M> {
    fn new(is_done: bool) -> Self {
        Self {
            dense: Vec::new(),
            mean: None,
            calls: 0,
            is_open: false,
            is_done,
            statistics: None,
            sample: Vec::new(),
            threshold: 0.0,
        }
    }
}

pub struct Passes<M, T> {
    method: Method,
    members: Arc<[T]>,
    groups: Vec<Group>,
    progress: Vec<Mutex<Progress<M>>>,
    /// How many groups may gather in one run.
    width: usize,
}

impl<M: Dense, T: Member<M>> Passes<M, T> {
    /// Settles each member that gets samples.
    pub fn fit(
        method: Method,
        members: Arc<[T]>,
        groups: Vec<Group>,
        run: Run<M>,
    ) -> Fallible<M, ()> {
        if method == Method::Magnitude && members.iter().all(|member| member.skipped() == 0.0) {
            return by_magnitude(&members, &groups);
        }
        ensure!(
            !groups.is_empty(),
            "the forward function called none of the {} chosen layers: expected samples for {method}",
            members.len()
        );
        let repeated = groups.iter().filter(|group| group.calls > 1).count();
        let (width, progress) = (
            repeated.div_ceil(MOST_RUNS).clamp(1, ROUND_GROUPS),
            groups.iter().map(|_| Mutex::new(Progress::new(false))),
        );
        let passes =
            Arc::new(Self { method, members, progress: progress.collect(), groups, width });
        let mut start = 0;
        while start < passes.groups.len() {
            let round = passes.round_from(start);
            // Before a whole model's first fit, its two versions are one.
            let may_differ = round != (0..1) || passes.groups[0].place != Place::Unknown;
            if method == Method::Refit && may_differ {
                passes.record(round.clone(), run)?;
            }
            while let Some(first) = passes.first_pending(round.clone()) {
                passes.gather(passes.turn(first..round.end, run)?, run)?;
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

    /// The first of some groups, and those after it that the same run can serve.
    fn turn(self: &Arc<Self>, groups: Range<usize>, run: Run<M>) -> Fallible<M, Range<usize>> {
        /// The most values that a threshold is judged by.
        const SAMPLE: usize = 1 << 22;
        let (first, share) = (groups.start, self.leader(groups.start).skipped());
        if share == 0.0 {
            let repeated = groups.clone().find(|&group| self.groups[group].calls > 1);
            return Ok(first..repeated.map_or(groups.end, |own| groups.end.min(own + self.width)));
        }
        let take = |passes: &Self, group: usize, x: &M, _: Option<&M>| {
            let values = x.widened()?.listed()?;
            let stride = (values.len() * passes.groups[group].calls).div_ceil(SAMPLE);
            let tokens = values.chunks(x.size().1).rev().step_by(stride);
            locked(&passes.progress[group]).sample.extend(tokens.flatten());
            Ok(())
        };
        self.watched(first..first + 1, Version::Latest, take, run)?;
        let mut progress = locked(&self.progress[first]);
        progress.threshold = crate::prune::threshold(std::mem::take(&mut progress.sample), share)?;
        Ok(first..first + 1)
    }

    fn leader(&self, group: usize) -> &T {
        &self.members[self.groups[group].members[0]]
    }

    /// Runs the model, with `watch` on the inputs of some groups.
    fn watched(
        self: &Arc<Self>,
        groups: Range<usize>,
        version: Version,
        watch: impl Fn(&Self, usize, &M, Option<&M>) -> Fallible<M, ()> + Clone + Send + Sync + 'static,
        run: Run<M>,
    ) -> Fallible<M, ()> {
        run(version, &|member| {
            let group = groups.clone().find(|&group| self.groups[group].members[0] == member)?;
            let (passes, watch) = (self.clone(), watch.clone());
            Some(Arc::new(move |x, stream| watch(&passes, group, x, stream)))
        })
    }

    fn record(self: &Arc<Self>, round: Range<usize>, run: Run<M>) -> Fallible<M, ()> {
        // A copy, since the model may write to its tensor later, or it may be a small part of a large one.
        let keep = |passes: &Self, group: usize, x: &M, stream: Option<&M>| {
            let is_foreign = passes.groups[group].place == Place::Unknown;
            let kept = if is_foreign { x.copied()? } else { stream.unwrap_or(x).clone() };
            locked(&passes.progress[group]).dense.push(kept);
            Ok(())
        };
        self.watched(round.clone(), Version::Original, keep, run)?;
        for group in round.filter(|&group| self.groups[group].place == Place::Unknown) {
            let progress = &self.progress[group];
            let dense = locked(progress).dense.clone();
            let sums =
                dense.iter().map(|x| x.widened()?.sums(0)).collect::<Fallible<M, Vec<_>>>()?;
            let tokens: usize = dense.iter().map(|x| x.size().0).sum();
            if tokens > 0 {
                let mean = M::joined(&sums, 0)?.sums(0)?.scaled(1.0 / tokens as f64)?;
                locked(progress).mean = Some(mean);
            }
        }
        Ok(())
    }

    /// One run, which finishes at least the first of the groups.
    fn gather(self: &Arc<Self>, groups: Range<usize>, run: Run<M>) -> Fallible<M, ()> {
        for progress in &self.progress[groups.clone()] {
            locked(progress).calls = 0;
        }
        let own = groups.clone();
        let see = move |passes: &Self, group: usize, x: &M, stream: Option<&M>| {
            passes.see(own.clone(), group, x, stream)
        };
        self.watched(groups.clone(), Version::Latest, see, run)?;
        for group in groups.clone() {
            // A group whose turn came, and which this run did not call, has no samples to wait for.
            if locked(&self.progress[group]).is_open || group == groups.start {
                self.finish(group)?;
            }
        }
        Ok(())
    }

    /// No lock is held over a product, whose threads may run other parts of the model meanwhile.
    fn see(
        &self,
        groups: Range<usize>,
        group: usize,
        x: &M,
        stream: Option<&M>,
    ) -> Fallible<M, ()> {
        let first = self.first_pending(groups);
        let (dense, mean, threshold) = {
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
            (
                progress.dense.get(progress.calls - 1).cloned(),
                progress.mean.clone(),
                progress.threshold,
            )
        };
        let (leader, mut sum) = (self.leader(group), Statistics::default());
        let x = if threshold > 0.0 { leader.kept(x.widened()?, threshold)? } else { x.widened()? };
        let mut tokens = x.size().0 as f64;
        if let Some((dense, stream)) = dense.as_ref().zip(stream) {
            // The layer aims at the dense model's stream, so that it also mends what earlier layers lost.
            let wanted =
                leader.bias().iter().try_fold(dense.minus(stream)?, |sum, bias| sum.minus(bias))?;
            // The next norm divides an error by its token's size, and a few tokens are huge.
            let share = (1.0 / dense.size().1 as f64) as f32;
            let factor = |energy: f32| (energy * share + 1e-12).sqrt().recip();
            let factors = Vec::from_iter(energies(dense)?.into_iter().map(factor));
            tokens = factors.iter().map(|&factor| f64::from(factor * factor)).sum();
            let factors = x.beside(factors, (x.size().0, 1))?;
            sum.add_with_outputs(&x.times(&factors)?, &wanted.times(&factors)?)?;
        } else if self.method == Method::Refit && self.groups[group].place == Place::Unknown {
            let dense = match (dense, mean) {
                (Some(dense), Some(mean)) if dense.size() == x.size() => {
                    Some(paired(&x, &dense.widened()?, &mean)?)
                }
                (_, mean) => mean.map(|_| x.clone()),
            };
            let importance = importance(&x)?;
            let dense = dense.map(|dense| dense.times(&importance)).transpose()?;
            sum.add(&x.times(&importance)?, dense.as_ref())?;
        } else {
            sum.add(&x, dense.as_ref())?;
        }
        sum.hold_rare_inputs(threshold, tokens);
        while let Some(earlier) = self.deposit(group, &mut sum) {
            sum.merge(earlier)?;
        }
        if self.groups[group].calls == 1 { self.finish(group) } else { Ok(()) }
    }

    /// Leaves `sum` with the group, unless one is there: that is taken out instead.
    fn deposit(&self, group: usize, sum: &mut Statistics<M>) -> Option<Statistics<M>> {
        let place = &mut locked(&self.progress[group]).statistics;
        place.take().or_else(|| place.replace(std::mem::take(sum)))
    }

    fn finish(&self, group: usize) -> Fallible<M, ()> {
        let Progress { statistics, threshold, .. } =
            std::mem::replace(&mut *locked(&self.progress[group]), Progress::new(true));
        let Some(statistics) = statistics else { return Ok(()) };
        fit_group(&self.members, &self.groups[group].members, (&statistics, threshold), self.method)
    }
}

fn fit_group<M: Dense, T: Member<M>>(
    all: &[T],
    group: &[usize],
    (statistics, threshold): (&Statistics<M>, f32),
    method: Method,
) -> Fallible<M, ()> {
    let members = || group.iter().map(|&index| &all[index]);
    let subjects = members().map(T::subject).collect::<Fallible<M, Vec<_>>>()?;
    let mut fitted = members().zip(statistics.fit(method, &subjects)?);
    fitted.try_for_each(|(member, (weight, error))| member.settle(weight, error, threshold))
}

/// Settles every member, with no samples. Those of a group are balanced together.
fn by_magnitude<M: Dense, T: Member<M>>(members: &[T], groups: &[Group]) -> Fallible<M, ()> {
    let is_alone = |index: &usize| groups.iter().all(|group| !group.members.contains(index));
    let alone = (0..members.len()).filter(is_alone).map(|index| vec![index]);
    let mut all = groups.iter().map(|group| group.members.clone()).chain(alone);
    all.try_for_each(|group| {
        fit_group(members, &group, (&Statistics::default(), 0.0), Method::Magnitude)
    })
}

/// Each token's dense input, or its own where the two models have gone apart: a router chose other tokens, or a
/// decoding loop other words.
fn paired<M: Dense>(x: &M, dense: &M, mean: &M) -> Fallible<M> {
    let apart = |left: &M, right: &M| energies(&left.minus(right)?);
    let spreads =
        apart(x, mean)?.into_iter().zip(apart(dense, mean)?).map(|(own, other)| own + other);
    let is_same = |(gap, spread): (f32, f32)| f32::from(gap <= spread * (1.0 - LEAST_CORRELATION));
    let same = apart(x, dense)?.into_iter().zip(spreads).map(is_same).collect();
    let same = x.beside(same, (x.size().0, 1))?;
    dense.times(&same)?.plus(&x.times(&same.mapped(Unary::Affine(-1.0, 1.0))?)?)
}

/// The square of each token's norm.
fn energies<M: Dense>(x: &M) -> Fallible<M, Vec<f32>> {
    x.mapped(Unary::Square)?.sums(1)?.listed()
}

/// A factor for each token, which shrinks the large ones to the typical size. A few tokens of a transformer are
/// huge and would take over the fit, although the next norm divides their errors by their size.
fn importance<M: Dense>(x: &M) -> Fallible<M> {
    let sizes = Vec::from_iter(energies(x)?.into_iter().map(f32::sqrt));
    let logarithms = Vec::from_iter(sizes.iter().filter(|&&size| size > 0.0).map(|size| size.ln()));
    let typical = (logarithms.iter().sum::<f32>() / logarithms.len() as f32).exp();
    let factors = sizes.iter().map(|&size| if size > typical { typical / size } else { 1.0 });
    x.beside(factors.collect(), (sizes.len(), 1))
}
