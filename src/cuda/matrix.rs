//! A packed matrix on the device, with the table that picks its layout and its kernel.

use super::algebra::Rows;
use super::by_input::ByInput;
use super::by_output::ByOutput;
use super::dense::{Dense, Operands};
use super::experts::{Addresses, Kind, Operand};
use super::gpu::Gpu;
use super::input::{Input, optional};
use super::memory::{Buffer, Values, aligned_stride};
use super::plan::Plan;
use super::quantized::Packed;
use super::row_bitmap::RowBitmap;
use super::table::Planner;
use super::tiles::Tiles;
use crate::cpu::Rule;
use crate::element::Float;
use crate::error::ensure;
use crate::format::{
    Host, InputScales, Mask, Order, Rounded, Scales, check_dense_dims, check_entries,
    is_hypersparse,
};
use crate::precision::Bits;
use candle_core::backend::BackendStorage;
use candle_core::cuda::WrapErr;
use candle_core::{CudaDevice, CudaStorage, DType, Result};
use std::sync::Arc;

/// Past this share of the dense bytes, decoding costs more than the smaller size gains.
const DENSE_SHARE: f64 = 0.92;
/// For more f32 tokens than this, it pays to expand the weights for cuBLAS.
const MOST_F32_TOKENS: u32 = 12;

enum Layout {
    Tiles(Tiles),
    RowBitmap(RowBitmap),
    Dense(Dense),
    Csr(Rows),
    ByInput(ByInput),
    ByOutput(ByOutput),
}

/// What the host keeps of a quantised matrix, to give it back as it came: the device may round its scales.
#[derive(Clone)]
struct Rounding {
    bits: Bits,
    group: usize,
    scales: (Float, Vec<u8>),
    /// With their copy on the device, padded as x is.
    input_scales: Option<(InputScales, Arc<Buffer>)>,
    holes: Vec<u32>,
    /// Where dense tiles stand for it.
    mask: Option<Arc<Mask>>,
}

pub struct Matrix {
    device: CudaDevice,
    pub dims: (usize, usize),
    /// That of its kernels, which for a quantised matrix of f32 is bf16.
    float: Float,
    pub nnz: usize,
    layout: Layout,
    rounding: Option<Rounding>,
    planner: Planner,
}

impl Matrix {
    /// The non-zeros of a dense matrix, less those whose byte in `keep` is zero.
    pub fn from_dense(dense: Input, keep: Option<Input>) -> Result<Self> {
        let (gpu, dims) = (dense.gpu()?, dense.1.shape().dims2()?);
        check_dense_dims(dims)?;
        let keep = optional(keep, &gpu, DType::U8, dense.count())?;
        // SAFETY: both inputs were just checked against the size.
        let source = unsafe { RowBitmap::from_dense(&gpu, dense.all_values(&gpu)?, dims, keep) }?;
        if wants_csr(dims, source.nnz, source.float) {
            return Self::from_rows(source.to_rows(&gpu, dims.1)?);
        }
        Self::from_row_bitmap(&gpu, source)
    }

    /// `float` holds the values exactly.
    pub fn upload(device: &CudaDevice, host: Host, float: Float) -> Result<Self> {
        let gpu = Gpu::new(device)?;
        if wants_csr(host.dims(), host.values().len(), float) {
            return Self::from_rows(Rows::upload(device, &host.into_csr(), float)?);
        }
        Self::from_row_bitmap(&gpu, RowBitmap::upload(&gpu, &host.into_bitmask()?, float)?)
    }

    pub fn quantized(
        device: &CudaDevice,
        matrix: &Rounded,
        float: Float,
        order: Order,
    ) -> Result<Self> {
        let (gpu, float) =
            (Gpu::new(device)?, if float == Float::F32 { Float::BF16 } else { float });
        let is_filled = order == Order::Usual && Packed::fills(matrix);
        let (layout, holes) = match order {
            Order::ByInput => (Layout::ByInput(ByInput::upload(&gpu, matrix, float)?), Vec::new()),
            Order::ByOutput => {
                (Layout::ByOutput(ByOutput::upload(&gpu, matrix, float)?), Vec::new())
            }
            Order::Usual => {
                let (packed, holes) = Packed::new(matrix, float);
                (Layout::Tiles(Tiles::upload(&gpu, &packed, matrix.dims(), float)?), holes)
            }
        };
        let (Scales { group, values, inputs }, kind) =
            (matrix.scales(), Float::narrowest(&matrix.scales().values));
        let upload = |scales: &InputScales| -> Result<_> {
            ensure!(
                float.holds(scales),
                "input scales beyond the range of {}: expected a model that runs in bf16 or f32",
                float.name()
            );
            let mut padded = scales.to_vec();
            padded.resize(aligned_stride(padded.len(), float), 1.0);
            Ok((scales.clone(), gpu.upload_values(&padded, float)?.into()))
        };
        let rounding = Some(Rounding {
            input_scales: inputs.as_ref().map(upload).transpose()?,
            bits: matrix.bits(),
            group: *group,
            scales: (kind, kind.to_bytes(values)),
            holes,
            mask: is_filled.then(|| matrix.mask().clone()),
        });
        Ok(Self {
            rounding,
            ..Self::new(&gpu, matrix.dims(), float, matrix.mask().count(), layout)?
        })
    }

    /// A quantised matrix in memory of its own.
    pub fn copied(&self) -> Result<Option<Self>> {
        let gpu = Gpu::new(&self.device)?;
        let layout = match &self.layout {
            Layout::Tiles(tiles) if tiles.format.is_quantized() => {
                Layout::Tiles(tiles.copied(&gpu)?)
            }
            Layout::ByInput(matrix) => Layout::ByInput(matrix.copied(&gpu)?),
            _ => return Ok(None),
        };
        Ok(Some(Self {
            rounding: self.rounding.clone(),
            ..Self::new(&gpu, self.dims, self.float, self.nnz, layout)?
        }))
    }

    /// The rows at some ids, in the type of its kernels, if it is dense int8.
    pub fn look_up(&self, ids: &[u32]) -> Result<Option<CudaStorage>> {
        let (Layout::Tiles(tiles), Some(super::format::Format::DenseInt8)) =
            (&self.layout, self.format())
        else {
            return Ok(None);
        };
        assert!(ids.iter().all(|&id| (id as usize) < self.dims.0));
        let gpu = Gpu::new(&self.device)?;
        let (list, rows) = (gpu.upload(ids)?, gpu.output(self.float, ids.len() * self.dims.1)?);
        // SAFETY: the ids were just checked, and the rows sized.
        unsafe {
            tiles.look_up(&gpu, (list.at, ids.len()), rows.at)?;
            if let Some(scales) = self.input_scales() {
                gpu.scale_inputs(
                    Values { at: rows.at, float: self.float },
                    scales,
                    rows.at,
                    (ids.len(), self.dims.1),
                )?;
            }
        }
        gpu.finish(rows).map(Some)
    }

    fn input_scales(&self) -> Option<&Buffer> {
        self.rounding.as_ref()?.input_scales.as_ref().map(|scales| &*scales.1)
    }

    /// Its levels, if it is quantised.
    pub fn to_rounded(&self) -> Result<Option<Rounded>> {
        let Some(Rounding { bits, group, scales: (kind, bytes), input_scales, holes, mask }) =
            &self.rounding
        else {
            return Ok(None);
        };
        let (gpu, values) = (
            Gpu::new(&self.device)?,
            (
                *bits,
                Scales {
                    group: *group,
                    values: kind.to_floats(bytes),
                    inputs: input_scales.as_ref().map(|own| own.0.clone()),
                },
            ),
        );
        let levels = match &self.layout {
            Layout::Tiles(tiles) => {
                let (packed, cols) = (tiles.download(&gpu)?, self.dims.1);
                Rounded::unpacked(values, self.dims, holes, |strip, band| {
                    packed.unpack((*bits, cols), strip, band)
                })
            }
            Layout::ByInput(matrix) => {
                Rounded::unpacked(values, self.dims, holes, matrix.unpacker(&gpu)?)
            }
            Layout::ByOutput(matrix) => {
                Rounded::unpacked(values, self.dims, holes, matrix.unpacker(&gpu)?)
            }
            _ => unreachable!("no other layout is quantized"),
        }?;
        Ok(Some(match mask {
            Some(mask) => levels.within(mask.clone()),
            None => levels,
        }))
    }

    /// None of the values is zero.
    pub fn from_rows(rows: Rows) -> Result<Self> {
        let (gpu, dims, nnz, float) =
            (Gpu::new(&rows.device)?, rows.places.dims, rows.places.nnz, rows.float);
        match wants_csr(dims, nnz, float) {
            true => Self::new(&gpu, dims, float, nnz, Layout::Csr(rows)),
            false => Self::from_row_bitmap(&gpu, RowBitmap::from_rows(&gpu, &rows)?),
        }
    }

    fn from_row_bitmap(gpu: &Gpu, source: RowBitmap) -> Result<Self> {
        let RowBitmap { dims, float, nnz, .. } = source;
        let layout = match float {
            Float::F32 => Layout::RowBitmap(source),
            _ => Layout::Tiles(Tiles::pack(gpu, &source)?),
        };
        let matrix = Self::new(gpu, dims, float, nnz, layout)?;
        let dense_bytes = dims.0 * dims.1 * float.bytes();
        match &matrix.layout {
            _ if matrix.size_in_bytes() as f64 <= DENSE_SHARE * dense_bytes as f64 => Ok(matrix),
            Layout::Tiles(tiles) => {
                Self::new(gpu, dims, float, nnz, Layout::Dense(tiles.expand(gpu)?))
            }
            Layout::RowBitmap(rows) => {
                Self::new(gpu, dims, float, nnz, Layout::Dense(rows.expand(gpu)?))
            }
            _ => Ok(matrix),
        }
    }

    fn new(
        gpu: &Gpu,
        dims: (usize, usize),
        float: Float,
        nnz: usize,
        layout: Layout,
    ) -> Result<Self> {
        // Products read the weights without waiting: early, or from another thread's stream.
        gpu.stream.synchronize().w()?;
        Ok(Self {
            device: gpu.device.clone(),
            dims,
            float,
            nnz,
            layout,
            rounding: None,
            planner: Planner::default(),
        })
    }

    pub fn size_in_bytes(&self) -> usize {
        (match &self.layout {
            Layout::Tiles(tiles) => tiles.size_in_bytes(),
            Layout::RowBitmap(rows) => rows.size_in_bytes(),
            Layout::Dense(dense) => dense.values.size(),
            Layout::Csr(rows) => rows.places.size_in_bytes() + rows.values.size(),
            Layout::ByInput(matrix) => matrix.tiles.size_in_bytes(),
            Layout::ByOutput(matrix) => matrix.size_in_bytes(),
        }) + self.input_scales().map_or(0, Buffer::size)
    }

    fn with_dense<R>(&self, gpu: &Gpu, using: impl FnOnce(&Dense) -> Result<R>) -> Result<R> {
        match &self.layout {
            Layout::Tiles(tiles) => using(&tiles.expand(gpu)?),
            Layout::RowBitmap(rows) => using(&rows.expand(gpu)?),
            Layout::ByOutput(matrix) => using(&matrix.expand(gpu)?),
            Layout::Dense(dense) => using(dense),
            _ => unreachable!("no other layout passes through a padded matrix"),
        }
    }

    /// For exact values, as is `to_rows`.
    pub fn to_dense(&self) -> Result<CudaStorage> {
        let (gpu, (rows, cols)) = (Gpu::new(&self.device)?, self.dims);
        if let Layout::Csr(own) = &self.layout {
            // SAFETY: these are the places' values.
            return gpu.finish(unsafe { own.places.expand(&gpu, own.values()) }?);
        }
        let result = gpu.output(self.float, rows * cols)?;
        // SAFETY: both have this matrix's size.
        self.with_dense(&gpu, |dense| unsafe {
            gpu.copy_rows((dense.values(), dense.stride), (result.at, cols), self.dims)
        })?;
        gpu.finish(result)
    }

    pub fn to_rows(&self) -> Result<Rows> {
        let (gpu, (rows, cols)) = (Gpu::new(&self.device)?, self.dims);
        match &self.layout {
            Layout::Csr(own) => Ok(own.clone()),
            Layout::RowBitmap(bitmap) => bitmap.to_rows(&gpu, cols),
            _ => self.with_dense(&gpu, |dense| {
                // SAFETY: the padded matrix has this size.
                let padded =
                    unsafe { RowBitmap::from_dense(&gpu, dense.values(), (rows, dense.stride), 0) };
                padded?.to_rows(&gpu, cols)
            }),
        }
    }

    /// Whether `multiply` takes `[cols][tokens]` to `[rows][tokens]`, and not the transposes.
    pub fn takes_columns(&self) -> bool {
        matches!(self.layout, Layout::Csr(..))
    }

    pub fn format(&self) -> Option<super::format::Format> {
        if let Layout::Tiles(tiles) = &self.layout { Some(tiles.format) } else { None }
    }

    /// There is none for a layout that the kernels of experts do not read.
    pub fn as_operand(&self) -> Option<Operand> {
        let bits = self.rounding.as_ref().map_or(16, |own| own.bits.count());
        let (kind, addresses, strip_bytes) = match &self.layout {
            Layout::Tiles(tiles) if tiles.format.is_regular() => {
                let view = tiles.view;
                let addresses =
                    Addresses { levels: view.data, scales: view.row_scales, input_scales: 0 };
                (
                    Kind::Tiled(tiles.format),
                    addresses,
                    Some((view.per_strip * view.capacity) as usize),
                )
            }
            Layout::ByInput(matrix) => {
                (Kind::ByInput(bits, matrix.group_tiles()?), matrix.addresses(), None)
            }
            Layout::ByOutput(matrix) => (Kind::ByOutput(bits), matrix.addresses(), None),
            _ => return None,
        };
        let scales = self.rounding.as_ref().and_then(|own| own.input_scales.as_ref());
        Some(Operand {
            kind,
            float: self.float,
            dims: self.dims,
            addresses: Addresses { input_scales: scales.map_or(0, |own| own.1.at), ..addresses },
            input_scales: scales.map(|own| own.0.clone()),
            strip_bytes,
        })
    }

    /// Every plan that is worth timing for this many tokens. Only tiles have any.
    pub fn plans(&self, tokens: usize) -> Result<Vec<Plan>> {
        let Some(tiles) = self.tiles(tokens) else { return Ok(Vec::new()) };
        Ok(super::candidates::all(tiles, tokens, Gpu::new(&self.device)?.chip()))
    }

    pub fn chosen_plan(&self, tokens: usize) -> Result<Option<Plan>> {
        Ok(self.plan(&Gpu::new(&self.device)?, tokens))
    }

    fn plan(&self, gpu: &Gpu, tokens: usize) -> Option<Plan> {
        Some(self.planner.choose(self.tiles(tokens)?, tokens, gpu.chip()))
    }

    fn tiles(&self, tokens: usize) -> Option<&Tiles> {
        match &self.layout {
            Layout::Tiles(tiles) => Some(tiles),
            Layout::ByInput(matrix) if matrix.takes_plan(tokens) => Some(&matrix.tiles),
            _ => None,
        }
    }

    /// Whether `multiply` takes a rule.
    pub fn selects(&self) -> bool {
        matches!(self.layout, Layout::ByInput(_))
    }

    /// `[tokens][cols]` to `[tokens][rows]`, unless it `takes_columns`, over the inputs that stay under
    /// a rule if it `selects`. No size is zero.
    pub fn multiply(
        &self,
        x: Input,
        bias: Option<Input>,
        rule: Option<Rule>,
    ) -> Result<CudaStorage> {
        assert!(rule.is_none() || self.selects());
        if self.rounding.is_some() && x.0.dtype() == DType::F32 {
            let (x, bias) = (x.in_bf16()?, bias.map(Input::in_bf16).transpose()?);
            let y = self.multiply(
                Input(&x.0, &x.1),
                bias.as_ref().map(|bias| Input(&bias.0, &bias.1)),
                rule,
            )?;
            let count = x.1.shape().elem_count() / self.dims.1 * self.dims.0;
            return y.to_dtype(&candle_core::Layout::contiguous(count), DType::F32);
        }
        let (gpu, (rows, cols), float) = (Gpu::new(&self.device)?, self.dims, self.float);
        let tokens = x.count() / cols;
        check_entries(tokens)?;
        let x = x.values(&gpu, float, tokens * cols)?;
        let bias = optional(bias, &gpu, float.into(), rows)?;
        if let Layout::Csr(own) = &self.layout {
            // SAFETY: x and the bias were just checked.
            return gpu.finish(unsafe {
                own.places.multiply(&gpu, (own.values(), 0), x.at, (1, tokens), bias)
            }?);
        }
        let y = gpu.output(float, tokens * rows)?;
        let plan = self.plan(&gpu, tokens);
        let scales = self.input_scales();
        let mut io = Operands {
            x: x.at,
            bias,
            y: y.at,
            tokens: tokens as u32,
            stride: cols as u32,
            input_scales: scales.map_or(0, |scales| scales.at),
        };
        // SAFETY: x and the bias were just checked, y was just sized, and a chosen plan can run.
        unsafe {
            if let Layout::ByInput(matrix) = &self.layout {
                matrix.multiply(&gpu, &io, rule, plan)?;
                return gpu.finish(y);
            }
            let aligned = gpu.align(x, (tokens, cols))?;
            (io.x, io.stride) = (aligned.at, aligned.stride as u32);
            let _scaled = match scales {
                Some(scales) if !plan.is_some_and(|plan| plan.scales_inputs()) => {
                    let scaled = gpu.buffer(tokens * aligned.stride * float.bytes())?;
                    gpu.scale_inputs(
                        Values { at: io.x, float },
                        scales,
                        scaled.at,
                        (tokens, aligned.stride),
                    )?;
                    (io.x, io.input_scales) = (scaled.at, 0);
                    Some(scaled)
                }
                _ => None,
            };
            match (&self.layout, plan) {
                (Layout::Tiles(tiles), Some(plan)) => plan.run(&gpu, tiles, &io),
                (Layout::RowBitmap(rows), _) if io.tokens <= MOST_F32_TOKENS => {
                    rows.multiply(&gpu, &io)
                }
                _ => self.with_dense(&gpu, |dense| dense.multiply(&gpu, &io)),
            }?;
        }
        gpu.finish(y)
    }
}

fn wants_csr(dims: (usize, usize), nnz: usize, float: Float) -> bool {
    // Below one in 32, an f32 row bitmap spends more on its masks than indices would take.
    is_hypersparse(dims, nnz) || float == Float::F32 && nnz <= dims.0 * dims.1 / 32
}
