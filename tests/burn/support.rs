use burn::module::Param;
use burn::nn::Linear;
use burn::prelude::*;
use candle_sparse::burn::SparseLinear;
use rand::{Rng, SeedableRng, rngs::StdRng};

pub type Result = std::result::Result<(), Box<dyn std::error::Error>>;

/// For each `fn(Device) -> Result`, a test on Flex and one on wgpu.
macro_rules! on_every_backend {
    ($($body:ident),+ $(,)?) => {$(
        mod $body {
            use burn::tensor::{Device, DeviceKind};

            #[test]
            fn flex() {
                super::$body(Device::flex()).unwrap();
            }

            #[test]
            #[ignore = "needs a GPU, or software Vulkan"]
            fn wgpu() {
                super::$body(Device::wgpu(DeviceKind::DefaultDevice)).unwrap();
            }
        }
    )+};
}
pub(crate) use on_every_backend;

pub const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");
pub const WIDTH: usize = 32;

pub const PATTERNS: [&str; 9] = [
    "0",
    "0.5",
    "0.9",
    "0.997",
    "1",
    "2:4",
    "block:4x1:0.75",
    "block:16x16:0.75",
    "within:2x2:0.5",
];

pub fn random<const D: usize>(dims: [usize; D], seed: u64, device: &Device) -> Tensor<D> {
    let mut rng = StdRng::seed_from_u64(seed);
    let values = (0..dims.iter().product()).map(|_| rng.random_range(-1f32..1.0)).collect();
    Tensor::from_data(TensorData::new(values, dims), device)
}

pub fn dense(inputs: usize, outputs: usize, seed: u64, device: &Device) -> Linear {
    let weight = Param::from_tensor(random([inputs, outputs], seed, device));
    Linear { weight, bias: Some(Param::from_tensor(random([outputs], seed + 1, device))) }
}

/// With outputs about as large as its inputs.
pub fn scaled(mut layer: Linear) -> Linear {
    layer.weight = layer.weight.map(|weight| (weight * 0.3).detach()).set_require_grad(true);
    layer
}

/// Inputs that are correlated, so that calibration has something to find.
pub fn samples(seed: u64, device: &Device) -> Tensor<3> {
    let mixed = random([300, 8], seed + 100, device).matmul(random([8, WIDTH], 100, device));
    (mixed * 0.5 + random([300, WIDTH], seed + 200, device) * 0.02).reshape([3, 100, WIDTH])
}

pub fn weights(layer: &SparseLinear) -> Vec<f32> {
    values(layer.to_linear().unwrap().weight.val())
}

pub fn values<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.into_data().iter().collect()
}

#[track_caller]
pub fn assert_close(got: &[f32], expected: &[f32], case: impl std::fmt::Debug) {
    assert_within(got, expected, 1e-5, case);
}

#[track_caller]
pub fn assert_within(got: &[f32], expected: &[f32], share: f32, case: impl std::fmt::Debug) {
    assert_eq!(got.len(), expected.len(), "{case:?}");
    let error = got.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt();
    let norm = expected.iter().map(|value| value * value).sum::<f32>().sqrt();
    assert!(error <= share * norm, "{case:?}: an error of {error} against a norm of {norm}");
}

#[track_caller]
pub fn assert_error<T>(result: std::result::Result<T, candle_sparse::Error>, words: &[&str]) {
    let message = result.err().expect("expected an error").to_string();
    assert!(words.iter().all(|word| message.contains(word)), "expected {words:?} in {message:?}");
}

/// The same layer on Flex, whose products are exact in f32 on every machine.
pub fn on_flex(layer: Linear) -> Linear {
    let device = Device::flex().autodiff();
    let weight = Param::from_tensor(Tensor::from_data(layer.weight.val().into_data(), &device));
    Linear {
        weight,
        bias: layer
            .bias
            .map(|bias| Param::from_tensor(Tensor::from_data(bias.val().into_data(), &device))),
    }
}
