//! ResNet-50's convolutions: on the CPU beside our linear layer on the same product, and on a GPU beside Candle's.

use crate::Options;
use crate::support::*;
use anyhow::Result;
use candle_core::{Device, Module, Tensor};
use candle_sparse::nn::{Conv2d, Conv2dConfig, Linear, VarBuilder};
use candle_sparse::tuning::Timer;
use candle_sparse::{Pattern, Precision, pruned, quantized};
use std::time::Duration;

/// The inputs, the outputs, the kernel's side, the stride and the input's side.
#[rustfmt::skip]
const LAYERS: [[usize; 5]; 14] = [
    [64, 64, 3, 1, 56], [64, 256, 1, 1, 56], [256, 64, 1, 1, 56], [128, 128, 3, 2, 56], [256, 512, 1, 2, 56],
    [128, 128, 3, 1, 28], [128, 512, 1, 1, 28], [512, 128, 1, 1, 28],
    [256, 256, 3, 1, 14], [256, 1024, 1, 1, 14], [1024, 256, 1, 1, 14],
    [512, 512, 3, 1, 7], [512, 2048, 1, 1, 7], [2048, 512, 1, 1, 7],
];

/// The control's time over ours, and ours in seconds, for one image on the CPU and 32 on a GPU.
fn compare(
    options: &Options,
    device: &Device,
    [inputs, outputs, size, stride, side]: [usize; 5],
    (pattern, values): (Pattern, Precision),
) -> Result<(f64, f64)> {
    let (dtype, images) = (input_dtype(options, device), if device.is_cpu() { 1 } else { 32 });
    let config = Conv2dConfig { stride, padding: size / 2, ..Default::default() };
    let (matrix, shape) =
        (normal((outputs, size * size * inputs), dtype, device)?, [outputs, inputs, size, size]);
    let tensors = [("kernel".into(), matrix.reshape(&shape)?), ("matrix".into(), matrix.clone())];
    let vb = quantized(
        pruned(VarBuilder::from_tensors(tensors.into(), dtype, device), |_| Some(pattern)),
        |_| Some(values),
    );
    let (ours, linear) = (
        Conv2d::new(vb.get(&shape, "kernel")?, None, config),
        Linear::new(vb.get(matrix.shape(), "matrix")?, None),
    );
    let x = normal((images * inputs, side * side), dtype, device)?
        .reshape((images, inputs, side, side))?;
    let candles = candle_nn::Conv2d::new(ours.weight().clone(), None, config);
    check_values(&ours.forward(&x)?, &candles.forward(&x)?, values)?;
    let tokens = normal(((side / stride).pow(2), size * size * inputs), dtype, device)?;
    // Each wait for a GPU gives its freed memory back, so many calls share one.
    let timer = Timer {
        device,
        copies: if device.is_cpu() { 1 } else { 32 },
        effort: Duration::from_millis(10),
    };
    // Candle's convolution uploads its sizes in each call, which a graph cannot replay.
    let time = |layer: &dyn Module, x: &Tensor| timer.eager(|_| layer.forward(x));
    let round = |_| {
        Ok((
            time(&ours, &x)?,
            if device.is_cpu() { time(&linear, &tokens) } else { time(&candles, &x) }?,
        ))
    };
    let mut rounds = (0..7).map(round).collect::<Result<Vec<_>>>()?;
    rounds.sort_by(|a, b| (a.1 / a.0).total_cmp(&(b.1 / b.0)));
    Ok((rounds[3].1 / rounds[3].0, rounds[3].0))
}

pub fn print(options: &Options, device: &Device) -> Result<()> {
    let usual = ["0", "2:4", "8:16", "4:16", "0.5", "0.9", "block:16x4:0.5"]
        .map(str::parse)
        .into_iter()
        .collect::<Result<Vec<_>, _>>()?;
    let patterns = if options.patterns.is_empty() { &usual } else { &options.patterns };
    let control = if device.is_cpu() { "our linear layer" } else { "Candle's convolution" };
    print_header(
        &format!("Convolutions of {} values over {control}, and microseconds", options.values),
        "in, out, kernel, stride, side",
        patterns,
    );
    let mut all = vec![Vec::new(); patterns.len()];
    for layer in LAYERS {
        let mut cells = Vec::new();
        for (&pattern, ratios) in patterns.iter().zip(&mut all) {
            let (ratio, seconds) = compare(options, device, layer, (pattern, options.values))?;
            cells.push(format!("{ratio:.2} ({:.0})", 1e6 * seconds));
            ratios.push(ratio);
        }
        println!("| {layer:?} | {} |", cells.join(" | "));
    }
    let summary = |ratios: &Vec<f64>| {
        format!(
            "{:.2}; {:.2}",
            geometric_mean(ratios),
            ratios.iter().copied().fold(f64::MAX, f64::min)
        )
    };
    println!(
        "| Geometric mean; lowest | {} |",
        Vec::from_iter(all.iter().map(summary)).join(" | ")
    );
    Ok(())
}
