//! Calibrates candle-transformers' own ResNet on a folder of images, and prints its agreement and its speed.
//!
//! ```sh
//! candle-sparse adopt --path ../..
//! cargo run --release WEIGHTS IMAGES [PATTERN]
//! ```
//!
//! WEIGHTS is the folder of `timm/resnet50.a1_in1k` or `timm/resnet18.a1_in1k`. The pattern `0` gives dense int8.

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Module, Tensor};
use candle_sparse::{Pattern, Precision, calibrate::Method, io::Checkpoint, tracked};
use candle_transformers::models::resnet::{resnet18, resnet50};
use std::path::{Path, PathBuf};
use std::time::Instant;

/// Every other image is a sample, up to so many. The others judge the result.
const MOST_SAMPLES: usize = 128;

/// `[1, 3, 224, 224]`, from the middle of the picture, as the model was trained on.
fn pixels(path: &Path) -> Result<Tensor> {
    let open = || image::ImageReader::open(path)?.with_guessed_format()?.decode();
    let picture = open().with_context(|| format!("{path:?}"))?.resize_to_fill(
        236,
        236,
        image::imageops::CatmullRom,
    );
    let bytes = Tensor::from_vec(
        picture.crop_imm(6, 6, 224, 224).into_rgb8().into_raw(),
        (1, 224, 224, 3),
        &Device::Cpu,
    )?;
    let [mean, deviation] = [[123.7f32, 116.3, 103.5], [58.4, 57.1, 57.4]]
        .map(|colours| Tensor::new(&colours, &Device::Cpu));
    Ok(bytes
        .to_dtype(DType::F32)?
        .broadcast_sub(&mean?)?
        .broadcast_div(&deviation?)?
        .permute((0, 3, 1, 2))?
        .contiguous()?)
}

/// Each image's top class, and the milliseconds that one takes.
fn classify(model: &impl Module, images: &[Tensor]) -> Result<(Vec<u32>, f64)> {
    let start = Instant::now();
    let classes =
        images.iter().map(|image| model.forward(image)?.flatten_all()?.argmax(0)?.to_scalar());
    Ok((
        classes.collect::<Result<_, _>>()?,
        1e3 * start.elapsed().as_secs_f64() / images.len() as f64,
    ))
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [weights, folder, pattern @ ..] = &arguments[..] else {
        bail!("expected WEIGHTS IMAGES [PATTERN]")
    };
    let pattern: Pattern = pattern.first().map_or("0", String::as_str).parse()?;
    let entries = std::fs::read_dir(folder).with_context(|| format!("{folder:?}"))?;
    let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<PathBuf>>>()?;
    paths.retain(|path| {
        image::ImageFormat::from_path(path).is_ok_and(|format| format.reading_enabled())
    });
    paths.sort();
    ensure!(paths.len() >= 2, "{folder:?}: expected at least two JPEG or PNG images");
    let step = paths.len().div_ceil(2 * MOST_SAMPLES);
    let samples = Tensor::cat(
        &paths.iter().step_by(2 * step).map(|path| pixels(path)).collect::<Result<Vec<_>>>()?,
        0,
    )?;
    let others =
        paths.iter().skip(1).step_by(2).map(|path| pixels(path)).collect::<Result<Vec<_>>>()?;

    let (vb, layers) = tracked(Checkpoint::open(weights)?.var_builder(DType::F32, &Device::Cpu));
    let model = if vb.contains_tensor("layer1.0.conv3.weight") {
        resnet50(1000, vb)
    } else {
        resnet18(1000, vb)
    }?;
    let ((before, dense_time), dense_bytes) = (classify(&model, &others)?, layers.size_in_bytes());

    // The first convolution and the classifier are only rounded. Rounding alone needs no long fit.
    let (whole, method) =
        ("0".parse()?, if pattern.sparsity() > 0.0 { Method::Refit } else { Method::Wanda });
    let recipe = |name: &str| {
        Some((if name.starts_with("layer") { pattern } else { whole }, Precision::Int8))
    };
    layers.compress(recipe, method, || model.forward(&samples))?;

    let (after, time) = classify(&model, &others)?;
    let agreement = 100.0
        * before.iter().zip(&after).filter(|(old, new)| old == new).count() as f64
        / after.len() as f64;
    println!(
        "fitted to {} images, {agreement:.1}% of the top classes of {} others stay",
        samples.dim(0)?,
        others.len()
    );
    println!(
        "{time:.1} ms an image, {:.1} times as fast as our dense f32 layers",
        dense_time / time
    );
    println!(
        "{:.1} MB of weights, from {:.1}",
        layers.size_in_bytes() as f64 / 1e6,
        dense_bytes as f64 / 1e6
    );
    Ok(())
}
