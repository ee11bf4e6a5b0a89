//! `SparseLinear` against `Linear`.

use crate::Options;
use crate::support::*;
use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::Linear;
use candle_sparse::{Precision, SparseMatrix};
use std::collections::HashMap;
use std::time::Instant;

/// The speed-up for each shape.
#[derive(Clone, Default)]
struct Cell {
    replayed: Vec<f64>,
    eager: Vec<f64>,
}

impl Cell {
    fn text(&self) -> String {
        let lowest = self.replayed.iter().copied().fold(f64::INFINITY, f64::min);
        let text = format!("{:.2} ({lowest:.2})", geometric_mean(&self.replayed));
        if self.eager.is_empty() {
            text
        } else {
            format!("{text} / {:.2}", geometric_mean(&self.eager))
        }
    }
}

pub fn print(options: &Options, device: &Device) -> Result<()> {
    let (patterns, batches) = (patterns(options, device)?, batches(options, device));
    let dtype = input_dtype(options, device);
    let mut cells = vec![vec![Cell::default(); batches.len()]; patterns.len()];
    for (outputs, inputs) in shapes(options, device) {
        let weight = normal((outputs, inputs), options.dtype.unwrap_or(dtype), device)?;
        let (dense, mut settled) = (dense_copies(&weight.to_dtype(dtype)?)?, HashMap::new());
        for (pattern, cells) in patterns.iter().zip(&mut cells) {
            let sparse = sparse_copies(&weight, pattern, options.values)?;
            let masked = Linear::new(sparse[0].weight().to_dense()?.to_dtype(dtype)?, None);
            for (&batch, cell) in batches.iter().zip(cells) {
                let x = normal((batch, inputs), dtype, device)?;
                check_values(&sparse[0].forward(&x)?, &masked.forward(&x)?, options.values)?;
                let theirs = match settled.get(&batch) {
                    Some(&seconds) => seconds,
                    None => time_layers(&dense, &x)?,
                };
                let (mut theirs, mut ours) = (theirs, time_layers(&sparse, &x)?);
                if reaches_power_limit(&x) {
                    settled.insert(batch, theirs);
                } else {
                    // A machine's speed drifts, so neither may always run second.
                    ours = ours.midpoint(time_layers(&sparse, &x)?);
                    theirs = theirs.midpoint(time_layers(&dense, &x)?);
                }
                cell.replayed.push(theirs / ours);
                if device.is_cuda() {
                    cell.eager.push(time_eagerly(&dense, &x)? / time_eagerly(&sparse, &x)?);
                }
                let case = match options.values {
                    Precision::Exact => format!("{pattern} {outputs} {inputs} {batch}"),
                    values => format!("{pattern}+{values} {outputs} {inputs} {batch}"),
                };
                record(options, &format!("layer {case}"), ours)?;
                record(options, &format!("dense {case}"), theirs)?;
            }
        }
    }
    let eager = if device.is_cuda() { " in graph replays / launched eagerly" } else { "" };
    let title = format!("Speed-up over Linear in {}: mean (lowest shape){eager}", dtype.as_str());
    print_header(&title, "batch", &batches);
    for (pattern, cells) in patterns.iter().zip(&cells) {
        println!(
            "| {pattern} | {} |",
            cells.iter().map(Cell::text).collect::<Vec<_>>().join(" | ")
        );
    }
    Ok(())
}

fn time_eagerly(layers: &[impl Module], x: &Tensor) -> Result<f64> {
    // Enough calls in a round that the wait at its end does not count.
    let calls = if x.dim(0)? > 128 { layers.len() } else { layers.len().max(100) };
    Ok(timer(x.device(), calls).eager(|call| layers[call % layers.len()].forward(x))?)
}

pub fn print_packing(options: &Options, device: &Device) -> Result<()> {
    let weight = normal((14336, 4096), DType::BF16, device)?;
    let columns = ["bytes held, of dense", "seconds to prune and pack"];
    print_header("14336 x 4096 in bf16", "pattern", columns);
    for pattern in &patterns(options, device)? {
        device.synchronize()?;
        let start = Instant::now();
        let matrix = SparseMatrix::prune(&weight, pattern)?;
        let (seconds, share) = (
            start.elapsed().as_secs_f64(),
            matrix.size_in_bytes() as f64 / bytes_of(&weight) as f64,
        );
        println!("| {pattern} | {:.1}% | {seconds:.3} |", 100.0 * share);
    }
    Ok(())
}
