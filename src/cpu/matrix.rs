//! A packed matrix, of exact values or quantised ones.

use super::exact::Exact;
use super::panels::GemmArgs;
use super::quantized::Quantized;
use super::select::{Rule, mask};
use super::simd::InstructionSet;
use super::threads::Shared;
use super::widened::Widened;
use crate::error::{Result, reserved};
use crate::format::{Csr, Host, Order, Rounded};
use crate::precision::Bits;

/// Longer inputs go through in pieces, which bounds the scratch space.
const MOST_TOKENS: usize = 512;

enum Packed {
    Exact(Exact),
    Quantized(Quantized),
    Widened(Box<Widened>),
}

pub struct Matrix {
    dims: (usize, usize),
    packed: Packed,
}

impl Matrix {
    pub fn new(host: Host) -> Self {
        Self { dims: host.dims(), packed: Packed::Exact(Exact::new(host)) }
    }

    pub fn quantized(matrix: &Rounded, order: Order) -> Self {
        let packed = match matrix.bits() {
            Bits::Fp8 => Packed::Widened(Widened::new(matrix).into()),
            _ => Packed::Quantized(Quantized::new(matrix, order)),
        };
        Self { dims: matrix.dims(), packed }
    }

    pub fn size_in_bytes(&self) -> usize {
        match &self.packed {
            Packed::Exact(matrix) => matrix.size_in_bytes(),
            Packed::Quantized(matrix) => matrix.size_in_bytes(),
            Packed::Widened(matrix) => matrix.size_in_bytes(),
        }
    }

    pub fn to_csr(&self) -> Result<Csr> {
        Ok(match &self.packed {
            Packed::Exact(matrix) => matrix.to_csr(self.dims),
            Packed::Quantized(matrix) => matrix.to_rounded(self.dims)?.to_host().into_csr(),
            Packed::Widened(matrix) => matrix.to_rounded(self.dims)?.to_host().into_csr(),
        })
    }

    /// Its levels, if it is quantised.
    pub fn to_rounded(&self) -> Result<Option<Rounded>> {
        match &self.packed {
            Packed::Exact(_) => Ok(None),
            Packed::Quantized(matrix) => matrix.to_rounded(self.dims).map(Some),
            Packed::Widened(matrix) => matrix.to_rounded(self.dims).map(Some),
        }
    }

    /// A quantised matrix in memory of its own.
    pub fn copied(&self) -> Option<Self> {
        let Packed::Quantized(matrix) = &self.packed else { return None };
        Some(Self { dims: self.dims, packed: Packed::Quantized(matrix.clone()) })
    }

    /// The rows at some ids, if it is dense and quantised.
    pub fn look_up(&self, ids: &[u32]) -> Option<Vec<f32>> {
        let Packed::Quantized(matrix) = &self.packed else { return None };
        matrix.look_up(ids, self.dims.1)
    }

    /// Whether `multiply` takes `[cols][tokens]` to `[rows][tokens]`, and not the transposes.
    pub fn takes_columns(&self) -> bool {
        match &self.packed {
            Packed::Exact(matrix) => matrix.takes_columns(),
            Packed::Widened(matrix) => matrix.levels.takes_columns(),
            Packed::Quantized(_) => false,
        }
    }

    /// `[tokens][cols]` to `[tokens][rows]`, unless it `takes_columns`. No size is zero.
    pub fn multiply(&self, x: &[f32], bias: Option<&[f32]>) -> Result<Vec<f32>> {
        self.multiply_above(x, bias, 0.0)
    }

    /// The same, with zeros for the inputs that a rule leaves out. With a rule, the matrix lies by input.
    pub fn multiply_by(
        &self,
        rule: Option<Rule>,
        x: &[f32],
        bias: Option<&[f32]>,
    ) -> Result<Vec<f32>> {
        let Some(rule) = rule else { return self.multiply(x, bias) };
        match rule.threshold() {
            Some(threshold) if !x.chunks(self.dims.1).any(|token| rule.spares(token)) => {
                self.multiply_above(x, bias, threshold)
            }
            _ => self.multiply(&mask(x, self.dims.1, rule, x), bias),
        }
    }

    /// Multiplies `factors` by the product. A matrix that lies by output need not read the rows of those that are zero.
    pub fn scale_by_product(
        &self,
        rule: Option<Rule>,
        x: &[f32],
        factors: &mut [f32],
    ) -> Result<()> {
        assert_eq!(x.len() * self.dims.0, factors.len() * self.dims.1);
        if !matches!(&self.packed, Packed::Quantized(matrix) if matrix.scales_by_rows(x, self.dims, factors))
        {
            let products = self.multiply_by(rule, x, None)?;
            factors.iter_mut().zip(products).for_each(|(factor, product)| *factor *= product);
        }
        Ok(())
    }

    /// A matrix that lies by input skips the inputs of no more than a magnitude.
    pub(super) fn multiply_above(
        &self,
        x: &[f32],
        bias: Option<&[f32]>,
        threshold: f32,
    ) -> Result<Vec<f32>> {
        let (rows, cols) = self.dims;
        let tokens = x.len() / cols;
        assert!(x.len() == tokens * cols && bias.is_none_or(|bias| bias.len() == rows));
        let exactly = |matrix: &Exact, x: &[f32], bias| {
            let by_rows = || self.in_pieces(x, bias, |args| matrix.multiply(args));
            matrix.multiply_columns(x, tokens, bias).unwrap_or_else(by_rows)
        };
        match &self.packed {
            Packed::Exact(matrix) => exactly(matrix, x, bias),
            Packed::Quantized(matrix) => {
                self.in_pieces(x, bias, |args| matrix.multiply(args, threshold.abs()))
            }
            Packed::Widened(matrix) => {
                let mut sums = exactly(&matrix.levels, &matrix.scaled_inputs(x), None)?;
                matrix.finish(&mut sums, bias);
                Ok(sums)
            }
        }
    }

    fn in_pieces(
        &self,
        x: &[f32],
        bias: Option<&[f32]>,
        kernel: impl Fn(&GemmArgs),
    ) -> Result<Vec<f32>> {
        let ((rows, cols), tokens) = (self.dims, x.len() / self.dims.1);
        let mut result = reserved::<f32>(tokens.saturating_mul(rows))?;
        let piece = tokens.div_ceil(tokens.div_ceil(MOST_TOKENS)).next_multiple_of(64);
        for (index, x) in x.chunks(piece * cols).enumerate() {
            let y = Shared::new(result.as_mut_ptr().wrapping_add(index * piece * rows));
            let (set, tokens) = (InstructionSet::current(), x.len() / cols);
            kernel(&GemmArgs { set, x, tokens, rows, cols, bias, y });
        }
        // SAFETY: every kernel stores each row of each of its tokens.
        unsafe { result.set_len(tokens * rows) };
        Ok(result)
    }
}
