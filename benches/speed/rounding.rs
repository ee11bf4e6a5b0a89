//! Candle's Q8_0, which is what a CPU user would otherwise choose.

use crate::Options;
use crate::support::*;
use anyhow::Result;
use candle_core::quantized::{GgmlDType, QMatMul, QTensor};
use candle_core::{DType, Device};
use candle_nn::VarBuilder;
use candle_sparse::io::Checkpoint;
use candle_sparse::models::Tokenizer;
use candle_sparse::models::{Config, Llama};
use candle_sparse::pipeline;
use candle_sparse::tuning::copies_for;

const CPU: &Device = &Device::Cpu;

pub fn print(options: &Options) -> Result<()> {
    let batches = batches(options, CPU);
    let (mut ratios, mut sizes) = (vec![Vec::new(); batches.len()], Vec::new());
    for dims in shapes(options, CPU) {
        let weight = normal(dims, options.dtype.unwrap_or(DType::BF16), CPU)?;
        let quantise = || QTensor::quantize(&weight, GgmlDType::Q8_0);
        let bytes = quantise()?.storage_size_in_bytes();
        let theirs = (0..copies_for(bytes)).map(|_| QMatMul::from_qtensor(quantise()?));
        let theirs = theirs.collect::<Result<Vec<_>, _>>()?;
        let ours = sparse_copies(&weight, &"0.5".parse()?, options.values)?;
        sizes.push(ours[0].weight().size_in_bytes() as f64 / bytes as f64);
        for (&batch, ratios) in batches.iter().zip(&mut ratios) {
            let x = normal((batch, dims.1), DType::F32, CPU)?;
            ratios.push(time_layers(&theirs, &x)? / time_layers(&ours, &x)?);
        }
    }
    let title = format!(
        "16-bit weights at 50% over Q8_0, in {:.2} times its bytes",
        geometric_mean(&sizes)
    );
    print_header(&title, "batch", &batches);
    let cells: Vec<_> =
        ratios.iter().map(|ratios| format!("{:.2}", geometric_mean(ratios))).collect();
    println!("| speed-up | {} |", cells.join(" | "));
    if let (Some(model), Some(text)) = (&options.model, &options.text) {
        println!(
            "\nPerplexity under Q8_0: {:.2}",
            perplexity(model, &std::fs::read_to_string(text)?)?
        );
    }
    Ok(())
}

/// With the weights of each block rounded to Q8_0, over 32 windows of 512 tokens.
fn perplexity(name: &str, text: &str) -> Result<f64> {
    let folder = pipeline::fetch(name)?;
    let mut tensors = candle_core::safetensors::load(folder.join("model.safetensors"), CPU)?;
    for (_, tensor) in tensors.iter_mut().filter(|(name, _)| name.ends_with("proj.weight")) {
        *tensor = QTensor::quantize(tensor, GgmlDType::Q8_0)?.dequantize(CPU)?;
    }
    let config = Config::from_json(&Checkpoint::open(&folder)?.config()?)?;
    let model = Llama::load(VarBuilder::from_tensors(tensors, DType::F32, CPU), &config)?;
    let tokens = Tokenizer::open(&folder)?.encode_plain(text)?;
    let losses = tokens.chunks_exact(512).take(32).map(|window| model.loss(window));
    let losses = losses.collect::<Result<Vec<_>, _>>()?;
    Ok((losses.iter().sum::<f64>() / losses.len() as f64).exp())
}
