//! ModernBERT: an encoder with rotary positions and gated MLPs, most of whose blocks attend to near tokens only.

use super::{Architecture, Model};
use crate::error::{ensure, fail};
use crate::format::{Window, text::Settings};
#[cfg(feature = "embed")]
use crate::models::parts::classifier::{Classifier, Scored, output_layer};
use crate::models::parts::sizes::{Sizes, epsilon, size};
use crate::models::parts::sublayer::{Layer, Mixer, Norm, Projections, Sublayer};
use crate::models::parts::{
    attention::Attention, embeddings::Embeddings, rope::Rope, vocabulary::Table,
};
use crate::ops::fused;
use candle_core::Result;
use candle_nn::{Activation, LayerNormConfig, VarBuilder};
use serde_json::{Map, Value, json};
use std::sync::Arc;

/// Global attention and local: the name in `layer_types`, the older key for the rope's theta, and its usual value.
const KINDS: [(&str, &str, f64); 2] = [
    ("full_attention", "global_rope_theta", 160_000.0),
    ("sliding_attention", "local_rope_theta", 10_000.0),
];

#[derive(Debug)]
struct ModernBert {
    activation: Activation,
    norm: LayerNormConfig,
    /// In the order of [`KINDS`].
    ropes: [Rope; 2],
    locals: Locals,
    /// How many tokens on either side a local block sees.
    reach: usize,
    attention_bias: bool,
    mlp_bias: bool,
    head: Head,
}

/// Which blocks are local.
#[derive(Debug)]
enum Locals {
    AllButEvery(usize),
    Listed(Vec<bool>),
}

#[derive(Debug)]
struct Head {
    takes_mean: bool,
    activation: Activation,
    bias: bool,
}

pub fn read(config: &Settings) -> Result<Model> {
    let sizes = Sizes::read(config, Sizes::KEYS)?.checked(false)?;
    let pooling = config.get_or("classifier_pooling", "cls".to_string())?;
    ensure!(
        ["cls", "mean"].contains(&&*pooling),
        "classifier_pooling is {pooling:?}: expected cls or mean"
    );
    let [global, local] = KINDS.map(|kind| rope(config, kind, &sizes));
    let model = ModernBert {
        activation: config.get_or("hidden_activation", Activation::Gelu)?,
        norm: LayerNormConfig {
            eps: epsilon(config, "norm_eps", 1e-5)?,
            remove_mean: true,
            affine: config.get_or("norm_bias", false)?,
        },
        ropes: [global?, local?],
        locals: locals(config, sizes.blocks)?,
        reach: config.get_or("sliding_window", size(config, "local_attention", Some(128))? / 2)?,
        attention_bias: config.get_or("attention_bias", false)?,
        mlp_bias: config.get_or("mlp_bias", false)?,
        head: Head {
            takes_mean: pooling == "mean",
            activation: config.get_or("classifier_activation", Activation::Gelu)?,
            bias: config.get_or("classifier_bias", false)?,
        },
    };
    Ok((sizes, Arc::new(model)))
}

fn rope(config: &Settings, (kind, key, usual): (&str, &str, f64), sizes: &Sizes) -> Result<Rope> {
    let mut own = Map::from_iter([("rope_theta".into(), config.get_or(key, usual)?.into())]);
    own.extend(config["rope_parameters"][kind].as_object().cloned().unwrap_or_default());
    own.extend(config.get_or::<Map<String, Value>>("rope_scaling", Map::new())?);
    Rope::from_config(&json!({"rope_parameters": own}), sizes.head_size, sizes.context)
}

fn locals(config: &Settings, blocks: usize) -> Result<Locals> {
    let Some(kinds) = config.get::<Vec<String>>("layer_types")? else {
        return size(config, "global_attn_every_n_layers", Some(3)).map(Locals::AllButEvery);
    };
    ensure!(kinds.len() == blocks, "{} layer_types: expected {blocks}", kinds.len());
    let is_local = |kind: &String| match KINDS.iter().position(|known| known.0 == kind) {
        Some(index) => Ok(index == 1),
        None => fail!("layer_types has {kind:?}: expected full_attention or sliding_attention"),
    };
    kinds.iter().map(is_local).collect::<Result<_>>().map(Locals::Listed)
}

/// A model with a head has `model.` before the encoder's names.
fn body<'a>(vb: &VarBuilder<'a>) -> VarBuilder<'a> {
    if vb.contains_tensor("model.final_norm.weight") { vb.pp("model") } else { vb.clone() }
}

impl ModernBert {
    fn is_local(&self, block: usize) -> bool {
        match &self.locals {
            Locals::AllButEvery(period) => !block.is_multiple_of(*period),
            Locals::Listed(locals) => locals[block],
        }
    }

    fn norm(&self, sizes: &Sizes, vb: VarBuilder) -> Result<fused::Norm> {
        Ok(crate::nn::layer_norm(sizes.hidden, self.norm, vb)?.0)
    }
}

impl Architecture for ModernBert {
    fn words<'a>(&self, vb: &VarBuilder<'a>) -> VarBuilder<'a> {
        body(vb).pp("embeddings.tok_embeddings")
    }

    fn embeddings(&self, vb: &VarBuilder, sizes: &Sizes) -> Result<Embeddings> {
        let words = Table::load((sizes.vocabulary, sizes.hidden), &self.words(vb))?;
        Ok(Embeddings {
            norm: Some(self.norm(sizes, body(vb).pp("embeddings.norm"))?),
            rotaries: self.ropes.iter().map(|rope| rope.on(vb.device())).collect::<Result<_>>()?,
            ..Embeddings::new(words, sizes.context)
        })
    }

    fn sublayer(&self, vb: &VarBuilder, sizes: &Sizes, index: usize) -> Result<Sublayer> {
        let Sizes { hidden, intermediate, heads, head_size, .. } = *sizes;
        let block = body(vb).pp("layers").pp(index / 2);
        if index % 2 == 1 {
            let (gate_and_up, bias) = ([(2 * intermediate, block.pp("mlp.Wi"))], self.mlp_bias);
            return Ok(Sublayer {
                norm: Norm::Before(Some(self.norm(sizes, block.pp("mlp_norm"))?)),
                in_projections: Projections::load(hidden, &gate_and_up, 2, bias)?,
                mixer: Mixer::Activation(self.activation),
                out_projection: Some(Layer::load(intermediate, hidden, bias, block.pp("mlp.Wo"))?),
            });
        }
        let is_local = self.is_local(index / 2);
        let (reach, rotary) = (is_local.then_some(self.reach), Some(usize::from(is_local)));
        let (window, bias) = (Window::new(reach, reach), self.attention_bias);
        let norm = (index > 0).then(|| self.norm(sizes, block.pp("attn_norm")));
        Ok(Sublayer {
            norm: Norm::Before(norm.transpose()?),
            in_projections: Projections::load(
                hidden,
                &[(3 * heads * head_size, block.pp("attn.Wqkv"))],
                3,
                bias,
            )?,
            mixer: Mixer::Attention(Attention {
                head_size,
                window,
                rotary,
                norms: None,
                scale: None,
                kept_heads: None,
            }),
            out_projection: Some(Layer::load(
                heads * head_size,
                hidden,
                bias,
                block.pp("attn.Wo"),
            )?),
        })
    }

    #[cfg(feature = "pipeline")]
    fn resize(&self, config: &mut super::Keys, blocks: &[usize], width: usize) {
        super::set_sizes(config, Sizes::KEYS, blocks, width);
        super::set_layer_types(config, blocks, |block| self.is_local(block));
    }

    fn final_norm(&self, vb: &VarBuilder, sizes: &Sizes) -> Result<Option<fused::Norm>> {
        self.norm(sizes, body(vb).pp("final_norm")).map(Some)
    }

    fn other_heads(&self) -> &[&str] {
        &["decoder", "head.dense"]
    }

    #[cfg(feature = "embed")]
    fn classifier(&self, vb: &VarBuilder, sizes: &Sizes, _: Scored) -> Result<Classifier> {
        let Head { takes_mean, activation, bias } = self.head;
        let output = output_layer(sizes, vb.pp("classifier"))?;
        let dense = crate::nn::linear_b(sizes.hidden, sizes.hidden, bias, vb.pp("head.dense"))?;
        let norm = self.norm(sizes, vb.pp("head.norm"))?;
        Ok(Classifier {
            takes_mean,
            hidden: Some((dense, Box::new(activation), Some(norm))),
            output,
        })
    }
}
