//! `candle-sparse generate`.

use crate::flags::{DeviceOption, folder};
use crate::output::{Report, printable};
use anyhow::Result;
use candle_sparse::pipeline::{Generation, Generator};
use serde_json::json;
use std::io::Write;
use std::time::Instant;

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

pub fn run(options: &Options, streams: bool) -> Result<Report> {
    let model = Generator::open(folder(&options.model)?, &options.device.open()?)?;
    let settings = Generation::default()
        .with_system(options.system.clone())
        .with_tokens(options.tokens)
        .with_temperature(options.temperature)
        .with_top_p(options.top_p)
        .with_repetition_penalty(options.repetition_penalty)
        .with_seed(options.seed);
    if !options.chat && model.has_chat_template() {
        eprintln!("hint: this model has a chat template. Add --chat to have it answer the prompt");
    }
    let (mut pieces, mut lead) = match options.chat {
        true => (model.answer(&options.prompt, &settings)?, ""),
        false => (model.continuation(&options.prompt, &settings)?, options.prompt.as_str()),
    };
    let (mut text, mut first) = (String::new(), None);
    for piece in &mut pieces {
        let piece = piece?;
        if streams {
            write!(
                std::io::stdout(),
                "{}{}",
                printable(std::mem::take(&mut lead)),
                printable(&piece)
            )?;
            std::io::stdout().flush()?;
        }
        // The first token also pays for the prompt, so the clock starts after it.
        first.get_or_insert_with(Instant::now);
        text += &piece;
    }
    let tokens = pieces.tokens();
    let speed = first
        .filter(|_| tokens > 1)
        .map(|first| (tokens - 1) as f64 / first.elapsed().as_secs_f64());
    Ok(Report {
        text: format!(
            "\n\n{tokens} tokens{}",
            speed.map_or(String::new(), |speed| format!(", {speed:.1} tokens a second"))
        ),
        json: json!({"text": text, "tokens": tokens, "prompt_tokens": pieces.prompt_tokens(), "tokens_per_second": speed}),
    })
}
