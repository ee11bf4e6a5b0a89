//! A checkpoint as a `VarBuilder`.

use super::request::{Origin, requesting};
use crate::error::ensure;
use crate::io::Checkpoint;
use candle_core::{DType, Device, Result, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};

impl Checkpoint {
    /// Serves the tensors to a model. Through [`nn`](crate::nn), compressed layers load packed, and
    /// so do dense ones of which about a quarter or more is zero. Other code gets every tensor dense.
    pub fn var_builder(&self, dtype: DType, device: &Device) -> VarBuilder<'static> {
        self.builder(true, dtype, device)
    }

    /// Serves every tensor with its zeros, to [`nn`](crate::nn) too, where no layer then skips inputs.
    pub fn dense_var_builder(&self, dtype: DType, device: &Device) -> VarBuilder<'static> {
        self.builder(false, dtype, device)
    }

    fn builder(&self, packs: bool, dtype: DType, device: &Device) -> VarBuilder<'static> {
        let (backend, checkpoint) = (Box::new(Backend(self.clone())), self.clone());
        requesting(
            VarBuilder::from_backend(backend, dtype, device.clone()),
            move |layer, request| {
                request.origin = Some(Origin {
                    checkpoint: checkpoint.clone(),
                    layer: layer.into(),
                    packs,
                    shard: None,
                });
            },
            |_, _| {},
        )
    }
}

struct Backend(Checkpoint);

impl SimpleBackend for Backend {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        _: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let tensor = self.0.tensor(name, dtype, device)?;
        ensure!(
            tensor.shape() == &shape,
            "{name:?} has shape {:?}: expected {shape:?}",
            tensor.dims()
        );
        Ok(tensor)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        self.0.tensor(name, dtype, device)
    }

    /// A tensor that is refused counts as there, so that asking for it gives the reason.
    fn contains_tensor(&self, name: &str) -> bool {
        !matches!(self.0.form(name), Ok(None))
    }
}
