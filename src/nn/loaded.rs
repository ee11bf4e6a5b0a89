//! A layer on its way from a file to a device, and what a request makes of it.

use super::request::Request;
use super::sparse_input::Selection;
use super::{Linear, SparseInputLinear, SparseLinear};
use crate::error::{ensure, in_layer};
use crate::format::Rounded;
use crate::format::checkpoint::levels::Threshold;
use crate::ops::mask::{check_matrix, mask};
use crate::ops::storage::upload;
use crate::prune::Ranking;
use crate::{Precision, SparseMatrix};
use candle_core::{DType, Device, Result, Tensor};
use candle_nn::VarBuilder;

pub(crate) enum Loaded {
    Ready(Linear),
    /// With its bias. It is packed last, since its layout depends on whether it skips inputs or joins others.
    Levels(Rounded, Option<Tensor>, Option<Selection>),
}

impl Loaded {
    pub fn requested(
        self,
        threshold: Option<Threshold>,
        request: &Request,
        (dtype, device): (DType, &Device),
    ) -> Result<Self> {
        let bits = request.precision.map(Precision::bits);
        let selection = |inputs| match request.input_ratio {
            Some(ratio) => Selection::by_ratio(inputs, ratio).map(Some),
            None => Ok(threshold.map(Selection::from)),
        };
        let (dense, bits) = match self {
            Self::Ready(_) if request.changes_nothing() && threshold.is_none() => return Ok(self),
            Self::Ready(layer) => (layer.to_dense()?, bits.flatten()),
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
            let pattern = pattern.filter(|pattern| pattern.sparsity() > 0.0);
            let levels = crate::ops::round(&pattern.map_or(Ok(weight.clone()), kept)?, None, bits)?;
            return Ok(Self::Levels(levels, dense.bias().cloned(), selection));
        }
        let changed = match (pattern, selection) {
            (Some(pattern), _) => SparseLinear::prune(&dense, &pattern)?.into(),
            (None, Some(selection)) => SparseInputLinear::exact(&dense, selection)?.into(),
            (None, None) => SparseLinear::from_linear(&dense)?.into(),
        };
        Linear::training(changed, &dense, pattern).map(Self::Ready)
    }

    /// One layer with the outputs of all, if they are narrow, constant, and would get the same layout.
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

    /// In the builder's type, on its device.
    pub fn packed(self, vb: &VarBuilder) -> Result<Linear> {
        self.packed_for(vb.dtype(), vb.device()).map_err(in_layer(&vb.prefix()))
    }

    pub fn packed_for(self, dtype: DType, device: &Device) -> Result<Linear> {
        Ok(match self {
            Self::Ready(layer) => layer,
            Self::Levels(levels, bias, Some(selection)) => {
                SparseInputLinear::narrow(levels, bias.as_ref(), selection, (dtype, device))?.into()
            }
            Self::Levels(levels, bias, None) => {
                SparseLinear::new(SparseMatrix::from_rounded(&levels, dtype, device)?, bias)?.into()
            }
        })
    }
}
