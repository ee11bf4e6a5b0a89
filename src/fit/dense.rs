//! What the methods ask of a framework's matrices.

use crate::Pattern;
use crate::element::Float;
use crate::format::Rounded;
use crate::prune::Ranking;
use faer::MatRef;
use std::ops::Range;

pub type Fallible<M, T = M> = Result<T, <M as Dense>::Error>;

#[derive(Debug, Clone, Copy)]
pub enum Operator {
    Add,
    Sub,
    Mul,
    Div,
}

#[derive(Debug, Clone, Copy)]
pub enum Unary {
    Abs,
    Square,
    Root,
    Sign,
    /// One, or zero for a zero.
    NonZero,
    Round,
    /// Times the first, plus the second.
    Affine(f64, f64),
    Clamp(f32, f32),
}

/// A matrix on some device. It is f32, unless it is only to be `copied` or `widened`.
pub trait Dense: Clone + Send + Sync + 'static {
    type Error: From<crate::Error> + std::fmt::Display;
    /// A fitted weight.
    type Packed;

    fn size(&self) -> (usize, usize);
    fn is_on_host(&self) -> bool;
    /// Another matrix on its device, from row-major values.
    fn beside(&self, values: Vec<f32>, size: (usize, usize)) -> Fallible<Self>;
    fn zeros_beside(&self, size: (usize, usize)) -> Fallible<Self>;
    /// Lends its values row-major.
    fn with_values<T>(&self, using: impl FnOnce(&[f32]) -> Fallible<Self, T>) -> Fallible<Self, T>;
    /// Lends it on the host, as it lies.
    fn with_matrix<T>(
        &self,
        using: impl FnOnce(MatRef<f32>) -> Fallible<Self, T>,
    ) -> Fallible<Self, T>;
    /// Refuses numbers that are not finite, which the error calls `what`.
    fn check(&self, what: &str) -> Fallible<Self, ()>;

    /// In memory that nothing else writes to.
    fn copied(&self) -> Fallible<Self>;
    fn widened(&self) -> Fallible<Self>;
    fn transposed(&self) -> Fallible<Self>;
    fn part(&self, rows: Range<usize>, cols: Range<usize>) -> Fallible<Self>;
    fn joined(parts: &[Self], axis: usize) -> Fallible<Self>;
    fn set_rows(&mut self, first: usize, rows: &Self) -> Fallible<Self, ()>;

    fn mapped(&self, function: Unary) -> Fallible<Self>;
    /// `other` may have a single row or column, which then serves all.
    fn combined(&self, operator: Operator, other: &Self) -> Fallible<Self>;
    fn product(&self, right: &Self) -> Fallible<Self>;
    /// With a size of one along `axis`.
    fn sums(&self, axis: usize) -> Fallible<Self>;
    /// `[1, size]`.
    fn diagonal(&self) -> Fallible<Self>;
    /// With a number added to its diagonal.
    fn damped(&self, damping: f64) -> Fallible<Self>;
    /// One for the scores that a pattern keeps, and zero for the others.
    fn mask(&self, ranking: Ranking, pattern: &Pattern) -> Fallible<Self>;

    /// Its non-zeros, rounded to a type that has room for them.
    fn pack(&self, float: Float) -> Fallible<Self, Self::Packed>;
    fn pack_beside(&self, levels: Rounded, float: Float) -> Fallible<Self, Self::Packed>;
    fn unpacked(packed: &Self::Packed) -> Fallible<Self>;

    fn plus(&self, other: &Self) -> Fallible<Self> {
        self.combined(Operator::Add, other)
    }

    fn minus(&self, other: &Self) -> Fallible<Self> {
        self.combined(Operator::Sub, other)
    }

    fn times(&self, other: &Self) -> Fallible<Self> {
        self.combined(Operator::Mul, other)
    }

    fn over(&self, other: &Self) -> Fallible<Self> {
        self.combined(Operator::Div, other)
    }

    fn scaled(&self, factor: f64) -> Fallible<Self> {
        self.mapped(Unary::Affine(factor, 0.0))
    }

    fn shifted(&self, term: f64) -> Fallible<Self> {
        self.mapped(Unary::Affine(1.0, term))
    }

    fn listed(&self) -> Fallible<Self, Vec<f32>> {
        self.with_values(|values| Ok(values.to_vec()))
    }
}
