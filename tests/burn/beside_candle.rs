//! Both frameworks in one program.

use crate::support::*;
use burn::prelude::Device;
use candle_sparse::SparseMatrix;
use candle_sparse::burn::SparseLinear;

#[test]
fn both_frameworks_give_the_same_mask() -> Result {
    let mut linear = dense(70, 45, 1, &Device::flex());
    linear.weight = linear.weight.map(|weight| (weight * 8.0).round());
    let transposed = values(linear.weight.val().transpose());
    let weight = candle_core::Tensor::from_vec(transposed, (45, 70), &candle_core::Device::Cpu)?;
    for pattern in PATTERNS {
        let ours = SparseLinear::prune(&linear, &pattern.parse()?)?.to_linear()?.weight.val();
        let theirs = SparseMatrix::prune(&weight, &pattern.parse()?)?.to_dense()?;
        assert_eq!(values(ours.transpose()), theirs.flatten_all()?.to_vec1::<f32>()?, "{pattern}");
    }
    Ok(())
}
