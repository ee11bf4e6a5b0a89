//! Layer norm and RMS norm, with the residual that comes before them.

use super::lent::{Lent, could_have_kernels, in_rows, lend, shaped_like};
use crate::cpu::rowwise;
use crate::error::ensure;
use crate::ops::derived::{Backward, derived};
use candle_core::{D, DType, Result, Tensor};

#[derive(Debug, Clone)]
pub struct Norm {
    pub weight: Tensor,
    pub bias: Option<Tensor>,
    pub epsilon: f64,
    pub removes_mean: bool,
}

impl Norm {
    /// The norm of `x + residual`.
    pub fn of(&self, x: &Tensor, residual: Option<&Tensor>) -> Result<Tensor> {
        Ok(self.run(x, residual, false)?.0)
    }

    /// The norm of `x + residual`, and that sum.
    pub fn with_sum(&self, x: &Tensor, residual: Option<&Tensor>) -> Result<(Tensor, Tensor)> {
        let (normed, sum) = self.run(x, residual, residual.is_some())?;
        Ok((normed, sum.unwrap_or(x.clone())))
    }

    fn run(
        &self,
        x: &Tensor,
        residual: Option<&Tensor>,
        wants_sum: bool,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let (width, parameters) =
            (x.dim(D::Minus1)?, || [&self.weight].into_iter().chain(&self.bias));
        for parameter in parameters() {
            ensure!(
                parameter.dims() == [width],
                "a norm of shape {:?}: expected [{width}], as its input ends",
                parameter.dims()
            );
        }
        let is_fused = could_have_kernels(x, parameters().chain(residual))
            && !parameters().any(Tensor::track_op)
            && residual.is_none_or(|other| other.shape() == x.shape());
        #[cfg(feature = "cuda")]
        let is_fused = is_fused
            && (x.device().is_cpu()
                || width * x.dtype().size_in_bytes() <= crate::cuda::rowwise::MOST_NORM_BYTES);
        if !is_fused || x.track_op() || residual.is_some_and(Tensor::track_op) {
            let (sum, norm) =
                (residual.map_or(Ok(x.clone()), |residual| x + residual)?, self.clone());
            let backward = move |Backward { inputs: [x], gradient, .. }| {
                Ok([Some(norm.gradient(&x, &gradient)?)])
            };
            let y = if is_fused {
                derived(self.of(&sum.detach(), None)?, [&sum], backward)
            } else {
                self.plain(&sum)
            };
            return Ok((y?, Some(sum)));
        }
        let (rows, weight) = (in_rows(x)?, in_rows(&self.weight)?);
        let (residual, bias) =
            (residual.map(in_rows).transpose()?, self.bias.as_ref().map(in_rows).transpose()?);
        let (epsilon, removes_mean) = (self.epsilon as f32, self.removes_mean);
        #[cfg(feature = "cuda")]
        if x.device().is_cuda() {
            super::lent::inputs!(rows, weight; residual?, bias?);
            let (y, sum) = crate::cuda::rowwise::normalize(
                (rows, residual),
                (weight, bias),
                (epsilon, removes_mean),
                wants_sum,
            )?;
            let shaped = |storage| super::lent::cuda_like(storage, x);
            return Ok((shaped(y), sum.map(shaped)));
        }
        let (rows, weight, residual, bias) =
            (lend(&rows), lend(&weight), residual.as_ref().map(lend), bias.as_ref().map(lend));
        let norm = rowwise::Norm {
            weight: weight.slice()?,
            bias: bias.as_ref().map(Lent::slice).transpose()?,
            epsilon,
            removes_mean,
        };
        let (rows, residual) = (rows.rows()?, residual.as_ref().map(Lent::rows).transpose()?);
        if wants_sum {
            let [y, sum] = norm.apply(rows, residual)?;
            return Ok((shaped_like(y, x)?, Some(shaped_like(sum, x)?)));
        }
        let [y] = norm.apply(rows, residual)?;
        Ok((shaped_like(y, x)?, None))
    }

    fn gradient(&self, x: &Tensor, gradient: &Tensor) -> Result<Tensor> {
        let (rows, pulls, weight) = (in_rows(x)?, in_rows(gradient)?, in_rows(&self.weight)?);
        let (epsilon, removes_mean) = (self.epsilon as f32, self.removes_mean);
        #[cfg(feature = "cuda")]
        if x.device().is_cuda() {
            super::lent::inputs!(rows, pulls, weight;);
            let of_x = crate::cuda::training::normalize_gradient(
                [rows, pulls, weight],
                (epsilon, removes_mean),
            )?;
            return Ok(super::lent::cuda_like(of_x, x));
        }
        let (rows, pulls, weight) = (lend(&rows), lend(&pulls), lend(&weight));
        let norm = rowwise::Norm { weight: weight.slice()?, bias: None, epsilon, removes_mean };
        shaped_like(norm.gradient(rows.rows()?, pulls.rows()?)?, x)
    }

    fn plain(&self, x: &Tensor) -> Result<Tensor> {
        if x.elem_count() == 0 {
            return Ok(x.clone());
        }
        let wide = x.to_dtype(if x.dtype() == DType::F64 { DType::F64 } else { DType::F32 })?;
        let wide = if self.removes_mean {
            wide.broadcast_sub(&wide.mean_keepdim(D::Minus1)?)?
        } else {
            wide
        };
        let size = (wide.sqr()?.mean_keepdim(D::Minus1)? + self.epsilon)?.sqrt()?;
        let y = wide.broadcast_div(&size)?.to_dtype(x.dtype())?.broadcast_mul(&self.weight)?;
        self.bias.as_ref().map_or(Ok(y.clone()), |bias| y.broadcast_add(bias))
    }
}
