//! A model of any architecture, from its tokens to its last hidden states.

use super::config::Config;
use super::parts::attention::{LayerCache, Positions, Room};
use super::parts::embeddings::Embeddings;
#[cfg(feature = "embed")]
use super::parts::embeddings::Text;
use super::parts::sublayer::{Stream, Sublayer};
use crate::nn::Linear;
use crate::ops::fused::Norm;
use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use std::sync::Arc;

#[derive(Debug, Clone)]
pub struct Transformer {
    pub embeddings: Embeddings,
    pub sublayers: Arc<[Sublayer]>,
    pub norm: Option<Norm>,
}

impl Transformer {
    /// Loads the sublayers one after another, and has `prepare` finish each.
    pub fn load(
        vb: &VarBuilder,
        config: &Config,
        prepare: impl Fn(Sublayer) -> Result<Sublayer>,
    ) -> Result<Self> {
        let sublayer = |index| prepare(config.sublayer(vb, index)?);
        Ok(Self {
            embeddings: config.embeddings(vb)?,
            sublayers: (0..config.sizes.sublayers()).map(sublayer).collect::<Result<_>>()?,
            norm: config.final_norm(vb)?,
        })
    }

    /// Takes embedded tokens through every sublayer and the last norm. `after` sees each sublayer's result first.
    pub fn run(
        &self,
        embedded: Tensor,
        positions: &Positions,
        mut caches: Option<(&mut [LayerCache], Room)>,
        mut after: impl FnMut(Stream) -> Result<Stream>,
    ) -> Result<Tensor> {
        let mut stream = Stream(embedded, None);
        for (index, sublayer) in self.sublayers.iter().enumerate() {
            let cache = caches.as_mut().map(|(layers, room)| (&mut layers[index], *room));
            stream = after(sublayer.forward(stream, positions, cache)?)?;
        }
        stream.finish(self.norm.as_ref())
    }

    /// The last states of texts of any lengths, with no padding: `[all tokens, hidden]`.
    #[cfg(feature = "embed")]
    pub fn states(&self, texts: &[Text]) -> Result<Tensor> {
        let (embedded, positions) = self.embeddings.look_up(texts)?;
        self.run(embedded, &positions, None, Ok)?.flatten_to(1)
    }

    /// As `states`, after each block.
    #[cfg(feature = "pipeline")]
    pub fn block_states(&self, texts: &[Text]) -> Result<Vec<Tensor>> {
        let ((embedded, positions), mut streams) = (self.embeddings.look_up(texts)?, Vec::new());
        let last = self.run(embedded, &positions, None, |stream| {
            streams.push(stream.clone());
            Ok(stream)
        })?;
        streams.pop();
        let earlier = streams.iter().skip(1).step_by(2).map(|stream| stream.finish(None));
        earlier.chain([Ok(last)]).map(|states| states?.flatten_to(1)).collect()
    }

    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        self.sublayers.iter().flat_map(Sublayer::linears)
    }

    /// The bytes of its linear layers and its embeddings.
    pub fn size_in_bytes(&self) -> usize {
        self.linears().map(Linear::size_in_bytes).sum::<usize>() + self.embeddings.size_in_bytes()
    }
}
