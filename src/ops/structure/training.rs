//! A linear layer whose kept values train: by dense products on masked weights, or by sparse ones.

use super::{Places, Structure};
use crate::cpu::Tiled;
use crate::format::check_dense_dims;
use crate::ops::dense::{as_rows, product};
use crate::ops::derived::{Backward, derived};
use crate::ops::fused::lent::lend;
use crate::ops::product::add_bias;
use crate::ops::storage::{upload, with_floats};
use candle_core::{DType, Device, Result, Shape, Tensor};

impl Structure {
    /// `x Wᵀ + bias` of this shape, with gradients to all three. None is empty.
    pub(crate) fn linear(
        &self,
        values: &Tensor,
        x: &Tensor,
        bias: Option<&Tensor>,
        shape: Shape,
    ) -> Result<Tensor> {
        let (rows, structure) = (as_rows(x)?, self.clone());
        if x.device().is_metal() {
            return add_bias(
                self.matmul(values, &x.reshape(rows.shape())?.t()?)?.t()?.reshape(shape)?,
                bias,
            );
        }
        let dense =
            self.dense_wins(values, rows.dim(0)?).then(|| self.expand(values)).transpose()?;
        let y = match &dense {
            Some(dense) => product(&rows, &dense.t()?),
            None => self.sparse_product(&values.detach(), &rows, false),
        };
        let (y, has_bias) =
            (add_bias(y?.reshape(shape)?, bias.map(Tensor::detach).as_ref())?, bias.is_some());
        derived(
            y,
            [x, values, bias.unwrap_or(values)],
            move |Backward { inputs: [x, values, bias], wanted, gradient, .. }| {
                let (rows, gradient) = (as_rows(&x)?, as_rows(&gradient)?);
                let of_x = || match &dense {
                    Some(dense) => product(&gradient, dense),
                    None => structure.sparse_product(&values, &gradient, true),
                };
                let of_values = || match &dense {
                    Some(_) => structure.collect(&product(&gradient.t()?, &rows)?),
                    None => structure.sampled_product(&gradient, &rows),
                };
                Ok([
                    wanted[0].then(|| of_x()?.reshape(x.shape())).transpose()?,
                    wanted[1].then(|| of_values()?.to_dtype(values.dtype())).transpose()?,
                    has_bias
                        .then(|| gradient.to_dtype(DType::F32)?.sum(0)?.to_dtype(bias.dtype()))
                        .transpose()?,
                ])
            },
        )
    }

    /// The matrix with its zeros, as a function of its values, of which there is at least one.
    pub(crate) fn dense(&self, values: &Tensor) -> Result<Tensor> {
        if values.device().is_metal() {
            let zeros =
                Tensor::zeros(self.dims().0 * self.dims().1, values.dtype(), values.device())?;
            return zeros.index_add(self.indices()?, values, 0)?.reshape(self.dims());
        }
        let structure = self.clone();
        derived(self.expand(values)?, [values], move |backward| {
            Ok([Some(structure.collect(&backward.gradient)?)])
        })
    }

    /// The elements of a dense matrix at the places, as a function of that. There is at least one.
    pub(crate) fn entries_of(&self, dense: &Tensor) -> Result<Tensor> {
        if dense.device().is_metal() {
            return self.collect(dense);
        }
        let structure = self.clone();
        derived(self.collect(&dense.detach().contiguous()?)?, [dense], move |backward| {
            Ok([Some(structure.expand(&backward.gradient)?)])
        })
    }

    fn dense_wins(&self, values: &Tensor, tokens: usize) -> bool {
        let (rows, cols) = self.dims();
        let (least_tokens, least_density) =
            if values.device().is_cpu() { (64, 0.8) } else { (8, 1.0 / 256.0) };
        check_dense_dims((rows, cols)).is_ok()
            && tokens >= least_tokens
            && values.elem_count() as f64 >= least_density * (rows * cols) as f64
    }

    fn expand(&self, values: &Tensor) -> Result<Tensor> {
        let ((rows, cols), indices, dtype) = (self.dims(), self.indices()?, values.dtype());
        #[cfg(feature = "cuda")]
        if values.device().is_cuda() {
            let values = values.detach().contiguous()?;
            crate::ops::fused::lent::inputs!(values, indices;);
            // SAFETY: the places lie inside the matrix.
            let dense = unsafe { crate::cuda::training::spread(values, indices, rows * cols) }?;
            return Ok(crate::ops::storage::tensor_of(
                candle_core::Storage::Cuda(dense),
                (rows, cols),
            ));
        }
        let (mut dense, indices) = (crate::error::filled(0f32, rows * cols)?, lend(indices));
        with_floats(values, |values| {
            indices
                .slice::<u32>()?
                .iter()
                .zip(values)
                .for_each(|(&at, &value)| dense[at as usize] = value);
            Ok(())
        })?;
        upload(dense, (rows, cols), dtype, &Device::Cpu)
    }

    fn collect(&self, dense: &Tensor) -> Result<Tensor> {
        let indices = self.indices()?;
        #[cfg(feature = "cuda")]
        if dense.device().is_cuda() {
            let count = indices.elem_count();
            crate::ops::fused::lent::inputs!(dense, indices;);
            // SAFETY: the places lie inside the matrix.
            let values = unsafe { crate::cuda::training::collect(dense, indices) }?;
            return Ok(crate::ops::storage::tensor_of(candle_core::Storage::Cuda(values), count));
        }
        dense.flatten_all()?.index_select(indices, 0)
    }

    fn tiled(&self, is_transposed: bool, x: &Tensor) -> Option<&Tiled> {
        match &self.0.places {
            Places::Cpu(places) => places.tiled(is_transposed, x.dims()[0]),
            #[cfg(feature = "cuda")]
            Places::Cuda(_) => None,
        }
    }

    /// `x Wᵀ`, or `x W`.
    fn sparse_product(&self, values: &Tensor, x: &Tensor, is_transposed: bool) -> Result<Tensor> {
        if let Some(tiled) = self.tiled(is_transposed, x) {
            let y =
                with_floats(values, |values| with_floats(x, |x| Ok(tiled.multiply(values, x)?)))?;
            let dims = (x.dim(0)?, y.len() / x.dim(0)?);
            return upload(y, dims, x.dtype(), &Device::Cpu);
        }
        self.product(values, &x.t()?, is_transposed)?.t()?.force_contiguous()
    }

    /// `gradientᵀ x`, at the places only.
    fn sampled_product(&self, gradient: &Tensor, x: &Tensor) -> Result<Tensor> {
        let Some(tiled) = self.tiled(false, x) else {
            return self.sampled(&gradient.t()?, &x.t()?);
        };
        let sums =
            with_floats(gradient, |left| with_floats(x, |x| Ok(tiled.sampled_product(left, x)?)))?;
        let count = sums.len();
        Tensor::from_vec(sums, count, &Device::Cpu)
    }
}
