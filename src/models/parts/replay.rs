//! A decode step as a CUDA graph. Its several hundred launches take the host longer than the GPU
//! takes to run them.

use crate::cuda::Graph;
use candle_core::{CudaDevice, Result, Tensor};

/// A recorded step, with the tensors that it reads and writes.
pub struct Replay {
    graph: Graph,
    /// The embedded tokens, and their position.
    inputs: [Tensor; 2],
    hidden: Tensor,
    capacity: usize,
}

impl Replay {
    /// `step` runs twice, and must give the same the second time. The replay is valid while all
    /// that `step` reads and writes stays where it is.
    pub fn record(
        device: &CudaDevice,
        inputs: &[Tensor; 2],
        capacity: usize,
        mut step: impl FnMut() -> Result<Tensor>,
    ) -> Result<Self> {
        // The first run loads the kernels, and has Candle keep the strides that it would upload.
        let _keeps_strides = device.enable_cuda_graph_htod_cache();
        let hidden = step()?;
        let graph = Graph::capture(device, || hidden.slice_set(&step()?, 0, 0))?;
        Ok(Self { graph, inputs: inputs.clone(), hidden, capacity })
    }

    /// Whether it was recorded for this batch, and a cache of this capacity.
    pub fn fits(&self, stream: &Tensor, capacity: usize) -> bool {
        self.inputs[0].shape() == stream.shape() && self.capacity == capacity
    }

    pub fn run(&self, inputs: &[Tensor; 2]) -> Result<Tensor> {
        for (held, new) in
            self.inputs.iter().zip(inputs).filter(|(held, new)| held.id() != new.id())
        {
            held.slice_set(new, 0, 0)?;
        }
        self.graph.replay()?;
        self.hidden.copy()
    }
}

impl std::fmt::Debug for Replay {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Replay[{:?}]", self.hidden.dims())
    }
}
