//! The time to prune one large decoder block with calibration, and the quality of pruning through `tracked`.

use crate::Options;
use crate::model::RandomWeights;
use crate::support::*;
use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_sparse::Pattern;
use candle_sparse::calibrate::Method;
use candle_sparse::io::Checkpoint;
use candle_sparse::models::Tokenizer;
use candle_sparse::models::{Cache, Config, Llama, Pruner};
use candle_sparse::pipeline;
use std::time::Instant;

pub fn print(device: &Device) -> Result<()> {
    let (vocabulary, folder) = (16384, tempfile::tempdir()?);
    let (config, weights) = (llama_3_8b(1, vocabulary), RandomWeights::kept());
    Llama::load(weights.builder(DType::BF16, device), &Config::from_json(&config)?)?;
    weights.save(&folder.path().join("model.safetensors"))?;
    std::fs::write(folder.path().join("config.json"), config)?;
    let checkpoint = Checkpoint::open(folder.path())?;
    let windows = Tensor::arange(0, vocabulary as u32, device)?.reshape((32, 512))?;
    print_header("One block of Llama-3-8B's shape, 32 x 512 tokens", "refit", ["seconds"]);
    for pattern in ["0.5", "2:4"] {
        let (pruner, start) =
            (Pruner::new(&checkpoint, &pattern.parse()?, Method::Refit)?, Instant::now());
        pruner.run(Some(&windows), device, |_, _, _| Ok(()))?;
        println!("| {pattern} | {:.1} |", start.elapsed().as_secs_f64());
    }
    Ok(())
}

/// On the first 32 windows of 512 tokens of each text, as the command line takes them.
pub fn print_tracked(options: &Options, device: &Device) -> Result<()> {
    let (Some(model), Some(calibration), Some(text)) =
        (&options.model, &options.calibration, &options.text)
    else {
        anyhow::bail!("expected --model, --calibration and --text")
    };
    let folder = pipeline::fetch(model)?;
    let (checkpoint, tokenizer) = (Checkpoint::open(&folder)?, Tokenizer::open(&folder)?);
    let windows = |path| {
        let tokens = tokenizer.encode_plain(&String::from_iter(
            std::fs::read_to_string(path)?.chars().take(150_000),
        ))?;
        anyhow::Ok(Tensor::new(tokens, device)?.narrow(0, 0, 32 * 512)?.reshape((32, 512))?)
    };
    let (vb, layers) =
        candle_sparse::tracked(checkpoint.var_builder(pipeline::activation_dtype(device), device));
    let (model, samples) =
        (Llama::load(vb, &Config::from_checkpoint(&checkpoint)?)?, windows(calibration)?);
    let (pattern, start) = (Pattern::unstructured(0.5)?, Instant::now());
    layers.prune(
        |name| name.contains("layers").then_some(pattern),
        Method::Refit,
        || model.hidden(&samples, &mut Cache::default()),
    )?;
    let seconds = start.elapsed().as_secs_f64();
    let loss = windows(text)?
        .to_vec2()?
        .iter()
        .map(|window| model.loss(window))
        .sum::<Result<f64, _>>()?
        / 32.0;
    println!("Through tracked, in {seconds:.0} s: perplexity {:.2}", loss.exp());
    Ok(())
}
