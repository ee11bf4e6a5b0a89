//! `cargo bench --bench burn --features burn`: Flex against Candle, or with `-- --wgpu`, the GPU
//! kernel against Burn's dense layer.

use anyhow::{Result, ensure};
use burn::nn::LinearConfig;
use burn::prelude::*;
use burn::tensor::{DeviceKind, Distribution};
use candle_core::Module as _;
use candle_sparse::Precision;
use candle_sparse::burn::SparseLinear;
use candle_sparse::tuning::copies_for;
use std::time::{Duration, Instant};

fn seconds(mut round: impl FnMut() -> Result<()>) -> Result<f64> {
    round()?;
    let (begun, mut seconds) = (Instant::now(), Vec::new());
    while seconds.len() < 5 || begun.elapsed() < Duration::from_millis(500) {
        let start = Instant::now();
        round()?;
        seconds.push(start.elapsed().as_secs_f64());
    }
    Ok(median(seconds))
}

fn median(mut numbers: Vec<f64>) -> f64 {
    numbers.sort_by(f64::total_cmp);
    numbers[numbers.len() / 2]
}

fn normal(batch: usize, inputs: usize, device: &Device) -> Tensor<2> {
    Tensor::random([batch, inputs], Distribution::Normal(0.0, 1.0), device)
}

fn on_flex() -> Result<()> {
    let (device, cpu) = (Device::flex(), candle_core::Device::Cpu);
    println!(
        "Time under Flex over time under Candle\n\n| batch | 1 | 16 | 256 |\n|---|---|---|---|"
    );
    let recipes = [("0.5", Precision::Exact), ("2:4", Precision::Int8), ("0", Precision::Int4)];
    for ((pattern, precision), (outputs, inputs)) in
        recipes.into_iter().flat_map(|recipe| [(recipe, (4096, 4096)), (recipe, (1536, 576))])
    {
        let dense = LinearConfig::new(inputs, outputs).with_bias(false).init(&device);
        let random = |rows| candle_core::Tensor::randn(0f32, 1.0, (rows, inputs), &cpu);
        let twin = candle_nn::Linear::new(random(outputs)?, None);
        let pair = || {
            anyhow::Ok((
                SparseLinear::prune(&dense, &pattern.parse()?)?.quantize(precision)?,
                candle_sparse::SparseLinear::prune(&twin, &pattern.parse()?)?
                    .quantize(precision)?,
            ))
        };
        let copies = copies_for(2 * pair()?.0.size_in_bytes());
        let layers = (0..copies).map(|_| pair()).collect::<Result<Vec<_>>>()?;
        print!("| {pattern} {precision}, {outputs} x {inputs} |");
        for batch in [1, 16, 256] {
            let (x, twin_x) = (normal(batch, inputs, &device), random(batch)?);
            // Taking turns lets neither suffer more than the other from a machine's slow spells.
            let mut ratios = Vec::new();
            for (ours, theirs) in layers.iter().cycle().take(layers.len().max(100)) {
                let start = Instant::now();
                ours.try_forward(x.clone())?;
                let middle = Instant::now();
                theirs.forward(&twin_x)?;
                ratios.push((middle - start).div_duration_f64(middle.elapsed()));
            }
            print!(" {:.2} |", median(ratios));
        }
        println!();
    }
    Ok(())
}

fn on_wgpu() -> Result<()> {
    const CALLS: usize = 48;
    let (device, outputs, inputs) = (Device::wgpu(DeviceKind::DefaultDevice), 14336, 4096);
    println!(
        "{:?}\n\nMicroseconds, GB/s of packed bytes, and speed-up over Linear, f32\n\n| batch | 1 | 16 |\n|---|---|---|",
        device.identity()
    );
    let dense = LinearConfig::new(inputs, outputs).with_bias(false).init(&device);
    let time = |forward: &dyn Fn(usize) -> Tensor<2>| {
        // Burn skips work whose result has been dropped.
        let round = || {
            let _results: Vec<_> = (0..CALLS).map(forward).collect();
            Ok(device.sync()?)
        };
        Ok::<_, anyhow::Error>(1e6 * seconds(round)? / CALLS as f64)
    };
    let exact = ["0.9", "0.5", "2:4"].map(|pattern| (pattern, Precision::Exact));
    for (pattern, precision) in
        exact.into_iter().chain(["0.5", "2:4", "0"].map(|own| (own, Precision::Int8)))
    {
        let pack =
            || anyhow::Ok(SparseLinear::prune(&dense, &pattern.parse()?)?.quantize(precision)?);
        let first = pack()?;
        let (masked, copies) = (first.to_linear()?, copies_for(first.size_in_bytes()));
        let layers = (0..copies).map(|_| pack()).collect::<Result<Vec<_>>>()?;
        print!("| {pattern} {precision} |");
        for x in [1, 16].map(|batch| normal(batch, inputs, &device)) {
            let expected = masked.forward(x.clone());
            let error = (first.forward(x.clone()) - expected.clone()).square().sum()
                / expected.square().sum();
            ensure!(error.into_scalar::<f32>() < 1e-5, "a wrong result");
            let theirs = time(&|_| masked.forward(x.clone()))?;
            let ours = time(&|call| layers[call % copies].forward(x.clone()))?;
            print!(
                " {ours:.0}, {:.0}, {:.2} |",
                first.size_in_bytes() as f64 / ours / 1e3,
                theirs / ours
            );
        }
        println!();
    }
    Ok(())
}

fn main() -> Result<()> {
    if std::env::args().any(|flag| flag == "--wgpu") { on_wgpu() } else { on_flex() }
}
