//! What this project's programs share.

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::{VarBuilder, VarMap};
use rand::{Rng, SeedableRng, rngs::StdRng};
use std::collections::{BTreeMap, HashMap};

pub const CPU: &Device = &Device::Cpu;

/// Runs a model on inputs of its own, from the same state each time.
pub type Forward = Box<dyn FnMut() -> Result<Tensor>>;
pub type Load = fn(VarBuilder<'static>) -> Result<Forward>;
pub type Weights = HashMap<String, Tensor>;

pub fn builder(weights: &Weights) -> VarBuilder<'static> {
    VarBuilder::from_tensors(weights.clone(), DType::F32, CPU)
}

/// From -1 to 1.
pub fn random(seed: u64, dims: &[usize]) -> Result<Tensor> {
    let mut rng = StdRng::seed_from_u64(seed);
    Tensor::from_iter((0..dims.iter().product()).map(|_| rng.random_range(-1f32..1.0)), CPU)?
        .reshape(dims)
}

/// Seeded values for all that a model asks for, of sizes that keep its activations near 1.
pub fn random_weights(load: Load) -> Result<Weights> {
    let wanted = VarMap::new();
    drop(load(VarBuilder::from_varmap(&wanted, DType::F32, CPU))?);
    let all = BTreeMap::from_iter(wanted.data().lock().unwrap().clone());
    let values = |((name, variable), seed): ((String, candle_core::Var), u64)| {
        let is_gain = ["weight", "running_var", "gamma"].iter().any(|end| name.ends_with(end));
        let (factor, term) = match variable.rank() {
            0 | 1 => (0.2, f64::from(u8::from(is_gain))),
            _ => ((2.0 * variable.dim(0)? as f64 / variable.elem_count() as f64).sqrt(), 0.0),
        };
        Ok((name, random(seed, variable.dims())?.affine(factor, term)?))
    };
    all.into_iter().zip(0..).map(values).collect()
}

/// The norm of the difference, over that of `expected`.
pub fn distance(got: &Tensor, expected: &Tensor) -> Result<f64> {
    let norm =
        |tensor: &Tensor| tensor.to_dtype(DType::F64)?.sqr()?.sum_all()?.sqrt()?.to_scalar::<f64>();
    Ok(norm(&(got - expected)?)? / norm(expected)?)
}
