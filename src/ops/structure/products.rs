//! The two products, each of which is a gradient of the other.

use super::{Places, Structure};
use crate::error::ensure;
use crate::ops::derived::Backward;
use crate::ops::pool::among_candles;
use crate::ops::storage::{check_operand, upload, with_elements, with_floats};
use candle_core::{D, Device, Result, Shape, Tensor};
#[cfg(feature = "cuda")]
use {
    crate::ops::storage::{tensor_of, with_input, with_optional_input},
    candle_core::Storage,
};

impl Structure {
    /// The matrix of these values times a dense one.
    ///
    /// # Shapes
    /// `[nnz] × [cols, n]` gives `[rows, n]`, and `[heads, nnz] × [heads, cols, n]` gives `[heads, rows, n]`. Where only one
    /// has heads, they all share the other. `[cols]` counts as one column, and gives `[rows]` or `[heads, rows]`.
    ///
    /// # Errors
    /// If the shapes, devices or types differ. On the CPU, `x` may always be f32.
    pub fn matmul(&self, values: &Tensor, x: &Tensor) -> Result<Tensor> {
        if x.dims() == [self.dims().1] {
            return self.matmul(values, &x.unsqueeze(1)?)?.squeeze(D::Minus1);
        }
        self.check_values(values)?;
        check_operand("a dense operand", x, values.dtype(), self.device())?;
        self.product(values, x, false)
    }

    /// With the matrix or its transpose. The values are checked.
    pub(super) fn product(
        &self,
        values: &Tensor,
        x: &Tensor,
        is_transposed: bool,
    ) -> Result<Tensor> {
        let (rows, cols) = if is_transposed { (self.dims().1, self.dims().0) } else { self.dims() };
        let n = width_of("a dense operand", x, cols)?;
        let (heads, [values, x]) = with_heads([(values, 1), (x, 2)])?;
        let (shape, structure) = (Shape::from([&heads[..], &[rows, n]].concat()), self.clone());
        self.compute(
            [&values, &x],
            shape,
            |[values, x]| self.spread(&values, &x, is_transposed),
            move |Backward { inputs: [values, x], wanted, gradient, .. }| {
                let [left, right] = if is_transposed { [&x, &gradient] } else { [&gradient, &x] };
                Ok([
                    wanted[0]
                        .then(|| structure.sample(left, right)?.to_dtype(values.dtype()))
                        .transpose()?,
                    wanted[1]
                        .then(|| structure.spread(&values, &gradient, !is_transposed))
                        .transpose()?,
                ])
            },
        )
    }

    /// `a[i] · b[j]` at each entry `(i, j)`: the product of `a` and the transpose of `b`, there only.
    ///
    /// # Shapes
    /// `[rows, k]` and `[cols, k]` give `[nnz]`. With heads before either or both, the result is `[heads, nnz]`.
    ///
    /// # Errors
    /// If the shapes, devices or types differ.
    pub fn sampled(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        self.check_operand("a left operand", a)?;
        self.check_operand("a right operand", b)?;
        let widths = [
            width_of("a left operand", a, self.dims().0)?,
            width_of("a right operand", b, self.dims().1)?,
        ];
        ensure!(
            widths[0] == widths[1] && a.dtype() == b.dtype(),
            "operands of {:?} in {} and {:?} in {}: expected one width and one dtype",
            a.dims(),
            a.dtype().as_str(),
            b.dims(),
            b.dtype().as_str()
        );
        let (heads, [a, b]) = with_heads([(a, 2), (b, 2)])?;
        let (shape, structure) = (Shape::from([&heads[..], &[self.nnz()]].concat()), self.clone());
        self.compute(
            [&a, &b],
            shape,
            |[a, b]| self.sample(&a, &b),
            move |Backward { inputs: [a, b], wanted, gradient, .. }| {
                Ok([
                    wanted[0].then(|| structure.spread(&gradient, &b, false)).transpose()?,
                    wanted[1].then(|| structure.spread(&gradient, &a, true)).transpose()?,
                ])
            },
        )
    }

    /// The kernel of `product`, for constants that have the same heads.
    fn spread(&self, values: &Tensor, x: &Tensor, is_transposed: bool) -> Result<Tensor> {
        let (matrix, order) = match is_transposed {
            true => self.transpose().map(|(transpose, order)| (transpose, Some(order)))?,
            false => (self, None),
        };
        let n = x.dim(D::Minus1)?;
        let shape = [&x.dims()[..x.rank() - 2], &[matrix.dims().0, n]].concat();
        match &matrix.0.places {
            Places::Cpu(places) => {
                let multiply = |order: Option<&[u32]>| {
                    with_floats(values, |values| {
                        with_floats(x, |x| Ok(places.multiply_heads(values, order, x, n)?))
                    })
                };
                let y = among_candles(x, || match order {
                    Some(order) => with_elements(order, |order| multiply(Some(order))),
                    None => multiply(None),
                })?;
                upload(y, shape, x.dtype(), &Device::Cpu)
            }
            #[cfg(feature = "cuda")]
            Places::Cuda(places) => with_input(values, |values| {
                let y = with_input(x, |x| {
                    with_optional_input(order, |order| {
                        // SAFETY: the order is that of the transpose's entries.
                        unsafe { places.multiply(values, order, x, n) }
                    })
                })?;
                Ok(tensor_of(Storage::Cuda(y), shape))
            }),
        }
    }

    /// The kernel of `sampled`, alike.
    fn sample(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let (n, shape) = (a.dim(D::Minus1)?, [&a.dims()[..a.rank() - 2], &[self.nnz()]].concat());
        match &self.0.places {
            Places::Cpu(places) => {
                let sums = among_candles(b, || {
                    with_floats(a, |a| with_floats(b, |b| Ok(places.sampled_product(a, b, n)?)))
                })?;
                upload(sums, shape, a.dtype(), &Device::Cpu)
            }
            #[cfg(feature = "cuda")]
            Places::Cuda(places) => {
                let sums = with_input(a, |a| with_input(b, |b| places.sampled_product(a, b, n)))?;
                Ok(tensor_of(Storage::Cuda(sums), shape))
            }
        }
    }
}

/// Of a dense operand that is to have so many rows.
fn width_of(what: &str, dense: &Tensor, rows: usize) -> Result<usize> {
    ensure!(
        matches!(*dense.dims(), [height, _] | [_, height, _] if height == rows),
        "{what} of shape {:?}: expected [{rows}, n] or [heads, {rows}, n]",
        dense.dims()
    );
    dense.dim(D::Minus1)
}

/// The heads, if either tensor has any before its own so many dimensions, and both with those.
fn with_heads(tensors: [(&Tensor, usize); 2]) -> Result<(Vec<usize>, [Tensor; 2])> {
    let [first, second] = tensors.map(|(tensor, own)| &tensor.dims()[..tensor.rank() - own]);
    ensure!(
        first.is_empty() || second.is_empty() || first == second,
        "operands of shapes {:?} and {:?}: expected as many heads in both",
        tensors[0].0.dims(),
        tensors[1].0.dims()
    );
    let heads = first.max(second);
    let [a, b] = tensors.map(|(tensor, own)| {
        if tensor.rank() == heads.len() + own {
            Ok(tensor.clone())
        } else {
            tensor.broadcast_left(heads)
        }
    });
    Ok((heads.to_vec(), [a?, b?]))
}
