//! Loads a layer from the checkpoints that the command line writes.

use super::SparseLinear;
use super::weight::Weight;
use crate::element::{Element, with_element};
use crate::error::{Error, Result, ensure, fail};
use crate::format::{StoredBits, TensorFiles};
use burn::module::Param;
use burn::tensor::{DType, Device, Tensor, TensorData};
use bytemuck::pod_collect_to_vec;
use safetensors::Dtype;
use std::path::Path;

impl SparseLinear {
    /// Loads the compressed layer `name`, such as `model.layers.0.mlp.up_proj`, with its bias if it
    /// has one, in the device's float type. `path` is a model's folder or one safetensors file.
    ///
    /// # Errors
    /// If the checkpoint is damaged or of a newer version, or does not hold that layer compressed.
    pub fn from_checkpoint(path: impl AsRef<Path>, name: &str, device: &Device) -> Result<Self> {
        let files = TensorFiles::open(path.as_ref())?;
        load(&files, name, device).map_err(|error| Error::new(format!("layer {name:?}: {error}")))
    }
}

fn load(files: &TensorFiles, name: &str, device: &Device) -> Result<SparseLinear> {
    let (part, dtype) =
        (|part| format!("{name}.{part}"), DType::from(device.settings().float_dtype));
    let dims = match integers::<i64>(files, &part("shape"), Dtype::I64)?[..] {
        [rows @ (1..), cols @ (1..)] => (rows as usize, cols as usize),
        _ => fail!("a stored shape that is not two positive sizes"),
    };
    let values = numbers(files, &part("compressed"))?;
    let bits = StoredBits::new(dims, integers(files, &part("bitmask"), Dtype::U8)?, values.len())?;
    if files.has(&part("row_offsets")) {
        bits.check_row_offsets(&integers(files, &part("row_offsets"), Dtype::I64)?)?;
    }
    let matrix = bits.with_values(values).rounded(super::host::float(dtype)?)?;
    matrix.check_finite()?;
    let bias = files.has(&part("bias")).then(|| numbers(files, &part("bias"))).transpose()?;
    if let Some(got) = bias.as_ref().map(Vec::len) {
        ensure!(got == dims.0, "a bias of {got} values: expected {}", dims.0);
    }
    let upload = |bias| {
        Param::from_tensor(Tensor::from_data(TensorData::new(bias, [dims.0]), (device, dtype)))
    };
    let capacity = files.pattern(name).map_or(0, |pattern| pattern.most_kept(dims));
    Ok(SparseLinear {
        weight: Weight::new(matrix, capacity, dtype, device)?,
        bias: bias.map(upload),
    })
}

fn integers<T: bytemuck::Pod>(files: &TensorFiles, name: &str, dtype: Dtype) -> Result<Vec<T>> {
    let view = files.view(name)?;
    ensure!(view.dtype() == dtype, "{name:?} is {:?}: expected {dtype:?}", view.dtype());
    Ok(pod_collect_to_vec(view.data()))
}

fn numbers(files: &TensorFiles, name: &str) -> Result<Vec<f32>> {
    use crate::element::Float::{BF16, F16, F32};
    let view = files.view(name)?;
    let float = match view.dtype() {
        Dtype::F32 => F32,
        Dtype::F16 => F16,
        Dtype::BF16 => BF16,
        other => fail!("{name:?} is {other:?}: expected F32, F16 or BF16"),
    };
    Ok(
        with_element!(float, T => pod_collect_to_vec::<u8, T>(view.data()).into_iter().map(T::widen).collect()),
    )
}
