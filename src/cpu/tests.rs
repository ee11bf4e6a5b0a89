//! The kernels over bare slices, so that they also run where Candle is not built: under an emulator
//! for Arm, and under valgrind. Every size is ragged, and every buffer exactly as long as it says.

use super::{InstructionSet, Matrix, Places, Rule, gather_product, multiply_dense, top_k};
use crate::element::{Element, Float, with_element};
use crate::format::{Bitmask, Host};
use crate::prune::random_weights;
use std::fmt::Debug;

const FLOATS: [Float; 3] = [Float::F32, Float::F16, Float::BF16];

fn random(dims: (usize, usize), pattern: &str, float: Float) -> Vec<f32> {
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
fn assert_on_every_set(expected: &[f32], case: impl Debug, product: impl Fn() -> Vec<f32>) {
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
        assert_eq!(matrix.to_csr().to_dense().unwrap(), weights);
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
        assert_on_every_set(&sampled, n, || places.sampled_product(&left, &right, n));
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
