//! Trains a classifier in Burn, prunes it to 90% with calibration, and fine-tunes it.

#[path = "support/spirals.rs"]
mod spirals;

use burn::nn::loss::CrossEntropyLossConfig;
use burn::optim::{AdamWConfig, GradientsParams};
use burn::{prelude::*, tensor::activation::relu};
use candle_sparse::burn::{Linear, LinearConfig}; // was: burn::nn::{Linear, LinearConfig}
use candle_sparse::burn::{Method, SparseLinear, calibrate_module};
use candle_sparse::{Pattern, Precision};
use std::time::Instant;

const WIDTH: usize = 512;
const STEPS: u64 = 400;

/// The hidden layers hold nearly all the weights, so only they are pruned.
#[derive(Module, Debug)]
struct Classifier {
    first: Linear,
    hidden: Vec<Linear>,
    last: Linear,
}

impl Classifier {
    fn logits(&self, x: Tensor<2>) -> Tensor<2> {
        let through = |x, layer: &Linear| relu(layer.forward(x));
        self.last.forward(self.hidden.iter().fold(relu(self.first.forward(x)), through))
    }

    fn trained(self) -> Self {
        let (device, mut optimiser) = (Device::flex().autodiff(), AdamWConfig::new().init());
        let trained = (1..=STEPS).fold(self.train(), |model, step| {
            let (x, labels) = batch(128, step, &device);
            let loss = CrossEntropyLossConfig::new().init(&device).forward(model.logits(x), labels);
            let gradients = GradientsParams::from_grads(loss.backward(), &model);
            optimiser.step(2e-3, model, gradients)
        });
        trained.valid()
    }

    fn report(&self, stage: &str) {
        let (x, labels) = batch(4096, 0, &Device::flex());
        let (start, guesses) = (Instant::now(), x.chunk(4096 / 16, 0).into_iter());
        let guesses = Tensor::cat(guesses.map(|x| self.logits(x).argmax(1)).collect(), 0);
        let speed = 4096.0 / start.elapsed().as_secs_f64();
        let right: f32 = guesses.squeeze::<1>().equal(labels).float().mean().into_scalar();
        let size = |layer: &Linear| {
            layer.as_sparse().map_or(WIDTH * WIDTH * size_of::<f32>(), SparseLinear::size_in_bytes)
        };
        let (accuracy, bytes) = (100.0 * right, self.hidden.iter().map(size).sum::<usize>());
        println!(
            "{stage:<10} accuracy {accuracy:5.1}%, hidden weights {bytes:>7} bytes, {speed:6.0} points a second"
        );
    }
}

fn batch(count: usize, seed: u64, device: &Device) -> (Tensor<2>, Tensor<1, Int>) {
    let (points, labels) = spirals::draw(count, seed);
    let points = Tensor::from_data(TensorData::new(points, [count, 2]), device);
    (points, Tensor::from_data(TensorData::new(labels, [count]), device))
}

fn main() -> Result<(), candle_sparse::Error> {
    let linear = |inputs, outputs| LinearConfig::new(inputs, outputs).init(&Device::flex());
    let hidden = (0..2).map(|_| linear(WIDTH, WIDTH)).collect();
    let model =
        Classifier { first: linear(2, WIDTH), hidden, last: linear(WIDTH, spirals::CLASSES) }
            .trained();
    model.report("dense");
    let (recipe, samples) = (
        (Pattern::unstructured(0.9)?, Precision::Exact),
        batch(2048, STEPS + 1, &Device::flex()).0,
    );
    let (model, report) = calibrate_module(
        &model,
        |name| name.starts_with("hidden").then_some(recipe),
        Method::Refit,
        |model| model.logits(samples.clone()),
    )?;
    println!("{report}");
    model.report("pruned");
    model.trained().report("fine-tuned");
    Ok(())
}
