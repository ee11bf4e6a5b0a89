//! `prune --min-agreement`: a few recipes, each made, timed and checked.

use crate::calibration::Texts;
use crate::check::Reference;
use crate::output::{bytes, table};
use crate::recipes::Recipes;
use crate::{bench, source};
use anyhow::Result;
use candle_core::Device;
use candle_sparse::io::Checkpoint;
use candle_sparse::models::{Config, Embedder};
use candle_sparse::tuning::Timer;
use serde_json::{Value, json};
use std::path::Path;
use std::time::Duration;

/// The recipes that pay for this kind of model on this device, the mildest first.
pub fn recipes(is_decoder: bool, device: &Device) -> Result<Vec<Recipes>> {
    let rungs: &[_] = match (is_decoder, device.is_cpu()) {
        (true, true) => &[
            ("0", "int8", None),
            ("0", "int4", None),
            ("0", "int4", Some(0.25)),
            ("2:4", "int4", None),
        ],
        (false, true) => &[("0", "int8", None), ("8:16", "int8", None), ("4:16", "int8", None)],
        (true, false) => &[
            ("0", "int8", None),
            ("0", "int4", None),
            ("2:4", "int8", None),
            ("2:4", "int4", None),
        ],
        (false, false) => &[("0", "int8", None), ("2:4", "exact", None), ("2:4", "int8", None)],
    };
    let parsed = |&(pattern, values, skip_inputs): &(&str, &str, _)| {
        Ok(Recipes { patterns: vec![pattern.parse()?], values: vec![values.parse()?], skip_inputs })
    };
    rungs.iter().map(parsed).collect()
}

/// Texts a second, or a decoder's tokens as it writes.
fn speed(folder: &Path, reference: &Reference, device: &Device) -> Result<f64> {
    let checkpoint = Checkpoint::open(folder)?;
    Ok(if let Texts::Lines(lines) = &reference.held_out.texts {
        let (embedder, texts) = (
            Embedder::load(folder, device)?,
            Vec::from_iter(lines.iter().take(64).map(String::as_str)),
        );
        texts.len() as f64
            / Timer { device, copies: 1, effort: Duration::from_secs(1) }
                .eager(|_| embedder.embed(&texts))?
    } else {
        let (config, vb) = (
            Config::from_checkpoint(&checkpoint)?,
            checkpoint.var_builder(source::fastest_dtype(device), device),
        );
        let prompt = config.context().div_ceil(2).min(32);
        let figures = bench::measure(vb, &config, &[(prompt, prompt)], device)?.remove(0);
        figures.decoding.unwrap_or(figures.prefill)
    })
}

/// For `--time`: a line, and the same as JSON.
pub fn timed(
    [source, output]: [&Path; 2],
    reference: &Reference,
    device: &Device,
) -> Result<(String, Value)> {
    let (before, after) = (speed(source, reference, device)?, speed(output, reference, device)?);
    let (unit, key) = unit(matches!(reference.held_out.texts, Texts::Windows(_)));
    let line =
        format!("speed here: {before:.1} -> {after:.1} {unit} ({:.1} times)", after / before);
    Ok((line, json!({ key: {"before": before, "after": after} })))
}

/// A speed's title, and its key.
fn unit(is_decoder: bool) -> (&'static str, &'static str) {
    if is_decoder { ("tokens/s", "tokens_per_second") } else { ("texts/s", "texts_per_second") }
}

pub struct Rung {
    pub recipes: Recipes,
    pub agreement: f64,
    pub speed: f64,
    bytes: usize,
}

impl Rung {
    pub fn measure(
        recipes: Recipes,
        folder: &Path,
        reference: &Reference,
        device: &Device,
    ) -> Result<Self> {
        Ok(Self {
            recipes,
            agreement: reference.agreement(folder, device)?,
            speed: speed(folder, reference, device)?,
            bytes: Checkpoint::open(folder)?.size_in_bytes(),
        })
    }

    pub fn flags(&self) -> String {
        let ([pattern, values], skip) = (self.recipes.texts(), self.recipes.skip_inputs);
        let skip = skip.map(|share| format!(" --skip-inputs {share}")).unwrap_or_default();
        format!("--pattern {pattern} --values {values}{skip}")
    }
}

pub fn listed(rungs: &[Rung], is_decoder: bool) -> (String, Value) {
    let (title, key) = unit(is_decoder);
    let row = |rung: &Rung| {
        [
            rung.flags(),
            bytes(rung.bytes),
            format!("{:.1}", rung.speed),
            format!("{:.3}", rung.agreement),
        ]
    };
    let object = |rung: &Rung| {
        let [pattern, values] = rung.recipes.texts();
        json!({
            "pattern": pattern, "values": values, "skip_inputs": rung.recipes.skipped(),
            "bytes": rung.bytes, key: rung.speed, "agreement": rung.agreement,
        })
    };
    (
        table(["recipe", "bytes", title, "agreement"], rungs.iter().map(row)),
        rungs.iter().map(object).collect(),
    )
}
