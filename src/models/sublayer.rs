//! Half of a transformer block: layers read the residual stream, a mixer joins what they give, and
//! one more layer writes it back. Decoders, encoders and calibration all go by this one shape.

use super::attention::{Attention, LayerCache, Positions};
use super::norms::{layer_norm, rms_norm};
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

#[derive(Debug, Clone)]
pub(super) enum Mixer {
    Attention(Attention),
    /// Of the first layer's output, times the second's if there is one.
    Activation(Activation),
}

#[derive(Debug, Clone)]
pub(super) struct Sublayer {
    pub norm: Norm,
    pub in_projections: Vec<Layer>,
    /// If one layer stands for all projections, how many outputs each has.
    pub joined_widths: Vec<usize>,
    pub mixer: Mixer,
    pub out_projection: Layer,
}

impl Sublayer {
    /// Has the projections run as one launch, where they are of one kind.
    pub fn with_fused_projections(mut self) -> Result<Self> {
        let projections: Vec<_> =
            self.in_projections.iter().map(|projection| &projection.linear).collect();
        if let Some((linear, widths)) = Linear::stacked(&projections)? {
            self.in_projections = vec![Layer { name: self.in_projections[0].name.clone(), linear }];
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
        self.finish((self.out_projection.linear.forward(&mixed)? + stream)?)
    }

    /// What the projections take.
    pub fn input(&self, stream: &Tensor) -> Result<Tensor> {
        if let Norm::Before(norm) = &self.norm {
            rms_norm(norm, stream)
        } else {
            Ok(stream.clone())
        }
    }

    pub fn read(&self, input: &Tensor) -> Result<Vec<Tensor>> {
        if self.joined_widths.is_empty() {
            return self
                .in_projections
                .iter()
                .map(|projection| projection.linear.forward(input))
                .collect();
        }
        let (all, mut end) = (self.in_projections[0].linear.forward(input)?, 0);
        let part = |&width: &usize| {
            end += width;
            all.narrow(candle_core::D::Minus1, end - width, width)
        };
        self.joined_widths.iter().map(part).collect()
    }

    /// What the output projection takes.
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
            _ => unreachable!("each mixer is built with its projections"),
        }
    }

    /// The next stream, from the sum of this one and the output projection's output.
    pub fn finish(&self, sum: Tensor) -> Result<Tensor> {
        if let Norm::After(norm) = &self.norm { layer_norm(norm, &sum) } else { Ok(sum) }
    }

    pub fn layers(&self) -> impl Iterator<Item = &Layer> {
        self.in_projections.iter().chain([&self.out_projection])
    }
}

/// The bytes of the linear layers.
pub(super) fn size_in_bytes(sublayers: &[Sublayer]) -> usize {
    sublayers.iter().flat_map(Sublayer::layers).map(|layer| layer.linear.size_in_bytes()).sum()
}
