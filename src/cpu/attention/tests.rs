//! The kernels that round, beside the exact one, which the suite compares with Candle's operators.

use super::{Attention, Bias, Heads};
use crate::cpu::InstructionSet;
use crate::cpu::tests::{assert_on_every_set, random};
use crate::element::Float;
use crate::format::{Geometry, Window};

fn exact<'a>(geometry: Geometry, [q, k, v]: [&'a [f32]; 3]) -> Attention<'a, f32> {
    let Geometry { heads, key_heads, size, queries, keys, .. } = geometry;
    let of = |values, tokens, heads| Heads {
        values,
        strides: [tokens * heads * size, size, heads * size],
    };
    let (queries, keys, values) =
        (of(q, queries, heads), of(k, keys, key_heads), of(v, keys, key_heads));
    Attention { geometry, queries, keys, values, starts: None, bias: None, may_round: false }
}

fn one_head(queries: usize, keys: usize) -> Geometry {
    let window = Window::ALL;
    Geometry { texts: 1, heads: 1, key_heads: 1, size: 32, queries, keys, scale: 1.0, window }
}

fn rounded_on_every_set(
    problem: Attention<f32>,
) -> impl Iterator<Item = (InstructionSet, Vec<f32>)> {
    let run = move || Attention { may_round: true, ..problem }.run().unwrap();
    InstructionSet::available().into_iter().map(move |set| (set, set.scope(run)))
}

/// For values up to one. Only the kernel on integers has them in steps of 1 / 127.
fn largest_error(set: InstructionSet) -> f32 {
    match set {
        #[cfg(target_arch = "x86_64")]
        _ if set.has_wide_dots() && !set.has_tiles() => 0.025,
        _ => 0.01,
    }
}

#[track_caller]
fn assert_near_the_exact(problem: Attention<f32>) {
    let expected = problem.run().unwrap();
    for (set, got) in rounded_on_every_set(problem) {
        let errors = || got.iter().zip(&expected).map(|(a, b)| (a - b).abs());
        let mean = errors().sum::<f32>() / got.len() as f32;
        assert!(
            mean < 0.003 && errors().all(|error| error < largest_error(set)),
            "{set:?}, {:?}: {mean}",
            problem.geometry
        );
    }
}

#[test]
fn rounded_attention_stays_near_the_exact_one() {
    let windows = [Window::ALL, Window::new(None, Some(0)), Window::new(Some(9), Some(4))];
    let sizes = [(16, 16, 32), (45, 45, 64), (33, 150, 96), (70, 21, 32), (17, 270, 32)];
    for (window, (queries, keys, size)) in windows.into_iter().flat_map(|w| sizes.map(|s| (w, s))) {
        let geometry =
            Geometry { texts: 2, heads: 4, key_heads: 2, size, queries, keys, scale: 0.5, window };
        let [q, k, v] = [(2 * queries, 4 * size), (2 * keys, 2 * size), (4 * keys, size)]
            .map(|dims| random(dims, "0", Float::F32));
        let (table, width) =
            (random((4, queries + keys - 1), "0", Float::F32), (queries + keys - 1) as isize);
        let relative = Bias { values: &table, first: keys - 1, strides: [0, width, 1, -1] };
        let by_key = Bias { first: 0, strides: [width, 0, 0, 1], ..relative };
        for bias in [None, Some(relative), Some(by_key)] {
            let problem = Attention { bias, ..exact(geometry, [&q, &k, &v]) };
            assert_near_the_exact(problem);
            assert_on_every_set(&problem.run().unwrap(), geometry, || problem.run().unwrap());
        }
    }
}

/// Each of the others has a thousandth of the first key's weight, which is less than half a level.
#[test]
fn many_small_weights_count_beside_a_large_one() {
    let (zeros, mut values, mut bias) = (vec![0.0; 300 * 32], vec![1.0; 300 * 32], [0.0; 300]);
    values[..32].fill(-1.0);
    bias[0] = 1000f32.ln();
    let bias = Some(Bias { values: &bias, first: 0, strides: [0, 0, 0, 1] });
    let problem = Attention { bias, ..exact(one_head(16, 300), [&zeros, &zeros, &values]) };
    for (set, got) in rounded_on_every_set(problem) {
        assert!(got.iter().all(|got| (got + 701.0 / 1299.0).abs() < 0.004), "{set:?}: {}", got[0]);
    }
}

#[test]
fn masked_keys_of_any_size_leave_the_others_precise() {
    let [q, mut k, mut v] = [20, 200, 201].map(|tokens| random((tokens, 32), "0", Float::F32));
    let is_masked = |key: usize| key < 130 || key.is_multiple_of(7);
    let mask = Vec::from_iter((0..200).map(|key| if is_masked(key) { -1e30 } else { 0.0 }));
    for at in (0..200 * 32).filter(|at| is_masked(at / 32)) {
        (k[at], v[at]) = (k[at] * 1e6, v[at] * [0.0, 1e6][at / 32 % 2]);
    }
    let bias = Some(Bias { values: &mask, first: 0, strides: [0, 0, 0, 1] });
    assert_near_the_exact(Attention { bias, ..exact(one_head(20, 200), [&q, &k, &v]) });
}

/// Every channel is at its token's highest level, so the sums of integers are at their largest.
#[test]
fn scores_of_equal_channels_do_not_overflow() {
    for size in [32, 64, 256] {
        let (q, v) = (vec![1.0; 16 * size], random((16, size), "0", Float::F32));
        let k = Vec::from_iter((0..16 * size).map(|at| [1.0, -1.0, 0.5][at / size % 3]));
        let geometry = Geometry { size, scale: 1.0 / size as f32, ..one_head(16, 16) };
        assert_near_the_exact(exact(geometry, [&q, &k, &v]));
    }
}

#[test]
fn a_nan_in_any_operand_reaches_the_result() {
    for which in 0..3 {
        let mut operands = [16, 150, 151].map(|tokens| random((tokens, 32), "0", Float::F32));
        operands[which][3 * 32 + 5] = f32::NAN;
        let problem = exact(one_head(16, 150), operands.each_ref().map(|own| &own[..]));
        for (set, got) in rounded_on_every_set(problem) {
            assert!(got[3 * 32 + 5].is_nan(), "{set:?}, operand {which}");
        }
    }
}
