//! Images and speech, with every layer in int8.

use crate::share_equal;
use anyhow::{Result, ensure};
use candle_core::{D, DType, Tensor, safetensors};
use candle_sparse::{Precision, TrackedLayers, calibrate::Method, io::Checkpoint, tracked};
use candle_transformers::models::{vit, whisper};
use std::path::Path;
use stock::CPU;

/// Rounds the layers on some inputs, and checks how many top choices stay on the others.
fn check(
    layers: &TrackedLayers,
    inputs: &[Vec<Tensor>],
    samples: usize,
    mut run: impl FnMut(&[Tensor]) -> candle_core::Result<Tensor>,
) -> Result<()> {
    let (samples, others) = inputs.split_at(samples);
    let mut all = |inputs: &[Vec<Tensor>]| {
        Tensor::cat(&inputs.iter().map(|own| run(own)).collect::<Result<Vec<_>, _>>()?, 0)
    };
    let (before, dense) = (all(others)?.argmax(D::Minus1)?, "0".parse()?);
    layers.compress(|_| Some((dense, Precision::Int8)), Method::Wanda, || all(samples))?;
    let share = share_equal(&before, &all(others)?.argmax(D::Minus1)?)?;
    println!("{share:.4} of {} top choices stay", before.elem_count());
    ensure!(share >= 0.97, "expected 0.97");
    Ok(())
}

pub fn vit(folder: &Path, inputs: &Path) -> Result<()> {
    let (checkpoint, images) =
        (Checkpoint::open(folder)?, &safetensors::load(inputs, CPU)?["images"]);
    let (vb, layers) = tracked(checkpoint.var_builder(DType::F32, CPU));
    let model = vit::Model::new(&serde_json::from_str(&checkpoint.config()?)?, 1000, vb)?;
    let batches =
        Vec::from_iter(images.chunk(images.dim(0)? / 8, 0)?.into_iter().map(|batch| vec![batch]));
    check(&layers, &batches, 1, |batch| model.forward(&batch[0]))
}

/// Each step follows the tokens that the dense model wrote.
pub fn whisper(folder: &Path, inputs: &Path) -> Result<()> {
    /// Those that say the language and the task, whose successors are no choice of the model's.
    const PROMPT: usize = 3;
    let (checkpoint, tensors) = (Checkpoint::open(folder)?, safetensors::load(inputs, CPU)?);
    let (vb, layers) = tracked(checkpoint.var_builder(DType::F32, CPU));
    let mut model =
        whisper::model::Whisper::load(&vb, serde_json::from_str(&checkpoint.config()?)?)?;
    let clip = |index| {
        ["sound", "tokens"].map(|part| tensors[&format!("{part}.{index}")].clone()).to_vec()
    };
    check(&layers, &Vec::from_iter((0..tensors.len() / 2).map(clip)), 1, |clip| {
        let states =
            model.decoder.forward(&clip[1], &model.encoder.forward(&clip[0], true)?, true)?;
        model.decoder.final_linear(&states.narrow(1, PROMPT, states.dim(1)? - PROMPT)?)?.squeeze(0)
    })
}
