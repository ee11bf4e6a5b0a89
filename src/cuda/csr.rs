//! Compressed sparse rows on the device, with the launches of `kernels/csr.cu` and `kernels/csr_rows.cu`.

use super::gpu::{Argument, GRID_HEIGHT, Gpu, Grid, Source, shared_layout, source};
use super::memory::{Buffer, Output, Values};
use crate::format::{Partition, RowFunction, check_entries};
use candle_core::{Result, cuda::WrapErr};

static KERNELS: Source = source!("csr");
static ROW_FUNCTIONS: Source = source!("csr_rows");
/// Up to this many columns, the lanes take entries and not columns.
const NARROW: usize = 4;

#[repr(C)]
pub struct View {
    starts: u64,
    columns: u64,
    tasks: u64,
    task_count: u32,
    rows: u32,
    cols: u32,
    nnz: u32,
}
shared_layout!(View, 40, starts: 0, columns: 8, tasks: 16, task_count: 24, rows: 28, cols: 32, nnz: 36);

#[repr(C)]
struct SpmmParams {
    values: u64,
    x: u64,
    bias: u64,
    y: u64,
    partial: u64,
    order: u64,
    n: u32,
    heads: u32,
    slots: u32,
}
shared_layout!(SpmmParams, 64, values: 0, x: 8, bias: 16, y: 24, partial: 32, order: 40, n: 48, heads: 52, slots: 56);

/// Where a matrix has its entries. The values come with each call, so that they can be trained.
pub struct Places {
    pub dims: (usize, usize),
    pub nnz: usize,
    starts: Buffer,
    pub columns: Buffer,
    tasks: Buffer,
    long_rows: Buffer,
    task_count: usize,
    long_row_count: usize,
    slots: usize,
}

impl Places {
    /// The arrays are those of a `format::Csr`.
    pub fn upload(gpu: &Gpu, cols: usize, starts: &[u32], columns: &[u32]) -> Result<Self> {
        Self::new(gpu, cols, starts, gpu.upload(columns)?)
    }

    /// The same, with columns that are on the device.
    pub fn new(gpu: &Gpu, cols: usize, starts: &[u32], columns: Buffer) -> Result<Self> {
        let partition = Partition::new(starts);
        let places = Self {
            dims: (starts.len() - 1, cols),
            nnz: starts[starts.len() - 1] as usize,
            starts: gpu.upload(starts)?,
            columns,
            tasks: gpu.upload(&partition.tasks)?,
            long_rows: gpu.upload(&partition.long_rows)?,
            task_count: partition.tasks.len() - 1,
            long_row_count: partition.long_rows.len(),
            slots: partition.slots(),
        };
        // Another thread's stream may be the next to read them, or a kernel that starts early.
        gpu.stream.synchronize().w()?;
        Ok(places)
    }

    pub fn starts(&self, gpu: &Gpu) -> Result<Vec<u32>> {
        gpu.download(&self.starts, self.dims.0 + 1)
    }

    pub fn arrays(&self, gpu: &Gpu) -> Result<(Vec<u32>, Vec<u32>)> {
        Ok((self.starts(gpu)?, gpu.download(&self.columns, self.nnz)?))
    }

    pub fn size_in_bytes(&self) -> usize {
        [&self.starts, &self.columns, &self.tasks, &self.long_rows].map(Buffer::size).iter().sum()
    }

    pub fn view(&self) -> View {
        let (starts, columns, tasks) = (self.starts.at, self.columns.at, self.tasks.at);
        View {
            starts,
            columns,
            tasks,
            task_count: self.task_count as u32,
            rows: self.dims.0 as u32,
            cols: self.dims.1 as u32,
            nnz: self.nnz as u32,
        }
    }

    /// A warp for each task.
    fn grid(&self, height: usize) -> Grid {
        Grid::new([self.task_count.div_ceil(4), height.min(GRID_HEIGHT)], [128, 1, 1])
    }

    /// `[heads][rows][n]`, with `bias[row]` added unless `bias` is 0. Unless `order` is 0, it says where each entry has its value.
    ///
    /// # Safety
    /// There is a value for each head and entry, and x holds `[heads][cols][n]` of their type.
    pub unsafe fn multiply(
        &self,
        gpu: &Gpu,
        (values, order): (Values, u64),
        x: u64,
        (heads, n): (usize, usize),
        bias: u64,
    ) -> Result<Output> {
        let (name, size) = (values.float.name(), values.float.bytes());
        check_entries(heads * n)?;
        let y = gpu.output(values.float, heads * self.dims.0 * n)?;
        let partial =
            (self.slots > 0).then(|| gpu.buffer(4 * heads * self.slots * n)).transpose()?;
        let product = SpmmParams {
            values: values.at,
            x,
            bias,
            y: y.at,
            partial: partial.as_ref().map_or(0, |partial| partial.at),
            order,
            n: n as u32,
            heads: heads as u32,
            slots: self.slots as u32,
        };
        let divides =
            |each: usize| n.is_multiple_of(each) && x.is_multiple_of((each * size) as u64);
        let each = [4, 2].into_iter().find(|&each| n > 16 * each && divides(each)).unwrap_or(1);
        let (kernel, span) = match n {
            ..=16 if divides(4) => (format!("paired_{name}"), 8),
            ..=NARROW => (format!("narrow_{name}"), 1),
            _ => (format!("wide_{each}_{name}"), 32 * each),
        };
        let width = n.next_power_of_two().min(32);
        let blocks = [self.long_row_count, (heads * n.div_ceil(width)).min(GRID_HEIGHT)];
        let join =
            Grid { starts_early: true, ..Grid::new(blocks, [width, (256 / width).min(64), 1]) };
        let grid = Grid { starts_early: span == 1, ..self.grid(heads * n.div_ceil(span)) };
        // SAFETY: the caller's, and y and the partial sums were just sized.
        unsafe {
            gpu.launch(&KERNELS, kernel, grid, &[&self.view(), &product])?;
            gpu.launch(
                &KERNELS,
                format!("join_{name}"),
                join,
                &[&self.view(), &self.long_rows.at, &product],
            )?;
        }
        Ok(y)
    }

    /// For each head and entry, its row of `left` times its column's row of `right`.
    ///
    /// # Safety
    /// They hold `[heads][rows][n]` and `[heads][cols][n]` values of one type.
    pub unsafe fn sampled_product(
        &self,
        gpu: &Gpu,
        left: Values,
        right: u64,
        (heads, n): (usize, usize),
    ) -> Result<Output> {
        check_entries(heads * n)?;
        let out = gpu.output(left.float, heads * self.nnz)?;
        let is_aligned =
            n.is_multiple_of(4) && (left.at | right).is_multiple_of(4 * left.float.bytes() as u64);
        let each = if is_aligned { 4 } else { 1 };
        let lanes = (n / each).next_power_of_two().min(if n <= 64 * each { 16 } else { 32 });
        let arguments: [&dyn Argument; _] = [
            &self.view(),
            &left.at,
            &right,
            &(n as u32),
            &(heads as u32),
            &(lanes as u32),
            &out.at,
        ];
        let name = format!("sampled_{each}_{}", left.float.name());
        // SAFETY: the caller's.
        unsafe { gpu.launch(&KERNELS, name, self.grid(heads), &arguments) }?;
        Ok(out)
    }

    /// # Safety
    /// There is a value for each head and entry, and for `SoftmaxGradient` a pull of their type. Otherwise `pulls` is 0.
    pub unsafe fn map_rows(
        &self,
        gpu: &Gpu,
        function: RowFunction,
        values: Values,
        pulls: u64,
        heads: usize,
    ) -> Result<Output> {
        check_entries(heads)?;
        let (name, out) = (values.float.name(), gpu.output(values.float, heads * self.nnz)?);
        let long = Grid::new([self.long_row_count, heads.min(GRID_HEIGHT)], [1024, 1, 1]);
        let (view, function, count) = (self.view(), function as u32, heads as u32);
        // SAFETY: the caller's.
        unsafe {
            gpu.launch(
                &ROW_FUNCTIONS,
                format!("short_rows_{name}"),
                self.grid(heads),
                &[&view, &function, &values.at, &pulls, &count, &out.at],
            )?;
            gpu.launch(
                &ROW_FUNCTIONS,
                format!("long_row_{name}"),
                long,
                &[&view, &self.long_rows.at, &function, &values.at, &pulls, &count, &out.at],
            )?;
        }
        Ok(out)
    }

    /// # Safety
    /// There is a value for each entry.
    pub unsafe fn expand(&self, gpu: &Gpu, values: Values) -> Result<Output> {
        let mut dense = gpu.output(values.float, self.dims.0 * self.dims.1)?;
        gpu.clear(&mut dense)?;
        let arguments: [&dyn Argument; _] = [&self.view(), &values.at, &dense.at];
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
