//! `candle-sparse bench`.

use crate::output::{Progress, Report, bytes, table};
use crate::{DeviceOption, source};
use anyhow::{Result, ensure};
use candle_core::{Device, Module, Tensor};
use candle_nn::{Linear, VarBuilder};
use candle_sparse::io::Checkpoint;
use candle_sparse::models::{Bert, Cache, Config, Llama};
use candle_sparse::tuning::{Timer, copies_for, copy_of};
use candle_sparse::{Pattern, Precision, SparseLinear};
use serde_json::json;
use std::num::NonZeroUsize;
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
    /// What to round the kept weights to: exact, int8, int4 or fp8. Repeatable. A narrow one is also timed with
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
        Some(checkpoint) => model(options, &checkpoint, is_pruned == Some(true), &recipes, &device),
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
    options: &Options,
    checkpoint: &Checkpoint,
    is_pruned: bool,
    recipes: &[Recipe],
    device: &Device,
) -> Result<Report> {
    let (config, dtype) = (Config::from_checkpoint(checkpoint)?, source::fastest_dtype(device));
    let (most, given) =
        (config.context(), || options.prompt_tokens.iter().map(|count| count.get()));
    if let Some(longest) = given().max() {
        ensure!(
            longest <= most,
            "a prompt of {longest} tokens: expected at most {most}, the model's context"
        );
    }
    // Each has its tokens, and how many of them decoding follows.
    let prompts: Vec<_> = if given().len() == 0 {
        vec![(most.min(256), 0)]
    } else {
        given().map(|count| (count, count)).collect()
    };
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
            candle_sparse::quantized(vb, move |name| match name {
                "lm_head" if recipe.values != Precision::Exact => Some(Precision::Int8),
                _ => is_chosen(name).then_some(recipe.values),
            }),
        ));
    }
    if options.as_stored {
        builders = vec![("as stored".into(), checkpoint.var_builder(dtype, device))];
    }
    let (mut progress, mut results, mut rows) =
        (Progress::new("timing models", builders.len()), Vec::new(), Vec::new());
    for (name, vb) in builders {
        for Figures { prompt, size, loading, prefill, decoding } in
            measure(vb, &config, &prompts, device)?
        {
            let decoding_text = decoding.map_or("-".into(), |speed| format!("{speed:.1}"));
            rows.push([
                name.clone(),
                bytes(size),
                format!("{loading:.2}"),
                prompt.to_string(),
                format!("{prefill:.0}"),
                decoding_text,
            ]);
            results.push(json!({
                "name": name, "bytes": size, "load_seconds": loading, "prompt_tokens": prompt,
                "prefill_tokens_per_second": prefill, "decode_tokens_per_second": decoding,
            }));
        }
        progress.advance(1);
    }
    let text = table(
        ["model", "bytes", "load, s", "prompt", "prefill, tokens/s", "decode, tokens/s"],
        rows,
    );
    Ok(Report { text: text.trim_end().into(), json: json!({"models": results}) })
}

pub struct Figures {
    prompt: usize,
    size: usize,
    loading: f64,
    pub prefill: f64,
    pub decoding: Option<f64>,
}

pub fn measure(
    vb: VarBuilder,
    config: &Config,
    prompts: &[(usize, usize)],
    device: &Device,
) -> Result<Vec<Figures>> {
    const STEPS: usize = 32;
    let (timer, start) =
        (Timer { device, copies: 1, effort: Duration::from_secs(1) }, Instant::now());
    // Varied tokens, since the inputs that a layer skips depend on them.
    let text = |count: usize| {
        Tensor::from_iter(
            (0..count).map(|at| ((at * 7919 + 300) % config.vocabulary()) as u32),
            device,
        )?
        .unsqueeze(0)
    };
    if !config.is_decoder() {
        let (model, loading) = (Bert::load(vb, config)?, start.elapsed().as_secs_f64());
        let of_prompt = |&(prompt, _): &(usize, usize)| {
            let (tokens, types) = (text(prompt)?, text(prompt)?.zeros_like()?);
            let prefill = prompt as f64 / timer.eager(|_| model.forward(&tokens, &types, None))?;
            Ok(Figures { prompt, size: model.size_in_bytes(), loading, prefill, decoding: None })
        };
        return prompts.iter().map(of_prompt).collect();
    }
    let (model, loading) =
        (Llama::load(vb, config)?.with_cuda_graphs(), start.elapsed().as_secs_f64());
    let of_prompt = |&(prompt, before): &(usize, usize)| {
        let tokens = text(prompt)?;
        let prefill =
            prompt as f64 / timer.eager(|_| model.next_logits(&tokens, &mut Cache::default()))?;
        let (mut cache, mut seconds, later) = (Cache::default(), Vec::new(), text(STEPS)?);
        if before > 0 {
            model.next_logits(&tokens, &mut cache)?;
        }
        for step in 0..STEPS.min(config.context() - before) {
            let (token, start) = (later.narrow(1, step, 1)?, Instant::now());
            model.next_logits(&token, &mut cache)?.to_device(&Device::Cpu)?;
            seconds.push(start.elapsed().as_secs_f64());
        }
        seconds.sort_by(f64::total_cmp);
        Ok(Figures {
            prompt,
            size: model.size_in_bytes(),
            loading,
            prefill,
            decoding: seconds.get(seconds.len() / 2).map(|median| 1.0 / median),
        })
    };
    prompts.iter().map(of_prompt).collect()
}
