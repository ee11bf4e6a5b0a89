//! Finds the sparse `V` that minimises `|X Vᵀ - Y|² + ridge |V - W|²`: ADMM settles the mask, and
//! conjugate gradients then the values. For quantised values ADMM runs again, and projects on their levels.
//! Inputs are scaled to a norm of one throughout.

use super::algebra::{gram as square, inverse_root};
use super::dense::{Dense, Fallible, Unary};
use super::levels::{Grid, column_sizes};
use super::problem::Problem;
use crate::Pattern;
use crate::precision::Bits;
use crate::prune::Ranking;
use crate::prune::round::level;

/// Holds the weights near their dense values in directions that the samples hardly show.
const RIDGE: f64 = 0.02;
/// An input that adds less than this share of a typical one's part to the outputs is not scaled up in full. Its
/// weights would otherwise grow huge, to mend other inputs' errors with its faint signal.
const LEAST_CONTRIBUTION: f32 = 0.03;
/// The penalty, which draws towards the sparse iterate, rises in stages, each of which costs one inversion.
const RHO: std::ops::Range<f64> = 0.05..3.0;
const STAGES: usize = 10;
const STEPS_A_STAGE: usize = 4;
const POLISHING_STEPS: usize = 10;
/// The penalty while the weights settle on their levels. It starts low, where they still move freely.
const LEVELS_RHO: std::ops::Range<f64> = 0.1..3.0;

struct Fit<M> {
    /// The right-hand side of the normal equations.
    wanted: M,
    sparse: M,
    /// The dual variable over rho.
    dual: M,
    /// One for the weights that were not removed before, and zero for the others.
    alive: M,
    /// The same for those that the pattern keeps now.
    keep: M,
}

pub struct Refit<M> {
    /// `[1, inputs]`.
    norms: M,
    gram: M,
    fits: Vec<Fit<M>>,
}

impl<M: Dense> Refit<M> {
    /// `gram` has been multiplied by `unit`, and the problems' cross terms have not.
    pub fn new(gram: &M, unit: f64, problems: &[Problem<M>]) -> Fallible<M, Self> {
        let norms = gram.diagonal()?.shifted(1e-30)?.mapped(Unary::Root)?.listed()?;
        let columns = column_sizes(problems.iter().map(|problem| &problem.weight))?;
        let norms = gram.beside(columns.raised(&norms, LEAST_CONTRIBUTION), (1, norms.len()))?;
        let gram = gram.over(&norms)?.over(&norms.transposed()?)?;
        let start = |problem: &Problem<M>| {
            let (sparse, alive) =
                (problem.weight.times(&norms)?, problem.weight.mapped(Unary::NonZero)?);
            let cross = match &problem.cross {
                Some(cross) => cross.scaled(unit)?.over(&norms)?,
                None => sparse.product(&gram)?,
            };
            let (wanted, dual) =
                (cross.plus(&sparse.scaled(RIDGE)?)?, sparse.zeros_beside(sparse.size())?);
            Ok(Fit { wanted, dual, sparse, keep: alive.clone(), alive })
        };
        let fits = problems.iter().map(start).collect::<Fallible<M, Vec<_>>>()?;
        Ok(Self { norms, gram, fits })
    }

    /// Runs `stage` on each fit and its index, with the penalty of each stage and its inverse.
    fn in_stages(
        &mut self,
        rho: std::ops::Range<f64>,
        stages: usize,
        mut stage: impl FnMut(usize, &mut Fit<M>, &M, f64) -> Fallible<M, ()>,
    ) -> Fallible<M, ()> {
        let growth = (rho.end / rho.start).powf(1.0 / (stages - 1) as f64);
        for rho in (0..stages).map(|stage| rho.start * growth.powi(stage as i32)) {
            let inverse = square(&inverse_root(&self.gram, RIDGE + rho)?)?;
            for (index, fit) in self.fits.iter_mut().enumerate() {
                fit.dual = fit.dual.scaled(1.0 / growth)?;
                stage(index, fit, &inverse, rho)?;
            }
        }
        Ok(())
    }

    fn weights(&self) -> Fallible<M, Vec<M>> {
        self.fits.iter().map(|fit| fit.sparse.over(&self.norms)).collect()
    }

    pub fn prune(&mut self, pattern: &Pattern) -> Fallible<M, Vec<M>> {
        if pattern.sparsity() > 0.0 {
            self.in_stages(RHO, STAGES, |_, fit, inverse, rho| {
                (0..STEPS_A_STAGE).try_for_each(|_| fit.step(inverse, rho, pattern))
            })?;
        }
        let normal = self.gram.damped(RIDGE)?;
        self.fits.iter_mut().try_for_each(|fit| fit.polish(&normal))?;
        self.weights()
    }

    /// Moves the pruned weights onto the levels of each one's grid.
    pub fn round(mut self, grids: &[Grid]) -> Fallible<M, Vec<M>> {
        let normal = self.gram.damped(RIDGE)?;
        let steps_of =
            |grid: &Grid| normal.beside(grid.steps(), grid.mask.dims())?.times(&self.norms);
        let steps = grids.iter().map(steps_of).collect::<Fallible<M, Vec<_>>>()?;
        for fit in &mut self.fits {
            fit.dual = fit.residual(&fit.sparse, &normal)?.scaled(1.0 / LEVELS_RHO.start)?;
        }
        // Eight bits lose so little that a short run finds all there is.
        let (stages, repeats) = if grids[0].bits == Bits::Eight { (4, 3) } else { (STAGES, 8) };
        self.in_stages(LEVELS_RHO, stages, |index, fit, inverse, rho| {
            (0..repeats).try_for_each(|_| {
                let dense = fit.unconstrained(inverse, rho)?;
                fit.sparse = on_levels(&dense, &steps[index], grids[index].bits)?;
                dense.minus(&fit.sparse).map(|dual| fit.dual = dual)
            })
        })?;
        self.weights()
    }
}

/// Each value at the nearest level times its step. A step of zero gives zero.
fn on_levels<M: Dense>(values: &M, steps: &M, bits: Bits) -> Fallible<M> {
    if values.is_on_host() || bits == Bits::Fp8 {
        let snap = |(&value, &step): (&f32, &f32)| level(value, step, bits) * step;
        let snapped = values.with_values(|values| {
            steps.with_values(|steps| Ok(values.iter().zip(steps).map(snap).collect()))
        })?;
        return values.beside(snapped, values.size());
    }
    let divisors = steps.plus(&steps.mapped(Unary::NonZero)?.mapped(Unary::Affine(-1.0, 1.0))?)?;
    let (lowest, highest) = bits.range();
    values
        .over(&divisors)?
        .mapped(Unary::Clamp(lowest, highest))?
        .mapped(Unary::Round)?
        .times(steps)
}

impl<M: Dense> Fit<M> {
    fn residual(&self, values: &M, normal: &M) -> Fallible<M> {
        self.wanted.minus(&values.product(normal)?)
    }

    /// The least-squares half of a step of ADMM, with the dual added.
    fn unconstrained(&self, inverse: &M, rho: f64) -> Fallible<M> {
        let right_side = self.wanted.plus(&self.sparse.minus(&self.dual)?.scaled(rho)?)?;
        right_side.product(inverse)?.plus(&self.dual)
    }

    fn step(&mut self, inverse: &M, rho: f64, pattern: &Pattern) -> Fallible<M, ()> {
        let dense = self.unconstrained(inverse, rho)?;
        let allowed = dense.times(&self.alive)?;
        self.keep = allowed.mask(Ranking::Magnitude, pattern)?;
        self.sparse = allowed.times(&self.keep)?;
        self.dual = dense.minus(&self.sparse)?;
        Ok(())
    }

    /// Every row solves its own equations, over the weights that it keeps.
    fn polish(&mut self, normal: &M) -> Fallible<M, ()> {
        let (keep, mut values) = (self.alive.times(&self.keep)?, self.sparse.clone());
        let dot = |a: &M, b: &M| a.times(b)?.sums(1);
        let ratio = |a: &M, b: &M| a.over(&b.mapped(Unary::Clamp(1e-30, f32::MAX))?);
        let mut residual = self.residual(&values, normal)?.times(&keep)?;
        let (mut direction, mut energy) = (residual.clone(), dot(&residual, &residual)?);
        for _ in 0..POLISHING_STEPS {
            let bent = direction.product(normal)?.times(&keep)?;
            let length = ratio(&energy, &dot(&direction, &bent)?)?;
            values = values.plus(&direction.times(&length)?)?;
            residual = residual.minus(&bent.times(&length)?)?;
            let next_energy = dot(&residual, &residual)?;
            direction = residual.plus(&direction.times(&ratio(&next_energy, &energy)?)?)?;
            energy = next_energy;
        }
        self.sparse = values;
        Ok(())
    }
}
