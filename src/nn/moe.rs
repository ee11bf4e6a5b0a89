//! As `candle_nn::moe`, with a [`moe_gemm`] that runs on the CPU too.

pub use candle_nn::moe::*;

use crate::error::ensure;
use crate::ops::routes::Routes;
use candle_core::{Result, Tensor};

/// Multiplies each of a token's `topk` choices by its expert's matrix, as `candle_nn::moe::moe_gemm` does on CUDA.
///
/// # Shapes
/// `weights` is `[experts, outputs, inputs]`, and the result `[tokens × topk, outputs]`. `input` has a row for each
/// token or, with `topk_weights` to scale the result by, for each choice. `sorted_token_ids` numbers the choices, and
/// `experts_ids` has the expert of each beside it.
///
/// # Errors
/// If the shapes disagree, an expert does not exist, or a choice is not listed once.
pub fn moe_gemm(
    input: &Tensor,
    weights: &Tensor,
    topk_weights: &Option<Tensor>,
    sorted_token_ids: &Tensor,
    experts_ids: &Tensor,
    topk: usize,
    is_prefill: bool,
) -> Result<Tensor> {
    if input.device().is_cuda() {
        let (pairs, experts) = (sorted_token_ids, experts_ids);
        return candle_nn::moe::moe_gemm(
            input,
            weights,
            topk_weights,
            pairs,
            experts,
            topk,
            is_prefill,
        );
    }
    let ((rows, inputs), (count, outputs, expected)) = (input.dims2()?, weights.dims3()?);
    ensure!(inputs == expected, "an input of shape {:?}: expected [.., {expected}]", input.dims());
    let choices = if topk_weights.is_some() { 1 } else { topk };
    let listed = |ids: &Tensor| ids.flatten_all()?.to_vec1::<u32>();
    let mut pairs = Vec::from_iter(listed(sorted_token_ids)?.into_iter().zip(listed(experts_ids)?));
    pairs.sort_unstable();
    let all = rows.saturating_mul(choices);
    ensure!(
        [sorted_token_ids, experts_ids].iter().all(|ids| ids.elem_count() == all)
            && pairs.iter().zip(0..).all(|(pair, number)| pair.0 == number),
        "ids of {} choices: expected each of the {all} once",
        sorted_token_ids.elem_count()
    );
    if all == 0 {
        return Tensor::zeros((0, outputs), input.dtype(), input.device());
    }
    let experts = Vec::from_iter(pairs.iter().map(|pair| pair.1));
    let (routes, input) = (Routes::new(&experts, choices, count)?, input.contiguous()?);
    let product = |(expert, pairs): &(usize, Vec<u32>)| {
        let layer = super::Linear::from(candle_nn::Linear::new(weights.get(*expert)?, None));
        routes.tokens_of(&input, pairs)?.apply(&layer)
    };
    let y = routes.in_order(&routes.groups.iter().map(product).collect::<Result<Vec<_>>>()?)?;
    match topk_weights {
        Some(factors) => y.broadcast_mul(&factors.to_dtype(y.dtype())?.reshape((all, 1))?),
        None => Ok(y),
    }
}
