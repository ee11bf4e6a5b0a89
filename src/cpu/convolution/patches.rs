//! Patches from images that have their channels last, and the way back for their gradients.

use crate::cpu::simd::{InstructionSet, Lanes, vectorized};
use crate::cpu::threads::{self, Shared};
use crate::cpu::transpose::copy_run;
use crate::error::{Result, reserved};
use crate::format::{ConvShape, Positions};

/// Writes one group's patches at some positions, on all cores.
///
/// # Safety
/// `x` has the shape's size, and `to` has room.
pub(super) unsafe fn gather(
    shape: &ConvShape,
    x: &[f32],
    group: usize,
    positions: Positions,
    to: Shared<f32>,
) {
    let (set, Positions { first, step, count }) = (InstructionSet::current(), positions);
    let each = threads::items_per_task(count, shape.cols() / 4);
    threads::run(count.div_ceil(each), |task| {
        // SAFETY: the caller's, and each task has patches of its own.
        vectorized!(set, V => unsafe {
            for index in task * each..count.min((task + 1) * each) {
                let token = if step == 1 { first + index } else { (first + index * step) % shape.tokens() };
                patch::<V>(shape, x.as_ptr().add(group * shape.group_channels()), token, to.at(index * shape.cols()));
            }
        })
    });
}

#[inline(always)]
unsafe fn patch<V: Lanes>(shape: &ConvShape, x: *const f32, token: usize, mut to: *mut f32) {
    let (image, position) = (token / shape.positions(), token % shape.positions());
    let (row, column) = (position / shape.output[1], position % shape.output[1]);
    let ([height, width], length) = (shape.convolution.kernel, shape.group_channels());
    let is_one_run = length == shape.channels
        && shape.convolution.dilation[1] == 1
        && shape.source(1, column, 0).and(shape.source(1, column, width - 1)).is_some();
    let (runs, length) = if is_one_run { (1, width * length) } else { (width, length) };
    for down in 0..height {
        for across in 0..runs {
            // SAFETY: the caller's, and `source` gives only places inside the image.
            unsafe {
                match shape.source(0, row, down).zip(shape.source(1, column, across)) {
                    Some((y, at)) => {
                        let pixel = image * shape.pixels() + y * shape.input[1] + at;
                        copy_run::<V>((x.add(pixel * shape.channels), 1), to, length)
                    }
                    None => to.write_bytes(0, length),
                }
                to = to.add(length);
            }
        }
    }
}

/// `[groups][positions][patch]`.
pub fn patches(shape: &ConvShape, x: &[f32], positions: Positions) -> Result<Vec<f32>> {
    assert!(x.len() == shape.images * shape.pixels() * shape.channels);
    assert!(positions.step > 1 || positions.first + positions.count <= shape.tokens());
    let (groups, each) = (shape.convolution.groups, positions.count * shape.cols());
    let mut result = reserved::<f32>(groups * each)?;
    // SAFETY: x was just checked, and each group fills its part.
    unsafe {
        for group in 0..groups {
            gather(shape, x, group, positions, Shared::new(result.as_mut_ptr().add(group * each)));
        }
        result.set_len(groups * each);
    }
    Ok(result)
}

/// Adds each value of all positions' patches to the pixel that it came from. The result has its channels last.
pub fn fold(shape: &ConvShape, patches: &[f32]) -> Result<Vec<f32>> {
    use rayon::prelude::*;
    let (length, width, size) =
        (shape.group_channels(), shape.convolution.kernel[1], shape.positions() * shape.cols());
    let mut result = crate::cpu::zeroed(shape.images * shape.pixels() * shape.channels)?;
    result.par_chunks_mut(shape.pixels() * shape.channels).enumerate().for_each(
        |(image, pixels)| {
            for group in 0..shape.convolution.groups {
                let own = &patches[(group * shape.images + image) * size..][..size];
                for (position, patch) in own.chunks_exact(shape.cols()).enumerate() {
                    let (row, column) = (position / shape.output[1], position % shape.output[1]);
                    for (tap, values) in patch.chunks_exact(length).enumerate() {
                        if let Some((y, x)) = shape.source(0, row, tap / width).zip(shape.source(
                            1,
                            column,
                            tap % width,
                        )) {
                            let sums = &mut pixels
                                [(y * shape.input[1] + x) * shape.channels + group * length..];
                            sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
                        }
                    }
                }
            }
        },
    );
    Ok(result)
}
