//! The product of a sparse matrix and a dense tensor, as an operator with a gradient.

use super::SparseMatrix;
use super::held::Held;
use super::storage::{check_operand, floats, output_shape, stored_as, with_floats};
use crate::cpu::Rule;
use crate::error::{ensure, fail};
use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, CustomOp1, D, Layout, Result, Shape, Tensor};

/// One kernel call, on a contiguous input that lies the way the matrix's kernel takes it.
struct SparseMatmul {
    matrix: SparseMatrix,
    /// A constant.
    bias: Option<Tensor>,
    /// Which inputs stay, for a matrix that lies by input and an x that takes no gradient.
    rule: Option<Rule>,
    shape: Shape,
}

impl CustomOp1 for SparseMatmul {
    fn name(&self) -> &'static str {
        "sparse-matmul"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let Held::Cpu(matrix) = self.matrix.held() else {
            fail!("an input on cpu for {:?}", self.matrix)
        };
        let x = floats(storage, layout)?;
        let multiply = |bias: Option<&[f32]>| matrix.multiply_by(self.rule, &x, bias);
        let y = match &self.bias {
            Some(bias) => with_floats(bias, |bias| Ok(multiply(Some(bias))?))?,
            None => multiply(None)?,
        };
        Ok((stored_as(y, storage.dtype().try_into()?), self.shape.clone()))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        storage: &candle_core::CudaStorage,
        layout: &Layout,
    ) -> Result<(candle_core::CudaStorage, Shape)> {
        let Held::Cuda(matrix) = self.matrix.held() else {
            fail!("an input on cuda for {:?}", self.matrix)
        };
        let x = crate::cuda::Reading::of(storage, layout);
        let y = super::storage::with_optional_input(self.bias.as_ref(), |bias| {
            matrix.multiply(x.input(), bias, self.rule)
        })?;
        Ok((y, self.shape.clone()))
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        let transpose = self.matrix.kept_transpose()?;
        let takes_columns = self.matrix.held().takes_columns();
        if takes_columns { transpose.matmul(gradient) } else { transpose.linear(gradient, None) }
            .map(Some)
    }
}

/// Zeros of a shape, for a product that has a size of zero. Its gradient is zero too.
pub struct EmptyProduct(pub Shape);

impl EmptyProduct {
    pub fn of(x: &Tensor, shape: Shape) -> Result<Tensor> {
        if x.device().is_metal() {
            return Tensor::zeros(shape, x.dtype(), x.device());
        }
        x.apply_op1(Self(shape))
    }
}

impl CustomOp1 for EmptyProduct {
    fn name(&self) -> &'static str {
        "empty-product"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        let zeros = crate::error::filled(0.0, self.0.elem_count())?;
        Ok((stored_as(zeros, storage.dtype().try_into()?), self.0.clone()))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        storage: &candle_core::CudaStorage,
        _: &Layout,
    ) -> Result<(candle_core::CudaStorage, Shape)> {
        use candle_core::backend::BackendDevice;
        let room = Shape::from(self.0.elem_count().max(1));
        Ok((storage.device.zeros_impl(&room, storage.dtype())?, self.0.clone()))
    }

    fn bwd(&self, x: &Tensor, _: &Tensor, _: &Tensor) -> Result<Option<Tensor>> {
        x.zeros_like().map(Some)
    }
}

/// Adds a bias that could not be fused, in the result's type.
pub fn add_bias(y: Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    match bias {
        Some(bias) if y.elem_count() > 0 => y.broadcast_add(&bias.to_dtype(y.dtype())?),
        _ => Ok(y),
    }
}

impl SparseMatrix {
    /// The product with a dense matrix, or with each of a batch of them. The result is contiguous.
    ///
    /// # Shapes
    /// `[rows, cols] × [.., cols, n]` gives `[.., rows, n]`, and `× [cols]` gives `[rows]`.
    ///
    /// # Errors
    /// If `dense` has another inner size, device or dtype. On the CPU it may always be f32.
    pub fn matmul(&self, dense: &Tensor) -> Result<Tensor> {
        let (rows, cols) = self.dims();
        check_operand("a dense operand", dense, self.dtype(), self.device())?;
        let inner = dense.dims().get(dense.rank().saturating_sub(2));
        ensure!(
            inner == Some(&cols),
            "a dense operand of shape {:?}: expected [.., {cols}, n]",
            dense.dims()
        );
        match *dense.dims() {
            [_] => self.linear(dense, None),
            [_, n] if self.held().takes_columns() && dense.elem_count() > 0 && rows > 0 => {
                self.apply(dense, None, (rows, n).into())
            }
            _ => super::storage::contiguous(&self.linear(&dense.t()?, None)?.t()?),
        }
    }

    /// `x Wᵀ + bias`, from `[.., cols]` to `[.., rows]`. The bias is already checked.
    pub(crate) fn linear(&self, x: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let (rows, cols) = self.dims();
        check_operand("an input", x, self.dtype(), self.device())?;
        let shape = output_shape(x, (rows, cols))?;
        if x.elem_count() == 0 || rows == 0 {
            return add_bias(EmptyProduct::of(x, shape)?, bias);
        }
        let tokens = x.elem_count() / x.dim(D::Minus1)?;
        match self.held() {
            _ if bias.is_some_and(Tensor::track_op) => add_bias(self.linear(x, None)?, bias),
            Held::Plain(weight, _) => {
                add_bias(x.reshape((tokens, cols))?.matmul(&weight.t()?)?.reshape(shape)?, bias)
            }
            held if held.takes_columns() => {
                let columns = x.reshape((tokens, cols))?.t()?;
                self.apply(&columns, bias, (rows, tokens).into())?.t()?.reshape(shape)
            }
            _ => self.apply(x, bias, shape),
        }
    }

    /// `linear` over the inputs that stay under a rule, for a matrix that lies by input. x is checked,
    /// and not empty.
    pub(crate) fn linear_over(
        &self,
        x: &Tensor,
        rule: Rule,
        bias: Option<&Tensor>,
    ) -> Result<Tensor> {
        if x.track_op() || bias.is_some_and(Tensor::track_op) || !self.held().selects(x) {
            return self.linear(&super::selection::masked(x, rule)?, bias);
        }
        let (matrix, shape) = (self.clone(), output_shape(x, self.dims())?);
        x.contiguous()?.apply_op1_no_bwd(&SparseMatmul {
            matrix,
            bias: bias.cloned(),
            rule: Some(rule),
            shape,
        })
    }

    fn apply(&self, x: &Tensor, bias: Option<&Tensor>, shape: Shape) -> Result<Tensor> {
        x.contiguous()?.apply_op1(SparseMatmul {
            matrix: self.clone(),
            bias: bias.cloned(),
            rule: None,
            shape,
        })
    }
}
