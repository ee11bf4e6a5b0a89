//! The calibrated methods, on single layers and on whole tiny models.

use crate::support::*;
use crate::tiny::*;
use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::Linear;
use candle_sparse::calibrate::{Calibration, Method};
use candle_sparse::{Pattern, SparseLinear, io::Checkpoint, models::Pruner};

const METHODS: [Method; 4] = [Method::Magnitude, Method::Wanda, Method::SparseGpt, Method::Refit];

on_every_device!(
    each_method_beats_the_one_before,
    awkward_samples_give_exactly_the_pattern,
    targets_mend_earlier_damage,
    what_was_removed_stays_removed,
    whole_models_stay_closer_with_calibration,
);

/// Correlated inputs of very different sizes, as a transformer's are.
fn samples(seed: u64, tokens: usize, inputs: usize, device: &Device) -> Result<Tensor> {
    let mix = random(&mut seeded(0), &[inputs / 4, inputs], 1.0, DType::F32, device)?;
    let sizes = (random(&mut seeded(1), &[inputs], 1.0, DType::F32, device)? * 2.0)?.exp()?;
    let draw =
        |width| random(&mut seeded(seed + width as u64), &[tokens, width], 1.0, DType::F32, device);
    (draw(inputs / 4)?.matmul(&mix)? + draw(inputs)?)?.broadcast_mul(&sizes)
}

fn linear(outputs: usize, inputs: usize, dtype: DType, device: &Device) -> Result<Linear> {
    let weight = random(&mut seeded(2), &[outputs, inputs], 1.0, dtype, device)?;
    Ok(Linear::new(weight, Some(random(&mut seeded(3), &[outputs], 1.0, dtype, device)?)))
}

fn pruned(dense: &Linear, x: &Tensor, pattern: &Pattern, method: Method) -> Result<SparseLinear> {
    let mut calibration = Calibration::new(dense)?;
    x.chunk(2, 0)?.iter().try_for_each(|half| calibration.add(half))?;
    calibration.prune(pattern, method)
}

fn distance(a: &Tensor, b: &Tensor) -> Result<f64> {
    (exact(a)? - exact(b)?)?.sqr()?.sum_all()?.sqrt()?.to_scalar()
}

fn each_method_beats_the_one_before(device: &Device) -> Result<()> {
    // On a GPU, the second width takes the factorisation through its halving.
    for (pattern, inputs) in [
        ("0.5", 150),
        ("2:4", if device.is_cuda() { 1100 } else { 150 }),
        ("row:0.6", 150),
        ("block:4x4:0.5", 150),
    ] {
        let (dense, pattern) = (linear(22, inputs, DType::F32, device)?, pattern.parse()?);
        let (seen, unseen) =
            (samples(10, 6 * inputs, inputs, device)?, samples(20, 200, inputs, device)?);
        let error = |method| {
            distance(
                &pruned(&dense, &seen, &pattern, method)?.forward(&unseen)?,
                &dense.forward(&unseen)?,
            )
        };
        let errors = METHODS.into_iter().map(error).collect::<Result<Vec<_>>>()?;
        assert!(errors.is_sorted_by(|a, b| a > b), "{pattern}: {errors:?}");
    }
    Ok(())
}

fn awkward_samples_give_exactly_the_pattern(device: &Device) -> Result<()> {
    let (dense, usual) = (linear(13, 139, DType::F16, device)?, samples(4, 300, 139, device)?);
    let alive = Tensor::arange(0u32, 139, device)?.ge(9u32)?.to_dtype(DType::F32)?;
    let cases = [
        ("few tokens", usual.narrow(0, 0, 2)?),
        ("dead inputs", usual.broadcast_mul(&alive)?),
        ("all dead", usual.zeros_like()?),
        ("duplicates", usual.narrow(1, 0, 1)?.repeat((1, 139))?),
        ("near overflow", (usual.sign()? * 65_000.0)?),
    ];
    for (name, x) in cases {
        for pattern in ["0.37", "row:0.5", "2:4", "3:7", "block:4x3:0.6", "within:2x2:0.5"] {
            for method in METHODS {
                let layer = pruned(&dense, &x.to_dtype(DType::F16)?, &pattern.parse()?, method)?;
                assert_eq!(layer.weight().dtype(), DType::F16);
                assert!(
                    values(&layer.weight().to_dense()?)?.iter().all(|value| value.abs() < 1e3),
                    "{name}, {pattern}, {method}"
                );
                assert_follows(layer.weight(), &pattern.parse()?, (name, method));
            }
        }
    }
    Ok(())
}

fn targets_mend_earlier_damage(device: &Device) -> Result<()> {
    let (dense, x, pattern) =
        (linear(16, 64, DType::F32, device)?, samples(5, 500, 64, device)?, "0.25".parse()?);
    let (damaged, wanted, mut calibration) =
        ((&x * 0.5)?, dense.forward(&x)?, Calibration::new(&dense)?);
    calibration.add_with_targets(&damaged, &wanted)?;
    let mended =
        distance(&calibration.prune(&pattern, Method::Refit)?.forward(&damaged)?, &wanted)?;
    assert!(
        mended
            < 0.2
                * distance(
                    &pruned(&dense, &damaged, &pattern, Method::Refit)?.forward(&damaged)?,
                    &wanted
                )?
    );
    Ok(())
}

fn whole_models_stay_closer_with_calibration(device: &Device) -> Result<()> {
    for family in ["llama", "qwen2", "bert"] {
        let (tiny, folder, pattern) = (Tiny::new(family)?, tempfile::tempdir()?, "2:4".parse()?);
        tiny.save(folder.path(), DType::F32)?;
        let (checkpoint, windows, unseen) =
            (Checkpoint::open(folder.path())?, tokens(48, 24, device)?, tokens(40, 20, device)?);
        let error = |method| {
            let (mut result, mut count) =
                (Tiny { config: tiny.config.clone(), tensors: tiny.tensors.clone() }, 0);
            Pruner::new(&checkpoint, &pattern, method)?.run(
                Some(&windows),
                device,
                |name, weight, error| {
                    assert!(is_in_block(name) && (0.0..1.0).contains(&error), "{name}: {error}");
                    assert_follows(&weight, &pattern, (name, method));
                    result.tensors.insert(format!("{name}.weight"), weight.to_dense()?);
                    count += 1;
                    Ok(())
                },
            )?;
            assert_eq!(count, if family == "bert" { 12 } else { 14 });
            distance(&result.oracle(&unseen)?, &tiny.oracle(&unseen)?)
        };
        let errors = METHODS.into_iter().map(error).collect::<Result<Vec<_>>>()?;
        assert!(errors[3] < errors[2] && errors[2] < errors[0], "{family}: {errors:?}");
    }
    Ok(())
}

#[test]
fn bad_samples_are_refused_and_not_added() -> Result<()> {
    let (cpu, pattern) = (&Device::Cpu, "0.5".parse()?);
    let mut calibration = Calibration::new(&linear(4, 8, DType::F32, cpu)?)?;
    assert_error(calibration.add(&Tensor::ones((3, 7), DType::F32, cpu)?), &["[3, 7]", "8"]);
    assert_error(calibration.add(&Tensor::full(f32::NAN, (3, 8), cpu)?), &["NaN"]);
    assert_error(calibration.prune(&pattern, Method::Wanda), &["0 sample tokens", "wanda"]);
    assert_error("best".parse::<Method>(), &["best", "refit"]);
    Ok(())
}

fn what_was_removed_stays_removed(device: &Device) -> Result<()> {
    let once = SparseLinear::prune(&linear(22, 150, DType::F32, device)?, &"0.7".parse()?)?;
    let once = Linear::new(once.weight().to_dense()?, None);
    let (removed, x) =
        (once.weight().eq(0f32)?.to_dtype(DType::F32)?, samples(3, 400, 150, device)?);
    for pattern in ["2:4", "0.5", "row:0.8", "block:4x4:0.5"] {
        for method in METHODS {
            let twice = pruned(&once, &x, &pattern.parse()?, method)?.weight().to_dense()?;
            assert_same(&(twice * &removed)?, &removed.zeros_like()?, (pattern, method));
        }
    }
    Ok(())
}
