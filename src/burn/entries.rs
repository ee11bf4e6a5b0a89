//! Where a layer or a structure has its entries, in the form that each backend's kernels take.

use crate::cpu::Places;
use crate::error::{Result, ensure};
use crate::format::{Csr, transpose_places, visit_bits};
use burn_cubecl::tensor::CubeTensor;
use std::sync::{Arc, OnceLock};

/// A structure's kernels give a longer row more units.
pub const LONG_ROW: usize = 1024;

/// It serves one device, for which it builds its forms when they are first needed.
#[derive(Clone)]
pub struct Entries(Arc<Inner>);

struct Inner {
    dims: (usize, usize),
    nnz: usize,
    source: Source,
    /// For the matrix, and for its transpose.
    on_cpu: [OnceLock<(Places, Vec<u32>)>; 2],
    on_gpu: [OnceLock<Indices>; 2],
}

#[derive(Clone)]
enum Source {
    /// A layer's mask. Column `c` of a row is bit `c % 32` of its word `c / 32`.
    Bits(Vec<i32>),
    Rows {
        starts: Vec<u32>,
        columns: Vec<u32>,
    },
}

/// Compressed rows, without values.
pub struct Arrays {
    pub cols: usize,
    pub starts: Vec<u32>,
    pub columns: Vec<u32>,
    /// For a transpose, where each entry has its value. Otherwise empty.
    pub order: Vec<u32>,
}

/// The arrays on a device. Each has a spare word at its end.
#[derive(Clone)]
pub struct Indices {
    pub starts: CubeTensor,
    pub columns: CubeTensor,
    pub order: CubeTensor,
    pub long_rows: CubeTensor,
    pub narrow: bool,
}

impl Indices {
    pub fn are_narrow(cols: usize) -> bool {
        cols <= 1 << 16
    }
}

impl Entries {
    /// `bits` has a row of whole words for each output.
    pub fn new(dims: (usize, usize), bits: Vec<i32>) -> Result<Self> {
        let (cols, words) = (dims.1, dims.1.div_ceil(32));
        let spills = |row: &[i32]| cols % 32 != 0 && row[words - 1] >> (cols % 32) != 0;
        ensure!(!bits.chunks(words).any(spills), "a mask with a bit set past its {cols} inputs");
        let nnz = bits.iter().map(|word| word.count_ones() as usize).sum();
        Ok(Self::from_source(dims, nnz, Source::Bits(bits)))
    }

    pub fn of(matrix: &Csr) -> Self {
        let bits = bits_of(matrix.dims(), |row| matrix.row(row).0);
        Self::new(matrix.dims(), bits).expect("the columns lie inside the matrix")
    }

    /// The arrays are those of a `format::Csr`.
    pub fn from_rows(cols: usize, starts: Vec<u32>, columns: Vec<u32>) -> Self {
        Self::from_source((starts.len() - 1, cols), columns.len(), Source::Rows { starts, columns })
    }

    fn from_source(dims: (usize, usize), nnz: usize, source: Source) -> Self {
        Self(Arc::new(Inner {
            dims,
            nnz,
            source,
            on_cpu: Default::default(),
            on_gpu: Default::default(),
        }))
    }

    /// The same, without the forms that were built for a device.
    pub fn unbuilt(&self) -> Self {
        Self::from_source(self.dims(), self.nnz(), self.0.source.clone())
    }

    /// Outputs and inputs.
    pub fn dims(&self) -> (usize, usize) {
        self.0.dims
    }

    pub fn nnz(&self) -> usize {
        self.0.nnz
    }

    /// The mask, as [`new`](Self::new) takes it.
    pub fn bits(&self) -> Vec<i32> {
        match &self.0.source {
            Source::Bits(bits) => bits.clone(),
            Source::Rows { starts, columns } => {
                bits_of(self.dims(), |row| &columns[starts[row] as usize..starts[row + 1] as usize])
            }
        }
    }

    fn rows(&self) -> (Vec<u32>, Vec<u32>) {
        let bits = match &self.0.source {
            Source::Bits(bits) => bits,
            Source::Rows { starts, columns } => return (starts.clone(), columns.clone()),
        };
        let (mut starts, mut columns) = (vec![0], Vec::with_capacity(self.nnz()));
        for row in bits.chunks(self.dims().1.div_ceil(32)) {
            let wide = |pair: &[i32]| {
                pair.iter().rev().fold(0, |wide, &word| wide << 32 | u64::from(word as u32))
            };
            visit_bits(row.chunks(2).map(wide), |column| columns.push(column as u32));
            starts.push(columns.len() as u32);
        }
        (starts, columns)
    }

    pub fn arrays(&self, is_transposed: bool) -> Arrays {
        let ((rows, cols), (starts, columns)) = (self.dims(), self.rows());
        if !is_transposed {
            return Arrays { cols, starts, columns, order: Vec::new() };
        }
        let (starts, columns, order) =
            transpose_places(cols, &starts, &columns, 0u32..).expect("memory for the transpose");
        Arrays { cols: rows, starts, columns, order }
    }

    /// With the order of its values, as in [`Arrays`].
    pub fn on_cpu(&self, is_transposed: bool) -> &(Places, Vec<u32>) {
        self.0.on_cpu[usize::from(is_transposed)].get_or_init(|| {
            let Arrays { cols, starts, columns, order } = self.arrays(is_transposed);
            (Places::new(cols, starts, columns), order)
        })
    }

    pub fn on_gpu(&self, is_transposed: bool, upload: impl FnOnce(Arrays) -> Indices) -> &Indices {
        self.0.on_gpu[usize::from(is_transposed)].get_or_init(|| upload(self.arrays(is_transposed)))
    }

    /// The bytes of the indices that a forward pass reads.
    pub fn size_in_bytes(&self, is_on_cpu: bool) -> usize {
        let narrow = !is_on_cpu && Indices::are_narrow(self.dims().1);
        4 * (self.dims().0 + 1) + self.nnz() * if narrow { 2 } else { 4 }
    }
}

fn bits_of<'a>((rows, cols): (usize, usize), columns: impl Fn(usize) -> &'a [u32]) -> Vec<i32> {
    let mut bits = vec![0; rows * cols.div_ceil(32)];
    for (row, bits) in bits.chunks_mut(cols.div_ceil(32)).enumerate() {
        columns(row).iter().for_each(|&column| bits[column as usize / 32] |= 1 << (column % 32));
    }
    bits
}

impl std::fmt::Debug for Entries {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Entries[{:?}, {} places]", self.dims(), self.nnz())
    }
}
