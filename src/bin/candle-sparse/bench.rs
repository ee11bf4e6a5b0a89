//! `candle-sparse bench`.

use crate::output::{Progress, Report, bytes, table};
use crate::{DeviceOption, source};
use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{Linear, VarBuilder};
use candle_sparse::io::Checkpoint;
use candle_sparse::models::{Bert, Cache, Config, Llama};
use candle_sparse::tuning::{Timer, copies_for, copy_of};
use candle_sparse::{Pattern, Precision, SparseLinear};
use serde_json::json;
use std::time::{Duration, Instant};

const SIDE: usize = 4096;
const BATCHES: [usize; 3] = [1, 16, 256];

#[derive(clap::Args)]
pub struct Options {
    /// Without one, a layer of 4096 x 4096 is timed.
    model: Option<String>,
    /// What to prune to, by magnitude. Repeatable [default: a pruned model as it is, a dense one at 0.5].
    #[arg(long, value_name = "P")]
    pattern: Vec<Pattern>,
    /// What to round the kept weights to: exact, int8 or int4. Repeatable. A narrow one is also timed with
    /// no weight removed, as the control.
    #[arg(long, value_name = "V")]
    values: Vec<Precision>,
    #[command(flatten)]
    device: DeviceOption,
}

pub fn run(options: &Options) -> Result<Report> {
    let device = options.device.open()?;
    let checkpoint = options
        .model
        .as_ref()
        .map(|name| Ok::<_, anyhow::Error>(Checkpoint::open(source::locate(name)?)?))
        .transpose()?;
    let is_pruned = |checkpoint: &Checkpoint| {
        Ok::<_, anyhow::Error>(checkpoint.layers()?.iter().any(|layer| layer.is_compressed()))
    };
    let is_pruned = checkpoint.as_ref().map(is_pruned).transpose()?;
    let usual: &[_] = match is_pruned {
        None => &["2:4", "0.5", "0.7", "0.9"],
        Some(false) if options.values.is_empty() => &["0.5"],
        Some(_) => &[],
    };
    let usual = usual.iter().map(|text| text.parse()).collect::<Result<Vec<_>, _>>()?;
    let patterns = if options.pattern.is_empty() { &usual } else { &options.pattern };
    let mut recipes = Vec::new();
    for &values in if options.values.is_empty() { &[Precision::Exact][..] } else { &options.values }
    {
        let control = Some(Pattern::unstructured(0.0)?)
            .filter(|whole| values != Precision::Exact && !patterns.contains(whole));
        recipes.extend(control.iter().chain(patterns).map(|&pattern| Recipe { pattern, values }));
    }
    match checkpoint {
        Some(checkpoint) => model(&checkpoint, is_pruned == Some(true), &recipes, &device),
        None => layer(&recipes, &device),
    }
}

#[derive(Clone, Copy)]
struct Recipe {
    pattern: Pattern,
    values: Precision,
}

impl Recipe {
    fn name(self) -> String {
        let Self { pattern, values } = self;
        if values == Precision::Exact {
            pattern.to_string()
        } else {
            format!("{pattern}, {values}")
        }
    }
}

fn layer(recipes: &[Recipe], device: &Device) -> Result<Report> {
    let dtype = source::fastest_dtype(device);
    let normal = |rows| Tensor::randn(0f32, 1.0, (rows, SIDE), device)?.to_dtype(dtype);
    let (weight, dense_bytes) = (normal(SIDE)?, SIDE * SIDE * dtype.size_in_bytes());
    let seconds = |copies: usize, call: &dyn Fn(usize, &Tensor) -> candle_core::Result<Tensor>| {
        let timer = Timer { device, copies, effort: Duration::from_millis(200) };
        let time = |batch| normal(batch).and_then(|x| timer.replayed(|copy| call(copy, &x)));
        BATCHES.into_iter().map(time).collect::<Result<Vec<_>, _>>()
    };
    let dense = (0..copies_for(dense_bytes))
        .map(|_| Ok(Linear::new(weight.copy()?, None)))
        .collect::<Result<Vec<_>>>()?;
    let theirs = seconds(dense.len(), &|copy, x| dense[copy].forward(x))?;
    let (mut progress, mut results, mut rows) =
        (Progress::new("timing patterns", recipes.len()), Vec::new(), Vec::new());
    for recipe in recipes {
        let first = SparseLinear::prune(&dense[0], &recipe.pattern)?.quantize(recipe.values)?;
        let size = first.weight().size_in_bytes();
        let sparse = (0..copies_for(size).min(64))
            .map(|_| SparseLinear::new(copy_of(first.weight())?, None))
            .collect::<Result<Vec<_>, _>>()?;
        let ours = seconds(sparse.len(), &|copy, x| sparse[copy].forward(x))?;
        let [one, some, many] = [0, 1, 2].map(|at| format!("{:.2}x", theirs[at] / ours[at]));
        rows.push([recipe.name(), bytes(size), one, some, many]);
        results.push(json!({"pattern": recipe.pattern.to_string(), "values": recipe.values.to_string(), "bytes": size, "seconds": ours}));
        progress.advance(1);
    }
    let title = format!(
        "Speed-up over Candle's Linear, {SIDE} x {SIDE} in {} ({})",
        dtype.as_str(),
        bytes(dense_bytes)
    );
    Ok(Report {
        text: format!(
            "{title}\n\n{}",
            table(["pattern", "bytes", "batch 1", "16", "256"], rows).trim_end()
        ),
        json: json!({"batches": BATCHES, "dense": {"bytes": dense_bytes, "seconds": theirs}, "sparse": results}),
    })
}

fn model(
    checkpoint: &Checkpoint,
    is_pruned: bool,
    recipes: &[Recipe],
    device: &Device,
) -> Result<Report> {
    let (config, dtype) = (Config::from_checkpoint(checkpoint)?, source::fastest_dtype(device));
    let mut builders = vec![("dense".to_string(), checkpoint.dense_var_builder(dtype, device))];
    // Our CPU layers keep a 16-bit file's values in 16 bits, which is a gain that owes nothing to pruning.
    if device.is_cpu() {
        let whole = Pattern::unstructured(0.0)?;
        let vb = checkpoint.dense_var_builder(dtype, device);
        let vb = candle_sparse::pruned(vb, move |name| name.contains("layer").then_some(whole));
        builders.push(("dense, packed".into(), vb));
    }
    builders.extend(is_pruned.then(|| ("as stored".into(), checkpoint.var_builder(dtype, device))));
    for &recipe in recipes {
        let is_chosen = |name: &str| name.contains("layer");
        let vb = candle_sparse::pruned(checkpoint.var_builder(dtype, device), move |name| {
            is_chosen(name).then_some(recipe.pattern)
        });
        builders.push((
            recipe.name(),
            candle_sparse::quantized(vb, move |name| is_chosen(name).then_some(recipe.values)),
        ));
    }
    let (mut progress, mut results, mut rows) =
        (Progress::new("timing models", builders.len()), Vec::new(), Vec::new());
    for (name, vb) in builders {
        let Figures { size, loading, prefill, decoding } = measure(vb, &config, device)?;
        let decoding_text = decoding.map_or("-".into(), |speed| format!("{speed:.1}"));
        rows.push([
            name.clone(),
            bytes(size),
            format!("{loading:.2}"),
            format!("{prefill:.0}"),
            decoding_text,
        ]);
        results.push(json!({"name": name, "bytes": size, "load_seconds": loading, "prefill_tokens_per_second": prefill, "decode_tokens_per_second": decoding}));
        progress.advance(1);
    }
    let text = table(["model", "bytes", "load, s", "prefill, tokens/s", "decode, tokens/s"], rows);
    Ok(Report { text: text.trim_end().into(), json: json!({"models": results}) })
}

struct Figures {
    size: usize,
    loading: f64,
    prefill: f64,
    decoding: Option<f64>,
}

fn measure(vb: VarBuilder, config: &Config, device: &Device) -> Result<Figures> {
    let (count, timer) =
        (config.context().min(256), Timer { device, copies: 1, effort: Duration::from_secs(1) });
    let (tokens, start) = (Tensor::zeros((1, count), DType::U32, device)?, Instant::now());
    if !config.is_decoder() {
        let (model, loading) = (Bert::load(vb, config)?, start.elapsed().as_secs_f64());
        let prefill = count as f64 / timer.eager(|_| model.forward(&tokens, &tokens, None))?;
        return Ok(Figures { size: model.size_in_bytes(), loading, prefill, decoding: None });
    }
    let (model, loading) =
        (Llama::load(vb, config)?.with_cuda_graphs(), start.elapsed().as_secs_f64());
    let prefill =
        count as f64 / timer.eager(|_| model.next_logits(&tokens, &mut Cache::default()))?;
    let (steps, token) = (count.min(32), tokens.narrow(1, 0, 1)?);
    let decode = |_| {
        let mut cache = Cache::default();
        (0..steps).try_fold(token.clone(), |_, _| model.next_logits(&token, &mut cache))
    };
    Ok(Figures {
        size: model.size_in_bytes(),
        loading,
        prefill,
        decoding: Some(steps as f64 / timer.eager(decode)?),
    })
}
