//! Packed layouts, module loading and launches. The kernels themselves are in `kernels/`.

pub(crate) mod activations;
pub(crate) mod attention;
mod boxes;
mod by_input;
mod candidates;
mod csr;
mod dense;
mod format;
mod gpu;
mod graph;
mod input;
mod matrix;
mod memory;
mod narrow;
mod plan;
pub(crate) mod prune;
mod row_bitmap;
pub(crate) mod rowwise;
mod structure;
mod table;
mod tiles;

pub use gpu::with_portable_kernels;
pub(crate) use graph::Graph;
pub(crate) use input::{Input, Reading};
pub(crate) use matrix::Matrix;
pub(crate) use memory::peak_bytes;
pub use plan::Plan;
pub(crate) use structure::Structure;
