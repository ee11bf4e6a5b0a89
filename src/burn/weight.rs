//! A layer's one copy of its weights, whichever their precision, and the inputs that it skips.

use super::exact::Exact;
use super::host::{check_backend, is_flex};
use super::narrow::Narrow;
use super::shown::Shown;
use crate::Precision;
use crate::cpu::Rule;
use crate::error::Result;
use crate::format::Stored;
use crate::format::checkpoint::levels::Threshold;
use burn::module::{Devices, Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::{DType, Device, Tensor};

#[derive(Clone)]
pub struct Weight {
    /// Outputs and inputs.
    pub dims: (usize, usize),
    values: Values,
    /// It is an error once a bad record has been loaded.
    threshold: Option<(Result<Threshold>, ParamId)>,
}

#[derive(Clone)]
enum Values {
    Exact(Exact),
    Narrow(Narrow),
}

impl Weight {
    /// `capacity` is the most weights that its pattern keeps. A record has room for so many, since Burn loads one
    /// only into parameters of its own shapes.
    pub fn new(
        matrix: Stored,
        (capacity, threshold): (usize, Option<Threshold>),
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        check_backend(device)?;
        let dims = matrix.dims();
        let values = match matrix {
            Stored::Exact(matrix) => Values::Exact(Exact::new(matrix, capacity, dtype, device)?),
            Stored::Levels(matrix) => {
                Values::Narrow(Narrow::new(matrix, (capacity, threshold.is_some()), dtype, device)?)
            }
        };
        Ok(Self { dims, values, threshold: threshold.map(|own| (Ok(own), ParamId::new())) })
    }

    pub fn device(&self) -> Device {
        match &self.values {
            Values::Exact(values) => values.device(),
            Values::Narrow(values) => values.device.clone(),
        }
    }

    pub fn dtype(&self) -> DType {
        match &self.values {
            Values::Exact(values) => values.dtype(),
            Values::Narrow(values) => values.packed.dtype,
        }
    }

    pub fn precision(&self) -> Precision {
        match &self.values {
            Values::Exact(_) => Precision::Exact,
            Values::Narrow(values) => values.bits.into(),
        }
    }

    /// Narrow values are constants, but nobody froze them.
    pub fn is_frozen(&self) -> bool {
        matches!(&self.values, Values::Exact(values) if !values.trains())
    }

    pub fn nnz(&self) -> usize {
        match &self.values {
            Values::Exact(values) => values.nnz(),
            Values::Narrow(values) => values.packed.nnz,
        }
    }

    pub fn capacity(&self) -> usize {
        match &self.values {
            Values::Exact(values) => values.capacity,
            Values::Narrow(values) => values.capacity,
        }
    }

    pub fn size_in_bytes(&self) -> usize {
        match &self.values {
            Values::Exact(values) => values.size_in_bytes(),
            Values::Narrow(values) => values.packed.size_in_bytes(),
        }
    }

    pub fn threshold(&self) -> Result<Option<Threshold>> {
        self.threshold.clone().map(|own| own.0).transpose()
    }

    pub fn to_stored(&self) -> Result<Stored> {
        match &self.values {
            Values::Exact(values) => values.to_stored(),
            Values::Narrow(values) => values.check()?.to_stored(),
        }
    }

    /// `[tokens, inputs]` to `[tokens, outputs]`, for at least one token.
    pub fn multiply(&self, x: Tensor<2>, bias: Option<Tensor<1>>) -> Result<Tensor<2>> {
        let rule = self.threshold()?.map(|own| Rule::calibrated(own.magnitude, own.share));
        match &self.values {
            Values::Exact(values) => values.multiply(selected(x, rule), bias),
            Values::Narrow(values) if !x.is_autodiff() && is_flex(&values.packed.device) => {
                values.check()?.multiply(x, bias, rule)
            }
            Values::Narrow(values) => values.check()?.multiply(selected(x, rule), bias, None),
        }
    }

    fn shown_threshold(&self) -> Option<Shown<1>> {
        let (own, id) = self.threshold.clone()?;
        let numbers = own.map_or([f32::NAN; 2], |own| [own.magnitude, own.share]);
        let words = move || bytemuck::cast_slice(&numbers).to_vec();
        Some(Shown::new(("input_threshold", id), [2], &self.device(), words))
    }

    fn with(
        self,
        exact: impl FnOnce(Exact) -> Exact,
        narrow: impl FnOnce(Narrow) -> Narrow,
    ) -> Self {
        let values = match self.values {
            Values::Exact(values) => Values::Exact(exact(values)),
            Values::Narrow(values) => Values::Narrow(narrow(values)),
        };
        Self { values, ..self }
    }

    fn moved(
        self,
        device: &Device,
        carry: fn(Param<Tensor<1>>, &Device) -> Param<Tensor<1>>,
    ) -> Self {
        self.with(|values| values.moved(device, carry), |values| values.moved(device))
    }
}

/// With zeros for the inputs that a calibrated rule skips.
fn selected(x: Tensor<2>, rule: Option<Rule>) -> Tensor<2> {
    let Some(Rule::AboveOrAll(threshold, least)) = rule else { return x };
    let (dims, is_small) = (x.dims(), x.clone().cast(DType::F32).abs().lower_equal_elem(threshold));
    let most_small = dims[1] - (least as usize * dims[1]).div_ceil(1 << 16);
    let skips = is_small.clone().int().sum_dim(1).lower_equal_elem(most_small as i64);
    x.mask_fill(is_small.bool_and(skips.expand(dims)), 0.0)
}

impl Module for Weight {
    fn collect_devices(&self, mut devices: Devices) -> Devices {
        devices.extend(Some(self.device()).filter(|device| !devices.contains(device)));
        devices
    }

    fn fork(self, device: &Device) -> Self {
        self.moved(device, Module::fork)
    }

    fn to_device(self, device: &Device) -> Self {
        self.moved(device, Module::to_device)
    }

    fn train(self) -> Self {
        self.with(Exact::train, |values| values.with_autodiff(true))
    }

    fn valid(&self) -> Self {
        self.clone().with(Exact::valid, |values| values.with_autodiff(false))
    }

    fn materialize(self) -> Self {
        self
    }

    fn num_params(&self) -> usize {
        self.capacity()
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        match &self.values {
            Values::Exact(values) => values.visit(visitor),
            Values::Narrow(values) => values.visit(visitor),
        }
        self.shown_threshold().iter().for_each(|shown| shown.visit(visitor));
    }

    fn map<M: ModuleMapper>(mut self, mapper: &mut M) -> Self {
        let shown = self.shown_threshold();
        self.values = match self.values {
            Values::Exact(values) => Values::Exact(values.map(mapper)),
            Values::Narrow(values) => Values::Narrow(values.map(mapper)),
        };
        if let Some(shown) = shown.map(|shown| shown.map(mapper)).filter(Shown::was_touched) {
            let read = |words: Vec<i32>| Threshold::new(bytemuck::cast_slice(&words));
            self.threshold = Some((shown.words().and_then(read), shown.id()));
        }
        self
    }
}

impl std::fmt::Debug for Weight {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "SparseWeight[{:?}, {} non-zeros]", self.dims, self.nnz())
    }
}

impl burn::module::ModuleDisplayDefault for Weight {
    fn content(&self, content: burn::module::Content) -> Option<burn::module::Content> {
        content.add_formatted(&format!("{self:?}")).optional()
    }
}

impl burn::module::ModuleDisplay for Weight {}
