//! Recovery of a tracked model.

use crate::support::*;
use crate::tiny::{Tiny, tokens};
use crate::tracked::{builder, load, model, samples};
use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_sparse::calibrate::Method;
use candle_sparse::models::{Cache, Llama};
use candle_sparse::nn::Linear;
use candle_sparse::recover::{Batch, Recovery};
use candle_sparse::{Pattern, Precision, TrackedLayers, tracked};

on_every_device!(
    recovery_gains_and_keeps_each_recipe,
    the_loss_on_logits_is_their_divergence,
    a_decoders_gradients_equal_finite_differences
);

const CPU: &Device = &Device::Cpu;
const NAMES: [&str; 2] = ["first", "second"];

struct Pair {
    models: [[Linear; 2]; 2],
    layers: TrackedLayers,
    device: Device,
}

impl Pair {
    fn new(pattern: &str, precision: Precision, device: &Device) -> Result<Self> {
        let ((student, layers), pattern) = (model(NAMES, device)?, pattern.parse()?);
        let pair = Self {
            models: [student, load(NAMES, &builder(&NAMES, device)?)],
            layers,
            device: device.clone(),
        };
        pair.layers.compress(
            |_| Some((pattern, precision)),
            Method::Magnitude,
            || Ok(pair.outputs(Batch::HeldOut)?.0),
        )?;
        Ok(pair)
    }

    fn outputs(&self, batch: Batch) -> Result<(Tensor, Tensor)> {
        let x = samples(
            256,
            if let Batch::Training(step) = batch { 10 + step as u64 } else { 2 },
            &self.device,
        )?;
        let forward = |[first, second]: &[Linear; 2]| second.forward(&first.forward(&x)?.tanh()?);
        Ok((forward(&self.models[0])?, forward(&self.models[1])?))
    }

    fn error(&self) -> Result<f32> {
        self.outputs(Batch::HeldOut)
            .and_then(|(own, wanted)| (own - wanted)?.sqr()?.mean_all()?.to_scalar())
    }

    fn weight(&self) -> Tensor {
        self.models[0][0].weight().clone()
    }
}

fn recovery_gains_and_keeps_each_recipe(device: &Device) -> Result<()> {
    for (pattern, precision, is_fixed) in [
        ("2:4", Precision::Exact, false),
        ("0.5", Precision::Exact, true),
        ("0.5", Precision::Exact, false),
        ("4:16", Precision::Int8, false),
        ("2:4", Precision::Fp8, false),
        ("0.5", Precision::Int4, false),
    ] {
        let (pair, recovery) = (Pair::new(pattern, precision, device)?, Recovery::for_steps(400));
        let (error, zeros, nnz) = (
            pair.error()?,
            pair.weight().eq(0f32)?,
            pair.models[0][0].as_sparse().unwrap().weight().nnz(),
        );
        let outcome = pair
            .layers
            .recover(&if is_fixed { recovery.with_fixed_mask() } else { recovery }, |batch| {
                pair.outputs(batch)
            })?;
        assert!(
            pair.error()? < 0.8 * error && outcome.agreement_after() > outcome.agreement_before(),
            "{pattern}: {outcome}"
        );
        let weight = pair.models[0][0].as_sparse().unwrap().weight();
        assert_eq!(
            (weight.precision(), weight.nnz(), outcome.losses().len()),
            (precision, nnz, 400)
        );
        assert_follows(weight, &pattern.parse()?, pattern);
        if (pattern, precision) == ("0.5", Precision::Exact) {
            assert_eq!(values(&pair.weight().eq(0f32)?)? == values(&zeros)?, is_fixed);
        }
    }
    Ok(())
}

fn the_loss_on_logits_is_their_divergence(device: &Device) -> Result<()> {
    let pair = Pair::new("2:4", Precision::Exact, device)?;
    let (own, wanted) = pair.outputs(Batch::Training(0))?;
    let [own, wanted] = [own, wanted]
        .map(|logits| candle_nn::ops::log_softmax(&exact(&logits).unwrap(), 1).unwrap());
    let expected = (wanted.exp()? * (wanted - own)?)?.sum(1)?.mean_all()?.to_scalar::<f64>()?;
    let losses = pair
        .layers
        .recover(&Recovery::for_steps(100).on_logits(), |batch| pair.outputs(batch))?
        .losses()
        .to_vec();
    assert!(
        (losses[0] / expected - 1.0).abs() < 1e-4 && losses[99] < 0.7 * expected,
        "{losses:?} against {expected}"
    );
    Ok(())
}

/// Through rotations, both kinds of norm, attention and the gate.
fn a_decoders_gradients_equal_finite_differences(device: &Device) -> Result<()> {
    let (tiny, text) = (Tiny::new("qwen3")?, tokens(2, 20, device)?);
    let (vb, layers) = tracked(tiny.builder(device));
    let model = Llama::load(vb, &tiny.config()?)?;
    let pulls = random(&mut seeded(1), &[2, 20, 32], 1.0, DType::F32, device)?;
    let loss = || (model.hidden(&text, &mut Cache::default())? * &pulls)?.sum_all();
    let vars: Vec<Var> = layers.train()?;
    let gradients = loss()?.backward()?;
    for var in &vars[..7] {
        let (start, gradient) = (var.detach().copy()?, gradients.get(var).unwrap());
        let size = f64::from(gradient.sqr()?.sum_all()?.sqrt()?.to_scalar::<f32>()?);
        let moved = |step: f64| {
            var.set(&(&start + (gradient * (step / size))?)?)
                .and_then(|()| loss()?.to_scalar::<f32>())
        };
        let slope = f64::from(moved(5e-3)? - moved(-5e-3)?) / 1e-2;
        assert!((slope / size - 1.0).abs() < 1e-2, "{slope} against {size}");
        var.set(&start)?;
    }
    Ok(())
}

#[test]
fn a_stopped_recovery_goes_on_to_the_same_weights() -> Result<()> {
    let (folder, [whole, broken]) =
        (tempfile::tempdir()?, [(); 2].map(|()| Pair::new("2:4", Precision::Int8, CPU).unwrap()));
    let file = folder.path().join("state");
    let recovery = Recovery::for_steps(60).with_state_file(&file);
    whole.layers.recover(&recovery, |batch| whole.outputs(batch))?;
    let stopping = |batch| {
        match batch {
            // The state is saved after the step that ends the first second.
            Batch::Training(25) => std::thread::sleep(std::time::Duration::from_secs(1)),
            Batch::Training(30) => candle_core::bail!("stopped"),
            _ => {}
        }
        broken.outputs(batch)
    };
    assert_error(broken.layers.recover(&recovery, stopping), &["stopped"]);
    assert_error(
        broken.layers.recover(&recovery.clone().with_fixed_mask(), |batch| broken.outputs(batch)),
        &["another recovery"],
    );
    let outcome = broken.layers.recover(&recovery, |batch| {
        assert_ne!(batch, Batch::Training(0));
        broken.outputs(batch)
    })?;
    assert_same(&broken.weight(), &whole.weight(), outcome);
    assert!(!file.exists());
    Ok(())
}

#[test]
fn a_recovery_that_fails_or_harms_changes_nothing() -> Result<()> {
    let (pair, recovery) = (Pair::new("2:4", Precision::Exact, CPU)?, Recovery::for_steps(20));
    let before = pair.weight();
    let spoiled = |spoil: fn(Batch, Tensor, Tensor) -> Result<(Tensor, Tensor)>| {
        pair.layers.recover(&recovery, |batch| {
            pair.outputs(batch).and_then(|(own, wanted)| spoil(batch, own, wanted))
        })
    };
    let late_nan = |batch, own, wanted: Tensor| {
        Ok((own, (wanted * if batch == Batch::Training(7) { f64::NAN } else { 1.0 })?))
    };
    assert_error(spoiled(late_nan), &["NaN", "step 8"]);
    assert_error(spoiled(|_, own, wanted| Ok((own, wanted.t()?))), &["teacher", "[32, 256]"]);
    assert_error(
        spoiled(|_, own, wanted| Ok((candle_nn::ops::softmax_last_dim(&own)?, wanted))),
        &["no gradient", "candle_sparse::nn"],
    );
    let misled = spoiled(|batch, own, wanted| {
        Ok((own, if batch == Batch::HeldOut { wanted } else { wanted.neg()? }))
    })?;
    assert_eq!(misled.agreement_after(), misled.agreement_before());
    assert_same(&pair.weight(), &before, "unchanged");

    let ([dense], layers) = model(["dense"], CPU)?;
    let x = samples(9, 1, CPU)?;
    assert_error(
        layers.recover(&recovery, |_| Ok((dense.forward(&x)?, x.clone()))),
        &["nothing to recover"],
    );
    layers.prune(|_| Pattern::n_of_m(2, 4).ok(), Method::Magnitude, || dense.forward(&x))?;
    layers.train()?;
    assert_error(layers.recover(&recovery, |_| Ok((dense.forward(&x)?, x.clone()))), &["freeze"]);
    Ok(())
}
