//! Between Burn's tensors and the slices that the rest of the crate takes.

use crate::element::Float;
use crate::error::{Result, ensure, fail};
use crate::prune::{Ranking, check_finite};
use crate::{Pattern, format};
use burn::backend::DispatchDevice;
use burn::tensor::{DType, Device, Tensor, TensorData};

pub fn floats(data: TensorData) -> Vec<f32> {
    data.convert::<f32>().try_into_vec().expect("it was just converted")
}

pub fn float(dtype: DType) -> Result<Float> {
    Ok(match dtype {
        DType::F32 | DType::Flex32 => Float::F32,
        DType::F16 => Float::F16,
        DType::BF16 => Float::BF16,
        other => fail!("dtype {}: expected f32, f16 or bf16", other.name()),
    })
}

pub fn is_flex(device: &Device) -> bool {
    matches!(device.clone().without_autodiff().as_dispatch(), DispatchDevice::Flex(_))
}

/// Burn panics for an extension on a backend that it does not list.
pub fn check_backend(device: &Device) -> Result<()> {
    let is_cube =
        matches!(device.clone().without_autodiff().as_dispatch(), DispatchDevice::Cube(_));
    ensure!(
        is_cube || is_flex(device),
        "the device {device:?}: expected Flex, or a CubeCL backend"
    );
    Ok(())
}

/// One of Burn's `[inputs, outputs]` weights, transposed to `[outputs, inputs]` as patterns take it.
pub struct Transposed {
    pub dims: (usize, usize),
    pub values: Vec<f32>,
}

impl Transposed {
    pub fn of<const D: usize>(weight: Tensor<D>) -> Result<Self> {
        let [inputs, outputs] = weight.dims()[..] else {
            fail!("weights of shape {:?}: expected [inputs, outputs]", weight.dims())
        };
        ensure!(
            inputs > 0 && outputs > 0,
            "weights of {inputs} x {outputs}: expected at least 1 x 1"
        );
        float(weight.dtype())?;
        format::check_dense_dims((outputs, inputs))?;
        let values = floats(weight.transpose().into_data());
        check_finite(&values, inputs, "the weights, as [outputs, inputs],")?;
        Ok(Self { dims: (outputs, inputs), values })
    }

    /// 1 where the weight stays.
    pub fn mask(&self, pattern: &Pattern) -> Vec<u8> {
        crate::prune::mask(&self.values, self.dims, Ranking::Magnitude, pattern)
    }
}
