//! The operations on Flex, through the CPU kernels.

use super::entries::Entries;
use super::host::floats;
use super::ops::SparseOps;
use crate::cpu::{self, Matrix, Rule};
use crate::error::{Error, Result};
use burn::backend::ops::FloatTensorOps;
use burn::backend::{Flex, TensorMetadata};
use burn::tensor::{DType, Tensor, TensorData};
use burn_flex::FlexTensor;
use std::borrow::Cow;

/// Only what is strided or has 16 bits is copied.
pub fn lent(tensor: &FlexTensor) -> Cow<'_, [f32]> {
    tensor.as_slice().map_or_else(|| floats(tensor.clone().into_data()).into(), Cow::Borrowed)
}

fn transposed(tensor: FlexTensor) -> Vec<f32> {
    floats(Flex::float_transpose(tensor).into_data())
}

pub fn stored<const D: usize>(values: Vec<f32>, shape: [usize; D], dtype: DType) -> FlexTensor {
    FlexTensor::from_data(TensorData::new(values, shape).convert_dtype(dtype))
}

fn primitive<const D: usize>(tensor: Tensor<D>) -> Result<FlexTensor> {
    let refused = |error| Error::new(format!("an operand of another backend than Flex: {error:?}"));
    tensor.try_into_primitive::<Flex>().map_err(refused)
}

/// `[tokens, inputs]` to `[tokens, outputs]`, without autodiff.
pub fn packed_product(
    matrix: &Matrix,
    x: Tensor<2>,
    bias: Option<Tensor<1>>,
    rule: Option<Rule>,
) -> Result<Tensor<2>> {
    let (x, bias) = (primitive(x)?, bias.map(primitive).transpose()?);
    let (tokens, dtype, bias) = (x.shape()[0], x.dtype(), bias.as_ref().map(lent));
    Ok(Tensor::from_primitive::<Flex>(if matrix.takes_columns() {
        let y = matrix.multiply(&transposed(x), bias.as_deref())?;
        let shape = [y.len() / tokens, tokens];
        Flex::float_transpose(stored(y, shape, dtype))
    } else {
        let y = matrix.multiply_by(rule, &lent(&x), bias.as_deref())?;
        let shape = [tokens, y.len() / tokens];
        stored(y, shape, dtype)
    }))
}

impl SparseOps for Flex {
    fn sparse_product(
        x: FlexTensor,
        values: FlexTensor,
        entries: Entries,
        is_transposed: bool,
    ) -> FlexTensor {
        let (tokens, dtype, all) = (x.shape()[0], x.dtype(), lent(&values));
        if let Some(tiled) = entries.on_cpu(false).0.tiled(is_transposed, tokens) {
            let y =
                tiled.multiply(&all[..entries.nnz()], &lent(&x)).expect("memory for the result");
            let shape = [tokens, y.len() / tokens];
            return stored(y, shape, dtype);
        }
        let (places, order) = entries.on_cpu(is_transposed);
        let values = match is_transposed {
            true => order.iter().map(|&at| all[at as usize]).collect(),
            false => Cow::Borrowed(&all[..entries.nnz()]),
        };
        let y =
            places.multiply(&values, &transposed(x), tokens, None).expect("memory for the result");
        let shape = [y.len() / tokens, tokens];
        Flex::float_transpose(stored(y, shape, dtype))
    }

    fn sampled_product(
        left: FlexTensor,
        right: FlexTensor,
        entries: Entries,
        count: usize,
    ) -> FlexTensor {
        let (tokens, dtype) = (left.shape()[0], left.dtype());
        let places = &entries.on_cpu(false).0;
        let mut sums = match places.tiled(false, tokens) {
            Some(tiled) => tiled.sampled_product(&lent(&left), &lent(&right)),
            None => places.sampled_product(&transposed(left), &transposed(right), tokens),
        }
        .expect("memory for the result");
        sums.resize(count, 0.0);
        stored(sums, [count], dtype)
    }

    fn top_k_indices(x: FlexTensor, k: usize, is_signed: bool) -> FlexTensor {
        let ([tokens, width], rule) =
            (x.shape().dims(), if is_signed { Rule::Highest(k) } else { Rule::Largest(k) });
        let indices: Vec<i32> = bytemuck::cast_vec(cpu::top_k(&lent(&x), width, rule, k));
        FlexTensor::from_data(TensorData::new(indices, [tokens, k]))
    }
}
