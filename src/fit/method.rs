//! The methods, over layers that share an input.

use super::algebra::total;
use super::dense::{Dense, Fallible, Unary};
use super::levels::{Grid, column_sizes};
use super::problem::{Problem, Recipe};
use super::{refit, sparsegpt};
use crate::Pattern;
use crate::element::Float;
use crate::error::{ensure, fail};
use crate::pattern::Contest;
use crate::prune::{Ranking, balance::Balance};
use std::{fmt, str::FromStr};

/// How the weights that go are chosen, and the others adjusted. As text, its name in lower case.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default, serde::Serialize)]
#[serde(rename_all = "lowercase")]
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

    /// `gram` is `Xᵀ X`, which magnitude goes without. A `balance` that is given replaces the one that they would get.
    pub(crate) fn prune<M: Dense>(
        self,
        gram: Option<&M>,
        problems: &[Problem<M>],
        Recipe { pattern, bits }: &Recipe,
        balance: Option<&Balance>,
    ) -> Fallible<M, Vec<M::Packed>> {
        let mean = gram.map_or(Ok(0.0), |gram| {
            total(&gram.diagonal()?).map(|sum| sum / gram.size().0 as f64)
        })?;
        ensure!(
            mean.is_finite(),
            "the sample inputs hold NaN or infinity, or their squares overflow f32: expected finite numbers"
        );
        // Inputs that are all zero say nothing, and then every method comes down to magnitude.
        let gram = gram.filter(|_| mean > 1e-30 && self != Self::Magnitude);
        let (gram, weights) = (gram.map(|gram| gram.scaled(1.0 / mean)).transpose()?, || {
            problems.iter().map(|problem| &problem.weight)
        });
        let refit = gram.as_ref().filter(|_| self == Self::Refit);
        let mut refit =
            refit.map(|gram| refit::Refit::new(gram, 1.0 / mean, problems)).transpose()?;
        let pruned: Vec<_> = match (&mut refit, &gram) {
            (Some(refit), _) => refit.prune(pattern),
            _ if pattern.sparsity() == 0.0 => Ok(weights().cloned().collect()),
            (_, Some(gram)) if self == Self::Wanda => {
                weights().map(|weight| wanda(weight, gram, pattern)).collect()
            }
            (_, Some(gram)) => sparsegpt::prune(gram, weights(), pattern),
            (_, None) => weights()
                .map(|weight| weight.times(&weight.mask(Ranking::Magnitude, pattern)?))
                .collect(),
        }?;
        let Some(bits) = *bits else {
            return pruned
                .iter()
                .zip(problems)
                .map(|(weight, problem)| rounded(weight, problem.float))
                .collect();
        };
        let (rows, cols) =
            problems.iter().map(|problem| problem.weight.size()).min().unwrap_or_default();
        ensure!(
            rows * cols > 0,
            "weights of shape [{rows}, {cols}]: expected at least one to round"
        );
        // Layers that share their inputs share those inputs' scales, so that they can run as one product.
        let (columns, norms) = (
            column_sizes(&pruned)?,
            gram.as_ref().map(|gram| gram.diagonal()?.mapped(Unary::Root)?.listed()).transpose()?,
        );
        let inputs = match balance {
            Some(Balance::Given(scales)) => scales.clone(),
            _ => columns.input_scales(norms.as_deref(), (bits, problems[0].float)),
        };
        let importance = norms.map(|norms| {
            Vec::from_iter(columns.raised(&norms, 1e-3).into_iter().map(|norm| norm * norm))
        });
        let fit = |(weight, problem): (&M, &Problem<M>)| {
            Grid::fit(weight, (bits, problem.float), inputs.clone(), importance.as_deref())
        };
        let grids = pruned.iter().zip(problems).map(fit).collect::<Fallible<M, Vec<_>>>()?;
        let on_levels = match (refit, &gram) {
            (Some(refit), _) => refit.round(&grids)?,
            (_, Some(gram)) if self == Self::SparseGpt => {
                sparsegpt::round(gram, weights(), &grids)?
            }
            _ => pruned,
        };
        let pack = |((grid, weight), problem): ((Grid, M), &Problem<M>)| {
            weight.pack_beside(grid.round(&weight)?, problem.float)
        };
        grids.into_iter().zip(on_levels).zip(problems).map(pack).collect()
    }
}

fn wanda<M: Dense>(weight: &M, gram: &M, pattern: &Pattern) -> Fallible<M> {
    // The small term ranks the weights of inputs that were always zero among themselves.
    let norms = gram.diagonal()?.shifted(1e-20)?.mapped(Unary::Root)?;
    let mut scores = weight.mapped(Unary::Abs)?.times(&norms)?;
    if pattern.contest(weight.size()) == Contest::Weights {
        // Each row rounds its count down, so the last few to go are ranked over the whole matrix.
        let by_row = Pattern::per_row(pattern.sparsity())?;
        scores = scores.times(&scores.mask(Ranking::Signed, &by_row)?)?;
    }
    weight.times(&scores.mask(Ranking::Signed, pattern)?)
}

/// A fitted weight stays finite and non-zero, even at the ends of the range of f16.
fn rounded<M: Dense>(weight: &M, float: Float) -> Fallible<M, M::Packed> {
    if float != Float::F16 {
        return weight.pack(float);
    }
    let range = Unary::Clamp(half::f16::MIN_POSITIVE_SUBNORMAL.to_f32(), half::f16::MAX.to_f32());
    weight.mapped(Unary::Abs)?.mapped(range)?.times(&weight.mapped(Unary::Sign)?)?.pack(float)
}

/// How far pruning moved a layer's outputs on the inputs of `gram`, relative to their norm. Without
/// a `gram`, how far it moved the weights.
pub fn output_error<M: Dense>(
    weight: &M,
    pruned: &M::Packed,
    gram: Option<&M>,
) -> Fallible<M, f64> {
    let energy = |weight: &M| {
        total(&gram.map_or(Ok(weight.clone()), |gram| weight.product(gram))?.times(weight)?)
    };
    let change = energy(&M::unpacked(pruned)?.minus(weight)?)?;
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
