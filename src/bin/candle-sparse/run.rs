//! `candle-sparse eval` and `candle-sparse generate`.

use crate::output::{Progress, Report, printable};
use crate::{DeviceOption, source, text};
use anyhow::{Result, ensure};
use candle_core::Device;
use candle_sparse::io::Checkpoint;
use candle_sparse::models::{Config, Llama, Sampler};
use serde_json::json;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Instant;
use tokenizers::Tokenizer;

const TEMPERATURE: f64 = 0.7;
/// Tokens that are less than this share as likely as the best one are never drawn.
const CUTOFF: f64 = 0.05;
const TOKENS: usize = 80;

#[derive(clap::Args)]
pub struct EvalOptions {
    model: String,
    /// UTF-8 text.
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    #[command(flatten)]
    windows: text::Windows,
    #[command(flatten)]
    device: DeviceOption,
}

#[derive(clap::Args)]
pub struct GenerateOptions {
    model: String,
    #[arg(long, value_name = "TEXT")]
    prompt: String,
    /// The most tokens to add.
    #[arg(long, value_name = "N", default_value_t = TOKENS)]
    tokens: usize,
    /// 0 always takes the likeliest token.
    #[arg(long, value_name = "T", default_value_t = TEMPERATURE)]
    temperature: f64,
    #[arg(long, value_name = "S", default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    device: DeviceOption,
}

/// All that is quick to read, so that a bad argument is refused before the weights load.
struct Decoder {
    checkpoint: Checkpoint,
    config: Config,
    tokenizer: Tokenizer,
}

impl Decoder {
    fn open(folder: &Path) -> Result<Self> {
        let checkpoint = Checkpoint::open(folder)?;
        let config = Config::from_checkpoint(&checkpoint)?;
        ensure!(
            config.is_decoder(),
            "a BERT model predicts no next token: expected llama, mistral, qwen2 or qwen3"
        );
        Ok(Self { checkpoint, config, tokenizer: source::tokenizer(folder)? })
    }

    fn load(&self, device: &Device) -> Result<Llama> {
        let vb = self.checkpoint.var_builder(source::fastest_dtype(device), device);
        Ok(Llama::load(vb, &self.config)?.with_cuda_graphs())
    }

    fn prompt(&self, text: &str) -> Result<Vec<u32>> {
        let (tokens, most) = (source::encode(&self.tokenizer, text, true)?, self.config.context());
        ensure!(
            (1..=most).contains(&tokens.len()),
            "a prompt of {} tokens: expected 1 to {most}",
            tokens.len()
        );
        Ok(tokens)
    }

    /// Gives `each` every new token's text, which is empty while a letter is incomplete.
    fn write(
        &self,
        prompt: &str,
        most: usize,
        sampler: Sampler,
        device: &Device,
        mut each: impl FnMut(&str) -> Result<()>,
    ) -> Result<()> {
        let (prompt, mut stream) = (self.prompt(prompt)?, self.tokenizer.decode_stream(true));
        let mut decode = |token: u32| {
            stream.step(token).map(Option::unwrap_or_default).map_err(anyhow::Error::msg)
        };
        prompt.iter().try_for_each(|&token| decode(token).map(drop))?;
        self.load(device)?
            .generate(&prompt, sampler)
            .take(most)
            .try_for_each(|token| each(&decode(token?)?))
    }
}

pub fn eval(options: &EvalOptions) -> Result<Report> {
    let (device, decoder) =
        (options.device.open()?, Decoder::open(&source::locate(&options.model)?)?);
    let (count, length) = options.windows.dims(decoder.config.context())?;
    let tokens = text::windows(&options.text, &decoder.tokenizer, (count, length))?;
    let (model, mut progress, mut loss) =
        (decoder.load(&device)?, Progress::new("evaluating windows", count), 0.0);
    for window in tokens.chunks(length) {
        loss += model.loss(window)? / count as f64;
        anyhow::ensure!(
            loss.is_finite(),
            "the model's loss is {loss}: check its weights and config.json"
        );
        progress.advance(1);
    }
    Ok(Report {
        text: format!("perplexity {:.2} over {count} windows of {length} tokens", loss.exp()),
        json: json!({"perplexity": loss.exp(), "tokens": tokens.len(), "windows": count, "window": length}),
    })
}

pub fn generate(options: &GenerateOptions, streams: bool) -> Result<Report> {
    let (device, decoder) =
        (options.device.open()?, Decoder::open(&source::locate(&options.model)?)?);
    let (sampler, mut text, mut times) =
        (Sampler::new(options.temperature, CUTOFF, options.seed)?, String::new(), Vec::new());
    decoder.write(&options.prompt, options.tokens, sampler, &device, |piece| {
        if streams {
            let lead = if times.is_empty() { options.prompt.as_str() } else { "" };
            write!(std::io::stdout(), "{}{}", printable(lead), printable(piece))?;
            std::io::stdout().flush()?;
        }
        times.push(Instant::now());
        text += piece;
        Ok(())
    })?;
    // The first token also pays for the prompt, so the clock starts after it.
    let speed = if let [first, .., last] = times[..] {
        Some((times.len() - 1) as f64 / (last - first).as_secs_f64())
    } else {
        None
    };
    Ok(Report {
        text: format!(
            "\n\n{} tokens{}",
            times.len(),
            speed.map_or(String::new(), |speed| format!(", {speed:.1} tokens a second"))
        ),
        json: json!({"text": text, "tokens": times.len(), "tokens_per_second": speed}),
    })
}

pub fn check_prompt(folder: &Path, prompt: &str) -> Result<()> {
    Decoder::open(folder)?.prompt(prompt).map(drop)
}

/// What a model adds to a prompt, with the usual settings.
pub fn sample(folder: &Path, prompt: &str, seed: u64, device: &Device) -> Result<String> {
    let mut text = String::new();
    Decoder::open(folder)?.write(
        prompt,
        TOKENS,
        Sampler::new(TEMPERATURE, CUTOFF, seed)?,
        device,
        |piece| {
            text += piece;
            Ok(())
        },
    )?;
    Ok(text)
}
