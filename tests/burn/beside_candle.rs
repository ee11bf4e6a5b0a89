//! Both frameworks in one program.

use crate::support::*;
use burn::prelude::{Device, Tensor};
use candle_core::{DType, Module};
use candle_sparse::burn::{Calibration, Linear, Method, SparseLinear, calibrate_module};
use candle_sparse::{Precision, SparseMatrix, calibrate};

const CPU: &candle_core::Device = &candle_core::Device::Cpu;

fn twin<const D: usize>(tensor: Tensor<D>) -> candle_core::Tensor {
    candle_core::Tensor::from_vec(values(tensor.clone()), &tensor.dims()[..], CPU).unwrap()
}

fn twin_layer(layer: &burn::nn::Linear) -> candle_nn::Linear {
    let bias = layer.bias.as_ref().map(|bias| twin(bias.val()));
    candle_nn::Linear::new(twin(layer.weight.val().transpose()), bias)
}

fn by_input(weight: &SparseMatrix) -> Vec<f32> {
    weight.to_dense().unwrap().t().unwrap().flatten_all().unwrap().to_vec1().unwrap()
}

#[test]
fn both_frameworks_give_the_same_mask() -> Result {
    let mut linear = dense(70, 45, 1, &Device::flex());
    linear.weight = linear.weight.map(|weight| (weight * 8.0).round());
    let transposed = values(linear.weight.val().transpose());
    let weight = candle_core::Tensor::from_vec(transposed, (45, 70), &candle_core::Device::Cpu)?;
    for pattern in PATTERNS {
        let ours = SparseLinear::prune(&linear, &pattern.parse()?)?.to_linear()?.weight.val();
        let theirs = SparseMatrix::prune(&weight, &pattern.parse()?)?.to_dense()?;
        assert_eq!(values(ours.transpose()), theirs.flatten_all()?.to_vec1::<f32>()?, "{pattern}");
    }
    Ok(())
}

#[test]
fn both_frameworks_fit_the_same_weights_and_give_the_same_products() -> Result {
    let device = Device::flex();
    let (linear, x) = (dense(150, 21, 1, &device), random([400, 150], 2, &device).cumsum(1));
    let targets = linear.forward(x.clone() * 1.1);
    let mut ours = Calibration::new(&linear)?;
    let mut theirs = calibrate::Calibration::new(&twin_layer(&linear))?;
    ours.add(x.clone().sin())?;
    theirs.add(&twin(x.clone().sin()))?;
    ours.add_with_targets(x.clone(), targets.clone())?;
    theirs.add_with_targets(&twin(x.clone()), &twin(targets))?;
    let recipes = [
        ("0.5", Precision::Exact),
        ("block:4x1:0.5", Precision::Exact),
        ("2:4", Precision::Int8),
        ("0", Precision::Int4),
    ];
    for method in [Method::Magnitude, Method::Wanda, Method::SparseGpt, Method::Refit] {
        for (pattern, precision) in recipes {
            let ours = ours.compress(&pattern.parse()?, precision, method)?;
            let theirs = theirs.compress(&pattern.parse()?, precision, method)?;
            assert_eq!(weights(&ours), by_input(theirs.weight()), "{method} {pattern}");
            let expected = theirs.forward(&twin(x.clone()))?.flatten_all()?.to_vec1::<f32>()?;
            assert_eq!(values(ours.forward(x.clone())), expected, "{method} {pattern}");
        }
    }
    Ok(())
}

#[test]
fn both_frameworks_fit_a_model_alike() -> Result {
    let (device, names, pattern) = (Device::flex(), ["0", "1", "2"], "2:4".parse()?);
    let (layers, x) =
        ([1, 3, 5].map(|seed| scaled(dense(WIDTH, WIDTH, seed, &device))), samples(1, &device));
    let tensors = names.iter().zip(layers.iter().map(twin_layer)).flat_map(|(name, layer)| {
        [("weight", layer.weight()), ("bias", layer.bias().unwrap())]
            .map(|(part, tensor)| (format!("{name}.{part}"), tensor.clone()))
    });
    let (vb, tracked) = candle_sparse::tracked(candle_nn::VarBuilder::from_tensors(
        tensors.collect(),
        DType::F32,
        CPU,
    ));
    let [gate, up, down] =
        names.map(|name| candle_sparse::nn::linear(WIDTH, WIDTH, vb.pp(name)).unwrap());
    let twin_x = twin(x.clone());
    let expected = tracked.prune(
        |_| Some(pattern),
        Method::Refit,
        || down.forward(&(gate.forward(&twin_x)? * up.forward(&twin_x)?)?),
    )?;
    let run = |model: &Vec<Linear>| {
        model[2].forward(model[0].forward(x.clone()) * model[1].forward(x.clone()))
    };
    let (model, report) = calibrate_module(
        &Vec::from(layers.map(Linear::from)),
        |_| Some((pattern, Precision::Exact)),
        Method::Refit,
        run,
    )?;
    assert_eq!(report.to_string(), expected.to_string());
    for (ours, theirs) in model.iter().zip([gate, up, down]) {
        let (ours, theirs) =
            (weights(ours.as_sparse().unwrap()), by_input(theirs.as_sparse().unwrap().weight()));
        assert_within(&ours, &theirs, 1e-3, "a layer");
    }
    Ok(())
}

#[test]
fn both_frameworks_read_a_checkpoint_of_version_2_alike() -> Result {
    let folder = format!("{FIXTURES}/checkpoint-v2");
    let vb = candle_sparse::io::Checkpoint::open(&folder)?.var_builder(DType::F32, CPU);
    for (name, inputs) in [("a", 6), ("b", 70)] {
        let (ours, x) = (
            SparseLinear::from_checkpoint(&folder, name, &Device::flex())?,
            random([5, inputs], 1, &Device::flex()),
        );
        let expected =
            candle_sparse::nn::linear_no_bias(inputs, 2, vb.pp(name))?.forward(&twin(x.clone()))?;
        assert_eq!(values(ours.forward(x)), expected.flatten_all()?.to_vec1::<f32>()?, "{name}");
    }
    Ok(())
}
