//! The summary of one layer's samples, which may come with targets or without.

use super::algebra::{Sum, gram};
use super::dense::{Dense, Fallible};
use super::method::Method;
use super::problem::{Problem, Recipe};
use crate::element::Float;
use crate::error::fail;

/// Its operands are `[tokens, ..]` and finite, with at least one token.
#[derive(Debug, Clone)]
pub struct Samples<M> {
    /// `[outputs, inputs]`, and finite.
    pub weight: M,
    gram: Sum<M>,
    /// `(Y - X Wᵀ)ᵀ X`, over the samples that came with targets `Y`.
    drift: Sum<M>,
}

impl<M: Dense> Samples<M> {
    pub fn new(weight: M) -> Self {
        Self { weight, gram: Sum::default(), drift: Sum::default() }
    }

    pub fn add(&mut self, x: &M) -> Fallible<M, ()> {
        self.gram.add(gram(x)?)
    }

    /// The bias is `[1, outputs]`.
    pub fn add_with_targets(&mut self, x: &M, targets: &M, bias: Option<M>) -> Fallible<M, ()> {
        let missed = targets.minus(&x.product(&self.weight.transposed()?)?)?;
        let missed = bias.map_or(Ok(missed.clone()), |bias| missed.minus(&bias))?;
        self.drift.add(missed.transposed()?.product(x)?)?;
        self.add(x)
    }

    pub fn fit(&self, method: Method, recipe: &Recipe, float: Float) -> Fallible<M, M::Packed> {
        let Some(gram) = &self.gram.0 else {
            fail!("0 sample tokens: expected at least 1 for {method}")
        };
        let cross = self.drift.0.as_ref().map(|drift| self.weight.product(gram)?.plus(drift));
        let problem = Problem { weight: self.weight.clone(), cross: cross.transpose()?, float };
        Ok(method.prune(Some(gram), &[problem], recipe, None)?.remove(0))
    }
}
