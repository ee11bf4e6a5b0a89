//! One layer of a mixture of experts, with its routing given. `benches/peers/experts_gpu.py` times PyTorch's.

use crate::Options;
use crate::support::*;
use anyhow::Result;
use candle_core::{DType, Device, Tensor, Var};
use candle_sparse::nn::{Activation, Experts, VarBuilder, experts, ops::softmax_last_dim};
use candle_sparse::{Pattern, Precision, pruned, quantized};
use std::collections::HashMap;
use std::time::Duration;

/// The experts, the choices of a token, the hidden size and each expert's neurons.
const LAYERS: [(&str, [usize; 4]); 3] = [
    ("Granite 1B", [32, 8, 1024, 512]),
    ("Qwen3-30B-A3B", [128, 8, 2048, 768]),
    ("Mixtral-8x7B", [8, 2, 4096, 14336]),
];
/// Routes take turns, so that the experts of few tokens do not stay in a cache.
const ROUTES: usize = 16;

fn routed(
    tokens: usize,
    [count, choices, hidden, _]: [usize; 4],
    dtype: DType,
    device: &Device,
) -> Result<[Tensor; 3]> {
    let (logits, order) = normal((tokens, count), DType::F32, device)?.sort_last_dim(false)?;
    let first = |all: Tensor| all.narrow(1, 0, choices)?.force_contiguous();
    Ok([
        normal((tokens, hidden), dtype, device)?,
        first(order)?,
        softmax_last_dim(&first(logits)?)?,
    ])
}

fn microseconds(layer: &Experts, routes: &[[Tensor; 3]]) -> Result<f64> {
    // An input that takes a gradient goes through each expert's own layers.
    let [x, chosen, weights] = &routes[0];
    let expected = layer.forward(Var::from_tensor(x)?.as_tensor(), chosen, weights)?.detach();
    check_values(&layer.forward(x, chosen, weights)?, &expected, Precision::Fp8)?;
    let mut timer = timer(x.device(), routes.len());
    if reaches_power_limit(x) {
        timer.effort = Duration::from_millis(200);
    }
    Ok(1e6
        * timer
            .replayed(|copy| layer.forward(&routes[copy][0], &routes[copy][1], &routes[copy][2]))?)
}

pub fn print(options: &Options, device: &Device) -> Result<()> {
    let usual: &[usize] = if device.is_cpu() { &[1, 16, 256] } else { &[1, 16, 256, 4096] };
    let batches = if options.batches.is_empty() { usual } else { &options.batches };
    let dtype = input_dtype(options, device);
    for (name, sizes) in &LAYERS[..if device.is_cpu() { 1 } else { LAYERS.len() }] {
        let ([count, _, hidden, width], mut tensors) = (*sizes, HashMap::new());
        for index in 0..count {
            for (part, dims) in
                [("gate", (width, hidden)), ("up", (width, hidden)), ("down", (hidden, width))]
            {
                let weight = (normal(dims, dtype, device)? / (dims.1 as f64).sqrt())?;
                tensors.insert(format!("{index}.{part}_proj.weight"), weight);
            }
        }
        let load = |pattern: Option<Pattern>, values: Precision| {
            let vb = VarBuilder::from_tensors(tensors.clone(), dtype, device);
            experts(
                count,
                hidden,
                width,
                Activation::Silu,
                quantized(pruned(vb, |_| pattern), |_| Some(values)),
            )
        };
        let of_batch =
            |&tokens: &usize| (0..ROUTES).map(|_| routed(tokens, *sizes, dtype, device)).collect();
        let routes = batches.iter().map(of_batch).collect::<Result<Vec<Vec<_>>>>()?;
        let row = |label: &str, layer: &Experts| {
            let times = routes.iter().map(|own| Ok(format!("{:.1}", microseconds(layer, own)?)));
            println!("| {label} | {} |", times.collect::<Result<Vec<_>>>()?.join(" | "));
            anyhow::Ok(())
        };
        print_header(&format!("{name}: microseconds a layer"), "Tokens", batches);
        row("exact", &load(None, Precision::Exact)?)?;
        row("2:4, exact", &load(Some("2:4".parse()?), Precision::Exact)?)?;
        let values =
            if options.values == Precision::Exact { Precision::Int4 } else { options.values };
        let (rounded, [x, chosen, weights]) =
            (load(None, values)?, routed(512, *sizes, dtype, device)?);
        row(&values.to_string(), &rounded)?;
        row(
            &format!("{values}, skipping half"),
            &rounded.skip_neurons(0.5, &x, &chosen, &weights)?,
        )?;
    }
    Ok(())
}
