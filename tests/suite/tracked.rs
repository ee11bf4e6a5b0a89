//! Pruning, training and saving a model through the handle on its layers.

use crate::support::*;
use crate::tiny::{Tiny, tokens};
use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::{AdamW, Optimizer, VarBuilder};
use candle_sparse::calibrate::{Calibration, Method};
use candle_sparse::io::Checkpoint;
use candle_sparse::models::{Cache, Llama};
use candle_sparse::nn::{Linear, linear};
use candle_sparse::{Pattern, Precision, TrackedLayers, tracked};
use std::cell::Cell;
use std::collections::HashMap;

on_every_device!(
    layers_are_fitted_in_the_order_of_their_calls,
    training_keeps_masks_and_precisions_through_a_file,
    our_decoder_is_compressed_and_saved_with_no_source
);

const CPU: &Device = &Device::Cpu;
const WIDTH: usize = 32;

pub fn builder(names: &[&str], device: &Device) -> Result<VarBuilder<'static>> {
    let (mut rng, mut tensors) = (seeded(5), HashMap::new());
    for name in names {
        tensors.insert(
            format!("{name}.weight"),
            (random(&mut rng, &[WIDTH, WIDTH], 1.0, DType::F32, CPU)? * 0.3)?,
        );
        tensors.insert(
            format!("{name}.bias"),
            (random(&mut rng, &[WIDTH], 1.0, DType::F32, CPU)? * 0.1)?,
        );
    }
    Ok(VarBuilder::from_tensors(tensors, DType::F32, device))
}

pub fn load<const N: usize>(names: [&str; N], vb: &VarBuilder) -> [Linear; N] {
    names.map(|name| linear(WIDTH, WIDTH, vb.pp(name)).unwrap())
}

pub fn model<const N: usize>(
    names: [&str; N],
    device: &Device,
) -> Result<([Linear; N], TrackedLayers)> {
    let (vb, layers) = tracked(builder(&names, device)?);
    Ok((load(names, &vb), layers))
}

/// Inputs that are correlated, so that calibration has something to find.
pub fn samples(count: usize, seed: u64, device: &Device) -> Result<Tensor> {
    let mixing = random(&mut seeded(1), &[12, WIDTH], 1.0, DType::F32, device)?;
    let mut rng = seeded(seed);
    let noise = (random(&mut rng, &[count, WIDTH], 1.0, DType::F32, device)? * 0.1)?;
    random(&mut rng, &[count, 12], 1.0, DType::F32, device)?.matmul(&mixing)? + noise
}

fn two_four() -> Option<Pattern> {
    "2:4".parse().ok()
}

/// What takes each token down to the geometric mean of its batch's norms.
fn shrinking(x: &Tensor, batches: usize) -> Result<Tensor> {
    let norms = x.sqr()?.sum(1)?.sqrt()?.reshape((batches, ()))?;
    norms.log()?.mean_keepdim(1)?.exp()?.broadcast_div(&norms)?.minimum(1f32)?.reshape(((), 1))
}

fn layers_are_fitted_in_the_order_of_their_calls(device: &Device) -> Result<()> {
    let (x, pattern) = (samples(300, 2, device)?, two_four().unwrap());
    for (method, batches) in
        [(Method::Refit, 1), (Method::Refit, 3), (Method::SparseGpt, 3), (Method::Wanda, 1)]
    {
        let ([second, first], layers) = model(["second", "first"], device)?;
        let dense = [&first, &second].map(|layer| layer.as_dense().unwrap().clone());
        let forward = |x: &Tensor| second.forward(&first.forward(x)?.tanh()?);
        let run = || {
            Tensor::cat(&x.chunk(batches, 0)?.iter().map(forward).collect::<Result<Vec<_>>>()?, 0)
        };
        let before = run()?;
        let report = layers.prune(|_| Some(pattern), method, run)?;
        assert_eq!(Vec::from_iter(report.errors().map(|layer| layer.0)), ["first", "second"]);

        let mut calibrations = [Calibration::new(&dense[0])?, Calibration::new(&dense[1])?];
        let weighted = |x: &Tensor, by: &Tensor| match method {
            Method::Refit => x.broadcast_mul(&shrinking(by, batches)?),
            _ => Ok(x.clone()),
        };
        calibrations[0].add(&weighted(&x, &x)?)?;
        let hidden = calibrations[0].prune(&pattern, method)?.forward(&x)?.tanh()?;
        let targets = dense[1].forward(&weighted(&dense[0].forward(&x)?.tanh()?, &hidden)?)?;
        calibrations[1].add_with_targets(&weighted(&hidden, &hidden)?, &targets)?;
        let expected = calibrations[1].prune(&pattern, method)?.forward(&hidden)?;
        assert_within(&run()?, &expected, 2e-2, (method, batches));
        assert_follows(second.as_sparse().unwrap().weight(), &pattern, method);
        assert_same(second.weight(), &second.as_sparse().unwrap().weight().to_dense()?, method);
        let norm = |tensor: Tensor| tensor.sqr()?.sum_all()?.sqrt()?.to_scalar::<f32>();
        let change = norm((run()? - &before)?)? / norm(before)?;
        assert!((report.output_change().unwrap() - f64::from(change)).abs() < 1e-4, "{report}");
    }
    Ok(())
}

#[test]
fn shared_routed_and_idle_layers_are_handled() -> Result<()> {
    let ([looped, left, right, idle], layers) = model(["looped", "left", "right", "idle"], CPU)?;
    let x = samples(400, 2, CPU)?;
    let run = || {
        let state =
            (0..3).try_fold(x.clone(), |state, _| looped.forward(&state)?.tanh()? + state)?;
        let signs = state.narrow(1, 0, 1)?.flatten_all()?.to_vec1::<f32>()?;
        let mut y = state.zeros_like()?;
        for (expert, side) in [(&left, true), (&right, false)] {
            let own = Tensor::from_iter(
                (0..400u32).filter(|&at| (signs[at as usize] > 0.0) == side),
                CPU,
            )?;
            y = y.index_add(&own, &expert.forward(&state.index_select(&own, 0)?)?, 0)?;
        }
        Ok(y)
    };
    let report = layers.prune(|_| two_four(), Method::Refit, run)?;
    assert_eq!(Vec::from_iter(report.uncalled()), ["idle"]);
    assert!(report.to_string().contains("never called, so left as it was: idle"), "{report}");
    assert!(
        idle.as_dense().is_some()
            && [looped, left, right].iter().all(|layer| layer.as_sparse().is_some())
    );
    assert!(report.errors().all(|(_, error)| error < 0.3), "{report}");
    let listed = layers.to_string();
    assert!(listed.matches("2:4").count() == 3 && listed.contains("4224  dense"), "{listed}");
    Ok(())
}

#[test]
fn a_deep_model_needs_few_runs_and_loses_little_by_sharing_them() -> Result<()> {
    let names: Vec<_> = (0..80).map(|index| index.to_string()).collect();
    let names: [&str; 80] = std::array::from_fn(|index| names[index].as_str());
    let mut changes = Vec::new();
    for (batches, most) in [(1, 22), (2, 43)] {
        let ((chain, layers), x, runs) = (model(names, CPU)?, samples(64, 2, CPU)?, Cell::new(0));
        let forward = |x: &Tensor| {
            chain.iter().try_fold(x.clone(), |x, layer| layer.forward(&x)?.tanh()? + x)
        };
        let run = || {
            runs.set(runs.get() + 1);
            Tensor::cat(&x.chunk(batches, 0)?.iter().map(forward).collect::<Result<Vec<_>>>()?, 0)
        };
        let report = layers.prune(|_| two_four(), Method::Refit, run)?;
        assert_eq!(report.errors().count(), 80);
        assert!(runs.get() <= most, "{} runs", runs.get());
        changes.push(report.output_change().unwrap());
    }
    assert!(changes[1] < 1.5 * changes[0], "{changes:?}");
    Ok(())
}

#[test]
fn a_few_huge_or_empty_tokens_do_not_take_over_a_refit() -> Result<()> {
    let (x, fresh) = (samples(300, 2, CPU)?, samples(300, 3, CPU)?);
    let huge = random(&mut seeded(4), &[10, WIDTH], 1.0, DType::F32, CPU)?;
    let error = |x: Tensor| {
        let ([layer], layers) = model(["layer"], CPU)?;
        let wanted = layer.forward(&fresh)?;
        layers.prune(|_| two_four(), Method::Refit, || layer.forward(&x))?;
        (layer.forward(&fresh)? - wanted)?.sqr()?.sum_all()?.sqrt()?.to_scalar::<f32>()
    };
    let mixed = error(Tensor::cat(&[&x, &(&huge * 1000.0)?, &huge.zeros_like()?], 0)?)?;
    assert!(mixed < 2.0 * error(x)?, "{mixed}");
    Ok(())
}

#[test]
fn mistakes_name_their_cure_and_change_nothing() -> Result<()> {
    let (x, (vb, untouched)) = (samples(50, 2, CPU)?, tracked(builder(&["a"], CPU)?));
    let stock = candle_nn::linear(WIDTH, WIDTH, vb.pp("a"))?;
    assert_error(
        untouched.prune(|_| two_four(), Method::Refit, || stock.forward(&x)),
        &["candle_sparse::nn", "import"],
    );
    assert_error(untouched.train(), &["candle_sparse::nn"]);

    let ([a, b], layers) = model(["a", "b"], CPU)?;
    let (run, runs) = (|| b.forward(&a.forward(&x)?), Cell::new(0));
    assert_error(
        layers.prune(|_| None, Method::Refit, run),
        &["none of the 2", "candle_sparse::nn"],
    );
    assert_error(layers.prune(|_| two_four(), Method::Refit, || Ok(x.clone())), &["called none"]);
    let spoiled = || b.forward(&(a.forward(&x)? * f64::NAN)?);
    assert_error(layers.prune(|_| two_four(), Method::Refit, spoiled), &["\"b\"", "NaN"]);
    let failing =
        || if runs.replace(runs.get() + 1) < 3 { run() } else { candle_core::bail!("no more") };
    assert_error(layers.prune(|_| two_four(), Method::Refit, failing), &["no more"]);
    assert!(a.as_dense().is_some() && b.as_dense().is_some());
    layers.train()?;
    assert_error(layers.prune(|_| two_four(), Method::Refit, run), &["freeze"]);
    Ok(())
}

fn training_keeps_masks_and_precisions_through_a_file(device: &Device) -> Result<()> {
    let names = ["exact", "quantized", "dense"];
    let ((chain, layers), x) = (model(names, device)?, samples(200, 2, device)?);
    let forward = |chain: &[Linear; 3]| {
        chain.iter().try_fold(x.clone(), |x, layer| layer.forward(&x)?.tanh())
    };
    let wanted = forward(&chain)?;
    let precision = |name: &str| {
        [("exact", Precision::Exact), ("quantized", Precision::Int8)]
            .into_iter()
            .find(|own| own.0 == name)
    };
    layers.compress(
        |name| two_four().zip(precision(name).map(|own| own.1)),
        Method::Magnitude,
        || forward(&chain),
    )?;
    let zeros = chain[0].weight().eq(0f32)?;
    let loss = |chain: &[Linear; 3]| (forward(chain)? - &wanted)?.sqr()?.mean_all();
    let (first, vars) = (loss(&chain)?.to_scalar::<f32>()?, layers.train()?);
    assert_eq!(
        vars.iter().map(|var| var.elem_count()).sum::<usize>(),
        2 * WIDTH * WIDTH + 3 * WIDTH
    );
    let mut optimiser = AdamW::new_lr(vars, 1e-2)?;
    (0..40).try_for_each(|_| optimiser.backward_step(&loss(&chain)?))?;

    let folder = tempfile::tempdir()?;
    (0..2).try_for_each(|_| layers.save(folder.path()))?;
    layers.freeze()?;
    assert!(loss(&chain)?.to_scalar::<f32>()? < first / 2.0 && !forward(&chain)?.track_op());
    let bytes = std::fs::read(folder.path().join("model.safetensors"))?;
    let (vb, again) = tracked(VarBuilder::from_buffered_safetensors(bytes, DType::F32, device)?);
    let loaded = load(names, &vb);
    assert_same(&forward(&loaded)?, &forward(&chain)?, "loaded");
    again.train()?;
    again.freeze()?;
    assert_same(&loaded[0].weight().eq(0f32)?, &zeros, "the mask");
    let quantized = loaded[1].as_sparse().unwrap().weight();
    assert_eq!((quantized.precision(), quantized.nnz()), (Precision::Int8, WIDTH * WIDTH / 2));
    Ok(())
}

fn our_decoder_is_compressed_and_saved_with_no_source(device: &Device) -> Result<()> {
    let (tiny, folder, text) = (Tiny::new("qwen2")?, tempfile::tempdir()?, tokens(4, 30, device)?);
    let [source, first, second] =
        ["source", "first", "second"].map(|name| folder.path().join(name));
    tiny.save(&source, DType::BF16)?;
    let open = |path: &std::path::Path, rounds_head: bool| {
        let (vb, layers) = tracked(Checkpoint::open(path)?.var_builder(DType::F32, device));
        let vb = candle_sparse::quantized(vb, move |name| {
            (rounds_head && name == "lm_head").then_some(Precision::Int8)
        });
        Llama::load(vb, &tiny.config()?).map(|model| (model, layers))
    };
    let (model, layers) = open(&source, true)?;
    let run = |model: &Llama| model.forward(&text, &mut Cache::default());
    let recipe = |name: &str| {
        two_four().zip(Some(if name.contains("mlp") { Precision::Int4 } else { Precision::Exact }))
    };
    assert_eq!(layers.compress(recipe, Method::Refit, || run(&model))?.errors().count(), 14);
    assert_error(layers.save(&source), &["holds the input"]);
    layers.save(&first)?;
    assert!(first.join("config.json").exists());
    let (loaded, layers) = open(&first, false)?;
    std::fs::remove_dir_all(first)?;
    layers.save(&second)?;
    // A decoder that loads quantised keeps its cache in 16 bits.
    assert_within(&run(&loaded)?, &run(&model)?, 3e-2, "loaded");
    assert_same(&run(&open(&second, false)?.0)?, &run(&loaded)?, "saved again");
    Ok(())
}

#[test]
fn a_layer_whose_weight_is_also_an_embedding_is_saved_beside_it() -> Result<()> {
    let ((vb, layers), folder) = (tracked(builder(&["tied"], CPU)?), tempfile::tempdir()?);
    let (embedding, [head]) =
        (candle_nn::embedding(WIDTH, WIDTH, vb.pp("tied"))?, load(["tied"], &vb));
    layers.save(folder.path())?;
    layers.prune(|_| two_four(), Method::Magnitude, || head.forward(embedding.embeddings()))?;
    layers.save(folder.path())?;
    let vb = VarBuilder::from_buffered_safetensors(
        std::fs::read(folder.path().join("model.safetensors"))?,
        DType::F32,
        CPU,
    )?;
    assert_same(
        candle_nn::embedding(WIDTH, WIDTH, vb.pp("tied"))?.embeddings(),
        embedding.embeddings(),
        "the table",
    );
    assert_same(
        &load(["tied"], &vb)[0].forward(embedding.embeddings())?,
        &head.forward(embedding.embeddings())?,
        "the head",
    );
    Ok(())
}

#[test]
fn a_save_keeps_a_bias_of_another_use_and_the_folders_own_files() -> Result<()> {
    let ((vb, layers), folder) = (tracked(builder(&["a"], CPU)?), tempfile::tempdir()?);
    candle_sparse::nn::linear_no_bias(WIDTH, WIDTH, vb.pp("a"))?;
    let (bias, tokenizer) = (vb.get(WIDTH, "a.bias")?, folder.path().join("tokenizer.json"));
    layers.save(folder.path())?;
    std::fs::write(&tokenizer, "the user's")?;
    for _ in 0..2 {
        layers.save(folder.path())?;
        assert_eq!(std::fs::read_to_string(&tokenizer)?, "the user's");
    }
    assert_same(
        &Checkpoint::open(folder.path())?.var_builder(DType::F32, CPU).get(WIDTH, "a.bias")?,
        &bias,
        "bias",
    );
    Ok(())
}

/// It runs itself again, to see what that prints.
#[test]
fn a_builder_that_changed_no_layer_warns() -> Result<()> {
    const IMPORT: &str = "CANDLE_SPARSE_TEST_IMPORT";
    if let Ok(import) = std::env::var(IMPORT) {
        let vb = candle_sparse::pruned(builder(&["a"], CPU)?, |_| two_four()).pp("a");
        return match import.as_str() {
            "ours" => linear(WIDTH, WIDTH, vb).map(drop),
            _ => candle_nn::linear(WIDTH, WIDTH, vb).map(drop),
        };
    }
    for (import, warns) in [("ours", false), ("stock", true)] {
        let mut again = std::process::Command::new(std::env::current_exe()?);
        let output = again
            .args(["a_builder_that_changed_no_layer_warns", "--nocapture"])
            .env(IMPORT, import)
            .output()?;
        assert_eq!(
            String::from_utf8_lossy(&output.stderr).contains("candle_sparse::nn"),
            warns,
            "{output:?}"
        );
    }
    Ok(())
}
