//! What a builder was asked for holds on any thread, and while its layers train.

use crate::support::*;
use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::{Optimizer, SGD, VarBuilder, VarMap};
use candle_sparse::io::Checkpoint;
use candle_sparse::{Pattern, Precision, nn, pruned, quantized, tracked};
use rayon::prelude::*;

const CPU: &Device = &Device::Cpu;
const LAYERS: usize = 48;

fn builder(count: usize, side: usize) -> Result<VarBuilder<'static>> {
    let mut rng = seeded(0);
    let names = (0..count).flat_map(|at| {
        [(format!("{at}.weight"), vec![side, side]), (format!("{at}.gain"), vec![side])]
    });
    let tensors =
        names.map(|(name, dims)| Ok((name, random(&mut rng, &dims, 1.0, DType::F32, CPU)?)));
    Ok(VarBuilder::from_tensors(tensors.collect::<Result<_>>()?, DType::F32, CPU))
}

#[test]
fn layers_may_load_in_parallel() -> Result<()> {
    let (pattern, folder): (Pattern, _) = ("2:4".parse()?, tempfile::tempdir()?);
    let load = |vb: &VarBuilder| {
        let one =
            |at| vb.pp(at).get(256, "gain").and_then(|_| nn::linear_no_bias(256, 256, vb.pp(at)));
        (0..LAYERS).into_par_iter().map(one).collect::<Result<Vec<_>>>()
    };
    let threads = rayon::ThreadPoolBuilder::new().num_threads(8).build().unwrap();
    let (vb, layers) = tracked(pruned(builder(LAYERS, 256)?, |_| Some(pattern)));
    threads.install(|| load(&vb))?;
    layers.save(folder.path().join("exact"))?;
    let vb = Checkpoint::open(folder.path().join("exact"))?.var_builder(DType::F32, CPU);
    let (vb, layers) = tracked(quantized(vb, |_| Some(Precision::Int8)));
    for layer in threads.install(|| load(&vb))? {
        assert_eq!(layer.try_weight()?.dims(), [256, 256]);
    }
    layers.save(folder.path().join("rounded"))?;
    for layer in
        load(&Checkpoint::open(folder.path().join("rounded"))?.var_builder(DType::F32, CPU))?
    {
        assert_eq!(layer.as_sparse().unwrap().weight().precision(), Precision::Int8);
    }
    Ok(())
}

#[test]
fn the_weight_follows_the_training() -> Result<()> {
    let (vb, layers) = tracked(pruned(builder(1, 8)?, |_| "2:4".parse().ok()));
    let (layer, x) = (nn::linear_no_bias(8, 8, vb.pp(0))?, Tensor::eye(8, DType::F32, CPU)?);
    let mut optimiser = SGD::new(layers.train()?, 0.1)?;
    for step in 0..3 {
        assert_close(layer.weight(), &layer.forward(&x)?.t()?, step);
        optimiser.backward_step(&layer.forward(&x)?.sqr()?.sum_all()?)?;
    }
    layers.freeze()?;
    assert_close(layer.weight(), &layer.forward(&x)?.t()?, "frozen");
    Ok(())
}

#[test]
fn a_pruned_layer_over_variables_is_the_same_after_saving() -> Result<()> {
    let new = |variables: &VarMap| {
        let vb = VarBuilder::from_varmap(variables, DType::F32, CPU);
        nn::linear(16, 8, pruned(vb, |_| "2:4".parse().ok()).pp("fc"))
    };
    let (first, mut second, folder) = (VarMap::new(), VarMap::new(), tempfile::tempdir()?);
    let (layer, x) = (new(&first)?, random(&mut seeded(1), &[5, 16], 1.0, DType::F32, CPU)?);
    let mut optimiser = SGD::new(first.all_vars(), 0.05)?;
    for _ in 0..20 {
        optimiser.backward_step(&layer.forward(&x)?.sqr()?.mean_all()?)?;
    }
    first.save(folder.path().join("all.safetensors"))?;
    let again = new(&second)?;
    second.load(folder.path().join("all.safetensors"))?;
    assert_close(&again.forward(&x)?, &layer.forward(&x)?, "loaded");
    Ok(())
}

#[test]
fn a_layer_that_no_gradient_reaches_is_an_error() -> Result<()> {
    let (vb, layers) = tracked(pruned(builder(2, 8)?, |_| "2:4".parse().ok()));
    let (first, second) =
        (nn::linear_no_bias(8, 8, vb.pp(0))?, nn::linear_no_bias(8, 8, vb.pp(1))?);
    let (mut optimiser, x) = (SGD::new(layers.train()?, 0.1)?, Tensor::eye(8, DType::F32, CPU)?);
    let step = |_| {
        let cut = candle_nn::ops::softmax_last_dim(&first.forward(&x)?)?;
        optimiser.backward_step(&second.forward(&cut)?.sqr()?.sum_all()?)
    };
    assert_error((0..5).try_for_each(step), &["no gradient", "\"0\"", "softmax"]);
    Ok(())
}
