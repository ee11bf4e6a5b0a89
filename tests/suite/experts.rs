//! Mixtures of experts: the layer against plain products, and the models against transformers.

use crate::peers::{cases, fixture, numbers};
use crate::support::*;
use candle_core::{DType, Device, Result, Tensor, Var};
use candle_nn::{VarBuilder, VarMap};
use candle_sparse::calibrate::Method;
use candle_sparse::io::{Checkpoint, CheckpointWriter};
use candle_sparse::models::{Cache, Config, Llama, Pruner};
use candle_sparse::nn::{self, Activation, Experts};
use candle_sparse::{Pattern, Precision, SparseMatrix, pruned, quantized, tracked};
use rand::Rng;
use serde_json::{Value, json};
use std::collections::HashMap;
use std::path::Path;

on_every_device!(
    every_recipe_and_storage_equals_the_plain_sum,
    gradients_equal_those_of_the_plain_sum,
    each_family_gives_the_logits_of_transformers,
);

const CPU: &Device = &Device::Cpu;
const SIZES: [usize; 3] = [5, 64, 96];
const NAMES: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

type Weights = Vec<[Tensor; 3]>;

fn random_weights(device: &Device) -> Result<Weights> {
    let ([count, hidden, width], mut rng) = (SIZES, seeded(1));
    let mut matrix = |dims: [usize; 2]| random(&mut rng, &dims, 1.0, DType::F32, device)? * 0.2;
    (0..count)
        .map(|_| Ok([matrix([width, hidden])?, matrix([width, hidden])?, matrix([hidden, width])?]))
        .collect()
}

fn apart(weights: &Weights, names: [&str; 3]) -> HashMap<String, Tensor> {
    let named = |(index, own): (usize, &[Tensor; 3])| {
        [0, 1, 2].map(|at| (format!("e.{index}.{}.weight", names[at]), own[at].clone()))
    };
    weights.iter().enumerate().flat_map(named).collect()
}

fn stacked(weights: &Weights, [readers, down]: [&str; 2]) -> Result<HashMap<String, Tensor>> {
    let both = weights.iter().map(|own| Tensor::cat(&own[..2], 0)).collect::<Result<Vec<_>>>()?;
    let downs = Vec::from_iter(weights.iter().map(|own| &own[2]));
    Ok([
        (format!("e.{readers}"), Tensor::stack(&both, 0)?),
        (format!("e.{down}"), Tensor::stack(&downs, 0)?),
    ]
    .into())
}

fn load(vb: VarBuilder) -> Result<Experts> {
    nn::experts(SIZES[0], SIZES[1], SIZES[2], Activation::Silu, vb.pp("e"))
}

/// The inputs, three choices for each, and their weights. The last expert gets no token, and some get one twice.
fn routed(tokens: usize, device: &Device) -> Result<[Tensor; 3]> {
    let mut rng = seeded(tokens as u64);
    let chosen = Vec::from_iter((0..3 * tokens).map(|_| rng.random_range(0..SIZES[0] as u32 - 1)));
    Ok([
        random(&mut rng, &[tokens, SIZES[1]], 1.0, DType::F32, device)?,
        Tensor::from_vec(chosen, (tokens, 3), device)?,
        random(&mut rng, &[tokens, 3], 1.0, DType::F32, device)?,
    ])
}

/// Every expert on every token, with a weight of zero where it is not chosen.
fn plain_sum(all: &Weights, [x, chosen, weights]: &[Tensor; 3]) -> Result<Tensor> {
    let mut sum = x.zeros_like()?;
    for (index, [gate, up, down]) in all.iter().enumerate() {
        let share = (chosen.eq(index as u32)?.to_dtype(DType::F32)? * weights)?.sum_keepdim(1)?;
        let neurons = (x.matmul(&gate.t()?)?.silu()? * x.matmul(&up.t()?)?)?;
        sum = (sum + neurons.matmul(&down.t()?)?.broadcast_mul(&share)?)?;
    }
    Ok(sum)
}

fn every_recipe_and_storage_equals_the_plain_sum(device: &Device) -> Result<()> {
    let dense = random_weights(device)?;
    let storages = [
        apart(&dense, NAMES),
        apart(&dense, ["w1", "w3", "w2"]),
        stacked(&dense, ["gate_up_proj", "down_proj"])?,
        stacked(&dense, ["input_linear.weight", "output_linear.weight"])?,
    ];
    let precisions = [Precision::Exact, Precision::Int8, Precision::Int4, Precision::Fp8];
    let recipes =
        [None, Some("2:4".parse::<Pattern>()?)].map(|own| precisions.map(|values| (own, values)));
    for (at, &(pattern, precision)) in recipes.as_flattened().iter().enumerate() {
        let kept = |weight: &Tensor| {
            let matrix =
                SparseMatrix::prune(weight, &pattern.unwrap_or(Pattern::unstructured(0.0)?))?;
            matrix.quantize(precision)?.to_dense()
        };
        let kept = dense
            .iter()
            .map(|[a, b, c]| Ok([kept(a)?, kept(b)?, kept(c)?]))
            .collect::<Result<_>>()?;
        let tolerance = match precision {
            Precision::Exact if device.is_cpu() => 1e-5,
            _ => 3e-2,
        };
        for storage in [at % 2, 2 + at / 2 % 2] {
            let vb = VarBuilder::from_tensors(storages[storage].clone(), DType::F32, device);
            let layer = load(quantized(pruned(vb, |_| pattern), |_| Some(precision)))?;
            let is_smaller = layer.size_in_bytes() < 12 * SIZES.iter().product::<usize>();
            assert_eq!(is_smaller, at > 0, "{pattern:?} {precision}");
            for tokens in [1, 2, 37] {
                let inputs = routed(tokens, device)?;
                let got = layer.forward(&inputs[0], &inputs[1], &inputs[2])?;
                assert_within(
                    &got,
                    &plain_sum(&kept, &inputs)?,
                    tolerance,
                    (pattern, precision, storage, tokens),
                );
            }
        }
    }
    Ok(())
}

fn gradients_equal_those_of_the_plain_sum(device: &Device) -> Result<()> {
    let (map, [x, chosen, weights]) = (VarMap::new(), routed(9, device)?);
    let layer = load(VarBuilder::from_varmap(&map, DType::F32, device))?;
    let named = |index, name| {
        map.data().lock().unwrap()[&format!("e.{index}.{name}.weight")].as_tensor().clone()
    };
    let all = Vec::from_iter((0..SIZES[0]).map(|index| NAMES.map(|name| named(index, name))));
    let inputs =
        [Var::from_tensor(&x)?.into_inner(), chosen, Var::from_tensor(&weights)?.into_inner()];
    let of = |layer: &Experts| {
        layer.forward(&inputs[0], &inputs[1], &inputs[2])?.sqr()?.sum_all()?.backward()
    };
    let (got, expected) = (of(&layer)?, plain_sum(&all, &inputs)?.sqr()?.sum_all()?.backward()?);
    for tensor in all[..SIZES[0] - 1].iter().flatten().chain([&inputs[0], &inputs[2]]) {
        assert_within(got.get(tensor).unwrap(), expected.get(tensor).unwrap(), 1e-4, tensor.dims());
    }
    let constants = all.iter().map(|own| own.each_ref().map(Tensor::detach)).collect();
    let vb = VarBuilder::from_tensors(apart(&constants, NAMES), DType::F32, device);
    let got = of(&load(quantized(vb, |_| Some(Precision::Int8)))?)?;
    for tensor in [&inputs[0], &inputs[2]] {
        assert_within(got.get(tensor).unwrap(), expected.get(tensor).unwrap(), 5e-2, "int8");
    }
    Ok(())
}

#[test]
fn bad_routes_and_shapes_are_refused() -> Result<()> {
    let tensors = stacked(&random_weights(CPU)?, ["gate_up_proj", "down_proj"])?;
    let vb = VarBuilder::from_tensors(tensors, DType::F32, CPU);
    let (layer, [x, chosen, weights]) = (load(vb.clone())?, routed(4, CPU)?);
    assert_error(layer.forward(&x, &(&chosen + 5.0)?, &weights), &["expert", "below 5"]);
    assert_error(layer.forward(&x, &weights, &weights), &["expected u32"]);
    assert_error(layer.forward(&x.narrow(0, 0, 3)?, &chosen, &weights), &["[3, choices]"]);
    assert_error(layer.forward(&x.t()?, &chosen, &weights), &["[tokens, 64]"]);
    let none = [x, chosen, weights].map(|own| own.narrow(0, 0, 0).unwrap());
    assert_eq!(layer.forward(&none[0], &none[1], &none[2])?.dims(), [0, 64]);
    assert_error(nn::experts(4, 64, 96, Activation::Silu, vb.pp("e")), &["e.gate_up_proj"]);
    assert_error(nn::experts(0, 64, 96, Activation::Silu, vb), &["0 experts"]);
    Ok(())
}

#[test]
fn tracked_experts_are_fitted_and_saved() -> Result<()> {
    let (dense, inputs, folder) = (random_weights(CPU)?, routed(300, CPU)?, tempfile::tempdir()?);
    let tensors = stacked(&dense, ["gate_up_proj", "down_proj"])?;
    let (vb, layers) = tracked(VarBuilder::from_tensors(tensors, DType::F32, CPU));
    let run = |layer: &Experts| layer.forward(&inputs[0], &inputs[1], &inputs[2]);
    let layer = load(vb)?;
    let report = layers.compress(
        |_| Some((Pattern::unstructured(0.0).ok()?, Precision::Int8)),
        Method::Refit,
        || run(&layer),
    )?;
    assert_eq!(Vec::from_iter(report.uncalled()), NAMES.map(|name| format!("e.4.{name}")));
    assert!(layer.size_in_bytes() < 6 * SIZES.iter().product::<usize>());
    assert_within(&run(&layer)?, &plain_sum(&dense, &inputs)?, 3e-2, "fitted");
    layers.save(folder.path())?;
    let saved = Checkpoint::open(folder.path())?;
    assert!(saved.size_in_bytes() < 6 * SIZES.iter().product::<usize>());
    assert_within(&run(&load(saved.var_builder(DType::F32, CPU))?)?, &run(&layer)?, 1e-3, "saved");
    Ok(())
}

#[test]
fn moe_gemm_runs_on_the_cpu() -> Result<()> {
    let (dense, inputs) = (random_weights(CPU)?, routed(7, CPU)?);
    let (tensors, [x, chosen, weights]) = (stacked(&dense, ["a", "b"])?, inputs.clone());
    let (experts, pairs) = chosen.flatten_all()?.sort_last_dim(true)?;
    let both =
        nn::moe::moe_gemm(&x, &tensors["e.a"], &None, &pairs, &experts, 3, true)?.chunk(2, 1)?;
    let neurons = (both[0].silu()? * &both[1])?;
    let each =
        nn::moe::moe_gemm(&neurons, &tensors["e.b"], &Some(weights), &pairs, &experts, 3, true)?;
    assert_close(&each.reshape((7, 3, ()))?.sum(1)?, &plain_sum(&dense, &inputs)?, "sum");
    let twice = nn::moe::moe_gemm(&x, &tensors["e.a"], &None, &experts, &experts, 3, true);
    assert_error(twice, &["each of the 21 once"]);
    Ok(())
}

fn text(device: &Device) -> Result<Tensor> {
    Tensor::from_iter((0..40u32).map(|at| at * at % 13), device)?.unsqueeze(0)
}

fn each_family_gives_the_logits_of_transformers(device: &Device) -> Result<()> {
    for case in cases("mixtures.jsonl") {
        let checkpoint = Checkpoint::open(fixture(case["file"].as_str().unwrap()))?;
        let config = Config::from_json(&case["config"].to_string())?;
        let model =
            Llama::load(checkpoint.var_builder(DType::F32, device), &config)?.with_cuda_graphs();
        let (tokens, mut cache) = (text(device)?, Cache::default());
        model.next_logits(&tokens.narrow(1, 0, 39)?, &mut cache)?;
        let expected = Tensor::new(vec![numbers::<f32>(&case["logits"])], CPU)?;
        let got = model.next_logits(&tokens.narrow(1, 39, 1)?, &mut cache)?;
        assert_within(&got, &expected, 1e-4, (&case["file"], &case["config"]));
    }
    Ok(())
}

fn folder_of(case: &Value, folder: &Path) -> Result<Checkpoint> {
    std::fs::create_dir(folder)?;
    std::fs::copy(fixture(case["file"].as_str().unwrap()), folder.join("model.safetensors"))?;
    std::fs::write(folder.join("config.json"), case["config"].to_string())?;
    Checkpoint::open(folder)
}

#[test]
fn a_checkpoint_is_fitted_in_the_form_that_it_has() -> Result<()> {
    let mut rng = seeded(3);
    let windows =
        Tensor::from_iter((0..1024).map(|_| rng.random_range(0..16u32)), CPU)?.reshape((32, 32))?;
    for case in cases("mixtures.jsonl").iter().step_by(2) {
        let root = tempfile::tempdir()?;
        let source = folder_of(case, &root.path().join("source"))?;
        let config = Config::from_checkpoint(&source)?;
        let logits = |vb| Llama::load(vb, &config)?.forward(&windows, &mut Cache::default());
        let dense = logits(source.var_builder(DType::F32, CPU))?;
        for (pattern, precision) in [("2:4", Precision::Exact), ("0", Precision::Int4)] {
            let error_of = |method: Method| {
                let (pattern, folder) =
                    (pattern.parse()?, root.path().join(format!("{precision}-{method}")));
                let pruner = Pruner::new(&source, &pattern, method)?.with_precision(precision);
                let pruner =
                    pruner.choosing(|name, is_usual| is_usual && !name.contains("self_attn"));
                let mut writer = CheckpointWriter::new(&source, &folder, false)?;
                pruner.run(Some(&windows), CPU, |name, weight, _| {
                    writer.put(name, &weight, &pruner.pattern_of(name)).map(drop)
                })?;
                writer.finish()?;
                let saved = Checkpoint::open(folder)?;
                for (own, before) in saved.layers()?.iter().zip(source.layers()?) {
                    let is_router = own.name().contains("router") || own.name().ends_with(".gate");
                    let is_expert =
                        !is_router && ["mlp", "moe"].iter().any(|part| own.name().contains(part));
                    assert_eq!((own.name(), own.dims()), (before.name(), before.dims()));
                    assert!(
                        own.name() == "lm_head" || own.is_compressed() == is_expert,
                        "{}",
                        own.name()
                    );
                }
                let got = logits(saved.var_builder(DType::F32, CPU))?;
                let distance =
                    |other: &Tensor| (&got - other)?.abs()?.mean_all()?.to_scalar::<f32>();
                let expanded = distance(&logits(saved.dense_var_builder(DType::F32, CPU))?)?;
                assert!(expanded < 0.4 * distance(&dense)?, "{}: {expanded}", case["file"]);
                distance(&dense)
            };
            let [fitted, plain] = [error_of(Method::Refit)?, error_of(Method::Magnitude)?];
            assert!(
                fitted < plain,
                "{} at {pattern} in {precision}: {fitted} and {plain}",
                case["file"]
            );
        }
    }
    Ok(())
}

#[test]
fn experts_of_few_tokens_or_none_are_named_and_stay_near_their_weights() -> Result<()> {
    for case in cases("mixtures.jsonl")
        .iter()
        .filter(|case| case["config"]["model_type"] == "mixtral")
        .step_by(2)
    {
        let root = tempfile::tempdir()?;
        let source = folder_of(case, &root.path().join("source"))?;
        let pruner =
            Pruner::new(&source, &"0".parse()?, Method::Refit)?.with_precision(Precision::Int4);
        pruner.run(Some(&Tensor::new(&[[3u32]], CPU)?), CPU, |name, weight, _| {
            if name.contains("experts") {
                let before = source.sparse_weight(name, CPU)?.to_dense()?;
                assert_within(&weight.to_dense()?, &before, 0.2, name);
            }
            Ok(())
        })?;
        let rare = pruner.rare_experts();
        assert!(
            rare[7].0.starts_with("model.layers.1.") && rare[7].0.ends_with("experts.3"),
            "{rare:?}"
        );
        assert_eq!((rare.len(), rare.iter().map(|expert| expert.1).sum::<usize>()), (8, 4));
    }
    Ok(())
}

#[test]
fn configs_that_no_router_could_follow_are_refused() {
    for (key, value, words) in [
        ("num_experts_per_tok", json!(5), "at most the 4 experts"),
        ("num_experts_per_tok", json!(0), "num_experts_per_tok"),
        ("residual_multiplier", json!(0), "residual_multiplier"),
    ] {
        let mut config = cases("mixtures.jsonl").pop().unwrap()["config"].take();
        config[key] = value;
        assert_error(Config::from_json(&config.to_string()), &[words]);
    }
}
