//! A layer's narrow weights, which are constants. They show themselves to Burn as whole numbers alone,
//! which optimisers and casts leave as they are.

use super::host::{as_words, float, mask_from_words, mask_words};
use super::packed::Packed;
use super::shown::Shown;
use crate::error::{Error, Result, ensure, fail};
use crate::format::{Mask, Rounded, Scales, Stored};
use crate::precision::{Bits, Precision};
use crate::prune::round::group_width;
use burn::module::{ModuleMapper, ModuleVisitor, ParamId};
use burn::tensor::{DType, Device};
use std::sync::{Arc, LazyLock};

#[derive(Clone)]
pub struct Narrow {
    pub packed: Packed,
    pub bits: Bits,
    /// The levels and the scales that a record has room for.
    pub capacity: usize,
    scale_capacity: usize,
    by_input: bool,
    /// With its autodiff, if the layer trains.
    pub device: Device,
    ids: [ParamId; 4],
    /// Loading cannot fail, so a bad record is reported when the layer is used.
    fault: Option<Error>,
}

/// `rounding`, `levels` and `scales`, and `mask` unless there is room for every weight.
type Parts = ([Shown<1>; 3], Option<Shown<2>>);

impl Narrow {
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
        let rounding = lazily(|own| vec![own.bits().tag() as i32, own.scales().group as i32]);
        let levels = lazily(|own| as_words(&own.packed_levels()));
        let scales = lazily(|own| bytemuck::cast_slice(&own.scales().values).to_vec());
        let level_words = (self.capacity * self.bits.count()).div_ceil(32);
        let mask = lazily(|own| mask_words(own.mask()));
        let lists = [
            Shown::new(("rounding", ids[0]), [2], device, rounding),
            Shown::new(("levels", ids[1]), [level_words], device, levels),
            Shown::new(("scales", ids[2]), [self.scale_capacity], device, scales),
        ];
        (
            lists,
            has_mask.then(|| Shown::new(("mask", ids[3]), [rows, cols.div_ceil(32)], device, mask)),
        )
    }

    fn read(&self, ([rounding, levels, scales], mask): &Parts) -> Result<Rounded> {
        let (dims, rounding, bits) = (self.packed.dims, rounding.words()?, self.bits);
        let group = match rounding[..] {
            [own, group @ (1..)] if own as usize == bits.tag() => group as usize,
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
        let matrix = Rounded::from_packed(self.bits, mask, bytes, Scales { group, values })?;
        matrix.check_range(float(self.packed.dtype)?).map(|()| matrix)
    }

    pub fn visit(&self, visitor: &mut impl ModuleVisitor) {
        let (lists, mask) = self.parts();
        lists.iter().for_each(|list| list.visit(visitor));
        mask.iter().for_each(|mask| mask.visit(visitor));
    }

    pub fn map(mut self, mapper: &mut impl ModuleMapper) -> Self {
        let (lists, mask) = self.parts();
        let parts = (lists.map(|list| list.map(mapper)), mask.map(|mask| mask.map(mapper)));
        if !parts.0.iter().any(Shown::was_touched) && !parts.1.iter().any(Shown::was_touched) {
            return self;
        }
        let ids = parts.0.iter().map(Shown::id).chain(parts.1.iter().map(Shown::id));
        self.ids.iter_mut().zip(ids).for_each(|(own, id)| *own = id);
        let (matrix, device) = (self.read(&parts).map(Stored::Levels), self.packed.device.clone());
        Self { fault: None, ..self }.holding(matrix, &device)
    }
}
