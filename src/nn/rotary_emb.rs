//! As `candle_nn::rotary_emb`, whose fused rotations here pass gradients on.

pub use candle_nn::rotary_emb::*;

use crate::error::ensure;
use crate::ops::derived::{Backward, derived};
use candle_core::{Result, Tensor};

/// As `candle_nn::rotary_emb::rope`. A backward pass fails if the cosines or the sines train: take [`rope_slow`] then.
pub fn rope(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    with_gradient(candle_nn::rotary_emb::rope, [xs, cos, sin])
}

/// As [`rope`], for pairs that are neighbours.
pub fn rope_i(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    with_gradient(candle_nn::rotary_emb::rope_i, [xs, cos, sin])
}

/// As [`rope`], for `[batch, tokens, heads, size]`.
pub fn rope_thd(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    with_gradient(candle_nn::rotary_emb::rope_thd, [xs, cos, sin])
}

fn with_gradient(
    rotate: fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>,
    all @ [xs, cos, sin]: [&Tensor; 3],
) -> Result<Tensor> {
    let y = rotate(xs, cos, sin)?;
    if xs.device().is_metal() || xs.elem_count() == 0 {
        return Ok(y);
    }
    derived(y, all, move |Backward { inputs: [_, cos, sin], wanted, gradient, .. }| {
        ensure!(
            !wanted[1] && !wanted[2],
            "the cosines or sines of a fused rotation train: expected `rope_slow` or `rope_i_slow`"
        );
        Ok([Some(rotate(&gradient, &cos, &sin.neg()?)?), None, None])
    })
}
