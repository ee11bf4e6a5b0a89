//! A decoder's folder, as the commands open it.

use crate::source;
use anyhow::{Result, ensure};
use candle_core::Device;
use candle_sparse::io::Checkpoint;
use candle_sparse::models::{Config, Llama, Sampler};
use std::path::Path;
use tokenizers::Tokenizer;

/// All that is quick to read, so that a bad argument is refused before the weights load.
pub struct Decoder {
    checkpoint: Checkpoint,
    pub config: Config,
    pub tokenizer: Tokenizer,
}

impl Decoder {
    pub fn open(folder: &Path) -> Result<Self> {
        let checkpoint = Checkpoint::open(folder)?;
        let config = Config::from_checkpoint(&checkpoint)?;
        ensure!(
            config.is_decoder(),
            "an encoder, such as BERT, predicts no next token: expected llama, mistral, qwen2 or qwen3"
        );
        Ok(Self { checkpoint, config, tokenizer: source::tokenizer(folder)? })
    }

    pub fn load(&self, device: &Device) -> Result<Llama> {
        let vb = self.checkpoint.var_builder(source::fastest_dtype(device), device);
        Ok(Llama::load(vb, &self.config)?.with_cuda_graphs())
    }

    /// The tokens of a plain prompt.
    pub fn prompt(&self, text: &str) -> Result<Vec<u32>> {
        self.checked(source::encode(&self.tokenizer, text, true)?)
    }

    pub fn checked(&self, prompt: Vec<u32>) -> Result<Vec<u32>> {
        let most = self.config.context();
        ensure!(
            (1..=most).contains(&prompt.len()),
            "a prompt of {} tokens: expected 1 to {most}",
            prompt.len()
        );
        Ok(prompt)
    }

    /// Gives `each` every new token's text, which is empty while a letter is incomplete.
    pub fn write(
        &self,
        prompt: &[u32],
        most: usize,
        sampler: Sampler,
        device: &Device,
        mut each: impl FnMut(&str) -> Result<()>,
    ) -> Result<()> {
        let mut stream = self.tokenizer.decode_stream(true);
        let mut decode = |token: u32| {
            stream.step(token).map(Option::unwrap_or_default).map_err(anyhow::Error::msg)
        };
        prompt.iter().try_for_each(|&token| decode(token).map(drop))?;
        self.load(device)?
            .generate(prompt, sampler)
            .take(most)
            .try_for_each(|token| each(&decode(token?)?))
    }
}
