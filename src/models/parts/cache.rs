//! What a decoder keeps between its steps.

use super::attention::LayerCache;

/// The keys and values of the tokens that a decoder has seen. A new one is empty.
#[derive(Debug, Default)]
pub struct Cache {
    pub(crate) positions: usize,
    pub(crate) layers: Vec<LayerCache>,
    /// A recorded step, with the layers whose memory it names.
    #[cfg(feature = "cuda")]
    pub(crate) recorded:
        Option<(super::replay::Replay, std::sync::Arc<[super::sublayer::Sublayer]>)>,
}

impl Cache {
    /// How many positions it holds.
    pub fn positions(&self) -> usize {
        self.positions
    }
}
