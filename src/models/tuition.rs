//! A compressed checkpoint and its dense teacher, loaded for a recovery.

use super::config::{Config, Fields};
use super::lessons::{Course, Models};
use super::{Bert, Cache, Llama};
use crate::error::ensure;
use crate::io::Checkpoint;
use crate::ops::fused::logits::draw;
use crate::recover::trainer::{Status, Trained};
use crate::recover::{Recovery, memory};
use crate::{Pattern, TrackedLayers};
use candle_core::{DType, Device, Result, Tensor};
use rand::{Rng, SeedableRng, rngs::StdRng};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

const LEAST_BATCH_TOKENS: usize = 512;
const CPU_BATCH_TOKENS: usize = 2048;
const MOST_BATCH_TOKENS: usize = 16 << 10;
/// Twice the usual rate, at which a decoder does worse.
const ENCODER_RATE: f64 = 0.006;

/// Texts with their marks. A decoder's are all equally long. Neither list is empty, nor is any text.
#[derive(Hash)]
pub struct Corpus {
    /// What the steps take.
    pub training: Vec<Vec<u32>>,
    /// What the best state is chosen by.
    pub held_out: Vec<Vec<u32>>,
}

/// Both models, on one device.
pub struct Tuition {
    models: Models,
    layers: TrackedLayers,
    config: Fields,
    device: Device,
    /// About how many tokens a step takes.
    pub batch_tokens: usize,
    /// Tells this pair of models from others.
    pub fingerprint: u64,
}

fn sizes(config: &Fields) -> [(&'static str, usize); 7] {
    [
        ("blocks", config.blocks),
        ("hidden_size", config.hidden_size),
        ("intermediate_size", config.intermediate_size),
        ("attention heads", config.heads),
        ("key heads", config.key_heads),
        ("head size", config.head_size),
        ("vocab_size", config.vocab_size),
    ]
}

/// The most tokens that a step can take, by an estimate of the memory of both models and of the activations.
fn batch_tokens(config: &Fields, is_decoder: bool, dtype: DType, device: &Device) -> Result<usize> {
    let attention = (2 * config.heads + 2 * config.key_heads) * config.head_size;
    let widths =
        config.blocks * (attention + (2 + usize::from(is_decoder)) * config.intermediate_size);
    let (weights, table) = (widths * config.hidden_size, config.vocab_size * config.hidden_size);
    let fixed = weights * (memory::BYTES_A_WEIGHT + 6) + 4 * table * dtype.size_in_bytes();
    let of_token = 2 * (widths + 8 * config.blocks * config.hidden_size) * dtype.size_in_bytes();
    memory::check(fixed + LEAST_BATCH_TOKENS * of_token, device)?;
    let fitting = (memory::free_bytes(device)?.unwrap_or(usize::MAX).saturating_sub(fixed)
        / of_token)
        .max(LEAST_BATCH_TOKENS);
    if device.is_cpu() {
        // It does not follow the free memory there, so that a run repeats.
        return memory::check(fixed + CPU_BATCH_TOKENS * of_token, device)
            .map(|()| CPU_BATCH_TOKENS);
    }
    Ok(if is_decoder { MOST_BATCH_TOKENS } else { MOST_BATCH_TOKENS / 2 }.min(1 << fitting.ilog2()))
}

impl Tuition {
    /// Refuses a teacher of another shape, and a job that cannot fit in memory, before it reads any weight.
    pub fn load(student: &Checkpoint, teacher: &Checkpoint, device: &Device) -> Result<Self> {
        let (config, other) =
            (Config::from_checkpoint(student)?, Config::from_checkpoint(teacher)?);
        let [own, theirs] = [&config.0, &other.0];
        ensure!(
            own.family == theirs.family,
            "a teacher of another shape: it is a {:?} model, and the student a {:?}",
            theirs.family,
            own.family
        );
        for ((what, own), (_, theirs)) in sizes(own).into_iter().zip(sizes(theirs)) {
            ensure!(
                own == theirs,
                "a teacher of another shape: it has {theirs} for its {what}, and the student {own}"
            );
        }
        // Gradients would underflow in f16.
        let dtype = if device.is_cpu() { DType::F32 } else { DType::BF16 };
        let batch_tokens = batch_tokens(own, config.is_decoder(), dtype, device)?;
        let ((vb, layers), whole) =
            (crate::tracked(student.var_builder(dtype, device)), Pattern::DENSE);
        // Our CPU kernels are faster than Candle's, and keep a file's 16 bits.
        let of_teacher = crate::pruned(teacher.dense_var_builder(dtype, device), |name| {
            (device.is_cpu() && name.contains("layer")).then_some(whole)
        });
        let models = if config.is_decoder() {
            let models =
                [Llama::load(vb, &config)?, Llama::load(of_teacher, &other)?.with_cuda_graphs()];
            let heads = [models[0].head_weight()?, models[1].head_weight()?];
            Models::Decoders(models.into(), heads)
        } else {
            Models::Encoders([Bert::load(vb, &config)?, Bert::load(of_teacher, &other)?].into())
        };
        let mut hasher = DefaultHasher::new();
        let last = teacher
            .layers()?
            .pop()
            .map(|layer| teacher.tensor(&layer.tensor, DType::F32, &Device::Cpu))
            .transpose()?;
        last.map(|weight| crate::ops::storage::bytes_in(&weight)).transpose()?.hash(&mut hasher);
        Ok(Self {
            models,
            layers,
            config: config.0,
            device: device.clone(),
            batch_tokens,
            fingerprint: hasher.finish(),
        })
    }

    pub fn context(&self) -> usize {
        self.config.context
    }

    /// The most tokens of a decoder's text to hold out. Unlike a batch, it does not follow the free memory, since a
    /// run that goes on must split its text as before.
    pub fn held_out_tokens(&self) -> usize {
        2 * if self.device.is_cpu() { CPU_BATCH_TOKENS } else { MOST_BATCH_TOKENS }
    }

    /// Has a decoder's teacher write texts of a length, many at once, for as long as `wanted` asks for more. That gets the
    /// number of tokens so far, after each step of a round.
    pub fn write(
        &self,
        length: usize,
        seed: u64,
        mut wanted: impl FnMut(usize) -> usize,
    ) -> Result<Vec<Vec<u32>>> {
        let Models::Decoders(models, _) = &self.models else {
            crate::error::fail!("an encoder cannot write its own text")
        };
        let Fields { blocks, key_heads, head_size, vocab_size, .. } = self.config;
        let of_text = 4 * (2 * blocks * key_heads * head_size * length.max(512) + 2 * vocab_size);
        let together = match self.device.is_cpu() {
            true => ((1 << 30) / of_text).clamp(1, 64),
            false => (memory::free_bytes(&self.device)?.unwrap_or(0) / of_text).clamp(1, 2048),
        };
        let (_retention, mut generator, mut texts) =
            (memory::retained(&self.device)?, StdRng::seed_from_u64(seed), Vec::new());
        loop {
            let (before, mut cache) = (texts.len() * length, Cache::default());
            let count = wanted(before).div_ceil(length).min(together);
            if count == 0 {
                return Ok(texts);
            }
            let mut steps = vec![
                Tensor::new(vec![self.config.first_token(); count], &self.device)?.unsqueeze(1)?,
            ];
            for step in 0..length {
                steps.push(draw(
                    &models[1].next_logits(&steps[step], &mut cache)?,
                    generator.random(),
                )?);
                wanted(before + count * step);
            }
            texts.extend(Tensor::cat(&steps[1..], 1)?.to_vec2::<u32>()?);
        }
    }

    /// Of a budget of time, `spent` has already gone. The head stays as it is.
    pub fn train(
        &self,
        recovery: &Recovery,
        corpus: &Corpus,
        (seed, spent): (u64, Duration),
        show: &mut dyn FnMut(Status),
    ) -> Result<Trained> {
        let (count, tokens) =
            (corpus.training.len(), corpus.training.iter().map(Vec::len).sum::<usize>());
        ensure!(
            tokens > 0 && !corpus.held_out.is_empty(),
            "no text to recover on: expected some to train on, and some to hold out"
        );
        let mut hasher = DefaultHasher::new();
        (corpus, seed, self.fingerprint).hash(&mut hasher);
        let mut course = Course {
            models: &self.models,
            training: &corpus.training,
            held_out: &corpus.held_out,
            texts_a_step: (self.batch_tokens * count / tokens).clamp(1, count),
            vocabulary: self.config.vocab_size as u32,
            device: &self.device,
            seed,
            fingerprint: hasher.finish(),
        };
        let mut recovery = recovery.clone();
        if matches!(self.models, Models::Encoders(_)) {
            recovery.rate = ENCODER_RATE;
        }
        recovery.distil(&self.layers, |name| name != "lm_head", (&mut course, spent), show)
    }
}
