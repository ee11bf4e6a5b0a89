//! `candle-sparse bench`.

use crate::flags::{DeviceOption, folder};
use crate::output::{Report, bytes, table};
use crate::progress::listener;
use anyhow::Result;
use candle_sparse::pipeline::{Benchmark, LayerTimes, ModelTimes, activation_dtype};
use candle_sparse::{Pattern, Precision};
use serde_json::json;
use std::num::NonZeroUsize;

#[derive(clap::Args)]
pub struct Options {
    /// Without one, a layer of 4096 x 4096 is timed.
    model: Option<String>,
    /// What to prune to, by magnitude. Repeatable [default: a pruned model as it is, a dense one at 0.5].
    #[arg(long, value_name = "P")]
    pattern: Vec<Pattern>,
    /// What to round the kept weights to: exact, int8, int4 or fp8. Repeatable. A quantised one is also timed with
    /// no weight removed, as the control.
    #[arg(long, value_name = "V")]
    values: Vec<Precision>,
    /// Time a model's prompt of this many tokens, and decoding after it. Repeatable [default: a prompt of
    /// 256, and decoding from nothing].
    #[arg(long, value_name = "N", requires = "model")]
    prompt_tokens: Vec<NonZeroUsize>,
    /// Time a compressed model only as it is stored, without the dense controls.
    #[arg(long, requires = "model", conflicts_with_all = ["pattern", "values"])]
    as_stored: bool,
    #[command(flatten)]
    device: DeviceOption,
}

pub fn run(options: &Options) -> Result<Report> {
    let device = options.device.open()?;
    let benchmark = Benchmark::default()
        .with_patterns(options.pattern.clone())
        .with_values(options.values.clone())
        .with_prompt_tokens(Vec::from_iter(options.prompt_tokens.iter().map(|count| count.get())))
        .with_as_stored(options.as_stored);
    if let Some(model) = &options.model {
        return Ok(of_models(&benchmark.model(folder(model)?, &device, listener())?));
    }
    let (all, side) = (benchmark.layer(&device, listener())?, Benchmark::SIDE);
    let (dense, sparse) = (&all[0], &all[1..]);
    let row = |own: &LayerTimes| {
        let [one, some, many] =
            [0, 1, 2].map(|at| format!("{:.2}x", dense.seconds()[at] / own.seconds()[at]));
        let name = if own.values() == "exact" {
            own.pattern()
        } else {
            format!("{}, {}", own.pattern(), own.values())
        };
        [name, bytes(own.bytes()), one, some, many]
    };
    let rows = table(["pattern", "bytes", "batch 1", "16", "256"], sparse.iter().map(row));
    let (dtype, size) = (activation_dtype(&device).as_str(), bytes(dense.bytes()));
    Ok(Report {
        text: format!(
            "Speed-up over Candle's Linear, {side} x {side} in {dtype} ({size})\n\n{}",
            rows.trim_end()
        ),
        json: json!({"batches": Benchmark::BATCHES, "dense": dense, "sparse": sparse}),
    })
}

fn of_models(models: &[ModelTimes]) -> Report {
    let row = |own: &ModelTimes| {
        [
            own.name(),
            bytes(own.bytes()),
            format!("{:.2}", own.load_seconds()),
            own.prompt_tokens().to_string(),
            format!("{:.0}", own.prefill_tokens_per_second()),
            own.decode_tokens_per_second().map_or("-".into(), |speed| format!("{speed:.1}")),
        ]
    };
    let header = ["model", "bytes", "load, s", "prompt", "prefill, tokens/s", "decode, tokens/s"];
    Report {
        text: table(header, models.iter().map(row)).trim_end().into(),
        json: json!({"models": models}),
    }
}
