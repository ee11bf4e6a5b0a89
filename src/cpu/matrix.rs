//! A packed matrix.

use super::exact::Exact;
use super::panels::GemmArgs;
use super::simd::InstructionSet;
use super::threads::Shared;
use crate::error::{Result, reserved};
use crate::format::{Csr, Host};

/// Longer inputs go through in pieces, which bounds the scratch space.
const MOST_TOKENS: usize = 512;

pub struct Matrix {
    dims: (usize, usize),
    packed: Exact,
}

impl Matrix {
    pub fn new(host: Host) -> Self {
        Self { dims: host.dims(), packed: Exact::new(host) }
    }

    pub fn size_in_bytes(&self) -> usize {
        self.packed.size_in_bytes()
    }

    pub fn to_csr(&self) -> Csr {
        self.packed.to_csr(self.dims)
    }

    /// Whether `multiply` takes `[cols][tokens]` to `[rows][tokens]`, and not the transposes.
    pub fn takes_columns(&self) -> bool {
        self.packed.takes_columns()
    }

    /// `[tokens][cols]` to `[tokens][rows]`, unless it `takes_columns`. No size is zero.
    pub fn multiply(&self, x: &[f32], bias: Option<&[f32]>) -> Result<Vec<f32>> {
        let (rows, cols) = self.dims;
        let tokens = x.len() / cols;
        assert!(x.len() == tokens * cols && bias.is_none_or(|bias| bias.len() == rows));
        if let Some(result) = self.packed.multiply_columns(x, tokens, bias) {
            return result;
        }
        let mut result = reserved::<f32>(tokens.saturating_mul(rows))?;
        let piece = tokens.div_ceil(tokens.div_ceil(MOST_TOKENS)).next_multiple_of(64);
        for (index, x) in x.chunks(piece * cols).enumerate() {
            let y = Shared::new(result.as_mut_ptr().wrapping_add(index * piece * rows));
            let (set, tokens) = (InstructionSet::current(), x.len() / cols);
            let args = GemmArgs { set, x, tokens, rows, cols, bias, y };
            self.packed.multiply(&args);
        }
        // SAFETY: every kernel stores each row of each of its tokens.
        unsafe { result.set_len(tokens * rows) };
        Ok(result)
    }
}
