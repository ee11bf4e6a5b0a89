//! `candle-sparse prune`.

use crate::flags::{DeviceOption, Windows, folder};
use crate::output::{Report, bytes, percent, printable, shape, table};
use crate::picture::Picture;
use crate::progress::listener;
use anyhow::{Result, bail};
use candle_sparse::calibrate::Method;
use candle_sparse::pipeline::{
    Compressed, CompressedLayer, Compression, GeneralText, Generation, Generator, Recipe, Removal,
    Removed, Rule, Task, Trial,
};
use candle_sparse::{Pattern, Precision};
use serde_json::json;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Options {
    model: String,
    /// Such as 0.5, 50%, row:0.5, 2:4, block:16x16:0.75 or within:2x2:0.5. With 0, no weight goes. Repeat it as
    /// GLOB=P to give layers different ones: the first match wins.
    #[arg(long = "pattern", value_name = "[GLOB=]P", required_unless_present_any = ["values", "removals", "skip_inputs", "skip_neurons", "screen_head", "min_agreement"])]
    patterns: Vec<Rule<Pattern>>,
    /// How the kept weights are stored: exact, int8, int4 or fp8. It repeats as --pattern does.
    #[arg(long, value_name = "[GLOB=]V")]
    values: Vec<Rule<Precision>>,
    /// Remove whole parts: layers=SHARE, heads=SHARE or channels=SHARE. Repeat it for several kinds.
    #[arg(long = "remove", value_name = "KIND=SHARE")]
    removals: Vec<Removal>,
    /// Have the layers skip about this share of their inputs, the smallest, such as 0.25.
    #[arg(long, value_name = "SHARE", value_parser = share)]
    skip_inputs: Option<f64>,
    /// Have a decoder's gated MLPs and experts skip about this share of their neurons, such as 0.5.
    #[arg(long, value_name = "SHARE", value_parser = share)]
    skip_neurons: Option<f64>,
    /// Add a small copy of a decoder's rounded head, which picks the tokens whose logits a CPU computes exactly.
    #[arg(long)]
    screen_head: bool,
    /// In place of a recipe: try a few, time each here, and save the fastest whose agreement is at least this,
    /// such as 0.9.
    #[arg(long, value_name = "SHARE", conflicts_with_all = ["patterns", "values", "removals", "skip_inputs", "skip_neurons", "screen_head"])]
    min_agreement: Option<f64>,
    /// With --min-agreement: recover recipes that fall short of it, for this long in all.
    #[arg(long, value_name = "M", requires = "min_agreement")]
    minutes: Option<f64>,
    /// With --min-agreement: draw speed against agreement into this .svg or .png.
    #[arg(long, value_name = "FILE", requires = "min_agreement")]
    plot: Option<PathBuf>,
    /// The folder to write.
    #[arg(long, value_name = "DIR")]
    output: PathBuf,
    /// magnitude, wanda, sparsegpt or refit. The default is refit, or wanda for dense int8, which gains nothing
    /// from a long fit.
    #[arg(long, value_name = "M")]
    method: Option<Method>,
    /// UTF-8 text like that which the model will see. Without it, a decoder writes its own. An encoder
    /// takes one text a line.
    #[arg(long, value_name = "FILE")]
    calibration: Option<PathBuf>,
    /// An encoder's general text, for --minutes or in place of --calibration: a file of lines, a decoder that writes it, or
    /// none [default: HuggingFaceTB/SmolLM2-135M, 269 MB from the hub].
    #[arg(long, value_name = "SOURCE")]
    general: Option<GeneralText>,
    #[command(flatten)]
    windows: Windows,
    /// Prune the layers whose names match, in place of all but the embeddings, heads and routers. Repeatable.
    #[arg(long, value_name = "GLOB")]
    include: Vec<String>,
    /// Leave the layers whose names match. Repeatable.
    #[arg(long, value_name = "GLOB")]
    exclude: Vec<String>,
    /// For the text that the model writes.
    #[arg(long, value_name = "S", default_value_t = 0)]
    seed: u64,
    /// Replace a model that is already in the output folder.
    #[arg(long)]
    force: bool,
    /// At the end, time MODEL and the result here. That loads each of them whole.
    #[arg(long)]
    time: bool,
    /// At the end, have the pruned model continue this text.
    #[arg(long, value_name = "TEXT")]
    prompt: Option<String>,
    #[command(flatten)]
    device: DeviceOption,
}

/// As a pattern's share is written: 0.25, or 25%.
fn share(text: &str) -> Result<f64> {
    match text.parse::<Pattern>().map(|pattern| pattern.sparsity()) {
        Ok(share) if share < 1.0 && !text.contains(':') => Ok(share),
        _ => bail!("expected a share from 0 and below 1, such as 0.25 or 25%"),
    }
}

pub fn run(options: &Options) -> Result<Report> {
    let (device, model, output) =
        (options.device.open()?, folder(&options.model)?, &options.output);
    let generation = Generation::default().with_seed(options.seed);
    if let Some(prompt) = &options.prompt {
        Generator::open(&model, &device)?.continuation(prompt, &generation)?;
    }
    let recipe = options.patterns.iter().cloned().fold(Recipe::default(), Recipe::with_pattern);
    let recipe = options.values.iter().cloned().fold(recipe, Recipe::with_values);
    let recipe = options.removals.iter().copied().fold(recipe, Recipe::with_removal);
    let plot = options.plot.as_deref().map(|path| Picture::new(path, &[&model])).transpose()?;
    let result = Compression::new(
        recipe
            .with_skip_inputs(options.skip_inputs)
            .with_skip_neurons(options.skip_neurons)
            .with_screen_head(options.screen_head),
    )
    .with_min_agreement(options.min_agreement)
    .with_minutes(options.minutes)
    .with_general(options.general.clone())
    .with_method(options.method)
    .with_calibration(options.calibration.clone())
    .with_windows(options.windows.windows.map(usize::from))
    .with_window(options.windows.window.map(usize::from))
    .with_include(options.include.clone())
    .with_exclude(options.exclude.clone())
    .with_seed(options.seed)
    .with_force(options.force)
    .with_time(options.time)
    .run(&model, output, &device, listener())?;
    let generates = Task::of(&model).is_ok_and(|task| task == Task::Generate);
    if let Some((file, least)) = plot.zip(options.min_agreement) {
        crate::trials::draw(&rows_of(&result), least, unit_of(generates), &file)?;
    }
    let mut report = report(&result, options, generates, device.is_cpu());
    if let Some(prompt) = &options.prompt {
        let sample = Generator::load(output, &device)?.generate(prompt, &generation, |_| {})?;
        report.text += &format!("\n\n{}", printable(&format!("{prompt}{sample}")));
        report.json["text"] = sample.into();
    }
    Ok(report)
}

fn unit_of(generates: bool) -> &'static str {
    if generates { "tokens/s" } else { "texts/s" }
}

/// The model as it came, and then each trial, with their labels.
fn rows_of(result: &Compressed) -> Vec<(String, Trial)> {
    let original = result.original().map(|own| ("as it came".into(), own));
    original.into_iter().chain(result.tried().into_iter().map(|own| (own.label(), own))).collect()
}

fn removed_lines(removed: &Removed) -> String {
    let listed =
        |numbers: &[usize]| Vec::from_iter(numbers.iter().map(usize::to_string)).join(", ");
    let (layers, mut text) = (removed.layers(), String::new());
    if !layers.is_empty() {
        text += &format!("removed layers {}, and numbered the others anew\n", listed(&layers));
    }
    let blocks = (0..).filter(|block| !layers.contains(block));
    for (block, (heads, channels)) in blocks.zip(removed.heads().iter().zip(removed.channels())) {
        let parts = [
            (heads.is_empty(), format!("heads {}", listed(heads))),
            (channels.is_empty(), format!("{} channels", channels.len())),
        ];
        let parts = Vec::from_iter(parts.into_iter().filter(|part| !part.0).map(|part| part.1));
        if !parts.is_empty() {
            text += &format!("removed of layer {block}: {}\n", parts.join(", and "));
        }
    }
    text
}

fn report(result: &Compressed, options: &Options, generates: bool, is_cpu: bool) -> Report {
    let (layers, left_out, tried) = (result.layers(), result.left_out(), result.tried());
    let (unit, key) =
        (unit_of(generates), if generates { "tokens_per_second" } else { "texts_per_second" });
    let change = |from, to| {
        format!("{} -> {} ({})", bytes(from), bytes(to), percent(to as f64 / from as f64))
    };
    let mut json = json!(result.recipe());
    (json["method"], json["layers"]) = (result.method().to_string().into(), json!(layers));
    (json["bytes_before"], json["bytes_after"]) =
        (result.bytes_before().into(), result.bytes_after().into());
    json["left_out"] =
        left_out.iter().map(|(name, reason)| json!({"name": name, "reason": reason})).collect();
    json["agreement"] = result.agreement().map(|own| own.share()).into();
    (json["removed"], json["is_recovered"]) =
        (json!(result.removed()), result.is_recovered().into());
    let sum = |bytes: fn(&CompressedLayer) -> usize| layers.iter().map(bytes).sum();
    let of_layers = format!(
        "{}{}\npruned layers: {}\n",
        kinds_of(&layers),
        left_out_lines(&left_out),
        change(sum(CompressedLayer::bytes_before), sum(CompressedLayer::bytes_after))
    );
    let mut text = format!(
        "{}{}whole model: {}, in {:?}",
        result.removed().as_ref().map(removed_lines).unwrap_or_default(),
        if layers.is_empty() { "" } else { &of_layers },
        change(result.bytes_before(), result.bytes_after()),
        options.output
    );
    if !tried.is_empty() {
        let row = |(label, own): (String, Trial)| {
            [
                label,
                bytes(own.bytes()),
                format!("{:.1}", own.speed()),
                format!("{:.3}", own.agreement()),
            ]
        };
        let rows =
            table(["recipe", "bytes", unit, "agreement"], rows_of(result).into_iter().map(row));
        text += &format!(
            "\n\n{rows}\nsaved the fastest that holds: {}{}",
            result.recipe(),
            if result.is_recovered() { ", recovered" } else { "" }
        );
        let object = |own: &Trial| {
            let mut json = json!(own.recipe());
            (json["bytes"], json[key], json["agreement"]) =
                (own.bytes().into(), own.speed().into(), own.agreement().into());
            json["is_recovered"] = own.is_recovered().into();
            json
        };
        json["original"] = result.original().as_ref().map(object).into();
        json["tried"] = tried.iter().map(object).collect();
    }
    text += &match result.agreement() {
        Some(agreement) => format!("\nagreement {agreement}"),
        None => "\nnothing was checked: for a model that this command cannot run, see `candle_sparse::tracked`".into(),
    };
    if let Some(agreement) = result.general_agreement() {
        text += &format!("\non general text {agreement}");
        json["general_agreement"] = agreement.share().into();
    }
    if let Some(agreement) = result.screen_agreement() {
        text += &format!(
            "\nthe screen alone changes {} of {} top tokens",
            ((1.0 - agreement.share()) * agreement.count() as f64).round(),
            agreement.count()
        );
        json["screen_agreement"] = agreement.share().into();
    }
    if let Some([before, after]) = result.speeds() {
        let control = match (generates, is_cpu) {
            (true, true) => "the source in dense f32 layers",
            (false, true) => "the source in our exact layers",
            _ => "the source in 16 bits",
        };
        text += &format!(
            "\nspeed here: {before:.1} -> {after:.1} {unit} ({:.1} times {control})",
            after / before
        );
        json["speed"] = json!({ key: {"before": before, "after": after} });
    }
    Report { text, json }
}

/// A layer's name, with `*` for each number.
fn kind(name: &str) -> String {
    Vec::from_iter(name.split('.').map(|part| if part.parse::<u64>().is_ok() { "*" } else { part }))
        .join(".")
}

/// A row for the layers whose names differ only by their numbers.
fn kinds_of(layers: &[CompressedLayer]) -> String {
    let mut kinds = BTreeMap::<_, Vec<_>>::new();
    layers.iter().for_each(|layer| {
        kinds.entry((kind(&layer.name()), layer.shape())).or_default().push(layer)
    });
    let row = |((name, dims), all): ((String, _), Vec<&CompressedLayer>)| {
        [
            name,
            all.len().to_string(),
            shape(dims),
            percent(all.iter().map(|own| own.sparsity()).sum::<f64>() / all.len() as f64),
            format!("{:.3}", all.iter().map(|own| own.error()).fold(0.0, f64::max)),
            bytes(all.iter().map(|own| own.bytes_before()).sum()),
            bytes(all.iter().map(|own| own.bytes_after()).sum()),
        ]
    };
    table(
        ["layers", "count", "shape", "sparsity", "worst error", "before", "after"],
        kinds.into_iter().map(row),
    )
}

fn left_out_lines(left_out: &[(String, &str)]) -> String {
    let mut reasons = BTreeMap::<_, BTreeSet<_>>::new();
    for (name, reason) in left_out {
        reasons.entry(reason).or_default().insert(kind(name).escape_debug().to_string());
    }
    let line = |(reason, names): (_, BTreeSet<_>)| {
        format!("\nleft dense, as {reason}: {}", Vec::from_iter(names).join(", "))
    };
    reasons.into_iter().map(line).collect()
}
