//! Swaps `Linear` for `SparseLinear` in a small model.

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::{VarBuilder, VarMap};
use candle_sparse::Pattern;
use candle_sparse::nn::{Linear, linear}; // was: candle_nn::{Linear, linear}

struct Mlp(Linear, Linear);

impl Mlp {
    fn load(vb: VarBuilder) -> Result<Self> {
        Ok(Self(linear(512, 2048, vb.pp("up"))?, linear(2048, 512, vb.pp("down"))?))
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.1.forward(&self.0.forward(x)?.relu()?)
    }
}

fn main() -> Result<()> {
    let device = Device::cuda_if_available(0)?;
    let vb = VarBuilder::from_varmap(&VarMap::new(), DType::F32, &device);
    let pattern = Pattern::n_of_m(2, 4)?;
    let dense = Mlp::load(vb.clone())?;
    let sparse = Mlp::load(candle_sparse::pruned(vb, |_| Some(pattern)))?;

    let x = Tensor::randn(0f32, 1.0, (4, 512), &device)?;
    for (name, model) in [("dense", dense), ("2:4", sparse)] {
        let bytes = model.0.size_in_bytes() + model.1.size_in_bytes();
        println!("{name}: {bytes} bytes, output {:?}", model.forward(&x)?.dims());
    }
    Ok(())
}
