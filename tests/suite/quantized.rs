//! int8 and int4: the layouts and kernels against `to_dense`, and the ways to get there.

use crate::support::*;
use candle_core::{D, DType, Device, Module, Result, Tensor, Var};
use candle_nn::{Linear, VarBuilder, VarMap};
use candle_sparse::calibrate::{Calibration, Method};
use candle_sparse::nn::{linear_no_bias, with_sparse_inputs};
use candle_sparse::{
    Precision, SparseActivations, SparseInputLinear, SparseLinear, SparseMatrix, pruned, quantized,
};

on_every_device!(
    a_stored_threshold_spares_a_token_that_would_lose_nearly_all,
    rounding_keeps_the_structure,
    quantized_layouts_at_every_batch_size,
    quantized_layers_at_real_sizes,
    quantized_layers_on_extreme_inputs,
    a_loud_stretch_of_inputs_spares_the_others,
    quantized_layers_skip_inputs,
    quantized_layers_pass_gradients,
    builders_compose,
    fitting_beats_rounding_to_nearest,
);

const QUANTIZED: [Precision; 2] = [Precision::Int8, Precision::Int4];
const KINDS: [&str; 8] = ["0", "2:4", "8:16", "4:16", "0.5", "0.9", "0.997", "block:16x16:0.75"];

fn recipes(patterns: &[&'static str]) -> impl Iterator<Item = (&'static str, Precision, DType)> {
    let all = patterns.iter().flat_map(|&pattern| QUANTIZED.map(|values| (pattern, values)));
    all.zip(DTYPES.into_iter().cycle()).map(|((pattern, values), dtype)| (pattern, values, dtype))
}

fn layer(
    dims: (usize, usize),
    (pattern, values, dtype): (&str, Precision, DType),
    device: &Device,
) -> Result<SparseLinear> {
    let weight = SparseMatrix::random(dims, &pattern.parse()?, -1.0..1.0, 3, dtype, device)?;
    SparseLinear::new(weight, Some(random(&mut seeded(1), &[dims.0], 1.0, dtype, device)?))?
        .quantize(values)
}

/// Element by element. Each input may be off by a 126th of the largest among its 256, and the errors
/// of a sum are taken to add up as random ones do, to six of their deviations.
#[track_caller]
fn assert_each_close(
    got: &Tensor,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    case: impl std::fmt::Debug,
) -> Result<()> {
    let (expected, (tokens, inputs)) = (reference(x, weight, bias)?, x.dims2()?);
    let chunks = exact(x)?
        .abs()?
        .pad_with_zeros(1, 0, inputs.next_multiple_of(256) - inputs)?
        .reshape((tokens, (), 256))?;
    let steps = chunks
        .max_keepdim(2)?
        .broadcast_as(chunks.shape())?
        .flatten_from(1)?
        .narrow(1, 0, inputs)?;
    let spread = reference(&steps.sqr()?, &exact(weight)?.sqr()?, None)?.sqrt()?;
    let bounds =
        values(&((spread * (6.0 / 126.0 / 3f64.sqrt()))? + ((expected.abs()? + 0.5)? * 0.01)?)?)?;
    assert_eq!(got.dims(), expected.dims(), "{case:?}");
    for (at, ((got, expected), bound)) in
        values(got)?.iter().zip(values(&expected)?).zip(bounds).enumerate()
    {
        assert!((got - expected).abs() <= bound, "{case:?} at {at}: {got} for {expected}");
    }
    Ok(())
}

fn rounding_keeps_the_structure(device: &Device) -> Result<()> {
    for (pattern, precision, dtype) in recipes(&KINDS) {
        let (case, dims) = ((pattern, precision, dtype), (130, 1093));
        let matrix = SparseMatrix::random(dims, &pattern.parse()?, -1.0..1.0, 0, dtype, device)?;
        let quantized = matrix.quantize(precision)?;
        assert_eq!(
            (quantized.precision(), quantized.nnz(), quantized.dtype()),
            (precision, matrix.nnz(), dtype)
        );
        assert_eq!(quantized.detect_pattern()?, matrix.detect_pattern()?, "{case:?}");
        let (before, after) = (matrix.to_dense()?, quantized.to_dense()?);
        let half_step = if precision == Precision::Int8 { 1.0 / 254.0 } else { 1.0 / 14.0 };
        for (before, after) in values(&before)?.into_iter().zip(values(&after)?) {
            assert!(
                (before - after).abs() <= if before == 0.0 { 0.0 } else { half_step + 0.005 },
                "{case:?}"
            );
        }
        assert_same(
            &quantized.to_device(&Device::Cpu)?.to_device(device)?.to_dense()?,
            &after,
            case,
        );
        assert_same(&quantized.quantize(Precision::Exact)?.to_dense()?, &after, case);
        assert_same(&quantized.t()?.to_dense()?, &after.t()?, case);
        for (dim, start, stays) in
            [(0, 7, true), (1, 32, true), (1, 5, precision == Precision::Int8)]
        {
            let part = quantized.narrow(dim, start, 123)?;
            assert_same(&part.to_dense()?, &after.narrow(dim, start, 123)?, case);
            assert!(!stays || part.precision() == precision, "{case:?}");
        }
    }
    for (pattern, values, most_bits) in [
        ("0", "int8", 8.1),
        ("0", "int4", 4.3),
        ("2:4", "int8", 5.1),
        ("2:4", "int4", 3.3),
        ("0.5", "int8", 5.3),
        ("0.9", "int4", 2.2),
    ] {
        let layer = layer((256, 1024), (pattern, values.parse()?, DType::BF16), device)?;
        let bits = 8.0 * layer.weight().size_in_bytes() as f64 / (256.0 * 1024.0);
        assert!(bits <= most_bits, "{pattern} {values}: {bits}");
    }
    let zeros = SparseMatrix::from_dense(&Tensor::zeros((5, 70), DType::F16, device)?)?
        .quantize(Precision::Int4)?;
    assert_same(
        &zeros.matmul(&Tensor::ones(70, DType::F16, device)?)?,
        &Tensor::zeros(5, DType::F16, device)?,
        "zeros",
    );
    Ok(())
}

fn quantized_layouts_at_every_batch_size(device: &Device) -> Result<()> {
    for (index, recipe) in recipes(&KINDS).enumerate() {
        let dims = [(83, 1093), (80, 576), (1, 1), (33, 31), (131, 200)][index % 5];
        for dims in [dims, (35, 459)] {
            let layer = layer(dims, recipe, device)?;
            let (weight, all) = (
                layer.weight().to_dense()?,
                random(&mut seeded(2), &[530, dims.1], 1.0, recipe.2, device)?,
            );
            for tokens in [1, 2, 3, 8, 9, 16, 17, 33, 129, if index % 4 == 0 { 529 } else { 5 }] {
                let x = all.narrow(0, 1, tokens)?;
                let y = layer.forward(&x)?;
                assert_each_close(&y, &x, &weight, layer.bias(), (recipe, dims, tokens))?;
                assert_same(&layer.forward(&x)?, &y, (recipe, dims, tokens));
            }
        }
    }
    Ok(())
}

fn quantized_layers_at_real_sizes(device: &Device) -> Result<()> {
    let shapes: &[_] =
        if device.is_cpu() { &[(1536, 576)] } else { &[(14336, 4096), (1024, 14336)] };
    for (&dims, (pattern, values, _)) in shapes
        .iter()
        .flat_map(|dims| recipes(&["0", "2:4", "0.5"]).map(move |recipe| (dims, recipe)))
    {
        let layer = layer(dims, (pattern, values, DType::BF16), device)?;
        let (weight, x) = (
            layer.weight().to_dense()?,
            random(&mut seeded(3), &[14, dims.1], 1.0, DType::BF16, device)?,
        );
        for tokens in [1, 14] {
            let x = x.narrow(0, 0, tokens)?;
            assert_each_close(
                &layer.forward(&x)?,
                &x,
                &weight,
                layer.bias(),
                (pattern, values, dims),
            )?;
        }
    }
    Ok(())
}

fn quantized_layers_on_extreme_inputs(device: &Device) -> Result<()> {
    for (pattern, precision, dtype) in recipes(&["0", "2:4", "4:16", "0.5"]) {
        // Weights and inputs at the ends of their levels, in long runs of one sign.
        let signs = Tensor::from_iter(
            (0..140 * 512).map(|at| if at / 300 % 2 == 0 { 1f32 } else { -1.0 }),
            device,
        )?;
        let signs = signs.reshape((140, 512))?.to_dtype(dtype)?;
        let layer =
            SparseLinear::prune(&Linear::new(signs.narrow(0, 0, 48)?, None), &pattern.parse()?)?
                .quantize(precision)?;
        let (weight, good) =
            (layer.weight().to_dense()?, random(&mut seeded(4), &[140, 512], 1.0, dtype, device)?);
        let spike =
            Tensor::from_iter((0..512).map(|at| if at == 77 { 1000f32 } else { 1.0 }), device)?
                .to_dtype(dtype)?;
        let bad = |value: f64| {
            good.narrow(0, 0, 1)?.broadcast_mul(
                &((&spike - 1.0)? * value)?
                    .clamp(f64::MIN, f64::MAX)?
                    .broadcast_add(&(spike.ones_like()? * value)?)?,
            )
        };
        for tokens in [1, 5, 20, 140] {
            let case = (pattern, precision, tokens);
            for x in [
                signs.narrow(0, 0, tokens)?,
                good.narrow(0, 0, tokens)?.broadcast_mul(&spike)?,
                good.narrow(0, 0, tokens)?.zeros_like()?,
            ] {
                assert_each_close(&layer.forward(&x)?, &x, &weight, None, case)?;
            }
            let x = good.narrow(0, 0, tokens)?;
            let beside = |first: f64, last: f64| {
                layer.forward(&Tensor::cat(&[bad(first)?, x.clone(), bad(last)?], 0)?)
            };
            let y = beside(f64::NAN, f64::INFINITY)?;
            assert_same(&y.narrow(0, 1, tokens)?, &beside(0.0, 0.001)?.narrow(0, 1, tokens)?, case);
            assert!(
                values(&y.get(0)?)?[0].is_nan() && !values(&y.get(tokens + 1)?)?[0].is_finite(),
                "{case:?}"
            );
        }
        let x = random(&mut seeded(6), &[64, 512], 1.0, dtype, device)?;
        assert_within(
            &layer.forward(&x)?,
            &reference(&x, &weight, None)?,
            2.5e-2,
            (pattern, precision),
        );
    }
    Ok(())
}

/// The weights ignore the loud inputs, so one scale for a token would leave nothing of its result.
fn a_loud_stretch_of_inputs_spares_the_others(device: &Device) -> Result<()> {
    let rng = &mut seeded(9);
    for (pattern, stretch) in [("0", 0), ("2:4", 2), ("0", 5), ("2:4", 5)] {
        let gains = |gain: f32| {
            Tensor::from_iter(
                (0..1400).map(|at| if at / 256 == stretch { gain } else { 1.0 }),
                device,
            )?
            .to_dtype(DType::BF16)
        };
        let weight =
            random(rng, &[200, 1400], 1.0, DType::BF16, device)?.broadcast_mul(&gains(1e-4)?)?;
        let layer = SparseLinear::prune(&Linear::new(weight, None), &pattern.parse()?)?
            .quantize(Precision::Int8)?;
        let even = random(rng, &[300, 1400], 1.0, DType::BF16, device)?;
        let x = Tensor::cat(
            &[even.narrow(0, 0, 131)?, even.narrow(0, 131, 169)?.broadcast_mul(&gains(300.0)?)?],
            0,
        )?;
        let y = layer.forward(&x)?;
        assert_within(
            &y,
            &reference(&x, &layer.weight().to_dense()?, None)?,
            2.5e-2,
            (pattern, stretch),
        );
        assert_same(
            &y.narrow(0, 0, 131)?,
            &layer.forward(&even)?.narrow(0, 0, 131)?,
            (pattern, stretch),
        );
    }
    Ok(())
}

fn quantized_layers_skip_inputs(device: &Device) -> Result<()> {
    let rng = &mut seeded(5);
    for ((_, precision, dtype), dims) in recipes(&["0"; 3]).zip([
        (203, 1093),
        (576, 1536),
        (4300, 100),
        (3, 5),
        (130, 4100),
        (512, 64),
    ]) {
        let dense = Linear::new(
            random(rng, &[dims.0, dims.1], 1.0, dtype, device)?,
            Some(random(rng, &[dims.0], 1.0, dtype, device)?),
        );
        let all = random(rng, &[141, dims.1], 1.0, dtype, device)?;
        for exact in [
            SparseInputLinear::above(&dense, 0.5)?,
            SparseInputLinear::keep_ratio(&dense, 0.4)?,
            SparseInputLinear::above(&dense, 0.0)?,
        ] {
            let layer = exact.quantize(precision)?;
            let rounded = SparseMatrix::from_dense(dense.weight())?.quantize(precision)?;
            assert_same(&layer.to_dense()?, &rounded.to_dense()?, (dims, precision));
            assert!(dims.0 % 64 != 0 || layer.size_in_bytes() < exact.size_in_bytes() * 6 / 10);
            for tokens in [1, 2, 5, 9, 20, if device.is_cpu() { 3 } else { 140 }] {
                let x = all.narrow(0, 1, tokens)?;
                let kept = match layer.threshold() {
                    Some(threshold) => (x.abs()?.gt(threshold)?.to_dtype(dtype)? * &x)?,
                    None => SparseActivations::keep_ratio(&x, 0.4)?.to_dense()?,
                };
                assert_each_close(
                    &layer.forward(&x)?,
                    &kept,
                    &layer.to_dense()?,
                    layer.bias(),
                    (dims, precision, tokens),
                )?;
            }
            let x = Tensor::cat(&[(all.narrow(0, 0, 1)? * f64::NAN)?, all.narrow(0, 1, 1)?], 0)?;
            let y = layer.forward(&x)?;
            assert!(values(&y.get(0)?)?[0].is_nan());
            assert_same(
                &y.get(1)?,
                &layer.forward(&all.narrow(0, 0, 2)?)?.get(1)?,
                (dims, precision),
            );
        }
    }
    Ok(())
}

fn quantized_layers_pass_gradients(device: &Device) -> Result<()> {
    for recipe in recipes(&["2:4", "0.5"]) {
        let (layer, rng) = (layer((70, 130), recipe, device)?, &mut seeded(6));
        let weight = layer.weight().to_dense()?;
        let skipping = SparseInputLinear::above(&Linear::new(weight.clone(), None), 0.5)?
            .quantize(recipe.1)?;
        let (x, wanted) = (
            Var::from_tensor(&random(rng, &[3, 130], 1.0, recipe.2, device)?)?,
            random(rng, &[3, 70], 1.0, recipe.2, device)?,
        );
        let gradient = |y: Tensor| {
            Ok::<_, candle_core::Error>(
                (y * &wanted)?.sum_all()?.backward()?.get(&x).unwrap().clone(),
            )
        };
        assert_close(
            &gradient(layer.forward(&x)?)?,
            &reference(&wanted, &weight.t()?, None)?,
            recipe,
        );
        let expected =
            (reference(&wanted, &skipping.to_dense()?.t()?, None)? * exact(&x.abs()?.gt(0.5)?)?)?;
        assert_close(&gradient(skipping.forward(&x)?)?, &expected, recipe);
    }
    Ok(())
}

fn builders_compose(device: &Device) -> Result<()> {
    let weight = random(&mut seeded(7), &[48, 256], 1.0, DType::BF16, device)?;
    let plain = || {
        VarBuilder::from_tensors([("fc.weight".into(), weight.clone())].into(), DType::BF16, device)
    };
    let (pattern, int4) = ("2:4".parse()?, |_: &str| Some(Precision::Int4));
    let expected = SparseMatrix::prune(&weight, &pattern)?.quantize(Precision::Int4)?.to_dense()?;
    for vb in [
        quantized(pruned(plain(), |_| Some(pattern)), int4),
        pruned(quantized(plain(), int4), |_| Some(pattern)),
    ] {
        assert_same(
            &linear_no_bias(256, 48, vb.pp("fc"))?.as_sparse().unwrap().weight().to_dense()?,
            &expected,
            "2:4",
        );
    }
    let skipping = linear_no_bias(
        256,
        48,
        with_sparse_inputs(quantized(plain(), int4), |_| Some(0.5)).pp("fc"),
    )?;
    assert_eq!(skipping.as_sparse_input().unwrap().precision(), Precision::Int4);
    assert!(
        linear_no_bias(256, 48, quantized(plain(), |_| Some(Precision::Exact)).pp("fc"))?
            .as_dense()
            .is_some()
    );
    assert_error(
        linear_no_bias(
            256,
            48,
            with_sparse_inputs(quantized(plain(), |_| Some(Precision::Fp8)), |_| Some(0.5))
                .pp("fc"),
        ),
        &["fc", "fp8"],
    );
    let training = VarBuilder::from_varmap(&VarMap::new(), DType::F32, device);
    assert_error(linear_no_bias(256, 48, quantized(training, int4).pp("fc")), &["fc", "gradient"]);
    Ok(())
}

fn fitting_beats_rounding_to_nearest(device: &Device) -> Result<()> {
    let rng = &mut seeded(8);
    let mut draw = |dims: &[usize]| random(rng, dims, 1.0, DType::F32, device);
    let x = (draw(&[600, 24])?.matmul(&draw(&[24, 200])?)? + draw(&[600, 200])?)?;
    let dense = Linear::new(draw(&[24, 200])?, None);
    let mut calibration = Calibration::new(&dense)?;
    calibration.add(&x)?;
    let error = |layer: &SparseLinear| {
        x.matmul(&(layer.weight().to_dense()? - dense.weight())?.t()?)?
            .sqr()?
            .sum(D::Minus1)?
            .mean_all()?
            .to_scalar::<f32>()
    };
    let in_fp8 = ["0", "2:4"].map(|pattern| (pattern, Precision::Fp8, DType::F32));
    for (pattern, precision, _) in recipes(&["0", "2:4"]).chain(in_fp8) {
        for method in [Method::Refit, Method::SparseGpt, Method::Wanda, Method::Magnitude] {
            let (case, pattern) = ((pattern, precision, method), pattern.parse()?);
            let (fitted, exact) = (
                calibration.compress(&pattern, precision, method)?,
                calibration.prune(&pattern, method)?,
            );
            assert_eq!(
                (fitted.weight().precision(), fitted.weight().nnz()),
                (precision, exact.weight().nnz()),
                "{case:?}"
            );
            let is_fitted = matches!(method, Method::Refit | Method::SparseGpt) && case.0 == "0";
            let (got, nearest) = (error(&fitted)?, error(&exact.quantize(precision)?)?);
            assert!(
                got <= nearest * if is_fitted { 0.5 } else { 1.1 },
                "{case:?}: {got} beside {nearest}"
            );
        }
    }
    Ok(())
}

fn a_stored_threshold_spares_a_token_that_would_lose_nearly_all(device: &Device) -> Result<()> {
    let (rng, dtype) = (&mut seeded(8), if device.is_cpu() { DType::F32 } else { DType::BF16 });
    let tensors = [
        ("a.weight", random(rng, &[70, 1000], 1.0, dtype, device)?),
        ("a.input_threshold", Tensor::new(&[0.25f32, 0.25], device)?),
    ];
    let vb = candle_nn::VarBuilder::from_tensors(
        tensors.map(|(name, tensor)| (name.into(), tensor)).into(),
        dtype,
        device,
    );
    // Every other token passes the threshold with a sixth of its inputs, and not with three quarters.
    let sizes = Tensor::from_iter((0..40).map(|token| [0.3f32, 1.0][token % 2]), device)?
        .to_dtype(dtype)?
        .unsqueeze(1)?;
    let x = random(rng, &[40, 1000], 1.0, dtype, device)?.broadcast_mul(&sizes)?;
    let stays = x.abs()?.gt(0.25)?.broadcast_maximum(&sizes.lt(1.0)?)?.to_dtype(dtype)?;
    for precision in [Precision::Exact, Precision::Int8, Precision::Int4] {
        let layer = candle_sparse::nn::linear_no_bias(
            1000,
            70,
            candle_sparse::quantized(vb.clone(), |_| Some(precision)).pp("a"),
        )?;
        let expected = reference(&(&x * &stays)?, layer.weight(), None)?;
        for (first, count) in [(0, 1), (1, 1), (0, 4), (0, 40)] {
            let y = layer.forward(&x.narrow(0, first, count)?)?;
            assert_within(
                &y,
                &expected.narrow(0, first, count)?,
                2.5e-2,
                (precision, first, count),
            );
        }
    }
    Ok(())
}
