//! Between Burn's tensors and the slices that the rest of the crate takes.

use crate::element::Float;
use crate::error::{Result, ensure, fail};
use crate::fit::{HostMatrix, Recipe};
use crate::format::{Bitmask, Host, Mask, Stored};
use crate::prune::{Ranking, balance::Balance, check_finite, round::round};
use crate::{Pattern, format};
use burn::backend::DispatchDevice;
use burn::module::{Module, Param};
use burn::tensor::{DType, Device, Int, Tensor, TensorData};

pub fn floats(data: TensorData) -> Vec<f32> {
    data.convert::<f32>().try_into_vec().expect("it was just converted")
}

/// `[.., width]` as `[tokens, width]`, unless it is empty.
pub fn tokens_of<const D: usize>(tensor: Tensor<D>) -> Option<HostMatrix> {
    let (width, count) = (*tensor.dims().last()?, tensor.shape().num_elements());
    (count > 0).then(|| HostMatrix::new(floats(tensor.into_data()), (count / width, width)))
}

pub fn words<const D: usize>(tensor: Tensor<D, Int>) -> Vec<i32> {
    let data = tensor.into_data();
    match data.dtype() {
        DType::I32 => data.try_into_vec().expect("it has that type"),
        _ => data.iter::<i64>().map(|word| word as i32).collect(),
    }
}

/// Zeros fill the words up to the shape.
pub fn from_words<const D: usize>(
    mut words: Vec<i32>,
    shape: [usize; D],
    device: &Device,
) -> Tensor<D, Int> {
    words.resize(shape.iter().product(), 0);
    Tensor::from_data(TensorData::new(words, shape), (device, DType::I32))
}

/// Zeros fill the last word up.
pub fn as_words(bytes: &[u8]) -> Vec<i32> {
    bytemuck::pod_collect_to_vec(bytes)
}

/// Column `c` of a row is bit `c % 32` of its word `c / 32`.
pub fn mask_words(mask: &Mask) -> Vec<i32> {
    (0..mask.dims().0).flat_map(|row| as_words(mask.row(row))).collect()
}

/// Each row has so many words.
pub fn mask_from_words(dims: (usize, usize), words: &[i32], row_words: usize) -> Result<Mask> {
    let rows = words.chunks(row_words).take(dims.0);
    let bytes = rows.flat_map(|row| &bytemuck::cast_slice::<_, u8>(row)[..dims.1.div_ceil(8)]);
    Mask::from_bytes(dims, bytes.copied().collect())
}

/// Whether it takes gradients, now or after `train`.
pub fn trains<const D: usize>(param: &Param<Tensor<D>>) -> bool {
    let is_training = param.lazy_device().is_autodiff();
    if is_training { param.val() } else { param.clone().train().val() }.is_require_grad()
}

pub fn with_bias(y: Tensor<2>, bias: Option<Tensor<1>>) -> Tensor<2> {
    let dtype = y.dtype();
    bias.into_iter().fold(y, |y, bias| y + bias.cast(dtype).unsqueeze::<2>())
}

/// Of finite weights, `[outputs, inputs]`, which are in the type `float`.
pub fn by_magnitude(
    values: &[f32],
    dims: (usize, usize),
    recipe: &Recipe,
    float: Float,
) -> Result<Stored> {
    let keep = crate::prune::mask(values, dims, Ranking::Magnitude, &recipe.pattern);
    let kept = Bitmask::from_dense(values, dims, Some(&keep))?;
    let Some(bits) = recipe.bits else { return Ok(Stored::Exact(Host::Bitmask(kept))) };
    round(
        &kept.mask().scatter(kept.values())?,
        kept.mask().clone(),
        (bits, float),
        Balance::ByWeights,
    )
    .map(Stored::Levels)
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

    /// A layer's weight, if its bias fits that.
    pub fn of_layer(linear: &burn::nn::Linear) -> Result<Self> {
        let weight = Self::of(linear.weight.val())?;
        let outputs = weight.dims.0;
        let [got] = linear.bias.as_ref().map_or([outputs], |bias| bias.dims());
        ensure!(got == outputs, "a bias of shape [{got}]: expected [{outputs}]");
        Ok(weight)
    }

    /// 1 where the weight stays.
    pub fn mask(&self, pattern: &Pattern) -> Vec<u8> {
        crate::prune::mask(&self.values, self.dims, Ranking::Magnitude, pattern)
    }
}
