//! For this crate's own command, tests and benchmarks: ways to force a kernel and to time one, and
//! which files make a model.
//!
//! Nothing here is part of the API, and any release may change it.

use candle_core::{Device, Result, Tensor};
use std::time::{Duration, Instant};

pub use crate::cpu::InstructionSet;
#[cfg(feature = "cuda")]
pub use crate::cuda::{Card, Plan};

pub use crate::format::checkpoint::{WEIGHT_FILES, shards_in};
pub use crate::io::companions::is_companion;
pub use crate::io::files::{Draft, Siblings, read_text};
pub use crate::io::tokenizer::tokenizer_json;
#[cfg(feature = "embed")]
pub use crate::models::embed::Reader;
pub use crate::models::llama::top_tokens_in_turns;
#[cfg(feature = "embed")]
pub use crate::models::tuition::{Corpus, Tuition};
pub use crate::recover::settings::Budget;
pub use crate::recover::state::{
    History, discard as discard_state, read as read_state, remove as remove_state,
    write as write_state,
};
pub use crate::recover::trainer::{Status, Trained};

/// Whether a model would run these layers as one.
pub fn can_stack(layers: &[&crate::nn::Linear]) -> Result<bool> {
    Ok(crate::nn::Linear::stacked(layers)?.is_some())
}

/// Every way in which the GPU could multiply this matrix by this many tokens.
#[cfg(feature = "cuda")]
pub fn plans(matrix: &crate::SparseMatrix, tokens: usize) -> Result<Vec<Plan>> {
    match matrix.held() {
        crate::ops::held::Held::Cuda(matrix) => matrix.plans(tokens),
        _ => Ok(Vec::new()),
    }
}

/// The way that it takes, if it has a choice.
#[cfg(feature = "cuda")]
pub fn chosen_plan(matrix: &crate::SparseMatrix, tokens: usize) -> Result<Option<Plan>> {
    match matrix.held() {
        crate::ops::held::Held::Cuda(matrix) => matrix.chosen_plan(tokens),
        _ => Ok(None),
    }
}

/// The same matrix in memory of its own.
pub fn copy_of(matrix: &crate::SparseMatrix) -> Result<crate::SparseMatrix> {
    matrix.copied()
}

/// The same layer in memory of its own.
pub fn copy_of_skipping(layer: &crate::SparseInputLinear) -> Result<crate::SparseInputLinear> {
    layer.copied()
}

/// How many copies of some weights it takes to exceed every cache.
pub fn copies_for(bytes: usize) -> usize {
    200_000_000usize.div_ceil(bytes.max(1)).clamp(2, 1024)
}

/// Times `call` on each of `copies` in turn.
pub struct Timer<'a> {
    pub device: &'a Device,
    pub copies: usize,
    /// For how long to go on. At least three rounds are timed.
    pub effort: Duration,
}

impl Timer<'_> {
    /// The median seconds of one call, with the host launching each.
    pub fn eager(&self, call: impl Fn(usize) -> Result<Tensor>) -> Result<f64> {
        self.median(self.copies, || (0..self.copies).try_for_each(|copy| call(copy).map(drop)))
    }

    /// The same for replays of a CUDA graph. Other devices run eagerly.
    pub fn replayed(&self, call: impl Fn(usize) -> Result<Tensor>) -> Result<f64> {
        #[cfg(feature = "cuda")]
        if let Device::Cuda(device) = self.device {
            call(0)?;
            let estimate = Timer { copies: 1, effort: Duration::ZERO, ..*self }.eager(&call)?;
            // A replay must be long beside the time that it takes to start one and to see it end.
            let least = if self.effort.is_zero() { 5e-4 } else { 2e-3 };
            let calls = ((least / estimate) as usize).max(1).next_multiple_of(self.copies);
            let all = || (0..calls).try_for_each(|index| call(index % self.copies).map(drop));
            let graph = crate::cuda::Graph::capture(device, all)?;
            return self.median(calls, || graph.replay());
        }
        self.eager(call)
    }

    fn median(&self, calls: usize, round: impl Fn() -> Result<()>) -> Result<f64> {
        round()?;
        self.device.synchronize()?;
        let (begun, mut seconds) = (Instant::now(), Vec::new());
        while seconds.len() < 3 || begun.elapsed() < self.effort {
            let start = Instant::now();
            round()?;
            self.device.synchronize()?;
            seconds.push(start.elapsed().as_secs_f64() / calls as f64);
        }
        seconds.sort_by(f64::total_cmp);
        Ok(seconds[seconds.len() / 2])
    }
}

/// The most bytes that the device's pool held for tensors and scratch while `body` ran.
#[cfg(feature = "cuda")]
pub fn peak_bytes(device: &Device, body: impl FnOnce() -> Result<()>) -> Result<usize> {
    crate::cuda::pool::peak_bytes(device.as_cuda_device()?, body)
}
