//! The tensors of format versions 2 and 3: our own rounded layers, and layers that skip inputs.

use super::raw::{Raw, Tensors};
use super::window::Window;
use crate::element::Float;
use crate::error::{Error, Result, ensure, fail};
use crate::format::{Mask, Rounded, Scales, unpack_levels};
use crate::precision::Bits;
use safetensors::Dtype;

/// What follows a layer's name and a dot. A layer with no weight removed has no `places`.
pub const PARTS: [&str; 5] = ["rounding", "levels", "level_scales", "places", INPUT_SCALES];
/// From version 3.
pub const INPUT_SCALES: &str = "input_scales";
pub const THRESHOLD: &str = "input_threshold";
const FLOATS: [Float; 3] = [Float::F32, Float::F16, Float::BF16];

/// The tensor `rounding`.
pub struct Header {
    pub shape: Vec<usize>,
    pub bits: Bits,
    pub float: Float,
    group: usize,
    has_input_scales: bool,
}

impl Header {
    pub fn read(source: &dyn Tensors, start: &str) -> Result<Self> {
        let numbers = source.integers(&format!("{start}rounding"))?;
        let kind = numbers.first().copied().and_then(Rounded::kind_of_tag);
        let (Some((bits, has_input_scales)), &[_, group @ (1..), float @ 0..3, ref sizes @ ..]) =
            (kind, &numbers[..])
        else {
            fail!(
                "a rounding of {:?}: expected 4 or 8 bits or 43 for FP8, a group, and a type below 3",
                &numbers[..numbers.len().min(8)]
            )
        };
        ensure!(
            (2..=3).contains(&sizes.len()) && sizes.iter().all(|&size| size > 0),
            "a rounded weight of shape {:?}: expected two or three positive sizes",
            &sizes[..sizes.len().min(8)]
        );
        let shape: Vec<_> = sizes.iter().map(|&size| size as usize).collect();
        crate::format::check_dense_dims(super::raw::as_matrix(&shape))?;
        Ok(Self {
            shape,
            bits,
            float: FLOATS[float as usize],
            group: group as usize,
            has_input_scales,
        })
    }

    /// With the input scales of all the matrix's columns.
    fn scales(&self, source: &dyn Tensors, start: &str, values: Vec<f32>) -> Result<Scales> {
        let (name, cols) = (format!("{start}{INPUT_SCALES}"), self.shape[self.shape.len() - 1]);
        ensure!(
            self.has_input_scales || !source.has(&name),
            "{name:?} beside a rounding that has no input scales"
        );
        let inputs =
            self.has_input_scales.then(|| source.read(&name, Dtype::F32)?.floats()).transpose()?;
        let count = inputs.as_ref().map_or(cols, Vec::len);
        ensure!(count == cols, "{count} input scales: expected {cols}");
        Ok(Scales { group: self.group, values, inputs: inputs.map(Into::into) })
    }
}

pub fn read(source: &dyn Tensors, start: &str, header: &Header) -> Result<Rounded> {
    let (part, dims) = (|part| format!("{start}{part}"), super::raw::as_matrix(&header.shape));
    let mask = places(source, start, dims)?;
    let (bytes, count) =
        (source.bytes(&part("levels"))?, mask.as_ref().map_or(dims.0 * dims.1, Mask::count));
    let expected = (count * header.bits.count()).div_ceil(8);
    ensure!(bytes.len() == expected, "{} bytes of levels: expected {expected}", bytes.len());
    let mask = mask.map_or_else(|| Mask::full(dims), Ok)?;
    let values = source.read(&part("level_scales"), Dtype::F32)?.floats()?;
    let matrix =
        Rounded::from_packed(header.bits, mask, bytes, header.scales(source, start, values)?)?;
    matrix.check_range(header.float).map(|()| matrix)
}

/// As `read`, for a window of a matrix.
pub fn read_window(
    source: &dyn Tensors,
    start: &str,
    header: &Header,
    window: &Window,
) -> Result<Rounded> {
    let (part, &Header { bits, group, float, .. }) = (|part| format!("{start}{part}"), header);
    window.check_groups(group, "scale's group")?;
    let (whole, each) = (places(source, start, window.whole)?, 8 / bits.count());
    let expected =
        whole.as_ref().map_or(window.whole.0 * window.whole.1, Mask::count).div_ceil(each);
    let (dtype, shape) = source.header(&part("levels"))?;
    ensure!(
        dtype == Dtype::U8 && shape == [expected],
        "levels of {dtype:?} {shape:?}: expected U8 [{expected}]"
    );
    let (mask, spans) = match whole {
        Some(whole) => window.of_mask(&whole)?,
        None => (Mask::full(window.dims())?, window.spans()),
    };
    let in_bytes: Vec<_> =
        spans.iter().map(|span| span.start / each..span.end.div_ceil(each)).collect();
    let raw = source.read_spans(&part("levels"), &in_bytes)?;
    let (codes, mut levels, mut at) = (unpack_levels(bits, raw.bytes), Vec::new(), 0);
    for (span, bytes) in spans.iter().zip(in_bytes) {
        levels.extend_from_slice(&codes[at + span.start % each..][..span.len()]);
        at += bytes.len() * each;
    }
    let values = window.in_groups(group).read(source, &part("level_scales"))?.floats()?;
    let levels = mask.scatter(&levels)?;
    let scales = header.scales(source, start, values)?;
    let scales = Scales { inputs: scales.inputs_in(window.cols.clone()), ..scales };
    let matrix = Rounded::new(bits, mask.into(), levels, scales)?;
    matrix.check_range(float).map(|()| matrix)
}

/// `None` where no weight is removed.
fn places(source: &dyn Tensors, start: &str, dims: (usize, usize)) -> Result<Option<Mask>> {
    let name = format!("{start}places");
    source.has(&name).then(|| Mask::from_bytes(dims, source.bytes(&name)?)).transpose()
}

/// The parts that `read` takes, by the ends of their names.
pub fn parts_of(matrix: &Rounded, float: Float, shape: &[usize]) -> Vec<(&'static str, Raw)> {
    let (mask, scales, rows) = (matrix.mask(), matrix.scales(), matrix.dims().0);
    let levels = matrix.packed_levels();
    let code = FLOATS.iter().position(|&other| other == float).unwrap_or(0);
    let bytes = |shape, bytes| Raw { dtype: Dtype::U8, shape, bytes };
    let places = || bytes(vec![rows, mask.bytes().len() / rows], mask.bytes().to_vec());
    let floats = |values: &[f32], shape| Raw::of_floats(values, Float::narrowest(values), shape);
    let parts = [
        Some(Raw::of_sizes([&[matrix.tag(), scales.group, code], shape].concat())),
        Some(bytes(vec![levels.len()], levels)),
        Some(floats(&scales.values, vec![rows, matrix.groups()])),
        (!mask.is_full()).then(places),
        scales.inputs.as_ref().map(|inputs| floats(inputs, vec![inputs.len()])),
    ];
    PARTS.into_iter().zip(parts).filter_map(|(name, part)| Some((name, part?))).collect()
}

/// Inputs of no more than a magnitude are skipped.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Threshold {
    pub magnitude: f32,
    /// The share of the calibration's inputs that it skipped.
    pub share: f32,
}

impl Threshold {
    /// That of the layer whose tensors' names have this start, if it has one.
    pub fn read(source: &dyn Tensors, start: &str) -> Result<Option<Self>> {
        let name = format!("{start}{THRESHOLD}");
        if !source.has(&name) {
            return Ok(None);
        }
        let threshold = Self::new(&source.read(&name, Dtype::F32)?.floats()?);
        threshold.map(Some).map_err(|error| Error::new(format!("{name:?}: {error}")))
    }

    /// From its magnitude and its share.
    pub fn new(numbers: &[f32]) -> Result<Self> {
        match *numbers {
            [magnitude @ 0.0..=f32::MAX, share @ 0.0..=1.0] => Ok(Self { magnitude, share }),
            _ => fail!("expected a finite threshold from 0, and a share from 0 to 1"),
        }
    }

    pub fn to_raw(self) -> Raw {
        Raw::of_floats(&[self.magnitude, self.share], Float::F32, vec![2])
    }
}
