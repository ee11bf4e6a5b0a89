//! The side that has our layers.

use crate::OUTPUT;
use anyhow::{Result, ensure};
use candle_core::{DType, Tensor, safetensors};
use candle_sparse::calibrate::Method;
use candle_sparse::io::Checkpoint;
use candle_sparse::{Pattern, pruned, tracked};
use std::path::PathBuf;
use stock::{CPU, Load, Weights, builder, distance, random_weights};

/// With more weights, refit takes too long for a test.
const MOST_FITTED_BYTES: usize = 4 << 20;

/// The larger two of every four neighbouring input channels, written apart from the library.
fn two_of_four(weight: &Tensor) -> Result<Tensor> {
    let last = weight.transpose(1, weight.rank() - 1)?;
    let mut values = last.flatten_all()?.to_vec1::<f32>()?;
    for four in values.chunks_mut(4) {
        // Of two equal ones, the first stays.
        let mut order = [3, 2, 1, 0];
        order.sort_by(|&a, &b| four[a].abs().total_cmp(&four[b].abs()));
        order[..2].iter().for_each(|&at| four[at] = 0.0);
    }
    Ok(Tensor::from_vec(values, last.shape(), CPU)?
        .transpose(1, weight.rank() - 1)?
        .contiguous()?)
}

fn write(mut weights: Weights, output: Tensor, file: &PathBuf) -> Result<()> {
    weights.insert(OUTPUT.into(), output);
    Ok(safetensors::save(&weights, file)?)
}

pub fn check(load: Load, [dense_file, masked_file]: [PathBuf; 2]) -> Result<String> {
    let (weights, pattern) = (random_weights(load)?, Pattern::n_of_m(2, 4)?);
    let dense = load(builder(&weights))?()?;
    write(weights.clone(), dense.clone(), &dense_file)?;

    let (vb, layers) = tracked(builder(&weights));
    let mut run = load(vb)?;
    ensure!(distance(&run()?, &dense)? < 1e-5, "tracking changed the output");
    // A masked table would change the embedding too. A router's near ties would hide what is being compared.
    let untracked = layers.untracked();
    let is_chosen = |name: &String| {
        let tensor = format!("{name}.weight");
        weights[&tensor].dims()[1].is_multiple_of(4)
            && !name.ends_with(".gate")
            && untracked.iter().all(|own| own.0 != tensor)
    };
    let (chosen, mut masked) =
        (Vec::from_iter(layers.names().into_iter().filter(is_chosen)), weights.clone());
    for tensor in chosen.iter().map(|name| format!("{name}.weight")) {
        masked.insert(tensor.clone(), two_of_four(&weights[&tensor])?);
    }
    let names = chosen.clone();
    let output = load(pruned(builder(&weights), move |name| {
        names.iter().any(|own| own == name).then_some(pattern)
    }))?()?;
    let by_magnitude = distance(&output, &dense)?;
    ensure!(
        chosen.len() >= 4 && by_magnitude > 1e-3,
        "{} layers moved the output by {by_magnitude}",
        chosen.len()
    );
    write(masked, output, &masked_file)?;

    let (bytes, folder) = (layers.size_in_bytes(), dense_file.with_extension("saved"));
    let method = if bytes <= MOST_FITTED_BYTES { Method::Refit } else { Method::Magnitude };
    layers.prune(
        |name| chosen.iter().any(|own| own == name).then_some(pattern),
        method,
        &mut run,
    )?;
    let in_place = distance(&run()?, &dense)?;
    ensure!(
        method == Method::Magnitude || in_place < by_magnitude,
        "refit moved the output by {in_place}, and magnitude by {by_magnitude}"
    );
    // The other layers too, tied heads among them.
    layers.compress(
        |_| Some((Pattern::unstructured(0.0).ok()?, candle_sparse::Precision::Int8)),
        Method::Magnitude,
        &mut run,
    )?;
    ensure!(layers.size_in_bytes() < bytes / 2, "{layers}");
    layers.save(&folder)?;
    let again = load(Checkpoint::open(folder)?.var_builder(DType::F32, CPU))?()?;
    ensure!(distance(&again, &run()?)? == 0.0, "the saved model gives another output");
    Ok(format!(
        "{:3} layers at 2:4 move the output by {by_magnitude:.3}, and by {method} in place {in_place:.3}",
        chosen.len()
    ))
}
