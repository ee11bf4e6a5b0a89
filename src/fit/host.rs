//! A matrix in host memory, for a framework whose tensors the methods do not run on.

use super::algebra::multiplied;
use super::dense::{Dense, Operator, Unary};
use crate::Pattern;
use crate::element::Float;
use crate::error::{Error, Result, filled};
use crate::format::{Bitmask, Host, Rounded, Stored};
use crate::prune::Ranking;
use faer::MatRef;
use rayon::prelude::*;
use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

/// Fewer elements are not worth a task of their own.
const TASK_ELEMENTS: usize = 1 << 15;

/// No size is zero.
#[derive(Debug, Clone)]
pub struct HostMatrix {
    /// Its elements come first, and may be followed by others.
    values: Arc<Vec<f32>>,
    size: (usize, usize),
    is_column_major: bool,
}

impl HostMatrix {
    /// From row-major values.
    pub fn new(values: Vec<f32>, size: (usize, usize)) -> Self {
        Self { values: values.into(), size, is_column_major: false }
    }

    /// `fill` gets each row's index, and its zeros.
    fn by_rows(size: (usize, usize), fill: impl Fn(usize, &mut [f32]) + Sync) -> Result<Self> {
        let mut values = filled(0f32, size.0 * size.1)?;
        let rows = values.par_chunks_mut(size.1).with_min_len(TASK_ELEMENTS.div_ceil(size.1));
        rows.enumerate().for_each(|(index, row)| fill(index, row));
        Ok(Self::new(values, size))
    }

    fn view(&self) -> MatRef<'_, f32> {
        let ((rows, cols), values) = (self.size, &self.values[..self.size.0 * self.size.1]);
        match self.is_column_major {
            true => MatRef::from_column_major_slice(values, rows, cols),
            false => MatRef::from_row_major_slice(values, rows, cols),
        }
    }

    /// Row-major.
    pub fn values(&self) -> Cow<'_, [f32]> {
        let (rows, cols) = self.size;
        if !self.is_column_major {
            return Cow::Borrowed(&self.values[..rows * cols]);
        }
        let mut values = vec![0.0; rows * cols];
        faer::MatMut::from_row_major_slice_mut(&mut values, rows, cols).copy_from(self.view());
        values.into()
    }

    fn each(&self, function: impl Fn(f32) -> f32 + Sync) -> Result<Self> {
        let values = self.values();
        Self::by_rows(self.size, |index, row| {
            let from = &values[index * self.size.1..];
            row.iter_mut().zip(from).for_each(|(to, &value)| *to = function(value));
        })
    }

    fn each_pair(&self, other: &Self, function: impl Fn(f32, f32) -> f32 + Sync) -> Result<Self> {
        let (left, right, (height, width)) = (self.values(), other.values(), other.size);
        Self::by_rows(self.size, |index, row| {
            let places = row.iter_mut().zip(&left[index * self.size.1..]);
            match right[index % height * width..][..width] {
                [only] => places.for_each(|(to, &left)| *to = function(left, only)),
                ref right => {
                    places.zip(right).for_each(|((to, &left), &right)| *to = function(left, right))
                }
            }
        })
    }
}

impl Dense for HostMatrix {
    type Error = Error;
    type Packed = Stored;

    fn size(&self) -> (usize, usize) {
        self.size
    }

    fn is_on_host(&self) -> bool {
        true
    }

    fn beside(&self, values: Vec<f32>, size: (usize, usize)) -> Result<Self> {
        Ok(Self::new(values, size))
    }

    fn zeros_beside(&self, size: (usize, usize)) -> Result<Self> {
        Ok(Self::new(filled(0.0, size.0 * size.1)?, size))
    }

    fn with_values<T>(&self, using: impl FnOnce(&[f32]) -> Result<T>) -> Result<T> {
        using(&self.values())
    }

    fn with_matrix<T>(&self, using: impl FnOnce(MatRef<f32>) -> Result<T>) -> Result<T> {
        using(self.view())
    }

    fn check(&self, what: &str) -> Result<()> {
        crate::prune::check_finite(&self.values(), self.size.1, what)
    }

    fn copied(&self) -> Result<Self> {
        Ok(self.clone())
    }

    fn widened(&self) -> Result<Self> {
        Ok(self.clone())
    }

    fn transposed(&self) -> Result<Self> {
        let size = (self.size.1, self.size.0);
        Ok(Self { values: self.values.clone(), size, is_column_major: !self.is_column_major })
    }

    fn part(&self, rows: Range<usize>, cols: Range<usize>) -> Result<Self> {
        let size = (rows.len(), cols.len());
        if rows.start == 0 && size.1 == self.size.1 && !self.is_column_major {
            return Ok(Self { size, ..self.clone() });
        }
        let values = self.values();
        Self::by_rows(size, |index, row| {
            row.copy_from_slice(&values[(rows.start + index) * self.size.1..][cols.clone()])
        })
    }

    fn joined(parts: &[Self], axis: usize) -> Result<Self> {
        let (values, (rows, cols)) =
            (Vec::from_iter(parts.iter().map(Self::values)), parts[0].size);
        if axis == 0 {
            let size = (parts.iter().map(|part| part.size.0).sum(), cols);
            return Ok(Self::new(values.concat(), size));
        }
        Self::by_rows((rows, parts.iter().map(|part| part.size.1).sum()), |index, mut row| {
            for (values, Self { size: (_, width), .. }) in values.iter().zip(parts) {
                let own = row.split_off_mut(..*width).expect("the widths add up to the row's");
                own.copy_from_slice(&values[index * width..][..*width]);
            }
        })
    }

    fn set_rows(&mut self, first: usize, rows: &Self) -> Result<()> {
        assert!(!self.is_column_major);
        let values = rows.values();
        Arc::make_mut(&mut self.values)[first * self.size.1..][..values.len()]
            .copy_from_slice(&values);
        Ok(())
    }

    fn mapped(&self, function: Unary) -> Result<Self> {
        match function {
            Unary::Abs => self.each(f32::abs),
            Unary::Square => self.each(|value| value * value),
            Unary::Root => self.each(f32::sqrt),
            Unary::Sign => self.each(|value| f32::from(value > 0.0) - f32::from(value < 0.0)),
            Unary::NonZero => self.each(|value| f32::from(value != 0.0)),
            Unary::Round => self.each(f32::round_ties_even),
            Unary::Affine(factor, term) => self.each(|value| value * factor as f32 + term as f32),
            Unary::Clamp(lowest, highest) => self.each(|value| value.clamp(lowest, highest)),
        }
    }

    fn combined(&self, operator: Operator, other: &Self) -> Result<Self> {
        match operator {
            Operator::Add => self.each_pair(other, |left, right| left + right),
            Operator::Sub => self.each_pair(other, |left, right| left - right),
            Operator::Mul => self.each_pair(other, |left, right| left * right),
            Operator::Div => self.each_pair(other, |left, right| left / right),
        }
    }

    fn product(&self, right: &Self) -> Result<Self> {
        Ok(Self::new(multiplied(self.view(), right.view())?, (self.size.0, right.size.1)))
    }

    fn diagonal(&self) -> Result<Self> {
        let (view, size) = (self.view(), self.size.0);
        Ok(Self::new((0..size).map(|at| view[(at, at)]).collect(), (1, size)))
    }

    fn damped(&self, damping: f64) -> Result<Self> {
        let mut values = self.values().into_owned();
        values.iter_mut().step_by(self.size.1 + 1).for_each(|value| *value += damping as f32);
        Ok(Self::new(values, self.size))
    }

    fn mask(&self, ranking: Ranking, pattern: &Pattern) -> Result<Self> {
        let keep = crate::prune::mask(&self.values(), self.size, ranking, pattern);
        Ok(Self::new(keep.into_iter().map(f32::from).collect(), self.size))
    }

    fn sums(&self, axis: usize) -> Result<Self> {
        super::algebra::sums(self, axis)
    }

    fn pack(&self, float: Float) -> Result<Stored> {
        let rounded = self.each(|value| float.round(value))?;
        rounded.check("the fitted weights")?;
        Ok(Stored::Exact(Host::Bitmask(Bitmask::from_dense(&rounded.values, self.size, None)?)))
    }

    fn pack_beside(&self, levels: Rounded, float: Float) -> Result<Stored> {
        levels.check_range(float).map(|()| Stored::Levels(levels))
    }

    fn unpacked(packed: &Stored) -> Result<Self> {
        Ok(Self::new(packed.to_dense()?, packed.dims()))
    }
}
