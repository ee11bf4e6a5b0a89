//! The order in which a model calls its layers, and which of them share their inputs.

use std::collections::HashMap;

/// One layer's call with at least one token.
pub struct Call<Id> {
    pub layer: usize,
    /// Tells its input from others.
    pub input: Id,
    pub bytes: usize,
}

/// Layers that get the same tensor in each of their calls, as q, k and v do.
#[derive(Clone)]
pub struct Group {
    /// The first is the first to be called.
    pub members: Vec<usize>,
    pub calls: usize,
    /// Of all its inputs in one run.
    pub bytes: usize,
    pub place: Place,
}

/// What is known of a group's place in its model.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Unknown,
    /// Its inputs come from a norm, and are those of the same tokens in every run.
    AfterNorm,
    /// Its one layer's output is added to a residual stream, and every run has the same tokens.
    BeforeSum,
}

impl Group {
    /// From the calls of one run, in the order of their first ones.
    pub fn all<Id: Copy + Eq + std::hash::Hash>(calls: &[Call<Id>], layers: usize) -> Vec<Self> {
        let (mut order, mut inputs) = (Vec::new(), vec![(Vec::new(), 0); layers]);
        for &Call { layer, input, bytes } in calls {
            order.extend(inputs[layer].0.is_empty().then_some(layer));
            inputs[layer].0.push(input);
            inputs[layer].1 += bytes;
        }
        let (mut groups, mut by_inputs) = (Vec::new(), HashMap::<&[Id], usize>::new());
        for layer in order {
            let (ids, bytes) = &inputs[layer];
            let group = *by_inputs.entry(ids).or_insert_with(|| {
                groups.push(Self {
                    members: Vec::new(),
                    calls: ids.len(),
                    bytes: *bytes,
                    place: Place::Unknown,
                });
                groups.len() - 1
            });
            groups[group].members.push(layer);
        }
        groups
    }
}
