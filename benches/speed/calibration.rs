//! The time to prune one large decoder block with calibration.

use crate::model::RandomWeights;
use crate::support::*;
use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_sparse::calibrate::Method;
use candle_sparse::io::Checkpoint;
use candle_sparse::models::{Config, Llama, Pruner};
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
