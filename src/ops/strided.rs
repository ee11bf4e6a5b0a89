//! Dense f32 products on the CPU with AVX-512, which Candle's own do not use.

use super::fused::lent::{have_kernels, lend};
use super::storage::with_floats;
use super::transpose::row_major;
use crate::cpu::{InstructionSet, Stack, multiply_dense, multiply_stacks};
use candle_core::{D, DType, Device, Result, Tensor};

/// With fewer rows or a shorter sum, the copying of the right matrix outweighs the gain.
const LEAST_SIZE: usize = 16;

/// The matrices in the last two dimensions.
fn stack<'a>(tensor: &Tensor, values: &'a [f32]) -> Stack<'a> {
    let (outer, mut starts) = (tensor.rank() - 2, vec![0]);
    for (&size, &stride) in tensor.dims().iter().zip(tensor.stride()).take(outer) {
        starts = starts
            .iter()
            .flat_map(|start| (0..size).map(move |index| start + index * stride))
            .collect();
    }
    Stack { values, starts, strides: [tensor.stride()[outer], tensor.stride()[outer + 1]] }
}

/// `left × right + bias`, of two matrices or of each pair in two stacks, where that is faster than Candle's product. There is
/// none either for operands that do not fit, or that want a gradient.
pub fn matmul(left: &Tensor, right: &Tensor, bias: Option<&Tensor>) -> Result<Option<Tensor>> {
    let ([batch @ .., rows, depth], [others @ .., inner, cols]) = (left.dims(), right.dims())
    else {
        return Ok(None);
    };
    let fits = (batch, depth) == (others, inner) && bias.is_none_or(|bias| bias.dims() == [*cols]);
    let is_ours = left.device().is_cpu()
        && left.dtype() == DType::F32
        && have_kernels(left, [right].into_iter().chain(bias));
    let gains = InstructionSet::current().has_wide_floats() && !candle_core::utils::has_mkl();
    if !fits || !is_ours || !gains || *rows.min(depth).min(cols) < LEAST_SIZE {
        return Ok(None);
    }
    let is_along = |tensor: &Tensor, back: usize| tensor.stride()[tensor.rank() - back] == 1;
    let left = if is_along(left, 1) { left.clone() } else { row_major(left)? };
    let right =
        if is_along(right, 1) || is_along(right, 2) { right.clone() } else { row_major(right)? };
    let (first, second) = (lend(&left), lend(&right));
    let (stacks, sizes) =
        ([stack(&left, first.slice()?), stack(&right, second.slice()?)], [*rows, *depth, *cols]);
    let multiply = |bias: Option<&[f32]>| Ok(multiply_stacks(&stacks[0], &stacks[1], sizes, bias)?);
    let y =
        bias.map_or_else(|| multiply(None), |bias| with_floats(bias, |bias| multiply(Some(bias))))?;
    Tensor::from_vec(y, [batch, &[*rows, *cols]].concat(), &Device::Cpu).map(Some)
}

/// Candle counts the cores anew for each product, which takes longer than a small layer does on a few tokens.
fn for_few_tokens(layer: &candle_nn::Linear, x: &Tensor) -> Result<Option<Tensor>> {
    const MOST_TOKENS: usize = 4;
    let ((tokens, cols), weight) = (x.dims2()?, layer.weight());
    let is_ours = x.device().is_cpu() && x.dtype() == DType::F32 && have_kernels(x, [weight]);
    if !is_ours || tokens > MOST_TOKENS || weight.dim(1)? != cols || !weight.is_contiguous() {
        return Ok(None);
    }
    let y =
        with_floats(weight, |weights| with_floats(x, |x| Ok(multiply_dense(weights, x, cols))))?;
    let y = Tensor::from_vec(y, (tokens, weight.dim(0)?), &Device::Cpu)?;
    layer.bias().map_or(Ok(y.clone()), |bias| y.broadcast_add(bias)).map(Some)
}

/// What `candle_nn::Linear` gives.
pub fn linear(layer: &candle_nn::Linear, x: &Tensor) -> Result<Tensor> {
    if x.rank() < 2
        || x.elem_count() == 0
        || layer.weight().rank() != 2
        || layer.bias().is_some_and(|bias| bias.rank() > 1)
    {
        return x.apply(layer);
    }
    // For a batch of transposed inputs, Candle's own product on the CPU is wrong.
    let rows = match x.track_op() {
        _ if x.rank() == 2 => x.clone(),
        true => x.flatten_to(D::Minus2)?,
        false => row_major(x)?.flatten_to(D::Minus2)?,
    };
    let y = match for_few_tokens(layer, &rows)? {
        Some(y) => y,
        None => matmul(&rows, &layer.weight().t()?, layer.bias())?
            .map_or_else(|| rows.apply(layer), Ok)?,
    };
    y.reshape([&x.dims()[..x.rank() - 1], &[y.dim(1)?]].concat())
}
