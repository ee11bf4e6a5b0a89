//! Encoders from text to vectors and scores, as sentence-transformers runs them.

mod embedder;
mod encoder;
mod folder;
mod modules;
mod ranker;
mod reader;

pub use embedder::Embedder;
pub use ranker::Ranker;
pub use reader::Reader;
