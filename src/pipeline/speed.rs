//! How fast a whole model runs here.

use super::agreement::{Reference, Texts};
use super::devices::activation_dtype;
use super::macros::results;
use crate::io::Checkpoint;
use crate::models::embed::{Encoder, Reader};
use crate::models::{Cache, Config, Llama, parts::sublayer::Sublayer, transformer::Transformer};
use crate::timer::Timer;
use candle_core::{Device, Result, Tensor};
use candle_nn::VarBuilder;
use std::path::Path;
use std::time::{Duration, Instant};

results! {
    /// The speed of one version of a model, at one length of prompt.
    pub struct ModelTimes {
        /// The version, such as `dense` or `2:4, int8`.
        name: String,
        /// Of its weights in memory.
        bytes: usize,
        /// The time that it took to load.
        load_seconds: f64,
        /// The length of the prompt.
        prompt_tokens: usize,
        /// While it reads the prompt.
        prefill_tokens_per_second: f64,
        /// While a decoder writes.
        decode_tokens_per_second: Option<f64>,
    }
}

fn timer(device: &Device) -> Timer<'_> {
    Timer { device, copies: 1, effort: Duration::from_secs(1) }
}

/// The texts that a model reads in a second, or the tokens that a decoder writes.
pub fn speed(folder: &Path, reference: &Reference, device: &Device) -> Result<f64> {
    if let Texts::Lines(lines) = &reference.texts {
        let (encoder, texts) =
            (Encoder::load(Reader::open(folder)?, device)?, &lines[..lines.len().min(64)]);
        let pass = |_| {
            encoder
                .run(texts, |text| encoder.reader.read(text, None), |_, _| {})
                .and_then(|_| Tensor::new(0u8, &Device::Cpu))
        };
        return Ok(texts.len() as f64 / timer(device).eager(pass)?);
    }
    let checkpoint = Checkpoint::open(folder)?;
    let (config, vb) = (
        Config::from_checkpoint(&checkpoint)?,
        checkpoint.var_builder(activation_dtype(device), device),
    );
    let prompt = config.context().div_ceil(2).min(32);
    let times = measure("", vb, &config, &[(prompt, prompt)])?.remove(0);
    Ok(times.decode_tokens_per_second.unwrap_or(times.prefill_tokens_per_second))
}

/// Each of the `prompts` has its tokens, and how many of them decoding follows.
pub fn measure(
    name: &str,
    vb: VarBuilder,
    config: &Config,
    prompts: &[(usize, usize)],
) -> Result<Vec<ModelTimes>> {
    const STEPS: usize = 32;
    let (device, start) = (&vb.device().clone(), Instant::now());
    // Varied tokens, since the inputs that a layer skips depend on them.
    let text = |count: usize| {
        Tensor::from_iter(
            (0..count).map(|at| ((at * 7919 + 300) % config.vocabulary()) as u32),
            device,
        )?
        .unsqueeze(0)
    };
    let times = |(bytes, load_seconds),
                 prompt_tokens: usize,
                 seconds: f64,
                 decode_tokens_per_second| ModelTimes {
        name: name.into(),
        bytes,
        load_seconds,
        prompt_tokens,
        prefill_tokens_per_second: prompt_tokens as f64 / seconds,
        decode_tokens_per_second,
    };
    if !config.is_decoder() {
        let model = Transformer::load(&vb, config, Sublayer::with_joined_projections)?;
        let loaded = (model.size_in_bytes(), start.elapsed().as_secs_f64());
        let of_prompt = |&(prompt, _): &(usize, usize)| {
            let texts = [(&text(prompt)?.get(0)?.to_vec1()?).into()];
            Ok(times(loaded, prompt, timer(device).eager(|_| model.states(&texts))?, None))
        };
        return prompts.iter().map(of_prompt).collect();
    }
    let model = Llama::load(vb, config)?.with_cuda_graphs();
    let loaded = (model.size_in_bytes(), start.elapsed().as_secs_f64());
    let of_prompt = |&(prompt, before): &(usize, usize)| {
        let tokens = text(prompt)?;
        let prefill = timer(device).eager(|_| model.next_logits(&tokens, &mut Cache::default()))?;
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
        Ok(times(
            loaded,
            prompt,
            prefill,
            seconds.get(seconds.len() / 2).map(|median| 1.0 / median),
        ))
    };
    prompts.iter().map(of_prompt).collect()
}
