//! Watches a model's own forward function call its tracked layers.

use crate::fit::{Call, Group};
use crate::lock::locked;
use crate::nn::registry::Entry;
use crate::nn::slot::StandIn;
use candle_core::{Module, Result, Tensor};
use std::sync::{Arc, Mutex};

/// Stand-ins that leave their layers when this is dropped, even by a panic.
pub(crate) struct Diversion<'a>(&'a [Arc<Entry>]);

impl<'a> Diversion<'a> {
    /// `stand_in` gets each entry's index.
    pub fn new(entries: &'a [Arc<Entry>], stand_in: impl Fn(usize) -> StandIn) -> Self {
        entries
            .iter()
            .enumerate()
            .for_each(|(index, entry)| entry.slot.divert(Some(stand_in(index))));
        Self(entries)
    }
}

impl Drop for Diversion<'_> {
    fn drop(&mut self) {
        self.0.iter().for_each(|entry| entry.slot.divert(None));
    }
}

/// Runs the model once. Returns its output, and the layers that got a token, in the order of their first calls.
pub(super) fn trace(
    entries: &[Arc<Entry>],
    run: &mut dyn FnMut() -> Result<Tensor>,
) -> Result<(Tensor, Vec<Group>)> {
    let log = Arc::new(Mutex::new(Vec::new()));
    let diversion = Diversion::new(entries, |index| {
        let (log, layer) = (log.clone(), entries[index].slot.current());
        Arc::new(move |x| {
            if x.elem_count() > 0 {
                let bytes = crate::ops::storage::bytes_of(x);
                locked(&log).push(Call { layer: index, input: x.id(), bytes });
            }
            Ok(layer.forward(x)?.detach())
        })
    });
    let output = run()?.detach();
    drop(diversion);
    let groups = Group::all(&locked(&log), entries.len());
    Ok((output, groups))
}
