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
    while seconds.len() < 3 || begun.elapsed() < Duration::from_millis(200) {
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
    // The GPU starts only when the host has queued some dozens, which must be a small part of all.
    const CALLS: usize = 1000;
    let (device, flex) = (Device::wgpu(DeviceKind::DefaultDevice), Device::flex());
    println!(
        "{:?}\n\nMicroseconds, and GB/s of the weights' bytes, 14336 x 4096 in f32\n\n| batch | 1 | 16 |\n|---|---|---|",
        device.identity()
    );
    let print_row = |name: &str,
                     (bytes, inputs): (usize, usize),
                     forward: &dyn Fn(usize, Tensor<2>) -> Tensor<2>| {
        print!("| {name} |");
        for x in [1, 16].map(|batch| normal(batch, inputs, &device)) {
            // Burn skips work whose result has been dropped.
            let round = || {
                let _results: Vec<_> = (0..CALLS).map(|call| forward(call, x.clone())).collect();
                Ok(device.sync()?)
            };
            let microseconds = 1e6 * seconds(round)? / CALLS as f64;
            print!(" {microseconds:.0}, {:.0} |", bytes as f64 / microseconds / 1e3);
        }
        println!();
        anyhow::Ok(())
    };
    let dense = |inputs, outputs| LinearConfig::new(inputs, outputs).with_bias(false).init(&flex);
    let tiny = SparseLinear::prune(&dense(128, 8), &"0.5".parse()?)?.to_device(&device);
    print_row("a call alone", (0, 128), &|_, x| tiny.forward(x))?;
    let (dense, inputs) = (dense(4096, 14336), [1, 16].map(|batch| normal(batch, 4096, &flex)));
    let recipes = [
        ("0.5", "exact"),
        ("2:4", "int8"),
        ("2:4", "exact"),
        ("0.5", "int8"),
        ("0", "int8"),
        ("0.9", "exact"),
    ];
    for (pattern, precision) in recipes {
        let on_flex =
            SparseLinear::prune(&dense, &pattern.parse()?)?.quantize(precision.parse()?)?;
        let copy = || on_flex.clone().to_device(&device);
        let mut layers = vec![copy()];
        let bytes = layers[0].size_in_bytes();
        layers.resize_with(copies_for(bytes), copy);
        let masked = on_flex.to_linear()?;
        for x in &inputs {
            let got = layers[0].forward(x.clone().to_device(&device)).to_device(&flex);
            let expected = masked.forward(x.clone());
            let error = (got - expected.clone()).square().sum() / expected.square().sum();
            ensure!(error.into_scalar::<f32>() < 1e-9, "a wrong result");
        }
        print_row(&format!("{pattern} {precision}"), (bytes, 4096), &|call, x| {
            layers[call % layers.len()].forward(x)
        })?;
    }
    let dense = dense.to_device(&device);
    print_row("Burn's Linear", (4 * 4096 * 14336, 4096), &|_, x| dense.forward(x))
}

fn main() -> Result<()> {
    if std::env::args().any(|flag| flag == "--wgpu") { on_wgpu() } else { on_flex() }
}
