//! Half of a transformer block: layers read the residual stream, a mixer joins what they give, and
//! one more layer writes it back. Decoders, encoders and calibration all go by this one shape.

use super::attention::{Attention, LayerCache, Positions, Room};
use super::mixture::Mixture;
use crate::Precision;
use crate::nn::{Experts, GatedMlp, Linear, linear_b};
use crate::ops::fused::{self, activate};
use candle_core::{D, Result, Tensor};
use candle_nn::{Activation, VarBuilder};

#[derive(Debug, Clone)]
pub struct Layer {
    pub name: String,
    pub linear: Linear,
}

impl Layer {
    pub fn load(inputs: usize, outputs: usize, bias: bool, vb: VarBuilder) -> Result<Self> {
        Ok(Self { name: vb.prefix(), linear: linear_b(inputs, outputs, bias, vb)? })
    }
}

/// The layers that read the stream. One may stand for all.
#[derive(Debug, Clone, Default)]
pub struct Projections {
    pub layers: Vec<Layer>,
    widths: Vec<usize>,
}

impl Projections {
    /// Each of `layers` has its outputs and its builder. A single one's outputs may be several equal `parts`.
    pub fn load(
        inputs: usize,
        layers: &[(usize, VarBuilder)],
        parts: usize,
        bias: bool,
    ) -> Result<Self> {
        let loaded = crate::nn::load::joined(inputs, layers, bias)?.into_iter().zip(layers);
        Ok(Self {
            layers: loaded.map(|(linear, (_, vb))| Layer { name: vb.prefix(), linear }).collect(),
            widths: layers.iter().flat_map(|layer| vec![layer.0 / parts; parts]).collect(),
        })
    }

    /// Has exact layers run as one product too, where they are of one kind.
    fn join(&mut self) -> Result<()> {
        let layers: Vec<_> = self.layers.iter().map(|layer| &layer.linear).collect();
        if layers.len() > 1
            && let Some(linear) = Linear::stacked(&layers)?
        {
            self.layers = vec![Layer { name: self.layers[0].name.clone(), linear }];
        }
        Ok(())
    }

    /// Each layer that is not joined to others, with the widths of its parts.
    #[cfg(feature = "pipeline")]
    pub fn parts(&self) -> impl Iterator<Item = (&Layer, &[usize])> {
        self.layers.iter().zip(self.widths.chunks(self.widths.len() / self.layers.len()))
    }

    pub fn read(&self, input: &Tensor) -> Result<Vec<Tensor>> {
        if self.layers.len() == self.widths.len() {
            return self.layers.iter().map(|layer| layer.linear.product(input)).collect();
        }
        let (all, mut end) = (self.layers[0].linear.product(input)?, 0);
        let part = |&width: &usize| {
            end += width;
            all.narrow(D::Minus1, end - width, width)
        };
        self.widths.iter().map(part).collect()
    }
}

#[derive(Debug, Clone)]
pub enum Norm {
    /// A first sublayer may take the normed embeddings as they are.
    Before(Option<fused::Norm>),
    After(fused::Norm),
}

#[derive(Debug, Clone)]
pub enum Mixer {
    Attention(Attention),
    /// Of the first layer's output, times the second's if there is one.
    Activation(Activation),
    /// The one layer is their router, and they write the stream themselves.
    Experts(Mixture),
    /// It has all the layers, since it skips neurons.
    Skipping(GatedMlp),
}

/// The residual stream, and the last sublayer's output if the next norm is still to add that.
#[derive(Debug, Clone)]
pub struct Stream(pub Tensor, pub Option<Tensor>);

#[derive(Debug, Clone)]
pub struct Sublayer {
    pub norm: Norm,
    pub in_projections: Projections,
    pub mixer: Mixer,
    pub out_projection: Option<Layer>,
}

impl Sublayer {
    pub fn with_joined_projections(mut self) -> Result<Self> {
        self.in_projections.join().map(|()| self)
    }

    /// With its dense layers in our own CPU kernels.
    #[cfg(feature = "embed")]
    pub fn packed(mut self) -> Result<Self> {
        for layer in self.layers_mut() {
            if let Some(dense) = layer
                .linear
                .as_dense()
                .filter(|dense| dense.weight().device().is_cpu() && !dense.weight().track_op())
            {
                layer.linear = crate::SparseLinear::from_linear(dense)?.into();
            }
        }
        Ok(self)
    }

    pub fn forward(
        &self,
        Stream(stream, pending): Stream,
        positions: &Positions,
        cache: Option<(&mut LayerCache, Room)>,
    ) -> Result<Stream> {
        let output = |input: &Tensor| self.project(self.mix(input, positions, cache)?);
        match &self.norm {
            Norm::Before(None) => Ok(Stream(stream.clone(), Some(output(&stream)?))),
            Norm::Before(Some(norm)) => {
                let (input, stream) = norm.with_sum(&stream, pending.as_ref())?;
                Ok(Stream(stream, Some(output(&input)?)))
            }
            Norm::After(norm) => Ok(Stream(norm.of(&output(&stream)?, Some(&stream))?, None)),
        }
    }

    /// What the projections take.
    pub fn input(&self, stream: &Tensor) -> Result<Tensor> {
        if let Norm::Before(Some(norm)) = &self.norm {
            norm.of(stream, None)
        } else {
            Ok(stream.clone())
        }
    }

    /// From what the projections take to what the output projection takes.
    pub fn mix(
        &self,
        input: &Tensor,
        positions: &Positions,
        cache: Option<(&mut LayerCache, Room)>,
    ) -> Result<Tensor> {
        match (&self.mixer, &self.in_projections.read(input)?[..]) {
            (Mixer::Attention(attention), [q, k, v]) => {
                let rounds = |layer: &Layer| {
                    matches!(layer.linear.precision(), Precision::Int8 | Precision::Int4)
                };
                attention.mix([q, k, v], positions, cache, self.layers().all(rounds))
            }
            (Mixer::Activation(activation), [only]) => fused::activate_spent(*activation, only),
            (Mixer::Activation(activation), [gate, up]) => activate(*activation, gate, Some(up)),
            (Mixer::Experts(mixture), [logits]) => mixture.mix(input, logits),
            (Mixer::Skipping(mlp), []) => mlp.product(input),
            _ => unreachable!("each mixer is built with its projections"),
        }
    }

    /// From what the mixer gives to what is added to the stream.
    pub fn project(&self, mixed: Tensor) -> Result<Tensor> {
        match &self.out_projection {
            Some(layer) => layer.linear.product(&mixed),
            None => Ok(mixed),
        }
    }

    /// The next stream, from the sum of this one and the output projection's output.
    pub fn finish(&self, sum: Tensor) -> Result<Tensor> {
        if let Norm::After(norm) = &self.norm { norm.of(&sum, None) } else { Ok(sum) }
    }

    pub fn layers_mut(&mut self) -> impl Iterator<Item = &mut Layer> {
        self.in_projections.layers.iter_mut().chain(&mut self.out_projection)
    }

    pub fn layers(&self) -> impl Iterator<Item = &Layer> {
        self.in_projections.layers.iter().chain(&self.out_projection)
    }

    /// The layers that its mixer holds.
    pub fn experts(&self) -> Option<&Experts> {
        match &self.mixer {
            Mixer::Experts(mixture) => Some(&mixture.experts),
            Mixer::Skipping(mlp) => Some(&mlp.expert),
            _ => None,
        }
    }

    /// Those of its experts too.
    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        let of_experts = self.experts().into_iter().flat_map(Experts::layers);
        self.layers().map(|layer| &layer.linear).chain(of_experts)
    }
}

impl Stream {
    /// The hidden states that it stands for, through a model's last norm if there is one.
    pub fn finish(&self, norm: Option<&fused::Norm>) -> Result<Tensor> {
        match (norm, &self.1) {
            (Some(norm), pending) => norm.of(&self.0, pending.as_ref()),
            (None, Some(pending)) => &self.0 + pending,
            (None, None) => Ok(self.0.clone()),
        }
    }
}
