//! Records a sequence of launches once, to replay it without the host.

use candle_core::cuda::WrapErr;
use candle_core::{CudaDevice, Result};
use cudarc::driver::CudaGraph;
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};

pub struct Graph(Option<CudaGraph>);

impl Graph {
    /// `body` has run before, so that its kernels are loaded, and frees all that it allocates.
    pub fn capture(device: &CudaDevice, body: impl FnOnce() -> Result<()>) -> Result<Self> {
        let stream = device.cuda_stream();
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED).w()?;
        let recorded = body();
        let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY;
        let graph = stream.end_capture(flags).w();
        recorded.and(graph.map(Self))
    }

    pub fn replay(&self) -> Result<()> {
        self.0.as_ref().map_or(Ok(()), |graph| graph.launch().w())
    }
}
