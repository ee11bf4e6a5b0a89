//! For this crate's own tests and benchmarks: ways to force a kernel and to time one.
//!
//! Nothing here is part of the API, and any release may change it.

use candle_core::Result;

pub use crate::cpu::InstructionSet;
#[cfg(feature = "cuda")]
pub use crate::cuda::{Card, Plan};
pub use crate::timer::{Timer, copies_for};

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

/// The weights of a quantised layer that skips inputs, which have plans of their own.
pub fn matrix_of(layer: &crate::SparseInputLinear) -> Option<&crate::SparseMatrix> {
    layer.levels()
}

/// The same matrix in memory of its own.
pub fn copy_of(matrix: &crate::SparseMatrix) -> Result<crate::SparseMatrix> {
    matrix.copied()
}

/// The same layer in memory of its own.
pub fn copy_of_skipping(layer: &crate::SparseInputLinear) -> Result<crate::SparseInputLinear> {
    layer.copied()
}

/// The most bytes that the device's pool held for tensors and scratch while `body` ran.
#[cfg(feature = "cuda")]
pub fn peak_bytes(
    device: &candle_core::Device,
    body: impl FnOnce() -> Result<()>,
) -> Result<usize> {
    crate::cuda::pool::peak_bytes(device.as_cuda_device()?, body)
}
