//! Records a sequence of launches once, to replay it without the host.

use crate::lock::locked;
use candle_core::cuda::WrapErr;
use candle_core::{CudaDevice, Result};
use cudarc::driver::CudaGraph;
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Whether the program has promised that no other thread waits for the whole GPU during a recording.
static IS_ALLOWED: AtomicBool = AtomicBool::new(false);

pub struct Graph(Mutex<Option<CudaGraph>>);

// SAFETY: CUDA lets any thread use a graph, one at a time, and the mutex sees to that.
unsafe impl Send for Graph {}
// SAFETY: as above.
unsafe impl Sync for Graph {}

impl Graph {
    pub fn allow() {
        IS_ALLOWED.store(true, Relaxed)
    }

    /// Where cudarc orders several streams by events, a recording would have to wait for some that
    /// are not part of it.
    pub fn is_possible(device: &CudaDevice) -> bool {
        let stream = device.cuda_stream();
        IS_ALLOWED.load(Relaxed) && !stream.context().is_managing_stream_synchronization()
    }

    /// `body` has run before, so that its kernels are loaded, and frees all that it allocates.
    pub fn capture(device: &CudaDevice, body: impl FnOnce() -> Result<()>) -> Result<Self> {
        let stream = device.cuda_stream();
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED).w()?;
        let recorded = body();
        let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY;
        let graph = stream.end_capture(flags).w();
        recorded.and(graph.map(|graph| Self(Mutex::new(graph))))
    }

    pub fn replay(&self) -> Result<()> {
        let graph = locked(&self.0);
        graph.as_ref().map_or(Ok(()), |graph| graph.launch().w())
    }
}
