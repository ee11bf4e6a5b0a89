//! Trains a top-k sparse autoencoder on the last hidden states of a real model.

mod support;

use anyhow::Result;
use candle_core::{DType, Module, Tensor, Var};
use candle_nn::{AdamW, Linear, Optimizer};
use candle_sparse::SparseActivations;
use candle_sparse::models::{Cache, Llama, Sampler};
use clap::Parser;
use rand::{SeedableRng, rngs::StdRng, seq::index::sample};

const BATCH: usize = 128;

#[derive(Parser)]
struct Options {
    #[command(flatten)]
    model: support::ModelOptions,
    #[arg(long, default_value_t = 2048)]
    features: usize,
    /// How many features a token may use.
    #[arg(long, default_value_t = 32)]
    k: usize,
    #[arg(long, default_value_t = 300)]
    steps: usize,
}

struct Autoencoder {
    encoder: Linear,
    /// `[features, hidden]`.
    decoder: Var,
    k: usize,
}

impl Autoencoder {
    fn encode(&self, x: &Tensor) -> Result<SparseActivations> {
        Ok(SparseActivations::top_k_signed(&self.encoder.forward(x)?, self.k)?)
    }

    /// The share of the variance that the reconstruction misses.
    fn loss(&self, x: &Tensor) -> Result<Tensor> {
        Ok(candle_nn::loss::mse(&self.encode(x)?.matmul(&self.decoder)?, x)?)
    }
}

fn main() -> Result<()> {
    let options = Options::parse();
    let source = options.model.open()?;
    let (model, device) = (Llama::load(source.vb.clone(), &source.config)?, &source.device);
    let states = |tokens: Tensor| {
        model.hidden(&tokens, &mut Cache::default())?.flatten_to(1)?.to_dtype(DType::F32)
    };
    // It trains on text that the model writes, and is judged on the story.
    let written = model.write_texts(32, 128, Sampler::new(1.0, 0.0, 0)?, |_| {})?;
    let (training, story) =
        (states(written)?, states(Tensor::new(&source.story[..], device)?.unsqueeze(0)?)?);
    let mean = training.mean_keepdim(0)?;
    let spread = training.broadcast_sub(&mean)?.sqr()?.mean_all()?.sqrt()?;
    let standard = |x: &Tensor| x.broadcast_sub(&mean)?.broadcast_div(&spread);
    let (training, story) = (standard(&training)?, standard(&story)?);

    let (tokens, hidden) = training.dims2()?;
    let directions =
        Tensor::randn(0f32, (hidden as f32).powf(-0.5), (options.features, hidden), device)?;
    let (encoder, decoder) = (Var::from_tensor(&directions)?, Var::from_tensor(&directions)?);
    let mut optimiser = AdamW::new_lr(vec![encoder.clone(), decoder.clone()], 2e-3)?;
    let autoencoder = Autoencoder {
        encoder: Linear::new(encoder.as_tensor().clone(), None),
        decoder,
        k: options.k,
    };
    let mut rng = StdRng::seed_from_u64(0);
    for step in 0..=options.steps {
        let rows = Tensor::from_iter(
            sample(&mut rng, tokens, BATCH).into_iter().map(|row| row as u32),
            device,
        )?;
        let loss = autoencoder.loss(&training.index_select(&rows, 0)?)?;
        if step % 50 == 0 {
            let (loss, held_out) =
                (loss.to_scalar::<f32>()?, autoencoder.loss(&story)?.to_scalar::<f32>()?);
            println!("step {step:4}: loss {loss:.3}, held out {held_out:.3}");
        }
        optimiser.backward_step(&loss)?;
    }
    let code = autoencoder.encode(&story)?;
    println!(
        "the story's features take {} bytes, and {} dense",
        code.size_in_bytes(),
        4 * code.dims().iter().product::<usize>()
    );
    Ok(())
}
