//! Half of a transformer block: layers read the residual stream, a mixer joins what they give, and
//! one more layer writes it back. Decoders, encoders and calibration all go by this one shape.

use super::attention::{Attention, LayerCache, Positions};
use crate::nn::{Linear, linear_b};
use candle_core::{Module, Result, Tensor};
use candle_nn::{Activation, LayerNorm, RmsNorm, VarBuilder};

#[derive(Debug, Clone)]
pub(super) struct Layer {
    pub name: String,
    pub linear: Linear,
}

impl Layer {
    pub fn load(inputs: usize, outputs: usize, bias: bool, vb: VarBuilder) -> Result<Self> {
        Ok(Self { name: vb.prefix(), linear: linear_b(inputs, outputs, bias, vb)? })
    }
}

#[derive(Debug, Clone)]
pub(super) enum Norm {
    Before(RmsNorm),
    After(LayerNorm),
}

/// Candle's fused norms pass on no gradient.
pub(super) fn rms_norm(norm: &RmsNorm, x: &Tensor) -> Result<Tensor> {
    if x.track_op() || norm.weight().track_op() { norm.forward_diff(x) } else { norm.forward(x) }
}

pub(super) fn layer_norm(norm: &LayerNorm, x: &Tensor) -> Result<Tensor> {
    match norm.bias() {
        Some(bias) if x.track_op() || bias.track_op() => {
            candle_nn::ops::layer_norm_slow(x, norm.weight(), bias, norm.eps() as f32)
        }
        _ => norm.forward(x),
    }
}

#[derive(Debug, Clone)]
pub(super) enum Mixer {
    Attention(Attention),
    /// Of the first layer's output, times the second's if there is one.
    Activation(Activation),
}

#[derive(Debug, Clone)]
pub(super) struct Sublayer {
    pub norm: Norm,
    pub readers: Vec<Layer>,
    /// If one layer stands for all readers, how many outputs each has.
    pub joined_widths: Vec<usize>,
    pub mixer: Mixer,
    pub writer: Layer,
}

impl Sublayer {
    /// Has the readers run as one launch, where they are of one kind.
    pub fn with_joined_readers(mut self) -> Result<Self> {
        let readers: Vec<_> = self.readers.iter().map(|reader| &reader.linear).collect();
        if let Some((linear, widths)) = Linear::stacked(&readers)? {
            self.readers = vec![Layer { name: self.readers[0].name.clone(), linear }];
            self.joined_widths = widths;
        }
        Ok(self)
    }

    pub fn forward(
        &self,
        stream: &Tensor,
        positions: &Positions,
        cache: Option<&mut LayerCache>,
    ) -> Result<Tensor> {
        let mixed = self.mix(&self.read(&self.input(stream)?)?, positions, cache)?;
        self.finish((self.writer.linear.forward(&mixed)? + stream)?)
    }

    /// What the readers take.
    pub fn input(&self, stream: &Tensor) -> Result<Tensor> {
        if let Norm::Before(norm) = &self.norm {
            rms_norm(norm, stream)
        } else {
            Ok(stream.clone())
        }
    }

    pub fn read(&self, input: &Tensor) -> Result<Vec<Tensor>> {
        if self.joined_widths.is_empty() {
            return self.readers.iter().map(|reader| reader.linear.forward(input)).collect();
        }
        let (all, mut end) = (self.readers[0].linear.forward(input)?, 0);
        let part = |&width: &usize| {
            end += width;
            all.narrow(candle_core::D::Minus1, end - width, width)
        };
        self.joined_widths.iter().map(part).collect()
    }

    /// What the writer takes.
    pub fn mix(
        &self,
        read: &[Tensor],
        positions: &Positions,
        cache: Option<&mut LayerCache>,
    ) -> Result<Tensor> {
        match (&self.mixer, read) {
            (Mixer::Attention(attention), [q, k, v]) => attention.mix([q, k, v], positions, cache),
            (Mixer::Activation(activation), [gate, up]) => activation.forward(gate)? * up,
            (Mixer::Activation(activation), [only]) => activation.forward(only),
            _ => unreachable!("each mixer is built with its readers"),
        }
    }

    /// The next stream, from the sum of this one and the writer's output.
    pub fn finish(&self, sum: Tensor) -> Result<Tensor> {
        if let Norm::After(norm) = &self.norm { layer_norm(norm, &sum) } else { Ok(sum) }
    }

    pub fn layers(&self) -> impl Iterator<Item = &Layer> {
        self.readers.iter().chain([&self.writer])
    }
}

/// The bytes of the linear layers.
pub(super) fn size_in_bytes(sublayers: &[Sublayer]) -> usize {
    sublayers.iter().flat_map(Sublayer::layers).map(|layer| layer.linear.size_in_bytes()).sum()
}
