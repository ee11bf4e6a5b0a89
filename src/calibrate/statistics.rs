//! What layers that share an input have seen of their samples, and their fit to that. Pruning a checkpoint and
//! pruning a tracked model differ only in how they gather this.

use super::algebra::{Sum, gram, product};
use super::method::{Method, output_error};
use super::problem::{Problem, Recipe};
use crate::SparseMatrix;
use crate::error::in_layer;
use crate::ops::mask::check_matrix;
use candle_core::{DType, Result, Tensor};

/// Sums over samples `X`, which are `[tokens, inputs]` in f32. All samples of one set are added in one way.
#[derive(Default)]
pub struct Statistics {
    /// `Xᵀ X`.
    gram: Sum,
    /// `Dᵀ X`, for the inputs `D` of the dense model. One product then serves all the layers.
    overlap: Sum,
    /// `Yᵀ X`, for the wanted outputs `Y` of one layer.
    cross: Sum,
}

/// A layer that is to be fitted.
pub struct Subject<'a> {
    pub name: &'a str,
    /// `[outputs, inputs]` in f32.
    pub weight: Tensor,
    /// The type of the result.
    pub dtype: DType,
    pub recipe: Recipe,
}

impl Statistics {
    /// The layers are to give for `x` what they give for `dense`, or else for `x` itself.
    pub fn add(&mut self, x: &Tensor, dense: Option<&Tensor>) -> Result<()> {
        dense.map_or(Ok(()), |dense| self.overlap.add(product(&dense.t()?, x)?))?;
        self.gram.add(gram(x)?)
    }

    /// The layer's product is to be `wanted`.
    pub fn add_with_outputs(&mut self, x: &Tensor, wanted: &Tensor) -> Result<()> {
        self.cross.add(product(&wanted.t()?, x)?)?;
        self.gram.add(gram(x)?)
    }

    pub fn merge(&mut self, other: Self) -> Result<()> {
        let pairs = [
            (&mut self.gram, other.gram),
            (&mut self.overlap, other.overlap),
            (&mut self.cross, other.cross),
        ];
        pairs.into_iter().try_for_each(|(sum, term)| term.0.map_or(Ok(()), |term| sum.add(term)))
    }

    /// Each layer's weight and the relative error of its outputs, in their order. Without samples there are none.
    pub fn fit(&self, method: Method, subjects: &[Subject]) -> Result<Vec<(SparseMatrix, f64)>> {
        let Some(gram) = &self.gram.0 else { return Ok(Vec::new()) };
        let problem = |Subject { name, weight, dtype, .. }: &Subject| {
            check_matrix("weights", weight).map_err(in_layer(name))?;
            let cross =
                self.overlap.0.as_ref().map(|overlap| product(weight, overlap)).transpose()?;
            Ok(Problem {
                cross: cross.or(self.cross.0.clone()),
                weight: weight.clone(),
                dtype: *dtype,
            })
        };
        let mut fitted = Vec::new();
        for alike in subjects.chunk_by(|a, b| a.recipe == b.recipe) {
            let problems = alike.iter().map(problem).collect::<Result<Vec<_>>>()?;
            let weights =
                method.prune(gram, &problems, &alike[0].recipe).map_err(in_layer(alike[0].name))?;
            for (subject, weight) in alike.iter().zip(weights) {
                let error = output_error(&subject.weight, &weight, Some(gram))?;
                fitted.push((weight, error));
            }
        }
        Ok(fitted)
    }
}
