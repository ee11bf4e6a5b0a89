//! The layout and the launches of `kernels/quantized_inputs.cu`.

use super::activations::KernelRule;
use super::dense::{Operands, gemm};
use super::experts::Addresses;
use super::gpu::{Argument, Gpu, Grid, Source, shared_layout, source};
use super::memory::{Buffer, Values};
use crate::cpu::Rule;
use crate::element::Float;
use crate::format::{Band, GROUP_UNIT, Rounded};
use crate::precision::Bits;
use candle_core::Result;
use rayon::prelude::*;

static KERNELS: Source = source!("quantized_inputs");
const BAND_BYTES: usize = 128;
/// For more tokens, it pays to expand the weights for cuBLAS.
pub const MOST_GATHERED_TOKENS: usize = 8;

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
    float: Float,
    levels: Buffer,
    scales: Buffer,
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
        Ok(Self { view, bits, float, levels, scales })
    }

    pub fn copied(&self, gpu: &Gpu) -> Result<Self> {
        let (levels, scales) = (gpu.copy(&self.levels)?, gpu.copy(&self.scales)?);
        Ok(Self {
            view: View { levels: levels.at, scales: scales.at, ..self.view },
            levels,
            scales,
            ..*self
        })
    }

    pub fn size_in_bytes(&self) -> usize {
        self.levels.size() + self.scales.size()
    }

    pub fn addresses(&self) -> Addresses {
        Addresses { levels: self.levels.at, scales: self.scales.at, input_scales: 0 }
    }

    /// How many times 64 inputs share a scale, if that is a whole number.
    pub fn group_tiles(&self) -> Option<usize> {
        self.view.group_spans.is_multiple_of(2).then_some(self.view.group_spans as usize / 2)
    }

    /// Downloads the levels, for a function that sets those of one band of rows.
    pub fn unpacker(&self, gpu: &Gpu) -> Result<impl Fn(usize, &mut Band) + Sync + use<>> {
        let (bytes, width) =
            (gpu.download::<u8>(&self.levels, self.levels.size())?, self.bits.count());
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
        format!("{name}_{}_{}", self.float.name(), self.bits.count())
    }

    /// Without a rule, all inputs stay.
    ///
    /// # Safety
    /// The operands fit this matrix, with no padding in x. Input scales and a rule come with few tokens
    /// and, if the rule ranks them, with no more inputs than `MOST_FUSED_INPUTS`.
    pub unsafe fn multiply(&self, gpu: &Gpu, io: &Operands, rule: Option<Rule>) -> Result<()> {
        let (tokens, (inputs, outputs)) =
            (io.tokens as usize, (self.view.inputs as usize, self.view.outputs as usize));
        // SAFETY: the caller's, and the dense matrix has room for every weight.
        unsafe {
            if tokens <= MOST_GATHERED_TOKENS {
                let rule = rule.unwrap_or(Rule::Above(0.0));
                let arguments: [&dyn Argument; _] =
                    [&self.view, &io.x, &io.input_scales, &KernelRule::from(rule), &io.bias, &io.y];
                return gpu.launch(
                    &KERNELS,
                    self.kernel("gather"),
                    self.grid(gpu, tokens, rule),
                    &arguments,
                );
            }
            let dense = gpu.buffer(inputs * outputs * self.float.bytes())?;
            gpu.launch(
                &KERNELS,
                self.kernel("expand"),
                Grid::threads(self.levels.size() / 4),
                &[&self.view, &dense.at],
            )?;
            gemm(gpu, (Values { at: dense.at, float: self.float }, false), (outputs, inputs), io)
        }
    }

    /// Two blocks of 16 warps for each multiprocessor or, where each block must rank the inputs, one of 32.
    fn grid(&self, gpu: &Gpu, tokens: usize, rule: Rule) -> Grid {
        let (chip, bands, inputs) =
            (gpu.chip(), self.view.bands as usize, self.view.inputs as usize);
        let ranks = rule.threshold().is_none();
        let warps = if ranks || !chip.is_hopper { 32 } else { 16 }.min(inputs.div_ceil(32));
        let places = if ranks { chip.processors } else { 7 * chip.processors / 4 };
        let wanted = (places / (bands * tokens)).min(inputs.div_ceil(32 * warps));
        let split = if chip.is_hopper { 1 << wanted.clamp(1, 8).ilog2() } else { 1 };
        Grid {
            shared_bytes: 4 * warps * BAND_BYTES * 8 / self.bits.count()
                + if ranks { inputs } else { 0 },
            cluster: split,
            starts_early: true,
            ..Grid::new([bands * split, tokens], [32 * warps, 1, 1])
        }
    }
}
