//! Transformers that are built on the swap of [`nn`](crate::nn), so that any layer may be sparse.

mod attention;
mod bert;
mod cache;
mod config;
pub(crate) mod constraints;
#[cfg(feature = "embed")]
pub(crate) mod embed;
mod job;
#[cfg(feature = "embed")]
pub(crate) mod lessons;
pub(crate) mod llama;
mod parallel;
mod pruning;
#[cfg(feature = "cuda")]
mod replay;
mod roles;
mod rope;
mod sampler;
mod stacks;
mod streams;
mod sublayer;
#[cfg(feature = "embed")]
pub(crate) mod tokenizer;
#[cfg(feature = "embed")]
pub(crate) mod tuition;
mod vocabulary;

pub use bert::Bert;
pub use cache::Cache;
pub use config::Config;
#[cfg(feature = "embed")]
pub use embed::{Embedder, Ranker};
pub use llama::Llama;
#[cfg(feature = "nccl")]
pub use parallel::NcclRanks;
pub use parallel::Ranks;
pub use pruning::Pruner;
pub use sampler::Sampler;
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
