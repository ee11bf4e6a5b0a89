//! Heads that score every token: those of named entities, and of the span that answers a question.

use super::encoder::Encoder;
use super::reader::Reader;
use crate::models::parts::classifier::{Classifier, Scored};
use candle_core::{Device, Result, Tensor};

pub struct Tagger {
    encoder: Encoder,
    head: Classifier,
}

impl Tagger {
    pub fn load(reader: Reader, scored: Scored, device: &Device) -> Result<Self> {
        let head = Encoder::classifier(&reader, scored)?;
        Ok(Self { head, encoder: Encoder::load(reader, device)? })
    }

    /// `[tokens, labels]` for a text, or for a pair.
    pub fn logits(&self, first: &str, second: Option<&str>) -> Result<Tensor> {
        let reader = &self.encoder.reader;
        let read = |_: &()| reader.read(first, second);
        let states = self.encoder.run(&[()], read, |states, all| all.extend(states))?.0;
        self.head.logits(&Tensor::from_vec(states, ((), reader.config.sizes.hidden), &Device::Cpu)?)
    }
}
