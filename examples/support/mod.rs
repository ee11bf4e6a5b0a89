//! What the examples on real models share.
#![allow(dead_code, reason = "each example uses a part")]

use anyhow::Result;
use candle_core::{Device, Tensor};
use candle_nn::VarBuilder;
use candle_sparse::io::Checkpoint;
use candle_sparse::models::Tokenizer;
use candle_sparse::models::{Cache, Config, Llama};
use candle_sparse::pipeline;
use std::time::Instant;

pub const STORY: &str = include_str!("story.txt");

#[derive(clap::Args)]
pub struct ModelOptions {
    /// A name on the Hugging Face hub, or a folder.
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M")]
    model: String,
    /// auto, cpu, cuda or cuda:N.
    #[arg(long, default_value = "auto")]
    device: String,
}

pub struct Source {
    pub vb: VarBuilder<'static>,
    pub config: Config,
    pub tokenizer: Tokenizer,
    pub device: Device,
    /// The tokens of `STORY`.
    pub story: Vec<u32>,
}

impl ModelOptions {
    pub fn open(&self) -> Result<Source> {
        // SAFETY: the examples use the GPU from one thread.
        unsafe { candle_sparse::models::allow_cuda_graphs() };
        let (device, folder) = (pipeline::device(&self.device)?, pipeline::fetch(&self.model)?);
        let (checkpoint, tokenizer) = (Checkpoint::open(&folder)?, Tokenizer::open(&folder)?);
        Ok(Source {
            vb: checkpoint.var_builder(pipeline::activation_dtype(&device), &device),
            config: Config::from_checkpoint(&checkpoint)?,
            story: tokenizer.encode_plain(STORY)?,
            tokenizer,
            device,
        })
    }
}

impl Source {
    pub fn perplexity(&self, model: &Llama) -> Result<f64> {
        Ok(model.loss(&self.story)?.exp())
    }

    /// Feeds the story a token at a time, so that every model does the same work.
    pub fn tokens_a_second(&self, model: &Llama) -> Result<f64> {
        let (mut cache, mut seconds) = (Cache::default(), Vec::new());
        for &token in &self.story[..64] {
            let start = Instant::now();
            model.next_logits(&Tensor::new(&[[token]], &self.device)?, &mut cache)?;
            self.device.synchronize()?;
            seconds.push(start.elapsed().as_secs_f64());
        }
        seconds.sort_by(f64::total_cmp);
        Ok(1.0 / seconds[seconds.len() / 2])
    }
}
