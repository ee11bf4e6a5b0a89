//! The one copy of a matrix's values, in the packed layout of its device.

use super::storage::{upload, with_floats};
use crate::element::Float;
use crate::format::{Bitmask, Host, Order, Rounded};
use candle_core::{DType, Device, Result, Tensor};

pub enum Held {
    Cpu(Box<crate::cpu::Matrix>),
    #[cfg(feature = "cuda")]
    Cuda(Box<crate::cuda::Matrix>),
    /// On a device without kernels, Candle's own operators take the dense matrix. The levels of a
    /// quantised one wait on the host.
    Plain(Tensor, Option<Box<Rounded>>),
}

impl Held {
    /// `float` holds the values exactly.
    pub fn from_host(host: Host, float: Float, device: &Device) -> Result<Self> {
        Ok(match device {
            Device::Cpu => Self::Cpu(crate::cpu::Matrix::new(host).into()),
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => {
                Self::Cuda(crate::cuda::Matrix::upload(device, host, float)?.into())
            }
            _ => Self::Plain(dense_from(host, float.into(), device)?, None),
        })
    }

    pub fn from_rounded(
        matrix: &Rounded,
        float: Float,
        device: &Device,
        order: Order,
    ) -> Result<Self> {
        Ok(match device {
            Device::Cpu => Self::Cpu(crate::cpu::Matrix::quantized(matrix, order).into()),
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => {
                Self::Cuda(crate::cuda::Matrix::quantized(device, matrix, float, order)?.into())
            }
            _ => Self::Plain(
                upload(matrix.to_dense(), matrix.dims(), float.into(), device)?,
                Some(matrix.clone().into()),
            ),
        })
    }

    pub fn on_cpu(&self) -> Option<&crate::cpu::Matrix> {
        if let Self::Cpu(matrix) = self { Some(matrix) } else { None }
    }

    /// Its levels, if it is quantised.
    pub fn to_rounded(&self) -> Result<Option<Rounded>> {
        match self {
            Self::Cpu(matrix) => Ok(matrix.to_rounded()?),
            #[cfg(feature = "cuda")]
            Self::Cuda(matrix) => matrix.to_rounded(),
            Self::Plain(_, matrix) => Ok(matrix.as_deref().cloned()),
        }
    }

    /// The non-zeros of `dense` where `keep`, if there is one, is not zero, and how many they are.
    pub fn from_dense(dense: &Tensor, keep: Option<&Tensor>) -> Result<(Self, usize)> {
        #[cfg(feature = "cuda")]
        if dense.device().is_cuda() {
            use super::storage::{with_input, with_optional_input};
            let matrix = with_input(dense, |dense| {
                with_optional_input(keep, |keep| crate::cuda::Matrix::from_dense(dense, keep))
            })?;
            let nnz = matrix.nnz;
            return Ok((Self::Cuda(matrix.into()), nnz));
        }
        let host = Host::Bitmask(bitmask_of(dense, keep)?);
        let nnz = host.values().len();
        Ok((Self::from_host(host, dense.dtype().try_into()?, dense.device())?, nnz))
    }

    pub fn to_host(&self) -> Result<Host> {
        if let Some(matrix) = self.to_rounded()? {
            return Ok(matrix.to_host());
        }
        Ok(match self {
            Self::Cpu(matrix) => Host::Csr(matrix.to_csr()?),
            #[cfg(feature = "cuda")]
            Self::Cuda(matrix) => Host::Csr(matrix.to_rows()?.download()?),
            Self::Plain(dense, _) => Host::Bitmask(bitmask_of(dense, None)?),
        })
    }

    pub fn to_dense(&self, dtype: DType, device: &Device) -> Result<Tensor> {
        if let Some(matrix) = self.to_rounded()? {
            return upload(matrix.to_dense(), matrix.dims(), dtype, device);
        }
        match self {
            Self::Cpu(_) => dense_from(self.to_host()?, dtype, &Device::Cpu),
            #[cfg(feature = "cuda")]
            Self::Cuda(matrix) => {
                let storage = candle_core::Storage::Cuda(matrix.to_dense()?);
                Ok(super::storage::tensor_of(storage, matrix.dims))
            }
            Self::Plain(dense, _) => Ok(dense.clone()),
        }
    }

    /// A quantised matrix in memory of its own.
    pub fn copied(&self) -> Result<Option<Self>> {
        Ok(match self {
            Self::Cpu(matrix) => matrix.copied().map(|own| Self::Cpu(own.into())),
            #[cfg(feature = "cuda")]
            Self::Cuda(matrix) => matrix.copied()?.map(|matrix| Self::Cuda(matrix.into())),
            Self::Plain(..) => None,
        })
    }

    /// The rows of `cols` values at some ids, if it is dense int8.
    pub fn look_up(&self, ids: &[u32], cols: usize) -> Result<Option<Tensor>> {
        let shape = (ids.len(), cols);
        match self {
            Self::Cpu(matrix) => matrix
                .look_up(ids)
                .map(|rows| Tensor::from_vec(rows, shape, &Device::Cpu))
                .transpose(),
            #[cfg(feature = "cuda")]
            Self::Cuda(matrix) => Ok(matrix
                .look_up(ids)?
                .map(|rows| super::storage::tensor_of(candle_core::Storage::Cuda(rows), shape))),
            Self::Plain(dense, _) => {
                dense.index_select(&Tensor::new(ids, dense.device())?, 0).map(Some)
            }
        }
    }

    pub fn size_in_bytes(&self) -> usize {
        match self {
            Self::Cpu(matrix) => matrix.size_in_bytes(),
            #[cfg(feature = "cuda")]
            Self::Cuda(matrix) => matrix.size_in_bytes(),
            Self::Plain(dense, _) => super::storage::bytes_of(dense),
        }
    }

    /// The format of its tiles, where it has any.
    pub fn format(&self) -> Option<u8> {
        #[cfg(feature = "cuda")]
        if let Self::Cuda(matrix) = self {
            return matrix.format().map(|format| format as u8);
        }
        None
    }

    /// Whether its kernel can choose the inputs of `x` itself, if it lies by input.
    #[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
    pub fn selects(&self, x: &Tensor) -> bool {
        match self {
            Self::Cpu(_) => true,
            // It would round f32 inputs before it compared them.
            #[cfg(feature = "cuda")]
            Self::Cuda(matrix) => x.dtype() != DType::F32 && matrix.selects(),
            Self::Plain(..) => false,
        }
    }

    /// Whether its kernel takes tokens as the columns of its input and its result.
    pub fn takes_columns(&self) -> bool {
        match self {
            Self::Cpu(matrix) => matrix.takes_columns(),
            #[cfg(feature = "cuda")]
            Self::Cuda(matrix) => matrix.takes_columns(),
            Self::Plain(..) => false,
        }
    }
}

pub fn bitmask_of(dense: &Tensor, keep: Option<&Tensor>) -> Result<Bitmask> {
    let keep = keep.map(|keep| keep.flatten_all()?.to_vec1::<u8>()).transpose()?;
    with_floats(dense, |values| Ok(Bitmask::from_dense(values, dense.dims2()?, keep.as_deref())?))
}

fn dense_from(host: Host, dtype: DType, device: &Device) -> Result<Tensor> {
    let dims = host.dims();
    crate::format::check_dense_dims(dims)?;
    upload(host.to_dense()?, dims, dtype, device)
}
