//! Recovery of a tracked model, through its own forward function and its teacher's.

use super::loss::{distance, divergence};
use super::settings::Recovery;
use super::trainer::{Objective, Trained};
use crate::TrackedLayers;

use crate::error::fail;
use crate::fit::Movement;
use crate::nn::input::Apply;
use crate::nn::registry::Hooks;
use candle_core::{Result, Tensor};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

/// Which inputs the two models are to run on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Batch {
    /// Those of this step, counted from 0. A few thousand tokens are enough.
    Training(usize),
    /// Always the same ones, which no step has.
    HeldOut,
}

/// What a recovery did. Printing it gives the agreement before and after.
#[derive(Debug, Clone)]
pub struct Outcome {
    before: Movement,
    after: Movement,
    losses: Vec<f64>,
}

impl Outcome {
    /// With the teacher, on the held-out batch, as [`Report::agreement`](crate::calibrate::Report::agreement) counts it.
    pub fn agreement_before(&self) -> f64 {
        self.before.agreement
    }

    /// The same for the model as it is now, which is never less.
    pub fn agreement_after(&self) -> f64 {
        self.after.agreement
    }

    /// The loss of each step.
    pub fn losses(&self) -> &[f64] {
        &self.losses
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { before, after, losses } = self;
        write!(
            f,
            "after {} steps, on the held-out batch: agreement {:.3} -> {:.3}",
            losses.len(),
            before.agreement,
            after.agreement
        )?;
        write!(
            f,
            ", and distance from the teacher {:.3} -> {:.3} of its norm",
            before.change, after.change
        )
    }
}

struct Outputs<'a> {
    of: &'a mut dyn FnMut(Batch) -> Result<(Tensor, Tensor)>,
    are_logits: bool,
}

impl Outputs<'_> {
    fn compared(&mut self, batch: Batch) -> Result<Tensor> {
        let (student, teacher) = (self.of)(batch)?;
        if self.are_logits { divergence(&student, &teacher) } else { distance(&student, &teacher) }
    }

    fn movement(&mut self) -> Result<Movement> {
        let (student, teacher) = (self.of)(Batch::HeldOut)?;
        match Movement::between(&teacher.detach(), &student.detach())? {
            Some(movement) => Ok(movement),
            None => fail!(
                "the teacher's output has shape {:?}: expected the student's {:?}",
                teacher.dims(),
                student.dims()
            ),
        }
    }
}

impl Objective for Outputs<'_> {
    fn loss(&mut self, step: usize) -> Result<Tensor> {
        self.compared(Batch::Training(step))
    }

    fn held_out_loss(&mut self) -> Result<Tensor> {
        self.compared(Batch::HeldOut)
    }

    fn fingerprint(&self) -> u64 {
        0
    }
}

impl TrackedLayers {
    /// Trains the compressed layers to give the outputs of a teacher, which is the dense model, loaded from a builder
    /// that is not tracked. Each layer keeps its pattern and its precision, and trains through both.
    ///
    /// `outputs` runs both models on a batch, and returns this one's output and then the teacher's. The model must pass
    /// gradients on, as for [`train`](Self::train). It ends with the state that was best on the held-out batch, or as it
    /// began if that agrees less with the teacher. Memory is about 36 bytes a weight, and the activations of a batch.
    ///
    /// # Errors
    /// If no layer is compressed, no gradient reaches one, the outputs differ in shape, the loss is not finite, or the
    /// weights' state does not fit in memory. The model is then unchanged.
    pub fn recover(
        &self,
        recovery: &Recovery,
        mut outputs: impl FnMut(Batch) -> Result<(Tensor, Tensor)>,
    ) -> Result<Outcome> {
        let mut objective = Outputs { of: &mut outputs, are_logits: recovery.on_logits };
        let before = objective.movement()?;
        let Trained { history, layers } =
            recovery.distil(self, |_| true, (&mut objective, Duration::ZERO), &mut |_| {})?;
        let (entries, layers): (Vec<_>, Vec<_>) = layers.into_iter().unzip();
        let hooks = Hooks::new(&entries, |index| {
            let layer = layers[index].clone();
            Arc::new(move |input| layer.apply(input))
        });
        let after = Some(objective.movement()?).filter(|after| after.agreement >= before.agreement);
        drop(hooks);
        recovery.state_file.as_deref().map_or(Ok(()), super::state::remove)?;
        if after.is_some() {
            entries.iter().zip(layers).for_each(|(entry, layer)| entry.replace(layer));
        }
        Ok(Outcome { before, after: after.unwrap_or(before), losses: history.losses })
    }
}
