//! What layers that share an input have seen of their samples, and their fit to that.

use super::algebra::{Sum, gram};
use super::dense::{Dense, Fallible};
use super::method::{Method, output_error};
use super::problem::{Problem, Recipe};
use crate::element::Float;
use crate::error::in_layer;
use crate::prune::balance::Balance;

/// Sums over samples `X`, which are `[tokens, inputs]`. All samples of one set are added in one way.
pub struct Statistics<M> {
    /// `Xᵀ X`.
    gram: Sum<M>,
    /// `Dᵀ X`, for the inputs `D` of the dense model. One product then serves all the layers.
    overlap: Sum<M>,
    /// `Yᵀ X`, for the wanted outputs `Y` of one layer.
    cross: Sum<M>,
    /// The energy of made-up samples, one for each input alone, on which a layer is to stay as it is.
    prior: f64,
    /// The inputs' scales, where they are settled already.
    pub balance: Option<Balance>,
}

/// A layer that is to be fitted.
pub struct Subject<'a, M> {
    pub name: &'a str,
    /// `[outputs, inputs]`.
    pub weight: M,
    /// The type of the result.
    pub float: Float,
    pub recipe: Recipe,
}

impl<M> Default for Statistics<M> {
    fn default() -> Self {
        Self {
            gram: Sum::default(),
            overlap: Sum::default(),
            cross: Sum::default(),
            prior: 0.0,
            balance: None,
        }
    }
}

impl<M: Dense> Statistics<M> {
    /// The layers are to give for `x` what they give for `dense`, or else for `x` itself.
    pub fn add(&mut self, x: &M, dense: Option<&M>) -> Fallible<M, ()> {
        dense.map_or(Ok(()), |dense| self.overlap.add(dense.transposed()?.product(x)?))?;
        self.gram.add(gram(x)?)
    }

    /// The layer's product is to be `wanted`.
    pub fn add_with_outputs(&mut self, x: &M, wanted: &M) -> Fallible<M, ()> {
        self.cross.add(wanted.transposed()?.product(x)?)?;
        self.gram.add(gram(x)?)
    }

    /// For so many samples that lost their inputs up to a threshold. Some inputs are then almost never seen, and
    /// their weights would grow huge to fit the few tokens that have them.
    pub fn hold_rare_inputs(&mut self, threshold: f32, tokens: f64) {
        /// Each input counts as if it reached the threshold in this share of the tokens more.
        const SHARE: f64 = 0.01;
        self.hold(SHARE * tokens * f64::from(threshold).powi(2));
    }

    /// Adds a made-up sample of this energy for each input.
    pub fn hold(&mut self, energy: f64) {
        self.prior += energy;
    }

    pub fn merge(&mut self, other: Self) -> Fallible<M, ()> {
        self.prior += other.prior;
        let pairs = [
            (&mut self.gram, other.gram),
            (&mut self.overlap, other.overlap),
            (&mut self.cross, other.cross),
        ];
        pairs.into_iter().try_for_each(|(sum, term)| term.0.map_or(Ok(()), |term| sum.add(term)))
    }

    /// Each layer's weight and the relative error of its outputs, in their order. Without samples it goes by
    /// magnitude, and the error is that of the weights.
    pub fn fit(
        &self,
        method: Method,
        subjects: &[Subject<M>],
    ) -> Fallible<M, Vec<(M::Packed, f64)>> {
        let damped =
            |gram: &M| if self.prior > 0.0 { gram.damped(self.prior) } else { Ok(gram.clone()) };
        let gram = self.gram.0.as_ref().map(damped).transpose()?;
        let gram = gram.as_ref();
        let problem = |Subject { name, weight, float, .. }: &Subject<M>| {
            weight.check("weights").map_err(in_layer(name))?;
            let cross =
                self.overlap.0.as_ref().map(|overlap| weight.product(overlap)).transpose()?;
            let mut cross = cross.or(self.cross.0.clone());
            if let Some(cross) = cross.as_mut().filter(|_| self.prior > 0.0) {
                *cross = cross.plus(&weight.scaled(self.prior)?)?;
            }
            Ok(Problem { cross, weight: weight.clone(), float: *float })
        };
        let mut fitted = Vec::new();
        for alike in subjects.chunk_by(|a, b| a.recipe == b.recipe) {
            let problems = alike.iter().map(problem).collect::<Fallible<M, Vec<_>>>()?;
            let weights = method
                .prune(gram, &problems, &alike[0].recipe, self.balance.as_ref())
                .map_err(in_layer(alike[0].name))?;
            for (subject, weight) in alike.iter().zip(weights) {
                let error = output_error(&subject.weight, &weight, gram)?;
                fitted.push((weight, error));
            }
        }
        Ok(fitted)
    }
}
