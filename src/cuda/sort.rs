//! Launches of `kernels/sort.cu`.

use super::gpu::{Gpu, Grid, Source, source};
use super::memory::Buffer;
use candle_core::Result;

static KERNELS: Source = source!("sort");
const SEGMENT: usize = 2048;
const DIGIT_BITS: u32 = 8;

/// Keys of 64 bits, each with a payload of 32.
pub struct Pairs {
    pub keys: Buffer,
    pub payloads: Buffer,
    count: usize,
}

impl Pairs {
    /// They hold stale bytes.
    pub fn new(gpu: &Gpu, count: usize) -> Result<Self> {
        Ok(Self { keys: gpu.buffer(8 * count)?, payloads: gpu.buffer(4 * count)?, count })
    }

    /// By the keys' lowest bits. Equal ones keep their order.
    pub fn sorted(mut self, gpu: &Gpu, bits: u32) -> Result<Self> {
        let (segments, count) = (self.count.div_ceil(SEGMENT), self.count as u32);
        let (starts, grid) =
            (gpu.buffer((4 * segments) << DIGIT_BITS)?, Grid::threads(32 * segments));
        let mut moved = Self::new(gpu, if bits > 0 { self.count } else { 0 })?;
        for shift in (0..bits).step_by(DIGIT_BITS as usize) {
            // SAFETY: each segment has a start for each digit, and those lead to every place of the pairs once.
            unsafe {
                gpu.launch(
                    &KERNELS,
                    "count_digits",
                    grid,
                    &[&self.keys.at, &count, &shift, &starts.at],
                )?;
                running_sums(gpu, &starts, segments << DIGIT_BITS)?;
                gpu.launch(
                    &KERNELS,
                    "move_by_digit",
                    grid,
                    &[
                        &self.keys.at,
                        &self.payloads.at,
                        &count,
                        &shift,
                        &starts.at,
                        &moved.keys.at,
                        &moved.payloads.at,
                    ],
                )?;
            }
            std::mem::swap(&mut self, &mut moved);
        }
        Ok(self)
    }
}

/// Replaces each of `count` words by the sum of those before it.
pub fn running_sums(gpu: &Gpu, items: &Buffer, count: usize) -> Result<()> {
    assert!(4 * count <= items.size());
    let segments = count.div_ceil(SEGMENT);
    let (grid, bases) = (
        Grid::threads(32 * segments),
        (segments > 1).then(|| gpu.buffer(4 * segments)).transpose()?,
    );
    // SAFETY: the items were just checked, and each segment has its base.
    unsafe {
        if let Some(bases) = &bases {
            gpu.launch(&KERNELS, "add_segments", grid, &[&items.at, &(count as u32), &bases.at])?;
            running_sums(gpu, bases, segments)?;
        }
        gpu.launch(
            &KERNELS,
            "scan_segments",
            grid,
            &[&items.at, &(count as u32), &bases.as_ref().map_or(0, |bases| bases.at)],
        )
    }
}
