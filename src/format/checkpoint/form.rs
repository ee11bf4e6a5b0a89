//! The tensors that each tool stores in place of a weight or a bias.
//!
//! | For `fc.weight` | Written by |
//! |---|---|
//! | `fc.shape`, `fc.compressed`, `fc.bitmask`, `fc.row_offsets` | us, and compressed-tensors from 0.9 |
//! | the same without offsets, with zeros among the values | its `sparse-24-bitmask` |
//! | `fc.weight.shape` and so on, for any tensor | compressed-tensors up to 0.8 |
//! | `fc.weight_orig`, `fc.weight_mask` | `torch.nn.utils.prune` |
//! | `fc.rounding`, `fc.levels`, `fc.level_scales`, `fc.places` | us, from version 2 |
//! | `fc.kernel_shape`, beside either kind of our own | us, for a convolution, from version 3 |
//! | `fc.weight_scale`, beside the weight, a bitmask, or `fc.weight_packed` | compressed-tensors |

use super::files::{VERSION_KEY, check_version};
use super::levels::{self, Header};
use super::raw::{Raw, Tensors, as_matrix, float_of};
use super::scaled::{Numbers, Scaling, Unscaled, read_packed};
use super::weight::{Values, Weight};
use super::window::Window;
use crate::element::Float;
use crate::error::{Result, ensure, fail};
use crate::format::Stored;
use crate::format::{Bitmask, Host, Mask, first_non_finite, matrix_dims};
use safetensors::Dtype;
use std::collections::{BTreeMap, BTreeSet};

const BITMASK_PARTS: [&str; 4] = ["shape", "compressed", "bitmask", "row_offsets"];
/// Parts that no model has as tensors of its own, so that one of them alone shows a damaged layer.
const TELLING_PARTS: [&str; 4] = ["compressed", "row_offsets", "level_scales", levels::THRESHOLD];
const TELLING_ENDINGS: [&str; 4] = ["orig", "mask", "scale", "shape"];
const SCALE_PARTS: [&str; 3] = ["scale", "zero_point", "g_idx"];
/// Stands between the parts and the name of a tensor that is called neither `weight` nor `bias`.
pub const STACK: &str = "stack";
/// The part that has a convolution's dense shape. Its other parts are those of its matrix.
pub const KERNEL_SHAPE: &str = "kernel_shape";
/// Follows the name of an embedding, for the layer that a model makes of the same tensor.
pub const TIED: &str = "as_layer";
/// Follows the name of a head, for the two layers of its screen.
pub const SCREEN: &str = "logit_screen";
/// Follows the name of a gated MLP or a layer of experts, if it skips neurons.
pub const NEURON_CUTOFFS: &str = "neuron_cutoffs";
/// Tensors of a layer that change its result, in formats that we do not read.
const UNKNOWN_PARTS: [&str; 16] = [
    "weight_scale_inv",
    "weight_scale_2",
    "weight_global_scale",
    "weight_scaler",
    "scale_weight",
    "scale_packed",
    "input_scale",
    "input_zero_point",
    "input_global_scale",
    "output_scale",
    "qweight",
    "qzeros",
    "W_q",
    "SCB",
    "weight.absmax",
    "weight.quant_map",
];

/// How the tensor `name` is stored.
pub struct Form {
    name: String,
    storage: Storage,
    is_scaled: bool,
}

enum Storage {
    Plain,
    OriginalAndMask,
    Packed,
    /// These two hold the start of their parts' names.
    Bitmask(String),
    Levels(String),
}

impl Form {
    /// `name` is a whole name, such as `fc.weight`. There is none if the source lacks the tensor.
    pub fn of(source: &dyn Tensors, name: &str) -> Result<Option<Self>> {
        let layer =
            name.strip_suffix("weight").filter(|start| start.is_empty() || start.ends_with('.'));
        let mut unknown =
            layer.into_iter().flat_map(|layer| UNKNOWN_PARTS.map(|part| format!("{layer}{part}")));
        if let Some(part) = unknown.find(|part| source.has(part)) {
            fail!(
                "the tensor {part:?} belongs to a quantised format that candle-sparse does not read"
            );
        }
        let starts = || {
            layer
                .map(String::from)
                .into_iter()
                .chain([format!("{name}."), format!("{name}.{STACK}.")])
        };
        let start_of = |part: &str| starts().find(|start| source.has(&format!("{start}{part}")));
        let storage = if source.has(name) {
            Storage::Plain
        } else if let Some(start) = start_of("bitmask") {
            Storage::Bitmask(start)
        } else if let Some(start) = start_of("rounding") {
            Storage::Levels(start)
        } else if source.has(&format!("{name}_mask")) && source.has(&format!("{name}_orig")) {
            Storage::OriginalAndMask
        } else if layer.is_some() && source.has(&format!("{name}_packed")) {
            Storage::Packed
        } else {
            let own = starts().flat_map(|start| TELLING_PARTS.map(|part| format!("{start}{part}")));
            let beside =
                layer.iter().flat_map(|_| TELLING_ENDINGS.map(|ending| format!("{name}_{ending}")));
            // PyTorch's spectral norm has a `weight_orig` too.
            let left = own
                .chain(beside)
                .chain([format!("{name}_orig")])
                .find(|part| source.has(part) && !source.has(&format!("{name}_u")));
            return left.map_or(Ok(None), |part| {
                fail!("the tensor {part:?} is a part of {name:?}, whose other parts are missing")
            });
        };
        let is_scaled = matches!(storage, Storage::Packed)
            || layer.is_some() && Self::of(source, &format!("{name}_scale"))?.is_some();
        Ok(Some(Self { name: name.into(), storage, is_scaled }))
    }

    /// The same, for a tensor that must be there.
    pub fn required(source: &dyn Tensors, name: &str) -> Result<Self> {
        Self::of(source, name)?.map_or_else(|| fail!("no tensor {name:?}"), Ok)
    }

    /// Whether the tensor is stored as itself, with nothing beside it.
    pub fn is_plain(&self) -> bool {
        matches!(self.storage, Storage::Plain) && !self.is_scaled
    }

    /// Whether it takes fewer bytes than its dense form.
    pub fn is_compressed(&self) -> bool {
        self.is_scaled || !matches!(self.storage, Storage::Plain | Storage::OriginalAndMask)
    }

    /// The name of its part that has a convolution's dense shape, if it is stored as one's matrix.
    pub fn kernel_part(&self, source: &dyn Tensors) -> Option<String> {
        let (Storage::Bitmask(start) | Storage::Levels(start)) = &self.storage else { return None };
        Some(format!("{start}{KERNEL_SHAPE}")).filter(|name| source.has(name))
    }

    /// That shape, for a matrix of the shape `stored`.
    fn kernel_shape(&self, source: &dyn Tensors, stored: &[usize]) -> Result<Option<Vec<usize>>> {
        let Some(name) = self.kernel_part(source) else { return Ok(None) };
        let shape = Vec::from_iter(
            source.integers(&name)?.into_iter().take(5).map(|size| size.max(0) as usize),
        );
        ensure!(
            (3..=4).contains(&shape.len()) && stored == <[usize; 2]>::from(matrix_dims(&shape)),
            "{name:?} is {shape:?}: expected the three or four sizes of a kernel whose matrix is {stored:?}"
        );
        Ok(Some(shape))
    }

    /// The tensors that hold it.
    pub fn parts(&self, source: &dyn Tensors) -> Result<Vec<String>> {
        let name = &self.name;
        let mut parts = match &self.storage {
            Storage::Plain => vec![name.clone()],
            Storage::OriginalAndMask => vec![format!("{name}_orig"), format!("{name}_mask")],
            Storage::Packed => vec![format!("{name}_packed"), format!("{name}_shape")],
            Storage::Bitmask(start) => BITMASK_PARTS.map(|part| format!("{start}{part}")).into(),
            Storage::Levels(start) => levels::PARTS.map(|part| format!("{start}{part}")).into(),
        };
        for part in SCALE_PARTS.into_iter().filter(|_| self.is_scaled) {
            let form = Self::of(source, &format!("{name}_{part}"))?;
            parts.extend(form.map_or(Ok(Vec::new()), |form| form.parts(source))?);
        }
        parts.extend(self.kernel_part(source));
        parts.retain(|part| source.has(part));
        Ok(parts)
    }

    /// The shape and, unless it holds other numbers than floats of ours, the type of its dense form.
    pub fn header(&self, source: &dyn Tensors) -> Result<(Vec<usize>, Option<Float>)> {
        let (shape, float) = self.stored_header(source)?;
        Ok((self.kernel_shape(source, &shape)?.unwrap_or(shape), float))
    }

    fn stored_header(&self, source: &dyn Tensors) -> Result<(Vec<usize>, Option<Float>)> {
        let name = &self.name;
        let (dtype, shape) = match &self.storage {
            Storage::Plain => source.header(name)?,
            Storage::OriginalAndMask => source.header(&format!("{name}_orig"))?,
            Storage::Packed => (Dtype::I32, source.stored_shape(&format!("{name}_shape"))?),
            Storage::Bitmask(start) => (
                source.header(&format!("{start}compressed"))?.0,
                source.stored_shape(&format!("{start}shape"))?,
            ),
            Storage::Levels(start) => {
                return Header::read(source, start)
                    .map(|header| (header.shape, Some(header.float)));
            }
        };
        if self.is_scaled {
            return Ok((
                shape,
                Self::required(source, &format!("{name}_scale"))?.header(source)?.1,
            ));
        }
        self.check_unscaled(dtype, &shape).map(|()| (shape, float_of(dtype)))
    }

    /// Whole numbers and FP8 mean nothing as weights without the scales that another tool knows.
    fn check_unscaled(&self, dtype: Dtype, shape: &[usize]) -> Result<()> {
        let is_float = float_of(dtype).is_some() || dtype == Dtype::F64;
        let is_weight = shape.len() >= 2 && self.name.rsplit('.').next() == Some("weight");
        let is_fp8 = matches!(dtype, Dtype::F8_E4M3 | Dtype::F8_E5M2);
        ensure!(
            is_float || self.is_plain() && !is_weight && !is_fp8,
            "{:?} holds {dtype:?} with no weight_scale: expected f32, f16 or bf16",
            self.name
        );
        Ok(())
    }

    pub fn read(&self, source: &dyn Tensors) -> Result<Weight> {
        let Weight { shape, values } = self.read_stored(source)?;
        Ok(match (self.kernel_shape(source, &shape)?, values) {
            (Some(shape), Values::Matrix(matrix, float)) => {
                Weight { shape, values: Values::Convolution(matrix, float) }
            }
            (_, values) => Weight { shape, values },
        })
    }

    fn read_stored(&self, source: &dyn Tensors) -> Result<Weight> {
        if self.is_scaled {
            return self.read_scaled(source, None);
        }
        let name = &self.name;
        let sparse = |shape, host: Host, dtype| {
            host.check_finite()?;
            Ok(Weight {
                shape,
                values: Values::Matrix(Stored::Exact(host), float_of(dtype).unwrap_or(Float::F32)),
            })
        };
        match &self.storage {
            Storage::Plain | Storage::Packed => {
                let raw = source.read(name, Dtype::F32)?;
                self.check_unscaled(raw.dtype, &raw.shape).map(|()| Weight::dense(raw))
            }
            Storage::OriginalAndMask => {
                let [original, mask] =
                    ["orig", "mask"].map(|part| source.read(&format!("{name}_{part}"), Dtype::F32));
                let (original, mask) = (original?, mask?);
                self.check_unscaled(original.dtype, &original.shape)?;
                ensure!(
                    mask.shape == original.shape,
                    "a mask of shape {:?}: expected {:?}",
                    mask.shape,
                    original.shape
                );
                let masked: Vec<_> =
                    original.floats()?.iter().zip(mask.floats()?).map(|(a, b)| a * b).collect();
                let host =
                    Host::Bitmask(Bitmask::from_dense(&masked, as_matrix(&mask.shape), None)?);
                sparse(mask.shape, host, original.dtype)
            }
            Storage::Bitmask(start) => {
                let (values, shape, mask) = read_bitmask(source, start, None)?;
                self.check_unscaled(values.dtype, &values.shape)?;
                sparse(shape, Host::at_mask(mask.into(), values.floats()?), values.dtype)
            }
            Storage::Levels(start) => {
                let header = Header::read(source, start)?;
                let values = Values::Matrix(
                    Stored::Levels(levels::read(source, start, &header)?),
                    header.float,
                );
                Ok(Weight { shape: header.shape, values })
            }
        }
    }

    fn read_scaled(&self, source: &dyn Tensors, window: Option<&Window>) -> Result<Weight> {
        let name = &self.name;
        let of_raw = |raw: Raw, shape: Vec<usize>, mask: Option<Mask>| {
            let [rows @ (1..), cols @ (1..)] = shape[..] else {
                fail!("a weight_scale beside a weight of shape {shape:?}: expected a matrix")
            };
            let numbers = match (raw.dtype, &mask) {
                (Dtype::I8, None) => Numbers::Whole(bytemuck::cast_vec(raw.bytes)),
                (Dtype::I8, Some(mask)) => {
                    Numbers::Whole(mask.scatter(bytemuck::cast_slice(&raw.bytes))?)
                }
                // A source that hides its types gives FP8 as f32.
                (Dtype::F8_E4M3 | Dtype::F32, _)
                    if raw.dtype != Dtype::F32 || source.hides_types() =>
                {
                    let values = raw.floats()?;
                    Numbers::Floats(
                        mask.as_ref().map_or(Ok(values.clone()), |mask| mask.scatter(&values))?,
                    )
                }
                (other, _) => {
                    fail!("\"{name}_scale\" beside values of {other:?}: expected I8 or F8_E4M3")
                }
            };
            let window = window.cloned().unwrap_or(Window::all((rows, cols)));
            Ok(Unscaled { window, numbers, mask: mask.map(Into::into), packed_bits: None })
        };
        let unscaled = match &self.storage {
            Storage::Packed => read_packed(source, name, window),
            Storage::Plain => {
                let raw = window
                    .map_or_else(|| source.read(name, Dtype::F32), |own| own.read(source, name))?;
                let shape = raw.shape.clone();
                of_raw(raw, shape, None)
            }
            Storage::Bitmask(start) => {
                let (raw, shape, mask) = read_bitmask(source, start, window)?;
                of_raw(raw, shape, Some(mask))
            }
            _ => fail!("\"{name}_scale\" beside a weight that takes none"),
        };
        let optional = |part: &str, wanted| {
            let name = format!("{name}_{part}");
            source.has(&name).then(|| source.read(&name, wanted)).transpose()
        };
        let scaling = Scaling {
            scale: Self::required(source, &format!("{name}_scale"))?.read(source)?.into_raw()?,
            zero_point: optional("zero_point", Dtype::I64)?,
            g_idx: optional("g_idx", Dtype::I64)?,
        };
        scaling.apply(unscaled?, source.scale_blocks())
    }

    /// A part of a matrix.
    pub fn read_window(&self, source: &dyn Tensors, window: &Window) -> Result<Weight> {
        let (shape, float) = (
            vec![window.rows.len(), window.cols.len()],
            self.header(source)?.1.unwrap_or(Float::F32),
        );
        let values = match &self.storage {
            _ if self.is_scaled => return self.read_scaled(source, Some(window)),
            Storage::Plain | Storage::Packed => Values::Dense(window.read(source, &self.name)?),
            Storage::OriginalAndMask => {
                let [original, mask] = ["orig", "mask"]
                    .map(|part| window.read(source, &format!("{}_{part}", self.name))?.floats());
                let masked: Vec<_> = original?.iter().zip(mask?).map(|(a, b)| a * b).collect();
                ensure!(
                    first_non_finite(&masked).is_none(),
                    "the weights hold NaN or infinity: expected finite numbers"
                );
                Values::Dense(Raw::of_floats(&masked, float, shape.clone()))
            }
            Storage::Bitmask(start) => {
                let (values, _, mask) = read_bitmask(source, start, Some(window))?;
                let part = Host::at_mask(mask.into(), values.floats()?);
                part.check_finite().map(|()| Values::Matrix(Stored::Exact(part), float))?
            }
            Storage::Levels(start) => Values::Matrix(
                Stored::Levels(levels::read_window(
                    source,
                    start,
                    &Header::read(source, start)?,
                    window,
                )?),
                float,
            ),
        };
        Ok(Weight { shape, values })
    }

    /// Whether a matrix keeps two of every four, to judge by its first rows.
    pub fn is_two_four(&self, source: &dyn Tensors, whole: (usize, usize)) -> Result<bool> {
        let first = Window { rows: 0..whole.0.min(16), ..Window::all(whole) };
        let values = self.read_window(source, &first)?.into_raw()?.floats()?;
        let mask = Mask::of(&values, first.dims(), |&value| value != 0.0)?;
        Ok(mask.fullest_group(4) == 2 && 3 * mask.count() > values.len())
    }
}

/// The values, the dense shape and the mask of a bitmask, or of a window of it.
fn read_bitmask(
    source: &dyn Tensors,
    start: &str,
    window: Option<&Window>,
) -> Result<(Raw, Vec<usize>, Mask)> {
    let name = format!("{start}compressed");
    let Some(window) = window else {
        let values = source.read(&name, Dtype::F32)?;
        return read_mask(source, start, &values.shape).map(|(shape, mask)| (values, shape, mask));
    };
    let whole = read_mask(source, start, &source.header(&name)?.1)?.1;
    let (mask, spans) = window.of_mask(&whole)?;
    Ok((source.read_spans(&name, &spans)?, vec![mask.dims().0, mask.dims().1], mask))
}

/// The dense shape and the checked bits of a bitmask whose values have the shape `of_values`.
fn read_mask(source: &dyn Tensors, start: &str, of_values: &[usize]) -> Result<(Vec<usize>, Mask)> {
    let shape = source.stored_shape(&format!("{start}shape"))?;
    let mask = Mask::from_bytes(as_matrix(&shape), source.bytes(&format!("{start}bitmask"))?)?;
    let (values, set) = (of_values.iter().product::<usize>(), mask.count());
    ensure!(values == set, "{values} values: expected {set}, one for each set bit");
    let name = format!("{start}row_offsets");
    if source.has(&name) {
        let (offsets, rows) = (source.integers(&name)?, mask.dims().0);
        ensure!(offsets.len() == rows, "{} row offsets: expected {rows}", offsets.len());
        for (row, (&got, &start)) in offsets.iter().zip(mask.starts()).enumerate() {
            ensure!(got == i64::from(start), "offset {got} of row {row}: expected {start}");
        }
    }
    Ok((shape, mask))
}

/// Whether a tensor or a layer only says what a token may skip, as a head's screen does, and is no part of the model itself.
pub fn is_shortcut(name: &str) -> bool {
    name.split('.').any(|part| [SCREEN, NEURON_CUTOFFS].contains(&part))
}

/// From version 2 the version is a tensor too, for sources that hide a file's metadata.
pub fn check_version_tensor(source: &dyn Tensors) -> Result<()> {
    if !source.has(VERSION_KEY) {
        return Ok(());
    }
    let numbers = source.integers(VERSION_KEY)?;
    check_version(&numbers.iter().take(4).map(i64::to_string).collect::<Vec<_>>().join("."))
}

/// The names that a model asks for, each with its form, from those of the stored tensors.
pub fn logical_tensors<'a>(
    source: &dyn Tensors,
    stored: impl Iterator<Item = &'a str> + Clone,
) -> Result<BTreeMap<String, Form>> {
    let name_of = |stored: &str| match stored.rsplit_once('.') {
        Some((start, part))
            if ["bitmask", "rounding"].contains(&part) || TELLING_PARTS.contains(&part) =>
        {
            match start.rsplit_once('.') {
                Some((name, STACK)) => name.into(),
                Some((_, "weight" | "bias" | "weight_scale")) => start.into(),
                _ => format!("{start}.weight"),
            }
        }
        Some((start, part))
            if part == "weight_packed"
                || UNKNOWN_PARTS.contains(&part)
                || part
                    .strip_prefix("weight_")
                    .is_some_and(|end| TELLING_ENDINGS.contains(&end)) =>
        {
            format!("{start}.weight")
        }
        _ => stored.strip_suffix("_orig").unwrap_or(stored).to_string(),
    };
    let (mut forms, mut parts) = (BTreeMap::new(), BTreeSet::new());
    for name in stored.clone().map(name_of).chain(stored.map(String::from)) {
        let is_ours = name == VERSION_KEY || name.rsplit('.').next() == Some(levels::THRESHOLD);
        if let Some(form) = Form::of(source, &name)?.filter(|_| !is_ours) {
            parts.extend(form.parts(source)?.into_iter().filter(|part| *part != name));
            parts.extend(form.is_scaled.then(|| format!("{name}_scale")));
            forms.insert(name, form);
        }
    }
    forms.retain(|name, _| !parts.contains(name));
    Ok(forms)
}
