//! The decoder of Llama, Mistral, Qwen2 and Qwen3.

mod scoring;

use super::attention::{Attention, LayerCache, Positions, Room};
use super::cache::Cache;
use super::config::{Config, Family, Fields};
use super::parallel::{Ranks, Share};
use super::sampler::Sampler;
use super::sublayer::{self, Layer, Mixer, Norm, Projections, Stream, Sublayer};
use super::vocabulary::{Head, Table};
use crate::error::ensure;
use crate::ops::fused::{self, Rotary};
use candle_core::{DType, Device, Result, Tensor};
use candle_nn::VarBuilder;
pub use scoring::top_tokens_in_turns;
use std::sync::Arc;

/// How many tokens go through the layers together. Longer prompts take several passes, which bounds
/// the memory of their activations.
fn piece_tokens(device: &Device) -> usize {
    if device.is_cpu() { 512 } else { 4096 }
}

/// A Llama, Mistral, Qwen2 or Qwen3 decoder. On the CPU, load it as f32.
#[derive(Debug, Clone)]
pub struct Llama {
    config: Fields,
    embedding: Table,
    sublayers: Arc<[Sublayer]>,
    norm: fused::Norm,
    rotary: Rotary,
    cache_dtype: DType,
    head: Head,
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
        Self::load_share(vb, decoder_fields(config)?.clone(), None)
    }

    /// Loads one rank's part of a model that is too large for one device, and reads no other rank's weights.
    ///
    /// Every rank must then make the same calls with the same tokens, and each gets the whole result. Such
    /// a model records no CUDA graphs. What the builder prunes or rounds as it loads is chosen within each part.
    ///
    /// # Errors
    /// As for [`load`](Self::load), and if the builder is not a [`Checkpoint`](crate::io::Checkpoint)'s, the
    /// number of ranks does not divide the heads and the MLP's width, or a part would cut an N:M group or a
    /// group of inputs that share a scale.
    pub fn load_parallel(vb: VarBuilder, config: &Config, ranks: Arc<dyn Ranks>) -> Result<Self> {
        let config = decoder_fields(config)?;
        let share = Share::new(ranks, &vb, config)?;
        Self::load_share(share.cutting(vb), share.narrowed(config), Some(share))
    }

    fn load_share(vb: VarBuilder, config: Fields, share: Option<Share>) -> Result<Self> {
        let mut embedding = load_embedding(&vb, &config)?;
        let sublayers = (0..2 * config.blocks).map(|index| {
            let sublayer = load_sublayer(&vb, &config, index)?;
            if vb.device().is_cuda() { sublayer.with_joined_projections() } else { Ok(sublayer) }
        });
        let sublayers: Arc<[_]> = sublayers.collect::<Result<_>>()?;
        let is_narrow = sublayers
            .iter()
            .flat_map(Sublayer::layers)
            .any(|layer| layer.linear.precision() != crate::Precision::Exact);
        let halves_cache = is_narrow && vb.device().is_cpu() && vb.dtype() == DType::F32;
        let head = Head::load(&mut embedding, config.tie_word_embeddings, vb.pp("lm_head"))?;
        embedding.report_to(&vb.pp(embedding_name(&vb, &config)));
        Ok(Self {
            sublayers,
            norm: load_final_norm(&vb, &config)?,
            rotary: rotary(&config, vb.device())?,
            cache_dtype: if halves_cache { DType::F16 } else { vb.dtype() },
            head,
            device: vb.device().clone(),
            uses_graphs: false,
            share,
            embedding,
            config,
        })
    }

    /// On CUDA, records a decode step as a graph and replays it, so that the host no longer launches
    /// each kernel. That takes f16 or bf16, and heads that [`flash_attn`](crate::nn::flash_attn) has a kernel
    /// for. Other models and devices run as before.
    ///
    /// It takes effect only in a program that has called [`allow_cuda_graphs`](super::allow_cuda_graphs).
    pub fn with_cuda_graphs(self) -> Self {
        // A recording would go on naming the memory of a tracked layer that has been replaced.
        let is_tracked = self
            .sublayers
            .iter()
            .flat_map(Sublayer::layers)
            .any(|layer| layer.linear.fixed().is_none());
        Self { uses_graphs: self.device.is_cuda() && !is_tracked && self.share.is_none(), ..self }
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
        let look_up = |tokens: &Tensor| self.embedding.look_up(tokens);
        self.share.as_ref().map_or_else(|| look_up(tokens), |share| share.embed(tokens, look_up))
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
        check_context(&self.config, start + count)?;
        cache.layers.resize_with(self.sublayers.len(), Default::default);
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
                    && fused::has_cuda_kernel(self.cache_dtype, self.config.head_size)
                    && crate::cuda::Graph::is_possible(device) =>
            {
                each(self.replay_blocks(device, self.embedding.look_up(tokens)?, cache, room)?);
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
            let rotation = Some(self.rotary.at(start + done..start + done + piece.dim(1)?));
            let hidden = self.blocks(
                self.embed(&piece)?,
                &Positions { rotation, ..Positions::default() },
                &mut cache.layers,
                room,
            )?;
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
        let pass = |stream, (sublayer, cache): (&Sublayer, _)| match (
            sublayer.forward(stream, positions, Some((cache, room)))?,
            &self.share,
        ) {
            (Stream(stream, Some(part)), Some(share)) => {
                share.sum(&part).map(|sum| Stream(stream, Some(sum)))
            }
            (whole, _) => Ok(whole),
        };
        let Stream(stream, pending) = self
            .together(self.sublayers.iter().zip(caches).try_fold(Stream(embedded, None), pass))?;
        self.together(self.norm.of(&stream, pending.as_ref()))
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
                if Arc::ptr_eq(&layers, &self.sublayers)
                    && replay.fits(&inputs[0], room.capacity) =>
            {
                replay
            }
            _ => {
                let (rotation, replayed) =
                    (Some(self.rotary.at(at..at + 1)), Some(inputs[1].clone()));
                let positions = Positions { rotation, replayed, ..Positions::default() };
                super::replay::Replay::record(device, &inputs, room.capacity, || {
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
        cache.recorded.insert((replay, self.sublayers.clone())).0.run(&inputs)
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
                Ok(token) if self.config.is_end(token) => return None,
                Ok(token) if cache.positions < self.config.context => pending = Some(vec![token]),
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
        let most = self.config.context;
        ensure!(
            count > 0 && (1..=most).contains(&length),
            "{count} texts of {length} tokens: expected at least one, of 1 to {most}"
        );
        let mut texts = Vec::new();
        for first in (0..count).step_by(TOGETHER) {
            let (mut cache, mut own) =
                (Cache::default(), vec![Vec::new(); TOGETHER.min(count - first)]);
            let mut last = vec![self.config.first_token(); own.len()];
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

    /// As [`hidden`](Self::hidden), with no cache and in one piece, for training.
    #[cfg(feature = "embed")]
    pub(super) fn states(&self, tokens: &Tensor) -> Result<Tensor> {
        let positions =
            Positions { rotation: Some(self.rotary.at(0..tokens.dim(1)?)), ..Positions::default() };
        let pass = |stream, sublayer: &Sublayer| sublayer.forward(stream, &positions, None);
        let Stream(stream, pending) =
            self.sublayers.iter().try_fold(Stream(self.embedding.look_up(tokens)?, None), pass)?;
        self.norm.of(&stream, pending.as_ref())
    }

    #[cfg(feature = "embed")]
    pub(super) fn head_weight(&self) -> Result<Tensor> {
        self.head.to_dense()?.to_dtype(self.norm.weight.dtype())
    }

    /// The bytes of its linear layers, its embedding and its head.
    pub fn size_in_bytes(&self) -> usize {
        sublayer::size_in_bytes(&self.sublayers)
            + self.embedding.size_in_bytes()
            + self.head.size_in_bytes()
    }
}

fn decoder_fields(config: &Config) -> Result<&Fields> {
    ensure!(
        config.is_decoder(),
        "an encoder, such as BERT: expected a decoder (llama, mistral, qwen2 or qwen3)"
    );
    Ok(&config.0)
}

pub(super) fn load_embedding(vb: &VarBuilder, config: &Fields) -> Result<Table> {
    Table::load((config.vocab_size, config.hidden_size), &vb.pp(embedding_name(vb, config)))
}

/// A model that was saved without its head has no `model.` before its names.
fn body<'a>(vb: &VarBuilder<'a>) -> VarBuilder<'a> {
    if is_bare(vb) { vb.clone() } else { vb.pp("model") }
}

fn is_bare(vb: &VarBuilder) -> bool {
    vb.contains_tensor("norm.weight") && !vb.contains_tensor("model.norm.weight")
}

/// A tied matrix may be stored under either of its names.
pub(super) fn embedding_name(vb: &VarBuilder, config: &Fields) -> &'static str {
    let own = if is_bare(vb) { "embed_tokens" } else { "model.embed_tokens" };
    let has = |name: &str| vb.contains_tensor(&format!("{name}.weight"));
    if config.tie_word_embeddings && !has(own) && has("lm_head") { "lm_head" } else { own }
}

fn load_norm(size: usize, config: &Fields, vb: VarBuilder) -> Result<fused::Norm> {
    Ok(crate::nn::rms_norm(size, config.epsilon, vb)?.into_inner().0)
}

pub(super) fn load_final_norm(vb: &VarBuilder, config: &Fields) -> Result<fused::Norm> {
    load_norm(config.hidden_size, config, body(vb).pp("norm"))
}

pub(super) fn rotary(config: &Fields, device: &Device) -> Result<Rotary> {
    ensure!(
        config.head_size.is_multiple_of(2),
        "heads of size {}: expected an even one to rotate",
        config.head_size
    );
    Rotary::new(&config.rope.frequencies, config.rope.gain, device)
}

pub(super) fn check_context(config: &Fields, end: usize) -> Result<()> {
    ensure!(
        end <= config.context,
        "{end} positions: expected at most {}, the model's context",
        config.context
    );
    Ok(())
}

/// Even indices are a block's attention, and odd ones its MLP.
pub(super) fn load_sublayer(vb: &VarBuilder, config: &Fields, index: usize) -> Result<Sublayer> {
    let (block, hidden) = (body(vb).pp(format!("layers.{}", index / 2)), config.hidden_size);
    let norm = |size, vb| load_norm(size, config, vb);
    if index % 2 == 1 {
        let (mlp, wide, bias) = (block.pp("mlp"), config.intermediate_size, config.biases[2]);
        return Ok(Sublayer {
            norm: Norm::Before(norm(hidden, block.pp("post_attention_layernorm"))?),
            in_projections: Projections::load(
                hidden,
                &["gate_proj", "up_proj"].map(|name| (wide, mlp.pp(name))),
                bias,
            )?,
            mixer: Mixer::Activation(config.activation),
            out_projection: Layer::load(wide, hidden, bias, mlp.pp("down_proj"))?,
        });
    }
    let (attention, head_size) = (block.pp("self_attn"), config.head_size);
    let (queries, keys) = (config.heads * head_size, config.key_heads * head_size);
    let projections = [(queries, "q_proj"), (keys, "k_proj"), (keys, "v_proj")]
        .map(|(outputs, name)| (outputs, attention.pp(name)));
    let norms = match config.family {
        Family::Qwen3 => Some([
            norm(head_size, attention.pp("q_norm"))?,
            norm(head_size, attention.pp("k_norm"))?,
        ]),
        _ => None,
    };
    Ok(Sublayer {
        norm: Norm::Before(norm(hidden, block.pp("input_layernorm"))?),
        in_projections: Projections::load(hidden, &projections, config.biases[0])?,
        mixer: Mixer::Attention(Attention { head_size, window: config.window(index / 2), norms }),
        out_projection: Layer::load(queries, hidden, config.biases[1], attention.pp("o_proj"))?,
    })
}
