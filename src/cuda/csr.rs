//! Compressed sparse rows on the device, for `kernels/csr.cu`.

use super::gpu::{Argument, GRID_HEIGHT, Gpu, Grid, Source, shared_layout, source};
use super::memory::{Buffer, Output, Values};
use crate::format::Partition;
use candle_core::Result;

static KERNELS: Source = source!("csr");
/// Up to this many columns, the lanes take entries and not columns.
const NARROW: usize = 4;

#[repr(C)]
struct View {
    starts: u64,
    columns: u64,
    tasks: u64,
    task_count: u32,
}
shared_layout!(View, 32, starts: 0, columns: 8, tasks: 16, task_count: 24);

#[repr(C)]
struct SpmmParams {
    values: u64,
    x: u64,
    bias: u64,
    y: u64,
    partial: u64,
    n: u32,
}
shared_layout!(SpmmParams, 48, values: 0, x: 8, bias: 16, y: 24, partial: 32, n: 40);

/// Where a matrix has its entries. The values come with each call, so that they can be trained.
pub struct Places {
    pub dims: (usize, usize),
    pub nnz: usize,
    starts: Buffer,
    columns: Buffer,
    tasks: Buffer,
    long_rows: Buffer,
    task_count: usize,
    long_row_count: usize,
    slots: usize,
}

impl Places {
    /// The arrays are those of a `format::Csr`.
    pub fn upload(gpu: &Gpu, cols: usize, starts: &[u32], columns: &[u32]) -> Result<Self> {
        let partition = Partition::new(starts);
        Ok(Self {
            dims: (starts.len() - 1, cols),
            nnz: columns.len(),
            starts: gpu.upload(starts)?,
            columns: gpu.upload(columns)?,
            tasks: gpu.upload(&partition.tasks)?,
            long_rows: gpu.upload(&partition.long_rows)?,
            task_count: partition.tasks.len() - 1,
            long_row_count: partition.long_rows.len(),
            slots: partition.slots(),
        })
    }

    pub fn arrays(&self, gpu: &Gpu) -> Result<(Vec<u32>, Vec<u32>)> {
        Ok((gpu.download(&self.starts, self.dims.0 + 1)?, gpu.download(&self.columns, self.nnz)?))
    }

    pub fn size_in_bytes(&self) -> usize {
        [&self.starts, &self.columns, &self.tasks, &self.long_rows].map(Buffer::size).iter().sum()
    }

    fn view(&self) -> View {
        let (starts, columns, tasks) = (self.starts.at, self.columns.at, self.tasks.at);
        View { starts, columns, tasks, task_count: self.task_count as u32 }
    }

    /// A warp for each task.
    fn grid(&self, height: usize) -> Grid {
        Grid::new([self.task_count.div_ceil(4), height.min(GRID_HEIGHT)], [128, 1, 1])
    }

    /// `[rows][n]`, with `bias[row]` added unless `bias` is 0.
    ///
    /// # Safety
    /// There is a value for each entry, and x holds `[cols][n]` of their type.
    pub unsafe fn multiply(
        &self,
        gpu: &Gpu,
        values: Values,
        x: u64,
        n: usize,
        bias: u64,
    ) -> Result<Output> {
        let (name, size) = (values.float.name(), values.float.bytes());
        let y = gpu.output(values.float, self.dims.0 * n)?;
        let partial = (self.slots > 0).then(|| gpu.buffer(4 * self.slots * n)).transpose()?;
        let partial_at = partial.as_ref().map_or(0, |partial| partial.at);
        let product =
            SpmmParams { values: values.at, x, bias, y: y.at, partial: partial_at, n: n as u32 };
        let divides = |each: &usize| {
            n > 16 * each && n.is_multiple_of(*each) && x.is_multiple_of((each * size) as u64)
        };
        let each = [4, 2].into_iter().find(divides).unwrap_or(1);
        let (kernel, height) = match n {
            ..=NARROW => (format!("narrow_{name}"), n),
            _ => (format!("wide_{each}_{name}"), n.div_ceil(32 * each)),
        };
        let width = n.next_power_of_two().min(32);
        let blocks = [self.long_row_count, n.div_ceil(width).min(GRID_HEIGHT)];
        let join = Grid::new(blocks, [width, (256 / width).min(64), 1]);
        let join = Grid { starts_early: true, ..join };
        let grid = Grid { starts_early: n <= NARROW, ..self.grid(height) };
        // SAFETY: the caller's, and y and the partial sums were just sized.
        unsafe {
            gpu.launch(&KERNELS, kernel, grid, &[&self.view(), &product])?;
            gpu.launch(&KERNELS, format!("join_{name}"), join, &[&self.long_rows.at, &product])?;
        }
        Ok(y)
    }

    /// For each entry, its row of `left` times its column's row of `right`.
    ///
    /// # Safety
    /// They hold `[rows][n]` and `[cols][n]` values of one type.
    pub unsafe fn sampled_product(
        &self,
        gpu: &Gpu,
        left: Values,
        right: u64,
        n: usize,
    ) -> Result<Output> {
        let out = gpu.output(left.float, self.nnz)?;
        let arguments: [&dyn Argument; _] = [&self.view(), &left.at, &right, &(n as u32), &out.at];
        // SAFETY: the caller's.
        unsafe {
            gpu.launch(&KERNELS, format!("sampled_{}", left.float.name()), self.grid(1), &arguments)
        }?;
        Ok(out)
    }

    /// # Safety
    /// There is a value for each entry.
    pub unsafe fn expand(&self, gpu: &Gpu, values: Values) -> Result<Output> {
        let mut dense = gpu.output(values.float, self.dims.0 * self.dims.1)?;
        gpu.clear(&mut dense)?;
        let arguments: [&dyn Argument; _] =
            [&self.view(), &values.at, &dense.at, &(self.dims.1 as u32)];
        // SAFETY: the caller's.
        unsafe {
            gpu.launch(
                &KERNELS,
                format!("expand_{}", values.float.name()),
                self.grid(1),
                &arguments,
            )
        }?;
        Ok(dense)
    }
}
