//! Grouped-query attention, with rotary positions and a cache.

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::RmsNorm;

/// The keys and values of the tokens that a decoder has seen. A new one is empty.
#[derive(Debug, Default)]
pub struct Cache {
    pub(super) positions: usize,
    pub(super) layers: Vec<LayerCache>,
}

impl Cache {
    /// How many positions it holds.
    pub fn positions(&self) -> usize {
        self.positions
    }
}

/// Keys and values, `[batch, heads, capacity, size]`.
#[derive(Debug, Default)]
pub(super) struct LayerCache([Option<Tensor>; 2]);

/// Writes `new` behind the first `start` positions, and returns them all.
fn append(held: &mut Option<Tensor>, new: &Tensor, start: usize) -> Result<Tensor> {
    let (batch, heads, tokens, size) = new.dims4()?;
    let all = match held.take() {
        Some(all) if all.dim(2)? >= start + tokens => all,
        old => {
            let capacity = (start + tokens).next_power_of_two().max(64);
            let all = Tensor::zeros((batch, heads, capacity, size), new.dtype(), new.device())?;
            old.map_or(Ok(()), |old| all.slice_set(&old, 2, 0))?;
            all
        }
    };
    held.insert(all).slice_set(&new.detach(), 2, start)?;
    // A first pass needs nothing from the cache, which keeps its gradients whole.
    match held {
        Some(all) if start > 0 => all.narrow(2, 0, start + tokens),
        _ => Ok(new.clone()),
    }
}

/// Where the tokens of one pass stand.
#[derive(Debug, Clone, Default)]
pub(super) struct Positions {
    pub start: usize,
    /// Cosines and sines, `[tokens, size / 2]`.
    rotation: Option<(Tensor, Tensor)>,
    /// Added to the scores, to which it broadcasts as `[batch, heads, group, tokens, keys]`.
    masks: Vec<(Option<usize>, Tensor)>,
}

impl Positions {
    /// For a decoder whose layers have the given `windows`.
    pub fn causal(
        range: std::ops::Range<usize>,
        frequencies: &[f64],
        windows: impl Iterator<Item = Option<usize>>,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let table = |wave: fn(f64) -> f64| {
            let row = |position| {
                frequencies.iter().map(move |frequency| wave(position as f64 * frequency) as f32)
            };
            let values: Vec<_> = range.clone().flat_map(row).collect();
            crate::ops::storage::upload(values, (range.len(), frequencies.len()), dtype, device)
        };
        let mut masks = Vec::new();
        for window in windows.collect::<std::collections::BTreeSet<_>>() {
            let reach = window.unwrap_or(usize::MAX);
            if range.len() > 1 || range.end > reach {
                let score = |query: usize, key| {
                    if key <= query && query - key < reach { 0f32 } else { f32::NEG_INFINITY }
                };
                let rows = range
                    .clone()
                    .flat_map(|query| (0..range.end).map(move |key| score(query, key)));
                masks.push((
                    window,
                    Tensor::from_iter(rows, device)?.reshape((range.len(), range.end))?,
                ));
            }
        }
        Ok(Self { start: range.start, rotation: Some((table(f64::cos)?, table(f64::sin)?)), masks })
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
                .map_or(Ok(x.clone()), |norms| super::sublayer::rms_norm(&norms[which], &x))?;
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
            (k, v) = (append(keys, &k, positions.start)?, append(values, &v, positions.start)?);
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
