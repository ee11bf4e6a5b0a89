//! Heads that score every token: those of named entities, and of the span that answers a question.

use super::encoder::Encoder;
use super::reader::Reader;
use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::Linear;

pub struct Tagger {
    encoder: Encoder,
    head: Linear,
}

impl Tagger {
    pub fn load(reader: Reader, head: &str, device: &Device) -> Result<Self> {
        let part =
            |name| reader.checkpoint.tensor(&format!("{head}.{name}"), DType::F32, &Device::Cpu);
        Ok(Self {
            head: Linear::new(part("weight")?, Some(part("bias")?)),
            encoder: Encoder::load(reader, device)?,
        })
    }

    /// `[tokens, labels]` for a text, or for a pair.
    pub fn logits(&self, first: &str, second: Option<&str>) -> Result<Tensor> {
        let read = |_: &()| self.encoder.reader.read(first, second);
        let (states, width) = (
            self.encoder.run(&[()], read, |states, all| all.extend(states))?.0,
            self.head.weight().dim(1)?,
        );
        self.head.forward(&Tensor::from_vec(states, ((), width), &Device::Cpu)?)
    }
}
