//! Times calls on a device.

use candle_core::{Device, Result, Tensor};
use std::time::{Duration, Instant};

/// How many copies of some weights it takes to exceed every cache.
pub fn copies_for(bytes: usize) -> usize {
    200_000_000usize.div_ceil(bytes.max(1)).clamp(2, 1024)
}

/// Times `call` on each of `copies` in turn.
pub struct Timer<'a> {
    /// Where the calls run.
    pub device: &'a Device,
    /// How many copies of the weights take turns.
    pub copies: usize,
    /// For how long to go on. At least three rounds are timed.
    pub effort: Duration,
}

impl Timer<'_> {
    /// The median seconds of one call, with the host launching each.
    pub fn eager(&self, call: impl Fn(usize) -> Result<Tensor>) -> Result<f64> {
        self.median(self.copies, || (0..self.copies).try_for_each(|copy| call(copy).map(drop)))
    }

    /// The same for replays of a CUDA graph. Where none may be recorded, it runs eagerly.
    pub fn replayed(&self, call: impl Fn(usize) -> Result<Tensor>) -> Result<f64> {
        #[cfg(feature = "cuda")]
        if let Device::Cuda(device) = self.device
            && crate::cuda::Graph::is_possible(device)
        {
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
