//! Points on interleaved spirals: a task that needs no download, and more than a small model.

use rand::{Rng, SeedableRng, rngs::StdRng};
use std::f32::consts::TAU;

pub const CLASSES: usize = 5;

/// `[count, 2]` coordinates, and the spiral that each point lies on.
pub fn draw(count: usize, seed: u64) -> (Vec<f32>, Vec<u32>) {
    let mut rng = StdRng::seed_from_u64(seed);
    let labels: Vec<u32> = (0..count).map(|_| rng.random_range(0..CLASSES as u32)).collect();
    let point = |&label: &u32| {
        let radius = rng.random_range(0.3f32..3.0);
        let turn = 0.4 * radius + (label as f32 + rng.random_range(-0.3..0.3)) / CLASSES as f32;
        [radius * (TAU * turn).cos(), radius * (TAU * turn).sin()]
    };
    (labels.iter().flat_map(point).collect(), labels)
}
