//! Quantised layers, each beside its controls: `Linear`, and our dense layer of the same precision.

use crate::Options;
use crate::limits::bandwidth;
use crate::support::*;
use anyhow::Result;
use candle_core::{Device, Module, Tensor};
use candle_nn::Linear;
use candle_sparse::tuning::{Timer, copies_for, copy_of_skipping};
use candle_sparse::{Precision, SparseActivations, SparseInputLinear, nn};
use rayon::prelude::*;
use std::time::Duration;

const BY_THRESHOLD: &str = "half the inputs, by threshold";
const BY_TOP_K: &str = "half the inputs, by top-k";
/// The cases take turns this often, since a shared machine's speed drifts.
const ROUNDS: usize = 7;

/// One recipe's copies for one shape, and the dense weight that they stand for.
struct Case {
    layers: Vec<nn::Linear>,
    dense: Linear,
}

impl Case {
    fn new(weight: &Tensor, kind: &str, values: Precision, x: &Tensor) -> Result<Self> {
        let linear = Linear::new(weight.clone(), None);
        let exact = match kind {
            BY_THRESHOLD => SparseInputLinear::calibrated(&linear, x, 0.5)?,
            BY_TOP_K => SparseInputLinear::keep_ratio(&linear, 0.5)?,
            pattern => {
                let layers = sparse_copies(weight, &pattern.parse()?, values)?;
                let dense = Linear::new(layers[0].weight().to_dense()?, None);
                return Ok(Self { layers: layers.into_iter().map(Into::into).collect(), dense });
            }
        };
        let first = exact.quantize(values)?;
        // Only the weights that are read count towards filling the cache.
        let layers = (0..copies_for(first.size_in_bytes() / 2))
            .map(|_| Ok(copy_of_skipping(&first)?.into()));
        Ok(Self {
            layers: layers.collect::<Result<_>>()?,
            dense: Linear::new(first.to_dense()?, None),
        })
    }

    fn check(&self, x: &Tensor, values: Precision) -> Result<()> {
        let kept = match self.layers[0].as_sparse_input().map(SparseInputLinear::threshold) {
            Some(Some(threshold)) => (x.abs()?.gt(threshold)?.to_dtype(x.dtype())? * x)?,
            Some(None) => SparseActivations::keep_ratio(x, 0.5)?.to_dense()?,
            None => x.clone(),
        };
        check_values(&self.layers[0].forward(x)?, &self.dense.forward(&kept)?, values)
    }
}

fn seconds(layers: &[impl Module], x: &Tensor) -> Result<f64> {
    // Where arithmetic binds, a few copies are as cold as all.
    let copies = if x.dim(0)? > 128 { 2 } else { layers.len() };
    let effort = Duration::from_millis(if x.device().is_cpu() { 30 } else { 2 });
    Ok(Timer { device: x.device(), copies, effort }.replayed(|copy| layers[copy].forward(x))?)
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

pub fn print(options: &Options, device: &Device) -> Result<()> {
    let mut kinds = vec!["0", "2:4", "0.5", BY_THRESHOLD, BY_TOP_K];
    if device.is_cpu() {
        kinds.splice(
            2..2,
            [
                "8:16",
                "4:16",
                "block:16x4:0.5",
                "block:16x4:0.75",
                "block:32x64:0.5",
                "block:32x64:0.75",
            ],
        );
    }
    let recipes: Vec<_> = [Precision::Int8, Precision::Int4]
        .into_iter()
        .flat_map(|values| kinds.iter().map(move |&kind| (kind, values)))
        .collect();
    let (batches, dtype) = (batches(options, device), input_dtype(options, device));
    // For each recipe and batch, and each shape: over Linear, over dense int8, over its own dense, and its rate.
    let mut cells = vec![vec![[const { Vec::new() }; 4]; batches.len()]; recipes.len()];
    for (outputs, inputs) in shapes(options, device) {
        let (weight, all) =
            (normal((outputs, inputs), dtype, device)?, normal((4096, inputs), dtype, device)?);
        let (dense, first) = (dense_copies(&weight)?, all.narrow(0, 0, 1)?);
        // Each thread has a stream of its own.
        device.synchronize()?;
        let cases = recipes
            .par_iter()
            .map(|&(kind, values)| Case::new(&weight, kind, values, &first))
            .collect::<Result<Vec<_>>>()?;
        for (at, &batch) in batches.iter().enumerate() {
            let (x, mut rounds) = (all.narrow(0, 0, batch)?, Vec::new());
            cases.iter().zip(&recipes).try_for_each(|(case, recipe)| case.check(&x, recipe.1))?;
            for _ in 0..ROUNDS {
                let limit = if device.is_cpu() && batch == 1 { bandwidth()? } else { 0.0 };
                let ours = cases
                    .iter()
                    .map(|case| seconds(&case.layers, &x))
                    .collect::<Result<Vec<_>>>()?;
                rounds.push((seconds(&dense, &x)?, ours, limit));
            }
            for (index, (case, cells)) in cases.iter().zip(&mut cells).enumerate() {
                let figures = |(theirs, ours, limit): &(f64, Vec<f64>, f64)| {
                    let work = match *limit > 0.0 {
                        true => 100.0 * case.layers[0].size_in_bytes() as f64 / limit,
                        false => (batch * outputs * inputs) as f64 / 1e9,
                    };
                    [*theirs, ours[0], ours[index - index % kinds.len()], work]
                        .map(|figure| figure / ours[index])
                };
                for (which, cell) in cells[at].iter_mut().enumerate() {
                    cell.push(median(rounds.iter().map(|round| figures(round)[which]).collect()));
                }
            }
        }
    }
    let titles = [
        format!("Speed-up over Linear in {}", dtype.as_str()),
        "Over our dense int8".into(),
        "Over our dense layer of the same precision".into(),
        "Dense-equivalent GMAC/s; at batch 1 on the CPU, the packed bytes a second in % of reading alone".into(),
    ];
    for (which, title) in titles.iter().enumerate() {
        print_header(title, "batch", &batches);
        for ((kind, values), cells) in recipes.iter().zip(&cells) {
            let texts: Vec<_> =
                cells.iter().map(|cell| format!("{:.2}", geometric_mean(&cell[which]))).collect();
            println!("| {values}, {kind} | {} |", texts.join(" | "));
        }
    }
    Ok(())
}
