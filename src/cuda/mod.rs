//! Packed layouts, module loading and launches. The kernels themselves are in `kernels/`.

pub(crate) mod activations;
mod algebra;
pub(crate) mod attention;
pub(crate) mod attention_gradient;
mod block_steps;
mod boxes;
mod by_input;
mod by_output;
mod candidates;
pub(crate) mod convolution;
mod cost;
mod csr;
mod dense;
pub(crate) mod experts;
mod format;
mod gpu;
mod graph;
mod input;
mod matrix;
mod memory;
#[cfg(feature = "nccl")]
pub(crate) mod nccl;
mod plan;
pub(crate) mod pool;
pub(crate) mod prune;
mod quantized;
pub(crate) mod routes;
mod row_bitmap;
pub(crate) mod rowwise;
mod sort;
mod structure;
mod table;
mod tiles;
pub(crate) mod training;

pub(crate) use algebra::Rows;
pub use gpu::Card;
pub(crate) use graph::Graph;
pub(crate) use input::{Input, Reading};
pub(crate) use matrix::Matrix;
pub use plan::Plan;
pub(crate) use structure::Structure;
