//! A decode step as a CUDA graph. Its several hundred launches take the host longer than the GPU
//! takes to run them.

use super::attention::Positions;
use crate::cuda::Graph;
use candle_core::{CudaDevice, Result, Tensor};

/// A recorded step, with the tensors that it reads and writes.
pub(super) struct Replay {
    graph: Graph,
    stream: Tensor,
    positions: Positions,
    hidden: Tensor,
}

impl Replay {
    /// `step` runs twice, and must give the same the second time. The replay is valid while all
    /// that `step` reads and writes stays where it is.
    pub fn record(
        device: &CudaDevice,
        stream: &Tensor,
        positions: &Positions,
        mut step: impl FnMut(&Tensor, &Positions) -> Result<Tensor>,
    ) -> Result<Self> {
        // The first run loads the kernels, and has Candle keep the strides that it would upload.
        let _keeps_strides = device.enable_cuda_graph_htod_cache();
        let hidden = step(stream, positions)?;
        let graph = Graph::capture(device, || hidden.slice_set(&step(stream, positions)?, 0, 0))?;
        Ok(Self { graph, stream: stream.clone(), positions: positions.clone(), hidden })
    }

    /// Whether it was recorded for inputs of these shapes.
    pub fn fits(&self, stream: &Tensor, positions: &Positions) -> bool {
        let held = self.positions.tensors().chain([&self.stream]);
        held.map(Tensor::shape).eq(positions.tensors().chain([stream]).map(Tensor::shape))
    }

    pub fn run(&self, stream: &Tensor, positions: &Positions) -> Result<Tensor> {
        let held = self.positions.tensors().chain([&self.stream]);
        for (held, new) in held.zip(positions.tensors().chain([stream])) {
            if held.id() != new.id() {
                held.slice_set(new, 0, 0)?;
            }
        }
        self.graph.replay()?;
        self.hidden.copy()
    }
}

impl std::fmt::Debug for Replay {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Replay[{:?}]", self.stream.dims())
    }
}
