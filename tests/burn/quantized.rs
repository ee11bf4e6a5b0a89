//! Quantised layers, and the kernels for weights that do not change.

use crate::support::*;
use burn::module::{ModuleMapper, Param};
use burn::optim::{AdamWConfig, GradientsParams};
use burn::prelude::*;
use burn::tensor::DType;
use candle_sparse::Precision::{self, Exact, Fp8, Int4, Int8};
use candle_sparse::burn::{SparseLinear, SparseLinearConfig};

on_every_backend!(
    quantized_outputs_equal_those_of_their_weights,
    weights_that_fit_in_16_bits_give_the_same_products,
    a_record_loads_into_a_layer_of_the_same_recipe,
    gradients_reach_the_input_and_the_bias_alone,
    a_checkpoint_of_version_2_loads,
);

const CASES: [(&str, (usize, usize, usize)); 9] = [
    ("0", (260, 19, 1)),
    ("0", (67, 5, 3)),
    ("0.5", (390, 37, 1)),
    ("0.5", (131, 9, 19)),
    ("2:4", (260, 21, 1)),
    ("2:4", (130, 7, 3)),
    ("8:16", (272, 18, 19)),
    ("4:16", (1, 1, 1)),
    ("0.95", (300, 10, 3)),
];

fn layer(
    pattern: &str,
    precision: Precision,
    (inputs, outputs): (usize, usize),
    device: &Device,
) -> SparseLinear {
    let exact = SparseLinear::prune(&dense(inputs, outputs, 1, device), &pattern.parse().unwrap());
    exact.unwrap().quantize(precision).unwrap()
}

/// Flex rounds a quantised layer's inputs, and a GPU does not.
fn tolerance(device: &Device) -> f32 {
    if *device == Device::flex() { 2.5e-2 } else { 1e-5 }
}

fn quantized_outputs_equal_those_of_their_weights(device: Device) -> Result {
    for ((pattern, (inputs, outputs, tokens)), precision) in
        CASES.into_iter().flat_map(|case| [(case, Int8), (case, Int4), (case, Fp8)])
    {
        let [exact, quantized] =
            [Exact, precision].map(|own| layer(pattern, own, (inputs, outputs), &device));
        let (case, x) =
            ((pattern, precision, inputs), |device: &Device| random([tokens, inputs], 2, device));
        assert_eq!((quantized.precision(), quantized.nnz()), (precision, exact.nnz()));
        assert_within(
            &weights(&quantized),
            &weights(&exact),
            if precision == Int8 { 1e-2 } else { 0.1 },
            case,
        );
        assert_eq!(
            weights(&quantized),
            weights(&layer(pattern, precision, (inputs, outputs), &Device::flex()))
        );
        let expected = on_flex(quantized.to_linear()?).forward(x(&Device::flex()));
        assert_within(
            &values(quantized.forward(x(&device))),
            &values(expected),
            tolerance(&device),
            case,
        );
    }
    let sizes =
        [Exact, Int8, Int4].map(|own| layer("2:4", own, (1024, 64), &device).size_in_bytes());
    assert!(sizes[1] < sizes[0] / 2 && sizes[2] < sizes[1] * 3 / 4, "{sizes:?}");
    Ok(())
}

fn weights_that_fit_in_16_bits_give_the_same_products(device: Device) -> Result {
    // The second size is among the subnormal numbers of f16.
    for (dtype, size) in [(DType::BF16, 1.0), (DType::F16, 1.0), (DType::F16, 1e-4)] {
        let mut linear = dense(200, 11, 1, &Device::flex());
        linear.weight = linear.weight.map(|weight| (weight * size).cast(dtype).cast(DType::F32));
        linear.bias = None;
        let layer = SparseLinear::prune(&linear, &"0.3".parse()?)?;
        let (masked, x) = (layer.to_linear()?, |device: &Device| random([2, 200], 2, device));
        let moved = layer.clone().to_device(&device);
        assert!(moved.size_in_bytes() < 4 * moved.nnz() || device == Device::flex());
        assert_eq!(weights(&moved), weights(&layer));
        assert_close(
            &values(moved.forward(x(&device))),
            &values(masked.forward(x(&Device::flex()))),
            (dtype, size),
        );
    }
    Ok(())
}

fn a_record_loads_into_a_layer_of_the_same_recipe(device: Device) -> Result {
    let (folder, x) = (tempfile::tempdir()?, random([1, 600], 2, &device));
    let path = folder.path().join("layer.bpk");
    for (pattern, precision, most_bits) in [
        ("0", Int4, 5),
        ("0", Int8, 9),
        ("2:4", Int8, 6),
        ("0.5", Int4, 4),
        ("block:16x16:0.75", Int4, 3),
    ] {
        let saved = layer(pattern, precision, (600, 70), &device);
        saved.clone().save_file(&path)?;
        assert!(8 * path.metadata()?.len() < 600 * 70 * most_bits + 8000, "{pattern}");
        let fresh = SparseLinearConfig::new(600, 70, pattern.parse()?).init(&device)?;
        assert!(fresh.clone().try_load_file(&path).is_err());
        let loaded = fresh.quantize(precision)?.try_load_file(&path)?;
        assert_eq!(weights(&loaded), weights(&saved), "{pattern}");
        assert_eq!(
            values(loaded.forward(x.clone())),
            values(saved.forward(x.clone())),
            "{pattern}"
        );
        assert_eq!(weights(&loaded.to_device(&Device::flex())), weights(&saved), "{pattern}");
    }
    Ok(())
}

fn gradients_reach_the_input_and_the_bias_alone(device: Device) -> Result {
    let first = layer("2:4", Int8, (24, 8), &device);
    let (trained, x) =
        (first.clone().train(), random([16, 24], 2, &device.autodiff()).require_grad());
    let gradients = trained.forward(x.clone()).sum().backward();
    let of_x = values(x.grad(&gradients).unwrap());
    assert_close(&of_x[..24], &values(first.to_linear()?.weight.val().sum_dim(1)), "of x");
    let gradients = GradientsParams::from_grads(gradients, &trained);
    let stepped = AdamWConfig::new().init().step(0.1, trained, gradients).valid();
    let bias = |layer: &SparseLinear| values(layer.to_linear().unwrap().bias.unwrap().val());
    assert!(weights(&stepped) == weights(&first) && bias(&stepped) != bias(&first));
    assert_eq!(weights(&first.quantize(Exact)?), weights(&first));
    Ok(())
}

fn a_checkpoint_of_version_2_loads(device: Device) -> Result {
    let load =
        |name| SparseLinear::from_checkpoint(format!("{FIXTURES}/checkpoint-v2"), name, &device);
    let (quantized, skipping) = (load("a")?, load("b")?);
    assert_eq!((quantized.precision(), quantized.nnz(), skipping.precision()), (Int8, 8, Int4));
    let x = random([3, 70], 2, &device) * Tensor::<2>::from_floats([[2.0], [2.0], [0.01]], &device);
    let all = values(skipping.to_linear()?.forward(x.clone()));
    let got = values(skipping.forward(x.clone()));
    // The last token has no input above the threshold, and so keeps all.
    assert_within(&got[4..], &all[4..], tolerance(&device), "spared");
    let above = x.clone().mask_fill(x.abs().lower_equal_elem(0.75), 0.0);
    let expected = values(skipping.to_linear()?.forward(above));
    assert!(expected[..4] != all[..4]);
    assert_within(&got[..4], &expected[..4], tolerance(&device), "skipped");
    Ok(())
}

#[test]
fn a_record_of_version_2_loads() -> Result {
    let fresh = SparseLinearConfig::new(10, 2, "2:4".parse()?).init(&Device::flex())?;
    let loaded = fresh.quantize(Int4)?.try_load_file(format!("{FIXTURES}/burn-record-v2.bpk"))?;
    let levels = [[0, 2, 0, -3, 4, 5, 0, 0, 7, 8], [-2, 0, 3, 0, 0, 1, 0, 8, 0, 1]];
    let by_input = (0..20).map(|at| levels[at % 2][at / 2] as f32 * [1.25, 0.9765625][at % 2]);
    assert_eq!(weights(&loaded), Vec::from_iter(by_input));
    Ok(())
}

#[test]
fn a_record_of_version_3_keeps_its_input_scales() -> Result {
    let (device, path) = (Device::flex(), format!("{FIXTURES}/burn-record-v3.bpk"));
    // One input's weights are so small that they would round to zero without a scale.
    let size = |input: usize| if input == 2 { 1e-4 } else { 1.0 };
    let expected = Vec::from_iter((0..8 * 32).map(|at| (1 + at % 5) as f32 * size(at / 32)));
    let fresh = SparseLinearConfig::new(8, 32, "0".parse()?).init(&device)?;
    let loaded = weights(&fresh.quantize(Int8)?.try_load_file(path)?);
    assert!(
        loaded.iter().zip(&expected).all(|(got, own)| (got / own - 1.0).abs() < 0.03),
        "{loaded:?}"
    );
    Ok(())
}

#[test]
fn a_damaged_record_is_an_error() -> Result {
    struct Damage(&'static str, i32, bool);
    impl ModuleMapper for Damage {
        fn enter_module(&mut self, name: &str, _: &str) {
            self.2 = name == self.0;
        }

        fn map_int<const D: usize>(
            &mut self,
            words: Param<Tensor<D, Int>>,
        ) -> Param<Tensor<D, Int>> {
            if self.2 { words.map(|words| words.full_like(self.1)) } else { words }
        }
    }
    let (layer, x) =
        (layer("2:4", Int4, (64, 4), &Device::flex()), random([64], 1, &Device::flex()));
    for (part, word, cause) in [
        ("mask", -1, "256 bits"),
        ("scales", -1, "NaN"),
        ("rounding", 8, "4 for int4"),
        ("rounding", 4, "every 4 inputs"),
    ] {
        assert_error(
            layer.clone().map(&mut Damage(part, word, false)).try_forward(x.clone()),
            &[cause],
        );
    }
    Ok(())
}
