//! Between the reader of checkpoints and Candle's tensors.

use crate::SparseMatrix;
use crate::error::{Error, Result};
use crate::format::Stored;
use crate::format::checkpoint::{Raw, Tensors, Values, Weight};
use crate::ops::storage::bytes_in;
use candle_core::{DType, Device, Tensor, safetensors::Load};
use candle_nn::VarBuilder;
use safetensors::{Dtype, tensor::TensorView};

impl Weight {
    /// With its zeros.
    pub(crate) fn into_tensor(self, dtype: DType, device: &Device) -> candle_core::Result<Tensor> {
        let raw = match self.values {
            // A wider type gets the products of levels and scales unrounded, as a layer's kernels do.
            Values::Matrix(Stored::Levels(matrix), _) => {
                return Tensor::from_vec(matrix.to_dense(), self.shape, &Device::Cpu)?
                    .to_dtype(dtype)?
                    .to_device(device);
            }
            Values::Convolution(Stored::Levels(_), _) => {
                self.into_raw_as(Some(crate::element::Float::F32))?
            }
            _ => self.into_raw()?,
        };
        TensorView::new(raw.dtype, raw.shape, &raw.bytes)?.load(device)?.to_dtype(dtype)
    }

    pub(crate) fn into_matrix(
        self,
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<SparseMatrix> {
        match self.values {
            Values::Convolution(..) => self.into_patch_order()?.into_matrix(dtype, device),
            Values::Dense(_) => {
                let dims = crate::format::checkpoint::as_matrix(&self.shape);
                SparseMatrix::from_dense(&self.into_tensor(dtype, device)?.reshape(dims)?)
            }
            Values::Matrix(Stored::Exact(host), _) => SparseMatrix::from_host(host, dtype, device),
            Values::Matrix(Stored::Levels(matrix), _) => {
                SparseMatrix::from_rounded(&matrix, dtype, device)
            }
        }
    }
}

/// Any of Candle's builders as a source of tensors.
pub struct BuilderTensors<'a> {
    root: VarBuilder<'a>,
    /// `VarBuilder::zeros` claims to hold every name, and then serves none without a shape.
    claims_all: bool,
}

impl<'a> BuilderTensors<'a> {
    pub fn new(vb: &VarBuilder<'a>) -> Self {
        let root = vb.root().set_device(Device::Cpu);
        Self { claims_all: root.contains_tensor("candle-sparse:no such tensor"), root }
    }
}

impl Tensors for BuilderTensors<'_> {
    fn has(&self, name: &str) -> bool {
        !self.claims_all && self.root.contains_tensor(name)
    }

    fn hides_types(&self) -> bool {
        true
    }

    fn read(&self, name: &str, dtype: Dtype) -> Result<Raw> {
        let read = || {
            let tensor = self.root.get_unchecked_dtype(name, dtype.try_into()?)?;
            Ok(Raw { dtype, shape: tensor.dims().to_vec(), bytes: bytes_in(&tensor)? })
        };
        read().map_err(|error: candle_core::Error| {
            Error::new(format!("{name:?}: {error}. `io::Checkpoint::var_builder` reads more types than Candle's builders"))
        })
    }
}
