//! Every layout and kernel against the dense reference.

use crate::support::*;
use candle_core::{DType, Device, Module, Result, Tensor};
use candle_sparse::{SparseLinear, SparseMatrix};
use rand::Rng;

on_every_device!(
    long_sums_of_one_sign_keep_the_stated_bound,
    seeded_products,
    every_layout_at_every_batch_size,
    each_two_four_placement_in_each_position,
    uneven_and_empty_rows,
    long_gaps_between_columns,
    bad_inputs_stay_in_their_token,
    f32_keeps_all_its_bits,
);

fn seeded_products(device: &Device) -> Result<()> {
    for seed in 0..256 {
        let rng = &mut seeded(seed);
        let [m, n, k] = [(); 3].map(|()| rng.random_range(1..=256));
        let density = match seed {
            0..3 => 0.0,
            3..6 => 1.0,
            _ => rng.random::<f64>().powi(1 + seed as i32 % 2),
        };
        let dtype = DTYPES[seed as usize % 3];
        let weight = random(rng, &[m, k], density, dtype, device)?;
        let x = random(rng, &[n, k], 1.0, dtype, device)?;
        let bias = random(rng, &[m], 1.0, dtype, device)?;
        let (with_bias, without) =
            (reference(&x, &weight, Some(&bias))?, reference(&x, &weight, None)?);
        let operands = [weight, x.t()?.contiguous()?, x, bias];
        let views = operands.iter().map(inside_wider_buffer).collect::<Result<Vec<_>>>()?;
        for operands in [&operands[..], &views] {
            let [weight, columns, x, bias] = operands else { unreachable!() };
            let case = (seed, m, n, k, density, dtype);
            let matrix = SparseMatrix::from_dense(weight)?;
            assert_same(&matrix.to_dense()?, weight, case);
            assert_close(&matrix.matmul(columns)?, &without.t()?, case);
            assert_close(
                &SparseLinear::new(matrix, Some(bias.clone()))?.forward(x)?,
                &with_bias,
                case,
            );
        }
    }
    Ok(())
}

fn every_layout_at_every_batch_size(device: &Device) -> Result<()> {
    let rng = &mut seeded(1);
    for (pattern, dtype) in
        PATTERNS.into_iter().flat_map(|pattern| DTYPES.map(|dtype| (pattern, dtype)))
    {
        let (outputs, inputs) = if dtype == DType::BF16 { (208, 1152) } else { (203, 1093) };
        let dense = random(rng, &[outputs, inputs], 1.0, dtype, device)?;
        let bias = random(rng, &[outputs], 1.0, dtype, device)?;
        let layer = SparseLinear::new(SparseMatrix::prune(&dense, &pattern.parse()?)?, Some(bias))?;
        let all = random(rng, &[530, inputs], 1.0, dtype, device)?;
        let expected = reference(&all, &layer.weight().to_dense()?, layer.bias())?;
        for tokens in [1, 2, 3, 4, 5, 8, 9, 12, 16, 17, 33, 48, 65, 129, 529] {
            let x = all.narrow(0, 1, tokens)?;
            let y = layer.forward(&x)?;
            assert_close(&y, &expected.narrow(0, 1, tokens)?, (pattern, dtype, tokens));
            assert_same(&layer.forward(&x)?, &y, (pattern, dtype, tokens));
        }
    }
    Ok(())
}

/// Whole numbers, so that every sum is exact and the identity reads each weight back.
fn each_two_four_placement_in_each_position(device: &Device) -> Result<()> {
    const GROUPS: [u8; 11] = [0b0011, 0b0101, 0b1001, 0b0110, 0b1010, 0b1100, 1, 2, 4, 8, 0];
    let (rows, cols) = (64, 128);
    for (shift, dtype) in (0..GROUPS.len()).flat_map(|shift| DTYPES.map(|dtype| (shift, dtype))) {
        let weight = |at: usize| {
            let (row, column) = (at / cols, at % cols);
            // Full groups outside the first tile keep the matrix dense enough to be held as 2:4.
            let kinds = if row < 16 && column < 64 { GROUPS.len() } else { 6 };
            let group = GROUPS[(row * 7 + column / 4 + shift) % kinds];
            f32::from(group >> (column % 4) & 1) * (1 + at % 251) as f32
        };
        let dense = Tensor::from_iter((0..rows * cols).map(weight), device)?;
        let dense = dense.reshape((rows, cols))?.to_dtype(dtype)?;
        let layer = SparseLinear::new(SparseMatrix::from_dense(&dense)?, None)?;
        let identity = Tensor::eye(cols, dtype, device)?;
        assert_same(&layer.forward(&identity)?, &dense.t()?, (shift, dtype));
        for first in (0..64).step_by(8) {
            let y = layer.forward(&identity.narrow(0, first, 8)?)?;
            assert_same(&y, &dense.t()?.narrow(0, first, 8)?, (shift, dtype, first));
        }
    }
    Ok(())
}

fn uneven_and_empty_rows(device: &Device) -> Result<()> {
    let rng = &mut seeded(2);
    for (full_rows, dtype) in
        [1, 17, 90].into_iter().flat_map(|rows| DTYPES.map(|dtype| (rows, dtype)))
    {
        let parts = [(37, 0.0), (full_rows, 1.0), (150, 0.002), (70, 0.0)];
        let parts = parts.map(|(rows, density)| random(rng, &[rows, 700], density, dtype, device));
        let dense = Tensor::cat(&parts.into_iter().collect::<Result<Vec<_>>>()?, 0)?;
        let layer = SparseLinear::new(SparseMatrix::from_dense(&dense)?, None)?;
        for tokens in [1, 3, 70] {
            let x = random(rng, &[tokens, 700], 1.0, dtype, device)?;
            assert_close(
                &layer.forward(&x)?,
                &reference(&x, &dense, None)?,
                (full_rows, dtype, tokens),
            );
        }
    }
    Ok(())
}

/// Gaps wider than the short indices can say.
fn long_gaps_between_columns(device: &Device) -> Result<()> {
    let rng = &mut seeded(3);
    for density in [0.3, 1.0] {
        let ends =
            [1000, 500].map(|cols| random(rng, &[16, cols], density, DType::F16, device).unwrap());
        let gap =
            Tensor::zeros((16, if density < 1.0 { 3000 } else { 70_000 }), DType::F16, device)?;
        let dense = Tensor::cat(&[&ends[0], &gap, &ends[1]], 1)?;
        let layer = SparseLinear::new(SparseMatrix::from_dense(&dense)?, None)?;
        assert_same(&layer.weight().to_dense()?, &dense, density);
        for tokens in [1, 20] {
            let x = random(rng, &[tokens, dense.dim(1)?], 1.0, DType::F16, device)?;
            assert_close(&layer.forward(&x)?, &reference(&x, &dense, None)?, (density, tokens));
        }
    }
    Ok(())
}

fn bad_inputs_stay_in_their_token(device: &Device) -> Result<()> {
    let rng = &mut seeded(4);
    for (pattern, dtype) in PATTERNS.into_iter().zip(DTYPES.into_iter().cycle()) {
        let dense = random(rng, &[130, 250], 1.0, dtype, device)?;
        let layer = SparseLinear::new(SparseMatrix::prune(&dense, &pattern.parse()?)?, None)?;
        for tokens in [1, 5, 70] {
            let good = random(rng, &[tokens, 250], 1.0, dtype, device)?;
            let bad = |value: f64| good.narrow(0, 0, 1)?.ones_like()? * value;
            let x = Tensor::cat(&[bad(f64::NAN)?, good.clone(), bad(f64::INFINITY)?], 0)?;
            let expected = reference(&good, &layer.weight().to_dense()?, None)?;
            assert_close(&layer.forward(&x)?.narrow(0, 1, tokens)?, &expected, (pattern, tokens));
            // Nor do they linger in scratch space, or reach in from beside a view.
            assert_close(&layer.forward(&x.narrow(0, 1, tokens)?)?, &expected, (pattern, tokens));
        }
    }
    Ok(())
}

fn f32_keeps_all_its_bits(device: &Device) -> Result<()> {
    let rng = &mut seeded(5);
    for pattern in PATTERNS {
        let matrix = SparseMatrix::prune(
            &random(rng, &[96, 128], 1.0, DType::F32, device)?,
            &pattern.parse()?,
        )?;
        let identity = Tensor::eye(128, DType::F32, device)?;
        assert_same(&matrix.matmul(&identity)?, &matrix.to_dense()?, pattern);
    }
    Ok(())
}

fn long_sums_of_one_sign_keep_the_stated_bound(device: &Device) -> Result<()> {
    for (inputs, tokens) in [(4096, 1), (4096, 16), (1 << 16, 70)] {
        let weight = Tensor::full(0.1f32, (16, inputs), device)?;
        let x = Tensor::ones((tokens, inputs), DType::F32, device)?;
        let y = SparseLinear::new(SparseMatrix::from_dense(&weight)?, None)?.forward(&x)?;
        assert_within(&y, &reference(&x, &weight, None)?, inputs as f64 * 2f64.powi(-24), inputs);
    }
    Ok(())
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a GPU"]
fn layers_of_different_formats_are_not_stacked() -> Result<()> {
    let (_turn, device) = (GPU.read(), Device::new_cuda(0)?);
    let layer = |pattern: &str| -> Result<candle_sparse::nn::Linear> {
        let weight = SparseMatrix::random(
            (128, 256),
            &pattern.parse()?,
            -1.0..1.0,
            0,
            DType::BF16,
            &device,
        )?;
        Ok(SparseLinear::new(weight, None)?.into())
    };
    assert!(candle_sparse::tuning::can_stack(&[&layer("2:4")?, &layer("2:4")?])?);
    assert!(!candle_sparse::tuning::can_stack(&[&layer("2:4")?, &layer("0.5")?])?);
    Ok(())
}
