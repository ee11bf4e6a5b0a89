//! Experts and gated MLPs that skip neurons.

use crate::experts::{
    NAMES, Sizes, Weights, apart, load, masked_sum, plain_sum, random_weights, rounded, routed,
};
use crate::support::*;
use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_nn::VarBuilder;
use candle_sparse::io::Checkpoint;
use candle_sparse::models::{Cache, Config, Llama};
use candle_sparse::nn::{self, Activation};
use candle_sparse::{Precision, pruned, quantized, tracked};
use rand::Rng;

on_every_device!(
    stored_cutoffs_remove_their_neurons_in_every_kernel,
    a_fitted_layer_skips_its_share_by_the_routers_weights,
);

const CPU: &Device = &Device::Cpu;
const SIZES: Sizes = [5, 64, 96];

fn stored_cutoffs_remove_their_neurons_in_every_kernel(device: &Device) -> Result<()> {
    let cases =
        [([4, 208, 336], DType::BF16), ([3, 1104, 80], DType::F16), ([3, 50, 37], DType::F32)];
    for (sizes @ [count, _, width], dtype) in cases {
        // Expert 0 skips all its first 64 neurons, and expert 1 none of them.
        let mut rng = seeded(2);
        let goes = |at: usize| {
            if at / width < 2 && at % width < 64 { at < width } else { rng.random_bool(0.5) }
        };
        let cutoffs = Vec::from_iter(
            (0..count * width).map(goes).map(|goes| if goes { 6e4f32 } else { 0.0 }),
        );
        let (dense, cutoffs) = (random_weights(sizes, device)?, Tensor::new(cutoffs, device)?);
        let mut tensors = apart(&dense, NAMES);
        tensors.insert("e.neuron_cutoffs".into(), cutoffs.clone());
        let recipes = [
            (None, Precision::Int4),
            (None, Precision::Int8),
            (None, Precision::Exact),
            (Some("2:4".parse()?), Precision::Int8),
        ];
        for (pattern, precision) in recipes {
            let vb = VarBuilder::from_tensors(tensors.clone(), dtype, device);
            let layer = load(sizes, quantized(pruned(vb, |_| pattern), |_| Some(precision)))?;
            let kept = rounded(&dense, pattern, precision, dtype)?;
            let batches: &[usize] = if device.is_cpu() { &[1, 3, 20] } else { &[1, 3, 20, 300] };
            for &tokens in batches {
                let (inputs, case) =
                    (routed(sizes, tokens, device)?, (sizes, pattern, precision, tokens));
                let expected = masked_sum(&kept, &inputs, Some(&cutoffs.reshape((count, width))?))?;
                let x = inputs[0].to_dtype(dtype)?;
                assert_within(&layer.forward(&x, &inputs[1], &inputs[2])?, &expected, 3e-2, case);
                let with_gradient =
                    layer.forward(Var::from_tensor(&x)?.as_tensor(), &inputs[1], &inputs[2])?;
                assert_within(&with_gradient, &expected, 3e-2, (case, "with a gradient"));
            }
        }
    }
    Ok(())
}

/// The share of the pairs' neurons that stay, for each of two ranges of the router's weight.
fn kept_shares(
    all: &Weights,
    [x, chosen, weights]: &[Tensor; 3],
    cutoffs: &Tensor,
) -> Result<[f64; 2]> {
    let (chosen, weights, mut counts) = (values(chosen)?, values(weights)?, [[0.0; 2]; 2]);
    for (pair, (expert, weight)) in chosen.into_iter().zip(weights).enumerate() {
        let gates = x.narrow(0, pair / 3, 1)?.matmul(&all[expert as usize][0].t()?)?.silu()?;
        for (gate, cutoff) in
            values(&gates)?.into_iter().zip(values(&cutoffs.get(expert as usize)?)?)
        {
            counts[usize::from(weight.abs() > 0.5)][usize::from((gate * weight).abs() > cutoff)] +=
                1.0;
        }
    }
    Ok(counts.map(|[gone, kept]| kept / (gone + kept)))
}

fn a_fitted_layer_skips_its_share_by_the_routers_weights(device: &Device) -> Result<()> {
    let (mut dense, samples) = (random_weights(SIZES, device)?, routed(SIZES, 200, device)?);
    dense[2][2] = (&dense[2][2] * 10.0)?;
    for precision in [Precision::Exact, Precision::Int8] {
        let vb = VarBuilder::from_tensors(apart(&dense, NAMES), DType::F32, device);
        let whole = load(SIZES, quantized(vb, |_| Some(precision)))?;
        let layer = whole.skip_neurons(0.4, &samples[0], &samples[1], &samples[2])?;
        let cutoffs = layer.neuron_cutoffs().unwrap();
        let [of_light, of_heavy] = kept_shares(&dense, &samples, cutoffs)?;
        assert!(
            ((of_light + of_heavy) / 2.0 - 0.6).abs() < 0.03 && of_light + 0.15 < of_heavy,
            "{of_light}, {of_heavy}"
        );
        // Expert 2 has large weights, and the last saw no token.
        let means = values(&cutoffs.mean(1)?)?;
        assert!(
            (0.07..0.14).contains(&(means[2] / means[0]))
                && (0.7..1.4).contains(&(means[4] / means[0])),
            "{means:?}"
        );
        for tokens in [1, 30] {
            let inputs = routed(SIZES, tokens, device)?;
            let (got, expected) = (
                layer.forward(&inputs[0], &inputs[1], &inputs[2])?,
                masked_sum(&dense, &inputs, Some(cutoffs))?,
            );
            assert_within(
                &got,
                &expected,
                if precision == Precision::Exact { 1e-4 } else { 4e-2 },
                (precision, tokens),
            );
            assert_within(&got, &plain_sum(&dense, &inputs)?, 0.3, (precision, tokens, "whole"));
        }
    }
    Ok(())
}

#[test]
fn a_gated_mlp_keeps_its_cutoffs_through_a_file() -> Result<()> {
    let (dense, root) = (random_weights([1, 64, 96], CPU)?, tempfile::tempdir()?);
    let [source, first, second] =
        ["source.safetensors", "first", "second"].map(|name| root.path().join(name));
    candle_core::safetensors::save(&apart(&dense, NAMES), &source)?;
    let (source, x) =
        (Checkpoint::open(source)?, random(&mut seeded(1), &[2, 50, 64], 1.0, DType::F32, CPU)?);
    let load = |vb: VarBuilder| nn::gated_mlp(64, 96, Activation::Silu, vb.pp("e.0"));
    let whole = load(source.var_builder(DType::F32, CPU))?;
    let [gate, up, down] = dense[0].clone().map(|weight| candle_nn::Linear::new(weight, None));
    assert_close(
        &whole.forward(&x)?,
        &(x.apply(&gate)?.silu()? * x.apply(&up)?)?.apply(&down)?,
        "whole",
    );
    let skipping = whole.skip_neurons(0.5, &x)?;
    assert!(
        whole.neuron_cutoffs().is_none()
            && values(&skipping.forward(&x)?)? != values(&whole.forward(&x)?)?
    );
    let mut writer = candle_sparse::io::CheckpointWriter::new(&source, &first, false)?;
    let cutoffs = skipping.neuron_cutoffs().unwrap();
    assert_error(writer.put_neuron_cutoffs("e.1", cutoffs), &["no layer under"]);
    assert_error(writer.put_neuron_cutoffs("e.0", &cutoffs.neg()?), &["from 0"]);
    writer.put_neuron_cutoffs("e.0", cutoffs)?;
    writer.finish()?;
    let (vb, layers) = tracked(Checkpoint::open(&first)?.var_builder(DType::F32, CPU));
    assert_close(&load(vb)?.forward(&x)?, &skipping.forward(&x)?, "tracked");
    layers.save(&second)?;
    let saved = Checkpoint::open(&second)?;
    assert_eq!(saved.skipping_neurons(), ["e.0"]);
    assert_close(
        &load(saved.var_builder(DType::F32, CPU))?.forward(&x)?,
        &skipping.forward(&x)?,
        "saved",
    );
    assert!(load(saved.dense_var_builder(DType::F32, CPU))?.neuron_cutoffs().is_none());
    assert_error(
        nn::gated_mlp(64, 95, Activation::Silu, saved.var_builder(DType::F32, CPU).pp("e.0")),
        &["96 cutoffs", "1 x 95"],
    );
    assert_error(whole.skip_neurons(1.0, &x), &["below 1"]);
    assert_error(whole.skip_neurons(0.5, &x.narrow(0, 0, 0)?), &["0 sample tokens"]);
    assert_error(whole.skip_neurons(0.5, &(x * f64::NAN)?), &["finite"]);
    Ok(())
}

fn logits(vb: VarBuilder, checkpoint: &Checkpoint) -> Result<Tensor> {
    let model = Llama::load(vb, &Config::from_checkpoint(checkpoint)?)?;
    model.forward(
        &Tensor::from_iter((0..12u32).map(|at| at * at % 13), CPU)?.unsqueeze(0)?,
        &mut Cache::default(),
    )
}

#[cfg(feature = "pipeline")]
#[test]
fn a_folder_skips_neurons_with_its_rounding_or_later() -> Result<()> {
    use crate::{experts::folder_of, peers::cases, tiny::Tiny};
    use candle_sparse::pipeline::{Compression, Event, Recipe, convert};

    for case in cases("mixtures.jsonl").iter().step_by(3).map(Some).chain([None]) {
        let root = tempfile::tempdir()?;
        let [source, plain, together, later, exact, dense] =
            ["source", "plain", "together", "later", "exact", "dense"]
                .map(|name| root.path().join(name));
        match case {
            Some(case) => drop(folder_of(case, &source)?),
            None => Tiny::new("qwen3")?.save(&source, DType::BF16)?,
        }
        let warns = |recipe: Recipe, from, to| {
            let mut is_warned = false;
            let listener = |event: Event| {
                is_warned |=
                    matches!(event, Event::Warning(text) if text.contains("saves time only"))
            };
            Compression::new(recipe)
                .with_windows(8)
                .with_window(32)
                .run(from, to, CPU, listener)?;
            Result::Ok(is_warned)
        };
        let (int8, skipping) = (
            Recipe::default().with_values(Precision::Int8),
            Recipe::default().with_skip_neurons(0.5),
        );
        assert!(
            !warns(int8.clone(), &source, &plain)?
                && !warns(int8.with_skip_neurons(0.5), &source, &together)?
        );
        assert!(!warns(skipping.clone(), &plain, &later)? && warns(skipping, &source, &exact)?);
        let of = |folder| {
            Checkpoint::open(folder).and_then(|own| logits(own.var_builder(DType::F32, CPU), &own))
        };
        let distance = |a, b| (of(a)? - of(b)?)?.abs()?.mean_all()?.to_scalar::<f32>();
        for folder in [&together, &later] {
            assert_eq!(
                Checkpoint::open(folder)?.skipping_neurons().len(),
                Checkpoint::open(&exact)?.skipping_neurons().len()
            );
            assert!(distance(folder, &exact)? < distance(&plain, &exact)?, "{case:?}");
            assert_within(&of(folder)?, &of(&source)?, 0.4, case);
        }
        convert(&exact, &dense, true, false, |_| {})?;
        assert_same(&of(&dense)?, &of(&source)?, "dense");
    }
    Ok(())
}

#[test]
fn a_stored_screen_and_stored_cutoffs_still_open() -> Result<()> {
    let checkpoint = Checkpoint::open("tests/fixtures/checkpoint-v3/shortcuts")?;
    let got = logits(checkpoint.var_builder(DType::F32, CPU), &checkpoint)?
        .get(0)?
        .get(6)?
        .narrow(0, 0, 12)?;
    // From the file's tensors, in NumPy: a logit below the median is its estimate.
    let expected = Tensor::new(
        &[
            -2.168f32, -0.485, -1.494, 0.337, -0.149, 0.301, -0.143, -1.411, 0.515, -0.955, 0.587,
            1.048,
        ],
        CPU,
    )?;
    assert_within(&got, &expected, 3e-2, "logits");
    Ok(())
}
