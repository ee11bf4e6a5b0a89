//! Sparse activations against a stable sort, and their products and gradients against dense ones.

use crate::support::*;
use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_nn::Linear;
use candle_sparse::{SparseActivations, SparseInputLinear};
use rand::Rng;

on_every_device!(
    selection_is_that_of_a_stable_sort,
    wide_tokens_are_selected_and_stored,
    any_rank_strides_and_emptiness_work,
    products_equal_dense_ones,
    the_layer_equals_a_dense_one_on_masked_inputs,
    gradients_equal_dense_autograd,
);

/// The rising indices of the `k` best entries.
fn sorted_top(token: &[f64], k: usize, is_signed: bool) -> Vec<u32> {
    let rank = |at: &u32| {
        let value = token[*at as usize];
        (
            value.is_nan(),
            if value.is_nan() {
                0.0
            } else if is_signed {
                value
            } else {
                value.abs()
            },
        )
    };
    let mut order: Vec<u32> = (0..token.len() as u32).collect();
    order.sort_by(|a, b| rank(b).partial_cmp(&rank(a)).unwrap());
    order.truncate(k);
    order.sort();
    order
}

/// Ones where the reference keeps an entry.
fn reference_mask(x: &Tensor, k: usize) -> Result<Tensor> {
    let (width, entries) = (*x.dims().last().unwrap(), values(x)?);
    let mut mask = vec![0f32; entries.len()];
    for (mask, token) in mask.chunks_mut(width).zip(entries.chunks(width)) {
        sorted_top(token, k, false).into_iter().for_each(|at| mask[at as usize] = 1.0);
    }
    Tensor::from_vec(mask, x.shape(), x.device())?.to_dtype(x.dtype())
}

fn check_selection(x: &Tensor, k: usize, is_signed: bool) -> Result<SparseActivations> {
    let kept = if is_signed {
        SparseActivations::top_k_signed(x, k)
    } else {
        SparseActivations::top_k(x, k)
    }?;
    let (width, case) = (*x.dims().last().unwrap(), (x.dims(), x.dtype(), k, is_signed));
    let (mut indices, mut kept_values, mut dense) =
        (Vec::new(), Vec::new(), vec![0.0; x.elem_count()]);
    for (token, dense) in values(x)?.chunks(width).zip(dense.chunks_mut(width)) {
        for at in sorted_top(token, k, is_signed) {
            indices.push(f64::from(at));
            kept_values.push(token[at as usize]);
            dense[at as usize] = token[at as usize];
        }
    }
    let same = |got: Vec<f64>, expected: &[f64]| {
        got.len() == expected.len()
            && got.iter().zip(expected).all(|(a, b)| a == b || a.is_nan() && b.is_nan())
    };
    assert!(same(values(&kept.indices()?)?, &indices), "indices of {case:?}");
    assert!(same(values(kept.values())?, &kept_values), "values of {case:?}");
    assert!(same(values(&kept.to_dense()?)?, &dense), "dense form of {case:?}");
    Ok(kept)
}

fn selection_is_that_of_a_stable_sort(device: &Device) -> Result<()> {
    let mut rng = seeded(1);
    let odd = [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 0.0, -0.0, 1e-40, 1.0, -1.0];
    for case in 0..150 {
        let width = rng.random_range(1..=[9, 70, 700, 5000][case % 4]);
        let mut draw = |token: usize| match token {
            0 => rng.random_range(-1f32..1.0),
            1 => rng.random_range(-3..3) as f32,
            2 => -0.5,
            3 => odd[rng.random_range(0..odd.len())],
            _ => rng.random_range(-1f32..1.0) * 10f32.powi(rng.random_range(-8..4)),
        };
        let x = Tensor::from_iter((0..5 * width).map(|at| draw(at / width)), &Device::Cpu)?;
        let x = x.reshape((5, width))?.to_dtype(DTYPES[case % 3])?.to_device(device)?;
        let k = [0, 1, width, rng.random_range(0..=width), width / 10][case % 5];
        check_selection(&x, k, case % 7 < 3)?;
    }
    check_selection(&random(&mut rng, &[600, 1000], 1.0, DType::BF16, device)?, 100, false)
        .map(drop)
}

fn wide_tokens_are_selected_and_stored(device: &Device) -> Result<()> {
    for (case, width) in [65_535, 65_536, 65_537, 262_144].into_iter().enumerate() {
        let (dtype, k) = (DTYPES[case % 3], 3000);
        // The last entry is the largest, so that the highest index is kept.
        let x = random(&mut seeded(2), &[2, width - 1], 1.0, dtype, device)?;
        let x = Tensor::cat(&[x, Tensor::ones((2, 1), dtype, device)?], 1)?;
        let kept = check_selection(&x, k, case == 3)?;
        assert_eq!(
            kept.size_in_bytes(),
            2 * k * (dtype.size_in_bytes() + if width > 65_536 { 4 } else { 2 })
        );
        let read = SparseActivations::from_bytes(&kept.to_bytes()?, device)?;
        assert_same(&read.to_dense()?, &kept.to_dense()?, width);
    }
    Ok(())
}

fn any_rank_strides_and_emptiness_work(device: &Device) -> Result<()> {
    let x = random(&mut seeded(3), &[3, 40, 5], 1.0, DType::F16, device)?;
    for view in
        [x.transpose(1, 2)?, inside_wider_buffer(&x)?, x.get(1)?.get(3)?, x.narrow(0, 1, 2)?]
    {
        check_selection(&view, 3, false)?;
    }
    let matrix = Tensor::ones((5, 7), DType::F16, device)?;
    for (x, k) in [(x.narrow(0, 0, 0)?, 2), (x.clone(), 0)] {
        let kept =
            SparseActivations::from_bytes(&SparseActivations::top_k(&x, k)?.to_bytes()?, device)?;
        assert_eq!(kept.to_dense()?.dims(), x.dims());
        assert_same(
            &kept.matmul(&matrix)?,
            &Tensor::zeros((x.dim(0)?, 40, 7), DType::F32, &Device::Cpu)?,
            k,
        );
    }
    Ok(())
}

fn products_equal_dense_ones(device: &Device) -> Result<()> {
    let mut rng = seeded(4);
    for case in 0..45 {
        let (dtype, tokens, width) =
            (DTYPES[case % 3], [1, 2, 7, 150][case % 4], rng.random_range(1..900));
        let outputs = rng.random_range(1..80) * [1, 8][case % 2];
        let x = random(&mut rng, &[tokens, width], 1.0, dtype, device)?;
        let matrix = random(&mut rng, &[width, outputs], 1.0, dtype, device)?;
        let matrix = if case % 5 == 0 { inside_wider_buffer(&matrix)? } else { matrix };
        let kept = SparseActivations::top_k(&x, rng.random_range(1..=width))?;
        assert_close(
            &kept.matmul(&matrix)?,
            &reference(&kept.to_dense()?, &matrix.t()?, None)?,
            case,
        );
    }
    Ok(())
}

fn the_layer_equals_a_dense_one_on_masked_inputs(device: &Device) -> Result<()> {
    let mut rng = seeded(5);
    for case in 0..36 {
        let (dtype, inputs, outputs) = (
            DTYPES[case % 3],
            rng.random_range(8..3000),
            rng.random_range(1..60) * [1, 8][case % 2],
        );
        let weight = random(&mut rng, &[outputs, inputs], 1.0, dtype, device)?;
        let bias =
            (case % 5 < 3).then(|| random(&mut rng, &[outputs], 1.0, dtype, device)).transpose()?;
        let (dense, k) =
            (Linear::new(weight.clone(), bias.clone()), inputs / [2, 4, 8, 1][case % 4]);
        let samples = random(&mut rng, &[16, inputs], 1.0, dtype, device)?;
        let (ranking, cutting) = (
            SparseInputLinear::top_k(&dense, k)?,
            SparseInputLinear::calibrated(&dense, &samples, 0.6)?,
        );
        let threshold = f64::from(cutting.threshold().unwrap());
        let dropped = values(&samples)?.iter().filter(|value| value.abs() <= threshold).count();
        assert!((dropped as f64 / samples.elem_count() as f64 - 0.6).abs() < 0.02);
        for dims in [&[inputs][..], &[1, 3, inputs], &[2, 20, inputs]] {
            let x = random(&mut rng, dims, 1.0, dtype, device)?;
            let expected = reference(&(&x * reference_mask(&x, k)?)?, &weight, bias.as_ref())?;
            assert_close(&ranking.forward(&x)?, &expected, (case, dims));
            let above = (exact(&x)? * exact(&x)?.abs()?.gt(threshold)?.to_dtype(DType::F64)?)?;
            assert_close(
                &cutting.forward(&x)?,
                &reference(&above, &weight, bias.as_ref())?,
                (case, dims),
            );
        }
    }
    Ok(())
}

fn gradients_equal_dense_autograd(device: &Device) -> Result<()> {
    let mut rng = seeded(6);
    let mut variable =
        |dims: &[usize]| Var::from_tensor(&random(&mut rng, dims, 1.0, DType::F32, device)?);
    let (x, matrix) = (variable(&[2, 9, 70])?, variable(&[70, 21])?);
    let masked = x.mul(&reference_mask(&x, 11)?)?;
    let kept = SparseActivations::top_k(&x, 11)?;
    let layer = SparseInputLinear::top_k(&Linear::new(matrix.t()?, None), 11)?;
    let pairs = [
        (kept.to_dense()?, masked.clone(), vec![&x]),
        (kept.matmul(&matrix)?, masked.broadcast_matmul(&matrix)?, vec![&x, &matrix]),
        (layer.forward(&x)?, masked.broadcast_matmul(&matrix)?, vec![&x]),
    ];
    for (case, (ours, dense, variables)) in pairs.into_iter().enumerate() {
        let (ours, dense) =
            (ours.sin()?.sum_all()?.backward()?, dense.sin()?.sum_all()?.backward()?);
        for variable in variables {
            assert_close(ours.get(variable).unwrap(), dense.get(variable).unwrap(), case);
        }
    }
    Ok(())
}

#[test]
fn ratios_round_half_up_and_bad_ones_are_named() -> Result<()> {
    let x = Tensor::ones((2, 10), DType::F32, &Device::Cpu)?;
    for (ratio, k) in [(0.0, 0), (1e-9, 1), (0.24, 2), (0.25, 3), (0.35, 4), (1.0, 10)] {
        assert_eq!(SparseActivations::keep_ratio(&x, ratio)?.values().dims(), [2, k], "{ratio}");
    }
    for ratio in [-0.1, 1.5, f64::NAN] {
        assert_error(SparseActivations::keep_ratio(&x, ratio), &[&ratio.to_string(), "0 to 1"]);
    }
    assert_error(SparseActivations::top_k(&x, 11), &["11", "10"]);
    assert_error(SparseActivations::top_k(&x, 2)?.matmul(&x), &["[2, 10]", "[10, outputs]"]);
    Ok(())
}

const VERSION_1: &[u8] = include_bytes!("../fixtures/activations-v1.bin");

#[test]
fn version_1_is_read_and_written() -> Result<()> {
    let read = SparseActivations::from_bytes(VERSION_1, &Device::Cpu)?;
    let dense = Tensor::new(&[[0f32, -4., 0., 0., 1.5], [2., 0., 0.25, 0., 0.]], &Device::Cpu)?
        .to_dtype(DType::F16)?;
    assert_eq!(read.values().dtype(), DType::F16);
    assert_same(&read.to_dense()?, &dense, "read");
    assert_eq!(SparseActivations::top_k(&dense, 2)?.to_bytes()?, VERSION_1);
    Ok(())
}

#[test]
fn damaged_bytes_are_refused() {
    let read = |bytes: &[u8]| SparseActivations::from_bytes(bytes, &Device::Cpu);
    let with =
        |at: usize, byte: u8| read(&[&VERSION_1[..at], &[byte], &VERSION_1[at + 1..]].concat());
    (0..VERSION_1.len())
        .for_each(|length| assert_error(read(&VERSION_1[..length]), &[&format!("{length} bytes")]));
    assert_error(read(&[VERSION_1, &[0]].concat()), &["45 bytes", "44"]);
    assert_error(with(0, b'X'), &["XSAC", "CSAC"]);
    assert_error(with(4, 2), &["version 2", "Update"]);
    assert_error(with(6, 9), &["dtype code 9"]);
    assert_error(with(8, 6), &["k is 6", "5"]);
    assert_error(with(19, 0x7f), &["at most"]);
    assert_error(with(30, 5), &["index 5", "below 5"]);
    assert_error(with(30, 1), &["index 1 after 1", "repeated"]);
}
