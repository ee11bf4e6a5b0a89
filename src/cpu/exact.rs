//! A packed matrix of exact values, with the table that picks its structure and its kernel.

use super::csr::Places;
use super::panels::{COLUMN_BLOCK, GemmArgs};
use super::simd::LANES;
use super::slabs::{Bitmap, Listed, Survey};
use super::steps::Steps;
use super::{Filled, broadcast, skipping};
use crate::element::{Element, Float};
use crate::error::Result;
use crate::format::{Csr, Host, is_hypersparse};
use half::{bf16, f16};

/// Up to this density, steps take no more bytes than a bitmap of 16-bit values, give or take 6%.
const STEPS_DENSITY: f64 = 0.15;

enum Structure {
    Bitmap(Bitmap),
    Listed(Listed),
    Steps(Steps<1>),
    Fours(Steps<4>),
    Csr(Places),
}

impl Structure {
    /// The smallest for values of this type, and the values in its order.
    fn new<T: Element>(host: Host) -> (Self, Vec<T>) {
        fn with<S, T>(kind: fn(S) -> Structure, packed: (S, Vec<T>)) -> (Structure, Vec<T>) {
            (kind(packed.0), packed.1)
        }
        let ((rows, cols), nnz, size) = (host.dims(), host.values().len(), size_of::<T>());
        if is_hypersparse((rows, cols), nnz) {
            let (starts, columns, values) = host.into_csr().into_parts();
            let mut values = Vec::from_iter(values.into_iter().map(T::narrow));
            values.shrink_to_fit();
            return (Self::Csr(Places::new(cols, starts, columns)), values);
        }
        let survey = Survey::new(&host);
        let bitmap_bytes = nnz * size + 2 * survey.masks.len();
        let listed_bytes = survey.occupied(LANES) * (LANES * size + 2);
        let dense_bytes = rows.next_multiple_of(LANES) * cols * size;
        let fours_bytes = survey.occupied(4) * (4 * size + 1);
        let is_sparse = nnz as f64 <= STEPS_DENSITY * (rows * cols) as f64;
        let single_bytes = if is_sparse { nnz * (size + 1) } else { bitmap_bytes };
        if listed_bytes.min(dense_bytes) <= single_bytes.min(fours_bytes) {
            with(Self::Listed, Listed::new(&host, &survey, dense_bytes <= listed_bytes))
        } else if fours_bytes <= single_bytes {
            with(Self::Fours, Steps::new(&host))
        } else if is_sparse {
            with(Self::Steps, Steps::new(&host))
        } else {
            with(Self::Bitmap, Bitmap::new(&host, survey))
        }
    }

    fn size_in_bytes(&self) -> usize {
        match self {
            Self::Bitmap(structure) => structure.size_in_bytes(),
            Self::Listed(structure) => structure.size_in_bytes(),
            Self::Steps(structure) => structure.size_in_bytes(),
            Self::Fours(structure) => structure.size_in_bytes(),
            Self::Csr(structure) => structure.size_in_bytes(),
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

enum Values {
    F32(Vec<f32>),
    F16(Vec<f16>),
    BF16(Vec<bf16>),
}

macro_rules! with_values {
    ($matrix:expr, $values:ident => $body:expr) => {
        match &$matrix.values {
            Values::F32($values) => $body,
            Values::F16($values) => $body,
            Values::BF16($values) => $body,
        }
    };
}

pub struct Exact {
    structure: Structure,
    values: Values,
}

impl Exact {
    /// Holds the values in the narrowest type that loses nothing. Inputs and sums are f32 for all,
    /// so a model that was saved in 16 bits and loaded as f32 reads half the bytes, to the same result.
    pub fn new(host: Host) -> Self {
        fn pack<T: Element>(host: Host, kind: fn(Vec<T>) -> Values) -> Exact {
            let (structure, values) = Structure::new(host);
            Exact { structure, values: kind(values) }
        }
        match Float::narrowest(host.values()) {
            Float::BF16 => pack(host, Values::BF16),
            Float::F16 => pack(host, Values::F16),
            Float::F32 => pack(host, Values::F32),
        }
    }

    pub fn size_in_bytes(&self) -> usize {
        self.structure.size_in_bytes() + with_values!(self, values => size_of_val(&values[..]))
    }

    pub fn to_csr(&self, dims: (usize, usize)) -> Csr {
        with_values!(self, values => match &self.structure {
            Structure::Bitmap(structure) => Filled { structure, values }.to_csr(dims),
            Structure::Listed(structure) => Filled { structure, values }.to_csr(dims),
            Structure::Steps(structure) => Filled { structure, values }.to_csr(dims),
            Structure::Fours(structure) => Filled { structure, values }.to_csr(dims),
            Structure::Csr(places) => {
                let ((starts, columns), values) = (places.arrays(), values.iter().map(|v| v.widen()));
                Csr::from_places(dims.1, starts.into(), columns.into(), values.collect())
            }
        })
    }

    pub fn takes_columns(&self) -> bool {
        matches!(self.structure, Structure::Csr(_))
    }

    /// `[cols][tokens]` to `[rows][tokens]`, if it takes columns.
    pub fn multiply_columns(
        &self,
        x: &[f32],
        tokens: usize,
        bias: Option<&[f32]>,
    ) -> Option<Result<Vec<f32>>> {
        let Structure::Csr(places) = &self.structure else { return None };
        Some(with_values!(self, values => places.multiply(values, x, tokens, bias)))
    }

    pub fn multiply(&self, args: &GemmArgs) {
        with_values!(self, values => match &self.structure {
            Structure::Bitmap(structure) if skipping_wins(structure.nnz(), args) => {
                skipping::multiply(&Filled { structure, values }, args)
            }
            Structure::Bitmap(structure) => broadcast::multiply(&Filled { structure, values }, args),
            Structure::Listed(structure) => broadcast::multiply(&Filled { structure, values }, args),
            Structure::Steps(structure) => Filled { structure, values }.multiply(args),
            Structure::Fours(structure) => Filled { structure, values }.multiply(args),
            Structure::Csr(_) => unreachable!("compressed rows take their tokens as columns"),
        })
    }
}
