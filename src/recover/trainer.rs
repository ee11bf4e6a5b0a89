//! The loop of a recovery: its schedule, its best state, and saving as it goes.

use super::memory;
use super::settings::{Budget, Recovery};
use super::stack::Pace;
use super::state::{self, History};
use super::student::Student;
use crate::TrackedLayers;
use crate::error::ensure;
use crate::nn::layer::Layer;
use crate::nn::registry::Entry;
use candle_core::{Result, Tensor};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::{Duration, Instant};

const WARM_UP_STEPS: f64 = 20.0;
/// The share of a run at the full rate. It then falls to zero.
const STEADY_SHARE: f64 = 0.3;
/// The mask is chosen anew after so many steps, for this share of the run.
const MASK_STEPS: usize = 20;
const MASK_SHARE: f64 = 0.7;
const JUDGEMENTS: f64 = 10.0;
/// Training goes on this many times as long as the last saving took, or a second, before the next.
const SAVING_RATIO: u32 = 40;

/// What a student is to learn.
pub trait Objective {
    /// On the batch of a step, which is the same whenever it is asked for.
    fn loss(&mut self, step: usize) -> Result<Tensor>;
    fn held_out_loss(&mut self) -> Result<Tensor>;
    /// Tells this objective from others, for a saved state.
    fn fingerprint(&self) -> u64;
}

/// How far a recovery has come.
pub struct Status<'a> {
    /// Up to the latest step.
    pub history: &'a History,
    /// From 0 to 1.
    pub done: f64,
}

/// The result of a recovery.
pub struct Trained {
    /// Of the whole run.
    pub history: History,
    /// The best state of each layer, unless that is the first. The model does not have them yet.
    pub(crate) layers: Vec<(Arc<Entry>, Layer)>,
}

impl Trained {
    /// Each layer's name, its weight in the type of the model, and its pattern.
    pub fn weights(&self) -> Result<Vec<(&str, crate::SparseMatrix, crate::Pattern)>> {
        let weight = |layer: &Layer| match layer.matrix() {
            Some(matrix) => Ok(matrix.clone()),
            None => crate::SparseMatrix::from_dense(&layer.weight()?),
        };
        self.layers
            .iter()
            .map(|(entry, layer)| {
                Ok((entry.name.as_str(), weight(layer)?, entry.pattern_of(layer)?))
            })
            .collect()
    }
}

impl Recovery {
    fn done(&self, history: &History, first_seconds: f64) -> f64 {
        match self.budget {
            Budget::Steps(steps) if history.losses.len() < steps => {
                history.losses.len() as f64 / steps as f64
            }
            Budget::Time(time) if history.seconds < time.as_secs_f64() => {
                (history.seconds - first_seconds) / (time.as_secs_f64() - first_seconds)
            }
            _ => 1.0,
        }
    }

    fn pace(&self, step: usize, done: f64) -> Pace {
        let regrows = self.moves_mask && done < MASK_SHARE;
        let share =
            ((step + 1) as f64 / WARM_UP_STEPS).min((1.0 - done) / (1.0 - STEADY_SHARE)).min(1.0);
        Pace {
            rate: self.rate * share,
            regrows,
            chooses_mask: regrows && (step + 1).is_multiple_of(MASK_STEPS),
        }
    }

    fn job(&self, student: &Student, objective: &dyn Objective) -> Result<u64> {
        let mut hasher = DefaultHasher::new();
        (
            env!("CARGO_PKG_VERSION"),
            self.budget,
            self.moves_mask,
            self.on_logits,
            objective.fingerprint(),
        )
            .hash(&mut hasher);
        for stack in &student.stacks {
            stack
                .members
                .iter()
                .for_each(|member| (&member.entry.name, member.entry.form.dims).hash(&mut hasher));
            crate::ops::storage::bytes_in(&stack.present.values.sum(2)?)?.hash(&mut hasher);
        }
        Ok(hasher.finish())
    }

    /// Trains the compressed layers that `trains` names. Of a budget of time, `spent` has already gone.
    pub(crate) fn distil(
        &self,
        layers: &TrackedLayers,
        trains: impl Fn(&str) -> bool,
        (objective, spent): (&mut dyn Objective, Duration),
        show: &mut dyn FnMut(Status),
    ) -> Result<Trained> {
        let (started, mut chosen) = (Instant::now(), Vec::new());
        for entry in layers.frozen_entries()?.into_iter().filter(|entry| trains(&entry.name)) {
            let layer = entry.snapshot()?;
            chosen.extend(
                (!matches!(layer, Layer::Dense(_)) && entry.form.dims.0 * entry.form.dims.1 > 0)
                    .then_some((entry, layer)),
            );
        }
        ensure!(
            !chosen.is_empty(),
            "no layer is pruned or rounded, so there is nothing to recover: expected a compressed model"
        );
        let (device, weights) = (
            chosen[0].0.form.device.clone(),
            chosen.iter().map(|(entry, _)| entry.form.dims.0 * entry.form.dims.1),
        );
        memory::check(memory::BYTES_A_WEIGHT * weights.sum::<usize>(), &device)?;
        let (_retention, mut student) = (memory::retained(&device)?, Student::new(chosen)?);
        let job = self.job(&student, objective)?;
        let resumed = self
            .state_file
            .as_ref()
            .map(|path| state::load(path, job, &mut student.stacks))
            .transpose()?
            .flatten();
        let (mut history, mut expected) = (
            resumed.unwrap_or(History { seconds: spent.as_secs_f64(), ..History::default() }),
            Vec::new(),
        );
        let (earlier, mut next_saving) = (history.seconds, Instant::now() + Duration::from_secs(1));
        if history.judgements.is_empty() {
            expected = student.measure(|| objective.loss(0))?;
            judge(&mut student, objective, &mut history)?;
        }
        let mut done = self.done(&history, spent.as_secs_f64());
        while done < 1.0 {
            let step = history.losses.len();
            let loss = student.step(
                || objective.loss(step),
                self.pace(step, done),
                &std::mem::take(&mut expected),
            )?;
            ensure!(
                loss.is_finite(),
                "the loss is {loss} at step {}: expected models whose outputs are finite",
                step + 1
            );
            history.losses.push(loss);
            history.seconds = earlier + started.elapsed().as_secs_f64();
            let before = std::mem::replace(&mut done, self.done(&history, spent.as_secs_f64()));
            if (done * JUDGEMENTS).floor() > (before * JUDGEMENTS).floor() {
                judge(&mut student, objective, &mut history)?;
            }
            show(Status { history: &history, done });
            if let Some(path) =
                self.state_file.as_ref().filter(|_| Instant::now() >= next_saving && done < 1.0)
            {
                let saving = Instant::now();
                state::save(path, job, &mut student.stacks, &history)?;
                next_saving =
                    Instant::now() + (SAVING_RATIO * saving.elapsed()).max(Duration::from_secs(1));
            }
        }
        let has_gained =
            history.judgements.iter().any(|judgement| judgement.1 < history.judgements[0].1);
        Ok(Trained { layers: if has_gained { student.packed()? } else { Vec::new() }, history })
    }
}

/// Keeps the present state as the best if its held-out loss is.
fn judge(
    student: &mut Student,
    objective: &mut dyn Objective,
    history: &mut History,
) -> Result<()> {
    let (loss, step) = (student.judge(|| objective.held_out_loss())?, history.losses.len());
    ensure!(
        loss.is_finite(),
        "the held-out loss is {loss} after {step} steps: expected models whose outputs are finite"
    );
    if history.judgements.iter().all(|earlier| loss < earlier.1) {
        student.stacks.iter_mut().for_each(|stack| stack.best = stack.present.clone());
    }
    history.judgements.push((step, loss));
    Ok(())
}
