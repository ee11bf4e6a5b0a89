//! A layer's quantised weights, which are constants. They show themselves to Burn as whole numbers alone,
//! which optimisers and casts leave as they are.

use super::host::{as_words, float, mask_from_words, mask_words};
use super::integers::IntegerParam;
use super::packed::Packed;
use crate::error::{Error, Result, ensure, fail};
use crate::format::{Mask, Rounded, Scales, Stored};
use crate::precision::{Bits, Precision};
use crate::prune::round::group_width;
use burn::module::{ModuleMapper, ModuleVisitor, ParamId};
use burn::tensor::{DType, Device};
use std::sync::{Arc, LazyLock};

#[derive(Clone)]
pub struct Quantized {
    pub packed: Packed,
    pub bits: Bits,
    /// The levels and the scales that a record has room for.
    pub capacity: usize,
    scale_capacity: usize,
    by_input: bool,
    /// With its autodiff, if the layer trains.
    pub device: Device,
    has_input_scales: bool,
    ids: [ParamId; 5],
    /// Loading cannot fail, so a bad record is reported when the layer is used.
    fault: Option<Error>,
}

/// `rounding`, `levels` and `scales`, `mask` unless there is room for every weight, and `input_scales`. A record has
/// the last only if its `rounding` says so.
type Parts = ([IntegerParam<1>; 3], Option<IntegerParam<2>>, IntegerParam<1>);

impl Quantized {
    pub fn new(
        matrix: Rounded,
        (capacity, by_input): (usize, bool),
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        matrix.check_range(float(dtype)?)?;
        let matrix = if by_input { matrix.for_skipping()? } else { matrix };
        let (dims, bits) = (matrix.dims(), matrix.bits());
        let capacity = capacity.max(matrix.mask().count()).max(1);
        let groups = dims.1.div_ceil(group_width(dims, capacity, bits)).max(matrix.groups());
        Ok(Self {
            has_input_scales: matrix.scales().inputs.is_some(),
            packed: Packed::new(Stored::Levels(matrix), by_input, dtype, device)?,
            bits,
            capacity,
            scale_capacity: dims.0 * groups,
            by_input,
            device: device.clone(),
            ids: std::array::from_fn(|_| ParamId::new()),
            fault: None,
        })
    }

    pub fn check(&self) -> Result<&Packed> {
        self.fault.clone().map_or(Ok(&self.packed), Err)
    }

    pub fn with_autodiff(self, is_autodiff: bool) -> Self {
        let device =
            if is_autodiff { self.device.autodiff() } else { self.device.without_autodiff() };
        Self { device, ..self }
    }

    pub fn moved(self, device: &Device) -> Self {
        if *device == self.device {
            return self;
        }
        let (matrix, is_autodiff) = (self.packed.to_stored(), self.device.is_autodiff());
        Self { device: device.clone(), ..self }.with_autodiff(is_autodiff).holding(matrix, device)
    }

    fn holding(self, matrix: Result<Stored>, device: &Device) -> Self {
        let pack = |matrix| Packed::new(matrix, self.by_input, self.packed.dtype, device);
        match matrix.and_then(pack) {
            Ok(packed) => Self { packed, ..self },
            Err(fault) => Self { fault: Some(fault), ..self },
        }
    }

    fn parts(&self) -> Parts {
        let (packed, (rows, cols)) = (self.packed.clone(), self.packed.dims);
        let has_mask = self.capacity < rows * cols;
        let matrix = Arc::new(LazyLock::new(move || match packed.to_stored() {
            Ok(Stored::Levels(matrix)) if has_mask => matrix,
            Ok(Stored::Levels(matrix)) => matrix.with_all_entries().expect("memory for a mask"),
            _ => panic!("no memory to unpack {rows} x {cols} levels"),
        }));
        let lazily = |words: fn(&Rounded) -> Vec<i32>| {
            let matrix = matrix.clone();
            move || words(&matrix)
        };
        let (ids, device) = (self.ids, &self.packed.device);
        let rounding = lazily(|own| vec![own.tag() as i32, own.scales().group as i32]);
        let levels = lazily(|own| as_words(&own.packed_levels()));
        let scales = lazily(|own| bytemuck::cast_slice(&own.scales().values).to_vec());
        let level_words = (self.capacity * self.bits.count()).div_ceil(32);
        let mask = lazily(|own| mask_words(own.mask()));
        let inputs = lazily(|own| {
            bytemuck::cast_slice(own.scales().inputs.as_deref().unwrap_or(&[])).to_vec()
        });
        let lists = [
            IntegerParam::new(("rounding", ids[0]), [2], device, rounding),
            IntegerParam::new(("levels", ids[1]), [level_words], device, levels),
            IntegerParam::new(("scales", ids[2]), [self.scale_capacity], device, scales),
        ];
        (
            lists,
            has_mask.then(|| {
                IntegerParam::new(("mask", ids[3]), [rows, cols.div_ceil(32)], device, mask)
            }),
            IntegerParam::new(("input_scales", ids[4]), [cols], device, inputs),
        )
    }

    fn read(&self, ([rounding, levels, scales], mask, inputs): &Parts) -> Result<Rounded> {
        let (dims, rounding, bits) = (self.packed.dims, rounding.words()?, self.bits);
        let group = match rounding[..] {
            [own, group @ (1..)]
                if Rounded::kind_of_tag(own.into()).is_some_and(|own| own.0 == bits) =>
            {
                group as usize
            }
            _ => fail!(
                "a rounding of {rounding:?}: expected {} for {}, and a positive group",
                bits.tag(),
                Precision::from(bits)
            ),
        };
        let mask = match mask {
            Some(mask) => mask_from_words(dims, &mask.words()?, dims.1.div_ceil(32))?,
            None => Mask::full(dims)?,
        };
        let (set, most) = (mask.count(), self.capacity);
        ensure!(
            set <= most,
            "a mask with {set} bits set: expected at most {most}, one for each level"
        );
        let mut values: Vec<f32> = bytemuck::cast_vec(scales.words()?);
        values.truncate(dims.0 * dims.1.div_ceil(group));
        let bytes = bytemuck::cast_slice(&levels.words()?).to_vec();
        let inputs = self.has_input_scales.then(|| inputs.words()).transpose()?;
        let inputs = inputs.map(|words| bytemuck::cast_slice(&words).into());
        let matrix =
            Rounded::from_packed(self.bits, mask, bytes, Scales { group, values, inputs })?;
        matrix.check_range(float(self.packed.dtype)?).map(|()| matrix)
    }

    pub fn visit(&self, visitor: &mut impl ModuleVisitor) {
        let (lists, mask, inputs) = self.parts();
        lists.iter().for_each(|list| list.visit(visitor));
        mask.iter().for_each(|mask| mask.visit(visitor));
        if self.has_input_scales {
            inputs.visit(visitor);
        }
    }

    pub fn map(mut self, mapper: &mut impl ModuleMapper) -> Self {
        let (lists, mask, mut inputs) = self.parts();
        let (lists, mask) = (lists.map(|list| list.map(mapper)), mask.map(|mask| mask.map(mapper)));
        if lists[0].was_touched() {
            let kind =
                lists[0].words().ok().and_then(|words| Rounded::kind_of_tag(words[0].into()));
            self.has_input_scales = kind.is_some_and(|kind| kind.1);
        }
        if self.has_input_scales {
            inputs = inputs.map(mapper);
        }
        if !lists.iter().chain([&inputs]).any(IntegerParam::was_touched)
            && !mask.iter().any(IntegerParam::was_touched)
        {
            return self;
        }
        self.ids = [
            lists[0].id(),
            lists[1].id(),
            lists[2].id(),
            mask.as_ref().map_or(self.ids[3], IntegerParam::id),
            inputs.id(),
        ];
        let parts = (lists, mask, inputs);
        let (matrix, device) = (self.read(&parts).map(Stored::Levels), self.packed.device.clone());
        Self { fault: None, ..self }.holding(matrix, &device)
    }
}
