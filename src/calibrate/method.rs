//! The methods, over layers that share an input.

use super::algebra::{diagonal, product, total};
use super::levels::Grid;
use super::problem::{Problem, Recipe, kept};
use super::{refit, sparsegpt};
use crate::error::{ensure, fail};
use crate::ops::mask::mask;
use crate::pattern::Contest;
use crate::prune::Ranking;
use crate::{Pattern, SparseMatrix};
use candle_core::{DType, Result, Tensor};
use std::{fmt, str::FromStr};

/// How the weights that go are chosen, and the others adjusted. As text, its name in lower case.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub enum Method {
    /// The smallest weights go. It needs no inputs.
    Magnitude,
    /// Weights are ranked by their magnitude times their input's norm, within each output where the
    /// pattern is unstructured.
    Wanda,
    /// Columns are pruned from left to right, and each removal's error is pushed into later ones.
    SparseGpt,
    /// The mask and the values are fitted together, to give the wanted outputs.
    #[default]
    Refit,
}

impl Method {
    const ALL: [Self; 4] = [Self::Magnitude, Self::Wanda, Self::SparseGpt, Self::Refit];

    /// `gram` is `Xᵀ X`.
    pub(crate) fn prune(
        self,
        gram: &Tensor,
        problems: &[Problem],
        Recipe { pattern, bits }: &Recipe,
    ) -> Result<Vec<SparseMatrix>> {
        let mean = total(&diagonal(gram)?)? / gram.dim(0)? as f64;
        ensure!(
            mean.is_finite(),
            "the sample inputs hold NaN or infinity, or their squares overflow f32: expected finite numbers"
        );
        // Inputs that are all zero say nothing, and then every method comes down to magnitude.
        let (method, unit) = if mean > 1e-30 { (self, 1.0 / mean) } else { (Self::Magnitude, 1.0) };
        let (gram, weights) = ((gram * unit)?, || problems.iter().map(|problem| &problem.weight));
        let mut refit = (method == Self::Refit)
            .then(|| refit::Refit::new(&gram, unit, problems))
            .transpose()?;
        let pruned: Vec<_> = match (&mut refit, method) {
            (Some(refit), _) => refit.prune(pattern),
            (None, Self::Wanda) => weights().map(|weight| wanda(weight, &gram, pattern)).collect(),
            (None, Self::SparseGpt) => sparsegpt::prune(&gram, weights(), pattern),
            (None, _) => weights()
                .map(|weight| kept(weight, &mask(weight, Ranking::Magnitude, pattern)?))
                .collect(),
        }?;
        let Some(bits) = *bits else {
            return pruned
                .iter()
                .zip(problems)
                .map(|(weight, problem)| rounded(weight, problem.dtype))
                .collect();
        };
        let importance =
            (method != Self::Magnitude).then(|| diagonal(&gram)? + 1e-6).transpose()?;
        let fit = |(weight, problem): (&Tensor, &Problem)| {
            Grid::fit(weight, (bits, problem.dtype.try_into()?), importance.as_ref())
        };
        let grids = pruned.iter().zip(problems).map(fit).collect::<Result<Vec<_>>>()?;
        let on_levels = match (refit, method) {
            (Some(refit), _) => refit.round(&grids)?,
            (None, Self::SparseGpt) => sparsegpt::round(&gram, weights(), &grids)?,
            (None, _) => pruned,
        };
        let pack = |((grid, weight), problem): ((Grid, Tensor), &Problem)| {
            SparseMatrix::from_rounded(&grid.round(&weight)?, problem.dtype, weight.device())
        };
        grids.into_iter().zip(on_levels).zip(problems).map(pack).collect()
    }
}

fn wanda(weight: &Tensor, gram: &Tensor, pattern: &Pattern) -> Result<Tensor> {
    // The small term ranks the weights of inputs that were always zero among themselves.
    let mut scores = weight.abs()?.broadcast_mul(&(diagonal(gram)? + 1e-20)?.sqrt()?)?;
    if pattern.contest(weight.dims2()?) == Contest::Weights {
        // Each row rounds its count down, so the last few to go are ranked over the whole matrix.
        scores = kept(
            &scores,
            &mask(&scores, Ranking::Signed, &Pattern::per_row(pattern.sparsity())?)?,
        )?;
    }
    kept(weight, &mask(&scores, Ranking::Signed, pattern)?)
}

/// A fitted weight stays finite and non-zero, even at the ends of the range of f16.
fn rounded(weight: &Tensor, dtype: DType) -> Result<SparseMatrix> {
    if dtype != DType::F16 {
        return SparseMatrix::from_dense(&weight.to_dtype(dtype)?);
    }
    let sizes =
        weight.abs()?.clamp(half::f16::MIN_POSITIVE_SUBNORMAL.to_f32(), half::f16::MAX.to_f32())?;
    SparseMatrix::from_dense(&(sizes * weight.sign()?)?.to_dtype(dtype)?)
}

/// How far pruning moved a layer's outputs on the inputs of `gram`, relative to their norm. Without
/// a `gram`, how far it moved the weights.
pub fn output_error(weight: &Tensor, pruned: &SparseMatrix, gram: Option<&Tensor>) -> Result<f64> {
    let energy = |weight: &Tensor| {
        total(&gram.map_or(Ok(weight.clone()), |gram| product(weight, gram))?.mul(weight)?)
    };
    let change = energy(&(pruned.to_dense()?.to_dtype(DType::F32)? - weight)?)?;
    Ok((change.max(0.0) / energy(weight)?.max(1e-30)).sqrt())
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for Method {
    type Err = crate::Error;

    fn from_str(text: &str) -> crate::error::Result<Self> {
        match Self::ALL
            .into_iter()
            .find(|method| method.to_string().eq_ignore_ascii_case(text.trim()))
        {
            Some(method) => Ok(method),
            None => fail!("method {text:?}: expected magnitude, wanda, sparsegpt or refit"),
        }
    }
}
