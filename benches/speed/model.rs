//! A whole decoder, dense and pruned.

use crate::Options;
use crate::support::*;
use anyhow::{Context, Result};
use candle_core::{DType, Device, Shape, Tensor};
use candle_nn::{Init, VarBuilder, var_builder::SimpleBackend};
use candle_sparse::io::Checkpoint;
use candle_sparse::models::{Cache, Config, Llama};
use candle_sparse::pipeline;
use candle_transformers::models::llama as stock;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

const PROMPT: usize = 160;
const STEPS: usize = 64;

/// Makes each tensor when it is asked for.
#[derive(Clone, Default)]
pub struct RandomWeights(Option<Arc<Mutex<HashMap<String, Tensor>>>>);

impl RandomWeights {
    /// Also keeps them, to be saved.
    pub fn kept() -> Self {
        Self(Some(Arc::default()))
    }

    pub fn builder(&self, dtype: DType, device: &Device) -> VarBuilder<'static> {
        VarBuilder::from_backend(Box::new(self.clone()), dtype, device.clone())
    }

    pub fn save(&self, path: &std::path::Path) -> Result<()> {
        let tensors =
            self.0.as_ref().context("they were not kept")?.lock().expect("no user panics");
        Ok(candle_core::safetensors::save(&tensors, path)?)
    }
}

impl SimpleBackend for RandomWeights {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        _: Init,
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        let mean = f32::from(shape.rank() == 1);
        let tensor = Tensor::randn(mean, 0.02, shape, device)?.to_dtype(dtype)?;
        if let Some(kept) = &self.0 {
            kept.lock().expect("no user panics").insert(name.into(), tensor.clone());
        }
        Ok(tensor)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> candle_core::Result<Tensor> {
        candle_core::bail!("{name} has no shape")
    }

    fn contains_tensor(&self, _: &str) -> bool {
        false
    }
}

/// Tokens a second for a prompt, and then one at a time. `step` gets tokens and their position.
fn speeds(
    device: &Device,
    mut step: impl FnMut(&Tensor, usize) -> candle_core::Result<Tensor>,
) -> Result<[f64; 2]> {
    let text = Tensor::arange(0, (PROMPT + STEPS) as u32, device)?.unsqueeze(0)?;
    let mut median = |pieces: Vec<(usize, usize)>| -> Result<f64> {
        let mut speeds = Vec::new();
        for (first, count) in pieces {
            let start = Instant::now();
            step(&text.narrow(1, first, count)?, first)?.to_device(&Device::Cpu)?;
            speeds.push(count as f64 / start.elapsed().as_secs_f64());
        }
        speeds.sort_by(f64::total_cmp);
        Ok(speeds[speeds.len() / 2])
    };
    Ok([
        median(vec![(0, PROMPT); 5])?,
        median((PROMPT..PROMPT + STEPS).map(|at| (at, 1)).collect())?,
    ])
}

fn our_speeds(model: &Llama, device: &Device) -> Result<[f64; 2]> {
    let mut cache = Cache::default();
    speeds(device, |tokens, at| {
        if at == 0 {
            cache = Cache::default();
        }
        model.next_logits(tokens, &mut cache)
    })
}

fn load_pruned(vb: &VarBuilder<'static>, config: &Config, pattern: Option<&str>) -> Result<Llama> {
    let pattern = pattern.map(str::parse).transpose()?;
    let vb = candle_sparse::pruned(vb.clone(), |name| pattern.filter(|_| name.contains("layers")));
    Ok(Llama::load(vb, config)?.with_cuda_graphs())
}

fn print_row(name: &str, bytes: Option<usize>, [prefill, decoding]: [f64; 2]) {
    let megabytes = bytes.map_or("-".into(), |bytes| (bytes / 1_000_000).to_string());
    println!("| {name} | {megabytes} | {prefill:.0} | {decoding:.1} |");
}

pub fn print(options: &Options, device: &Device) -> Result<()> {
    let header =
        |title: &str| print_header(title, "model", ["MB", "prefill, tokens/s", "decode, tokens/s"]);
    #[cfg(feature = "cuda")]
    if device.is_cuda() {
        print_on_gpu(options, device)?;
        return Ok(());
    }
    let name = options.model.as_deref().unwrap_or("HuggingFaceTB/SmolLM2-360M-Instruct");
    let checkpoint = Checkpoint::open(pipeline::fetch(name)?)?;
    let (config, vb) = (checkpoint.config()?, checkpoint.var_builder(DType::F32, device));
    header(name);
    let stock_config = serde_json::from_str::<stock::LlamaConfig>(&config)?.into_config(false);
    let stock_model = stock::Llama::load(vb.clone(), &stock_config)?;
    let empty = stock::Cache::new(true, DType::F32, &stock_config, device)?;
    let mut cache = empty.clone();
    let stock_speeds = speeds(device, |tokens, at| {
        if at == 0 {
            cache = empty.clone();
        }
        stock_model.forward(tokens, at, &mut cache)
    })?;
    drop(stock_model);
    print_row("candle-transformers, f32", None, stock_speeds);
    for pattern in [None, Some("0.5")] {
        let model = load_pruned(&vb, &Config::from_json(&config)?, pattern)?;
        print_row(
            pattern.unwrap_or("dense"),
            Some(model.size_in_bytes()),
            our_speeds(&model, device)?,
        );
    }
    Ok(())
}

/// Tokens a second for a prompt, and for decoding after it.
#[cfg(feature = "cuda")]
fn after_prompt(model: &Llama, prompt: usize, device: &Device) -> Result<[f64; 2]> {
    let text = Tensor::arange(0, (prompt + STEPS) as u32, device)?.unsqueeze(0)?;
    let (tokens, mut cache, mut seconds) =
        (text.narrow(1, 0, prompt)?, Cache::default(), Vec::new());
    let prefill = timer(device, 1).eager(|_| model.next_logits(&tokens, &mut Cache::default()))?;
    model.next_logits(&tokens, &mut cache)?;
    for at in prompt..prompt + STEPS {
        let start = Instant::now();
        model.next_logits(&text.narrow(1, at, 1)?, &mut cache)?.to_device(&Device::Cpu)?;
        seconds.push(start.elapsed().as_secs_f64());
    }
    seconds.sort_by(f64::total_cmp);
    Ok([prompt as f64 / prefill, 1.0 / seconds[STEPS / 2]])
}

#[cfg(feature = "cuda")]
fn print_on_gpu(options: &Options, device: &Device) -> Result<()> {
    use candle_sparse::Precision::{Exact, Int4, Int8};
    const PROMPTS: [usize; 3] = [PROMPT, 2048, 8192];
    let title = format!(
        "Llama-3-8B's shape in bf16, {} layers: prefill / decode, tokens/s. MB is the peak during the longest prompt",
        options.layers
    );
    print_header(
        &title,
        "model",
        ["MB".to_string()].into_iter().chain(PROMPTS.map(|prompt| format!("prompt of {prompt}"))),
    );
    let (vb, config) = (
        RandomWeights::default().builder(DType::BF16, device),
        Config::from_json(&llama_3_8b(options.layers, 128256))?,
    );
    for (pattern, values) in
        [(None, Exact), (Some("2:4"), Exact), (Some("0.5"), Exact), (Some("2:4"), Int4)]
    {
        let head = if values == Exact { Exact } else { Int8 };
        let vb = candle_sparse::quantized(vb.clone(), move |name| {
            Some(if name == "lm_head" { head } else { values })
        });
        let (model, long) = (
            load_pruned(&vb, &config, pattern)?,
            Tensor::zeros((1, PROMPTS[2]), DType::U32, device)?,
        );
        let peak = candle_sparse::tuning::peak_bytes(device, || {
            model.next_logits(&long, &mut Cache::default()).map(drop)
        })?;
        print!("| {}, {values} | {} |", pattern.unwrap_or("dense"), peak / 1_000_000);
        for prompt in PROMPTS {
            let [prefill, decoding] = after_prompt(&model, prompt, device)?;
            print!(" {prefill:.0} / {decoding:.1} |");
        }
        println!();
    }
    Ok(())
}
