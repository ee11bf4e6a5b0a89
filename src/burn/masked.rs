//! A matrix on a CubeCL device, as its mask and its kept values. `masked_kernel` has the layout.

use super::host::{as_words, from_words, mask_from_words, words};
use super::masked_kernel::{Coding, Form, Places, STEP_WORDS};
use super::ops::SparseOps;
use crate::element::Float;
use crate::error::Result;
use crate::format::{Host, InputScales, Mask, Rounded, Scales, Stored};
use crate::precision::Bits;
use burn::backend::Dispatch;
use burn::tensor::{DType, Device, Int, Tensor, TensorData};

/// A unit reads up to eight values past the last one.
const SPARE_WORDS: usize = 8;

#[derive(Clone)]
pub struct Masked {
    form: Form,
    places: Tensor<1, Int>,
    values: Tensor<1, Int>,
    scales: Tensor<1, Int>,
    /// With their copy on the device, `[1, cols]`.
    input_scales: Option<(InputScales, Tensor<2>)>,
}

impl Masked {
    pub fn new(matrix: Stored, device: &Device) -> Result<Self> {
        let (mask, coding, bytes, scales) = match matrix {
            Stored::Exact(matrix) => {
                let matrix = matrix.into_bitmask()?;
                let float = Float::narrowest(matrix.values());
                let none = Scales { group: 1, values: Vec::new(), inputs: None };
                (matrix.mask().clone(), Coding::Exact(float), float.to_bytes(matrix.values()), none)
            }
            Stored::Levels(matrix) => {
                let (coding, scales) = (Coding::Levels(matrix.bits()), matrix.scales().clone());
                (matrix.mask().clone(), coding, matrix.packed_levels(), scales)
            }
        };
        let ((rows, cols), places) = (mask.dims(), places_of(&mask));
        let form = Form {
            rows,
            cols,
            places,
            coding,
            row_entries: mask.starts()[1] as usize,
            word_entries: mask.word(0, 0).count_ones() as usize,
            group: scales.group,
        };
        let upload = |words: Vec<i32>| {
            let count = words.len() + SPARE_WORDS;
            from_words(words, [count], device)
        };
        Ok(Self {
            form,
            places: upload(laid_out(&mask, places)),
            values: upload(as_words(&bytes)),
            scales: upload(bytemuck::cast_vec(scales.values)),
            input_scales: scales.inputs.map(|own| {
                let on_device = Tensor::from_data(
                    TensorData::new(own.to_vec(), [1, cols]),
                    (device, DType::F32),
                );
                (own, on_device)
            }),
        })
    }

    pub fn to_stored(&self) -> Result<Stored> {
        let Form { rows, cols, places, coding, group, .. } = self.form;
        let mask = match places {
            Places::All => Mask::full((rows, cols))?,
            _ => {
                let all = words(self.places.clone());
                let bits = all.chunks_exact(places.stride()).flat_map(|step| &step[..STEP_WORDS]);
                let row_words = cols.div_ceil(32).next_multiple_of(STEP_WORDS);
                mask_from_words((rows, cols), &Vec::from_iter(bits.copied()), row_words)?
            }
        };
        let values = words(self.values.clone());
        let bytes: &[u8] = bytemuck::cast_slice(&values);
        Ok(match coding {
            Coding::Exact(float) => {
                let values = float.to_floats(&bytes[..mask.count() * float.bytes()]);
                Stored::Exact(Host::at_mask(mask.into(), values))
            }
            Coding::Levels(bits) => Stored::Levels(self.levels(bits, mask, bytes, group)?),
        })
    }

    fn levels(&self, bits: Bits, mask: Mask, bytes: &[u8], group: usize) -> Result<Rounded> {
        let mut values = words(self.scales.clone());
        values.truncate(values.len() - SPARE_WORDS);
        let inputs = self.input_scales.as_ref().map(|own| own.0.clone());
        let scales = Scales { group, values: bytemuck::cast_vec(values), inputs };
        Rounded::from_packed(bits, mask, bytes.to_vec(), scales)
    }

    pub fn size_in_bytes(&self) -> usize {
        [&self.places, &self.values, &self.scales].iter().map(|words| 4 * words.dims()[0]).sum()
    }

    /// `[tokens, cols]` to `[tokens, rows]`, without autodiff.
    pub fn multiply(&self, x: Tensor<2>) -> Tensor<2> {
        let dtype = x.dtype();
        let x = self.input_scales.iter().fold(x, |x, own| x * own.1.clone().cast(dtype));
        let [places, values, scales] =
            [&self.places, &self.values, &self.scales].map(|words| words.clone().into_dispatch());
        let y = Dispatch::masked_product(x.into_dispatch(), places, values, scales, self.form);
        Tensor::from_dispatch(y)
    }
}

fn places_of(mask: &Mask) -> Places {
    let ((rows, cols), count) = (mask.dims(), |row, word| mask.word(row, word).count_ones());
    let is_like_the_first = |row: usize| {
        mask.starts()[row + 1] - mask.starts()[row] == mask.starts()[1]
            && (0..cols / 32).all(|word| count(row, word) == count(0, 0))
    };
    match (0..rows).all(is_like_the_first) {
        _ if mask.is_full() => Places::All,
        true if mask.fullest_group(4) <= 2 => Places::Pairs,
        true => Places::Regular,
        false => Places::Any,
    }
}

fn laid_out(mask: &Mask, places: Places) -> Vec<i32> {
    let ((rows, cols), mut words, mut before) = (mask.dims(), Vec::new(), 0);
    for row in 0..if places == Places::All { 0 } else { rows } {
        for first in (0..cols.div_ceil(32)).step_by(STEP_WORDS) {
            let (mut within, mut counts) = (0, 0);
            for index in 0..STEP_WORDS {
                let bits = mask.word(row, first + index);
                words.push(bits);
                (counts, within) = (counts | within << (8 * index), within + bits.count_ones());
            }
            words.extend(&[before, counts][..places.stride() - STEP_WORDS]);
            before += within;
        }
    }
    bytemuck::cast_vec(words)
}
