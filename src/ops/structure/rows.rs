//! The softmax, the sum and the maximum of each row's or column's entries.

use super::{Places, Structure};
use crate::error::ensure;
use crate::format::RowFunction;
use crate::ops::derived::Backward;
use crate::ops::pool::among_candles;
use crate::ops::storage::{upload, with_floats};
use candle_core::{D, Device, Result, Tensor};

impl Structure {
    /// The softmax over each row's entries. A row in which all are minus infinity gives zeros.
    ///
    /// # Shapes
    /// `[nnz]` or `[heads, nnz]` gives the same.
    ///
    /// # Errors
    /// If the values have another shape or device, or are not f32, f16 or bf16.
    pub fn softmax(&self, values: &Tensor) -> Result<Tensor> {
        self.check_values(values)?;
        let structure = self.clone();
        self.compute(
            [values],
            values.shape().clone(),
            |[values]| self.map_rows(RowFunction::Softmax, &values, &values),
            move |Backward { result, gradient, .. }| {
                Ok([Some(structure.map_rows(RowFunction::SoftmaxGradient, &result, &gradient)?)])
            },
        )
    }

    /// Adds up along one of the matrix's dimensions, as `Tensor::sum` would.
    ///
    /// # Shapes
    /// `dim` 1 gives `[rows]`, and `dim` 0 gives `[cols]`. Heads stay before those.
    ///
    /// # Errors
    /// For any other `dim`, and as for [`softmax`](Self::softmax).
    pub fn sum(&self, values: &Tensor, dim: usize) -> Result<Tensor> {
        self.check_values(values)?;
        ensure!(dim < 2, "dimension {dim}: expected 0 or 1");
        let ones = Tensor::ones(
            ([self.dims().0, self.dims().1][dim].max(1), 1),
            values.dtype(),
            self.device(),
        )?;
        let ones = ones.narrow(0, 0, [self.dims().0, self.dims().1][dim])?;
        self.product(values, &ones, dim == 0)?.squeeze(D::Minus1)
    }

    /// As [`sum`](Self::sum), but the highest entry, or zero where there is none. The first of equal ones gets the gradient.
    pub fn max(&self, values: &Tensor, dim: usize) -> Result<Tensor> {
        self.check_values(values)?;
        match dim {
            _ if values.elem_count() == 0 || dim > 1 => self.sum(values, dim),
            0 => self.t(values).and_then(|(transpose, values)| transpose.max(&values, 1)),
            _ => {
                let constant = values.detach();
                let is_first = self.compute(
                    [&constant],
                    values.shape().clone(),
                    |[values]| self.map_rows(RowFunction::FirstHighest, &values, &values),
                    |_| Ok([None]),
                )?;
                self.sum(&is_first.ne(0f32)?.where_cond(values, &constant.zeros_like()?)?, 1)
            }
        }
    }

    fn map_rows(&self, function: RowFunction, values: &Tensor, pulls: &Tensor) -> Result<Tensor> {
        match &self.0.places {
            Places::Cpu(places) => {
                let result =
                    among_candles(values, || {
                        with_floats(values, |values| match function {
                            RowFunction::SoftmaxGradient => with_floats(pulls, |pulls| {
                                Ok(places.map_rows(function, values, pulls)?)
                            }),
                            _ => Ok(places.map_rows(function, values, values)?),
                        })
                    })?;
                upload(result, values.shape(), values.dtype(), &Device::Cpu)
            }
            #[cfg(feature = "cuda")]
            Places::Cuda(places) => {
                use crate::ops::{fused::lent::cuda_like, storage::with_input};
                let result = with_input(values, |values| {
                    with_input(pulls, |pulls| places.map_rows(function, values, pulls))
                })?;
                Ok(cuda_like(result, values))
            }
        }
    }
}
