//! Gradients against dense autograd.

use crate::support::*;
use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_sparse::{SparseLinear, SparseMatrix};

on_every_device!(gradients_reach_the_input_and_the_bias, gradients_reach_a_dense_operand);

/// The gradients of a fixed random mix of `y`'s elements.
pub fn gradients_of(y: &Tensor, variables: &[&Tensor]) -> Result<Vec<Tensor>> {
    let mix =
        random(&mut seeded(99), y.dims(), 1.0, DType::BF16, y.device())?.to_dtype(y.dtype())?;
    let gradients = (y * mix)?.sum_all()?.backward()?;
    Ok(variables
        .iter()
        .map(|variable| gradients.get(variable).expect("no gradient").clone())
        .collect())
}

pub fn exact_variable(tensor: &Tensor) -> Result<Var> {
    Var::from_tensor(&exact(tensor)?)
}

fn gradients_reach_the_input_and_the_bias(device: &Device) -> Result<()> {
    let rng = &mut seeded(1);
    for (pattern, dtype) in
        PATTERNS.into_iter().flat_map(|pattern| DTYPES.map(|dtype| (pattern, dtype)))
    {
        let weight =
            SparseMatrix::random((130, 200), &pattern.parse()?, -1.0..1.0, 2, dtype, device)?;
        let x = Var::from_tensor(&random(rng, &[2, 200, 3], 1.0, dtype, device)?)?;
        let bias = Var::from_tensor(&random(rng, &[130], 1.0, dtype, device)?)?;
        let (exact_x, exact_bias) = (exact_variable(&x)?, exact_variable(&bias)?);
        let dense = candle_nn::Linear::new(
            exact(&weight.to_dense()?)?,
            Some(exact_bias.as_tensor().clone()),
        );
        let expected =
            gradients_of(&dense.forward(&exact_x.t()?.contiguous()?)?, &[&exact_x, &exact_bias])?;

        let layer = SparseLinear::new(weight.clone(), Some(bias.as_tensor().clone()))?;
        for (got, expected) in
            gradients_of(&layer.forward(&x.t()?)?, &[&x, &bias])?.iter().zip(&expected)
        {
            assert_close(got, expected, (pattern, dtype));
        }
        let fused = SparseLinear::new(weight, Some(bias.detach()))?;
        assert_close(
            &gradients_of(&fused.forward(&x.t()?)?, &[&x])?[0],
            &expected[0],
            (pattern, dtype),
        );
    }
    Ok(())
}

fn gradients_reach_a_dense_operand(device: &Device) -> Result<()> {
    for pattern in PATTERNS {
        let matrix =
            SparseMatrix::random((130, 200), &pattern.parse()?, -1.0..1.0, 3, DType::F32, device)?;
        let x = Var::from_tensor(&random(&mut seeded(4), &[200, 7], 1.0, DType::F32, device)?)?;
        let (exact_x, bytes) = (exact_variable(&x)?, matrix.size_in_bytes());
        let expected = gradients_of(&exact(&matrix.to_dense()?)?.matmul(&exact_x)?, &[&exact_x])?;
        let y = matrix.matmul(&x)?;
        assert_eq!(matrix.size_in_bytes(), bytes, "the transpose waits for the backward pass");
        assert_close(&gradients_of(&y, &[&x])?[0], &expected[0], pattern);
    }
    Ok(())
}
