//! compressed-tensors' quantised weights: whole numbers or FP8, beside a `weight_scale`.

use super::raw::{Raw, Tensors, float_of};
use super::weight::{Values, Weight};
use super::window::Window;
use crate::element::Float;
use crate::error::{Result, ensure, fail};
use crate::format::Stored;
use crate::format::text::Settings;
use crate::format::{Bitmask, GROUP_UNIT, Host, Mask, Rounded, Scales, padded_to};
use crate::precision::Bits;
use rayon::prelude::*;
use safetensors::Dtype;
use serde_json::Value;
use std::sync::Arc;

/// The numbers that the scales multiply, row-major.
pub struct Unscaled {
    /// The part of the matrix that they are.
    pub window: Window,
    pub numbers: Numbers,
    /// Where the file says which weights are kept.
    pub mask: Option<Arc<Mask>>,
    /// How wide each number is, if they and their zero points are packed into 32-bit words.
    pub packed_bits: Option<usize>,
}

pub enum Numbers {
    Whole(Vec<i8>),
    Floats(Vec<f32>),
}

/// The codes of numbers that are all FP8's, with one code for zero.
fn fp8_codes(values: &[f32]) -> Option<Vec<i8>> {
    let is_fp8 = values.par_iter().all(|&value| Bits::Fp8.nearest(value) == value);
    is_fp8.then(|| values.par_iter().map(|value| Bits::Fp8.code(value + 0.0)).collect())
}

/// Refuses a config whose tensors or settings would give another model than the one that we build.
pub fn check_quantization_config(config: &Settings) -> Result<()> {
    const FORMATS: [&str; 8] = [
        "dense",
        "sparse-bitmask",
        "sparse-24-bitmask",
        "int-quantized",
        "float-quantized",
        "naive-quantized",
        "pack-quantized",
        "mixed-precision",
    ];
    let is_set =
        |value: &Value| !value.is_null() && value.as_object().is_none_or(|map| !map.is_empty());
    for key in ["quantization_config", "compression_config"] {
        let entry = &config[key];
        let method = &entry["quant_method"];
        let is_known = *method == "compressed-tensors"
            || *method == "candle-sparse"
            || !entry["sparsity_config"].is_null();
        ensure!(
            !is_set(entry) || is_known,
            "{key} names the method {method}: expected f32, f16 or bf16 weights, or compressed-tensors"
        );
        for setting in ["kv_cache_scheme", "transform_config", "moe_sparsity_config"] {
            ensure!(!is_set(&entry[setting]), "{key} has a {setting}: expected none");
        }
        let groups: Vec<_> =
            entry["config_groups"].as_object().into_iter().flat_map(|map| map.values()).collect();
        for format in groups
            .iter()
            .copied()
            .chain([entry, &entry["sparsity_config"]])
            .map(|part| &part["format"])
        {
            ensure!(
                format.is_null() || FORMATS.iter().any(|known| format == known),
                "{key} has the format {format}: expected one of {}",
                FORMATS.join(", ")
            );
        }
        for group in groups {
            let (bits, inputs) = (&group["weights"]["num_bits"], &group["input_activations"]);
            ensure!(*bits == 4 || *bits == 8, "{key} has weights of {bits} bits: expected 4 or 8");
            ensure!(
                group["weights"]["dynamic"] != true && group["weights"]["type"] != "codebook",
                "{key} has weights that are dynamic or a codebook: expected stored scales"
            );
            ensure!(
                !is_set(inputs) || inputs["dynamic"] == true && inputs["num_bits"] == 8,
                "{key} has input_activations that are not dynamic 8-bit ones: expected those, or none"
            );
            ensure!(
                !is_set(&group["output_activations"]),
                "{key} has output_activations: expected none"
            );
        }
    }
    Ok(())
}

/// Each `block_structure` of a config: as a list, or as text like `128x128`.
pub fn blocks_in(config: &Settings) -> Vec<[usize; 2]> {
    let groups = ["quantization_config", "compression_config"]
        .map(|key| config[key]["config_groups"].as_object());
    let block = |group: &Value| match &group["weights"]["block_structure"] {
        Value::String(text) => text
            .split_once('x')
            .and_then(|(down, across)| Some([down.parse().ok()?, across.parse().ok()?])),
        sizes => serde::Deserialize::deserialize(sizes).ok(),
    };
    let all = groups.into_iter().flatten().flat_map(|groups| groups.values()).filter_map(block);
    Vec::from_iter(
        all.filter(|block| !block.contains(&0)).collect::<std::collections::BTreeSet<_>>(),
    )
}

/// The rows and the columns that share each of so many scales. The last blocks may be short, so their size follows
/// from the shapes only where those leave no doubt.
fn block_of(
    [rows, cols]: [usize; 2],
    [down, across]: [usize; 2],
    stated: &[[usize; 2]],
) -> Result<[usize; 2]> {
    let fitting = stated
        .iter()
        .filter(|block| [rows.div_ceil(block[0]), cols.div_ceil(block[1])] == [down, across]);
    let mut fitting = Vec::from_iter(fitting.map(|block| [block[0].min(rows), block[1].min(cols)]));
    fitting.dedup();
    let is_plain = |size: usize, count: usize| {
        count == 1 || size.is_multiple_of(count) && (size / count).is_power_of_two()
    };
    match fitting[..] {
        [block] => Ok(block),
        [] if down == rows && cols.is_multiple_of(across)
            || is_plain(rows, down) && is_plain(cols, across) =>
        {
            Ok([rows / down, cols / across])
        }
        _ => fail!(
            "a weight_scale of shape [{down}, {across}]: expected one that divides [{rows}, {cols}] into rows or \
             groups, or fits one block_structure of config.json, which `io::Checkpoint` reads"
        ),
    }
}

/// Number `index` of the packed `words`, in which the lowest level is stored as zero.
fn unpacked(words: impl Fn(usize) -> i64, index: usize, bits: usize) -> i8 {
    let field = words(index * bits / 32) >> (index * bits % 32) & ((1 << bits) - 1);
    (field - (1 << (bits - 1))) as i8
}

/// The format `pack-quantized`.
pub fn read_packed(source: &dyn Tensors, name: &str, window: Option<&Window>) -> Result<Unscaled> {
    let [rows, cols] = source.stored_shape(&format!("{name}_shape"))?[..] else {
        fail!("\"{name}_shape\" is no matrix's: expected two sizes")
    };
    let name = format!("{name}_packed");
    let whole = window.is_none().then(|| source.read(&name, Dtype::I64)).transpose()?;
    let (dtype, shape) = whole
        .as_ref()
        .map_or_else(|| source.header(&name), |raw| Ok((raw.dtype, raw.shape.clone())))?;
    let fits = |bits: &usize| shape == [rows, (cols * bits).div_ceil(32)];
    let (Some(bits), Dtype::I32 | Dtype::I64) = ([4, 8].into_iter().find(fits), dtype) else {
        fail!(
            "{name:?} is {shape:?} of {dtype:?}: expected {rows} x {cols} numbers of 4 or 8 bits, in I32"
        )
    };
    let window = window.cloned().unwrap_or(Window::all((rows, cols)));
    let in_words = window.in_groups(32 / bits);
    let words = whole.map_or_else(|| in_words.read(source, &name), Ok)?.integers()?;
    let mut levels = Vec::with_capacity(window.rows.len() * window.cols.len());
    for row in words.chunks(in_words.cols.len()) {
        levels.extend(
            window
                .cols
                .clone()
                .map(|column| unpacked(|at| row[at - in_words.cols.start], column, bits)),
        );
    }
    Ok(Unscaled { window, numbers: Numbers::Whole(levels), mask: None, packed_bits: Some(bits) })
}

/// The tensors that go with the numbers.
pub struct Scaling {
    pub scale: Raw,
    pub zero_point: Option<Raw>,
    /// For each column, its group.
    pub g_idx: Option<Raw>,
}

impl Scaling {
    /// The kernels take levels without zero points, in groups of their own kinds. Any other
    /// weight widens to the type of its scales.
    pub fn apply(self, unscaled: Unscaled, blocks: &[[usize; 2]]) -> Result<Weight> {
        let Unscaled { window, numbers, mask, packed_bits } = unscaled;
        let ((rows, cols), dims) = (window.whole, window.dims());
        let Some(float) = float_of(self.scale.dtype) else {
            fail!("a weight_scale of {:?}: expected f32, f16 or bf16", self.scale.dtype)
        };
        let (down, across) = match self.scale.shape[..] {
            [] | [1] => (1, 1),
            [down @ (1..), across @ (1..)] => (down, across),
            _ => fail!(
                "a weight_scale of shape {:?}: expected one that divides [{rows}, {cols}]",
                self.scale.shape
            ),
        };
        let (scales, [height, group]) =
            (self.scale.floats()?, block_of([rows, cols], [down, across], blocks)?);
        let zeros = self.zero_points((down, across), packed_bits)?;
        let groups = self.groups(cols, across, group)?;
        let first_of = |row: usize| row / height * across;
        let is_in_order = (0..cols).all(|at| groups[at] == at / group);
        if is_in_order {
            window.check_groups(group, "scale's group")?;
        }
        let is_plain = is_in_order && zeros.iter().all(|&zero| zero == 0.0);
        let rounded = |bits: Bits, levels: Vec<i8>| {
            let mask =
                mask.clone().map_or_else(|| mask_of(&levels, dims, bits).map(Arc::new), Ok)?;
            let own = window.in_groups(group).cols;
            let values = window
                .rows
                .clone()
                .flat_map(|row| &scales[first_of(row)..][own.clone()])
                .copied()
                .collect();
            let matrix = Rounded::new(bits, mask, levels, Scales { group, values, inputs: None })?;
            matrix.check_range(float)?;
            Ok(Weight {
                shape: vec![dims.0, dims.1],
                values: Values::Matrix(Stored::Levels(matrix), float),
            })
        };
        let mut values = match numbers {
            Numbers::Whole(levels) => {
                match narrowest_bits(&levels, across, group).filter(|_| is_plain) {
                    Some(bits) => return rounded(bits, levels),
                    None => levels.into_iter().map(f32::from).collect(),
                }
            }
            Numbers::Floats(values) => {
                match (is_plain && across == 1).then(|| fp8_codes(&values)).flatten() {
                    Some(codes) => return rounded(Bits::Fp8, codes),
                    None => values,
                }
            }
        };
        for (row, values) in window.rows.zip(values.chunks_mut(dims.1)) {
            let (scales, zeros) = (&scales[first_of(row)..], &zeros[first_of(row)..]);
            for (value, &group) in values.iter_mut().zip(&groups[window.cols.start..]) {
                *value = float.round(float.round(*value - zeros[group]) * scales[group]);
            }
        }
        widened(&values, dims, float, mask.is_some())
    }

    fn zero_points(
        &self,
        (down, across): (usize, usize),
        packed_bits: Option<usize>,
    ) -> Result<Vec<f32>> {
        let Some(raw) = &self.zero_point else { return Ok(vec![0.0; down * across]) };
        // Only the zero points of rows and groups are packed, and those along the rows.
        if let Some(bits) =
            packed_bits.filter(|bits| down > 1 && raw.shape == [(down * bits).div_ceil(32), across])
        {
            let words = raw.integers()?;
            let zero =
                |at: usize| unpacked(|word| words[word * across + at % across], at / across, bits);
            return Ok((0..down * across).map(|at| zero(at).into()).collect());
        }
        let zeros = raw.floats()?;
        ensure!(
            zeros.len() == down * across,
            "a weight_zero_point of shape {:?}: expected that of its scale",
            raw.shape
        );
        Ok(zeros)
    }

    /// Each column's group.
    fn groups(&self, cols: usize, across: usize, width: usize) -> Result<Vec<usize>> {
        match self.g_idx.as_ref().map(Raw::integers).transpose()? {
            // -1 stands for a model whose columns were never reordered.
            Some(groups) if !groups.contains(&-1) => {
                let is_valid =
                    groups.len() == cols && groups.iter().all(|&group| (group as usize) < across);
                ensure!(is_valid, "a weight_g_idx: expected {cols} groups below {across}");
                Ok(groups.into_iter().map(|group| group as usize).collect())
            }
            _ => Ok((0..cols).map(|column| column / width).collect()),
        }
    }
}

fn narrowest_bits(levels: &[i8], groups: usize, group: usize) -> Option<Bits> {
    let fits_four = levels.iter().all(|level| (-8..8).contains(level));
    match groups {
        1 if !fits_four => Some(Bits::Eight),
        _ => (fits_four && (groups == 1 || group.is_multiple_of(GROUP_UNIT))).then_some(Bits::Four),
    }
}

/// For a file that has its removed weights among the levels, as zeros.
fn mask_of(levels: &[i8], dims: (usize, usize), bits: Bits) -> Result<Mask> {
    let nonzeros = Mask::of(levels, dims, |&level| level != 0)?;
    // Rounding alone leaves up to a quarter of four-bit levels at zero.
    let most_kept = if bits == Bits::Four { 0.55 } else { 0.78 };
    let kept = nonzeros.count() as f64 / levels.len() as f64;
    if dims.1.is_multiple_of(8) && kept > 0.3 && nonzeros.fullest_group(4) <= 2 {
        let two_of_four = |byte: &u8| {
            (padded_to((byte & 15).into(), 2) | padded_to((byte >> 4).into(), 2) << 4) as u8
        };
        return Mask::from_bytes(dims, nonzeros.bytes().iter().map(two_of_four).collect());
    }
    if kept <= most_kept { Ok(nonzeros) } else { Mask::full(dims) }
}

fn widened(values: &[f32], dims: (usize, usize), float: Float, is_sparse: bool) -> Result<Weight> {
    let (host, shape) =
        (Host::Bitmask(Bitmask::from_dense(values, dims, None)?), vec![dims.0, dims.1]);
    host.check_finite()?;
    Ok(match is_sparse {
        true => Weight { shape, values: Values::Matrix(Stored::Exact(host), float) },
        false => Weight::dense(Raw::of_floats(values, float, shape)),
    })
}
