//! An encoder of any architecture, over padded batches.

use super::config::Config;
use super::parts::{embeddings::Text, sublayer::Sublayer};
use super::transformer::Transformer;
use crate::error::ensure;
use crate::ops::fused::ScoreBias;
use candle_core::{DType, Result, Tensor};
use candle_nn::VarBuilder;

/// An encoder, such as BERT, without a pooler or a head. On the CPU, load it as f32.
#[derive(Debug, Clone)]
pub struct Bert(Transformer);

impl Bert {
    /// Loads the layers one after another, each as its builder asks. The tensors' names may start
    /// with the architecture's, as `bert.`.
    ///
    /// # Errors
    /// If the config is a decoder's, or a tensor is missing or has another shape.
    pub fn load(vb: VarBuilder, config: &Config) -> Result<Self> {
        let name = config.model_type;
        ensure!(!config.is_decoder(), "a {name} model: expected an encoder, such as BERT");
        Transformer::load(&vb, config, Sublayer::with_joined_projections).map(Self)
    }

    /// The last layer's state for every token. `attention_mask` is zero for padding. Architectures
    /// without token types pass over those.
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
        let ((batch, count), listed) =
            (tokens.dims2()?, |ids: &Tensor| ids.to_dtype(DType::U32)?.to_vec2::<u32>());
        ensure!(batch * count > 0, "tokens of shape {:?}: expected at least one", tokens.dims());
        let texts: Vec<_> = listed(tokens)?
            .into_iter()
            .zip(listed(token_types)?)
            .map(|(tokens, types)| Text { tokens, types })
            .collect();
        let (embedded, mut positions) = self.0.embeddings.look_up(&texts)?;
        if let Some(attended) = attention_mask {
            let mut mask = (attended.to_dtype(DType::F32)?.eq(0f32)?.to_dtype(DType::F32)?
                * -1e30)?
                .reshape((batch, 1, 1, count))?;
            if let Some(table) = &self.0.embeddings.relative {
                let middle = table.dim(1)? / 2;
                let places = (0..count * count).map(|at| (middle + at / count - at % count) as u32);
                mask = mask.broadcast_add(
                    &table
                        .index_select(&Tensor::from_iter(places, tokens.device())?, 1)?
                        .reshape((1, (), count, count))?,
                )?;
            }
            positions.bias = Some(ScoreBias::Full(mask));
        }
        self.0.run(embedded, &positions, None, Ok)
    }

    /// The bytes of its linear layers and its embeddings.
    pub fn size_in_bytes(&self) -> usize {
        self.0.size_in_bytes()
    }
}
