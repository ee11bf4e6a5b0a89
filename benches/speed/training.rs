//! One step of training, beside Candle's dense `Linear`: the product, the gradients of its input and its weights,
//! and AdamW or plain descent.

use crate::Options;
use crate::support::*;
use anyhow::Result;
use candle_core::{Device, Module, Tensor, Var};
use candle_nn::{AdamW, Linear, Optimizer, SGD};
use candle_sparse::{SparseLinear, TrainableSparseLinear};
use std::cell::RefCell;

const SIDE: usize = 4096;
const BATCH: usize = 512;

fn seconds<O: Optimizer>(layer: &dyn Module, optimiser: O, x: &Tensor) -> Result<f64> {
    let optimiser = RefCell::new(optimiser);
    let step = |_| {
        let loss = layer.forward(x)?.sqr()?.sum(1)?.mean_all()?;
        optimiser.borrow_mut().backward_step(&loss).map(|()| loss)
    };
    Ok(timer(x.device(), if x.device().is_cpu() { 1 } else { 10 }).eager(step)?)
}

fn with_both(layer: &dyn Module, vars: Vec<Var>, x: &Tensor) -> Result<[f64; 2]> {
    Ok([
        seconds(layer, AdamW::new_lr(vars.clone(), 1e-9)?, x)?,
        seconds(layer, SGD::new(vars, 1e-9)?, x)?,
    ])
}

pub fn print(options: &Options, device: &Device) -> Result<()> {
    let dtype = input_dtype(options, device);
    let (weight, x) = (
        Var::from_tensor(&normal((SIDE, SIDE), dtype, device)?)?,
        Var::from_tensor(&normal((BATCH, SIDE), dtype, device)?)?,
    );
    let dense = Linear::new(weight.as_tensor().clone(), None);
    print_header(
        "A step of training over Candle's Linear (ms: ours, theirs)",
        "pattern",
        ["AdamW", "SGD"],
    );
    for pattern in patterns(options, device)? {
        let frozen = SparseLinear::prune(&dense, &pattern)?;
        let layer = TrainableSparseLinear::new(&frozen)?;
        check(&layer.forward(&x)?.detach(), &frozen.forward(&x.detach())?)?;
        let (theirs, ours) =
            (with_both(&dense, vec![weight.clone()], &x)?, with_both(&layer, layer.vars(), &x)?);
        let cells = [0, 1].map(|at| {
            format!("{:.2} ({:.2}, {:.2})", theirs[at] / ours[at], 1e3 * ours[at], 1e3 * theirs[at])
        });
        println!("| {pattern} | {} |", cells.join(" | "));
    }
    Ok(())
}
