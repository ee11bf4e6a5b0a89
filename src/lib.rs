//! Sparse layers for Candle: a pruned model that is smaller and faster, on the CPU and on CUDA.
//!
//! - [`SparseLinear`] replaces `candle_nn::Linear`, and [`SparseMatrix`] is its weight.
//! - [`Pattern`] says which weights may go, and [`Precision`] how the others are stored.
//! - [`nn`] replaces all of `candle_nn`, and [`pruned`] and [`quantized`] then compress a whole model as it loads.
//! - [`tracked`] calibrates, trains and saves any such model in place, and [`recover`] wins back what it lost.
//! - [`SparseActivations`] holds each token's largest entries, and [`SparseInputLinear`] skips the rest.
//! - [`Structure`] has sparse algebra with gradients, for graphs and ratings.
//! - [`TrainableSparseLinear`] fine-tunes a pruned layer.
//! - [`calibrate`] prunes with sample inputs, which loses far less than magnitude does.
//! - [`io`] reads checkpoints and matrix files, and [`models`] has transformers to run. With the
//!   feature `embed`, those include an embedder and a reranker.
//! - With the feature `pipeline`, the module `pipeline` does all that the command does with a model's folder.
//! - With the feature `burn`, the module `burn` has the same layers for Burn.
//!
//! The hidden module `tuning` serves this crate's own benchmarks. It is no part of the API.
#![warn(missing_docs, clippy::undocumented_unsafe_blocks)]
// The builds with `pipeline` find what is really unused.
#![cfg_attr(not(feature = "pipeline"), allow(dead_code, unused_imports))]

mod element;
mod error;
mod lock;
mod pattern;
mod precision;

mod cpu;
#[cfg(any(feature = "candle", feature = "burn"))]
mod fit;
mod format;
mod prune;

#[cfg(feature = "burn")]
pub mod burn;
#[cfg(feature = "candle")]
pub mod calibrate;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "candle")]
pub mod io;
#[cfg(feature = "candle")]
pub mod models;
#[cfg(feature = "candle")]
pub mod nn;
#[cfg(feature = "candle")]
mod ops;
#[cfg(feature = "pipeline")]
pub mod pipeline;
#[cfg(feature = "candle")]
pub mod recover;
#[cfg(feature = "candle")]
mod timer;
#[cfg(feature = "candle")]
#[doc(hidden)]
pub mod tuning;

pub use error::Error;
pub use pattern::Pattern;
pub use precision::Precision;
pub use prune::{BlockStats, CubicSchedule};
#[cfg(feature = "candle")]
pub use {
    nn::request::{pruned, quantized},
    nn::sparse_input::SparseInputLinear,
    nn::sparse_linear::SparseLinear,
    nn::tracked::{TrackedLayers, tracked},
    nn::trainable::TrainableSparseLinear,
    ops::{SparseActivations, SparseMatrix, Structure},
};
