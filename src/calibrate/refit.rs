//! Finds the sparse `V` that minimises `|X Vᵀ - Y|² + ridge |V - W|²`: ADMM settles the mask, and
//! conjugate gradients then the values. Inputs are scaled to a norm of one throughout.

use super::algebra::{damped, diagonal, gram as square, inverse_root, product};
use super::problem::{Problem, kept};
use crate::Pattern;
use crate::ops::mask::mask;
use crate::prune::Ranking;
use candle_core::{DType, Result, Tensor};

/// Holds the weights near their dense values in directions that the samples hardly show.
const RIDGE: f64 = 0.02;
/// The penalty, which draws towards the sparse iterate, rises in stages, each of which costs one inversion.
const RHO: std::ops::Range<f64> = 0.05..3.0;
const STAGES: usize = 10;
const STEPS_A_STAGE: usize = 4;
const POLISHING_STEPS: usize = 10;

struct Fit {
    /// The right-hand side of the normal equations.
    wanted: Tensor,
    sparse: Tensor,
    /// The dual variable over rho.
    dual: Tensor,
    keep: Tensor,
    /// One for the weights that were not removed before, and zero for the others.
    alive: Tensor,
}

/// `gram` has been multiplied by `unit`, and the problems' cross terms have not.
pub fn prune(
    gram: &Tensor,
    unit: f64,
    problems: &[Problem],
    pattern: &Pattern,
) -> Result<Vec<Tensor>> {
    let norms = (diagonal(gram)? + 1e-12)?.sqrt()?;
    let gram = gram.broadcast_div(&norms)?.broadcast_div(&norms.t()?)?;
    let start = |problem: &Problem| {
        let sparse = problem.weight.broadcast_mul(&norms)?;
        let cross = match &problem.cross {
            Some(cross) => (cross * unit)?.broadcast_div(&norms)?,
            None => product(&sparse, &gram)?,
        };
        let (wanted, keep) = (
            (cross + (&sparse * RIDGE)?)?,
            Tensor::ones(sparse.shape(), DType::U8, sparse.device())?,
        );
        Ok(Fit {
            wanted,
            dual: sparse.zeros_like()?,
            sparse,
            keep,
            alive: problem.weight.ne(0f32)?.to_dtype(DType::F32)?,
        })
    };
    let mut fits = problems.iter().map(start).collect::<Result<Vec<_>>>()?;
    let growth = (RHO.end / RHO.start).powf(1.0 / (STAGES - 1) as f64);
    for stage in 0..STAGES {
        let rho = RHO.start * growth.powi(stage as i32);
        let inverse = square(&inverse_root(&gram, RIDGE + rho)?)?;
        for fit in &mut fits {
            fit.dual = (&fit.dual / growth)?;
            (0..STEPS_A_STAGE).try_for_each(|_| fit.step(&inverse, rho, pattern))?;
        }
    }
    let normal = damped(&gram, RIDGE)?;
    fits.into_iter().map(|fit| fit.polished(&normal)?.broadcast_div(&norms)).collect()
}

impl Fit {
    fn step(&mut self, inverse: &Tensor, rho: f64, pattern: &Pattern) -> Result<()> {
        let right_side = (&self.wanted + ((&self.sparse - &self.dual)? * rho)?)?;
        let dense = (product(&right_side, inverse)? + &self.dual)?;
        let allowed = (&dense * &self.alive)?;
        self.keep = mask(&allowed, Ranking::Magnitude, pattern)?;
        self.sparse = kept(&allowed, &self.keep)?;
        self.dual = (dense - &self.sparse)?;
        Ok(())
    }

    /// Every row solves its own equations, over the weights that it keeps.
    fn polished(self, normal: &Tensor) -> Result<Tensor> {
        let (keep, mut values) = (kept(&self.alive, &self.keep)?, self.sparse);
        let dot = |a: &Tensor, b: &Tensor| (a * b)?.sum_keepdim(1);
        let ratio = |a: &Tensor, b: &Tensor| a / b.maximum(1e-30)?;
        let mut residual = ((self.wanted - product(&values, normal)?)? * &keep)?;
        let (mut direction, mut energy) = (residual.clone(), dot(&residual, &residual)?);
        for _ in 0..POLISHING_STEPS {
            let bent = (product(&direction, normal)? * &keep)?;
            let length = ratio(&energy, &dot(&direction, &bent)?)?;
            values = (values + direction.broadcast_mul(&length)?)?;
            residual = (residual - bent.broadcast_mul(&length)?)?;
            let next_energy = dot(&residual, &residual)?;
            direction = (&residual + direction.broadcast_mul(&ratio(&next_energy, &energy)?)?)?;
            energy = next_energy;
        }
        Ok(values)
    }
}
