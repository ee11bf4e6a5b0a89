//! A layer's one copy of its weights, whichever their precision, and the inputs that it skips.

use super::exact::Exact;
use super::host::{check_backend, is_flex};
use super::integers::IntegerParam;
use super::quantized::Quantized;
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
    Quantized(Quantized),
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
            Stored::Levels(matrix) => Values::Quantized(Quantized::new(
                matrix,
                (capacity, threshold.is_some()),
                dtype,
                device,
            )?),
        };
        Ok(Self { dims, values, threshold: threshold.map(|own| (Ok(own), ParamId::new())) })
    }

    pub fn device(&self) -> Device {
        match &self.values {
            Values::Exact(values) => values.device(),
            Values::Quantized(values) => values.device.clone(),
        }
    }

    pub fn dtype(&self) -> DType {
        match &self.values {
            Values::Exact(values) => values.dtype(),
            Values::Quantized(values) => values.packed.dtype,
        }
    }

    pub fn precision(&self) -> Precision {
        match &self.values {
            Values::Exact(_) => Precision::Exact,
            Values::Quantized(values) => values.bits.into(),
        }
    }

    /// Quantised values are constants, but nobody froze them.
    pub fn is_frozen(&self) -> bool {
        matches!(&self.values, Values::Exact(values) if !values.trains())
    }

    pub fn nnz(&self) -> usize {
        match &self.values {
            Values::Exact(values) => values.nnz(),
            Values::Quantized(values) => values.packed.nnz,
        }
    }

    pub fn capacity(&self) -> usize {
        match &self.values {
            Values::Exact(values) => values.capacity,
            Values::Quantized(values) => values.capacity,
        }
    }

    pub fn size_in_bytes(&self) -> usize {
        match &self.values {
            Values::Exact(values) => values.size_in_bytes(),
            Values::Quantized(values) => values.packed.size_in_bytes(),
        }
    }

    pub fn threshold(&self) -> Result<Option<Threshold>> {
        self.threshold.clone().map(|own| own.0).transpose()
    }

    pub fn to_stored(&self) -> Result<Stored> {
        match &self.values {
            Values::Exact(values) => values.to_stored(),
            Values::Quantized(values) => values.check()?.to_stored(),
        }
    }

    /// `[tokens, inputs]` to `[tokens, outputs]`, for at least one token.
    pub fn multiply(&self, x: Tensor<2>, bias: Option<Tensor<1>>) -> Result<Tensor<2>> {
        let rule = self.threshold()?.map(|own| Rule::calibrated(own.magnitude, own.share));
        match &self.values {
            Values::Exact(values) => values.multiply(selected(x, rule), bias),
            Values::Quantized(values) if !x.is_autodiff() && is_flex(&values.packed.device) => {
                values.check()?.multiply(x, bias, rule)
            }
            Values::Quantized(values) => values.check()?.multiply(selected(x, rule), bias, None),
        }
    }

    fn threshold_param(&self) -> Option<IntegerParam<1>> {
        let (own, id) = self.threshold.clone()?;
        let numbers = own.map_or([f32::NAN; 2], |own| [own.magnitude, own.share]);
        let words = move || bytemuck::cast_slice(&numbers).to_vec();
        Some(IntegerParam::new(("input_threshold", id), [2], &self.device(), words))
    }

    fn with(
        self,
        exact: impl FnOnce(Exact) -> Exact,
        quantized: impl FnOnce(Quantized) -> Quantized,
    ) -> Self {
        let values = match self.values {
            Values::Exact(values) => Values::Exact(exact(values)),
            Values::Quantized(values) => Values::Quantized(quantized(values)),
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
            Values::Quantized(values) => values.visit(visitor),
        }
        self.threshold_param().iter().for_each(|param| param.visit(visitor));
    }

    fn map<M: ModuleMapper>(mut self, mapper: &mut M) -> Self {
        let param = self.threshold_param();
        self.values = match self.values {
            Values::Exact(values) => Values::Exact(values.map(mapper)),
            Values::Quantized(values) => Values::Quantized(values.map(mapper)),
        };
        if let Some(param) = param.map(|param| param.map(mapper)).filter(IntegerParam::was_touched)
        {
            let read = |words: Vec<i32>| Threshold::new(bytemuck::cast_slice(&words));
            self.threshold = Some((param.words().and_then(read), param.id()));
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
