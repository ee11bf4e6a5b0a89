//! The kernel for the few queries of a decode step, with a head's values in the lanes. The queries that
//! share keys take each tile in turn while it is in L1, and a long cache is divided among the threads.

use super::operands::Attention;
use crate::cpu::dense::dot;
use crate::cpu::math::{exp2, larger};
use crate::cpu::rowwise::{exponentiate, highest};
use crate::cpu::simd::portable::Portable;
use crate::cpu::simd::{InstructionSet, LANES, Lanes, prefetch, vectorized};
use crate::cpu::threads::{self, Shared};
use crate::element::Element;
use std::f32::consts::LOG2_E;

const KEYS: usize = 64;
/// The keys of one task, whatever the threads, so that their number does not change the result.
const PART: usize = 2 * KEYS;

/// # Safety
/// `y` has room for the result.
pub unsafe fn run<T: Element>(problem: &Attention<T>, set: InstructionSet, y: Shared<f32>) {
    let geometry = problem.geometry;
    let (group, size) = (geometry.heads / geometry.key_heads, geometry.size);
    let seen =
        geometry.window.keys_of(0..geometry.queries, (geometry.queries, geometry.keys)).len();
    let parts = if problem.starts.is_some() { geometry.keys } else { seen }.div_ceil(PART).max(1);
    // For each part, query and head of a group: its sums, its highest score, and its total.
    let (state, tasks) =
        (geometry.queries * group * (size + 2), geometry.texts * geometry.key_heads * parts);
    let mut states = vec![0f32; tasks * state];
    let all = Shared::new(states.as_mut_ptr());
    let together = threads::items_per_task(tasks, seen.min(PART) * state / 4);
    threads::run(tasks.div_ceil(together), |first| {
        for task in first * together..tasks.min((first + 1) * together) {
            let place = (task / parts / geometry.key_heads, task / parts % geometry.key_heads);
            // SAFETY: each task has a state of its own.
            vectorized!(set, V => unsafe {
                attend::<V, T>(problem, place, task % parts, std::slice::from_raw_parts_mut(all.at(task * state), state))
            });
        }
    });
    for (index, states) in states.chunks(parts * state).enumerate() {
        let (([queries, _], first_row), first_head) =
            (problem.text(index / geometry.key_heads), index % geometry.key_heads * group);
        for row in 0..queries.len() * group {
            let own = || states.chunks(state).map(|state| &state[row * (size + 2)..][..size + 2]);
            let highest = own().fold(f32::MIN, |highest, state| larger(state[size], highest));
            let share = |state: &[f32]| exp2::<Portable>(state[size] - highest);
            let total: f32 = own().map(|state| share(state) * state[size + 1]).sum();
            let to = y
                .at(((first_row + row / group) * geometry.heads + first_head + row % group) * size);
            // SAFETY: the caller's.
            let result = unsafe {
                to.write_bytes(0, size);
                std::slice::from_raw_parts_mut(to, size)
            };
            for state in own().filter(|_| total != 0.0) {
                let scale = share(state) / total;
                result.iter_mut().zip(state).for_each(|(result, sum)| *result += scale * sum);
            }
        }
    }
}

#[inline(always)]
unsafe fn attend<V: Lanes, T: Element>(
    problem: &Attention<T>,
    (text, key_head): (usize, usize),
    part: usize,
    states: &mut [f32],
) {
    let (geometry, size, ([all_queries, all_keys], _)) =
        (problem.geometry, problem.geometry.size, problem.text(text));
    let (group, lengths) =
        (geometry.heads / geometry.key_heads, (all_queries.len(), all_keys.len()));
    let (keys, key_stride) = problem.keys.tokens((text, key_head), all_keys.clone(), size);
    let (values, value_stride) = problem.values.tokens((text, key_head), all_keys, size);
    let (seen, mut scores) = (geometry.window.keys_of(0..lengths.0, lengths), [0f32; KEYS]);
    states.chunks_mut(size + 2).for_each(|state| state[size] = f32::MIN);
    for first in (seen.start + part * PART..seen.end).step_by(KEYS).take(PART / KEYS) {
        for (row, state) in states.chunks_mut(size + 2).enumerate().take(lengths.0 * group) {
            let (query, head) = (row / group, key_head * group + row % group);
            let own = geometry.window.keys_of(query..query + 1, lengths);
            let tile = own.start.max(first)..own.end.min(first + KEYS);
            let (scores, (queries, stride)) = (
                &mut scores[..tile.len()],
                problem.queries.tokens((text, head), all_queries.clone(), size),
            );
            // SAFETY: `tokens` checked the queries, keys and values.
            unsafe {
                let query_values = std::slice::from_raw_parts(queries.add(query * stride), size);
                for (score, key) in scores.iter_mut().zip(tile.clone()) {
                    let bias = problem
                        .bias
                        .map_or(0.0, |bias| bias.values[bias.index([text, head, query, key])]);
                    let product = dot::<V, T>(
                        std::slice::from_raw_parts(keys.add(key * key_stride), size),
                        query_values,
                    );
                    *score = (product * geometry.scale + bias) * LOG2_E;
                    for line in (0..if row == 0 { size * size_of::<T>() } else { 0 }).step_by(64) {
                        prefetch(values.wrapping_add(key * value_stride).wrapping_byte_add(line));
                    }
                }
                let highest = highest::<V>(scores, state[size]);
                let fading = exp2::<V>(state[size] - highest);
                (state[size], state[size + 1]) =
                    (highest, state[size + 1] * fading + exponentiate::<V>(scores, highest, 1.0));
                let (tile, mut left) =
                    ((values.wrapping_add(tile.start * value_stride), value_stride), 0);
                while left + 4 * LANES <= size {
                    add_values::<V, T, 4>(
                        &mut state[left..],
                        fading,
                        scores,
                        (tile.0.wrapping_add(left), tile.1),
                    );
                    left += 4 * LANES;
                }
                while left + LANES <= size {
                    add_values::<V, T, 1>(
                        &mut state[left..],
                        fading,
                        scores,
                        (tile.0.wrapping_add(left), tile.1),
                    );
                    left += LANES;
                }
                for (at, sum) in state[..size].iter_mut().enumerate().skip(left) {
                    let terms = scores
                        .iter()
                        .enumerate()
                        .map(|(key, score)| score * (*tile.0.add(key * tile.1 + at)).widen());
                    *sum = *sum * fading + terms.sum::<f32>();
                }
            }
        }
    }
}

/// Fades the first `VECTORS` of the sums, and adds each key's values by its weight.
#[inline(always)]
unsafe fn add_values<V: Lanes, T: Element, const VECTORS: usize>(
    stored: &mut [f32],
    fading: f32,
    weights: &[f32],
    (values, stride): (*const T, usize),
) {
    // SAFETY: the caller's.
    unsafe {
        let mut sums = [V::splat(fading); VECTORS];
        for (vector, sum) in sums.iter_mut().enumerate() {
            *sum = sum.mul(V::load(stored.as_ptr().add(vector * LANES)));
        }
        for (key, &weight) in weights.iter().enumerate() {
            for (vector, sum) in sums.iter_mut().enumerate() {
                *sum = sum.add_product(
                    V::splat(weight),
                    V::load(values.add(key * stride + vector * LANES)),
                );
            }
        }
        for (vector, sum) in sums.iter().enumerate() {
            sum.store(stored.as_mut_ptr().add(vector * LANES));
        }
    }
}
