//! The gradients of the sparse product.

use super::entries::Entries;
use super::ops::SparseOps;
use burn::backend::TensorMetadata;
use burn::backend::tensor::{FloatTensor, IntTensor};
use burn_autodiff::checkpoint::{base::Checkpointer, strategy::CheckpointStrategy};
use burn_autodiff::ops::{Backward, Ops, OpsKind, binary};
use burn_autodiff::{Autodiff, grads::Gradients};

#[derive(Debug)]
struct MatmulBackward;

impl<B: SparseOps> Backward<B, 2> for MatmulBackward {
    /// The input and the values.
    type State = (FloatTensor<B>, FloatTensor<B>, Entries);

    fn backward(self, ops: Ops<Self::State, 2>, grads: &mut Gradients, _: &mut Checkpointer) {
        let (x, values, entries) = ops.state;
        let count = values.shape()[0];
        binary::<B, _, _>(
            ops.parents,
            ops.node,
            grads,
            |gradient| B::sparse_product(gradient, values, entries.clone(), true),
            |gradient| B::sampled_product(gradient, x, entries.clone(), count),
        );
    }
}

const ONLY_BACKWARD: &str = "only the backward pass calls this, and on the inner backend";

impl<B: SparseOps, C: CheckpointStrategy> SparseOps for Autodiff<B, C> {
    fn sparse_product(
        x: FloatTensor<Self>,
        values: FloatTensor<Self>,
        entries: Entries,
        is_transposed: bool,
    ) -> FloatTensor<Self> {
        assert!(!is_transposed, "{ONLY_BACKWARD}");
        let ((x, of_x), (values, of_values)) = (x.into_parts(), values.into_parts());
        let y = B::sparse_product(x.clone(), values.clone(), entries.clone(), false);
        match MatmulBackward.prepare::<C>([of_x, of_values]).compute_bound().stateful() {
            OpsKind::Tracked(step) => step.finish((x, values, entries), y),
            OpsKind::UnTracked(step) => step.finish(y),
        }
    }

    fn sampled_product(
        _: FloatTensor<Self>,
        _: FloatTensor<Self>,
        _: Entries,
        _: usize,
    ) -> FloatTensor<Self> {
        unreachable!("{ONLY_BACKWARD}")
    }

    fn top_k_indices(x: FloatTensor<Self>, k: usize, is_signed: bool) -> IntTensor<Self> {
        B::top_k_indices(x.into_primitive(), k, is_signed)
    }
}
