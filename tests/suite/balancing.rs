//! Rounding does not depend on how a model splits a factor between an input and its weights.

use crate::support::*;
use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::{Linear, VarBuilder};
use candle_sparse::calibrate::{Calibration, Method};
use candle_sparse::io::Checkpoint;
use candle_sparse::{Precision, SparseLinear, nn};

on_every_device!(loud_and_faint_inputs_round_like_the_others);

const CPU: &Device = &Device::Cpu;
const METHODS: [Method; 4] = [Method::Magnitude, Method::Wanda, Method::SparseGpt, Method::Refit];

/// Every sixteenth is `factor`.
fn factors(factor: f32, device: &Device) -> Result<Tensor> {
    Tensor::from_iter((0..128).map(|at| if at % 16 == 3 { factor } else { 1.0 }), device)
}

fn loud_and_faint_inputs_round_like_the_others(device: &Device) -> Result<()> {
    let mut rng = seeded(3);
    let weight = random(&mut rng, &[48, 128], 1.0, DType::F32, device)?;
    let x = random(&mut rng, &[600, 128], 1.0, DType::F32, device)?;
    // The last input is nearly dead, and its weights are as they were.
    for (of_x, of_weights) in [(1.0, 1.0), (300.0, 1.0 / 300.0), (1.0 / 300.0, 300.0), (1e-5, 1.0)]
    {
        let x = x.broadcast_mul(&factors(of_x, device)?)?;
        let dense = Linear::new(weight.broadcast_mul(&factors(of_weights, device)?)?, None);
        let mut calibration = Calibration::new(&dense)?;
        calibration.add(&x)?;
        for (precision, bound) in
            [(Precision::Int8, 0.02), (Precision::Int4, 0.11), (Precision::Fp8, 0.05)]
        {
            for (method, tokens) in METHODS.into_iter().zip([1, 2, 9, 200]) {
                let (layer, x) = (
                    calibration.compress(&"0".parse()?, precision, method)?,
                    x.narrow(0, 0, tokens)?,
                );
                let expected = reference(&x, dense.weight(), None)?;
                assert_within(&layer.forward(&x)?, &expected, bound, (of_x, precision, method));
            }
        }
    }
    Ok(())
}

/// As in SmolLM2's head.
#[test]
fn large_inputs_with_large_weights_are_not_made_larger() -> Result<()> {
    let (mut rng, is_large) = (seeded(4), factors(0.0, CPU)?.affine(-1.0, 1.0)?);
    let weight =
        random(&mut rng, &[48, 128], 1.0, DType::F32, CPU)?.broadcast_mul(&factors(5.0, CPU)?)?;
    let dense = Linear::new(weight, None);
    let layer = SparseLinear::prune(&dense, &"0".parse()?)?.quantize(Precision::Int8)?;
    let errors = (layer.weight().to_dense()? - dense.weight())?.abs()?;
    let [large, other] = [is_large.clone(), is_large.affine(-1.0, 1.0)?]
        .map(|columns| errors.broadcast_mul(&columns)?.max_all()?.to_scalar::<f32>());
    assert!(large? < 1.2 * other?);
    Ok(())
}

#[test]
fn input_scales_are_saved_in_version_3() -> Result<()> {
    let weight = random(&mut seeded(1), &[16, 128], 1.0, DType::F32, CPU)?
        .broadcast_mul(&factors(1e-3, CPU)?)?;
    let vb = VarBuilder::from_tensors([("fc.weight".into(), weight)].into(), DType::F32, CPU);
    let (vb, layers) =
        candle_sparse::tracked(candle_sparse::quantized(vb, |_| Some(Precision::Int8)));
    let (layer, folder) = (nn::linear_no_bias(128, 16, vb.pp("fc"))?, tempfile::tempdir()?);
    layers.save(folder.path())?;
    let file = candle_core::safetensors::load(folder.path().join("model.safetensors"), CPU)?;
    assert_eq!(file["candle_sparse.version"].flatten_all()?.to_vec1::<i64>()?, [3]);
    let loaded = nn::linear_no_bias(
        128,
        16,
        Checkpoint::open(&folder)?.var_builder(DType::F32, CPU).pp("fc"),
    )?;
    let x = random(&mut seeded(2), &[3, 128], 1.0, DType::F32, CPU)?;
    assert_same(&loaded.forward(&x)?, &layer.forward(&x)?, "saved");
    Ok(())
}

#[test]
fn version_3_is_read() -> Result<()> {
    let vb = Checkpoint::open("tests/fixtures/checkpoint-v3")?.var_builder(DType::F32, CPU);
    let layer: SparseLinear = nn::linear_no_bias(6, 2, vb.pp("a"))?.as_sparse().unwrap().clone();
    // Version 2's layer, with the input scales 4, 1, 1/2, 1, 1 and 64.
    let expected = [[-256., 0., 31.75, 0., 0., 96.], [0., 1.25, 0., -1.25, 0.25, 32.]];
    assert_eq!(layer.weight().to_dense()?.to_vec2::<f32>()?, expected);
    assert_eq!(layer.weight().precision(), Precision::Int8);
    Ok(())
}
