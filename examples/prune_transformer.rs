//! Prunes a real model by magnitude as it loads, and shows it beside the dense one.

mod support;

use anyhow::Result;
use candle_core::Tensor;
use candle_sparse::Pattern;
use candle_sparse::models::{Bert, Llama, Sampler};
use clap::Parser;
use std::time::Instant;
use support::{ModelOptions, Source};

#[derive(Parser)]
struct Options {
    #[command(flatten)]
    model: ModelOptions,
    /// Such as 0.5, 2:4 or block:16x16:0.75.
    #[arg(long, default_value = "0.5")]
    pattern: Pattern,
    #[arg(long, default_value = "The town had one bridge, and")]
    prompt: String,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let (model, pattern) = (options.model.open()?, options.pattern);
    // The layers inside the blocks: the embedding and the head stay dense.
    let pruned =
        candle_sparse::pruned(model.vb.clone(), |name| name.contains("layer").then_some(pattern));
    let builders = [("dense".to_string(), model.vb.clone()), (pattern.to_string(), pruned)];
    if model.config.is_decoder() {
        compare_decoders(&model, builders, &options.prompt)?;
    } else {
        compare_encoders(&model, builders)?;
    }
    if model.device.is_cpu() {
        println!(
            "Dense layers are f32 here, as Candle needs. Sparse ones keep the file's 16 bits, if it has those."
        );
    }
    println!(
        "Magnitude pruning ruins a small model. `candle-sparse prune` and `tracked` calibrate, and keep it useful."
    );
    Ok(())
}

type Builders<'a> = [(String, candle_nn::VarBuilder<'a>); 2];

fn compare_decoders(model: &Source, builders: Builders, prompt: &str) -> Result<()> {
    let tokens = model.tokenizer.encode(prompt)?;
    let mut samples = Vec::new();
    println!("{:>18} {:>8} {:>10} {:>12}", "", "MB", "tokens/s", "perplexity");
    for (name, vb) in builders {
        let llama = Llama::load(vb, &model.config)?.with_cuda_graphs();
        let (speed, perplexity) = (model.tokens_a_second(&llama)?, model.perplexity(&llama)?);
        println!(
            "{name:>18} {:>8.1} {speed:>10.1} {perplexity:>12.1}",
            llama.size_in_bytes() as f64 / 1e6
        );
        let sample: Vec<u32> = llama
            .generate(&tokens, Sampler::new(0.7, 0.1, 0)?)
            .take(40)
            .collect::<Result<_, _>>()?;
        samples.push((name, model.tokenizer.decode(&sample)?));
    }
    for (name, sample) in samples {
        println!("\n{name}: {:?}", format!("{prompt}{sample}"));
    }
    println!();
    Ok(())
}

fn compare_encoders(model: &Source, builders: Builders) -> Result<()> {
    let tokens = Tensor::new(&model.story[..128], &model.device)?.unsqueeze(0)?;
    let mut dense = None;
    println!("{:>18} {:>8} {:>10} {:>18}", "", "MB", "tokens/s", "cosine with dense");
    for (name, vb) in builders {
        let bert = Bert::load(vb, &model.config)?;
        let embed = || -> Result<Vec<f32>> {
            let mean = bert
                .forward(&tokens, &tokens.zeros_like()?, None)?
                .to_dtype(candle_core::DType::F32)?
                .mean(1)?;
            Ok(mean.broadcast_div(&mean.sqr()?.sum_all()?.sqrt()?)?.flatten_all()?.to_vec1()?)
        };
        let (embedding, start) = (embed()?, Instant::now());
        (0..5).try_for_each(|_| embed().map(drop))?;
        let speed = 5.0 * 128.0 / start.elapsed().as_secs_f64();
        let cosine: f32 =
            dense.get_or_insert(embedding.clone()).iter().zip(&embedding).map(|(a, b)| a * b).sum();
        println!(
            "{name:>18} {:>8.1} {speed:>10.0} {cosine:>18.3}",
            bert.size_in_bytes() as f64 / 1e6
        );
    }
    Ok(())
}
