//! Grouped-query attention, with rotary positions and a cache.

use super::rope::Rope;
use candle_core::{DType, Device, Result, Tensor};
use candle_nn::RmsNorm;

/// Keys and values, `[batch, heads, capacity, size]`.
#[derive(Debug, Default)]
pub(super) struct LayerCache([Option<Tensor>; 2]);

/// How many positions a cache has room for when it holds `positions`.
pub(super) fn capacity(positions: usize) -> usize {
    positions.next_power_of_two().max(64)
}

/// Writes `new` behind the earlier positions, and returns all that are attended to.
fn append(held: &mut Option<Tensor>, new: &Tensor, positions: &Positions) -> Result<Tensor> {
    let ((batch, heads, tokens, size), start) = (new.dims4()?, positions.start);
    let room = (batch, heads, capacity(start + tokens), size);
    let all = match held.clone() {
        Some(all) if all.dim(2)? >= room.2 => all,
        old => {
            let all = Tensor::zeros(room, new.dtype(), new.device())?;
            old.map_or(Ok(()), |old| all.slice_set(&old, 2, 0))?;
            all
        }
    };
    let all = held.insert(all);
    if let Some(slots) = &positions.slots {
        all.scatter_set(slots, new, 2)?;
        return all.narrow(2, 0, room.2);
    }
    all.slice_set(&new.detach(), 2, start)?;
    // A first pass needs nothing from the cache, which keeps its gradients whole.
    if start > 0 { all.narrow(2, 0, start + tokens) } else { Ok(new.clone()) }
}

/// Where the tokens of one pass stand.
#[derive(Debug, Clone, Default)]
pub(super) struct Positions {
    pub start: usize,
    /// Cosines and sines, `[tokens, size / 2]`.
    rotation: Option<(Tensor, Tensor)>,
    /// Added to the scores, to which it broadcasts as `[batch, heads, group, tokens, keys]`.
    masks: Vec<(Option<usize>, Tensor)>,
    /// For a step that is replayed: `start`, in the shape of a layer's new keys. Such a step attends
    /// to the cache's whole capacity, so that no shape changes from one position to the next.
    slots: Option<Tensor>,
}

impl Positions {
    /// For a decoder whose layers have the given `windows`. `replayed_keys` is the shape of the
    /// slots, for a step that has any.
    pub fn causal(
        range: std::ops::Range<usize>,
        replayed_keys: Option<&[usize]>,
        Rope { frequencies, gain, .. }: &Rope,
        windows: impl Iterator<Item = Option<usize>>,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let table = |wave: fn(f64) -> f64| {
            let row = |position| {
                frequencies
                    .iter()
                    .map(move |frequency| (gain * wave(position as f64 * frequency)) as f32)
            };
            let values: Vec<_> = range.clone().flat_map(row).collect();
            crate::ops::storage::upload(values, (range.len(), frequencies.len()), dtype, device)
        };
        let slots = replayed_keys.map(|dims| Tensor::full(range.start as u32, dims, device));
        let keys = if slots.is_some() { capacity(range.end) } else { range.end };
        let mut masks = Vec::new();
        for window in windows.collect::<std::collections::BTreeSet<_>>() {
            let reach = window.unwrap_or(usize::MAX);
            if slots.is_some() || range.len() > 1 || range.end > reach {
                let score = |query: usize, key| {
                    if key <= query && query - key < reach { 0f32 } else { f32::NEG_INFINITY }
                };
                let mut rows = crate::error::reserved(range.len().saturating_mul(keys))?;
                rows.extend(
                    range.clone().flat_map(|query| (0..keys).map(move |key| score(query, key))),
                );
                masks.push((window, Tensor::from_vec(rows, (range.len(), keys), device)?));
            }
        }
        let rotation = Some((table(f64::cos)?, table(f64::sin)?));
        Ok(Self { start: range.start, rotation, masks, slots: slots.transpose()? })
    }

    #[cfg(feature = "cuda")]
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        let rotation = self.rotation.iter().flat_map(|(cos, sin)| [cos, sin]);
        rotation.chain(self.masks.iter().map(|mask| &mask.1)).chain(&self.slots)
    }

    /// For an encoder. `attended` is `[batch, tokens]`, and zero for padding.
    pub fn padded(attended: &Tensor) -> Result<Self> {
        let (batch, tokens) = attended.dims2()?;
        let is_padding = attended.to_dtype(DType::F32)?.eq(0f32)?.to_dtype(DType::F32)?;
        let mask = (is_padding * -1e30)?.reshape((batch, 1, 1, 1, tokens))?;
        Ok(Self { masks: vec![(None, mask)], ..Self::default() })
    }
}

#[derive(Debug, Clone)]
pub(super) struct Attention {
    pub head_size: usize,
    pub window: Option<usize>,
    /// For each head's queries and keys.
    pub norms: Option<[RmsNorm; 2]>,
}

impl Attention {
    /// The inputs are `[batch, tokens, heads x size]`, and the result is like the queries.
    pub fn mix(
        &self,
        [q, k, v]: [&Tensor; 3],
        positions: &Positions,
        cache: Option<&mut LayerCache>,
    ) -> Result<Tensor> {
        let (batch, tokens, width) = q.dims3()?;
        let heads = |x: &Tensor| {
            x.reshape((batch, tokens, (), self.head_size))?.transpose(1, 2)?.contiguous()
        };
        let placed = |x: &Tensor, which: usize| {
            let x = heads(x)?;
            let x = self
                .norms
                .as_ref()
                .map_or(Ok(x.clone()), |norms| super::norms::rms_norm(&norms[which], &x))?;
            match &positions.rotation {
                Some((cos, sin)) if x.track_op() => candle_nn::rotary_emb::rope_slow(&x, cos, sin),
                Some((cos, sin)) => candle_nn::rotary_emb::rope(&x, cos, sin),
                None => Ok(x),
            }
        };
        let (q, mut k, mut v) = (placed(q, 0)?, placed(k, 1)?, heads(v)?);
        if let Some(LayerCache([keys, values])) = cache {
            crate::error::ensure!(
                positions.start == 0 || !q.track_op(),
                "gradients do not pass through a cache: expected an empty one"
            );
            (k, v) = (append(keys, &k, positions)?, append(values, &v, positions)?);
        }
        // The queries of a group become more rows for their one head of keys, which is not repeated.
        let (key_heads, keys) = (k.dim(1)?, k.dim(2)?);
        let q =
            (q.reshape((batch, key_heads, (), self.head_size))? / (self.head_size as f64).sqrt())?;
        let mut scores = q.matmul(&k.t()?)?.to_dtype(DType::F32)?;
        if let Some((_, mask)) = positions.masks.iter().find(|mask| mask.0 == self.window) {
            let masked =
                scores.reshape((batch, key_heads, (), tokens, keys))?.broadcast_add(mask)?;
            scores = masked.reshape(scores.shape())?;
        }
        let weights = match scores.track_op() {
            true => candle_nn::ops::softmax(&scores, candle_core::D::Minus1)?,
            false => candle_nn::ops::softmax_last_dim(&scores)?,
        };
        let mixed = weights.to_dtype(v.dtype())?.matmul(&v)?.reshape((
            batch,
            (),
            tokens,
            self.head_size,
        ))?;
        mixed.transpose(1, 2)?.reshape((batch, tokens, width))
    }
}
