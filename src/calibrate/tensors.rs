//! Candle's tensors as the matrices that the methods run on, on the CPU or on CUDA.

use crate::element::Float;
use crate::fit::{Dense, Movement, Operator, Tally, Unary};
use crate::format::Rounded;
use crate::ops::mask::{check_matrix, mask};
use crate::ops::{dense, storage::with_floats};
use crate::prune::Ranking;
use crate::{Pattern, SparseMatrix};
use candle_core::{DType, Device, Result, Tensor};
use faer::MatRef;
use std::ops::Range;

/// `[size, 1]`: each row's column on the diagonal.
fn rising(square: &Tensor) -> Result<Tensor> {
    Tensor::arange(0, square.dim(0)? as u32, square.device())?.unsqueeze(1)
}

impl Dense for Tensor {
    type Error = candle_core::Error;
    type Packed = SparseMatrix;

    fn size(&self) -> (usize, usize) {
        (self.dims()[0], self.dims()[1])
    }

    fn is_on_host(&self) -> bool {
        self.device().is_cpu()
    }

    fn beside(&self, values: Vec<f32>, size: (usize, usize)) -> Result<Self> {
        Self::from_vec(values, size, self.device())
    }

    fn zeros_beside(&self, size: (usize, usize)) -> Result<Self> {
        Self::zeros(size, DType::F32, self.device())
    }

    fn with_values<T>(&self, using: impl FnOnce(&[f32]) -> Result<T>) -> Result<T> {
        with_floats(self, using)
    }

    fn with_matrix<T>(&self, using: impl FnOnce(MatRef<f32>) -> Result<T>) -> Result<T> {
        dense::with_matrix(self, using)
    }

    fn check(&self, what: &str) -> Result<()> {
        check_matrix(what, self)
    }

    fn copied(&self) -> Result<Self> {
        self.force_contiguous()
    }

    fn widened(&self) -> Result<Self> {
        self.to_dtype(DType::F32)?.contiguous()
    }

    fn transposed(&self) -> Result<Self> {
        self.t()
    }

    fn part(&self, rows: Range<usize>, cols: Range<usize>) -> Result<Self> {
        self.narrow(0, rows.start, rows.len())?.narrow(1, cols.start, cols.len())?.contiguous()
    }

    fn joined(parts: &[Self], axis: usize) -> Result<Self> {
        Self::cat(parts, axis)
    }

    fn set_rows(&mut self, first: usize, rows: &Self) -> Result<()> {
        self.slice_set(&rows.contiguous()?, 0, first)
    }

    fn mapped(&self, function: Unary) -> Result<Self> {
        match function {
            Unary::Abs => self.abs(),
            Unary::Square => self.sqr(),
            Unary::Root => self.sqrt(),
            Unary::Sign => self.sign(),
            Unary::NonZero => self.ne(0f32)?.to_dtype(DType::F32),
            Unary::Round => self.round(),
            Unary::Affine(factor, term) => self.affine(factor, term),
            Unary::Clamp(lowest, highest) => self.clamp(lowest, highest),
        }
    }

    fn combined(&self, operator: Operator, other: &Self) -> Result<Self> {
        match operator {
            Operator::Add => self.broadcast_add(other),
            Operator::Sub => self.broadcast_sub(other),
            Operator::Mul => self.broadcast_mul(other),
            Operator::Div => self.broadcast_div(other),
        }
    }

    fn product(&self, right: &Self) -> Result<Self> {
        dense::product(self, right)
    }

    fn sums(&self, axis: usize) -> Result<Self> {
        if self.is_on_host() { crate::fit::sums(self, axis) } else { self.sum_keepdim(axis) }
    }

    fn diagonal(&self) -> Result<Self> {
        self.gather(&rising(self)?, 1)?.reshape((1, ()))
    }

    fn damped(&self, damping: f64) -> Result<Self> {
        let terms = Self::full(damping as f32, (self.dim(0)?, 1), self.device())?;
        self.scatter_add(&rising(self)?, &terms.contiguous()?, 1)
    }

    fn mask(&self, ranking: Ranking, pattern: &Pattern) -> Result<Self> {
        mask(self, ranking, pattern)?.to_dtype(DType::F32)
    }

    fn pack(&self, float: Float) -> Result<SparseMatrix> {
        SparseMatrix::from_dense(&self.to_dtype(float.into())?)
    }

    fn pack_beside(&self, levels: Rounded, float: Float) -> Result<SparseMatrix> {
        SparseMatrix::from_rounded(&levels, float.into(), self.device())
    }

    fn unpacked(packed: &SparseMatrix) -> Result<Self> {
        packed.to_dense()?.to_dtype(DType::F32)
    }
}

impl Movement {
    /// There is none between outputs of different shapes.
    pub fn between(before: &Tensor, after: &Tensor) -> Result<Option<Self>> {
        if before.shape() != after.shape() || before.elem_count() == 0 {
            return Ok(None);
        }
        let is_float = before.dtype().is_float();
        let width = if is_float { before.dims().last().copied().unwrap_or(1) } else { 1 };
        let (rows, step) = (before.elem_count() / width, (1usize << 20).div_ceil(width));
        let all = [before.reshape((rows, width))?, after.reshape((rows, width))?];
        let mut tally = Tally::default();
        for first in (0..rows).step_by(step) {
            let listed = |tensor: &Tensor| {
                let part = tensor.narrow(0, first, step.min(rows - first))?.force_contiguous()?;
                part.to_device(&Device::Cpu)?.to_dtype(DType::F64)?.flatten_all()?.to_vec1::<f64>()
            };
            for (old, new) in listed(&all[0])?.chunks(width).zip(listed(&all[1])?.chunks(width)) {
                tally.add_row(old, new, is_float);
            }
        }
        Ok(Some(tally.movement()))
    }
}
