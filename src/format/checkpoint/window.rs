//! Reads some rows and columns of a stored matrix, and no values beside them.

use super::raw::{Raw, Tensors};
use crate::error::{Result, ensure};
use crate::format::Mask;
use std::ops::Range;

/// It lies inside its matrix.
#[derive(Debug, Clone)]
pub struct Window {
    pub rows: Range<usize>,
    pub cols: Range<usize>,
    /// The matrix's own rows and columns.
    pub whole: (usize, usize),
}

impl Window {
    pub fn all(whole: (usize, usize)) -> Self {
        Self { rows: 0..whole.0, cols: 0..whole.1, whole }
    }

    pub fn dims(&self) -> (usize, usize) {
        (self.rows.len(), self.cols.len())
    }

    /// The same rows of a matrix that has one column for every `group` of this one's.
    pub fn in_groups(&self, group: usize) -> Self {
        let cols = self.cols.start / group..self.cols.end.div_ceil(group);
        Self { rows: self.rows.clone(), cols, whole: (self.whole.0, self.whole.1.div_ceil(group)) }
    }

    /// Refuses a window that cuts a group of columns. A whole row is no group.
    pub fn check_groups(&self, group: usize, kind: &str) -> Result<()> {
        let (Range { start, end }, cols) = (&self.cols, self.whole.1);
        ensure!(
            group >= cols || start % group == 0 && (end % group == 0 || *end == cols),
            "a part with inputs {start} to {end}: expected one that cuts no {kind} of {group} inputs"
        );
        Ok(())
    }

    /// Where each of its rows lies among the matrix's elements.
    pub fn spans(&self) -> Vec<Range<usize>> {
        let start = |row: usize| row * self.whole.1 + self.cols.start;
        // A file may claim any number of empty rows.
        let rows = if self.cols.is_empty() { 0..0 } else { self.rows.clone() };
        rows.map(|row| start(row)..start(row) + self.cols.len()).collect()
    }

    /// Its part of a mask, and where each of its rows lies among that mask's entries.
    pub fn of_mask(&self, mask: &Mask) -> Result<(Mask, Vec<Range<usize>>)> {
        let (part, left) = (
            mask.window(self.rows.clone(), self.cols.clone())?,
            mask.window(self.rows.clone(), 0..self.cols.start)?,
        );
        let count =
            |mask: &Mask, row: usize| (mask.starts()[row + 1] - mask.starts()[row]) as usize;
        let span = |(own, row): (usize, usize)| {
            let start = mask.starts()[row] as usize + count(&left, own);
            start..start + count(&part, own)
        };
        let spans = self.rows.clone().enumerate().map(span).collect();
        Ok((part, spans))
    }

    /// Its part of the tensor `name`, which is the matrix.
    pub fn read(&self, source: &dyn Tensors, name: &str) -> Result<Raw> {
        let (shape, (rows, cols)) = (source.header(name)?.1, self.whole);
        ensure!(shape == [rows, cols], "{name:?} has shape {shape:?}: expected [{rows}, {cols}]");
        let raw = source.read_spans(name, &self.spans())?;
        Ok(Raw { shape: vec![self.rows.len(), self.cols.len()], ..raw })
    }
}
