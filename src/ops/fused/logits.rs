//! Kernels on a decoder's logits, `[tokens, vocabulary]`.

use super::lent::{could_have_kernels, in_rows, lend, shaped_like};
use crate::error::ensure;
use candle_core::{Result, Tensor};

/// The gradient of each token's Kullback-Leibler divergence from the teacher, and those in f32, as constants.
pub fn diverge(student: &Tensor, teacher: &Tensor) -> Result<(Tensor, Tensor)> {
    ensure!(
        student.shape() == teacher.shape() && could_have_kernels(student, [teacher]),
        "logits {student:?} and the teacher's {teacher:?}: expected floats of one shape, type and device, on the CPU or CUDA"
    );
    let (tokens, own, wanted) = (student.dims2()?.0, in_rows(student)?, in_rows(teacher)?);
    #[cfg(feature = "cuda")]
    if student.device().is_cuda() {
        super::lent::inputs!(own, wanted;);
        let [gradient, losses] = crate::cuda::training::diverge(own, wanted)?;
        let losses = crate::ops::storage::tensor_of(candle_core::Storage::Cuda(losses), tokens);
        return Ok((super::lent::cuda_like(gradient, student), losses));
    }
    let [gradient, losses] =
        crate::cpu::training::diverge(lend(&own).rows()?, lend(&wanted).rows()?)?;
    Ok((shaped_like(gradient, student)?, Tensor::from_vec(losses, tokens, student.device())?))
}

/// A token for each row of f32 logits, drawn by its likelihood: `[tokens, 1]`, on their device.
pub fn draw(logits: &Tensor, seed: u64) -> Result<Tensor> {
    use rand::{Rng, SeedableRng};
    let (tokens, width) = logits.dims2()?;
    #[cfg(feature = "cuda")]
    if logits.device().is_cuda() {
        let drawn = crate::ops::storage::with_input(logits, |logits| {
            crate::cuda::training::draw(logits, seed)
        })?;
        return Ok(crate::ops::storage::tensor_of(candle_core::Storage::Cuda(drawn), (tokens, 1)));
    }
    let mut generator = rand::rngs::StdRng::seed_from_u64(seed);
    let drawn = crate::ops::storage::with_floats(&super::softmax(logits)?, |shares| {
        let of_row = |shares: &[f32]| {
            let mut rest =
                generator.random::<f64>() * shares.iter().copied().map(f64::from).sum::<f64>();
            let is_reached = |&share: &f32| {
                rest -= f64::from(share);
                rest < 0.0
            };
            shares.iter().position(is_reached).unwrap_or(0) as u32
        };
        Ok(Vec::from_iter(shares.chunks(width).map(of_row)))
    })?;
    Tensor::from_vec(drawn, (tokens, 1), logits.device())
}
