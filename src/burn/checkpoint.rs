//! Loads a layer from the checkpoints that the command line writes.

use super::SparseLinear;
use super::weight::Weight;
use crate::error::{Result, ensure, fail, in_layer};
use crate::format::Stored;
use crate::format::checkpoint::{Form, TensorFiles, levels::Threshold};
use burn::module::Param;
use burn::tensor::{DType, Device, Tensor, TensorData};
use std::path::Path;

impl SparseLinear {
    /// Loads the compressed layer `name`, such as `model.layers.0.mlp.up_proj`, with its bias if it
    /// has one, in the device's float type. It keeps its precision, and the threshold by which it skips inputs. `path` is a model's folder or one safetensors file.
    ///
    /// # Errors
    /// If the checkpoint is damaged or of a newer version, or does not hold that layer compressed.
    pub fn from_checkpoint(path: impl AsRef<Path>, name: &str, device: &Device) -> Result<Self> {
        let files = TensorFiles::open(path.as_ref(), None)?;
        load(&files, name, device).map_err(in_layer(name))
    }
}

fn load(files: &TensorFiles, name: &str, device: &Device) -> Result<SparseLinear> {
    let dtype = DType::from(device.settings().float_dtype);
    let form = Form::required(files, &format!("{name}.weight"))?;
    let threshold = Threshold::read(files, &format!("{name}."))?;
    ensure!(
        !form.is_plain() || threshold.is_some(),
        "a dense weight: expected a compressed one, with its \"{name}.shape\""
    );
    let weight = form.read(files)?;
    let [rows, cols] = weight.shape[..] else {
        fail!("a weight of shape {:?}: expected a matrix", weight.shape)
    };
    ensure!(rows > 0 && cols > 0, "a weight of {rows} x {cols}: expected at least 1 x 1");
    let dims = (rows, cols);
    let matrix = match weight.into_stored()? {
        Stored::Exact(matrix) => Stored::Exact(matrix.rounded(super::host::float(dtype)?)?),
        levels => levels,
    };
    let bias = Form::of(files, &format!("{name}.bias"))?;
    let bias = bias.map(|form| form.read(files)?.into_raw()?.floats()).transpose()?;
    if let Some(got) = bias.as_ref().map(Vec::len) {
        ensure!(got == dims.0, "a bias of {got} values: expected {}", dims.0);
    }
    let upload = |bias| {
        Param::from_tensor(Tensor::from_data(TensorData::new(bias, [dims.0]), (device, dtype)))
    };
    let capacity = files.pattern(name).map_or(0, |pattern| pattern.most_kept(dims));
    Ok(SparseLinear {
        weight: Weight::new(matrix, (capacity, threshold), dtype, device)?,
        bias: bias.map(upload),
    })
}
