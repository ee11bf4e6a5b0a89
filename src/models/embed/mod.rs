//! Encoders from text to vectors and scores, as sentence-transformers runs them.

mod embedder;
mod encoder;
pub(crate) mod folder;
mod modules;
mod ranker;
mod reader;
#[cfg(feature = "pipeline")]
pub(crate) mod tagger;

pub use embedder::Embedder;
pub use ranker::Ranker;
#[cfg(feature = "pipeline")]
pub(crate) use {encoder::Encoder, reader::Reader};
