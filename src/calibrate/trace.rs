//! Watches a model's own forward function call its tracked layers.

use crate::fit::{Call, Group};
use crate::lock::locked;
use crate::nn::input::Apply;
use crate::nn::registry::{Entry, Hooks};
use candle_core::{Result, Tensor};
use std::sync::{Arc, Mutex};

/// Runs the model once. Returns its output, and the layers that got a token, in the order of their first calls.
pub(super) fn trace(
    entries: &[Arc<Entry>],
    run: &mut dyn FnMut() -> Result<Tensor>,
) -> Result<(Tensor, Vec<Group>)> {
    let log = Arc::new(Mutex::new(Vec::new()));
    let hooks = Hooks::new(entries, |index| {
        let (log, layer, dims) =
            (log.clone(), entries[index].slot.current(), entries[index].form.dims);
        Arc::new(move |input| {
            if input.x.elem_count() > 0 {
                // Convolutions of one tensor share their patches only if they slide alike.
                let (id, bytes) = ((input.x.id(), input.convolution), input.token_bytes(dims)?);
                locked(&log).push(Call { layer: index, input: id, bytes });
            }
            Ok(layer.apply(input)?.detach())
        })
    });
    let output = run()?.detach();
    drop(hooks);
    let groups = Group::all(&locked(&log), entries.len());
    Ok((output, groups))
}
