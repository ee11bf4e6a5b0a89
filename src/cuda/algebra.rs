//! Compressed rows with their values, and the launches of `kernels/csr_algebra.cu`. Entries stay on the device. The
//! host sees a few words for each row, from which it cuts the work into tasks.

use super::csr::Places;
use super::gpu::{Argument, Gpu, Grid, Source, shared_layout, source};
use super::memory::{Buffer, Values};
use super::sort::{Pairs, running_sums};
use crate::element::Float;
use crate::error::{Error, fail};
use crate::format::{Csr, check_dims, check_entries, check_product, transpose_places};
use candle_core::{CudaDevice, CudaStorage, Result};
use std::ops::Range;
use std::sync::Arc;

pub static KERNELS: Source = source!("csr_algebra");
/// A product takes rows of so many terms at a time, which bounds its scratch to some 500 MB.
const MOST_TERMS: usize = 1 << 24;

#[repr(C)]
struct Taken {
    first_row: u32,
    first_entry: u32,
    entries: u32,
    terms: u32,
    column_bits: u32,
}
shared_layout!(Taken, 20, first_row: 0, first_entry: 4, entries: 8, terms: 12, column_bits: 16);

/// # Safety
/// As for `Gpu::launch`, with a thread for each item.
unsafe fn each_item(
    gpu: &Gpu,
    name: impl Into<String>,
    items: usize,
    arguments: &[&dyn Argument],
) -> Result<()> {
    // SAFETY: the caller's.
    unsafe { gpu.launch(&KERNELS, name, Grid::threads(items), arguments) }
}

/// Of an index below a size.
fn bits_for(size: usize) -> u32 {
    size.next_power_of_two().ilog2()
}

impl Places {
    /// With the place here of each of its entries.
    pub fn transposed(&self, gpu: &Gpu) -> Result<(Self, Buffer)> {
        let ((rows, cols), nnz) = (self.dims, self.nnz);
        let (pairs, starts, columns) =
            (Pairs::new(gpu, nnz)?, gpu.buffer(4 * (cols + 1))?, gpu.buffer(4 * nnz)?);
        // SAFETY: each buffer was just sized, and the payloads are entries.
        let order = unsafe {
            each_item(
                gpu,
                "key_by_column",
                nnz,
                &[&self.view(), &pairs.keys.at, &pairs.payloads.at],
            )?;
            let pairs = pairs.sorted(gpu, bits_for(cols))?;
            each_item(
                gpu,
                "find_starts",
                cols + 1,
                &[&pairs.keys.at, &(nnz as u32), &0u32, &0u64, &(cols as u32), &starts.at],
            )?;
            each_item(gpu, "find_rows", nnz, &[&self.view(), &pairs.payloads.at, &columns.at])?;
            pairs.payloads
        };
        Ok((Self::new(gpu, rows, &gpu.download(&starts, cols + 1)?, columns)?, order))
    }

    /// The row of each entry.
    pub fn row_ids(&self, gpu: &Gpu) -> Result<CudaStorage> {
        let ids = gpu.output_of::<u32>(self.nnz)?;
        // SAFETY: each entry has its id.
        unsafe { each_item(gpu, "find_rows", self.nnz, &[&self.view(), &0u64, &ids.at]) }?;
        gpu.finish(ids)
    }
}

#[derive(Clone)]
pub struct Rows {
    pub(super) device: CudaDevice,
    pub(super) places: Arc<Places>,
    pub(super) values: Arc<Buffer>,
    pub(super) float: Float,
}

/// Some rows of a product.
struct Piece {
    starts: Vec<u32>,
    columns: Buffer,
    values: Buffer,
}

impl Rows {
    pub(super) fn new(gpu: &Gpu, places: Places, values: Buffer, float: Float) -> Self {
        Self { device: gpu.device.clone(), places: places.into(), values: values.into(), float }
    }

    pub fn upload(device: &CudaDevice, host: &Csr, float: Float) -> Result<Self> {
        let gpu = Gpu::new(device)?;
        let values = gpu.upload_values(host.values(), float)?;
        Ok(Self::new(
            &gpu,
            Places::upload(&gpu, host.dims().1, host.starts(), host.columns())?,
            values,
            float,
        ))
    }

    pub fn download(&self) -> Result<Csr> {
        let gpu = Gpu::new(&self.device)?;
        let (starts, columns) = self.places.arrays(&gpu)?;
        let values = gpu.download_values(&self.values, self.places.nnz, self.float)?;
        Ok(Csr::from_places(self.places.dims.1, starts, columns, values))
    }

    pub(super) fn values(&self) -> Values {
        Values { at: self.values.at, float: self.float }
    }

    /// A copy of the values.
    pub fn to_storage(&self) -> Result<CudaStorage> {
        let gpu = Gpu::new(&self.device)?;
        let copy = gpu.output(self.float, self.places.nnz)?;
        // SAFETY: both hold a value for each entry.
        unsafe { gpu.copy_bytes(self.values.at, copy.at, self.places.nnz * self.float.bytes()) }?;
        gpu.finish(copy)
    }

    pub fn transposed(&self) -> Result<Self> {
        let (gpu, nnz) = (Gpu::new(&self.device)?, self.places.nnz);
        let ((places, order), values) =
            (self.places.transposed(&gpu)?, gpu.buffer(nnz * self.float.bytes())?);
        // SAFETY: the order has each entry once.
        unsafe {
            each_item(
                &gpu,
                format!("reorder_{}", self.float.name()),
                nnz,
                &[&self.values.at, &order.at, &(nnz as u32), &values.at],
            )
        }?;
        Ok(Self::new(&gpu, places, values, self.float))
    }

    /// A matrix of ones at some places, which picks or adds up another's rows or columns.
    fn ones(&self, cols: usize, starts: Vec<u32>, columns: Vec<u32>) -> Result<Self> {
        let ones = vec![1.0; columns.len()];
        Self::upload(&self.device, &Csr::from_places(cols, starts, columns, ones), self.float)
    }

    /// The rows or columns at some ids, which lie inside the matrix, in a type. Values that are zero in that are dropped.
    pub fn select(&self, ids: Vec<u32>, dim: usize, float: Float) -> Result<Self> {
        let ((rows, cols), count) = (self.places.dims, ids.len());
        check_dims((count, count))?;
        let starts = Vec::from_iter(0..=count as u32);
        if dim == 0 {
            return self.ones(rows, starts, ids)?.product(self, float);
        }
        let (starts, columns, _) = transpose_places(cols, &starts, &ids, std::iter::repeat(()))?;
        self.product(&self.ones(count, starts, columns)?, float)
    }

    /// Values that are zero in the type are dropped.
    pub fn rounded(&self, float: Float) -> Result<Self> {
        self.select((0..self.places.dims.0 as u32).collect(), 0, float)
    }

    /// With a matrix of the same size and type.
    pub fn add(&self, other: &Self) -> Result<Self> {
        assert!(self.places.dims == other.places.dims && self.float == other.float);
        let (gpu, (rows, cols), nnz) =
            (Gpu::new(&self.device)?, self.places.dims, [self.places.nnz, other.places.nnz]);
        check_entries(nnz[0] + nnz[1])?;
        let mut starts = self.places.starts(&gpu)?;
        starts.extend(other.places.starts(&gpu)?[1..].iter().map(|start| start + nnz[0] as u32));
        let columns =
            gpu.joined(&[(&self.places.columns, 4 * nnz[0]), (&other.places.columns, 4 * nnz[1])])?;
        let size = self.float.bytes();
        let values =
            gpu.joined(&[(&self.values, size * nnz[0]), (&other.values, size * nnz[1])])?;
        let stacked =
            Self::new(&gpu, Places::new(&gpu, cols, &starts, columns)?, values, self.float);
        let (rows, pairs) = (rows as u32, 2 * rows);
        let picks = (0..rows).flat_map(|row| [row, rows + row]).collect();
        self.ones(pairs, (0..=rows).map(|row| 2 * row).collect(), picks)?
            .product(&stacked, self.float)
    }

    /// With a matrix of the same type and the right height. Terms add up in their order, so results repeat.
    pub fn product(&self, other: &Self, float: Float) -> Result<Self> {
        assert!(self.places.dims.1 == other.places.dims.0 && self.float == other.float);
        let (gpu, dims @ (rows, cols)) =
            (Gpu::new(&self.device)?, (self.places.dims.0, other.places.dims.1));
        // The host waits for each piece, after which the next would map its scratch anew.
        let _retention = super::pool::Retention::new(&self.device)?;
        let sizes = gpu.zeroed(8 * rows)?;
        // SAFETY: each row has its two sizes.
        unsafe {
            each_item(
                &gpu,
                "measure_rows",
                self.places.nnz,
                &[&self.places.view(), &other.places.view(), &sizes.at],
            )
        }?;
        let (sizes, own_starts) =
            (gpu.download::<[u32; 2]>(&sizes, rows)?, self.places.starts(&gpu)?);
        let mut least: usize = sizes.iter().map(|size| size[1] as usize).sum();
        let no_room = |least: usize| {
            move |cause| {
                Error::new(format!(
                    "a product of {rows} x {cols} with at least {least} entries: {cause}"
                ))
            }
        };
        let (mut starts, mut pieces) = (vec![0], Vec::new());
        while starts.len() <= rows {
            check_product(dims, least)?;
            let (first, mut end, mut terms) =
                (starts.len() - 1, starts.len(), sizes[starts.len() - 1][0] as usize);
            while end < rows && terms + sizes[end][0] as usize <= MOST_TERMS {
                (terms, end) = (terms + sizes[end][0] as usize, end + 1);
            }
            let piece = self.piece(&gpu, other, (first..end, &own_starts), terms, float);
            let piece = piece.map_err(|cause| {
                if matches!(cause, candle_core::Error::Msg(_)) {
                    cause
                } else {
                    no_room(least)(cause).into()
                }
            })?;
            least = least + piece.starts[end - first] as usize
                - sizes[first..end].iter().map(|size| size[1] as usize).sum::<usize>();
            let before = starts[first];
            starts.extend(piece.starts[1..].iter().map(|start| before + start));
            pieces.push(piece);
        }
        check_product(dims, least)?;
        let joined = |part: fn(&Piece) -> &Buffer, size: usize| {
            let parts = pieces
                .iter()
                .map(|piece| (part(piece), size * piece.starts[piece.starts.len() - 1] as usize));
            gpu.joined(&Vec::from_iter(parts)).map_err(no_room(least))
        };
        let (columns, values) =
            (joined(|piece| &piece.columns, 4)?, joined(|piece| &piece.values, float.bytes())?);
        Ok(Self::new(&gpu, Places::new(&gpu, cols, &starts, columns)?, values, float))
    }

    /// Some rows of the product, which have so many terms.
    fn piece(
        &self,
        gpu: &Gpu,
        other: &Self,
        (rows, starts): (Range<usize>, &[u32]),
        terms: usize,
        float: Float,
    ) -> Result<Piece> {
        let (a, b, starts) =
            (self.places.view(), other.places.view(), &starts[rows.start..=rows.end]);
        let (entries, column_bits) =
            ((starts[rows.len()] - starts[0]) as usize, bits_for(other.places.dims.1));
        let taken = Taken {
            first_row: rows.start as u32,
            first_entry: starts[0],
            entries: entries as u32,
            terms: terms as u32,
            column_bits,
        };
        let is_sorted = starts.windows(2).all(|row| row[1] - row[0] <= 1);
        let (offsets, pairs) = (gpu.buffer(4 * entries)?, Pairs::new(gpu, terms)?);
        let (sums, slots) =
            (gpu.buffer(float.bytes() * (terms + 1))?, gpu.buffer(4 * (terms + 1))?);
        let (too_large, new_starts) = (gpu.zeroed(4)?, gpu.buffer(4 * (rows.len() + 1))?);
        // SAFETY: the entries of the rows have `terms` in all, and each buffer was sized for its items.
        unsafe {
            each_item(gpu, "count_terms", entries, &[&a, &b, &taken, &offsets.at])?;
            running_sums(gpu, &offsets, entries)?;
            each_item(
                gpu,
                format!("list_terms_{}", self.float.name()),
                terms,
                &[
                    &a,
                    &self.values.at,
                    &b,
                    &other.values.at,
                    &taken,
                    &offsets.at,
                    &pairs.keys.at,
                    &pairs.payloads.at,
                ],
            )?;
            let pairs = pairs
                .sorted(gpu, if is_sorted { 0 } else { bits_for(rows.len()) + column_bits })?;
            each_item(
                gpu,
                format!("add_terms_{}", float.name()),
                terms + 1,
                &[
                    &pairs.keys.at,
                    &pairs.payloads.at,
                    &taken.terms,
                    &sums.at,
                    &slots.at,
                    &too_large.at,
                ],
            )?;
            running_sums(gpu, &slots, terms + 1)?;
            each_item(
                gpu,
                "find_starts",
                rows.len() + 1,
                &[
                    &pairs.keys.at,
                    &taken.terms,
                    &column_bits,
                    &slots.at,
                    &(rows.len() as u32),
                    &new_starts.at,
                ],
            )?;
            let (starts, value) = (
                gpu.download::<u32>(&new_starts, rows.len() + 1)?,
                gpu.download::<f32>(&too_large, 1)?[0],
            );
            if value != 0.0 {
                fail!("the value {value} is too large for {}", float.name());
            }
            let count = starts[rows.len()] as usize;
            let (columns, values) = (gpu.buffer(4 * count)?, gpu.buffer(float.bytes() * count)?);
            each_item(
                gpu,
                format!("keep_sums_{}", float.name()),
                terms,
                &[&pairs.keys.at, &sums.at, &slots.at, &taken, &columns.at, &values.at],
            )?;
            Ok(Piece { starts, columns, values })
        }
    }
}
