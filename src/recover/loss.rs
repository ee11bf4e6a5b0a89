//! How far a student's outputs are from its teacher's. Each loss is a mean over rows, in f32, with a gradient.

use crate::error::ensure;
use crate::ops::dense::{as_rows, product};
use crate::ops::derived::{Backward, derived};
use crate::ops::fused::logits::diverge;
use candle_core::{DType, Result, Tensor};

/// How many logits exist at once.
const MOST_LOGITS: usize = 1 << 27;

/// The mean of each row's loss, whose gradient is that row of `pulls`.
fn mean_of(losses: &Tensor, student: &Tensor, pulls: Tensor) -> Result<Tensor> {
    let share = 1.0 / losses.elem_count() as f64;
    derived(
        (losses.sum_all()? * share)?,
        [student],
        move |Backward { inputs: [student], gradient, .. }| {
            // Candle would broadcast over each element's index, which is slower than waiting for this number.
            let factor = share * f64::from(gradient.to_scalar::<f32>()?);
            Ok([Some((&pulls * factor)?.to_dtype(student.dtype())?.reshape(student.shape())?)])
        },
    )
}

fn check_shapes(student: &Tensor, teacher: &Tensor) -> Result<()> {
    ensure!(
        student.shape() == teacher.shape() && student.elem_count() > 0 && student.rank() > 0,
        "the teacher's output has shape {:?}: expected the student's {:?}, with at least one row",
        teacher.dims(),
        student.dims()
    );
    Ok(())
}

/// The squared distance of each vector from the teacher's, over the square of that one's length.
pub fn distance(student: &Tensor, teacher: &Tensor) -> Result<Tensor> {
    check_shapes(student, teacher)?;
    let wanted = as_rows(teacher)?.to_dtype(DType::F32)?;
    let missed = (as_rows(student)?.to_dtype(DType::F32)? - &wanted)?;
    let energy = wanted.sqr()?.sum_keepdim(1)?;
    // A row that happens to be near zero must not outweigh the others.
    let typical = (energy.sqrt()?.mean_all()?.sqr()? * 0.1)?;
    let weights = (energy.broadcast_add(&typical)? + 1e-20)?.recip()?;
    let losses = (missed.sqr()?.sum_keepdim(1)? * &weights)?;
    mean_of(&losses, student, missed.broadcast_mul(&(weights * 2.0)?)?)
}

/// The Kullback-Leibler divergence of the likelihoods that two sets of logits give.
pub fn divergence(student: &Tensor, teacher: &Tensor) -> Result<Tensor> {
    check_shapes(student, teacher)?;
    let (pulls, losses) =
        diverge(&as_rows(student)?, &as_rows(teacher)?.to_dtype(student.dtype())?)?;
    mean_of(&losses, student, pulls)
}

/// As `divergence`, from the states before two constant heads of `[vocabulary, hidden]`. The logits of all tokens
/// would take more memory than the rest of a step.
pub fn divergence_through(
    [student, teacher]: [&Tensor; 2],
    [own_head, other_head]: &[Tensor; 2],
) -> Result<Tensor> {
    let (own, wanted, mut pulls, mut losses) =
        (as_rows(student)?, as_rows(teacher)?, Vec::new(), Vec::new());
    let most = if own.device().is_cpu() { MOST_LOGITS / 16 } else { MOST_LOGITS };
    let (tokens, step) = (own.dim(0)?, (most / own_head.dim(0)?).next_power_of_two());
    for first in (0..tokens).step_by(step) {
        let logits = |states: &Tensor, head: &Tensor| {
            product(&states.narrow(0, first, step.min(tokens - first))?, &head.t()?)
        };
        let (gradient, part) = diverge(&logits(&own, own_head)?, &logits(&wanted, other_head)?)?;
        pulls.push(product(&gradient, own_head)?);
        losses.push(part);
    }
    mean_of(&Tensor::cat(&losses, 0)?, student, Tensor::cat(&pulls, 0)?)
}
