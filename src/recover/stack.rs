//! Layers of one shape and precision, which train as one tensor, straight through their mask and their rounding.

use super::muon::orthogonal;
use crate::format::{Mask, Rounded, Scales};
use crate::nn::layer::Layer;
use crate::nn::registry::Entry;
use crate::ops::mask::mask;
use crate::ops::storage::with_floats;
use crate::precision::Bits;
use crate::prune::{Ranking, round::round_to};
use crate::{Pattern, SparseMatrix};
use candle_core::{DType, Result, Tensor};
use std::f64::consts::LN_2;
use std::sync::Arc;

const MOMENTUM: f64 = 0.9;

/// One layer, with what training leaves as it is.
pub struct Member {
    pub entry: Arc<Entry>,
    pub original: Layer,
    pub pattern: Pattern,
    scales: Option<Scales>,
}

/// The weights before their mask and their rounding, and that mask: `[layers, outputs, inputs]`.
#[derive(Clone)]
pub struct Weights {
    pub values: Tensor,
    /// In u8.
    pub kept: Tensor,
}

pub struct Stack {
    pub members: Vec<Member>,
    pub present: Weights,
    pub best: Weights,
    pub momentum: Tensor,
    /// `[layers, 1, inputs]`: the size of each input, over that of a layer's typical one.
    pub importance: Tensor,
    /// `[layers, 1, 1]`: the root mean square of each layer's weights at the start.
    sizes: Tensor,
    /// With the distance between each weight's levels, and its inverse, which is zero where that is.
    levels: Option<(Bits, [Tensor; 2])>,
}

/// What one step does.
#[derive(Clone, Copy)]
pub struct Pace {
    /// How far a weight moves, as a share of its layer's root mean square.
    pub rate: f64,
    /// Whether removed weights follow their gradient, so that they may come back.
    pub regrows: bool,
    pub chooses_mask: bool,
}

impl Stack {
    /// The layers are constants, compressed, and alike in shape and precision.
    pub fn new(layers: Vec<(Arc<Entry>, Layer)>) -> Result<Self> {
        let (mut members, mut values, mut kept, mut steps) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let (bits, (rows, cols)) = (layers[0].1.precision().bits(), layers[0].0.form.dims);
        for (entry, original) in layers {
            let (levels, device) = (
                original.matrix().map(SparseMatrix::to_rounded).transpose()?.flatten(),
                &entry.form.device,
            );
            let table = |cells: Vec<f32>| Tensor::from_vec(cells, (rows, cols), device);
            if let Some(levels) = &levels {
                values.push(table(levels.to_dense())?);
                kept.push(
                    table(levels.mask().scatter(&vec![1.0; levels.mask().count()])?)?.ne(0f32)?,
                );
                let mut cells = vec![0.0; rows * cols];
                cells
                    .chunks_mut(cols)
                    .enumerate()
                    .for_each(|(row, to)| levels.scales().steps(row, to));
                steps.push(table(cells)?);
            } else {
                values.push(original.weight()?.detach().to_dtype(DType::F32)?.contiguous()?);
                kept.push(values[values.len() - 1].ne(0f32)?);
            }
            let (pattern, scales) =
                (entry.pattern_of(&original)?, levels.as_ref().map(Rounded::scales).cloned());
            members.push(Member { entry, original, pattern, scales });
        }
        let present =
            Weights { values: Tensor::stack(&values, 0)?, kept: Tensor::stack(&kept, 0)? };
        let with_inverse = |bits: Bits| {
            let steps = Tensor::stack(&steps, 0)?;
            Ok::<_, candle_core::Error>((
                bits,
                [steps.clone(), steps.ne(0f32)?.where_cond(&steps.recip()?, &steps)?],
            ))
        };
        Ok(Self {
            importance: Tensor::ones(
                (members.len(), 1, cols),
                DType::F32,
                present.values.device(),
            )?,
            sizes: present.values.sqr()?.mean_keepdim(2)?.mean_keepdim(1)?.sqrt()?,
            momentum: present.values.zeros_like()?,
            levels: bits.map(with_inverse).transpose()?,
            best: present.clone(),
            members,
            present,
        })
    }

    /// The weights that the layers multiply by, in the model's type.
    pub fn effective(&self) -> Result<Tensor> {
        let mut weights = (&self.present.values * self.present.kept.to_dtype(DType::F32)?)?;
        if let Some((bits, [steps, inverses])) = &self.levels {
            weights = (nearest_levels(&(weights * inverses)?, *bits)? * steps)?;
        }
        weights.to_dtype(self.members[0].entry.form.dtype)
    }

    pub fn update(
        &mut self,
        gradient: &Tensor,
        Pace { rate, regrows, chooses_mask }: Pace,
    ) -> Result<()> {
        let (kept, (_, rows, cols)) = (self.present.kept.to_dtype(DType::F32)?, gradient.dims3()?);
        let gradient = (gradient.to_dtype(DType::F32)? * (1.0 - MOMENTUM))?;
        let gradient = if regrows { gradient } else { (gradient * &kept)? };
        self.momentum = ((&self.momentum * MOMENTUM)? + &gradient)?;
        // Weights on large inputs take small steps.
        let damping = self.importance.powf(-0.5)?;
        let direction =
            orthogonal(&((&self.momentum * MOMENTUM)? + gradient)?.broadcast_mul(&damping)?)?;
        let length =
            (damping.broadcast_mul(&self.sizes)? * (rate * (rows.max(cols) as f64).sqrt()))?;
        let values = (&self.present.values - direction.broadcast_mul(&length)?)?;
        // A removed weight fades, so it comes back only while its gradient keeps pushing it one way.
        let fading = if regrows { 1.0 - rate } else { 0.0 };
        self.present.values = (values * kept.affine(1.0 - fading, fading)?)?;
        if chooses_mask && self.members.iter().any(|member| member.pattern.sparsity() > 0.0) {
            let scores = self.present.values.broadcast_mul(&self.importance)?;
            let chosen = self.members.iter().enumerate().map(|(index, member)| {
                match member.pattern.sparsity() > 0.0 {
                    true => mask(&scores.get(index)?, Ranking::Magnitude, &member.pattern),
                    false => self.present.kept.get(index),
                }
            });
            self.present.kept = Tensor::stack(&chosen.collect::<Result<Vec<_>>>()?, 0)?;
        }
        Ok(())
    }

    /// The best state of a layer, packed as the original was.
    pub fn packed(&self, index: usize) -> Result<Layer> {
        let Member { entry, original, scales, .. } = &self.members[index];
        let (kept, form) = (self.best.kept.get(index)?.to_dtype(DType::F32)?, &entry.form);
        let (weight, bias) =
            ((self.best.values.get(index)? * &kept)?, original.bias().map(Tensor::detach));
        let selection = original.selection();
        let Some((bits, scales)) = self.levels.as_ref().map(|levels| levels.0).zip(scales.clone())
        else {
            let dense = candle_nn::Linear::new(weight.to_dtype(form.dtype)?, bias);
            return Layer::exact(&dense, selection);
        };
        let places =
            with_floats(&kept, |kept| Ok(Mask::of(kept, form.dims, |&flag| flag != 0.0)?))?;
        let levels =
            with_floats(&weight, |dense| Ok(round_to(dense, places.into(), bits, scales)?))?;
        Layer::quantized(levels, bias, selection, (form.dtype, &form.device))
    }
}

/// `Bits::nearest`, on the tensor's device.
fn nearest_levels(values: &Tensor, bits: Bits) -> Result<Tensor> {
    let values = values.clamp(bits.range().0, bits.range().1)?;
    if bits != Bits::Fp8 {
        return values.round();
    }
    let exponents = (values.abs()?.maximum(1.0 / 64.0)?.log()? / LN_2)?.floor()?;
    let spacings = exponents.affine(LN_2, -3.0 * LN_2)?.exp()?;
    (values / &spacings)?.round()? * spacings
}
