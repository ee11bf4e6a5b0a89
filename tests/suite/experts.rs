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
    ragged_sizes_and_balanced_inputs_equal_the_plain_sum_in_16_bits,
    gradients_equal_those_of_the_plain_sum,
    each_family_gives_the_logits_of_transformers,
);

const CPU: &Device = &Device::Cpu;
const SIZES: Sizes = [5, 64, 96];
pub const NAMES: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

/// The experts, the hidden size and the neurons.
pub type Sizes = [usize; 3];
pub type Weights = Vec<[Tensor; 3]>;

pub fn random_weights([count, hidden, width]: Sizes, device: &Device) -> Result<Weights> {
    let mut rng = seeded(1);
    let mut matrix = |dims: [usize; 2]| random(&mut rng, &dims, 1.0, DType::F32, device)? * 0.2;
    (0..count)
        .map(|_| Ok([matrix([width, hidden])?, matrix([width, hidden])?, matrix([hidden, width])?]))
        .collect()
}

/// Each matrix as a builder prunes and rounds it, in f32.
pub fn rounded(
    dense: &Weights,
    pattern: Option<Pattern>,
    precision: Precision,
    dtype: DType,
) -> Result<Weights> {
    let kept = |weight: &Tensor| {
        let matrix = SparseMatrix::prune(
            &weight.to_dtype(dtype)?,
            &pattern.unwrap_or(Pattern::unstructured(0.0)?),
        )?;
        matrix.quantize(precision)?.to_dense()?.to_dtype(DType::F32)
    };
    dense.iter().map(|[a, b, c]| Ok([kept(a)?, kept(b)?, kept(c)?])).collect()
}

pub fn apart(weights: &Weights, names: [&str; 3]) -> HashMap<String, Tensor> {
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

pub fn load([count, hidden, width]: Sizes, vb: VarBuilder) -> Result<Experts> {
    nn::experts(count, hidden, width, Activation::Silu, vb.pp("e"))
}

/// The inputs, three choices for each, and their weights. The last expert gets no token, and some get one twice.
pub fn routed([count, hidden, _]: Sizes, tokens: usize, device: &Device) -> Result<[Tensor; 3]> {
    let mut rng = seeded(tokens as u64);
    let chosen = Vec::from_iter((0..3 * tokens).map(|_| rng.random_range(0..count as u32 - 1)));
    Ok([
        random(&mut rng, &[tokens, hidden], 1.0, DType::F32, device)?,
        Tensor::from_vec(chosen, (tokens, 3), device)?,
        random(&mut rng, &[tokens, 3], 1.0, DType::F32, device)?,
    ])
}

/// Every expert on every token, with a weight of zero where it is not chosen.
pub fn plain_sum(all: &Weights, inputs: &[Tensor; 3]) -> Result<Tensor> {
    masked_sum(all, inputs, None)
}

/// The same, without the neurons whose weighted activations do not pass their cutoffs.
pub fn masked_sum(
    all: &Weights,
    [x, chosen, weights]: &[Tensor; 3],
    cutoffs: Option<&Tensor>,
) -> Result<Tensor> {
    let mut sum = x.zeros_like()?;
    for (index, [gate, up, down]) in all.iter().enumerate() {
        let own = (chosen.eq(index as u32)?.to_dtype(DType::F32)? * weights)?.unsqueeze(2)?;
        let mut gates = x.matmul(&gate.t()?)?.silu()?.unsqueeze(1)?.broadcast_mul(&own)?;
        if let Some(cutoffs) = cutoffs {
            gates =
                (gates.abs()?.broadcast_gt(&cutoffs.get(index)?)?.to_dtype(DType::F32)? * gates)?;
        }
        sum = (sum + (gates.sum(1)? * x.matmul(&up.t()?)?)?.matmul(&down.t()?)?)?;
    }
    Ok(sum)
}

fn every_recipe_and_storage_equals_the_plain_sum(device: &Device) -> Result<()> {
    let dense = random_weights(SIZES, device)?;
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
        let kept = rounded(&dense, pattern, precision, DType::F32)?;
        let tolerance = match precision {
            Precision::Exact if device.is_cpu() => 1e-5,
            _ => 3e-2,
        };
        for storage in [at % 2, 2 + at / 2 % 2] {
            let vb = VarBuilder::from_tensors(storages[storage].clone(), DType::F32, device);
            let layer = load(SIZES, quantized(pruned(vb, |_| pattern), |_| Some(precision)))?;
            let is_smaller = layer.size_in_bytes() < 12 * SIZES.iter().product::<usize>();
            assert_eq!(is_smaller, at > 0, "{pattern:?} {precision}");
            for tokens in [1, 2, 37] {
                let inputs = routed(SIZES, tokens, device)?;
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

/// On a GPU these reach each size of job, short jobs, pairs that stay unsorted, and a down whose inputs are divided.
fn ragged_sizes_and_balanced_inputs_equal_the_plain_sum_in_16_bits(device: &Device) -> Result<()> {
    let cases: &[(Sizes, DType, &[usize])] = match device.is_cpu() {
        true => &[([3, 48, 80], DType::BF16, &[1, 9])],
        false => &[
            ([5, 272, 208], DType::BF16, &[1, 6, 30, 190]),
            ([24, 48, 784], DType::F16, &[2, 20, 900]),
        ],
    };
    for &(sizes, dtype, batches) in cases {
        // Input 3 and neuron 5 have large weights and small values, so each gets a scale.
        let factors = |size: usize, at: usize, factor: f32| {
            Tensor::from_iter((0..size).map(|own| if own == at { factor } else { 1.0 }), device)
        };
        let (of_inputs, of_neurons) = (factors(sizes[1], 3, 32.0)?, factors(sizes[2], 5, 32.0)?);
        let balanced = |[gate, up, down]: [Tensor; 3]| {
            let up = up.broadcast_mul(&of_inputs)?.broadcast_div(&of_neurons.unsqueeze(1)?)?;
            Ok([gate.broadcast_mul(&of_inputs)?, up, down.broadcast_mul(&of_neurons)?])
        };
        let dense =
            random_weights(sizes, device)?.into_iter().map(balanced).collect::<Result<_>>()?;
        for pattern in [None, Some("2:4".parse::<Pattern>()?)] {
            for precision in [Precision::Exact, Precision::Int8, Precision::Int4, Precision::Fp8] {
                let vb = VarBuilder::from_tensors(apart(&dense, NAMES), dtype, device);
                let (vb, layers) = tracked(quantized(pruned(vb, |_| pattern), |_| Some(precision)));
                let folder = tempfile::tempdir()?;
                load(sizes, vb).and_then(|_| layers.save(folder.path()))?;
                let saved = Checkpoint::open(folder.path())?;
                let weight = |index, name| {
                    saved
                        .sparse_weight(&format!("e.{index}.{name}"), device)?
                        .to_dtype(DType::F32)?
                        .to_dense()
                };
                let of_expert = |index| {
                    Ok([
                        weight(index, NAMES[0])?,
                        weight(index, NAMES[1])?,
                        weight(index, NAMES[2])?,
                    ])
                };
                let (kept, layer) = (
                    (0..sizes[0]).map(of_expert).collect::<Result<_>>()?,
                    load(sizes, saved.var_builder(dtype, device))?,
                );
                for &tokens in batches {
                    let [x, chosen, weights] = routed(sizes, tokens, device)?;
                    let x = x.broadcast_div(&of_inputs)?;
                    let run = || layer.forward(&x.to_dtype(dtype)?, &chosen, &weights);
                    let (got, again) = (run()?, run()?);
                    assert_same(&got, &again, "repeated");
                    assert_within(
                        &got,
                        &plain_sum(&kept, &[x, chosen, weights])?,
                        2.5e-2,
                        (sizes, pattern, precision, tokens),
                    );
                }
            }
        }
    }
    Ok(())
}

/// Only kernels that leave the host out can be recorded, and only they give NaN for an expert that does not exist.
#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a GPU"]
fn a_gpu_needs_no_host_and_replays_a_step() -> Result<()> {
    let _turn = GPU.write();
    // SAFETY: every test that records has the GPU to itself.
    unsafe { candle_sparse::models::allow_cuda_graphs() };
    let (device, map) = (&Device::new_cuda(0)?, VarMap::new());
    let config = json!({
        "model_type": "qwen3_moe", "vocab_size": 50, "hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 64,
        "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "num_experts": 4,
        "num_experts_per_tok": 4, "max_position_embeddings": 64, "mlp_only_layers": [1],
    });
    let config = Config::from_json(&config.to_string())?;
    Llama::load(VarBuilder::from_varmap(&map, DType::F32, CPU), &config)?;
    let tensors = HashMap::from_iter(
        map.data().lock().unwrap().iter().map(|(name, own)| (name.clone(), own.detach())),
    );
    let recipes = [None, Some("2:4".parse::<Pattern>()?)].map(|own| {
        [Precision::Exact, Precision::Int8, Precision::Int4, Precision::Fp8]
            .map(|values| (own, values))
    });
    for (at, &(pattern, precision)) in recipes.as_flattened().iter().enumerate() {
        let builder = |tensors| {
            quantized(
                pruned(VarBuilder::from_tensors(tensors, DType::BF16, device), move |_| pattern),
                move |_| Some(precision),
            )
        };
        let layer = load(
            [5, 64, 128],
            builder(stacked(
                &random_weights([5, 64, 128], device)?,
                ["gate_up_proj", "down_proj"],
            )?),
        )?;
        for tokens in [1, 2] {
            let (x, chosen) = (
                Tensor::ones((tokens, 64), DType::BF16, device)?,
                Tensor::new(&[[1u32, 5], [1, 2]], device)?.narrow(0, 0, tokens)?,
            );
            let got = values(&layer.forward(&x, &chosen, &x.narrow(1, 0, 2)?)?)?;
            assert!(
                got.iter().enumerate().all(|(at, value)| value.is_nan() == (at < 64)),
                "{pattern:?} {precision}"
            );
        }
        let mut tensors: HashMap<String, Tensor> = tensors.clone();
        for (name, size) in
            [("0.mlp.experts", 256), ("1.mlp", 128)].into_iter().filter(|_| at % 2 == 0)
        {
            tensors.insert(
                format!("model.layers.{name}.neuron_cutoffs"),
                Tensor::full(1e-3f32, size, CPU)?,
            );
        }
        let (model, tokens, mut cache) = (
            Llama::load(builder(tensors), &config)?.with_cuda_graphs(),
            text(device)?,
            Cache::default(),
        );
        let whole = model.forward(&tokens, &mut Cache::default())?;
        model.next_logits(&tokens.narrow(1, 0, 36)?, &mut cache)?;
        for step in 36..40 {
            let got = model.forward(&tokens.narrow(1, step, 1)?, &mut cache)?;
            assert_within(&got, &whole.narrow(1, step, 1)?, 0.1, (pattern, precision, step));
        }
    }
    Ok(())
}

fn gradients_equal_those_of_the_plain_sum(device: &Device) -> Result<()> {
    let (map, [x, chosen, weights]) = (VarMap::new(), routed(SIZES, 9, device)?);
    let layer = load(SIZES, VarBuilder::from_varmap(&map, DType::F32, device))?;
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
    let got = of(&load(SIZES, quantized(vb, |_| Some(Precision::Int8)))?)?;
    for tensor in [&inputs[0], &inputs[2]] {
        assert_within(got.get(tensor).unwrap(), expected.get(tensor).unwrap(), 5e-2, "int8");
    }
    Ok(())
}

#[test]
fn bad_routes_and_shapes_are_refused() -> Result<()> {
    let tensors = stacked(&random_weights(SIZES, CPU)?, ["gate_up_proj", "down_proj"])?;
    let vb = VarBuilder::from_tensors(tensors, DType::F32, CPU);
    let (layer, [x, chosen, weights]) = (load(SIZES, vb.clone())?, routed(SIZES, 4, CPU)?);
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
    let (dense, inputs, folder) =
        (random_weights(SIZES, CPU)?, routed(SIZES, 300, CPU)?, tempfile::tempdir()?);
    let tensors = stacked(&dense, ["gate_up_proj", "down_proj"])?;
    let (vb, layers) = tracked(VarBuilder::from_tensors(tensors, DType::F32, CPU));
    let run = |layer: &Experts| layer.forward(&inputs[0], &inputs[1], &inputs[2]);
    let layer = load(SIZES, vb)?;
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
    assert_within(
        &run(&load(SIZES, saved.var_builder(DType::F32, CPU))?)?,
        &run(&layer)?,
        1e-3,
        "saved",
    );
    Ok(())
}

#[test]
fn moe_gemm_runs_on_the_cpu() -> Result<()> {
    let (dense, inputs) = (random_weights(SIZES, CPU)?, routed(SIZES, 7, CPU)?);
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

pub fn folder_of(case: &Value, folder: &Path) -> Result<Checkpoint> {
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
