//! The BERT encoder.

use super::attention::{Attention, Positions};
use super::config::{Config, Fields};
use super::norms::layer_norm;
use super::sublayer::{self, Layer, Mixer, Norm, Sublayer};
use super::vocabulary::Table;
use crate::error::ensure;
use candle_core::{Result, Tensor};
use candle_nn::{LayerNorm, VarBuilder};

/// A BERT encoder, without a pooler or a head. On the CPU, load it as f32.
#[derive(Debug, Clone)]
pub struct Bert {
    embeddings: Embeddings,
    sublayers: Vec<Sublayer>,
}

impl Bert {
    /// Loads the layers one after another, each as its builder asks. The tensors' names may start
    /// with `bert.`.
    ///
    /// # Errors
    /// If the config is a decoder's, or a tensor is missing or has another shape.
    pub fn load(vb: VarBuilder, config: &Config) -> Result<Self> {
        ensure!(!config.is_decoder(), "a {:?} model: expected BERT", config.0.family);
        let sublayers = (0..2 * config.0.blocks).map(|index| load_sublayer(&vb, &config.0, index));
        Ok(Self {
            embeddings: Embeddings::load(&vb, &config.0)?,
            sublayers: sublayers.collect::<Result<_>>()?,
        })
    }

    /// The last layer's state for every token. `attention_mask` is zero for padding.
    ///
    /// # Shapes
    /// All three are `[batch, tokens]`, and the result is `[batch, tokens, hidden]`.
    ///
    /// # Errors
    /// If their shapes differ, an id is out of range, or the text is longer than the model's context.
    pub fn forward(
        &self,
        tokens: &Tensor,
        token_types: &Tensor,
        attention_mask: Option<&Tensor>,
    ) -> Result<Tensor> {
        for other in attention_mask.into_iter().chain([token_types]) {
            let (got, expected) = (other.dims(), tokens.dims());
            ensure!(got == expected, "types or a mask of shape {got:?}: expected {expected:?}");
        }
        let positions = attention_mask.map_or(Ok(Positions::default()), Positions::padded)?;
        let stream = self.embeddings.look_up(tokens, token_types)?;
        self.sublayers
            .iter()
            .try_fold(stream, |stream, sublayer| sublayer.forward(&stream, &positions, None))
    }

    /// The bytes of its linear layers and its embeddings.
    pub fn size_in_bytes(&self) -> usize {
        let tables = self.embeddings.tables.iter().map(Table::size_in_bytes);
        sublayer::size_in_bytes(&self.sublayers) + tables.sum::<usize>()
    }
}

#[derive(Debug, Clone)]
pub(super) struct Embeddings {
    /// For words, types and positions.
    tables: [Table; 3],
    norm: LayerNorm,
    context: usize,
}

impl Embeddings {
    pub fn load(vb: &VarBuilder, config: &Fields) -> Result<Self> {
        let (vb, context) = (encoder_root(vb).pp("embeddings"), config.context);
        let table = |name, size| Table::load((size, config.hidden_size), &vb.pp(name));
        let tables = [
            table("word_embeddings", config.vocab_size)?,
            table("token_type_embeddings", config.type_vocab_size)?,
            table("position_embeddings", context)?,
        ];
        Ok(Self { tables, norm: load_norm(&vb, config)?, context })
    }

    pub fn look_up(&self, tokens: &Tensor, types: &Tensor) -> Result<Tensor> {
        let ([words, kinds, positions], count, most) =
            (&self.tables, tokens.dims2()?.1, self.context);
        ensure!(count <= most, "{count} positions: expected at most {most}, the model's context");
        let sum = (words.look_up(tokens)? + kinds.look_up(types)?)?;
        let order = Tensor::arange(0, count as u32, tokens.device())?.unsqueeze(0)?;
        layer_norm(&self.norm, &sum.broadcast_add(&positions.look_up(&order)?)?)
    }
}

fn encoder_root<'a>(vb: &VarBuilder<'a>) -> VarBuilder<'a> {
    if vb.contains_tensor("bert.embeddings.word_embeddings.weight") {
        vb.pp("bert")
    } else {
        vb.clone()
    }
}

/// The original checkpoints call the weight `gamma` and the bias `beta`.
fn load_norm(vb: &VarBuilder, config: &Fields) -> Result<LayerNorm> {
    let (vb, size) = (vb.pp("LayerNorm"), config.hidden_size);
    if vb.contains_tensor("gamma") {
        return Ok(LayerNorm::new(vb.get(size, "gamma")?, vb.get(size, "beta")?, config.epsilon));
    }
    candle_nn::layer_norm(size, config.epsilon, vb)
}

/// Even indices are a block's attention, and odd ones its MLP.
pub(super) fn load_sublayer(vb: &VarBuilder, config: &Fields, index: usize) -> Result<Sublayer> {
    let (block, hidden) =
        (encoder_root(vb).pp(format!("encoder.layer.{}", index / 2)), config.hidden_size);
    let (names, width, mixer, output) = if index % 2 == 1 {
        (
            &["intermediate.dense"][..],
            config.intermediate_size,
            Mixer::Activation(config.activation),
            "output",
        )
    } else {
        let attention = Attention { head_size: config.head_size, window: None, norms: None };
        let names = &["attention.self.query", "attention.self.key", "attention.self.value"];
        (&names[..], hidden, Mixer::Attention(attention), "attention.output")
    };
    Ok(Sublayer {
        norm: Norm::After(load_norm(&block.pp(output), config)?),
        in_projections: names
            .iter()
            .map(|name| Layer::load(hidden, width, true, block.pp(name)))
            .collect::<Result<_>>()?,
        joined_widths: Vec::new(),
        mixer,
        out_projection: Layer::load(width, hidden, true, block.pp(output).pp("dense"))?,
    })
}
