//! The kernels over bare slices, so that they also run where Candle is not built: under an emulator
//! for Arm, and under valgrind. Every size is ragged, and every buffer exactly as long as it says.

use super::{InstructionSet, Matrix, Places, Rule, gather_product, multiply_dense, top_k};
use crate::element::{Element, Float, with_element};
use crate::format::{Bitmask, Host, Mask, Order, Rounded, Scales};
use crate::precision::Bits;
use crate::prune::random_weights;
use crate::prune::round::{round, round_to};
use std::fmt::Debug;

const FLOATS: [Float; 3] = [Float::F32, Float::F16, Float::BF16];

pub(super) fn random(dims: (usize, usize), pattern: &str, float: Float) -> Vec<f32> {
    let seed = (dims.0 + dims.1) as u64;
    random_weights(dims, &pattern.parse().unwrap(), -1.0..1.0, float, seed).unwrap()
}

fn host(dense: &[f32], dims: (usize, usize)) -> Host {
    Host::Bitmask(Bitmask::from_dense(dense, dims, None).unwrap())
}

fn transposed(values: &[f32], cols: usize) -> Vec<f32> {
    (0..cols).flat_map(|column| values.iter().skip(column).step_by(cols).copied()).collect()
}

/// `x Wᵀ`.
fn reference(x: &[f32], weights: &[f32], cols: usize) -> Vec<f32> {
    let dot = |a: &[f32], b: &[f32]| {
        a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>() as f32
    };
    x.chunks(cols).flat_map(|x| weights.chunks(cols).map(move |row| dot(x, row))).collect()
}

#[track_caller]
pub(super) fn assert_on_every_set(
    expected: &[f32],
    case: impl Debug,
    product: impl Fn() -> Vec<f32>,
) {
    let norm = expected.iter().map(|value| value * value).sum::<f32>().sqrt();
    for set in InstructionSet::available() {
        let got = set.scope(&product);
        let error = got.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt();
        assert!(got.len() == expected.len() && error <= 1e-5 * norm, "{set:?}, {case:?}: {error}");
    }
}

#[test]
fn packed_layouts_equal_the_dense_product() {
    let patterns = ["0", "0.5", "0.8", "0.9", "0.98", "block:4x1:0.75", "block:16x16:0.75"];
    for (pattern, float) in patterns.into_iter().flat_map(|p| FLOATS.map(|t| (p, t))) {
        let dims @ (rows, cols) = (83, 331);
        let (weights, bias) = (random(dims, pattern, float), random((1, rows), "0", float));
        let matrix = Matrix::new(host(&weights, dims));
        assert_eq!(matrix.to_csr().unwrap().to_dense().unwrap(), weights);
        for tokens in [1, 2, 3, 5, 7, 11, 16, 17, 47, 70, 135] {
            let x = random((tokens, cols), "0", Float::F32);
            let mut expected = reference(&x, &weights, cols);
            expected.iter_mut().zip(bias.iter().cycle()).for_each(|(y, bias)| *y += bias);
            assert_on_every_set(&expected, (pattern, float, tokens), || {
                matrix.multiply(&x, Some(&bias)).unwrap()
            });
        }
    }
}

fn rounded(dims: (usize, usize), pattern: &str, bits: Bits, group: Option<usize>) -> Rounded {
    let mut dense = random(dims, pattern, Float::F32);
    dense[..3].fill(0.0);
    let mask = Mask::of(&dense, dims, |&weight| weight != 0.0).unwrap().into();
    let Some(group) = group else {
        return round(&dense, mask, (bits, Float::F32), crate::prune::balance::Balance::ByWeights)
            .unwrap();
    };
    let values =
        random((dims.0, dims.1.div_ceil(group)), "0", Float::F32).iter().map(|v| v / 4.0).collect();
    round_to(&dense, mask, bits, Scales { group, values, inputs: None }).unwrap()
}

/// Each input is off by at most half a step of its chunk, which has seven bits or more.
#[track_caller]
fn assert_within_rounding(got: &[f32], x: &[f32], weights: &[f32], cols: usize, case: impl Debug) {
    let reach = |token: &[f32]| {
        let half_step =
            |chunk: &[f32]| chunk.iter().fold(0f32, |most, v| most.max(v.abs())) / 126.0;
        token.chunks(256).flat_map(|chunk| vec![half_step(chunk); chunk.len()]).collect::<Vec<_>>()
    };
    let sizes: Vec<_> = weights.iter().map(|weight| weight.abs()).collect();
    let bounds = reference(&x.chunks(cols).flat_map(reach).collect::<Vec<_>>(), &sizes, cols);
    let expected = reference(x, weights, cols);
    assert_eq!(got.len(), expected.len());
    for (at, (got, (expected, bound))) in got.iter().zip(expected.iter().zip(bounds)).enumerate() {
        assert!((got - expected).abs() <= bound + 1e-6, "{case:?} at {at}: {got} for {expected}");
    }
}

#[test]
fn quantized_layouts_equal_the_dense_product() {
    let patterns = [
        "0",
        "2:4",
        "8:16",
        "4:16",
        "0.5",
        "0.97",
        "block:16x16:0.75",
        "block:16x4:0.5",
        "block:32x64:0.6",
        "by input",
        "by output",
    ];
    let values =
        [(Bits::Eight, None), (Bits::Four, None), (Bits::Four, Some(32)), (Bits::Four, Some(192))];
    let cases = patterns.into_iter().flat_map(|p| values.map(|v| (p, v)));
    for ((pattern, (bits, group)), dims) in cases.flat_map(|case| {
        [(case, (131, 333)), (case, (70, if case.0 == "by output" { 1470 } else { 320 }))]
    }) {
        let (cols, by_input) = (dims.1, pattern == "by input");
        let order = if pattern == "by output" {
            Order::ByOutput
        } else if by_input {
            Order::ByInput
        } else {
            Order::Usual
        };
        let group = group.filter(|&group| order != Order::ByOutput || group > 32);
        let host = match order != Order::Usual {
            true => rounded(dims, "0", bits, group).with_all_entries().unwrap(),
            false => rounded(dims, pattern, bits, group),
        };
        let (matrix, weights) = (Matrix::quantized(&host, order), host.to_dense());
        assert!(matrix.to_rounded().unwrap().unwrap() == host, "{pattern}, {bits:?}");
        for tokens in [1, 2, 3, 7, 13, 41, 83] {
            let threshold = if by_input { 0.5 } else { 0.0 };
            let mut x = random((tokens, cols), "0", Float::F32);
            // These tokens get a scale for each chunk, and the others one for all.
            x.chunks_mut(cols).skip(1).step_by(3).for_each(|token| token[5] = 40.0);
            for set in InstructionSet::available() {
                let got = set.scope(|| matrix.multiply_above(&x, None, threshold)).unwrap();
                let kept: Vec<_> =
                    x.iter().map(|&v| if v.abs() > threshold { v } else { 0.0 }).collect();
                assert_within_rounding(
                    &got,
                    &kept,
                    &weights,
                    cols,
                    (set, pattern, bits, group, tokens),
                );
            }
            // Inputs of one size fall on the last level of theirs, so any wrong weight shows.
            x.iter_mut().for_each(|value| *value = f32::from(*value > 0.0));
            let expected = reference(&x, &weights, cols);
            let norm = expected.iter().map(|value| value.abs()).fold(0.0, f32::max);
            for set in InstructionSet::available() {
                let got = set.scope(|| matrix.multiply(&x, None)).unwrap();
                let is_close = got.iter().zip(&expected).all(|(a, b)| (a - b).abs() <= 1e-4 * norm);
                assert!(is_close, "{set:?}, {pattern}, {bits:?}, {group:?}, {tokens}");
                let factor = |at: usize| [0.0, 1.0, -0.5, 0.0, 0.0][at * at % 7 % 5];
                let mut got = Vec::from_iter((0..expected.len()).map(factor));
                set.scope(|| matrix.scale_by_product(None, &x, &mut got)).unwrap();
                let is_close = got
                    .iter()
                    .enumerate()
                    .all(|(at, got)| (got - factor(at) * expected[at]).abs() <= 1e-4 * norm);
                assert!(is_close, "some rows: {set:?}, {pattern}, {bits:?}, {group:?}, {tokens}");
            }
        }
    }
}

/// Zero then lies halfway between two levels, and an end that rounds outwards must not wrap around.
#[test]
fn the_ends_of_a_token_stay_on_its_grid() {
    let tokens = [508, 252]
        .into_iter()
        .flat_map(|span| (1..span).step_by(2).map(move |below| (below, span)));
    let of_token = |(below, span): (i32, i32)| {
        [1.0, 3.0, 0.1].map(|unit| [-below, span - below].map(|end| unit * end as f32).repeat(16))
    };
    let x = Vec::from_iter(tokens.flat_map(of_token).flatten());
    for bits in [Bits::Eight, Bits::Four] {
        let host = rounded((16, 32), "0", bits, None);
        let (matrix, weights) = (Matrix::quantized(&host, Order::Usual), host.to_dense());
        for set in InstructionSet::available() {
            let got = set.scope(|| matrix.multiply(&x, None)).unwrap();
            assert_within_rounding(&got, &x, &weights, 32, (set, bits));
        }
    }
}

#[test]
fn compressed_rows_equal_the_dense_products() {
    let dims @ (rows, cols) = (37, 1501);
    let mut weights = random(dims, "0.99", Float::F32);
    weights[cols..2 * cols].fill(0.25);
    let (starts, columns, values) = host(&weights, dims).into_csr().into_parts();
    let places = Places::new(cols, starts, columns);
    for n in [1, 5, 16, 67] {
        let (left, right) = [rows, cols].map(|size| random((size, n), "0", Float::F32)).into();
        let expected = reference(&weights, &transposed(&right, n), cols);
        assert_on_every_set(&expected, n, || places.multiply(&values, &right, n, None).unwrap());
        let all = reference(&left, &right, n).into_iter().zip(&weights);
        let sampled: Vec<_> = all.filter(|place| *place.1 != 0.0).map(|place| place.0).collect();
        assert_on_every_set(&sampled, n, || places.sampled_product(&left, &right, n).unwrap());
    }
}

#[test]
fn the_tiles_of_training_equal_the_dense_products() {
    for (pattern, tokens) in [("0.5", 8), ("0.9", 33), ("0.97", 64), ("2:4", 100), ("0.8", 530)] {
        let dims @ (rows, cols) = (45, 141);
        let weights = random(dims, pattern, Float::F32);
        let (starts, columns, values) = host(&weights, dims).into_csr().into_parts();
        let places = Places::new(cols, starts, columns);
        let [tiled, transpose] = [false, true].map(|is| places.tiled(is, tokens).unwrap());
        let [left, right] = [rows, cols].map(|size| random((tokens, size), "0", Float::F32));
        let expected = reference(&right, &weights, cols);
        assert_on_every_set(&expected, pattern, || tiled.multiply(&values, &right).unwrap());
        let expected = reference(&left, &transposed(&weights, cols), rows);
        assert_on_every_set(&expected, pattern, || transpose.multiply(&values, &left).unwrap());
        let all = reference(&transposed(&left, rows), &transposed(&right, cols), tokens);
        let kept = all.into_iter().zip(&weights).filter(|place| *place.1 != 0.0);
        let expected = Vec::from_iter(kept.map(|place| place.0));
        assert_on_every_set(&expected, pattern, || tiled.sampled_product(&left, &right).unwrap());
    }
}

#[test]
fn dense_weights_equal_the_dense_product_whole_and_gathered() {
    let (dims @ (rows, cols), tokens) = ((149, 53), 3);
    let x = random((tokens, cols), "0.5", Float::F32);
    let kept = host(&x, (tokens, cols)).into_csr();
    for float in FLOATS {
        let weights = random(dims, "0", float);
        let expected = reference(&x, &weights, cols);
        with_element!(float, T => {
            let narrow = |values: &[f32]| values.iter().map(|&v| T::narrow(v)).collect::<Vec<_>>();
            let (by_output, by_input) = (narrow(&weights), narrow(&transposed(&weights, cols)));
            assert_on_every_set(&expected, float, || multiply_dense(&by_output, &x, cols));
            assert_on_every_set(&expected, float, || {
                gather_product(&by_input, rows, tokens, |token| kept.row(token), None).unwrap()
            });
        });
    }
}

#[test]
fn top_k_equals_a_stable_sort() {
    for (width, k) in [(1, 1), (63, 9), (333, 100)] {
        let x = random((1, width), "0.2", Float::BF16);
        let mut order: Vec<_> = (0..width as u32).collect();
        order.sort_by(|&a, &b| x[b as usize].abs().total_cmp(&x[a as usize].abs()));
        order[..k].sort();
        for set in InstructionSet::available() {
            assert_eq!(set.scope(|| top_k(&x, width, Rule::Largest(k), k)), order[..k], "{set:?}");
        }
    }
}

#[cfg(target_arch = "aarch64")]
#[test]
fn arm_runs_neon() {
    assert_eq!(InstructionSet::current().0, super::simd::Set::Neon);
}
