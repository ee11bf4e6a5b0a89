//! A layer's one copy of its weights, which shows itself to Burn as two parameters: the kept
//! `values` in row-major order, and a `mask` of one bit for each weight.

use super::host::{check_backend, floats, is_flex};
use super::ops::SparseOps;
use super::structure::{Arrays, Structure};
use crate::cpu::Matrix;
use crate::error::{Error, Result, ensure};
use crate::format::{Csr, Host};
use burn::backend::Dispatch;
use burn::module::{Devices, Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::{DType, Device, Int, Shape, Tensor, TensorData};
use std::sync::Arc;

const CONTAINER: &str = "Struct:SparseWeight";

#[derive(Clone)]
pub struct Weight {
    /// Outputs and inputs.
    pub dims: (usize, usize),
    /// The length of `values`. It is the same for any weights of one pattern and shape, since Burn
    /// loads a record only into parameters of its own shapes.
    capacity: usize,
    mask_id: ParamId,
    state: State,
}

#[derive(Clone)]
enum State {
    /// On Flex without autodiff, where the values cannot change.
    Packed {
        matrix: Arc<Matrix>,
        nnz: usize,
        dtype: DType,
        values_id: ParamId,
        trains: bool,
    },
    Listed(Listed),
}

#[derive(Clone)]
struct Listed {
    values: Param<Tensor<1>>,
    structure: Structure,
    /// Loading cannot fail, so a bad mask is reported when the layer is used.
    fault: Option<Error>,
}

impl Weight {
    pub fn new(matrix: Host, capacity: usize, dtype: DType, device: &Device) -> Result<Self> {
        check_backend(device)?;
        let (dims, nnz, values_id) = (matrix.dims(), matrix.values().len(), ParamId::new());
        let capacity = capacity.max(nnz).max(1);
        let state = match packs_on(device) {
            true => State::Packed {
                matrix: Matrix::new(matrix).into(),
                nnz,
                dtype,
                values_id,
                trains: true,
            },
            false => {
                State::Listed(Listed::new(matrix.into_csr(), capacity, values_id, dtype, device))
            }
        };
        Ok(Self { dims, capacity, mask_id: ParamId::new(), state })
    }

    fn listed(&self) -> Listed {
        match &self.state {
            &State::Packed { ref matrix, dtype, values_id, trains, .. } => {
                let rows = matrix.to_csr().expect("only a narrow matrix fails, and this is exact");
                Listed::new(rows, self.capacity, values_id, dtype, &Device::flex())
                    .mapped(|values| values.set_require_grad(trains))
            }
            State::Listed(listed) => listed.clone(),
        }
    }

    /// Packs the weights again where that is faster.
    fn with(&self, listed: Listed) -> Self {
        let state = match listed.to_csr_if(packs_on(&listed.values.lazy_device())) {
            Some(rows) => State::Packed {
                nnz: rows.values().len(),
                matrix: Matrix::new(Host::Csr(rows)).into(),
                dtype: listed.values.val().dtype(),
                values_id: listed.values.id,
                trains: listed.values.train().val().is_require_grad(),
            },
            None => State::Listed(listed),
        };
        Self { state, ..*self }
    }

    fn moved(
        self,
        device: &Device,
        carry: fn(Param<Tensor<1>>, &Device) -> Param<Tensor<1>>,
    ) -> Self {
        if matches!(self.state, State::Packed { .. }) && packs_on(device) {
            return self;
        }
        let listed = self.listed().mapped(|values| carry(values, device));
        let structure = Structure::new(self.dims, listed.structure.bits().to_vec());
        self.with(Listed { structure: structure.expect("it was checked before"), ..listed })
    }

    pub fn device(&self) -> Device {
        match &self.state {
            State::Packed { .. } => Device::flex(),
            State::Listed(listed) => listed.values.lazy_device(),
        }
    }

    pub fn dtype(&self) -> DType {
        match &self.state {
            State::Packed { dtype, .. } => *dtype,
            State::Listed(listed) => listed.values.val().dtype(),
        }
    }

    pub fn nnz(&self) -> usize {
        match &self.state {
            State::Packed { nnz, .. } => *nnz,
            State::Listed(listed) => listed.structure.nnz(),
        }
    }

    pub fn size_in_bytes(&self) -> usize {
        match &self.state {
            State::Packed { matrix, .. } => matrix.size_in_bytes(),
            State::Listed(listed) => {
                self.capacity * self.dtype().size()
                    + listed.structure.size_in_bytes(is_flex(&self.device()))
            }
        }
    }

    pub fn to_csr(&self) -> Result<Csr> {
        let listed = self.listed();
        listed.fault.clone().map_or_else(|| Ok(listed.to_csr()), Err)
    }

    /// `[tokens, inputs]` to `[tokens, outputs]`, for at least one token.
    pub fn multiply(&self, x: Tensor<2>, bias: Option<Tensor<1>>) -> Result<Tensor<2>> {
        let ([tokens, _], dtype, device) = (x.dims(), x.dtype(), x.device());
        if let (State::Packed { matrix, .. }, false) = (&self.state, x.is_autodiff()) {
            let bias = bias.map(|bias| floats(bias.into_data()));
            let is_transposed = matrix.takes_columns();
            let turn = |tensor: Tensor<2>| if is_transposed { tensor.transpose() } else { tensor };
            let y = matrix.multiply(&floats(turn(x).into_data()), bias.as_deref())?;
            let shape = if is_transposed { [self.dims.0, tokens] } else { [tokens, self.dims.0] };
            return Ok(turn(Tensor::from_data(TensorData::new(y, shape), (&device, dtype))));
        }
        let Listed { values, structure, fault } = self.listed();
        fault.map_or_else(|| check_backend(&device), Err)?;
        let values = values.val().cast(dtype).into_dispatch();
        let y = Tensor::from_dispatch(Dispatch::sparse_product(
            x.into_dispatch(),
            values,
            structure,
            false,
        ));
        Ok(match bias {
            Some(bias) => y + bias.cast(dtype).unsqueeze::<2>(),
            None => y,
        })
    }

    /// It is built only if somebody looks at it, which optimisers do not.
    fn mask(&self, listed: &Listed) -> Param<Tensor<2, Int>> {
        let (structure, shape) =
            (listed.structure.clone(), [self.dims.0, self.dims.1.div_ceil(32)]);
        let build = move |device: &Device, _| {
            Tensor::from_data(
                TensorData::new(structure.bits().to_vec(), shape),
                (device, DType::I32),
            )
        };
        Param::uninitialized(self.mask_id, build, self.device(), false, Shape::new(shape))
    }

    fn structure_from(&self, mask: Tensor<2, Int>) -> Result<Structure> {
        let bits: Vec<_> = mask.into_data().iter::<i64>().map(|word| word as i32).collect();
        let (got, words) = (bits.len(), self.dims.0 * self.dims.1.div_ceil(32));
        ensure!(got == words, "a mask of {got} words: expected {words}");
        let structure = Structure::new(self.dims, bits)?;
        let (set, most) = (structure.nnz(), self.capacity);
        ensure!(
            set <= most,
            "a mask with {set} bits set: expected at most {most}, one for each value"
        );
        Ok(structure)
    }
}

fn packs_on(device: &Device) -> bool {
    is_flex(device) && !device.is_autodiff()
}

impl Listed {
    fn new(matrix: Csr, capacity: usize, id: ParamId, dtype: DType, device: &Device) -> Self {
        let (structure, mut values) = (Structure::of(&matrix), matrix.into_parts().2);
        values.resize(capacity, 0.0);
        let values = Tensor::from_data(TensorData::new(values, [capacity]), (device, dtype));
        Self {
            values: Param::initialized(id, values).set_require_grad(true),
            structure,
            fault: None,
        }
    }

    fn mapped(self, change: impl FnOnce(Param<Tensor<1>>) -> Param<Tensor<1>>) -> Self {
        Self { values: change(self.values), ..self }
    }

    fn to_csr(&self) -> Csr {
        let Arrays { cols, starts, columns, .. } = self.structure.arrays(false);
        let mut values = floats(self.values.val().into_data());
        values.truncate(columns.len());
        Csr::from_places(cols, starts, columns, values)
    }

    fn to_csr_if(&self, is_wanted: bool) -> Option<Csr> {
        (is_wanted && self.fault.is_none()).then(|| self.to_csr())
    }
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
        self.with(self.listed().mapped(Module::train))
    }

    fn valid(&self) -> Self {
        match &self.state {
            State::Packed { .. } => self.clone(),
            State::Listed(listed) => self.with(listed.clone().mapped(|values| values.valid())),
        }
    }

    fn materialize(self) -> Self {
        self
    }

    fn num_params(&self) -> usize {
        self.capacity
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        let listed = self.listed();
        visitor.enter_module("values", CONTAINER);
        listed.values.visit(visitor);
        visitor.exit_module("values", CONTAINER);
        visitor.enter_module("mask", CONTAINER);
        self.mask(&listed).visit(visitor);
        visitor.exit_module("mask", CONTAINER);
    }

    fn map<M: ModuleMapper>(mut self, mapper: &mut M) -> Self {
        mapper.enter_module("values", CONTAINER);
        let mut listed = self.listed().mapped(|values| Module::map(values, mapper));
        mapper.exit_module("values", CONTAINER);
        mapper.enter_module("mask", CONTAINER);
        let mask = Module::map(self.mask(&listed), mapper);
        mapper.exit_module("mask", CONTAINER);
        if mask.is_initialized() {
            self.mask_id = mask.id;
            listed.fault =
                self.structure_from(mask.val()).map(|loaded| listed.structure = loaded).err();
        }
        self.with(listed)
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
