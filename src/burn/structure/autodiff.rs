//! The gradients of a structure's operations.

use super::ops::StructureOps;
use crate::burn::entries::Entries;
use burn::backend::tensor::FloatTensor;
use burn_autodiff::checkpoint::{base::Checkpointer, strategy::CheckpointStrategy};
use burn_autodiff::ops::{Backward, Ops, OpsKind, binary, unary};
use burn_autodiff::{Autodiff, grads::Gradients};

#[derive(Debug)]
enum ProductBackward {
    Dense { is_transposed: bool },
    Sampled,
}

impl<B: StructureOps> Backward<B, 2> for ProductBackward {
    /// Both operands.
    type State = (FloatTensor<B>, FloatTensor<B>, Entries);

    fn backward(self, ops: Ops<Self::State, 2>, grads: &mut Gradients, _: &mut Checkpointer) {
        let (a, b, entries) = ops.state;
        let of_a = |gradient| match self {
            Self::Dense { is_transposed: false } => B::rows_sampled(gradient, b, entries.clone()),
            Self::Dense { is_transposed: true } => B::rows_sampled(b, gradient, entries.clone()),
            Self::Sampled => B::rows_product(gradient, b, entries.clone(), false),
        };
        let of_b = |gradient| match self {
            Self::Dense { is_transposed } => {
                B::rows_product(a, gradient, entries.clone(), !is_transposed)
            }
            Self::Sampled => B::rows_product(gradient, a, entries.clone(), true),
        };
        binary::<B, _, _>(ops.parents, ops.node, grads, of_a, of_b);
    }
}

#[derive(Debug)]
struct SoftmaxBackward;

impl<B: StructureOps> Backward<B, 1> for SoftmaxBackward {
    /// The result.
    type State = (FloatTensor<B>, Entries);

    fn backward(self, ops: Ops<Self::State, 1>, grads: &mut Gradients, _: &mut Checkpointer) {
        let (shares, entries) = ops.state;
        unary::<B, _>(ops.parents, ops.node, grads, |pulls| {
            B::rows_softmax_gradient(shares, pulls, entries)
        });
    }
}

impl<B: StructureOps, C: CheckpointStrategy> StructureOps for Autodiff<B, C> {
    fn rows_product(
        values: FloatTensor<Self>,
        x: FloatTensor<Self>,
        entries: Entries,
        is_transposed: bool,
    ) -> FloatTensor<Self> {
        let ((values, of_values), (x, of_x)) = (values.into_parts(), x.into_parts());
        let y = B::rows_product(values.clone(), x.clone(), entries.clone(), is_transposed);
        match (ProductBackward::Dense { is_transposed })
            .prepare::<C>([of_values, of_x])
            .compute_bound()
            .stateful()
        {
            OpsKind::Tracked(step) => step.finish((values, x, entries), y),
            OpsKind::UnTracked(step) => step.finish(y),
        }
    }

    fn rows_sampled(
        left: FloatTensor<Self>,
        right: FloatTensor<Self>,
        entries: Entries,
    ) -> FloatTensor<Self> {
        let ((left, of_left), (right, of_right)) = (left.into_parts(), right.into_parts());
        let sums = B::rows_sampled(left.clone(), right.clone(), entries.clone());
        match ProductBackward::Sampled.prepare::<C>([of_left, of_right]).compute_bound().stateful()
        {
            OpsKind::Tracked(step) => step.finish((left, right, entries), sums),
            OpsKind::UnTracked(step) => step.finish(sums),
        }
    }

    fn rows_softmax(values: FloatTensor<Self>, entries: Entries) -> FloatTensor<Self> {
        let (values, of_values) = values.into_parts();
        let shares = B::rows_softmax(values, entries.clone());
        match SoftmaxBackward.prepare::<C>([of_values]).compute_bound().stateful() {
            OpsKind::Tracked(step) => step.finish((shares.clone(), entries), shares),
            OpsKind::UnTracked(step) => step.finish(shares),
        }
    }
}
