//! Times every CUDA plan: what the rules in `src/cuda/table.rs` and the constants in `cost.rs` come from.

use crate::Options;
use crate::support::*;
use anyhow::{Context, Result};
use candle_core::{Device, Module, Tensor};
use candle_nn::Linear;
use candle_sparse::tuning::{Timer, copies_for, copy_of_skipping, matrix_of, plans};
use candle_sparse::{Pattern, SparseInputLinear, SparseMatrix, nn};
use std::time::Duration;

/// With the weights of the first.
fn copies(
    options: &Options,
    weight: &Tensor,
    pattern: &Pattern,
) -> Result<(Vec<nn::Linear>, SparseMatrix)> {
    if !options.by_input {
        let layers = sparse_copies(weight, pattern, options.values)?;
        let matrix = layers[0].weight().clone();
        return Ok((layers.into_iter().map(Into::into).collect(), matrix));
    }
    let first = SparseInputLinear::above(&Linear::new(weight.clone(), None), 0.0)?
        .quantize(options.values)?;
    let layers =
        (0..copies_for(first.size_in_bytes())).map(|_| Ok(copy_of_skipping(&first)?.into()));
    Ok((
        layers.collect::<Result<_>>()?,
        matrix_of(&first).context("--by-input needs --values")?.clone(),
    ))
}

pub fn print(options: &Options, device: &Device) -> Result<()> {
    let dtype = input_dtype(options, device);
    println!("pattern,outputs,inputs,batch,dense us,sparse us,plan");
    for (outputs, inputs) in shapes(options, device) {
        let weight = normal((outputs, inputs), dtype, device)?;
        let dense = dense_copies(&weight)?;
        for pattern in patterns(options, device)? {
            let (sparse, matrix) = copies(options, &weight, &pattern)?;
            let masked = Linear::new(matrix.to_dense()?, None);
            let timer = Timer { device, copies: sparse.len(), effort: Duration::ZERO };
            for batch in batches(options, device) {
                let x = normal((batch, inputs), dtype, device)?;
                let (expected, theirs) = (
                    masked.forward(&x)?,
                    1e6 * Timer { copies: dense.len(), ..timer }
                        .replayed(|copy| dense[copy].forward(&x))?,
                );
                let chosen = 1e6 * timer.replayed(|copy| sparse[copy].forward(&x))?;
                println!(
                    "{pattern},{outputs},{inputs},{batch},{theirs:.2},{chosen:.2},the table's"
                );
                let mut all = plans(&matrix, batch)?;
                all.retain(|plan| {
                    options.plans.is_empty()
                        || options.plans.iter().any(|name| format!("{plan:?}").contains(name))
                });
                for plan in all.into_iter().take(options.most_plans.unwrap_or(usize::MAX)) {
                    let y = plan.scope(|| sparse[0].forward(&x))?;
                    check_values(&y, &expected, options.values)
                        .with_context(|| format!("{pattern}, batch {batch}, {plan:?}"))?;
                    let ours =
                        1e6 * plan.scope(|| timer.replayed(|copy| sparse[copy].forward(&x)))?;
                    println!(
                        "{pattern},{outputs},{inputs},{batch},{theirs:.2},{ours:.2},\"{plan:?}\""
                    );
                }
            }
        }
    }
    Ok(())
}
