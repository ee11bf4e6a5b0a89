//! Grouped-query attention, with rotary positions and a cache.

use crate::error::ensure;
use crate::format::Window;
use crate::ops::fused::{Lengths, Norm, Rotation, ScoreBias, Scores, Slot, attend};
use candle_core::{DType, Result, Tensor};

/// Keys and values, `[2, batch, heads, capacity, size]`.
#[derive(Debug, Default)]
pub struct LayerCache(Option<Tensor>);

impl LayerCache {
    /// The keys and values so far, in a tensor of at least the room's capacity.
    fn grown(
        &mut self,
        [batch, heads, size]: [usize; 3],
        room: Room,
        like: &Tensor,
    ) -> Result<&Tensor> {
        if let Some(held) = &self.0 {
            let (_, own_batch, own_heads, capacity, own_size) = held.dims5()?;
            ensure!(
                own_batch == batch,
                "a batch of {batch}: expected {own_batch}, as in the cache"
            );
            ensure!(
                (own_heads, own_size, held.dtype()) == (heads, size, room.dtype)
                    && held.device().same_device(like.device()),
                "a cache of another model: expected this model's, or a new one"
            );
            if capacity >= room.capacity {
                return Ok(self.0.insert(held.clone()));
            }
        }
        let larger =
            Tensor::zeros((2, batch, heads, room.capacity, size), room.dtype, like.device())?;
        self.0.as_ref().map_or(Ok(()), |held| larger.slice_set(held, 3, 0))?;
        Ok(self.0.insert(larger))
    }
}

/// What a pass needs of each layer's cache.
#[derive(Debug, Clone, Copy)]
pub struct Room {
    pub capacity: usize,
    pub dtype: DType,
}

/// Where the tokens of one pass stand.
#[derive(Debug, Clone, Default)]
pub struct Positions {
    /// One for each of the model's kinds of rotary positions.
    pub rotations: Vec<Rotation>,
    /// For a step that is replayed: its position, on the device. No shape then changes from one to the next.
    pub replayed: Option<Tensor>,
    /// For texts that lie one after another.
    pub lengths: Option<Lengths>,
    pub bias: Option<ScoreBias>,
}

#[derive(Debug, Clone)]
pub struct Attention {
    pub head_size: usize,
    /// How far a token sees, back and ahead.
    pub window: Window,
    /// The index of its rotary positions.
    pub rotary: Option<usize>,
    /// For each head's queries and keys.
    pub norms: Option<[Norm; 2]>,
    /// Of the scores, in place of one over the root of a head's size.
    pub scale: Option<f32>,
    /// If it has lost heads: which of the model's they are that it has, for a bias that all blocks share.
    pub kept_heads: Option<Tensor>,
}

impl Attention {
    /// The inputs are `[batch, tokens, heads x size]`, and the result is like the queries.
    pub fn mix(
        &self,
        [q, k, v]: [&Tensor; 3],
        positions: &Positions,
        cache: Option<(&mut LayerCache, Room)>,
        may_round: bool,
    ) -> Result<Tensor> {
        let size = self.head_size;
        // Unlike `reshape`, `unfold` does not copy a part of a wider tensor.
        let split = |x: &Tensor| {
            if x.track_op() {
                x.reshape((x.dim(0)?, x.dim(1)?, (), size))
            } else {
                x.unfold(2, size, size)
            }
        };
        let normed = |x: &Tensor, which: usize| match &self.norms {
            Some(norms) => norms[which].of(&split(x)?, None)?.reshape(x.shape()),
            None => Ok(x.clone()),
        };
        let (q, k) = (normed(q, 0)?, normed(k, 1)?);
        let own_bias = match (&positions.bias, &self.kept_heads) {
            (Some(ScoreBias::Relative(all)), Some(heads)) => {
                Some(ScoreBias::Relative(all.index_select(heads, 0)?))
            }
            _ => None,
        };
        let scores = Scores {
            lengths: positions.lengths.as_ref(),
            bias: own_bias.as_ref().or(positions.bias.as_ref()),
            position: positions.replayed.as_ref(),
            may_round,
            ..Scores::new(self.scale.unwrap_or((size as f32).sqrt().recip()), self.window)
        };
        let fresh = |q: &Tensor, k: &Tensor| attend([&split(q)?, &split(k)?, &split(v)?], scores);
        let mixed = match (self.rotary.map(|index| &positions.rotations[index]), cache) {
            (None, _) => fresh(&q, &k)?,
            (Some(rotation), None) => fresh(&rotation.of(&q)?, &rotation.of(&k)?)?,
            (Some(rotation), Some((cache, room))) => {
                let is_training = [&q, &k, v].iter().any(|operand| operand.track_op());
                ensure!(
                    rotation.positions.start == 0 || !is_training,
                    "gradients do not pass through a cache: expected an empty one"
                );
                let cache = cache.grown([k.dim(0)?, k.dim(2)? / size, size], room, &q)?;
                let rotated =
                    rotation.store([&q, &k, v], Slot { cache, position: scores.position })?;
                let length =
                    if scores.position.is_some() { room.capacity } else { rotation.positions.end };
                let cached = |which| cache.get(which)?.narrow(2, 0, length)?.transpose(1, 2);
                match is_training {
                    true => fresh(&rotated, &rotation.of(&k)?)?,
                    false => attend([&split(&rotated)?, &cached(0)?, &cached(1)?], scores)?,
                }
            }
        };
        mixed.reshape(q.shape())
    }
}
