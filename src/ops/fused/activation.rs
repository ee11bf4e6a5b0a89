//! Activations, with the gate that may follow them, and softmax.

use super::lent::{Lent, could_have_kernels, have_kernels, in_rows, lend, shaped_like};
use crate::cpu::rowwise::{self, Curve};
use crate::cpu::training::activate_gradient;
use crate::error::fail;
use crate::ops::derived::{Backward, derived};
use crate::ops::storage::span;
use candle_core::{CpuStorage, D, DType, InplaceOp1, Layout, Module, Result, Tensor};
use candle_nn::Activation;

pub fn curve_of(activation: Activation) -> Option<Curve> {
    match activation {
        Activation::Gelu => Some(Curve::Gelu),
        Activation::NewGelu | Activation::GeluPytorchTanh => Some(Curve::TanhGelu),
        Activation::Silu | Activation::Swish => Some(Curve::Silu),
        Activation::Relu => Some(Curve::Relu),
        _ => None,
    }
}

impl InplaceOp1 for Curve {
    fn name(&self) -> &'static str {
        "activate-in-place"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
        let CpuStorage::F32(values) = storage else {
            fail!("a tensor of another type: expected f32")
        };
        rowwise::activate_in_place(*self, &mut values[span(layout)?]);
        Ok(())
    }
}

/// The activation of a tensor that nothing else reads, and which it may overwrite.
pub fn activate_spent(activation: Activation, x: &Tensor) -> Result<Tensor> {
    let fits =
        have_kernels(x, []) && x.device().is_cpu() && x.dtype() == DType::F32 && x.is_contiguous();
    match curve_of(activation).filter(|_| fits) {
        Some(curve) => x.inplace_op1(&curve).map(|()| x.clone()),
        None => activate(activation, x, None),
    }
}

/// The activation of `x`, times `factors` if there are any.
pub fn activate(activation: Activation, x: &Tensor, factors: Option<&Tensor>) -> Result<Tensor> {
    let is_fused = could_have_kernels(x, factors)
        && factors.is_none_or(|factors| factors.shape() == x.shape());
    let Some(curve) = curve_of(activation).filter(|_| is_fused) else {
        let y = activation.forward(x)?;
        return factors.map_or(Ok(y.clone()), |factors| y * factors);
    };
    let (y, is_gated) = (through(curve, x, factors)?, factors.is_some());
    derived(
        y,
        [x, factors.unwrap_or(x)],
        move |Backward { inputs: [x, factors], gradient, .. }| {
            gradients(curve, &x, is_gated.then_some(&factors), &gradient)
        },
    )
}

fn through(curve: Curve, x: &Tensor, factors: Option<&Tensor>) -> Result<Tensor> {
    // An image's rows are too short to fill vectors.

    let rows = match x.rank() > 3 && factors.is_none() && x.is_contiguous() {
        true => {
            let width = (1..=256)
                .rev()
                .map(|vectors| 16 * vectors)
                .find(|&width| x.elem_count().is_multiple_of(width));
            in_rows(
                &x.detach()
                    .reshape(((), width.unwrap_or(x.elem_count() / x.dim(0)? / x.dim(1)?)))?,
            )?
        }
        false => in_rows(x)?,
    };
    let factors = factors.map(in_rows).transpose()?;
    #[cfg(feature = "cuda")]
    if x.device().is_cuda() {
        super::lent::inputs!(rows; factors?);
        return Ok(super::lent::cuda_like(
            crate::cuda::rowwise::activate(curve, rows, factors)?,
            x,
        ));
    }
    let (rows, factors) = (lend(&rows), factors.as_ref().map(lend));
    shaped_like(
        rowwise::activate(curve, rows.rows()?, factors.as_ref().map(Lent::rows).transpose()?)?,
        x,
    )
}

fn gradients(
    curve: Curve,
    x: &Tensor,
    factors: Option<&Tensor>,
    gradient: &Tensor,
) -> Result<[Option<Tensor>; 2]> {
    let (rows, others, pulls) =
        (in_rows(x)?, factors.map(in_rows).transpose()?, in_rows(gradient)?);
    #[cfg(feature = "cuda")]
    if x.device().is_cuda() {
        super::lent::inputs!(rows, pulls; others?);
        let (of_x, of_factors) =
            crate::cuda::training::activate_gradient(curve, rows, others, pulls)?;
        return Ok(
            [Some(of_x), of_factors].map(|own| own.map(|own| super::lent::cuda_like(own, x)))
        );
    }
    let of_factors = factors.map(|_| through(curve, x, Some(gradient))).transpose()?;
    let (rows, others, pulls) = (lend(&rows), others.as_ref().map(lend), lend(&pulls));
    let of_x = activate_gradient(
        curve,
        rows.rows()?,
        others.as_ref().map(Lent::rows).transpose()?,
        pulls.rows()?,
    )?;
    Ok([Some(shaped_like(of_x, x)?), of_factors])
}

/// Along the last dimension.
pub fn softmax(x: &Tensor) -> Result<Tensor> {
    match have_kernels(x, []) {
        true if x.device().is_cpu() => {
            shaped_like(rowwise::softmax(lend(&in_rows(x)?).rows()?)?, x)
        }
        _ if x.elem_count() == 0 => Ok(x.clone()),
        _ if x.track_op() => candle_nn::ops::softmax(x, D::Minus1),
        _ => candle_nn::ops::softmax_last_dim(&x.contiguous()?),
    }
}
