//! Launches of `kernels/training.cu`. No size here is zero.

use super::gpu::{Argument, Grid, Source, source};
use super::input::Input;
use super::rowwise::Launch;
use crate::cpu::rowwise::Curve;
use crate::error::ensure;
use candle_core::{CudaStorage, DType, Result};

static KERNELS: Source = source!("training");

/// The gradient of a norm's input, from that of its result.
pub fn normalize_gradient(
    [x, gradient, weight]: [Input; 3],
    (epsilon, removes_mean): (f32, bool),
) -> Result<CudaStorage> {
    let launch @ Launch { float, count, width, .. } = Launch::like(x)?;
    let all = (count, width);
    let rows = [
        launch.rows(Some(x), all)?,
        launch.rows(Some(gradient), all)?,
        launch.rows(Some(weight), (1, width))?,
    ];
    let ((name, each), of_x) = (
        launch.kernel("normalize_gradient", &rows, width),
        launch.gpu.output(float, count * width)?,
    );
    let arguments: [&dyn Argument; _] = [
        &rows[0],
        &rows[1],
        &rows[2],
        &(width as u32),
        &epsilon,
        &u32::from(removes_mean),
        &of_x.at,
    ];
    // SAFETY: the operands were checked, and the result sized.
    unsafe { launch.gpu.launch(&KERNELS, name, launch.grid(width / each, 0), &arguments) }?;
    launch.gpu.finish(of_x)
}

/// The gradients of an activation's input and of its factors.
pub fn activate_gradient(
    curve: Curve,
    x: Input,
    factors: Option<Input>,
    gradient: Input,
) -> Result<(CudaStorage, Option<CudaStorage>)> {
    let launch @ Launch { float, count, width, .. } = Launch::like(x)?;
    let (gpu, all) = (&launch.gpu, (count, width));
    let rows =
        [launch.rows(Some(x), all)?, launch.rows(factors, all)?, launch.rows(Some(gradient), all)?];
    let (of_x, of_factors) = (
        gpu.output(float, count * width)?,
        factors.map(|_| gpu.output(float, count * width)).transpose()?,
    );
    let ((name, each), second) = (
        launch.kernel("activate_gradient", &rows, width),
        of_factors.as_ref().map_or(0, |own| own.at),
    );
    let arguments: [&dyn Argument; _] =
        [&rows[0], &rows[1], &rows[2], &(width as u32), &(curve as u32), &of_x.at, &second];
    // SAFETY: the operands were checked, and the results sized.
    unsafe { gpu.launch(&KERNELS, name, launch.grid(width / each, 0), &arguments) }?;
    Ok((gpu.finish(of_x)?, of_factors.map(|own| gpu.finish(own)).transpose()?))
}

/// Rotates the heads of `x` by waves of `[tokens, size / 2]`.
pub fn turn(x: Input, [cosines, sines]: [Input; 2]) -> Result<CudaStorage> {
    let launch @ Launch { float, count, width, .. } = Launch::like(x)?;
    let (gpu, (tokens, half)) = (&launch.gpu, cosines.1.shape().dims2()?);
    ensure!(
        tokens * half > 0 && width.is_multiple_of(2 * half),
        "a kernel got rows of {width}: expected heads of {}",
        2 * half
    );
    let waves = [
        cosines.items(gpu, DType::F32, tokens * half)?,
        sines.items(gpu, DType::F32, tokens * half)?,
    ];
    let (rows, y) = (launch.rows(Some(x), (count, width))?, gpu.output(float, count * width)?);
    let ((name, each), sizes) =
        (launch.kernel("turn", &[rows], half), [tokens, 2 * half, width].map(|size| size as u32));
    let arguments: [&dyn Argument; _] =
        [&rows, &waves[0], &waves[1], &sizes[0], &sizes[1], &sizes[2], &y.at];
    // SAFETY: the operands were checked, and the result sized.
    unsafe { gpu.launch(&KERNELS, name, launch.grid(width / 2 / each, 0), &arguments) }?;
    gpu.finish(y)
}

/// The gradient of each row's divergence, and those in f32.
pub fn diverge(student: Input, teacher: Input) -> Result<[CudaStorage; 2]> {
    let launch @ Launch { float, count, width, .. } = Launch::like(student)?;
    let rows =
        [launch.rows(Some(student), (count, width))?, launch.rows(Some(teacher), (count, width))?];
    let (gpu, (name, each)) = (&launch.gpu, launch.kernel("diverge", &rows, width));
    let (gradient, losses) = (gpu.output(float, count * width)?, gpu.output_of::<f32>(count)?);
    // With large blocks few rows are in flight, so that the second pass finds them in L2.
    let grid = Grid::new([count, 1], [(width / each).next_multiple_of(32).min(1024), 1, 1]);
    // SAFETY: the operands were checked, and the results sized.
    unsafe {
        gpu.launch(
            &KERNELS,
            name,
            grid,
            &[&rows[0], &rows[1], &(width as u32), &gradient.at, &losses.at],
        )
    }?;
    Ok([gpu.finish(gradient)?, gpu.finish(losses)?])
}

/// A token for each row of contiguous f32 logits.
pub fn draw(logits: Input, seed: u64) -> Result<CudaStorage> {
    let Launch { gpu, count, width, .. } = Launch::like(logits)?;
    let (at, tokens) =
        (logits.items(&gpu, DType::F32, count * width)?, gpu.output_of::<u32>(count)?);
    // SAFETY: the logits were checked, and the result sized.
    unsafe {
        gpu.launch(
            &KERNELS,
            "draw",
            Grid::new([count, 1], [512, 1, 1]),
            &[&at, &(width as u32), &seed, &tokens.at],
        )
    }?;
    gpu.finish(tokens)
}

/// Zeros of so many `elements`, with the values at their places.
///
/// # Safety
/// Each place is below `elements`.
pub unsafe fn spread(values: Input, places: Input, elements: usize) -> Result<CudaStorage> {
    let (gpu, count) = (values.gpu()?, values.count());
    let (values, places) = (values.all_values(&gpu)?, places.items(&gpu, DType::U32, count)?);
    let (mut dense, name) =
        (gpu.output(values.float, elements)?, format!("spread_{}", values.float.name()));
    gpu.clear(&mut dense)?;
    // SAFETY: the caller's.
    unsafe {
        gpu.launch(
            &KERNELS,
            name,
            Grid::threads(count),
            &[&values.at, &places, &(count as u64), &dense.at],
        )
    }?;
    gpu.finish(dense)
}

/// The elements at some places.
///
/// # Safety
/// Each place is inside `dense`.
pub unsafe fn collect(dense: Input, places: Input) -> Result<CudaStorage> {
    let (gpu, count) = (dense.gpu()?, places.count());
    let (dense, places) = (dense.all_values(&gpu)?, places.items(&gpu, DType::U32, count)?);
    let (values, name) =
        (gpu.output(dense.float, count)?, format!("collect_{}", dense.float.name()));
    // SAFETY: the caller's.
    unsafe {
        gpu.launch(
            &KERNELS,
            name,
            Grid::threads(count),
            &[&dense.at, &places, &(count as u64), &values.at],
        )
    }?;
    gpu.finish(values)
}
