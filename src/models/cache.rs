//! What a decoder keeps between its steps.

use super::attention::LayerCache;

/// The keys and values of the tokens that a decoder has seen. A new one is empty.
#[derive(Debug, Default)]
pub struct Cache {
    pub(super) positions: usize,
    pub(super) layers: Vec<LayerCache>,
    /// It holds on to the layers whose memory the recording names.
    #[cfg(feature = "cuda")]
    pub(super) recorded:
        Option<(super::replay::Replay, std::sync::Arc<[super::sublayer::Sublayer]>)>,
}

impl Cache {
    /// How many positions it holds.
    pub fn positions(&self) -> usize {
        self.positions
    }
}
