//! The sparse types as Candle operators, over the kernels of `cpu` and `cuda`.

mod activations;
mod algebra;
mod arrays;
pub(crate) mod convolution;
pub(crate) mod dense;
pub(crate) mod derived;
pub(crate) mod experts;
pub(crate) mod fused;
pub(crate) mod held;
pub(crate) mod mask;
mod matrix;
pub(crate) mod pool;
pub(crate) mod product;
pub(crate) mod routes;
pub(crate) mod selection;
pub(crate) mod storage;
pub(crate) mod strided;
mod structure;
pub(crate) mod transpose;
pub(crate) mod widening;

pub use activations::SparseActivations;
pub use matrix::SparseMatrix;
pub(crate) use matrix::{round, round_at};
pub use structure::Structure;
