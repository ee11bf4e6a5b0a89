//! A packed matrix, with the table that picks its layout and its kernel.

use super::csr::Places;
use super::panels::{COLUMN_BLOCK, GemmArgs};
use super::simd::{InstructionSet, LANES};
use super::slabs::{Bitmap, Listed, Slabs, Survey};
use super::steps::Steps;
use super::threads::Shared;
use super::{broadcast, skipping};
use crate::element::{Element, Float};
use crate::error::{Result, reserved};
use crate::format::{Csr, Host, is_hypersparse};
use half::{bf16, f16};

/// Up to this density, steps take no more bytes than a bitmap of 16-bit values, give or take 6%.
const STEPS_DENSITY: f64 = 0.15;
/// Longer inputs go through in pieces, which bounds the scratch space.
const MOST_TOKENS: usize = 512;

enum Layout<T> {
    Bitmap(Bitmap<T>),
    Listed(Listed<T>),
    Steps(Steps<T, 1>),
    Fours(Steps<T, 4>),
    Csr(Places, Vec<T>),
}

impl<T: Element> Layout<T> {
    fn new(host: Host) -> Self {
        let ((rows, cols), nnz, size) = (host.dims(), host.values().len(), size_of::<T>());
        if is_hypersparse((rows, cols), nnz) {
            let (starts, columns, values) = host.into_csr().into_parts();
            let values = values.iter().map(|&value| T::narrow(value)).collect();
            return Self::Csr(Places::new(cols, starts, columns), values);
        }
        let survey = Survey::new(&host);
        let bitmap_bytes = nnz * size + 2 * survey.masks.len();
        let listed_bytes = survey.occupied(LANES) * (LANES * size + 2);
        let dense_bytes = rows.next_multiple_of(LANES) * cols * size;
        let fours_bytes = survey.occupied(4) * (4 * size + 1);
        let is_sparse = nnz as f64 <= STEPS_DENSITY * (rows * cols) as f64;
        let single_bytes = if is_sparse { nnz * (size + 1) } else { bitmap_bytes };
        if listed_bytes.min(dense_bytes) <= single_bytes.min(fours_bytes) {
            Self::Listed(Listed::new(&host, &survey, dense_bytes <= listed_bytes))
        } else if fours_bytes <= single_bytes {
            Self::Fours(Steps::new(&host))
        } else if is_sparse {
            Self::Steps(Steps::new(&host))
        } else {
            Self::Bitmap(Bitmap::new(&host, survey))
        }
    }

    fn multiply(&self, args: &GemmArgs) {
        match self {
            Self::Bitmap(matrix) if skipping_wins(matrix.nnz(), args) => {
                skipping::multiply(matrix, args)
            }
            Self::Bitmap(matrix) => broadcast::multiply(matrix, args),
            Self::Listed(matrix) => broadcast::multiply(matrix, args),
            Self::Steps(matrix) => matrix.multiply(args),
            Self::Fours(matrix) => matrix.multiply(args),
            Self::Csr(..) => unreachable!("compressed rows take their tokens as columns"),
        }
    }

    fn size_in_bytes(&self) -> usize {
        match self {
            Self::Bitmap(matrix) => matrix.size_in_bytes(),
            Self::Listed(matrix) => matrix.size_in_bytes(),
            Self::Steps(matrix) => matrix.size_in_bytes(),
            Self::Fours(matrix) => matrix.size_in_bytes(),
            Self::Csr(places, values) => places.size_in_bytes() + size_of_val(&values[..]),
        }
    }

    fn to_csr(&self, dims: (usize, usize)) -> Csr {
        match self {
            Self::Bitmap(matrix) => matrix.to_csr(dims),
            Self::Listed(matrix) => matrix.to_csr(dims),
            Self::Steps(matrix) => matrix.to_csr(dims),
            Self::Fours(matrix) => matrix.to_csr(dims),
            Self::Csr(places, values) => {
                let (starts, columns) = places.arrays();
                Csr::from_places(
                    dims.1,
                    starts,
                    columns,
                    values.iter().map(|v| v.widen()).collect(),
                )
            }
        }
    }
}

/// Compares the cycles for one tile of 16 x 64 weights, as measured on Zen 4 and Zen 5.
fn skipping_wins(nnz: usize, &GemmArgs { set, tokens, rows, cols, .. }: &GemmArgs) -> bool {
    let in_tile = nnz / (rows.div_ceil(LANES) * cols.div_ceil(COLUMN_BLOCK));
    let broadcast = 64 * (tokens + 2 * tokens.div_ceil(broadcast::widest_panel(set.registers())));
    let passes = tokens.div_ceil(skipping::widest_panel(set.registers()));
    650 * passes + in_tile * (tokens.div_ceil(LANES) + passes / 2).max(3 * passes) < broadcast
}

enum Packed {
    F32(Layout<f32>),
    F16(Layout<f16>),
    BF16(Layout<bf16>),
}

macro_rules! with_layout {
    ($matrix:expr, $layout:ident => $body:expr) => {
        match &$matrix.packed {
            Packed::F32($layout) => $body,
            Packed::F16($layout) => $body,
            Packed::BF16($layout) => $body,
        }
    };
}

pub struct Matrix {
    dims: (usize, usize),
    packed: Packed,
}

impl Matrix {
    /// Holds the values in the narrowest type that loses nothing. Inputs and sums are f32 for all,
    /// so a model that was saved in 16 bits and loaded as f32 reads half the bytes, to the same result.
    pub fn new(host: Host) -> Self {
        let dims = host.dims();
        let packed = match Float::narrowest(host.values()) {
            Float::BF16 => Packed::BF16(Layout::new(host)),
            Float::F16 => Packed::F16(Layout::new(host)),
            Float::F32 => Packed::F32(Layout::new(host)),
        };
        Self { dims, packed }
    }

    pub fn size_in_bytes(&self) -> usize {
        with_layout!(self, layout => layout.size_in_bytes())
    }

    pub fn to_csr(&self) -> Csr {
        with_layout!(self, layout => layout.to_csr(self.dims))
    }

    /// Whether `multiply` takes `[cols][tokens]` to `[rows][tokens]`, and not the transposes.
    pub fn takes_columns(&self) -> bool {
        with_layout!(self, layout => matches!(layout, Layout::Csr(..)))
    }

    /// `[tokens][cols]` to `[tokens][rows]`, unless it `takes_columns`. No size is zero.
    pub fn multiply(&self, x: &[f32], bias: Option<&[f32]>) -> Result<Vec<f32>> {
        let (rows, cols) = self.dims;
        let tokens = x.len() / cols;
        assert!(x.len() == tokens * cols && bias.is_none_or(|bias| bias.len() == rows));
        with_layout!(self, layout => if let Layout::Csr(places, values) = layout {
            return places.multiply(values, x, tokens, bias);
        });
        let mut result = reserved::<f32>(tokens.saturating_mul(rows))?;
        let piece = tokens.div_ceil(tokens.div_ceil(MOST_TOKENS)).next_multiple_of(64);
        for (index, x) in x.chunks(piece * cols).enumerate() {
            let y = Shared::new(result.as_mut_ptr().wrapping_add(index * piece * rows));
            let (set, tokens) = (InstructionSet::current(), x.len() / cols);
            let args = GemmArgs { set, x, tokens, rows, cols, bias, y };
            with_layout!(self, layout => layout.multiply(&args));
        }
        // SAFETY: every kernel stores each row of each of its tokens.
        unsafe { result.set_len(tokens * rows) };
        Ok(result)
    }
}
