//! The GPU's plans: every one that could be chosen, and those that are, on this card and on others.

use crate::support::*;
use candle_core::{DType, Device, Module, Result, Tensor};
use candle_sparse::tuning::{Plan, chosen_plan, matrix_of, plans};
use candle_sparse::{Precision, SparseInputLinear, SparseLinear, SparseMatrix};
use std::{mem::discriminant, ops::Range};

const TILED: [(&str, &str); 15] = [
    ("2:4", "exact"),
    ("0.5", "exact"),
    ("0.9", "exact"),
    ("block:16x16:0.75", "exact"),
    ("block:64x64:0.75", "exact"),
    ("0", "int8"),
    ("0", "int4"),
    ("2:4", "int8"),
    ("2:4", "int4"),
    ("block:16x16:0.75", "int8"),
    ("0.7", "int4"),
    ("0", "fp8"),
    ("2:4", "fp8"),
    ("0.5", "fp8"),
    ("0.5", "int8"),
];

/// The table picks few of these for small shapes, yet any may be picked for some shape or GPU.
#[test]
#[ignore = "needs a GPU"]
fn all() -> Result<()> {
    let tried = check(0..TILED.len(), 331, |plans| plans)?;
    assert!(tried > 100);
    Ok(())
}

/// Together these reach every kernel of the tiles, in few enough launches for racecheck. It is
/// slow, so each pattern has tests of its own, which can run in processes side by side.
macro_rules! ends_of_each_family {
        ($($name:ident = $index:literal),+) => {$(
            mod $name {
                use super::*;

                #[test]
                #[ignore = "needs a GPU"]
                fn ends_of_each_family() -> Result<()> {
                    check($index..$index + 1, 139, ends).map(drop)
                }

                #[test]
                #[ignore = "needs a GPU"]
                fn ends_of_each_family_on_sm80() -> Result<()> {
                    CARDS[1].1.scope(ends_of_each_family)
                }
            }
        )+};
    }
ends_of_each_family!(
    two_four = 0,
    half = 1,
    tenth = 2,
    small_blocks = 3,
    large_blocks = 4,
    int8 = 5,
    int4 = 6,
    two_four_int8 = 7,
    two_four_int4 = 8,
    blocks_int8 = 9,
    third_int4 = 10,
    fp8 = 11,
    two_four_fp8 = 12,
    half_fp8 = 13,
    half_int8 = 14
);

fn ends(plans: Vec<Plan>) -> Vec<Plan> {
    let of_kind = |kind| plans.iter().copied().filter(move |plan| discriminant(plan) == kind);
    let mut ends = plans.clone();
    ends.retain(|&plan| {
        [of_kind(discriminant(&plan)).next(), of_kind(discriminant(&plan)).next_back()]
            .contains(&Some(plan))
    });
    ends
}

/// Returns how many plans it tried.
fn check(
    patterns: Range<usize>,
    outputs: usize,
    pick: fn(Vec<Plan>) -> Vec<Plan>,
) -> Result<usize> {
    let _turn = GPU.read();
    let mut tried = 0;
    let (device, rng) = (Device::new_cuda(0)?, &mut seeded(6));
    for (index, (pattern, values)) in patterns.map(|index| (index, TILED[index])) {
        for (step, tokens) in
            [3, 13, 31, 50, 100, 151, 301, 1, 171, 70, 333, 515].into_iter().enumerate()
        {
            let dtype = DTYPES[1 + (index + step) % 2];
            let dims = [(outputs, 1405), (outputs - 3, 1400), (outputs.next_multiple_of(64), 1344)]
                [step % 3];
            let matrix =
                SparseMatrix::random(dims, &pattern.parse()?, -1.0..1.0, 7, dtype, &device)?
                    .quantize(values.parse()?)?;
            let layer =
                SparseLinear::new(matrix, Some(random(rng, &[dims.0], 1.0, dtype, &device)?))?;
            let x = random(rng, &[tokens, dims.1], 1.0, dtype, &device)?;
            let expected = reference(&x, &layer.weight().to_dense()?, layer.bias())?;
            let plans = pick(plans(layer.weight(), tokens)?);
            assert!(plans.len() > 1, "{pattern} {tokens}");
            tried += plans.len();
            for plan in plans {
                let y = plan.scope(|| layer.forward(&x))?;
                assert_within(
                    &y,
                    &expected,
                    tolerance_of(&layer, plan),
                    (pattern, values, tokens, plan),
                );
                assert_same(
                    &plan.scope(|| layer.forward(&x))?,
                    &y,
                    (pattern, values, tokens, plan),
                );
            }
        }
    }
    Ok(tried)
}

#[test]
#[ignore = "needs a GPU"]
fn layers_that_skip_inputs() -> Result<()> {
    let (_turn, device, rng) = (GPU.read(), Device::new_cuda(0)?, &mut seeded(9));
    for (step, tokens) in [9, 16, 31, 64, 100, 128, 301, 13].into_iter().enumerate() {
        for values in [Precision::Int8, Precision::Int4] {
            let (dims, dtype) =
                ([[331, 1405], [1024, 1344], [64, 2048]][step % 3], DTYPES[1 + step % 2]);
            let dense = candle_nn::Linear::new(
                random(rng, &dims, 1.0, dtype, &device)?,
                Some(random(rng, &dims[..1], 1.0, dtype, &device)?),
            );
            let layer = SparseInputLinear::above(&dense, 0.5)?.quantize(values)?;
            let x = random(rng, &[tokens, dims[1]], 1.0, dtype, &device)?;
            let expected = reference(
                &(x.abs()?.gt(0.5)?.to_dtype(dtype)? * &x)?,
                &layer.to_dense()?,
                layer.bias(),
            )?;
            let all = plans(matrix_of(&layer).unwrap(), tokens)?;
            assert!(all.len() > 1);
            for plan in all {
                assert_close(
                    &plan.scope(|| layer.forward(&x))?,
                    &expected,
                    (values, dims, tokens, plan),
                );
            }
        }
    }
    Ok(())
}

/// Only these kernels round their inputs.
fn tolerance_of(layer: &SparseLinear, plan: Plan) -> f64 {
    match (layer.weight().precision(), plan) {
        (Precision::Fp8, Plan::Gemm(_)) => 5e-2,
        (Precision::Int8, Plan::Gemm(_) | Plan::Integers) => 1.5e-2,
        _ => tolerance(layer.weight().dtype()),
    }
}

/// A layer with the weights that cuBLAS is to multiply by, in f32.
fn large_layer(
    dims: (usize, usize),
    (pattern, values): (&str, &str),
    device: &Device,
) -> Result<(SparseLinear, Tensor)> {
    device.set_seed(8)?;
    let normal = |dims: &[usize]| Tensor::randn(0f32, 1.0, dims, device)?.to_dtype(DType::BF16);
    let weight = SparseMatrix::prune(&normal(&[dims.0, dims.1])?, &pattern.parse()?)?
        .quantize(values.parse()?)?;
    let dense = weight.to_dense()?.to_dtype(DType::F32)?;
    Ok((SparseLinear::new(weight, Some(normal(&[dims.0])?))?, dense))
}

/// Element by element, on the device: none may be off by more than eight times the tolerance of a typical one.
fn check_large((layer, dense): &(SparseLinear, Tensor), tokens: usize, plan: Plan) -> Result<()> {
    let x =
        Tensor::randn(0f32, 1.0, (tokens, dense.dim(1)?), dense.device())?.to_dtype(DType::BF16)?;
    let bias = layer.bias().unwrap().to_dtype(DType::F32)?;
    let expected = x.to_dtype(DType::F32)?.matmul(&dense.t()?)?.broadcast_add(&bias)?;
    let errors = (plan.scope(|| layer.forward(&x))?.to_dtype(DType::F32)? - &expected)?.abs()?;
    let sizes = (dense.sqr()?.sum(1)? + bias.sqr()?)?.sqrt()?;
    let is_close = errors.broadcast_le(&(sizes * (8.0 * tolerance_of(layer, plan)))?)?;
    assert_eq!(is_close.min(1)?.min(0)?.to_scalar::<u8>()?, 1, "{layer:?} {tokens} {plan:?}");
    Ok(())
}

/// Here persistent grids take several jobs each, and their rings wrap around many times.
#[test]
#[ignore = "needs a GPU"]
fn schedules_at_real_sizes() -> Result<()> {
    let (_turn, device) = (GPU.read(), Device::new_cuda(0)?);
    for (index, recipe) in TILED.into_iter().enumerate() {
        let layer = large_layer([(11008, 4096), (5184, 2880)][index % 2], recipe, &device)?;
        for tokens in [16, 130, 1100, 2501] {
            let (chosen, mut all) =
                (chosen_plan(layer.0.weight(), tokens)?, plans(layer.0.weight(), tokens)?);
            all.retain(|plan| matches!(plan, Plan::Gemm(_) | Plan::Warpgroups(_)) && tokens > 1000);
            chosen.into_iter().chain(all).try_for_each(|plan| check_large(&layer, tokens, plan))?;
        }
    }
    Ok(())
}

/// Few inputs have rules of their own, and shorter rings.
#[test]
#[ignore = "needs a GPU"]
fn schedules_of_small_layers() -> Result<()> {
    let (_turn, device) = (GPU.read(), Device::new_cuda(0)?);
    for recipe in [("2:4", "exact"), ("block:64x64:0.75", "exact")] {
        for dims in [(768, 768), (1536, 384), (328, 700), (128, 128)] {
            let layer = large_layer(dims, recipe, &device)?;
            for tokens in [33, 100, 128, 200, 515] {
                let (chosen, mut all) =
                    (chosen_plan(layer.0.weight(), tokens)?, plans(layer.0.weight(), tokens)?);
                all.retain(|plan| matches!(plan, Plan::Gemm(_)));
                chosen
                    .into_iter()
                    .chain(all)
                    .try_for_each(|plan| check_large(&layer, tokens, plan))?;
            }
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn other_cards_decode_without_expanding() -> Result<()> {
    let (_turn, device) = (GPU.read(), Device::new_cuda(0)?);
    for (recipe, dims) in
        TILED.into_iter().flat_map(|recipe| [(recipe, (9728, 2560)), (recipe, (1024, 8192))])
    {
        let layer = large_layer(dims, recipe, &device)?;
        for (name, card) in CARDS {
            for tokens in [1, 8, 9, 16, 17, 32, 33, 64, 200, 600] {
                let plan = card.scope(|| chosen_plan(layer.0.weight(), tokens))?.unwrap();
                let is_portable =
                    !matches!(plan, Plan::Gemm(_) | Plan::Warpgroups(_) | Plan::Panels(_));
                assert!(
                    is_portable && (plan != Plan::Expand || tokens > 64),
                    "{name} {recipe:?} {tokens} {plan:?}"
                );
                card.scope(|| check_large(&layer, tokens, plan))?;
            }
        }
    }
    Ok(())
}
