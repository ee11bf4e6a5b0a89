//! The layout and the launches of `kernels/quantized_inputs.cu`.

use super::activations::KernelRule;
use super::dense::{Operands, gemm};
use super::experts::Addresses;
use super::format::Format;
use super::gpu::{Argument, Gpu, Grid, Source, shared_layout, source};
use super::memory::{Buffer, Values, aligned_stride};
use super::plan::Plan;
use super::tiles::Tiles;
use crate::cpu::Rule;
use crate::element::Float;
use crate::format::{Band, GROUP_UNIT, Rounded};
use crate::precision::Bits;
use candle_core::Result;
use rayon::prelude::*;

static KERNELS: Source = source!("quantized_inputs");
const BAND_BYTES: usize = 128;
/// For more tokens, the tensor cores of any card pay, although they read every weight.
const MOST_GATHERED_TOKENS: usize = 8;
/// Hopper's pay from this many, since a gather reads its weights again for each token.
const LEAST_PLANNED_TOKENS: usize = 4;

#[derive(Clone, Copy)]
#[repr(C)]
struct View {
    levels: u64,
    scales: u64,
    inputs: u32,
    outputs: u32,
    bands: u32,
    group_spans: u32,
}
shared_layout!(View, 32, levels: 0, scales: 8, inputs: 16, outputs: 20, bands: 24, group_spans: 28);

pub struct ByInput {
    view: View,
    bits: Bits,
    /// The same memory, for many tokens.
    pub tiles: Tiles,
}

impl ByInput {
    /// `float` is f16 or bf16.
    pub fn upload(gpu: &Gpu, matrix: &Rounded, float: Float) -> Result<Self> {
        let ((rows, cols), bits, group) = (matrix.dims(), matrix.bits(), matrix.scales().group);
        let (width, row_bytes) =
            (bits.count(), (rows * bits.count()).div_ceil(8).next_multiple_of(BAND_BYTES));
        let mut levels = vec![0u8; cols * row_bytes];
        levels.par_chunks_mut(GROUP_UNIT * row_bytes).enumerate().for_each(|(span, bytes)| {
            for (row, levels) in matrix.levels().chunks(cols).enumerate() {
                for (column, &level) in
                    levels[span * GROUP_UNIT..].iter().take(GROUP_UNIT).enumerate()
                {
                    let stored = (level as u8).wrapping_add(1 << (width - 1));
                    bytes[column * row_bytes + row * width / 8] |= stored << (row * width % 8);
                }
            }
        });
        let padded = row_bytes * 8 / width;
        let scale = |at: usize| matrix.scale(at % padded, at / padded * group);
        let scales: Vec<_> = (0..matrix.groups() * padded).into_par_iter().map(scale).collect();
        let scales =
            gpu.upload_values(&scales, if bits == Bits::Four { float } else { Float::F32 })?;
        let levels = gpu.upload(&levels)?;
        let view = View {
            levels: levels.at,
            scales: scales.at,
            inputs: cols as u32,
            outputs: rows as u32,
            bands: (row_bytes / BAND_BYTES) as u32,
            group_spans: (group / GROUP_UNIT) as u32,
        };
        let format = if bits == Bits::Four { Format::ByInputInt4 } else { Format::ByInputInt8 };
        let group_tiles = view.group_spans.div_ceil(2) as usize;
        let tiles = Tiles::by_input(format, float, (rows, cols), [levels, scales], group_tiles);
        Ok(Self { view, bits, tiles })
    }

    pub fn copied(&self, gpu: &Gpu) -> Result<Self> {
        let tiles = self.tiles.copied(gpu)?;
        let [levels, scales] = tiles.buffers().map(|buffer| buffer.at);
        Ok(Self { view: View { levels, scales, ..self.view }, bits: self.bits, tiles })
    }

    pub fn addresses(&self) -> Addresses {
        Addresses { levels: self.view.levels, scales: self.view.scales, input_scales: 0 }
    }

    /// Whether so many tokens take a plan of the tiles, each of which has one scale for an output.
    pub fn takes_plan(&self, tokens: usize) -> bool {
        tokens >= LEAST_PLANNED_TOKENS
            && (self.group_tiles().is_some() || 32 * self.view.group_spans >= self.view.inputs)
    }

    /// How many times 64 inputs share a scale, if that is a whole number.
    pub fn group_tiles(&self) -> Option<usize> {
        self.view.group_spans.is_multiple_of(2).then_some(self.view.group_spans as usize / 2)
    }

    /// Downloads the levels, for a function that sets those of one band of rows.
    pub fn unpacker(&self, gpu: &Gpu) -> Result<impl Fn(usize, &mut Band) + Sync + use<>> {
        let [levels, _] = self.tiles.buffers();
        let (bytes, width) = (gpu.download::<u8>(levels, levels.size())?, self.bits.count());
        let row_bytes = self.view.bands as usize * BAND_BYTES;
        Ok(move |index: usize, band: &mut Band| {
            for (column, bytes) in bytes.chunks(row_bytes).enumerate() {
                for (row, bit) in
                    (0..Band::HEIGHT).map(|row| (row, (index * Band::HEIGHT + row) * width))
                {
                    let stored = i32::from(bytes[bit / 8] >> (bit % 8)) & ((1 << width) - 1);
                    band.set(row, column, (stored - (1 << (width - 1))) as i8);
                }
            }
        })
    }

    fn kernel(&self, name: &str) -> String {
        format!("{name}_{}_{}", self.tiles.float.name(), self.bits.count())
    }

    /// Without a rule, all inputs stay.
    ///
    /// # Safety
    /// The operands fit this matrix, with no padding in x. A plan can run on its tiles.
    pub unsafe fn multiply(
        &self,
        gpu: &Gpu,
        io: &Operands,
        rule: Option<Rule>,
        plan: Option<Plan>,
    ) -> Result<()> {
        let (rule, all) = (rule.unwrap_or(Rule::Above(0.0)), Rule::Above(0.0));
        let (tokens, inputs, float) =
            (io.tokens as usize, self.view.inputs as usize, self.tiles.float);
        let gathers = tokens <= MOST_GATHERED_TOKENS && !matches!(plan, Some(Plan::Warpgroups(_)));
        // SAFETY: the caller's, and each buffer has room for what it is to hold.
        unsafe {
            if gathers && rule.threshold().is_some() {
                return self.gather(gpu, io, rule);
            }
            // Ranking once is no slower than in each block that gathers.
            let stride = aligned_stride(inputs, float);
            let kept = gpu.buffer(tokens * stride * float.bytes())?;
            self.keep(gpu, io, rule, &kept, stride)?;
            let io = Operands { x: kept.at, stride: stride as u32, input_scales: 0, ..*io };
            match plan {
                _ if gathers => self.gather(gpu, &io, all),
                Some(plan @ Plan::Warpgroups(_)) => plan.run(gpu, &self.tiles, &io),
                _ => {
                    let outputs = self.view.outputs as usize;
                    let dense = gpu.buffer(inputs * outputs * float.bytes())?;
                    let grid = Grid::threads(self.tiles.buffers()[0].size() / 4);
                    gpu.launch(&KERNELS, self.kernel("expand"), grid, &[&self.view, &dense.at])?;
                    gemm(gpu, (Values { at: dense.at, float }, false), (outputs, inputs), &io)
                }
            }
        }
    }

    unsafe fn keep(
        &self,
        gpu: &Gpu,
        io: &Operands,
        rule: Rule,
        kept: &Buffer,
        stride: usize,
    ) -> Result<()> {
        let (tokens, pieces) = (io.tokens as usize, stride / 8);
        let (threads, parts) = match rule.threshold() {
            Some(_) => {
                (256, pieces.div_ceil(256).min((4 * gpu.chip().processors).div_ceil(tokens)))
            }
            None => (if tokens <= 2 * gpu.chip().processors { 1024 } else { 256 }, 1),
        };
        let grid = Grid::new([tokens, parts], [threads.min(pieces.next_multiple_of(32)), 1, 1]);
        let arguments: [&dyn Argument; _] = [
            &io.x,
            &io.stride,
            &io.input_scales,
            &KernelRule::from(rule),
            &kept.at,
            &(stride as u32),
        ];
        let name = format!("keep_{}", self.tiles.float.name());
        // SAFETY: the caller's.
        unsafe { gpu.launch(&KERNELS, name, Grid { starts_early: true, ..grid }, &arguments) }
    }

    /// Each multiprocessor gets two blocks of 16 warps.
    unsafe fn gather(&self, gpu: &Gpu, io: &Operands, rule: Rule) -> Result<()> {
        let (chip, bands, inputs) =
            (gpu.chip(), self.view.bands as usize, self.view.inputs as usize);
        let (tokens, warps) =
            (io.tokens as usize, if chip.is_hopper { 16 } else { 32 }.min(inputs.div_ceil(32)));
        let wanted = (7 * chip.processors / 4 / (bands * tokens)).min(inputs.div_ceil(32 * warps));
        let split = if chip.is_hopper { 1 << wanted.clamp(1, 8).ilog2() } else { 1 };
        let grid = Grid {
            shared_bytes: 4 * (warps + 1) * BAND_BYTES * 8 / self.bits.count(),
            cluster: split,
            starts_early: true,
            ..Grid::new([bands * split, tokens], [32 * warps, 1, 1])
        };
        let arguments: [&dyn Argument; _] = [
            &self.view,
            &io.x,
            &io.stride,
            &io.input_scales,
            &KernelRule::from(rule),
            &io.bias,
            &io.y,
        ];
        // SAFETY: the caller's.
        unsafe { gpu.launch(&KERNELS, self.kernel("gather"), grid, &arguments) }
    }
}
