//! Tensor parallelism: each rank holds some of a decoder's heads, of its MLP's width and of its vocabulary.

#[cfg(any(test, feature = "nccl"))]
mod heartbeat;
#[cfg(feature = "nccl")]
mod nccl;

use super::parts::{sizes::Sizes, vocabulary::checked_ids};
use crate::error::ensure;
use crate::nn::request::{Request, requesting};
use crate::nn::shard::range_of;
use candle_core::{Result, Tensor};
use candle_nn::{VarBuilder, var_builder::Shard};
#[cfg(feature = "nccl")]
pub use nccl::NcclRanks;
use std::ops::Range;
use std::sync::Arc;

/// The processes, or threads, that run one model together, as one of them sees them. With the feature
/// `nccl`, `NcclRanks` is that for GPUs.
pub trait Ranks: Send + Sync {
    /// This one's number, from 0.
    fn rank(&self) -> usize;

    /// How many there are.
    fn world_size(&self) -> usize;

    /// The sum of all ranks' parts, which must be the same in each of them, to the bit. It may still be in flight.
    ///
    /// # Errors
    /// If another rank has gone.
    fn all_reduce(&self, part: &Tensor) -> Result<Tensor>;

    /// Waits for the sums that are in flight. A model calls it before it hands out a result.
    ///
    /// # Errors
    /// If one of them lacks a rank's part.
    fn confirm(&self) -> Result<()> {
        Ok(())
    }

    /// A model calls this when a pass fails part of the way. The other ranks' sums must then fail, and so
    /// must this one's from now on, since they would be out of step.
    fn abandon(&self);
}

/// What one rank does besides running its layers.
#[derive(Clone)]
pub(super) struct Share {
    ranks: Arc<dyn Ranks>,
    vocabulary: usize,
    /// Those whose rows of the embedding and of the head it holds.
    tokens: Range<usize>,
}

impl Share {
    pub fn new(ranks: Arc<dyn Ranks>, vb: &VarBuilder, whole: &Sizes) -> Result<Self> {
        let (rank, count, vocabulary) = (ranks.rank(), ranks.world_size(), whole.vocabulary);
        ensure!(rank < count, "rank {rank}: expected one below the world size of {count}");
        let sizes = [
            (whole.heads, "attention heads"),
            (whole.key_heads, "key and value heads"),
            (whole.intermediate, "features of its MLP"),
        ];
        for (size, kind) in sizes {
            ensure!(
                size.is_multiple_of(count),
                "{count} ranks: expected a number that divides the model's {size} {kind}"
            );
        }
        ensure!(
            count <= vocabulary,
            "{count} ranks: expected no more than the model's {vocabulary} tokens"
        );
        let request = Request::about(vb);
        ensure!(
            request.origin.is_some() && request.tracker.is_none(),
            "a builder that cannot read parts of a layer: expected one from `Checkpoint::var_builder`, which is not tracked"
        );
        Ok(Self { ranks, vocabulary, tokens: range_of(vocabulary, rank, count) })
    }

    /// The sizes of a model that is as wide as this rank's part.
    pub fn part_of(&self, whole: Sizes) -> Sizes {
        let [heads, key_heads, intermediate] = [whole.heads, whole.key_heads, whole.intermediate]
            .map(|size| size / self.ranks.world_size());
        Sizes { heads, key_heads, intermediate, vocabulary: self.tokens.len(), ..whole }
    }

    /// A builder whose layers are this rank's parts. Those that write the stream are cut along their inputs.
    pub fn cutting<'a>(&self, vb: VarBuilder<'a>) -> VarBuilder<'a> {
        let (rank, world_size) = (self.ranks.rank(), self.ranks.world_size());
        let amend = move |layer: &str, request: &mut Request| {
            let dim = usize::from(layer.ends_with("o_proj") || layer.ends_with("down_proj"));
            if let Some(origin) = &mut request.origin {
                origin.shard = Some(Shard { dim, rank, world_size });
            }
        };
        requesting(vb, amend, |_, _| {})
    }

    pub fn sum(&self, part: &Tensor) -> Result<Tensor> {
        self.ranks.all_reduce(part)
    }

    pub fn abandon(&self) {
        self.ranks.abandon()
    }

    pub fn confirm(&self) -> Result<()> {
        self.ranks.confirm()
    }

    /// Every token's vector, from `look_up` among this rank's own.
    pub fn embed(
        &self,
        tokens: &Tensor,
        look_up: impl Fn(&Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let ids = checked_ids(tokens, self.vocabulary)?;
        let own =
            |&id: &u32| self.tokens.contains(&(id as usize)).then(|| id - self.tokens.start as u32);
        let table = |cell: &dyn Fn(Option<u32>) -> u32| {
            Tensor::from_iter(ids.iter().map(own).map(cell), tokens.device())?
                .reshape(tokens.shape())
        };
        let own_rows = || {
            let rows = look_up(&table(&Option::unwrap_or_default)?)?;
            let is_own = table(&|id| id.is_some().into())?.to_dtype(rows.dtype())?.unsqueeze(2)?;
            self.sum(&rows.broadcast_mul(&is_own)?)
        };
        own_rows().inspect_err(|_| self.abandon())
    }

    /// From `[tokens, own vocabulary]` to `[tokens, vocabulary]`.
    pub fn join_logits(&self, own: Result<Tensor>) -> Result<Tensor> {
        let (before, after) = (self.tokens.start, self.vocabulary - self.tokens.end);
        let all = own.and_then(|own| self.sum(&own.pad_with_zeros(1, before, after)?));
        all.and_then(|all| self.confirm().map(|()| all)).inspect_err(|_| self.abandon())
    }
}

impl std::fmt::Debug for Share {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Share[rank {} of {}]", self.ranks.rank(), self.ranks.world_size())
    }
}
