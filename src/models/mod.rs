//! Transformers that are built on the swap of [`nn`](crate::nn), so that any layer may be sparse.

mod arch;
mod config;
pub(crate) mod decoder;
#[cfg(feature = "embed")]
pub(crate) mod embed;
mod encoder;
mod parallel;
pub(crate) mod parts;
pub(crate) mod pruner;
#[cfg(feature = "embed")]
pub(crate) mod tokenizer;
pub(crate) mod transformer;

pub use config::Config;
pub use decoder::{Llama, Sampler};
#[cfg(feature = "embed")]
pub use embed::{Embedder, Ranker};
pub use encoder::Bert;
#[cfg(feature = "nccl")]
pub use parallel::NcclRanks;
pub use parallel::Ranks;
pub use parts::cache::Cache;
pub use pruner::Pruner;

#[cfg(feature = "embed")]
pub use tokenizer::Tokenizer;

/// Lets the models that ask for it by [`Llama::with_cuda_graphs`] record CUDA graphs, from now on. Without the feature
/// `cuda` it does nothing.
///
/// # Safety
/// While such a model decodes, no other thread may wait for its whole GPU: CUDA's driver crashes if one does so during
/// a recording. Creating or dropping a CUDA `Device` waits so.
pub unsafe fn allow_cuda_graphs() {
    #[cfg(feature = "cuda")]
    crate::cuda::Graph::allow();
}
