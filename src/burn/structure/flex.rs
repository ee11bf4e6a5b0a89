//! A structure's operations on Flex, through the CPU kernels.

use super::ops::{StructureOps, product_shape};
use crate::burn::entries::Entries;
use crate::burn::flex::{lent, stored};
use crate::format::RowFunction;
use burn::backend::{Flex, TensorMetadata};
use burn_flex::FlexTensor;

const MEMORY: &str = "memory for the result";

impl StructureOps for Flex {
    fn rows_product(
        values: FlexTensor,
        x: FlexTensor,
        entries: Entries,
        is_transposed: bool,
    ) -> FlexTensor {
        let ((places, order), shape) =
            (entries.on_cpu(is_transposed), product_shape(&x.shape(), &entries, is_transposed));
        let y = places.multiply_heads(
            &lent(&values),
            is_transposed.then_some(order),
            &lent(&x),
            shape[2],
        );
        stored::<3>(y.expect(MEMORY), shape.dims(), x.dtype())
    }

    fn rows_sampled(left: FlexTensor, right: FlexTensor, entries: Entries) -> FlexTensor {
        let [heads, _, n] = left.shape().dims();
        let sums = entries.on_cpu(false).0.sampled_product(&lent(&left), &lent(&right), n);
        stored(sums.expect(MEMORY), [heads, entries.nnz()], left.dtype())
    }

    fn rows_softmax(values: FlexTensor, entries: Entries) -> FlexTensor {
        let scores = lent(&values);
        let shares = entries.on_cpu(false).0.map_rows(RowFunction::Softmax, &scores, &scores);
        stored::<2>(shares.expect(MEMORY), values.shape().dims(), values.dtype())
    }

    fn rows_softmax_gradient(
        shares: FlexTensor,
        pulls: FlexTensor,
        entries: Entries,
    ) -> FlexTensor {
        let gradient = entries.on_cpu(false).0.map_rows(
            RowFunction::SoftmaxGradient,
            &lent(&shares),
            &lent(&pulls),
        );
        stored::<2>(gradient.expect(MEMORY), shares.shape().dims(), shares.dtype())
    }
}
