//! A layer's exact weights, which show themselves to Burn as two parameters: the kept `values` in row-major
//! order, and a `mask` of one bit for each weight.

use super::entries::{Arrays, Entries};
use super::host::{check_backend, floats, is_flex, trains, with_bias};
use super::integers::{CONTAINER, IntegerParam};
use super::ops::listed_product;
use super::packed::Packed;
use crate::error::{Error, Result, ensure};
use crate::format::{Csr, Host, Stored};
use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::{DType, Device, Tensor, TensorData};

/// On a GPU, a mask's kernel does the work of all weights, and that of a list only of the kept ones.
const LEAST_MASKED_DENSITY: f64 = 0.2;

#[derive(Clone)]
pub struct Exact {
    dims: (usize, usize),
    /// The length of `values`.
    pub capacity: usize,
    mask_id: ParamId,
    state: State,
}

#[derive(Clone)]
enum State {
    /// Without autodiff, where the values cannot change.
    Packed {
        matrix: Packed,
        values_id: ParamId,
        trains: bool,
    },
    Listed(Listed),
}

#[derive(Clone)]
struct Listed {
    values: Param<Tensor<1>>,
    entries: Entries,
    /// Loading cannot fail, so a bad mask is reported when the layer is used.
    fault: Option<Error>,
}

fn packs_on(device: &Device, (rows, cols): (usize, usize), nnz: usize) -> bool {
    let is_dense_enough = nnz as f64 >= LEAST_MASKED_DENSITY * rows as f64 * cols as f64;
    !device.is_autodiff() && (is_flex(device) || is_dense_enough)
}

impl Exact {
    pub fn new(matrix: Host, capacity: usize, dtype: DType, device: &Device) -> Result<Self> {
        let (dims, nnz, values_id) = (matrix.dims(), matrix.values().len(), ParamId::new());
        let capacity = capacity.max(nnz).max(1);
        let state = if packs_on(device, dims, nnz) {
            let matrix = Packed::new(Stored::Exact(matrix), false, dtype, device)?;
            State::Packed { matrix, values_id, trains: true }
        } else {
            State::Listed(Listed::new(matrix.into_csr(), capacity, values_id, dtype, device))
        };
        Ok(Self { dims, capacity, mask_id: ParamId::new(), state })
    }

    fn listed(&self) -> Listed {
        match &self.state {
            State::Packed { matrix, values_id, trains } => {
                let rows = matrix.to_stored().expect("memory for the mask").into_host().into_csr();
                Listed::new(rows, self.capacity, *values_id, matrix.dtype, &matrix.device)
                    .mapped(|values| values.set_require_grad(*trains))
            }
            State::Listed(listed) => listed.clone(),
        }
    }

    /// Packs the weights again where that is faster.
    fn with(&self, listed: Listed) -> Self {
        let (device, dtype) = (listed.values.lazy_device(), listed.values.val().dtype());
        let packs = listed.fault.is_none() && packs_on(&device, self.dims, listed.entries.nnz());
        let pack = || {
            let matrix = listed.to_stored().into_host();
            // A GPU's packed layout would lose the place of a zero, and has no infinity or NaN in 16 bits.
            let is_whole =
                || matrix.values().len() == listed.entries.nnz() && matrix.check_finite().is_ok();
            (is_flex(&device) || is_whole())
                .then(|| Packed::new(Stored::Exact(matrix), false, dtype, &device).ok())?
        };
        let state = match packs.then(pack).flatten() {
            Some(matrix) => State::Packed {
                matrix,
                values_id: listed.values.id,
                trains: trains(&listed.values),
            },
            None => State::Listed(listed),
        };
        Self { state, ..*self }
    }

    pub fn moved(
        self,
        device: &Device,
        carry: fn(Param<Tensor<1>>, &Device) -> Param<Tensor<1>>,
    ) -> Self {
        let is_there = *device == self.device() && !device.is_autodiff();
        if is_there && matches!(self.state, State::Packed { .. }) {
            return self;
        }
        let listed = self.listed().mapped(|values| carry(values, device));
        self.with(Listed { entries: listed.entries.unbuilt(), ..listed })
    }

    pub fn train(self) -> Self {
        self.with(self.listed().mapped(Module::train))
    }

    pub fn valid(self) -> Self {
        match &self.state {
            State::Packed { .. } => self,
            State::Listed(listed) => self.with(listed.clone().mapped(|values| values.valid())),
        }
    }

    pub fn device(&self) -> Device {
        match &self.state {
            State::Packed { matrix, .. } => matrix.device.clone(),
            State::Listed(listed) => listed.values.lazy_device(),
        }
    }

    pub fn dtype(&self) -> DType {
        match &self.state {
            State::Packed { matrix, .. } => matrix.dtype,
            State::Listed(listed) => listed.values.val().dtype(),
        }
    }

    pub fn trains(&self) -> bool {
        match &self.state {
            State::Packed { trains, .. } => *trains,
            State::Listed(listed) => trains(&listed.values),
        }
    }

    pub fn nnz(&self) -> usize {
        match &self.state {
            State::Packed { matrix, .. } => matrix.nnz,
            State::Listed(listed) => listed.entries.nnz(),
        }
    }

    pub fn size_in_bytes(&self) -> usize {
        match &self.state {
            State::Packed { matrix, .. } => matrix.size_in_bytes(),
            State::Listed(listed) => {
                self.capacity * self.dtype().size()
                    + listed.entries.size_in_bytes(is_flex(&self.device()))
            }
        }
    }

    pub fn to_stored(&self) -> Result<Stored> {
        match &self.state {
            State::Packed { matrix, .. } => matrix.to_stored(),
            State::Listed(listed) => {
                listed.fault.clone().map_or_else(|| Ok(listed.to_stored()), Err)
            }
        }
    }

    /// `[tokens, inputs]` to `[tokens, outputs]`, for at least one token.
    pub fn multiply(&self, x: Tensor<2>, bias: Option<Tensor<1>>) -> Result<Tensor<2>> {
        match &self.state {
            State::Packed { matrix, .. } => matrix.multiply(x, bias, None),
            State::Listed(Listed { values, entries, fault }) => {
                fault.clone().map_or_else(|| check_backend(&x.device()), Err)?;
                Ok(with_bias(listed_product(x, values.val(), entries.clone()), bias))
            }
        }
    }

    fn mask(&self, listed: &Listed) -> IntegerParam<2> {
        let (entries, shape) = (listed.entries.clone(), [self.dims.0, self.dims.1.div_ceil(32)]);
        IntegerParam::new(("mask", self.mask_id), shape, &self.device(), move || entries.bits())
    }

    fn entries_from(&self, mask: &IntegerParam<2>) -> Result<Entries> {
        let entries = Entries::new(self.dims, mask.words()?)?;
        let (set, most) = (entries.nnz(), self.capacity);
        ensure!(
            set <= most,
            "a mask with {set} bits set: expected at most {most}, one for each value"
        );
        Ok(entries)
    }

    pub fn visit(&self, visitor: &mut impl ModuleVisitor) {
        let listed = self.listed();
        visitor.enter_module("values", CONTAINER);
        listed.values.visit(visitor);
        visitor.exit_module("values", CONTAINER);
        self.mask(&listed).visit(visitor);
    }

    pub fn map(mut self, mapper: &mut impl ModuleMapper) -> Self {
        mapper.enter_module("values", CONTAINER);
        let mut listed = self.listed().mapped(|values| Module::map(values, mapper));
        mapper.exit_module("values", CONTAINER);
        let mask = self.mask(&listed).map(mapper);
        if mask.was_touched() {
            self.mask_id = mask.id();
            listed.fault = self.entries_from(&mask).map(|loaded| listed.entries = loaded).err();
        }
        self.with(listed)
    }
}

impl Listed {
    fn new(matrix: Csr, capacity: usize, id: ParamId, dtype: DType, device: &Device) -> Self {
        let (entries, mut values) = (Entries::of(&matrix), matrix.into_parts().2);
        values.resize(capacity, 0.0);
        let values = Tensor::from_data(TensorData::new(values, [capacity]), (device, dtype));
        Self { values: Param::initialized(id, values).set_require_grad(true), entries, fault: None }
    }

    fn mapped(self, change: impl FnOnce(Param<Tensor<1>>) -> Param<Tensor<1>>) -> Self {
        Self { values: change(self.values), ..self }
    }

    fn to_stored(&self) -> Stored {
        let Arrays { cols, starts, columns, .. } = self.entries.arrays(false);
        let mut values = floats(self.values.val().into_data());
        values.truncate(columns.len());
        Stored::Exact(Host::Csr(Csr::from_places(cols, starts, columns, values)))
    }
}
