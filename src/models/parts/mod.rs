//! What the architectures are built from.

pub mod attention;
pub mod cache;
#[cfg(feature = "embed")]
pub mod classifier;
pub mod embeddings;
pub mod mixture;
#[cfg(feature = "cuda")]
pub mod replay;
pub mod rope;
pub mod sizes;
pub mod sublayer;
pub mod vocabulary;
