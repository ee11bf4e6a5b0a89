//! Pruning as an operator: scores to a mask, on the device that holds them.

use super::storage::{contiguous, floats, with_floats};
use crate::error::ensure;
use crate::format::check_dense_dims;
use crate::pattern::Pattern;
use crate::prune::{self, Ranking};
use candle_core::{CpuStorage, CustomOp1, Device, Layout, Result, Shape, Tensor};

struct Mask(Pattern, Ranking);

impl CustomOp1 for Mask {
    fn name(&self) -> &'static str {
        "prune-mask"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let keep = prune::mask(&floats(storage, layout)?, layout.shape().dims2()?, self.1, &self.0);
        Ok((CpuStorage::U8(keep), layout.shape().clone()))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        storage: &candle_core::CudaStorage,
        layout: &Layout,
    ) -> Result<(candle_core::CudaStorage, Shape)> {
        let keep = crate::cuda::prune::mask(
            crate::cuda::Reading::of(storage, layout).input(),
            self.1,
            &self.0,
        )?;
        Ok((keep, layout.shape().clone()))
    }
}

/// A u8 matrix: 1 where the weight stays. The scores passed `check_matrix`.
pub fn mask(scores: &Tensor, ranking: Ranking, pattern: &Pattern) -> Result<Tensor> {
    let operator = Mask(*pattern, ranking);
    if scores.device().is_metal() {
        let on_host = scores.to_device(&Device::Cpu)?.contiguous()?;
        return on_host.apply_op1_no_bwd(&operator)?.to_device(scores.device());
    }
    contiguous(scores)?.apply_op1_no_bwd(&operator)
}

/// Refuses all but a matrix of finite f32, f16 or bf16 numbers, which an error calls `what`.
pub fn check_matrix(what: &str, matrix: &Tensor) -> Result<()> {
    ensure!(matrix.rank() == 2, "{what} of shape {:?}: expected [outputs, inputs]", matrix.dims());
    if let Err(error) = crate::element::Float::try_from(matrix.dtype()) {
        crate::error::fail!("{what} of {error}");
    }
    let (rows, cols) = matrix.dims2()?;
    check_dense_dims((rows, cols))?;
    #[cfg(feature = "cuda")]
    if matrix.device().is_cuda() {
        let Some(at) = super::storage::with_input(matrix, crate::cuda::prune::first_non_finite)?
        else {
            return Ok(());
        };
        let value = with_floats(&matrix.get(at / cols)?, |row| Ok(row[at % cols]))?;
        return Err(prune::non_finite(what, value, at, cols).into());
    }
    with_floats(matrix, |values| Ok(prune::check_finite(values, cols, what)?))
}
