//! The operations on Flex, through the CPU kernels for values that change.

use super::host::floats;
use super::ops::SparseOps;
use super::structure::Structure;
use crate::cpu::{self, Rule};
use burn::backend::ops::FloatTensorOps;
use burn::backend::{Flex, TensorMetadata};
use burn::tensor::{DType, TensorData};
use burn_flex::FlexTensor;
use std::borrow::Cow;

/// Only what is strided or has 16 bits is copied.
fn lent(tensor: &FlexTensor) -> Cow<'_, [f32]> {
    tensor.as_slice().map_or_else(|| floats(tensor.clone().into_data()).into(), Cow::Borrowed)
}

fn transposed(tensor: FlexTensor) -> Vec<f32> {
    floats(Flex::float_transpose(tensor).into_data())
}

fn stored<const D: usize>(values: Vec<f32>, shape: [usize; D], dtype: DType) -> FlexTensor {
    FlexTensor::from_data(TensorData::new(values, shape).convert_dtype(dtype))
}

impl SparseOps for Flex {
    fn sparse_product(
        x: FlexTensor,
        values: FlexTensor,
        structure: Structure,
        is_transposed: bool,
    ) -> FlexTensor {
        let ((places, order), tokens, dtype) =
            (structure.on_cpu(is_transposed), x.shape()[0], x.dtype());
        let all = lent(&values);
        let values = match is_transposed {
            true => order.iter().map(|&at| all[at as usize]).collect(),
            false => Cow::Borrowed(&all[..structure.nnz()]),
        };
        let y =
            places.multiply(&values, &transposed(x), tokens, None).expect("memory for the result");
        let shape = [y.len() / tokens, tokens];
        Flex::float_transpose(stored(y, shape, dtype))
    }

    fn sampled_product(
        left: FlexTensor,
        right: FlexTensor,
        structure: Structure,
        count: usize,
    ) -> FlexTensor {
        let (tokens, dtype) = (left.shape()[0], left.dtype());
        let mut sums = structure.on_cpu(false).0.sampled_product(
            &transposed(left),
            &transposed(right),
            tokens,
        );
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
