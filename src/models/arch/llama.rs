//! The decoder of Llama, Mistral, Qwen2 and Qwen3, and of the mixtures of experts that are built on it.

use super::{Architecture, Model, mixtures::Mixtures};
use crate::error::{ensure, fail};
use crate::format::{Window, text::Settings};
use crate::models::parts::sizes::{MAX_SIZE, Sizes, epsilon, size};
use crate::models::parts::sublayer::{Layer, Mixer, Norm, Projections, Sublayer};
use crate::models::parts::{
    attention::Attention, embeddings::Embeddings, rope::Rope, vocabulary::Table,
};
use crate::nn::{GatedMlp, experts::stored_cutoffs};
use crate::ops::fused;
use candle_core::Result;
use candle_nn::{Activation, VarBuilder};
use std::sync::Arc;

#[derive(Debug)]
struct Llama {
    activation: Activation,
    epsilon: f64,
    rope: Rope,
    windows: Windows,
    is_tied: bool,
    /// Of q, k and v, of the attention's output, and of the MLP.
    biases: [bool; 3],
    /// Whether each head's queries and keys are normed.
    norms_heads: bool,
    mixtures: Option<Mixtures>,
    gains: Gains,
}

/// Granite's factors.
#[derive(Debug, Clone, Copy)]
struct Gains {
    embedding: f64,
    /// Of each sublayer's output. The stream is held divided by it instead, which only the norms' epsilon sees.
    residual: f64,
    scores: Option<f32>,
    logits: f64,
}

impl Gains {
    fn read(config: &Settings, family: &str) -> Result<Self> {
        let is_scaled = family == "granitemoe";
        let gain = |key: &str| {
            let gain = if is_scaled { config.get_or(key, 1.0)? } else { 1.0 };
            ensure!((1e-6..=1e6).contains(&gain), "{key} is {gain}: expected 1e-6 to 1e6");
            Ok::<f64, candle_core::Error>(gain)
        };
        Ok(Self {
            embedding: gain("embedding_multiplier")?,
            residual: gain("residual_multiplier")?,
            scores: Some(gain("attention_multiplier")? as f32).filter(|_| is_scaled),
            logits: gain("logits_scaling")?.recip(),
        })
    }
}

/// How many positions a token sees, itself included, in the blocks where that is limited.
#[derive(Debug)]
enum Windows {
    From(usize, Option<usize>),
    Listed(Vec<Option<usize>>),
}

pub fn read(config: &Settings) -> Result<Model> {
    let (family, usual) =
        (config["model_type"].as_str().unwrap_or(""), Sizes::read(config, Sizes::KEYS)?);
    let usual_keys = match family {
        "mixtral" => 8,
        "qwen3_moe" => 4,
        _ => usual.heads,
    };
    let key_heads = size(config, "num_key_value_heads", Some(usual_keys))?;
    let head_size =
        size(config, "head_dim", Some(if family == "qwen3" { 128 } else { usual.head_size }))?;
    let mut sizes = Sizes { key_heads, head_size, ..usual }.checked(true)?;
    let mut keys = config.values.clone();
    if family == "mixtral" {
        keys.entry("rope_theta").or_insert(1e6.into());
    }
    let rope = Rope::from_config(&keys.into(), head_size, sizes.context)?;
    sizes.context = rope.reach.map_or(sizes.context, |reach| reach.clamp(sizes.context, MAX_SIZE));
    let bias = config.get_or("attention_bias", false)?;
    let gains = Gains::read(config, family)?;
    let epsilon = epsilon(config, "rms_norm_eps", if family == "mixtral" { 1e-5 } else { 1e-6 })?;
    let model = Llama {
        activation: config.get_or("hidden_act", Activation::Silu)?,
        epsilon: epsilon / gains.residual.powi(2),
        rope,
        windows: windows(config, family, sizes.blocks)?,
        is_tied: config.get_or("tie_word_embeddings", false)?,
        biases: match family {
            "llama" => [bias, bias, config.get_or("mlp_bias", false)?],
            "qwen2" => [true, false, false],
            "qwen3" | "qwen3_moe" | "granitemoe" => [bias, bias, false],
            _ => [false; 3],
        },
        norms_heads: family.starts_with("qwen3"),
        mixtures: Mixtures::read(config, family, sizes.intermediate)?,
        gains,
    };
    Ok((sizes, Arc::new(model)))
}

fn windows(config: &Settings, family: &str, blocks: usize) -> Result<Windows> {
    if ["llama", "granitemoe"].contains(&family) {
        return Ok(Windows::From(0, None));
    }
    let slides =
        ["mistral", "mixtral"].contains(&family) || config.get_or("use_sliding_window", false)?;
    let is_stated = config.values.contains_key("sliding_window");
    let window = if is_stated {
        config.get("sliding_window")?
    } else {
        (family != "mixtral").then_some(4096)
    };
    let window = window.filter(|_| slides);
    ensure!(window != Some(0), "sliding_window is 0: expected 1 or more, or null");
    if ["mixtral", "qwen3_moe"].contains(&family) {
        return Ok(Windows::From(0, window));
    }
    let Some(kinds) = config.get::<Vec<String>>("layer_types")? else {
        let first = if family == "mistral" { 0 } else { config.get_or("max_window_layers", 28)? };
        return Ok(Windows::From(first, window));
    };
    ensure!(kinds.len() == blocks, "{} layer_types: expected {blocks}", kinds.len());
    let window_of = |kind: &String| match kind.as_str() {
        "full_attention" => Ok(None),
        "sliding_attention" if window.is_some() => Ok(window),
        _ => fail!(
            "layer_types has {kind:?}: expected full_attention or, with a sliding window in use, sliding_attention"
        ),
    };
    kinds.iter().map(window_of).collect::<Result<_>>().map(Windows::Listed)
}

/// A model that was saved without its head has no `model.` before its names.
fn body<'a>(vb: &VarBuilder<'a>) -> VarBuilder<'a> {
    let is_bare = vb.contains_tensor("norm.weight") && !vb.contains_tensor("model.norm.weight");
    if is_bare { vb.clone() } else { vb.pp("model") }
}

impl Llama {
    fn seen(&self, block: usize) -> Option<usize> {
        match &self.windows {
            Windows::From(first, window) => window.filter(|_| block >= *first),
            Windows::Listed(windows) => windows[block],
        }
    }

    fn norm(&self, size: usize, vb: VarBuilder) -> Result<fused::Norm> {
        Ok(crate::nn::rms_norm(size, self.epsilon, vb)?.into_inner().0)
    }
}

impl Architecture for Llama {
    /// A tied matrix may be stored under either of its names.
    fn words<'a>(&self, vb: &VarBuilder<'a>) -> VarBuilder<'a> {
        let (own, head) = (body(vb).pp("embed_tokens"), vb.pp("lm_head"));
        let is_head = !own.contains_tensor("weight") && head.contains_tensor("weight");
        if self.is_tied && is_head { head } else { own }
    }

    fn embeddings(&self, vb: &VarBuilder, sizes: &Sizes) -> Result<Embeddings> {
        let words = Table::load((sizes.vocabulary, sizes.hidden), &self.words(vb))?;
        let rotaries = vec![self.rope.on(vb.device())?];
        let gain = self.gains.embedding / self.gains.residual;
        Ok(Embeddings { rotaries, gain, ..Embeddings::new(words, sizes.context) })
    }

    fn sublayer(&self, vb: &VarBuilder, sizes: &Sizes, index: usize) -> Result<Sublayer> {
        let Sizes { hidden, intermediate, heads, key_heads, head_size, .. } = *sizes;
        let block = body(vb).pp("layers").pp(index / 2);
        let norm = |name| Ok::<_, candle_core::Error>(Some(self.norm(hidden, block.pp(name))?));
        if index % 2 == 1 {
            let norm = Norm::Before(norm("post_attention_layernorm")?);
            if let Some(mixtures) = self.mixtures.as_ref().filter(|own| own.is_in(index / 2)) {
                return mixtures.sublayer(&block, hidden, norm, self.activation);
            }
            let (mlp, bias) = (block.pp("mlp"), self.biases[2]);
            if let cutoffs @ Some(_) = stored_cutoffs([1, intermediate], &mlp)? {
                let mlp =
                    GatedMlp::load([hidden, intermediate], (self.activation, bias), cutoffs, &mlp)?;
                let (in_projections, mixer) = (Projections::default(), Mixer::Skipping(mlp));
                return Ok(Sublayer { norm, in_projections, mixer, out_projection: None });
            }
            let projections = ["gate_proj", "up_proj"].map(|name| (intermediate, mlp.pp(name)));
            return Ok(Sublayer {
                norm,
                in_projections: Projections::load(hidden, &projections, 1, bias)?,
                mixer: Mixer::Activation(self.activation),
                out_projection: Some(Layer::load(intermediate, hidden, bias, mlp.pp("down_proj"))?),
            });
        }
        let (own, queries, keys) =
            (block.pp("self_attn"), heads * head_size, key_heads * head_size);
        let projections = [(queries, "q_proj"), (keys, "k_proj"), (keys, "v_proj")]
            .map(|(outputs, name)| (outputs, own.pp(name)));
        let of_head = |name| self.norm(head_size, own.pp(name));
        let norms =
            if self.norms_heads { Some([of_head("q_norm")?, of_head("k_norm")?]) } else { None };
        let window = Window::new(self.seen(index / 2).map(|seen| seen - 1), Some(0));
        Ok(Sublayer {
            norm: Norm::Before(norm("input_layernorm")?),
            in_projections: Projections::load(hidden, &projections, 1, self.biases[0])?,
            mixer: Mixer::Attention(Attention {
                head_size,
                window,
                rotary: Some(0),
                norms,
                scale: self.gains.scores,
                kept_heads: None,
            }),
            out_projection: Some(Layer::load(queries, hidden, self.biases[1], own.pp("o_proj"))?),
        })
    }

    #[cfg(feature = "pipeline")]
    fn resize(&self, config: &mut super::Keys, blocks: &[usize], width: usize) {
        super::set_sizes(config, Sizes::KEYS, blocks, width);
        if !matches!(self.windows, Windows::From(0, _)) || config.contains_key("layer_types") {
            super::set_layer_types(config, blocks, |block| self.seen(block).is_some());
        }
        if let Some(mixtures) = self.mixtures.as_ref().filter(|own| !own.is_everywhere()) {
            let plain = (0..blocks.len()).filter(|&place| !mixtures.is_in(blocks[place]));
            config.extend([
                ("decoder_sparse_step".into(), 1.into()),
                ("mlp_only_layers".into(), plain.collect()),
            ]);
        }
    }

    fn final_norm(&self, vb: &VarBuilder, sizes: &Sizes) -> Result<Option<fused::Norm>> {
        self.norm(sizes.hidden, body(vb).pp("norm")).map(Some)
    }

    fn ties_head(&self) -> Option<bool> {
        Some(self.is_tied)
    }

    fn logit_gain(&self) -> f64 {
        self.gains.logits
    }

    fn has_experts(&self) -> bool {
        self.mixtures.is_some()
    }

    /// Its largest activations can overflow f16.
    #[cfg(feature = "embed")]
    fn half_type(&self) -> candle_core::DType {
        candle_core::DType::BF16
    }
}
