//! Runs a decoder on several GPUs, with one process for each.
//!
//! `cargo run --release --features nccl --example tensor_parallel -- --ranks 2 --model FOLDER`

mod support;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device};
use candle_sparse::io::Checkpoint;
use candle_sparse::models::Tokenizer;
use candle_sparse::models::{Config, Llama, NcclRanks, Sampler};
use candle_sparse::pipeline;
use clap::Parser;
use std::net::SocketAddr;
use std::process::Command;
use std::sync::Arc;

#[derive(Parser)]
struct Options {
    /// A name on the Hugging Face hub, or a folder.
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-1.7B")]
    model: String,
    /// How many GPUs. It must divide the model's key and value heads.
    #[arg(long, default_value_t = 1)]
    ranks: usize,
    /// Run this rank alone, and start no other.
    #[arg(long)]
    rank: Option<usize>,
    /// The number of its GPU [default: the rank].
    #[arg(long, requires = "rank")]
    gpu: Option<usize>,
    /// Where rank 0 listens.
    #[arg(long, default_value = "127.0.0.1:29500")]
    address: SocketAddr,
    #[arg(long, default_value = "The three largest cities of Europe are")]
    prompt: String,
    #[arg(long, default_value_t = 50)]
    tokens: usize,
}

fn run(options: &Options, rank: usize) -> Result<()> {
    let (device, folder) =
        (Device::new_cuda(options.gpu.unwrap_or(rank))?, pipeline::fetch(&options.model)?);
    let ranks = Arc::new(NcclRanks::join(options.address, rank, options.ranks, &device)?);
    let (checkpoint, tokenizer) = (Checkpoint::open(&folder)?, Tokenizer::open(&folder)?);
    let (vb, config) =
        (checkpoint.var_builder(DType::BF16, &device), Config::from_checkpoint(&checkpoint)?);
    let model = Llama::load_parallel(vb, &config, ranks)?;
    eprintln!("rank {rank} holds {} MB", model.size_in_bytes() / 1_000_000);

    // All ranks get the same logits, so with one seed they choose the same tokens.
    let (prompt, sampler) = (tokenizer.encode(&options.prompt)?, Sampler::new(0.0, 0.0, 0)?);
    let tokens: Vec<_> =
        model.generate(&prompt, sampler).take(options.tokens).collect::<Result<_, _>>()?;
    if rank == 0 {
        println!("{}{}", options.prompt, tokenizer.decode(&tokens)?);
    }
    Ok(())
}

fn main() -> Result<()> {
    let options = Options::parse();
    if let Some(rank) = options.rank {
        return run(&options, rank).with_context(|| format!("rank {rank}"));
    }
    // One download serves all.
    pipeline::fetch(&options.model)?;
    let start = |rank: usize| {
        Command::new(std::env::current_exe()?)
            .args(std::env::args_os().skip(1))
            .arg(format!("--rank={rank}"))
            .spawn()
    };
    let mut children = (0..options.ranks).map(start).collect::<Result<Vec<_>, _>>()?;
    let ends = children.iter_mut().map(|child| child.wait()).collect::<Result<Vec<_>, _>>()?;
    ensure!(ends.iter().all(|end| end.success()), "a rank failed");
    Ok(())
}
