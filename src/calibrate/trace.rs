//! Watches a model's own forward function call its tracked layers.

use crate::nn::registry::{Entry, locked};
use crate::nn::slot::StandIn;
use candle_core::{Module, Result, Tensor, TensorId};
use std::collections::HashMap;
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

/// Layers that get the same tensor in each of their calls, as q, k and v do.
pub(super) struct Group {
    /// Indices of entries. The first is the first to be called.
    pub members: Vec<usize>,
    pub calls: usize,
    /// Of all its inputs in one run.
    pub bytes: usize,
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
                locked(&log).push((index, x.id(), crate::ops::storage::bytes_of(x)));
            }
            Ok(layer.forward(x)?.detach())
        })
    });
    let output = run()?.detach();
    drop(diversion);
    let (mut order, mut inputs) = (Vec::new(), vec![(Vec::new(), 0); entries.len()]);
    for &(index, id, bytes) in locked(&log).iter() {
        order.extend(inputs[index].0.is_empty().then_some(index));
        inputs[index].0.push(id);
        inputs[index].1 += bytes;
    }
    let (mut groups, mut by_inputs) = (Vec::new(), HashMap::<&[TensorId], usize>::new());
    for index in order {
        let (ids, bytes) = &inputs[index];
        let group = *by_inputs.entry(ids).or_insert_with(|| {
            groups.push(Group { members: Vec::new(), calls: ids.len(), bytes: *bytes });
            groups.len() - 1
        });
        groups[group].members.push(index);
    }
    Ok((output, groups))
}
