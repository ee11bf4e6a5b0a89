//! What decides an attention's scores, besides its queries and keys.

use crate::error::ensure;
use crate::format::{Starts, Window};
use candle_core::{Device, Result, Tensor};

#[derive(Debug, Clone, Copy)]
pub struct Scores<'a> {
    pub scale: f32,
    pub window: Window,
    /// For texts of unequal length, which lie one after another as a batch of one.
    pub lengths: Option<&'a Lengths>,
    pub bias: Option<&'a ScoreBias>,
    /// For a step that is replayed: the position of its query, on the device. Keys past it are absent.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub position: Option<&'a Tensor>,
    /// Whether the CPU may round the operands, as between layers that round their inputs to bytes.
    pub may_round: bool,
}

impl Scores<'_> {
    pub fn new(scale: f32, window: Window) -> Self {
        Self { scale, window, lengths: None, bias: None, position: None, may_round: false }
    }
}

/// Added to the scores.
#[derive(Debug, Clone)]
pub enum ScoreBias {
    /// It broadcasts to `[texts, heads, queries, keys]`.
    Full(Tensor),
    /// `[heads, 2 × reach + 1]` in f32, by the query's position less the key's, from minus the reach.
    Relative(Tensor),
}

#[derive(Debug, Clone)]
pub struct Lengths {
    pub(super) starts: Starts,
    /// The starts of the queries, and then those of the keys.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub(super) on_device: Tensor,
}

impl Lengths {
    /// Each list says where the texts start, and where the last ends.
    pub fn new(queries: Vec<u32>, keys: Vec<u32>, device: &Device) -> Result<Self> {
        let is_valid = |starts: &[u32]| {
            starts.len() == queries.len().max(2) && starts[0] == 0 && starts.is_sorted()
        };
        ensure!(
            is_valid(&queries) && is_valid(&keys),
            "{} starts of queries and {} of keys: expected as many of each, two or more, rising from 0",
            queries.len(),
            keys.len()
        );
        Ok(Self {
            on_device: Tensor::new([&queries[..], &keys].concat(), device)?,
            starts: Starts { queries, keys },
        })
    }

    /// For texts that attend to themselves.
    pub fn of_texts(lengths: impl Iterator<Item = usize>, device: &Device) -> Result<Self> {
        let mut starts = vec![0];
        lengths.for_each(|length| starts.push(starts[starts.len() - 1] + length as u32));
        Self::new(starts.clone(), starts, device)
    }
}
