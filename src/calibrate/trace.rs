//! Watches a model's own forward function call its tracked layers.

use crate::fit::{Call, Group};
use crate::lock::locked;
use crate::nn::registry::{Entry, Hooks};
use candle_core::{Module, Result, Tensor};
use std::sync::{Arc, Mutex};

/// Runs the model once. Returns its output, and the layers that got a token, in the order of their first calls.
pub(super) fn trace(
    entries: &[Arc<Entry>],
    run: &mut dyn FnMut() -> Result<Tensor>,
) -> Result<(Tensor, Vec<Group>)> {
    let log = Arc::new(Mutex::new(Vec::new()));
    let hooks = Hooks::new(entries, |index| {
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
    drop(hooks);
    let groups = Group::all(&locked(&log), entries.len());
    Ok((output, groups))
}
