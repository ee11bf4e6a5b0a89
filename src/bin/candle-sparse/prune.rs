//! `candle-sparse prune`.

use crate::output::{Progress, Report, bytes, percent, printable, shape, sparsity, table};
use crate::{DeviceOption, run, source, text};
use anyhow::{Result, bail, ensure};
use candle_core::{Device, Tensor};
use candle_sparse::Pattern;
use candle_sparse::calibrate::Method;
use candle_sparse::io::{Checkpoint, CheckpointWriter};
use candle_sparse::models::{Config, Llama, Pruner, Sampler};
use globset::Glob;
use serde_json::json;
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
pub struct Options {
    model: String,
    /// Such as 0.5, 50%, row:0.5, 2:4, block:16x16:0.75 or within:2x2:0.5.
    #[arg(long, value_name = "P")]
    pattern: Pattern,
    /// The folder to write.
    #[arg(long, value_name = "DIR")]
    output: PathBuf,
    /// magnitude, wanda, sparsegpt or refit.
    #[arg(long, value_name = "M", default_value_t)]
    method: Method,
    /// UTF-8 text like that which the model will see. Without it, the model writes its own.
    #[arg(long, value_name = "FILE")]
    calibration: Option<PathBuf>,
    #[command(flatten)]
    windows: text::Windows,
    /// Prune the layers whose names match, in place of all but the embeddings and heads. Repeatable.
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

pub fn run(options: &Options) -> Result<Report> {
    let (device, folder) = (options.device.open()?, source::locate(&options.model)?);
    let checkpoint = Checkpoint::open(&folder)?;
    let pruner = filtered(Pruner::new(&checkpoint, &options.pattern, options.method)?, options)?;
    if let Some(prompt) = &options.prompt {
        run::check_prompt(&folder, prompt)?;
    }
    let mut writer = CheckpointWriter::new(&checkpoint, &options.output, options.force)?;
    let windows = (options.method != Method::Magnitude)
        .then(|| calibration(options, &checkpoint, &folder, &device))
        .transpose()?;

    let (mut progress, mut layers, mut rows) =
        (Progress::new("pruning layers", pruner.chosen().len()), Vec::new(), Vec::new());
    let (stored, mut before, mut after) = (checkpoint.layers()?, 0, 0);
    pruner.run(windows.as_ref(), &device, |name, weight, error| {
        let was = stored.iter().find(|layer| layer.name() == name).map_or(0, |layer| layer.size_in_bytes());
        let (is, share) = (writer.put(name, &weight, &options.pattern)?, sparsity(&weight));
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
    text += &format!(
        "\npruned layers: {}\nwhole model: {}, in {:?}",
        change(before, after),
        change(model_before, model_after),
        options.output
    );
    let mut json = json!({
        "pattern": options.pattern.to_string(), "method": options.method.to_string(), "layers": layers,
        "bytes_before": model_before, "bytes_after": model_after,
    });
    if let Some(prompt) = &options.prompt {
        let sample = run::sample(&options.output, prompt, options.seed, &device)?;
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

/// `[windows, tokens]`.
fn calibration(
    options: &Options,
    checkpoint: &Checkpoint,
    folder: &Path,
    device: &Device,
) -> Result<Tensor> {
    let config = Config::from_json(&checkpoint.config()?)?;
    let (count, length) = options.windows.dims(config.context())?;
    let Some(path) = &options.calibration else {
        ensure!(
            config.is_decoder(),
            "an encoder cannot write its own calibration: expected --calibration FILE, or --method magnitude"
        );
        // Packed layers stay in the file's 16 bits on the CPU, where Candle's would be widened.
        let whole = Pattern::unstructured(0.0)?;
        let vb = checkpoint.var_builder(source::fastest_dtype(device), device);
        let vb = candle_sparse::pruned(vb, |name| {
            (device.is_cpu() && name.contains("layers")).then_some(whole)
        });
        let (sampler, mut progress) = (
            Sampler::new(1.0, 0.0, options.seed)?,
            Progress::new("writing calibration text", count * length),
        );
        return Ok(Llama::load(vb, &config)?.with_cuda_graphs().write_texts(
            count,
            length,
            sampler,
            |tokens| progress.advance(tokens),
        )?);
    };
    let tokenizer = source::tokenizer(folder)?;
    // An encoder has only ever seen texts between its two marks.
    let (first, last) = match source::encode(&tokenizer, "", true)?[..] {
        [first, last] if !config.is_decoder() && length > 2 => (vec![first], vec![last]),
        _ => (vec![], vec![]),
    };
    let inner = length - first.len() - last.len();
    let tokens = text::windows(path, &tokenizer, (count, inner))?;
    let framed = tokens.chunks(inner).flat_map(|window| [&first, window, &last].concat());
    Ok(Tensor::from_iter(framed, device)?.reshape((count, length))?)
}
