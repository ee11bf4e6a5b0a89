//! The decoder of Llama, Mistral, Qwen2 and Qwen3.

use super::attention::{Attention, LayerCache, Positions};
use super::cache::Cache;
use super::config::{Config, Family, Fields};
use super::norms::rms_norm;
use super::sampler::Sampler;
use super::sublayer::{self, Layer, Mixer, Norm, Sublayer};
use super::vocabulary::{Head, Table};
use crate::error::ensure;
use candle_core::{D, DType, Device, IndexOp, Result, Tensor};
use candle_nn::{RmsNorm, VarBuilder};
use std::sync::Arc;

/// A Llama, Mistral, Qwen2 or Qwen3 decoder. On the CPU, load it as f32.
#[derive(Debug, Clone)]
pub struct Llama {
    config: Fields,
    embedding: Table,
    sublayers: Arc<[Sublayer]>,
    norm: RmsNorm,
    head: Head,
    device: Device,
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    uses_graphs: bool,
}

impl Llama {
    /// Loads the layers one after another, each as its builder asks.
    ///
    /// # Errors
    /// If the config is an encoder's, or a tensor is missing or has another shape.
    pub fn load(vb: VarBuilder, config: &Config) -> Result<Self> {
        ensure!(
            config.is_decoder(),
            "a BERT model: expected a decoder (llama, mistral, qwen2 or qwen3)"
        );
        let config = config.0.clone();
        let embedding = load_embedding(&vb, &config)?;
        let sublayers = (0..2 * config.blocks).map(|index| {
            let sublayer = load_sublayer(&vb, &config, index)?;
            if vb.device().is_cuda() { sublayer.with_fused_projections() } else { Ok(sublayer) }
        });
        Ok(Self {
            sublayers: sublayers.collect::<Result<_>>()?,
            norm: load_final_norm(&vb, &config)?,
            head: Head::load(&embedding, config.tie_word_embeddings, vb.pp("lm_head"))?,
            device: vb.device().clone(),
            uses_graphs: false,
            embedding,
            config,
        })
    }

    /// On CUDA, records a decode step as a graph and replays it, so that the host no longer launches
    /// each kernel. Other devices run as before.
    ///
    /// While a step is recorded, CUDA forbids every thread to wait for the whole GPU, and its driver
    /// may crash if one does. Creating or dropping a CUDA `Device` waits so: do neither on another
    /// thread while this model decodes.
    pub fn with_cuda_graphs(self) -> Self {
        Self { uses_graphs: self.device.is_cuda(), ..self }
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
        self.head.logits(&hidden.flatten_to(1)?)?.reshape((batch, count, ()))
    }

    /// As [`forward`](Self::forward), for the last token only: `[batch, vocabulary]`.
    pub fn next_logits(&self, tokens: &Tensor, cache: &mut Cache) -> Result<Tensor> {
        let hidden = self.hidden(tokens, cache)?;
        self.head.logits(&hidden.i((.., hidden.dim(1)? - 1))?.contiguous()?)
    }

    /// As [`forward`](Self::forward), before the head: `[batch, tokens, hidden]`.
    pub fn hidden(&self, tokens: &Tensor, cache: &mut Cache) -> Result<Tensor> {
        let stream = self.embedding.look_up(tokens)?;
        let range = cache.positions..cache.positions + tokens.dim(1)?;
        cache.layers.resize_with(self.sublayers.len(), Default::default);
        let stream = match &self.device {
            #[cfg(feature = "cuda")]
            Device::Cuda(device)
                if self.uses_graphs
                    && range.len() == 1
                    && range.start > 0
                    && crate::cuda::Graph::is_possible(device) =>
            {
                self.replay_blocks(device, &stream, cache)?
            }
            device => {
                // This pass may move the cache, whose memory a recording names.
                #[cfg(feature = "cuda")]
                drop(cache.recorded.take());
                let positions =
                    positions(&self.config, range.clone(), None, stream.dtype(), device)?;
                self.blocks(&stream, &positions, &mut cache.layers)?
            }
        };
        cache.positions = range.end;
        rms_norm(&self.norm, &stream)
    }

    fn blocks(
        &self,
        stream: &Tensor,
        positions: &Positions,
        caches: &mut [LayerCache],
    ) -> Result<Tensor> {
        self.sublayers.iter().zip(caches).try_fold(stream.clone(), |stream, (sublayer, cache)| {
            sublayer.forward(&stream, positions, Some(cache))
        })
    }

    /// One token for each text. It is recorded anew whenever the cache has grown.
    #[cfg(feature = "cuda")]
    fn replay_blocks(
        &self,
        device: &candle_core::CudaDevice,
        stream: &Tensor,
        cache: &mut Cache,
    ) -> Result<Tensor> {
        let (config, at) = (&self.config, cache.positions);
        let keys = [stream.dim(0)?, config.key_heads, 1, config.head_size];
        let positions = positions(config, at..at + 1, Some(&keys), stream.dtype(), &self.device)?;
        let replay = match cache.recorded.take() {
            Some((replay, layers))
                if Arc::ptr_eq(&layers, &self.sublayers) && replay.fits(stream, &positions) =>
            {
                replay
            }
            _ => super::replay::Replay::record(device, stream, &positions, |stream, positions| {
                let result = self.blocks(stream, positions, &mut cache.layers)?;
                ensure!(
                    !result.track_op(),
                    "gradients do not pass through a cache: expected an empty one"
                );
                Ok(result)
            })?,
        };
        cache.recorded.insert((replay, self.sublayers.clone())).0.run(stream, &positions)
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
            let (mut cache, mut steps) = (Cache::default(), Vec::new());
            let mut last = Tensor::new(
                vec![self.config.first_token(); TOGETHER.min(count - first)],
                &self.device,
            )?
            .unsqueeze(1)?;
            for _ in 0..length {
                let logits = self.next_logits(&last, &mut cache)?;
                let next = (0..logits.dim(0)?)
                    .map(|text| sampler.sample(&logits.get(text)?))
                    .collect::<Result<Vec<_>>>()?;
                progress(next.len());
                last = Tensor::new(next, &self.device)?.unsqueeze(1)?;
                steps.push(last.clone());
            }
            texts.push(Tensor::cat(&steps, 1)?);
        }
        Tensor::cat(&texts, 0)
    }

    /// The mean negative log-likelihood of each token after the first, given those before it. Its
    /// exponential is the perplexity.
    ///
    /// # Errors
    /// For fewer than two tokens, and as for [`forward`](Self::forward).
    pub fn loss(&self, tokens: &[u32]) -> Result<f64> {
        const PIECE: usize = 256;
        ensure!(tokens.len() >= 2, "a text of {} tokens: expected at least 2", tokens.len());
        let hidden =
            self.hidden(&Tensor::new(tokens, &self.device)?.unsqueeze(0)?, &mut Cache::default())?;
        let mut total = 0.0;
        for (index, targets) in tokens[1..].chunks(PIECE).enumerate() {
            let logits =
                self.head.logits(&hidden.get(0)?.narrow(0, index * PIECE, targets.len())?)?;
            let targets = Tensor::new(targets, &self.device)?.unsqueeze(1)?;
            let losses =
                (logits.log_sum_exp(D::Minus1)? - logits.gather(&targets, 1)?.squeeze(1)?)?;
            total += losses.to_vec1::<f32>()?.into_iter().map(f64::from).sum::<f64>();
        }
        Ok(total / (tokens.len() - 1) as f64)
    }

    /// The bytes of its linear layers, its embedding and its head.
    pub fn size_in_bytes(&self) -> usize {
        sublayer::size_in_bytes(&self.sublayers)
            + self.embedding.size_in_bytes()
            + self.head.size_in_bytes()
    }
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

pub(super) fn load_final_norm(vb: &VarBuilder, config: &Fields) -> Result<RmsNorm> {
    candle_nn::rms_norm(config.hidden_size, config.epsilon, body(vb).pp("norm"))
}

pub(super) fn positions(
    config: &Fields,
    range: std::ops::Range<usize>,
    replayed_keys: Option<&[usize]>,
    dtype: DType,
    device: &Device,
) -> Result<Positions> {
    let (end, most) = (range.end, config.context);
    ensure!(end <= most, "{end} positions: expected at most {most}, the model's context");
    let windows = (0..config.blocks).map(|block| config.window(block));
    Positions::causal(range, replayed_keys, &config.rope, windows, dtype, device)
}

/// Even indices are a block's attention, and odd ones its MLP.
pub(super) fn load_sublayer(vb: &VarBuilder, config: &Fields, index: usize) -> Result<Sublayer> {
    let (block, hidden) = (body(vb).pp(format!("layers.{}", index / 2)), config.hidden_size);
    let norm = |size, vb| candle_nn::rms_norm(size, config.epsilon, vb);
    if index % 2 == 1 {
        let (mlp, wide, bias) = (block.pp("mlp"), config.intermediate_size, config.biases[2]);
        let projection = |name| Layer::load(hidden, wide, bias, mlp.pp(name));
        return Ok(Sublayer {
            norm: Norm::Before(norm(hidden, block.pp("post_attention_layernorm"))?),
            in_projections: vec![projection("gate_proj")?, projection("up_proj")?],
            joined_widths: Vec::new(),
            mixer: Mixer::Activation(config.activation),
            out_projection: Layer::load(wide, hidden, bias, mlp.pp("down_proj"))?,
        });
    }
    let (attention, head_size) = (block.pp("self_attn"), config.head_size);
    let (queries, keys) = (config.heads * head_size, config.key_heads * head_size);
    let bias = config.biases[0];
    let projection = |name, outputs| Layer::load(hidden, outputs, bias, attention.pp(name));
    let norms = match config.family {
        Family::Qwen3 => Some([
            norm(head_size, attention.pp("q_norm"))?,
            norm(head_size, attention.pp("k_norm"))?,
        ]),
        _ => None,
    };
    Ok(Sublayer {
        norm: Norm::Before(norm(hidden, block.pp("input_layernorm"))?),
        in_projections: vec![
            projection("q_proj", queries)?,
            projection("k_proj", keys)?,
            projection("v_proj", keys)?,
        ],
        joined_widths: Vec::new(),
        mixer: Mixer::Attention(Attention { head_size, window: config.window(index / 2), norms }),
        out_projection: Layer::load(queries, hidden, config.biases[1], attention.pp("o_proj"))?,
    })
}
