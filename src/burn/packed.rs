//! Weights that do not change, in the layout of their device's fastest kernels.

use super::entries::Entries;
use super::flex;
use super::host::{check_backend, is_flex, with_bias};
use super::masked::Masked;
use super::ops::listed_product;
use crate::cpu::{Matrix, Rule};
use crate::error::Result;
use crate::format::{Host, Order, Stored};
use burn::tensor::{DType, Device, Tensor, TensorData};
use std::sync::{Arc, OnceLock};

#[derive(Clone)]
enum Layout {
    Flex(Arc<Matrix>),
    Cube(Box<Masked>),
}

#[derive(Clone)]
pub struct Packed {
    layout: Layout,
    pub dims: (usize, usize),
    pub nnz: usize,
    pub dtype: DType,
    /// Without autodiff.
    pub device: Device,
    /// For inputs that take gradients. It is built for the first of them.
    listed: Arc<OnceLock<(Entries, Tensor<1>)>>,
}

impl Packed {
    /// `by_input` is for levels of which all are entries, in a layer that skips inputs.
    pub fn new(matrix: Stored, by_input: bool, dtype: DType, device: &Device) -> Result<Self> {
        check_backend(device)?;
        let (dims, nnz, device) = (matrix.dims(), matrix.nnz(), device.clone().without_autodiff());
        let layout = match matrix {
            matrix if !is_flex(&device) => Layout::Cube(Masked::new(matrix, &device)?.into()),
            Stored::Exact(matrix) => Layout::Flex(Matrix::new(matrix).into()),
            Stored::Levels(matrix) => Layout::Flex(
                Matrix::quantized(&matrix, if by_input { Order::ByInput } else { Order::Usual })
                    .into(),
            ),
        };
        Ok(Self { layout, dims, nnz, dtype, device, listed: Arc::default() })
    }

    pub fn to_stored(&self) -> Result<Stored> {
        match &self.layout {
            Layout::Cube(matrix) => matrix.to_stored(),
            Layout::Flex(matrix) => Ok(match matrix.to_rounded()? {
                Some(levels) => Stored::Levels(levels),
                None => Stored::Exact(Host::Csr(matrix.to_csr()?)),
            }),
        }
    }

    pub fn size_in_bytes(&self) -> usize {
        match &self.layout {
            Layout::Flex(matrix) => matrix.size_in_bytes(),
            Layout::Cube(matrix) => matrix.size_in_bytes(),
        }
    }

    /// `[tokens, inputs]` to `[tokens, outputs]`, for at least one token. A rule is for a matrix that lies by
    /// input, on Flex and without autodiff.
    pub fn multiply(
        &self,
        x: Tensor<2>,
        bias: Option<Tensor<1>>,
        rule: Option<Rule>,
    ) -> Result<Tensor<2>> {
        let y = match &self.layout {
            _ if x.is_autodiff() => {
                let (entries, values) = self.listed()?;
                listed_product(x, values, entries)
            }
            Layout::Flex(matrix) if bias.as_ref().is_none_or(|bias| !bias.is_autodiff()) => {
                return flex::packed_product(matrix, x, bias, rule);
            }
            Layout::Flex(matrix) => flex::packed_product(matrix, x, None, rule)?,
            Layout::Cube(matrix) => matrix.multiply(x),
        };
        Ok(with_bias(y, bias))
    }

    /// It is built outside the cell, since the threads that unpack it may run another forward pass meanwhile.
    fn listed(&self) -> Result<(Entries, Tensor<1>)> {
        if let Some(listed) = self.listed.get() {
            return Ok(listed.clone());
        }
        let rows = self.to_stored()?.into_host().into_csr();
        let (entries, mut values) = (Entries::of(&rows), rows.into_parts().2);
        // A tensor on a GPU cannot be empty.
        values.push(0.0);
        let (shape, dtype) =
            ([values.len()], if is_flex(&self.device) { DType::F32 } else { self.dtype });
        let values = Tensor::from_data(TensorData::new(values, shape), (&self.device, dtype));
        Ok(self.listed.get_or_init(|| (entries, values)).clone())
    }
}
