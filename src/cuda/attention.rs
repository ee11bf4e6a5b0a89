//! Launches of `kernels/attention.cu`.

use super::gpu::{Gpu, Grid, Source, shared_layout, source};
use super::input::{Input, optional};
use crate::element::Float;
use crate::error::ensure;
use crate::format::{Geometry, check_entries};
use candle_core::backend::BackendStorage;
use candle_core::{CudaStorage, DType, Result};

static KERNELS: Source = source!("attention");
const SIZES: [usize; 4] = [32, 64, 128, 256];
/// Keys in a tile, and the most blocks that divide them.
const KEYS: usize = 64;
const MOST_SPLITS: usize = 64;

/// Whether there is a kernel for heads of this type and size.
pub fn takes(dtype: DType, size: usize) -> bool {
    matches!(dtype, DType::F16 | DType::BF16)
        && size.is_multiple_of(8)
        && size <= SIZES[SIZES.len() - 1]
}

/// Whether the kernel can read `[texts, tokens, heads, size]` where it is.
pub fn is_aligned(layout: &candle_core::Layout) -> bool {
    let moves = layout.dims().iter().zip(layout.stride()).take(3).filter(|&(&size, _)| size > 1);
    layout.stride()[3] == 1
        && moves
            .map(|pair| *pair.1)
            .chain([layout.start_offset()])
            .all(|step| step.is_multiple_of(8))
}

#[repr(C)]
struct Parameters {
    /// For queries, keys and values: the address, and the strides of texts, heads and tokens.
    heads: [[u64; 4]; 3],
    y: u64,
    parts: u64,
    starts: u64,
    position: u64,
    bias: u64,
    bias_strides: [i64; 4],
    /// Texts, heads, key heads, a head's size, queries, keys, and the window's two sides.
    sizes: [u32; 8],
    splits: u32,
    scale: f32,
}
shared_layout!(Parameters, 208, heads: 0, y: 96, parts: 104, starts: 112, position: 120, bias: 128, bias_strides: 136, sizes: 168, splits: 200, scale: 204);

pub struct Attention<'a> {
    pub geometry: Geometry,
    /// Queries, keys and values, each `[texts, tokens, heads, size]`, or with `starts` as one text.
    pub operands: [Input<'a>; 3],
    /// Where the texts' queries start and the last ends, and then the same of their keys.
    pub starts: Option<Input<'a>>,
    /// That of the first query. Later keys than the queries' own then count as absent.
    pub position: Option<Input<'a>>,
    /// f32 values, the index of the first, and the strides of texts, heads, queries and keys.
    pub bias: Option<(Input<'a>, usize, [isize; 4])>,
}

impl Attention<'_> {
    /// The address of the bias's first value, or 0, and its strides.
    pub(super) fn bias_place(&self, gpu: &Gpu) -> Result<(u64, [i64; 4])> {
        let Some((bias, first, strides)) = self.bias else { return Ok((0, [0; 4])) };
        Ok((bias.first(gpu, DType::F32)? + 4 * first as u64, strides.map(|stride| stride as i64)))
    }

    /// `[all queries][heads][size]`.
    ///
    /// # Safety
    /// The geometry, the starts and the bias's strides lead to no place outside the operands.
    pub unsafe fn run(&self) -> Result<CudaStorage> {
        let (geometry @ Geometry { texts, heads, key_heads, size, .. }, queries) =
            (self.geometry, self.operands[0]);
        let (gpu, dtype) = (queries.gpu()?, queries.0.dtype());
        ensure!(
            takes(dtype, size) && self.operands.iter().all(|operand| is_aligned(operand.1)),
            "attention got heads that no kernel takes"
        );
        let mut addresses = [[0; 4]; 3];
        for (to, operand) in addresses.iter_mut().zip(self.operands) {
            let strides = operand.1.stride();
            let of_text = if self.starts.is_some() { 0 } else { strides[0] };
            *to =
                [operand.first(&gpu, dtype)?, of_text as u64, strides[2] as u64, strides[1] as u64];
        }
        let (float, padded): (Float, _) = (dtype.try_into()?, super::plan::width_for(&SIZES, size));
        let (rows, processors) = (geometry.queries * heads / key_heads, gpu.chip().processors);
        let blocks = |strips: usize| texts * key_heads * rows.div_ceil(64 * strips);
        let strips = if padded <= 128 && rows > 64 && blocks(2) >= 2 * processors { 2 } else { 1 };
        let splits = splits(&gpu, &geometry, blocks(strips));
        check_entries(rows.max(blocks(strips) * splits))?;
        let y = gpu.output(float, queries.count())?;
        let parts = (splits > 1)
            .then(|| gpu.buffer(4 * queries.count() / size * splits * (size + 2)))
            .transpose()?;
        let (bias, bias_strides) = self.bias_place(&gpu)?;
        let Geometry { queries: query_count, keys, window, scale, .. } = geometry;
        let parameters = Parameters {
            heads: addresses,
            y: y.at,
            parts: parts.as_ref().map_or(0, |parts| parts.at),
            starts: optional(self.starts, &gpu, DType::U32, 2 * (texts + 1))?,
            position: optional(self.position, &gpu, DType::U32, 1)?,
            bias,
            bias_strides,
            sizes: [texts, heads, key_heads, size, query_count, keys, window.before, window.after]
                .map(|size| size as u32),
            splits: splits as u32,
            scale,
        };
        let lines = 64 * strips + if padded > 128 { KEYS } else { 2 * KEYS };
        let grid = |blocks, threads, shared_bytes| Grid {
            shared_bytes,
            starts_early: true,
            ..Grid::new([blocks, 1], [threads, 1, 1])
        };
        // SAFETY: the caller's, and the results were just sized.
        unsafe {
            let name = format!("attend_{}_{padded}_{strips}", float.name());
            gpu.launch(
                &KERNELS,
                name,
                grid(blocks(strips) * splits, 128, lines * (2 * padded + 16)),
                &[&parameters],
            )?;
            if splits > 1 {
                gpu.launch(
                    &KERNELS,
                    format!("join_{}", float.name()),
                    grid(queries.count() / size, padded, 0),
                    &[&parameters],
                )?;
            }
        }
        gpu.finish(y)
    }
}

/// How many blocks divide the keys: enough to fill the chip, where that is worth a second launch.
fn splits(gpu: &Gpu, geometry: &Geometry, blocks: usize) -> usize {
    let seen =
        geometry.window.keys_of(0..geometry.queries, (geometry.queries, geometry.keys)).len();
    if seen <= 2 * KEYS {
        1
    } else {
        (2 * gpu.chip().processors / blocks).clamp(1, seen.div_ceil(KEYS).min(MOST_SPLITS))
    }
}
