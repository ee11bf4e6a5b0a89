//! `candle-sparse prune`.

use crate::output::{Progress, Report, bytes, percent, printable, shape, sparsity, table};
use crate::{DeviceOption, calibration, decoder::Decoder, generate, source};
use anyhow::{Context, Result, bail, ensure};

use candle_sparse::calibrate::Method;
use candle_sparse::io::{Checkpoint, CheckpointWriter};
use candle_sparse::models::Pruner;
use candle_sparse::{Pattern, Precision};
use globset::Glob;
use serde_json::json;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Options {
    model: String,
    /// Such as 0.5, 50%, row:0.5, 2:4, block:16x16:0.75 or within:2x2:0.5. With 0, no weight goes.
    #[arg(long, value_name = "P", required_unless_present_any = ["values", "skip_inputs"])]
    pattern: Option<Pattern>,
    /// How the kept weights are stored: exact, int8 or int4.
    #[arg(long, value_name = "V")]
    values: Option<Precision>,
    /// Have each layer skip about this share of its inputs, the smallest, such as 0.25.
    #[arg(long, value_name = "SHARE", value_parser = share)]
    skip_inputs: Option<f64>,
    /// The folder to write.
    #[arg(long, value_name = "DIR")]
    output: PathBuf,
    /// magnitude, wanda, sparsegpt or refit.
    #[arg(long, value_name = "M", default_value_t)]
    method: Method,
    #[command(flatten)]
    calibration: calibration::Options,
    /// Prune the layers whose names match, in place of all but the embeddings, heads and routers. Repeatable.
    #[arg(long, value_name = "GLOB")]
    include: Vec<Glob>,
    /// Leave the layers whose names match. Repeatable.
    #[arg(long, value_name = "GLOB")]
    exclude: Vec<Glob>,
    /// For the text that the model writes.
    #[arg(long, value_name = "S", default_value_t = 0)]
    seed: u64,
    /// Replace a model that is already in the output folder.
    #[arg(long)]
    force: bool,
    /// At the end, have the pruned model continue this text.
    #[arg(long, value_name = "TEXT")]
    prompt: Option<String>,
    #[command(flatten)]
    device: DeviceOption,
}

/// As a pattern's share is written: 0.25, or 25%.
fn share(text: &str) -> Result<f64> {
    let share = text
        .parse::<Pattern>()
        .ok()
        .filter(|_| !text.contains(':'))
        .map(|pattern| pattern.sparsity());
    share
        .filter(|&share| share < 1.0)
        .context("expected a share from 0 and below 1, such as 0.25 or 25%")
}

pub fn run(options: &Options) -> Result<Report> {
    let pattern = options.pattern.unwrap_or(Pattern::unstructured(0.0)?);
    let (values, skipped) =
        (options.values.unwrap_or_default(), options.skip_inputs.unwrap_or(0.0));
    ensure!(
        skipped == 0.0 || pattern.sparsity() == 0.0,
        "--skip-inputs with the pattern {pattern}: expected --pattern 0, since a layer that skips inputs is dense"
    );
    let (device, folder) = (options.device.open()?, source::locate(&options.model)?);
    let checkpoint = Checkpoint::open(&folder)?;
    let pruner = filtered(
        Pruner::new(&checkpoint, &pattern, options.method)?.with_precision(values)?,
        options,
    )?;
    if let Some(prompt) = &options.prompt {
        Decoder::open(&folder)?.prompt(prompt)?;
    }
    let mut writer = CheckpointWriter::new(&checkpoint, &options.output, options.force)?;
    let windows = (options.method != Method::Magnitude || skipped > 0.0)
        .then(|| {
            calibration::tokens(
                &options.calibration,
                (options.seed, pattern.sparsity() > 0.0),
                &checkpoint,
                &folder,
                &device,
            )
        })
        .transpose()?;

    let (mut progress, mut layers, mut rows) =
        (Progress::new("pruning layers", pruner.chosen().len()), Vec::new(), Vec::new());
    let (stored, mut before, mut after) = (checkpoint.layers()?, 0, 0);
    pruner.run_on_texts(&windows.unwrap_or_default(), skipped, &device, |name, weight, error, threshold| {
        let was = stored.iter().find(|layer| layer.name() == name).map_or(0, |layer| layer.size_in_bytes());
        let (is, share) = (writer.put(name, &weight, &pruner.pattern_of(name))?, sparsity(&weight));
        if threshold > 0.0 {
            writer.put_input_threshold(name, threshold, skipped)?;
        }
        (before, after) = (before + was, after + is);
        layers.push(json!({"name": name, "shape": weight.dims(), "sparsity": share, "error": error, "bytes_before": was, "bytes_after": is}));
        rows.push([name.into(), shape(weight.dims()), percent(share), format!("{error:.3}"), bytes(was), bytes(is)]);
        progress.advance(1);
        Ok(())
    })?;
    drop(progress);
    let (model_before, model_after) = (checkpoint.size_in_bytes(), writer.finish()?);
    let change = |from, to| {
        format!("{} -> {} ({})", bytes(from), bytes(to), percent(to as f64 / from as f64))
    };
    let mut text = table(["layer", "shape", "sparsity", "error", "before", "after"], rows);
    let left_out = pruner.left_out()?;
    text += &left_out_lines(&left_out);
    text += &format!(
        "\npruned layers: {}\nwhole model: {}, in {:?}",
        change(before, after),
        change(model_before, model_after),
        options.output
    );
    let mut json = json!({
        "pattern": pattern.to_string(), "values": values.to_string(), "skip_inputs": skipped, "method": options.method.to_string(), "layers": layers,
        "bytes_before": model_before, "bytes_after": model_after,
        "left_out": Vec::from_iter(left_out.iter().map(|(name, reason)| json!({"name": name, "reason": reason}))),
    });
    if let Some(prompt) = &options.prompt {
        let sample = generate::sample(&options.output, prompt, options.seed, &device)?;
        text += &format!("\n\n{}", printable(&format!("{prompt}{sample}")));
        json["text"] = sample.into();
    }
    Ok(Report { text, json })
}

fn filtered(pruner: Pruner, options: &Options) -> Result<Pruner> {
    let globs: Vec<_> =
        options.include.iter().chain(&options.exclude).map(Glob::compile_matcher).collect();
    let (mut is_used, mut example) = (vec![false; globs.len()], String::new());
    let pruner = pruner.choosing(|name, is_usual| {
        let matches: Vec<_> = globs
            .iter()
            .map(|glob| glob.is_match(name) || glob.is_match(format!("{name}.weight")))
            .collect();
        is_used.iter_mut().zip(&matches).for_each(|(is_used, matches)| *is_used |= matches);
        if is_usual {
            example = name.into();
        }
        let (included, excluded) = matches.split_at(options.include.len());
        (included.contains(&true) || included.is_empty() && is_usual) && !excluded.contains(&true)
    });
    if let Some(unused) = is_used.iter().position(|is_used| !is_used) {
        bail!(
            "the filter {:?} matches no layer: expected one for whole names like {example:?}",
            globs[unused].glob().glob()
        );
    }
    ensure!(globs.is_empty() || !pruner.chosen().is_empty(), "the filters leave no layer to prune");
    Ok(pruner)
}

/// A line for each reason, in which names that differ only by their numbers stand once.
fn left_out_lines(left_out: &[(String, &str)]) -> String {
    let mut reasons = BTreeMap::<_, BTreeSet<_>>::new();
    for (name, reason) in left_out {
        let parts =
            name.split('.').map(|part| if part.parse::<u64>().is_ok() { "*" } else { part });
        reasons
            .entry(reason)
            .or_default()
            .insert(parts.collect::<Vec<_>>().join(".").escape_debug().to_string());
    }
    let line = |(reason, names): (_, BTreeSet<_>)| {
        format!("\nleft dense, as {reason}: {}", Vec::from_iter(names).join(", "))
    };
    reasons.into_iter().map(line).collect()
}
