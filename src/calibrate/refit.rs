//! Finds the sparse `V` that minimises `|X Vᵀ - Y|² + ridge |V - W|²`: ADMM settles the mask, and
//! conjugate gradients then the values. For narrow values ADMM runs again, and projects on their levels.
//! Inputs are scaled to a norm of one throughout.

use super::algebra::{damped, diagonal, gram as square, inverse_root, product};
use super::levels::Grid;
use super::problem::{Problem, kept};
use crate::Pattern;
use crate::ops::mask::mask;
use crate::ops::storage::with_floats;
use crate::precision::Bits;
use crate::prune::Ranking;
use crate::prune::round::level;
use candle_core::{DType, Result, Tensor};

/// Holds the weights near their dense values in directions that the samples hardly show.
const RIDGE: f64 = 0.02;
/// The penalty, which draws towards the sparse iterate, rises in stages, each of which costs one inversion.
const RHO: std::ops::Range<f64> = 0.05..3.0;
const STAGES: usize = 10;
const STEPS_A_STAGE: usize = 4;
const POLISHING_STEPS: usize = 10;
/// The penalty while the weights settle on their levels. It starts low, where they still move freely.
const LEVELS_RHO: std::ops::Range<f64> = 0.1..3.0;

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

pub struct Refit {
    /// `[1, inputs]`.
    norms: Tensor,
    gram: Tensor,
    fits: Vec<Fit>,
}

impl Refit {
    /// `gram` has been multiplied by `unit`, and the problems' cross terms have not.
    pub fn new(gram: &Tensor, unit: f64, problems: &[Problem]) -> Result<Self> {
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
        let fits = problems.iter().map(start).collect::<Result<Vec<_>>>()?;
        Ok(Self { norms, gram, fits })
    }

    /// Runs `stage` on each fit and its index, with the penalty of each stage and its inverse.
    fn in_stages(
        &mut self,
        rho: std::ops::Range<f64>,
        stages: usize,
        mut stage: impl FnMut(usize, &mut Fit, &Tensor, f64) -> Result<()>,
    ) -> Result<()> {
        let growth = (rho.end / rho.start).powf(1.0 / (stages - 1) as f64);
        for rho in (0..stages).map(|stage| rho.start * growth.powi(stage as i32)) {
            let inverse = square(&inverse_root(&self.gram, RIDGE + rho)?)?;
            for (index, fit) in self.fits.iter_mut().enumerate() {
                fit.dual = (&fit.dual / growth)?;
                stage(index, fit, &inverse, rho)?;
            }
        }
        Ok(())
    }

    fn weights(&self) -> Result<Vec<Tensor>> {
        self.fits.iter().map(|fit| fit.sparse.broadcast_div(&self.norms)).collect()
    }

    pub fn prune(&mut self, pattern: &Pattern) -> Result<Vec<Tensor>> {
        if pattern.sparsity() > 0.0 {
            self.in_stages(RHO, STAGES, |_, fit, inverse, rho| {
                (0..STEPS_A_STAGE).try_for_each(|_| fit.step(inverse, rho, pattern))
            })?;
        }
        let normal = damped(&self.gram, RIDGE)?;
        self.fits.iter_mut().try_for_each(|fit| fit.polish(&normal))?;
        self.weights()
    }

    /// Moves the pruned weights onto the levels of each one's grid.
    pub fn round(mut self, grids: &[Grid]) -> Result<Vec<Tensor>> {
        let (normal, device) = (damped(&self.gram, RIDGE)?, self.gram.device().clone());
        let steps_of = |grid: &Grid| {
            Tensor::from_vec(grid.steps(), grid.mask.dims(), &device)?.broadcast_mul(&self.norms)
        };
        let steps = grids.iter().map(steps_of).collect::<Result<Vec<_>>>()?;
        for fit in &mut self.fits {
            fit.dual = ((&fit.wanted - product(&fit.sparse, &normal)?)? / LEVELS_RHO.start)?;
        }
        // Eight bits lose so little that a short run finds all there is.
        let (stages, repeats) = if grids[0].bits == Bits::Eight { (4, 3) } else { (STAGES, 8) };
        self.in_stages(LEVELS_RHO, stages, |index, fit, inverse, rho| {
            (0..repeats).try_for_each(|_| {
                let dense = fit.unconstrained(inverse, rho)?;
                fit.sparse = on_levels(&dense, &steps[index], grids[index].bits)?;
                (dense - &fit.sparse).map(|dual| fit.dual = dual)
            })
        })?;
        self.weights()
    }
}

/// Each value at the nearest multiple of its step that the bits allow. A step of zero gives zero.
fn on_levels(values: &Tensor, steps: &Tensor, bits: Bits) -> Result<Tensor> {
    if values.device().is_cpu() {
        let snap = |(&value, &step): (&f32, &f32)| level(value, step, bits.range()) * step;
        let snapped = with_floats(values, |values| {
            with_floats(steps, |steps| Ok(values.iter().zip(steps).map(snap).collect()))
        })?;
        return Tensor::from_vec::<_, f32>(snapped, values.shape(), values.device());
    }
    let divisors = (steps + steps.eq(0f32)?.to_dtype(DType::F32)?)?;
    (values / divisors)?.clamp(bits.range().0, bits.range().1)?.round()? * steps
}

impl Fit {
    /// The least-squares half of a step of ADMM, with the dual added.
    fn unconstrained(&self, inverse: &Tensor, rho: f64) -> Result<Tensor> {
        let right_side = (&self.wanted + ((&self.sparse - &self.dual)? * rho)?)?;
        product(&right_side, inverse)? + &self.dual
    }

    fn step(&mut self, inverse: &Tensor, rho: f64, pattern: &Pattern) -> Result<()> {
        let dense = self.unconstrained(inverse, rho)?;
        let allowed = (&dense * &self.alive)?;
        self.keep = mask(&allowed, Ranking::Magnitude, pattern)?;
        self.sparse = kept(&allowed, &self.keep)?;
        self.dual = (dense - &self.sparse)?;
        Ok(())
    }

    /// Every row solves its own equations, over the weights that it keeps.
    fn polish(&mut self, normal: &Tensor) -> Result<()> {
        let (keep, mut values) = (kept(&self.alive, &self.keep)?, self.sparse.clone());
        let dot = |a: &Tensor, b: &Tensor| (a * b)?.sum_keepdim(1);
        let ratio = |a: &Tensor, b: &Tensor| a / b.maximum(1e-30)?;
        let mut residual = ((&self.wanted - product(&values, normal)?)? * &keep)?;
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
        self.sparse = values;
        Ok(())
    }
}
