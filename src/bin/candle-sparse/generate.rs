//! `candle-sparse generate`.

use crate::chat::{self, Template};
use crate::decoder::Decoder;
use crate::output::{Report, printable};
use crate::{DeviceOption, source};
use anyhow::{Context, Result, ensure};
use candle_core::Device;
use candle_sparse::models::Sampler;
use serde_json::json;
use std::io::Write;
use std::path::Path;
use std::time::Instant;

const TEMPERATURE: f64 = 0.7;
/// Tokens that are less than this share as likely as the best one are never drawn.
const CUTOFF: f64 = 0.05;
const TOKENS: usize = 80;
const CHAT_TOKENS: usize = 512;

#[derive(clap::Args)]
pub struct Options {
    model: String,
    #[arg(long, value_name = "TEXT")]
    prompt: String,
    /// Put the prompt into the model's chat template, and sample as its generation_config.json says.
    #[arg(long)]
    chat: bool,
    /// The system's message before the prompt.
    #[arg(long, value_name = "TEXT", requires = "chat")]
    system: Option<String>,
    /// The most tokens to add [default: 80, or 512 with --chat].
    #[arg(long, value_name = "N")]
    tokens: Option<usize>,
    /// 0 always takes the likeliest token [default: 0.7, or the model's own with --chat].
    #[arg(long, value_name = "T")]
    temperature: Option<f64>,
    /// Draw only among the likeliest tokens whose likelihoods add up to this share.
    #[arg(long, value_name = "P")]
    top_p: Option<f64>,
    /// Above 1, the tokens that the text already has become less likely.
    #[arg(long, value_name = "R")]
    repetition_penalty: Option<f64>,
    #[arg(long, value_name = "S", default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    device: DeviceOption,
}

impl Options {
    /// The sampler, and the most tokens to add.
    fn sampling(&self, folder: &Path) -> Result<(Sampler, usize)> {
        let path = folder.join("generation_config.json");
        let config = if self.chat {
            chat::settings(&path)?
        } else {
            json!({"do_sample": true, "temperature": TEMPERATURE, "min_p": CUTOFF, "top_k": 0, "max_new_tokens": TOKENS})
        };
        for (key, neutral) in [
            ("num_beams", 1.0),
            ("typical_p", 1.0),
            ("no_repeat_ngram_size", 0.0),
            ("epsilon_cutoff", 0.0),
            ("eta_cutoff", 0.0),
        ] {
            ensure!(
                config[key].as_f64().is_none_or(|value| value == neutral),
                "{path:?} sets {key}: expected sampling by temperature, top_p, top_k, min_p and repetition_penalty"
            );
        }
        // What it does not say is as in transformers.
        let number = |key: &str, usual: f64| config[key].as_f64().unwrap_or(usual);
        let samples = config["do_sample"] == true || self.top_p.is_some();
        let temperature =
            self.temperature.unwrap_or(if samples { number("temperature", 1.0) } else { 0.0 });
        let cutoff = if self.top_p.is_some() && !self.chat { 0.0 } else { number("min_p", 0.0) };
        let sampler = Sampler::new(temperature, cutoff, self.seed)?
            .with_top_k(number("top_k", 50.0) as usize)
            .with_top_p(self.top_p.unwrap_or(number("top_p", 1.0)))?
            .with_repetition_penalty(
                self.repetition_penalty.unwrap_or(number("repetition_penalty", 1.0)),
            )?;
        Ok((sampler, self.tokens.unwrap_or(number("max_new_tokens", CHAT_TOKENS as f64) as usize)))
    }
}

pub fn run(options: &Options, streams: bool) -> Result<Report> {
    let (device, folder) = (options.device.open()?, source::locate(&options.model)?);
    let (decoder, (sampler, most)) = (Decoder::open(&folder)?, options.sampling(&folder)?);
    let (prompt, mut lead) = if options.chat {
        let template = Template::of(&folder)?
            .context("--chat with a model that has no chat template: expected an instruct model")?;
        (
            decoder.checked(template.tokens(
                &decoder.tokenizer,
                options.system.as_deref(),
                &options.prompt,
            )?)?,
            "",
        )
    } else {
        if let Ok(Some(_)) = Template::of(&folder) {
            eprintln!(
                "hint: this model has a chat template. Add --chat to have it answer the prompt"
            );
        }
        (decoder.prompt(&options.prompt)?, options.prompt.as_str())
    };
    let (mut text, mut times) = (String::new(), Vec::new());
    decoder.write(&prompt, most, sampler, &device, |piece| {
        if streams {
            write!(
                std::io::stdout(),
                "{}{}",
                printable(std::mem::take(&mut lead)),
                printable(piece)
            )?;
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
        json: json!({"text": text, "tokens": times.len(), "prompt_tokens": prompt.len(), "tokens_per_second": speed}),
    })
}

/// What a model adds to a prompt, with the usual settings.
pub fn sample(folder: &Path, prompt: &str, seed: u64, device: &Device) -> Result<String> {
    let (decoder, mut text) = (Decoder::open(folder)?, String::new());
    decoder.write(
        &decoder.prompt(prompt)?,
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
