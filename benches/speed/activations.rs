//! Sparse activations: selection alone, the layer that skips inputs, and an autoencoder's decoder.

use crate::Options;
use crate::support::*;
use anyhow::Result;
use candle_core::{Device, Module, Tensor};
use candle_sparse::tuning::copies_for;
use candle_sparse::{SparseActivations, SparseInputLinear};

pub fn print(options: &Options, device: &Device) -> Result<()> {
    print_top_k(options, device)?;
    print_layers(options, device)?;
    print_decoder(options, device)
}

fn print_top_k(options: &Options, device: &Device) -> Result<()> {
    let cases: &[_] = match device {
        Device::Cpu => &[(512, 4096, 410)],
        _ => &[(1, 14336, 1434), (4096, 4096, 410)],
    };
    print_header("Top-k", "tokens x width, k", ["microseconds"]);
    for &(tokens, width, k) in cases {
        let draw = |_| normal((tokens, width), input_dtype(options, device), device);
        let copies = (0..8).map(draw).collect::<Result<Vec<_>>>()?;
        let select = |copy: usize| Ok(SparseActivations::top_k(&copies[copy], k)?.values().clone());
        let seconds = timer(device, copies.len()).replayed(select)?;
        record(options, &format!("top-k {tokens} {width} {k}"), seconds)?;
        println!("| {tokens} x {width}, {k} | {:.1} |", 1e6 * seconds);
    }
    Ok(())
}

fn print_layers(options: &Options, device: &Device) -> Result<()> {
    let rules = [("top-k", 0.5), ("top-k", 0.25), ("threshold", 0.5), ("threshold", 0.25)];
    let (dtype, mut ratios) = (input_dtype(options, device), rules.map(|_| Vec::new()));
    for (outputs, inputs) in shapes(options, device) {
        let dense = dense_copies(&normal((outputs, inputs), dtype, device)?)?;
        let x = normal((1, inputs), dtype, device)?;
        let theirs = time_layers(&dense, &x)?;
        for (&(rule, kept), ratios) in rules.iter().zip(&mut ratios) {
            let make = |_| match rule {
                "top-k" => SparseInputLinear::keep_ratio(&dense[0], kept),
                _ => SparseInputLinear::calibrated(&dense[0], &x, 1.0 - kept),
            };
            // Only the rows that are read count towards filling the cache.
            let copies = copies_for((bytes_of(dense[0].weight()) as f64 * kept) as usize);
            let layers = (0..copies).map(make).collect::<Result<Vec<_>, _>>()?;
            let masked = match layers[0].threshold() {
                Some(threshold) => (x.abs()?.gt(threshold)?.to_dtype(dtype)? * &x)?,
                None => SparseActivations::keep_ratio(&x, kept)?.to_dense()?,
            };
            check(&layers[0].forward(&x)?, &dense[0].forward(&masked)?)?;
            let ours = time_layers(&layers, &x)?;
            record(options, &format!("inputs {rule}:{kept} {outputs} {inputs} 1"), ours)?;
            ratios.push(theirs / ours);
        }
    }
    print_header("SparseInputLinear at batch 1", "rule, share kept", ["speed-up over Linear"]);
    for ((rule, kept), ratios) in rules.iter().zip(&ratios) {
        println!("| {rule}, {kept} | {:.2} |", geometric_mean(ratios));
    }
    Ok(())
}

fn print_decoder(options: &Options, device: &Device) -> Result<()> {
    let (tokens, features, k, outputs) = (1024, 32768, 64, 2048);
    let dtype = input_dtype(options, device);
    let kept = SparseActivations::top_k(&normal((tokens, features), dtype, device)?, k)?;
    let (x, first) = (kept.to_dense()?, normal((features, outputs), dtype, device)?);
    let decoders: Vec<Tensor> = vec![first.copy()?, first];
    check(&kept.matmul(&decoders[0])?, &x.matmul(&decoders[0])?)?;
    let timer = timer(device, decoders.len());
    let theirs = timer.replayed(|copy| x.matmul(&decoders[copy]))?;
    let ours = timer.replayed(|copy| kept.matmul(&decoders[copy]))?;
    record(options, &format!("decoder - {outputs} {features} {tokens}"), ours)?;
    print_header("A decoder", "tokens, k of features, outputs", ["speed-up over dense"]);
    println!("| {tokens}, {k} of {features}, {outputs} | {:.2} |", theirs / ours);
    Ok(())
}
