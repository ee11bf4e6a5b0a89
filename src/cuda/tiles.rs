//! The layouts of `kernels/tiles/`. For 16-bit values it picks a format and packs it, and it expands any.

use super::block_steps::block_steps;
use super::dense::Dense;
use super::format::{Format, TILE_COLS, TILE_ROWS};
use super::gpu::{Gpu, Grid, Source, shared_layout, source};
use super::memory::Buffer;
use super::quantized::Packed;
use super::row_bitmap::RowBitmap;
use crate::element::Float;
use candle_core::Result;

static KERNELS: Source = source!("tile_pack");
/// The strips that one warpgroup multiplies.
pub const BAND: usize = 4;
/// Up to this density most tiles scatter in one round, which is faster than decoding a bitmap.
const SCATTER_DENSITY: f64 = 0.14;

/// What the `survey` kernel found in a tile.
#[derive(Clone, Copy, bytemuck::Zeroable, bytemuck::Pod)]
#[repr(transparent)]
struct Summary(u16);

impl Summary {
    fn steps(self) -> u32 {
        u32::from(self.0 & 15)
    }

    fn is_two_four(self) -> bool {
        self.0 & 16 == 0
    }

    /// In units of 16 bytes.
    fn size(self, format: Format) -> u32 {
        let nnz = u32::from(self.0 >> 5);
        match format {
            Format::TwoFour => 72,
            Format::Bitmap => (128 + 2 * nnz + 4).div_ceil(16),
            Format::Scatter => (13 * nnz.div_ceil(4)).div_ceil(16),
            Format::Blocks => 32 * self.steps().count_ones(),
            _ => unreachable!("the host packs the quantized formats"),
        }
    }
}

#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct View {
    pub data: u64,
    table: u64,
    pub rows: u32,
    pub cols: u32,
    pub strips: u32,
    pub per_strip: u32,
    /// Bytes of the largest tile.
    pub capacity: u32,
    group_tiles: u32,
    pub row_scales: u64,
}
shared_layout!(View, 48, data: 0, table: 8, rows: 16, cols: 20, strips: 24, per_strip: 28, capacity: 32, group_tiles: 36, row_scales: 40);

impl View {
    fn new((rows, cols): (usize, usize)) -> Self {
        let (strips, per_strip) =
            (rows.div_ceil(TILE_ROWS) as u32, cols.div_ceil(TILE_COLS) as u32);
        let (rows, cols) = (rows as u32, cols as u32);
        Self {
            data: 0,
            table: 0,
            rows,
            cols,
            strips,
            per_strip,
            capacity: 0,
            group_tiles: 0,
            row_scales: 0,
        }
    }
}

pub struct Tiles {
    pub format: Format,
    pub float: Float,
    pub view: View,
    /// Where most of a band's tiles are empty: those that are not, for jobs of one band and of two.
    /// See `kernels/tile_ring.cuh`.
    pub lists: Vec<Buffer>,
    /// For `Format::Blocks`, the column of each stored block.
    pub block_columns: Option<Buffer>,
    /// For whole blocks of 64 x 64, the steps of `kernels/gemm_blocks.cu`.
    pub steps: Option<Buffer>,
    /// The share of a band's tiles that a warpgroup multiplies.
    pub band_share: f64,
    data: Buffer,
    table: Buffer,
    row_scales: Option<Buffer>,
}

impl Tiles {
    pub fn pack(gpu: &Gpu, source: &RowBitmap) -> Result<Self> {
        let (rows, cols) = source.dims;
        let (strips, per_strip) = (rows.div_ceil(TILE_ROWS), cols.div_ceil(TILE_COLS));
        let count = strips * per_strip;
        let mut view = View::new(source.dims);
        let summaries = gpu.buffer(2 * count)?;
        // SAFETY: each tile has its summary.
        unsafe {
            gpu.launch(
                &KERNELS,
                "survey",
                Grid::threads(count),
                &[&source.view(), &view, &summaries.at],
            )
        }?;
        let summaries = gpu.download::<Summary>(&summaries, count)?;
        let format = choose_format(&summaries, source.nnz as f64 / (rows * cols) as f64);

        let (mut table, mut end) = (Vec::with_capacity(count + 1), 0);
        for summary in &summaries {
            table.push(if format == Format::Blocks { end | summary.steps() } else { end });
            end += summary.size(format);
            view.capacity = view.capacity.max(16 * summary.size(format));
        }
        table.push(end);
        let table = gpu.upload(if format == Format::TwoFour { &[] } else { &table[..] })?;
        let data = gpu.buffer(16 * end as usize)?;
        (view.data, view.table) = (data.at, table.at);
        // SAFETY: the table gives each tile the room that its format needs.
        unsafe {
            gpu.launch(
                &KERNELS,
                format!("pack_{format:?}"),
                Grid::threads(32 * count),
                &[&source.view(), &view, &data.at],
            )
        }?;

        let used = summaries.chunks(BAND * per_strip).flat_map(|band| used_tiles(band, per_strip));
        let used_share = used.count() as f64 / (strips.div_ceil(BAND) * per_strip) as f64;
        let listed_bands = if format == Format::Blocks && used_share < 0.7 { 2 } else { 0 };
        let upload_lists = |bands| gpu.upload(&job_lists(&summaries, bands * BAND, per_strip));
        let lists = (1..=listed_bands).map(upload_lists).collect::<Result<_>>()?;
        let upload_columns = || gpu.upload(&block_columns(&summaries, per_strip));
        let block_columns = (format == Format::Blocks).then(upload_columns).transpose()?;
        let bands =
            (format == Format::Blocks).then(|| whole_blocks(&summaries, per_strip)).flatten();
        Ok(Self {
            steps: bands.map(|bands| gpu.upload(&block_steps(&bands, per_strip))).transpose()?,
            band_share: if format == Format::Blocks { used_share } else { 1.0 },
            format,
            float: source.float,
            view,
            lists,
            block_columns,
            data,
            table,
            row_scales: None,
        })
    }

    /// Quantised tiles have no lists of blocks. The view gets the buffers' addresses.
    fn quantized(
        format: Format,
        float: Float,
        view: View,
        [data, table]: [Buffer; 2],
        row_scales: Option<Buffer>,
    ) -> Self {
        let scales = row_scales.as_ref().or(format.input_bytes().map(|_| &table));
        let view = View {
            data: data.at,
            table: table.at,
            row_scales: scales.map_or(0, |scales| scales.at),
            ..view
        };
        let (lists, block_columns, steps, band_share) = (Vec::new(), None, None, 1.0);
        Self {
            format,
            float,
            view,
            lists,
            block_columns,
            steps,
            band_share,
            data,
            table,
            row_scales,
        }
    }

    pub fn upload(gpu: &Gpu, packed: &Packed, dims: (usize, usize), float: Float) -> Result<Self> {
        let buffers = [gpu.upload(&packed.words)?, gpu.upload(&packed.table)?];
        let row_scales = packed.row_scales.as_ref().map(|scales| gpu.upload(scales)).transpose()?;
        let view = View { capacity: packed.capacity as u32, ..View::new(dims) };
        Ok(Self::quantized(packed.format, float, view, buffers, row_scales))
    }

    /// The scales are the rows' in int8, and otherwise those of so many tiles each. See `kernels/tiles/by_input.cuh`.
    pub fn by_input(
        format: Format,
        float: Float,
        dims: (usize, usize),
        levels_and_scales: [Buffer; 2],
        group_tiles: usize,
    ) -> Self {
        let capacity = if format == Format::ByInputInt8 { 1024 } else { 544 };
        let view = View { capacity, group_tiles: group_tiles as u32, ..View::new(dims) };
        Self::quantized(format, float, view, levels_and_scales, None)
    }

    /// The levels and the scales of a layout by input.
    pub fn buffers(&self) -> [&Buffer; 2] {
        [&self.data, &self.table]
    }

    /// Quantised tiles in memory of their own.
    pub fn copied(&self, gpu: &Gpu) -> Result<Self> {
        let buffers = [gpu.copy(&self.data)?, gpu.copy(&self.table)?];
        let row_scales = self.row_scales.as_ref().map(|scales| gpu.copy(scales)).transpose()?;
        Ok(Self::quantized(self.format, self.float, self.view, buffers, row_scales))
    }

    /// Writes the rows of dense int8 tiles at `count` ids.
    ///
    /// # Safety
    /// The ids are 32-bit and name rows, and `to` has room.
    pub unsafe fn look_up(&self, gpu: &Gpu, (ids, count): (u64, usize), to: u64) -> Result<()> {
        let (name, total) =
            (format!("look_up_{}", self.float.name()), count * self.view.cols as usize);
        // SAFETY: the caller's.
        unsafe {
            gpu.launch(
                &KERNELS,
                name,
                Grid::threads(total),
                &[&self.view, &ids, &(total as u64), &to],
            )
        }
    }

    /// Quantised tiles as they were uploaded, without their scales.
    pub fn download(&self, gpu: &Gpu) -> Result<Packed> {
        let words = |buffer: &Buffer| gpu.download(buffer, buffer.size() / 4);
        let capacity = self.view.capacity as usize;
        Ok(Packed {
            format: self.format,
            words: words(&self.data)?,
            table: words(&self.table)?,
            capacity,
            row_scales: None,
        })
    }

    pub fn size_in_bytes(&self) -> usize {
        let sides = self.lists.iter().chain(&self.block_columns).chain(&self.row_scales);
        let sides = sides.chain(&self.steps);
        sides.chain([&self.data, &self.table]).map(Buffer::size).sum()
    }

    /// The tiles' bytes over those of a dense matrix.
    pub fn share(&self) -> f64 {
        let count = f64::from(self.view.strips) * f64::from(self.view.per_strip);
        self.data.size() as f64 / (count * (2 * TILE_ROWS * TILE_COLS) as f64)
    }

    pub fn expand(&self, gpu: &Gpu) -> Result<Dense> {
        let View { rows, cols, strips, per_strip, .. } = self.view;
        let dense = Dense::new(gpu, (rows as usize, cols as usize), self.float)?;
        let name = match self.format.is_quantized() {
            true => format!("expand_{:?}_{}", self.format, self.float.name()),
            false => format!("expand_{:?}", self.format),
        };
        let grid = Grid::threads(32 * (strips * per_strip) as usize);
        // SAFETY: the dense matrix has this one's size.
        unsafe {
            gpu.launch(
                &KERNELS,
                name,
                grid,
                &[&self.view, &dense.values.at, &(dense.stride as u32)],
            )
        }?;
        Ok(dense)
    }
}

/// The structured formats need no decoding, so they win even where they are a little larger.
fn choose_format(summaries: &[Summary], density: f64) -> Format {
    let size = |format| summaries.iter().map(|tile| f64::from(tile.size(format))).sum::<f64>();
    let general = if density <= SCATTER_DENSITY { Format::Scatter } else { Format::Bitmap };
    let allowance = 1.15 * size(general);
    if size(Format::Blocks) <= allowance {
        Format::Blocks
    } else if summaries.iter().all(|tile| tile.is_two_four()) && size(Format::TwoFour) <= allowance
    {
        Format::TwoFour
    } else {
        general
    }
}

/// The tiles in which any of these strips holds a value.
fn used_tiles(strips: &[Summary], per_strip: usize) -> impl Iterator<Item = u32> {
    let is_used =
        move |&tile: &usize| strips.chunks(per_strip).any(|strip| strip[tile].steps() != 0);
    (0..per_strip).filter(is_used).map(|tile| tile as u32)
}

/// For jobs of this many strips: where each one's list starts and the last ends, then the lists.
fn job_lists(summaries: &[Summary], strips: usize, per_strip: usize) -> Vec<u32> {
    let jobs = summaries.chunks(strips * per_strip);
    let mut lists = vec![jobs.len() as u32 + 1; jobs.len() + 1];
    for (index, job) in jobs.enumerate() {
        lists.extend(used_tiles(job, per_strip));
        lists[index + 1] = lists.len() as u32;
    }
    lists
}

fn block_columns(summaries: &[Summary], per_strip: usize) -> Vec<u32> {
    let steps = summaries.iter().enumerate().flat_map(|(index, tile)| {
        let first = (index % per_strip * TILE_COLS) as u32;
        (0..4).filter(move |step| tile.steps() >> step & 1 == 1).map(move |step| first + 16 * step)
    });
    steps.collect()
}

/// The tiles of each band, if all are whole in its four strips or in none.
fn whole_blocks(summaries: &[Summary], per_strip: usize) -> Option<Vec<Vec<u32>>> {
    let of_band = |band: &[Summary]| {
        let is_like_the_first = |(at, tile): (usize, &Summary)| {
            tile.steps() == band[at % per_strip].steps() && tile.steps() % 15 == 0
        };
        let is_whole =
            band.len() == BAND * per_strip && band.iter().enumerate().all(is_like_the_first);
        (is_whole && per_strip <= u16::MAX.into())
            .then(|| used_tiles(&band[..per_strip], per_strip).collect())
    };
    summaries.chunks(BAND * per_strip).map(of_band).collect()
}
