//! A layer on its way from a file to a device, and what a request makes of it.

use super::layer::Layer;
use super::linear::Linear;
use super::request::Request;
use super::sparse_input::{Selection, SparseInputLinear};
use super::sparse_linear::SparseLinear;
use super::training::Training;
use crate::error::{ensure, in_layer};
use crate::format::checkpoint::levels::Threshold;
use crate::format::checkpoint::{Values, Weight};
use crate::format::{Order, Rounded, Stored};
use crate::ops::mask::{check_matrix, mask};
use crate::ops::storage::{upload, with_floats};
use crate::precision::Bits;
use crate::prune::Ranking;
use crate::prune::balance::{Balance, ColumnSizes};
use crate::{Precision, SparseMatrix};
use candle_core::{DType, Device, Result, Tensor};
use candle_nn::VarBuilder;

/// Levels are packed last, since their layout depends on whether they skip inputs or join other layers.
pub(crate) enum Loaded {
    Ready(Linear),
    /// A pruned layer that waits for the others with its inputs, since they are balanced together.
    Unrounded(candle_nn::Linear, Bits, Option<Selection>),
    /// With its bias.
    Levels(Rounded, Option<Tensor>, Option<Selection>),
}

impl Loaded {
    /// Dense values are packed if enough of them are zero. A weight of more than two sizes is a convolution's.
    pub fn of(
        weight: Weight,
        bias: Option<Tensor>,
        (dtype, device): (DType, &Device),
    ) -> Result<Self> {
        let is_dense = matches!(&weight.values, Values::Dense(raw) if !raw.is_mostly_pruned());
        let weight = if is_dense { weight } else { weight.into_patch_order()? };
        Ok(Self::Ready(match weight.values {
            Values::Matrix(Stored::Levels(levels), _) => {
                return Ok(Self::Levels(levels, bias, None));
            }
            _ if is_dense => {
                candle_nn::Linear::new(weight.into_tensor(dtype, device)?, bias).into()
            }
            _ => SparseLinear::new(weight.into_matrix(dtype, device)?, bias)?.into(),
        }))
    }

    /// For a layer whose dense weight has this shape.
    pub fn requested(
        self,
        threshold: Option<Threshold>,
        request: &Request,
        shape: &[usize],
        (dtype, device): (DType, &Device),
    ) -> Result<Self> {
        ensure!(
            shape.len() == 2 || request.input_ratio.is_none() && threshold.is_none(),
            "a convolution that is to skip inputs: expected a linear layer"
        );
        let bits = request.precision.map(Precision::bits);
        let variable = match &self {
            Self::Ready(layer) => {
                layer.as_dense().filter(|dense| dense.weight().track_op()).cloned()
            }
            _ => None,
        };
        let selection = |inputs| match request.input_ratio {
            Some(ratio) => Selection::by_ratio(inputs, ratio).map(Some),
            None => Ok(threshold.map(Selection::from)),
        };
        let (dense, bits) = match self {
            Self::Ready(_) if request.changes_nothing() && threshold.is_none() => return Ok(self),
            Self::Ready(layer) => (layer.snapshot()?.to_dense()?, bits.flatten()),
            Self::Unrounded(dense, own, _) => (dense, bits.unwrap_or(Some(own))),
            Self::Levels(levels, bias, _) => {
                let bits = bits.unwrap_or(Some(levels.bits()));
                if request.pattern.is_none_or(|pattern| pattern.sparsity() == 0.0)
                    && bits == Some(levels.bits())
                {
                    let selection = selection(levels.dims().1)?;
                    return Ok(Self::Levels(levels, bias, selection));
                }
                (
                    candle_nn::Linear::new(
                        upload(levels.to_dense(), levels.dims(), dtype, device)?,
                        bias,
                    ),
                    bits,
                )
            }
        };
        let (weight, selection) = (dense.weight(), selection(dense.weight().dim(1)?)?);
        // The pattern `0` removes nothing.
        let pattern =
            request.pattern.filter(|pattern| selection.is_none() || pattern.sparsity() > 0.0);
        ensure!(
            pattern.is_none() || selection.is_none(),
            "both sparse weights and sparse inputs: expected one"
        );
        if let Some(bits) = bits {
            ensure!(
                !weight.track_op(),
                "a variable to round to {}, which would cut its gradient: expected a constant weight",
                Precision::from(bits)
            );
            check_matrix("weights", weight)?;
            let kept = |pattern| {
                weight * mask(weight, Ranking::Magnitude, &pattern)?.to_dtype(weight.dtype())?
            };
            let kept = pattern
                .filter(|pattern| pattern.sparsity() > 0.0)
                .map_or(Ok(weight.clone()), kept)?;
            return Ok(Self::Unrounded(
                candle_nn::Linear::new(kept, dense.bias().cloned()),
                bits,
                selection,
            ));
        }
        Ok(Self::Ready(match (pattern, selection) {
            (Some(pattern), _) if weight.track_op() => {
                Linear::in_training(Training::masked(variable.as_ref().unwrap_or(&dense), pattern)?)
            }
            (Some(pattern), _) => SparseLinear::prune(&dense, &pattern)?.into(),
            (None, Some(selection)) if weight.track_op() => {
                SparseInputLinear::reading(&dense, selection)?.into()
            }
            (None, selection) => Linear::of(Layer::exact(&dense, selection)?),
        }))
    }

    /// Rounds those that wait, which share their inputs, with one scale for each input.
    pub fn round_together(layers: &mut [Self]) -> Result<()> {
        let mut sizes = None;
        for layer in layers.iter() {
            if let Self::Unrounded(dense, ..) = layer
                && let (1.., cols @ 1..) = dense.weight().dims2()?
            {
                with_floats(dense.weight(), |weights| {
                    sizes.get_or_insert_with(|| ColumnSizes::new(cols)).add(weights);
                    Ok(())
                })?;
            }
        }
        for layer in layers {
            if let Self::Unrounded(dense, bits, selection) = layer {
                let values = (*bits, dense.weight().dtype().try_into()?);
                let inputs = sizes.as_ref().and_then(|sizes| sizes.input_scales(None, values));
                let levels =
                    crate::ops::round_at(dense.weight(), None, Balance::Given(inputs), *bits)?;
                *layer = Self::Levels(levels, dense.bias().cloned(), *selection);
            }
        }
        Ok(())
    }

    /// One layer with the outputs of all, if they are quantised, constant, and would get the same layout.
    pub fn stacked(layers: &[Self]) -> Result<Option<Self>> {
        let Self::Levels(first, _, selection) = &layers[0] else { return Ok(None) };
        let kind = |levels: &Rounded| {
            let (rows, cols) = levels.dims();
            (
                levels.mask().fullest_group(4),
                levels.mask().fullest_group(16),
                (20.0 * levels.mask().count() as f64 / (rows * cols) as f64).round(),
            )
        };
        let (mut parts, mut biases, own) = (Vec::new(), Vec::new(), kind(first));
        for layer in layers {
            match layer {
                Self::Levels(levels, bias, other)
                    if other == selection
                        && kind(levels) == own
                        && !bias.iter().any(Tensor::track_op) =>
                {
                    parts.push(levels);
                    biases.extend(bias);
                }
                _ => return Ok(None),
            }
        }
        let bias = (!biases.is_empty()).then(|| Tensor::cat(&biases, 0)).transpose()?;
        Ok(Rounded::stacked(&parts)?.map(|whole| Self::Levels(whole, bias, *selection)))
    }

    /// For an MLP that skips neurons: packed in an order, where that suits it.
    pub fn in_order(self, order: Order, (dtype, device): (DType, &Device)) -> Result<Self> {
        match self {
            Self::Unrounded(dense, bits, None) => {
                Self::Levels(crate::ops::round(dense.weight(), bits)?, dense.bias().cloned(), None)
                    .in_order(order, (dtype, device))
            }
            Self::Levels(levels, bias, None) if Order::suits_neurons(&levels) => Ok(Self::Ready(
                SparseLinear::new(SparseMatrix::in_order(levels, order, dtype, device)?, bias)?
                    .into(),
            )),
            other => Ok(other),
        }
    }

    /// In the builder's type, on its device.
    pub fn packed(self, vb: &VarBuilder) -> Result<Linear> {
        self.packed_for(vb.dtype(), vb.device()).map_err(in_layer(&vb.prefix()))
    }

    pub fn packed_for(self, dtype: DType, device: &Device) -> Result<Linear> {
        let (levels, bias, selection) = match self {
            Self::Ready(layer) => return Ok(layer),
            Self::Unrounded(dense, bits, selection) => {
                (crate::ops::round(dense.weight(), bits)?, dense.bias().cloned(), selection)
            }
            Self::Levels(levels, bias, selection) => (levels, bias, selection),
        };
        Layer::quantized(levels, bias, selection, (dtype, device)).map(Linear::of)
    }
}
