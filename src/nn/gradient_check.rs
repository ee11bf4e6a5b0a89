//! Notices a layer that trains and that no gradient reaches. The user's optimiser would pass over it in silence.

use crate::error::ensure;
use crate::lock::locked;
use crate::ops::derived::derived;
use candle_core::{Result, Tensor};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

pub(crate) const CUT_ADVICE: &str = "Either the loss does not use its output, or an operator cuts the gradient, as \
    Candle's fused norms, softmax and rope do: import `layer_norm`, `rms_norm`, `ops::softmax_last_dim` and \
    `rotary_emb::rope` from `candle_sparse::nn`";
/// One step proves nothing: the model may have been evaluated first, with a head that a later step trains.
const MOST_MISSED_STEPS: usize = 1;

/// Shared by all the layers of a model.
#[derive(Clone, Default)]
pub(crate) struct GradientCheck(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// The layers that have been called, by name.
    layers: BTreeMap<String, Record>,
    /// Whether a backward pass has come since the latest call, so that the next call begins a step.
    has_stepped: bool,
}

#[derive(Default)]
struct Record {
    calls: usize,
    is_in_this_step: bool,
    is_reached: bool,
    missed_steps: usize,
}

impl State {
    fn refuse(&self, is_missed: impl Fn(&Record) -> bool) -> Result<()> {
        let missed =
            Vec::from_iter(self.layers.iter().filter(|(_, own)| !own.is_reached && is_missed(own)));
        ensure!(
            missed.is_empty(),
            "no gradient reaches the layer {:?}, or {} others, so training leaves it as it was. {CUT_ADVICE}. \
             `train_only` leaves layers out",
            missed[0].0,
            missed.len() - 1
        );
        Ok(())
    }
}

impl GradientCheck {
    /// Notes a call of the layer `name`, and gives back its result, which then tells of its gradient.
    pub fn watch(&self, name: &str, result: Tensor) -> Result<Tensor> {
        if result.elem_count() == 0 || result.device().is_metal() {
            return Ok(result);
        }
        let mut state = locked(&self.0);
        if std::mem::take(&mut state.has_stepped) {
            for record in state.layers.values_mut() {
                record.missed_steps += usize::from(std::mem::take(&mut record.is_in_this_step));
            }
        }
        state.refuse(|record| record.missed_steps > MOST_MISSED_STEPS)?;
        let record = state.layers.entry(name.into()).or_default();
        (record.calls, record.is_in_this_step) = (record.calls + 1, true);
        if state.layers.values().all(|record| record.is_reached) {
            return Ok(result);
        }
        drop(state);
        let (check, name) = (self.clone(), name.to_string());
        derived(result.detach().force_contiguous()?, [&result], move |backward| {
            let mut state = locked(&check.0);
            state.has_stepped = true;
            state.layers.entry(name.clone()).or_default().is_reached = true;
            Ok([Some(backward.gradient)])
        })
    }

    /// Ends the training. A model that ran only once, with no backward pass, has not trained.
    pub fn finish(&self) -> Result<()> {
        let state = std::mem::take(&mut *locked(&self.0));
        let records = || state.layers.values();
        let has_trained = records().any(|own| own.is_reached) || records().all(|own| own.calls > 1);
        state.refuse(|_| has_trained)
    }
}
