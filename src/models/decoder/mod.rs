//! A decoder of any architecture, with its head and its cache.

pub(crate) mod constraints;
mod sampler;
pub(crate) mod scoring;

use super::config::Config;
use super::parallel::{Ranks, Share};
use super::parts::attention::{LayerCache, Positions, Room};
use super::parts::sublayer::{Stream, Sublayer};
use super::parts::{cache::Cache, vocabulary::Head};
use super::transformer::Transformer;
use crate::error::ensure;
use candle_core::{DType, Device, Result, Tensor};
use candle_nn::VarBuilder;
pub use sampler::Sampler;
use std::sync::Arc;

/// How many tokens go through the layers together. Longer prompts take several passes, which bounds
/// the memory of their activations.
fn piece_tokens(device: &Device) -> usize {
    if device.is_cpu() { 512 } else { 4096 }
}

/// A decoder, such as Llama. On the CPU, load it as f32.
#[derive(Debug, Clone)]
pub struct Llama {
    config: Config,
    pub(crate) body: Transformer,
    pub(crate) head: Head,
    cache_dtype: DType,
    device: Device,
    /// For one rank of several.
    share: Option<Share>,
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    uses_graphs: bool,
}

impl Llama {
    /// Loads the layers one after another, each as its builder asks.
    ///
    /// # Errors
    /// If the config is an encoder's, or a tensor is missing or has another shape.
    pub fn load(vb: VarBuilder, config: &Config) -> Result<Self> {
        Self::load_share(vb, config.clone(), None)
    }

    /// Loads one rank's part of a model that is too large for one device, and reads no other rank's weights.
    ///
    /// Every rank must then make the same calls with the same tokens, and each gets the whole result. Such
    /// a model records no CUDA graphs. What the builder prunes or rounds as it loads is chosen within each part.
    ///
    /// # Errors
    /// As for [`load`](Self::load), and if the model has experts, the builder is not a [`Checkpoint`](crate::io::Checkpoint)'s, the
    /// number of ranks does not divide the heads and the MLP's width, or a part would cut an N:M group or a
    /// group of inputs that share a scale.
    pub fn load_parallel(vb: VarBuilder, config: &Config, ranks: Arc<dyn Ranks>) -> Result<Self> {
        config.ties_head()?;
        config.check_no_experts("a model on several ranks")?;
        let share = Share::new(ranks, &vb, &config.sizes)?;
        let part = Config { sizes: share.part_of(config.sizes), ..config.clone() };
        Self::load_share(share.cutting(vb), part, Some(share))
    }

    fn load_share(vb: VarBuilder, config: Config, share: Option<Share>) -> Result<Self> {
        config.ties_head()?;
        let device = vb.device().clone();
        let prepare = if device.is_cuda() { Sublayer::with_joined_projections } else { Ok };
        let mut body = Transformer::load(&vb, &config, prepare)?;
        let is_rounded = body.linears().any(|layer| layer.precision() != crate::Precision::Exact);
        let halves_cache = is_rounded && device.is_cpu() && vb.dtype() == DType::F32;
        let cache_dtype = if halves_cache { DType::F16 } else { vb.dtype() };
        let head = Head::load(&mut body.embeddings.words, &config, vb.pp("lm_head"))?;
        body.embeddings.words.report_to(&config.architecture.words(&vb));
        Ok(Self { config, body, head, cache_dtype, device, share, uses_graphs: false })
    }

    /// On CUDA, records a decode step as a graph and replays it, so that the host no longer launches
    /// each kernel. That takes f16 or bf16, and heads that [`flash_attn`](crate::nn::flash_attn) has a kernel
    /// for. Experts must all be dense or all 2:4. Other models and devices run as before.
    ///
    /// It takes effect only in a program that has called [`allow_cuda_graphs`](super::allow_cuda_graphs).
    pub fn with_cuda_graphs(self) -> Self {
        // A recording would go on naming the memory of a tracked layer that has been replaced.
        let is_tracked = self.body.linears().any(|layer| layer.fixed().is_none());
        // Where experts have no kernel of their own, the host chooses which of them run.
        let is_fixed = !is_tracked
            && self
                .body
                .sublayers
                .iter()
                .filter_map(Sublayer::experts)
                .all(crate::nn::Experts::is_fused);
        Self { uses_graphs: self.device.is_cuda() && is_fixed && self.share.is_none(), ..self }
    }

    /// The logits after every token. The tokens follow those in the cache, and join them.
    ///
    /// # Shapes
    /// `[batch, tokens]` gives `[batch, tokens, vocabulary]` in f32.
    ///
    /// # Errors
    /// If a token is not in the vocabulary, or the model's context is full.
    pub fn forward(&self, tokens: &Tensor, cache: &mut Cache) -> Result<Tensor> {
        let hidden = self.hidden(tokens, cache)?;
        let (batch, count, _) = hidden.dims3()?;
        self.logits(&hidden.flatten_to(1)?)?.reshape((batch, count, ()))
    }

    /// As [`forward`](Self::forward), for the last token only: `[batch, vocabulary]`.
    pub fn next_logits(&self, tokens: &Tensor, cache: &mut Cache) -> Result<Tensor> {
        let mut last = None;
        self.in_pieces(tokens, cache, |hidden| last = Some(hidden))?;
        let hidden = last.expect("there is at least one token");
        self.logits(&hidden.narrow(1, hidden.dim(1)? - 1, 1)?.squeeze(1)?.contiguous()?)
    }

    /// `[tokens, hidden]` gives `[tokens, vocabulary]`.
    fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        match &self.share {
            Some(share) => share.join_logits(self.head.logits(hidden)),
            None => self.head.logits(hidden),
        }
    }

    /// Tells the other ranks if this one's part of a pass has failed.
    fn together<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|_| self.share.iter().for_each(Share::abandon))
    }

    fn embed(&self, tokens: &Tensor) -> Result<Tensor> {
        let look_up = |tokens: &Tensor| self.body.embeddings.words.look_up(tokens);
        let words = self
            .share
            .as_ref()
            .map_or_else(|| look_up(tokens), |share| share.embed(tokens, look_up));
        self.body.embeddings.scaled(words?)
    }

    /// As [`forward`](Self::forward), before the head: `[batch, tokens, hidden]`.
    pub fn hidden(&self, tokens: &Tensor, cache: &mut Cache) -> Result<Tensor> {
        let mut pieces = Vec::new();
        self.in_pieces(tokens, cache, |hidden| pieces.push(hidden))?;
        self.share.iter().try_for_each(Share::confirm)?;
        Tensor::cat(&pieces, 1)?.contiguous()
    }

    /// Gives `each` the final states of one piece of the tokens after another.
    fn in_pieces(
        &self,
        tokens: &Tensor,
        cache: &mut Cache,
        mut each: impl FnMut(Tensor),
    ) -> Result<()> {
        let ((batch, count), start) = (tokens.dims2()?, cache.positions);
        ensure!(batch * count > 0, "tokens of shape {:?}: expected at least one", tokens.dims());
        self.body.embeddings.check_context(start + count)?;
        cache.layers.resize_with(self.body.sublayers.len(), Default::default);
        // It grows by an eighth or more, and on CUDA seldom, since a step is then recorded again.
        let step = ((start + count).next_power_of_two() / 8).max(if self.device.is_cpu() {
            64
        } else {
            512
        });
        let room =
            Room { capacity: (start + count).next_multiple_of(step), dtype: self.cache_dtype };
        #[cfg(feature = "cuda")]
        match &self.device {
            Device::Cuda(device)
                if self.uses_graphs
                    && count == 1
                    && start > 0
                    && crate::ops::fused::has_cuda_kernel(
                        self.cache_dtype,
                        self.config.sizes.head_size,
                    )
                    && crate::cuda::Graph::is_possible(device) =>
            {
                each(self.replay_blocks(device, self.embed(tokens)?, cache, room)?);
                cache.positions += 1;
                return Ok(());
            }
            // This pass may move the cache, whose memory a recording names.
            _ => drop(cache.recorded.take()),
        }
        let (mut done, mut length) =
            (0, count.div_ceil((batch * count).div_ceil(piece_tokens(&self.device))));
        while done < count {
            let piece = tokens.narrow(1, done, length.min(count - done))?;
            let positions = self.body.embeddings.positions(start + done, piece.dim(1)?);
            let hidden = self.blocks(self.embed(&piece)?, &positions, &mut cache.layers, room)?;
            if hidden.track_op() && length < count {
                // Gradients do not pass through the cache, so all tokens must go together.
                length = count;
                continue;
            }
            each(hidden);
            done += length;
        }
        cache.positions += count;
        Ok(())
    }

    fn blocks(
        &self,
        embedded: Tensor,
        positions: &Positions,
        caches: &mut [LayerCache],
        room: Room,
    ) -> Result<Tensor> {
        let add_parts = |stream| match (stream, &self.share) {
            (Stream(stream, Some(part)), Some(share)) => {
                Ok(Stream(stream, Some(share.sum(&part)?)))
            }
            (whole, _) => Ok(whole),
        };
        self.together(self.body.run(embedded, positions, Some((caches, room)), add_parts))
    }

    /// One token for each text. It is recorded anew whenever the cache has grown.
    #[cfg(feature = "cuda")]
    fn replay_blocks(
        &self,
        device: &candle_core::CudaDevice,
        embedded: Tensor,
        cache: &mut Cache,
        room: Room,
    ) -> Result<Tensor> {
        let at = cache.positions;
        let inputs = [embedded, Tensor::new(&[at as u32], &self.device)?];
        let replay = match cache.recorded.take() {
            Some((replay, layers))
                if Arc::ptr_eq(&layers, &self.body.sublayers)
                    && replay.fits(&inputs[0], room.capacity) =>
            {
                replay
            }
            _ => {
                let positions = Positions {
                    replayed: Some(inputs[1].clone()),
                    ..self.body.embeddings.positions(at, 1)
                };
                super::parts::replay::Replay::record(device, &inputs, room.capacity, || {
                    let result =
                        self.blocks(inputs[0].clone(), &positions, &mut cache.layers, room)?;
                    ensure!(
                        !result.track_op(),
                        "gradients do not pass through a cache: expected an empty one"
                    );
                    Ok(result)
                })?
            }
        };
        cache.recorded.insert((replay, self.body.sublayers.clone())).0.run(&inputs)
    }

    /// The tokens that follow a prompt, until the model ends its text or its context is full.
    ///
    /// # Errors
    /// The first item is an error if the prompt is empty, longer than the context, or has an unknown token.
    pub fn generate(
        &self,
        prompt: &[u32],
        mut sampler: Sampler,
    ) -> impl Iterator<Item = Result<u32>> + use<'_> {
        let (mut cache, mut pending) = (Cache::default(), Some(prompt.to_vec()));
        sampler.note(prompt);
        std::iter::from_fn(move || {
            let tokens =
                Tensor::new(pending.take()?, &self.device).and_then(|tokens| tokens.unsqueeze(0));
            let next = tokens
                .and_then(|tokens| sampler.sample(&self.next_logits(&tokens, &mut cache)?.get(0)?));
            match next {
                Ok(token) if self.config.end_tokens.contains(&token) => return None,
                Ok(token) if cache.positions < self.config.context() => pending = Some(vec![token]),
                _ => {}
            }
            Some(next)
        })
    }

    /// Texts that the model writes from nothing, `[count, length]`, for calibration. One that ends is
    /// followed by the next. `progress` gets the number of tokens that each step adds.
    ///
    /// # Errors
    /// If a size is 0, or `length` is above the model's context.
    pub fn write_texts(
        &self,
        count: usize,
        length: usize,
        mut sampler: Sampler,
        mut progress: impl FnMut(usize),
    ) -> Result<Tensor> {
        /// More texts at once would be faster, but their cache would outgrow a small model.
        const TOGETHER: usize = 16;
        let most = self.config.context();
        ensure!(
            count > 0 && (1..=most).contains(&length),
            "{count} texts of {length} tokens: expected at least one, of 1 to {most}"
        );
        let mut texts = Vec::new();
        for first in (0..count).step_by(TOGETHER) {
            let (mut cache, mut own) =
                (Cache::default(), vec![Vec::new(); TOGETHER.min(count - first)]);
            let mut last = vec![self.config.first_token; own.len()];
            for _ in 0..length {
                let logits =
                    self.next_logits(&Tensor::new(last, &self.device)?.unsqueeze(1)?, &mut cache)?;
                let next = own
                    .iter_mut()
                    .enumerate()
                    .map(|(at, text)| sampler.sample_after(text, &logits.get(at)?));
                last = next.collect::<Result<_>>()?;
                progress(own.len());
            }
            texts.extend(own);
        }
        Tensor::new(texts, &self.device)
    }

    /// The bytes of its linear layers, its embedding and its head.
    pub fn size_in_bytes(&self) -> usize {
        self.body.size_in_bytes() + self.head.size_in_bytes()
    }
}
