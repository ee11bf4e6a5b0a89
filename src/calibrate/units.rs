//! Chooses which units of a layer's inputs stay: single channels, or heads of several.
//!
//! A unit's cost is the error that it leaves in the layer's outputs once the other weights have made up for it, as in
//! the optimal brain surgeon. The cheapest go a few at a time, since each removal changes the others' costs.

use crate::fit::{Dense, gram, inverse_root};
use crate::ops::dense::product;
use candle_core::{Device, Result, Tensor};

const ROUNDS: usize = 8;
/// Holds the weights near their values in directions that the samples hardly show.
const RIDGE: f64 = 0.01;

/// The places of some units of a size.
pub fn places_of(units: &[usize], size: usize, device: &Device) -> Result<Tensor> {
    Tensor::from_iter(
        units.iter().flat_map(|unit| unit * size..(unit + 1) * size).map(|at| at as u32),
        device,
    )
}

/// The `kept` of a weight's `count` units of inputs, in rising order, and its weights for them that best give its outputs.
///
/// # Shapes
/// `weight` is `[outputs, inputs]` in f32, and `products` the `[inputs, inputs]` of its samples.
pub fn best_units(
    weight: &Tensor,
    products: &Tensor,
    count: usize,
    kept: usize,
) -> Result<(Vec<usize>, Tensor)> {
    let (size, squares) = (weight.dim(1)? / count, Dense::diagonal(products)?);
    // Inputs are scaled to a norm of one, but for those that are next to nothing.
    let norms =
        squares.broadcast_add(&(squares.mean_all()? * 1e-6)?)?.affine(1.0, 1e-30)?.sqrt()?;
    let products = products.broadcast_div(&norms)?.broadcast_div(&norms.t()?)?;
    let wanted = product(&weight.broadcast_mul(&norms)?, &products.damped(RIDGE)?)?;
    let mut units = Vec::from_iter(0..count);
    loop {
        let places = places_of(&units, size, weight.device())?;
        let own = products.index_select(&places, 0)?.index_select(&places, 1)?;
        let inverse = gram(&inverse_root(&own, RIDGE)?)?;
        let fitted = product(&wanted.index_select(&places, 1)?, &inverse)?;
        if units.len() == kept {
            return Ok((units, (fitted.broadcast_div(&norms.index_select(&places, 1)?))?));
        }
        let cost = |at: usize| {
            let block =
                inverse.narrow(0, at * size, size)?.narrow(1, at * size, size)?.contiguous()?;
            let columns = fitted.narrow(1, at * size, size)?.contiguous()?;
            product(&columns, &inverse_root(&block, 1e-9)?.t()?)?
                .sqr()?
                .sum_all()?
                .to_scalar::<f32>()
        };
        let costs = match size {
            1 => (fitted.sqr()?.sum_keepdim(0)? / Dense::diagonal(&inverse)?)?.listed()?,
            _ => (0..units.len()).map(cost).collect::<Result<_>>()?,
        };
        let mut order = Vec::from_iter(units.iter().copied().zip(costs));
        order.sort_by(|a, b| b.1.total_cmp(&a.1));
        order.truncate(units.len().saturating_sub((count - kept).div_ceil(ROUNDS)).max(kept));
        units = order.into_iter().map(|unit| unit.0).collect();
        units.sort_unstable();
    }
}
