//! Fixed places with values that may change: the product that training goes through.

use super::product::EmptyProduct;
use super::storage::{floats, stored_as};
use crate::format::transpose_places;
use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, CustomOp2, Device, Layout, Result, Shape, Tensor};
use std::sync::{Arc, OnceLock};
#[cfg(feature = "cuda")]
use {crate::cuda::Reading, crate::error::fail, candle_core::CudaStorage};

/// The places of a compressed-row matrix. Devices without kernels compute on the host.
#[derive(Clone)]
pub struct Structure(Arc<Inner>);

struct Inner {
    dims: (usize, usize),
    nnz: usize,
    device: Device,
    places: Places,
    /// With the position that each of its entries has here.
    transpose: OnceLock<(Structure, Tensor)>,
    indices: OnceLock<Tensor>,
}

enum Places {
    Cpu(crate::cpu::Places),
    #[cfg(feature = "cuda")]
    Cuda(Box<crate::cuda::Structure>),
}

impl Structure {
    /// The arrays are those of a `format::Csr`.
    pub fn new(cols: usize, starts: Vec<u32>, columns: Vec<u32>, device: &Device) -> Result<Self> {
        let (dims, nnz) = ((starts.len() - 1, cols), columns.len());
        let (places, device) = match device {
            #[cfg(feature = "cuda")]
            Device::Cuda(gpu) => (
                Places::Cuda(crate::cuda::Structure::upload(gpu, cols, &starts, &columns)?.into()),
                device.clone(),
            ),
            _ => (Places::Cpu(crate::cpu::Places::new(cols, starts, columns)), Device::Cpu),
        };
        Ok(Self(Arc::new(Inner {
            dims,
            nnz,
            device,
            places,
            transpose: OnceLock::new(),
            indices: OnceLock::new(),
        })))
    }

    pub fn dims(&self) -> (usize, usize) {
        self.0.dims
    }

    /// The row starts and the columns.
    pub fn arrays(&self) -> Result<(Vec<u32>, Vec<u32>)> {
        match &self.0.places {
            Places::Cpu(places) => Ok(places.arrays()),
            #[cfg(feature = "cuda")]
            Places::Cuda(places) => places.arrays(),
        }
    }

    /// `[nnz]` and `[cols, n]` give `[rows, n]`, with gradients to both.
    pub fn matmul(&self, values: &Tensor, dense: &Tensor) -> Result<Tensor> {
        if self.0.nnz == 0 || dense.elem_count() == 0 {
            return EmptyProduct::of(dense, (self.dims().0, dense.dim(1)?).into());
        }
        let here = |tensor: &Tensor| tensor.to_device(&self.0.device)?.contiguous();
        here(values)?.apply_op2(&here(dense)?, Spread(self.clone()))?.to_device(dense.device())
    }

    /// For each place, its row of `left` times its column's row of `right`. No gradient passes through it.
    pub fn sampled(&self, left: &Tensor, right: &Tensor) -> Result<Tensor> {
        left.contiguous()?.apply_op2_no_bwd(&right.contiguous()?, &Sampled(self.clone()))
    }

    /// The transpose, with these values in its order.
    pub fn transposed(&self, values: &Tensor) -> Result<(&Self, Tensor)> {
        let (transpose, order) = self.transpose()?;
        Ok((transpose, values.index_select(order, 0)?))
    }

    /// Each place's index in the dense matrix, which has fewer than 2³¹ elements.
    pub fn indices(&self) -> Result<&Tensor> {
        if self.0.indices.get().is_none() {
            let ((starts, columns), cols) = (self.arrays()?, self.dims().1 as u32);
            let indices = crate::format::entry_rows(&starts)
                .zip(columns)
                .map(|(row, column)| row * cols + column);
            self.0.indices.set(Tensor::from_iter(indices, &self.0.device)?).unwrap_or(());
        }
        Ok(self.0.indices.get().expect("it was just set"))
    }

    fn transpose(&self) -> Result<&(Self, Tensor)> {
        if let Some(transpose) = self.0.transpose.get() {
            return Ok(transpose);
        }
        let ((rows, cols), (starts, columns)) = (self.dims(), self.arrays()?);
        let (starts, columns, order) = transpose_places(cols, &starts, &columns, 0u32..)?;
        let transpose = Self::new(rows, starts, columns, &self.0.device)?;
        let order = Tensor::new(order, &self.0.device)?;
        Ok(self.0.transpose.get_or_init(|| (transpose, order)))
    }

    pub fn on_cpu(&self) -> Result<&crate::cpu::Places> {
        match &self.0.places {
            Places::Cpu(places) => Ok(places),
            #[cfg(feature = "cuda")]
            Places::Cuda(_) => fail!("an operand on cpu: expected cuda"),
        }
    }

    #[cfg(feature = "cuda")]
    fn on_cuda(&self) -> Result<&crate::cuda::Structure> {
        let Places::Cuda(places) = &self.0.places else {
            fail!("an operand on cuda: expected cpu")
        };
        Ok(places)
    }
}

/// Values and a dense matrix to their product.
struct Spread(Structure);

impl CustomOp2 for Spread {
    fn name(&self) -> &'static str {
        "csr-matmul"
    }

    fn cpu_fwd(
        &self,
        values: &CpuStorage,
        of_values: &Layout,
        x: &CpuStorage,
        of_x: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let n = of_x.shape().dims2()?.1;
        let y =
            self.0.on_cpu()?.multiply(&floats(values, of_values)?, &floats(x, of_x)?, n, None)?;
        Ok((stored_as(y, x.dtype().try_into()?), (self.0.dims().0, n).into()))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        values: &CudaStorage,
        of_values: &Layout,
        x: &CudaStorage,
        of_x: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        let n = of_x.shape().dims2()?.1;
        let y = self.0.on_cuda()?.multiply(
            Reading::of(values, of_values).input(),
            Reading::of(x, of_x).input(),
            n,
        )?;
        Ok((y, (self.0.dims().0, n).into()))
    }

    fn bwd(
        &self,
        values: &Tensor,
        x: &Tensor,
        _: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        let gradient = gradient.contiguous()?;
        let of_values = || self.0.sampled(&gradient, x)?.to_dtype(values.dtype());
        let of_x = || {
            let (transpose, values) = self.0.transposed(values)?;
            transpose.matmul(&values, &gradient)
        };
        Ok((values.track_op().then(of_values).transpose()?, x.track_op().then(of_x).transpose()?))
    }
}

/// `[rows, n]` and `[cols, n]` to the product of the first with the second's transpose, at the
/// places only.
struct Sampled(Structure);

impl CustomOp2 for Sampled {
    fn name(&self) -> &'static str {
        "sampled-matmul"
    }

    fn cpu_fwd(
        &self,
        left: &CpuStorage,
        of_left: &Layout,
        right: &CpuStorage,
        of_right: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let n = of_left.shape().dims2()?.1;
        let sums =
            self.0.on_cpu()?.sampled_product(&floats(left, of_left)?, &floats(right, of_right)?, n);
        Ok((stored_as(sums, left.dtype().try_into()?), self.0.0.nnz.into()))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        left: &CudaStorage,
        of_left: &Layout,
        right: &CudaStorage,
        of_right: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        let n = of_left.shape().dims2()?.1;
        let sums = self.0.on_cuda()?.sampled_product(
            Reading::of(left, of_left).input(),
            Reading::of(right, of_right).input(),
            n,
        )?;
        Ok((sums, self.0.0.nnz.into()))
    }
}
