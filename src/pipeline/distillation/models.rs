//! A compressed checkpoint and its dense teacher, loaded for a recovery.

use super::batches::{Batches, Pair, Pool, Split};
use crate::error::ensure;
use crate::io::Checkpoint;
use crate::models::parts::{sizes::Sizes, sublayer::Sublayer};
use crate::models::{Config, Llama, transformer::Transformer};
use crate::pipeline::writing::Author;
use crate::recover::trainer::{Status, Trained};
use crate::recover::{Recovery, memory};
use crate::{Pattern, Precision, TrackedLayers};
use candle_core::{DType, Device, Result};

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

const LEAST_BATCH_TOKENS: usize = 512;
const CPU_BATCH_TOKENS: usize = 2048;
const MOST_BATCH_TOKENS: usize = 16 << 10;
/// Twice the usual rate, at which a decoder does worse.
const ENCODER_RATE: f64 = 0.006;

/// Both models, on one device.
pub struct Models {
    pair: Pair,
    layers: TrackedLayers,
    /// The teacher's.
    config: Config,
    device: Device,
    /// About how many tokens a step takes.
    pub batch_tokens: usize,
    /// Tells this pair of models from others.
    pub fingerprint: u64,
}

/// With whether a student may have lost some.
fn named(sizes: &Sizes) -> [(&'static str, usize, bool); 7] {
    [
        ("blocks", sizes.blocks, true),
        ("hidden_size", sizes.hidden, false),
        ("intermediate_size", sizes.intermediate, true),
        ("attention heads", sizes.heads, true),
        ("key heads", sizes.key_heads, true),
        ("head size", sizes.head_size, false),
        ("vocab_size", sizes.vocabulary, false),
    ]
}

/// The most tokens that a step can take, by an estimate of the memory of both models and of the activations.
fn batch_tokens(sizes: &Sizes, generates: bool, dtype: DType, device: &Device) -> Result<usize> {
    let attention = 2 * (sizes.heads + sizes.key_heads) * sizes.head_size;
    // An MLP has at most three layers.
    let widths = sizes.blocks * (attention + 3 * sizes.intermediate);
    let (weights, table) = (widths * sizes.hidden, sizes.vocabulary * sizes.hidden);
    let fixed = weights * (memory::BYTES_A_WEIGHT + 6) + 4 * table * dtype.size_in_bytes();
    let of_token = 2 * (widths + 8 * sizes.blocks * sizes.hidden) * dtype.size_in_bytes();
    memory::check(fixed + LEAST_BATCH_TOKENS * of_token, device)?;
    let fitting = (memory::free_bytes(device)?.unwrap_or(usize::MAX).saturating_sub(fixed)
        / of_token)
        .max(LEAST_BATCH_TOKENS);
    if device.is_cpu() {
        // It does not follow the free memory there, so that a run repeats.
        return memory::check(fixed + CPU_BATCH_TOKENS * of_token, device)
            .map(|()| CPU_BATCH_TOKENS);
    }
    Ok(if generates { MOST_BATCH_TOKENS } else { MOST_BATCH_TOKENS / 2 }.min(1 << fitting.ilog2()))
}

impl Models {
    /// Refuses a teacher of another shape, and a job that cannot fit in memory, before it reads any weight.
    pub fn load(
        student: &Checkpoint,
        teacher: &Checkpoint,
        generates: bool,
        device: &Device,
    ) -> Result<Self> {
        let (config, other) =
            (Config::from_checkpoint(student)?, Config::from_checkpoint(teacher)?);
        config.check_no_experts("a recovery")?;
        let [own, theirs] = [&config, &other].map(|config| config.model_type);
        ensure!(
            own == theirs,
            "a teacher of another shape: it is a {theirs} model, and the student a {own}"
        );
        for ((what, own, may_shrink), (_, theirs, _)) in
            named(&config.sizes).into_iter().zip(named(&other.sizes))
        {
            ensure!(
                own == theirs || may_shrink && own < theirs,
                "a teacher of another shape: it has {theirs} for its {what}, and the student {own}"
            );
        }
        // Gradients would underflow in f16.
        let dtype = if device.is_cpu() { DType::F32 } else { DType::BF16 };
        let batch_tokens = batch_tokens(&other.sizes, generates, dtype, device)?;
        let (whole, stored) = (Pattern::DENSE, student.layers()?);
        let is_smaller = named(&config.sizes) != named(&other.sizes);
        ensure!(
            is_smaller
                || stored
                    .iter()
                    .any(|layer| layer.is_compressed() || layer.input_threshold().is_some()),
            "{:?} has no compressed layer: expected the output of `prune` or `convert`",
            student.folder()
        );
        // Only packed layers train, and in a model that has lost whole parts the dense ones must too.
        let trains_dense = |name: &str| {
            let is_dense =
                stored.iter().any(|layer| layer.name() == name && !layer.is_compressed());
            (is_smaller && is_dense && name.contains("layer")).then_some(whole)
        };
        let (vb, layers) =
            crate::tracked(crate::pruned(student.var_builder(dtype, device), trains_dense));
        // Our CPU kernels are faster than Candle's, and keep a file's 16 bits.
        let of_teacher = crate::pruned(teacher.dense_var_builder(dtype, device), |name| {
            (device.is_cpu() && name.contains("layer")).then_some(whole)
        });
        // A smaller encoder is far from its teacher, beside which the rounding is nothing. The time buys more steps.
        let of_teacher = crate::quantized(of_teacher, |name| {
            (device.is_cpu() && is_smaller && !generates && name.contains("layer"))
                .then_some(Precision::Int8)
        });
        let pair = if generates {
            let models =
                [Llama::load(vb, &config)?, Llama::load(of_teacher, &other)?.with_cuda_graphs()];
            let [own, theirs] =
                models.each_ref().map(|model| model.head.to_dense()?.to_dtype(dtype));
            Pair::Generating(models.into(), [own?, theirs?])
        } else {
            let load =
                |vb, config| Transformer::load(&vb, config, Sublayer::with_joined_projections);
            Pair::Reading([load(vb, &config)?, load(of_teacher, &other)?].into())
        };
        let mut hasher = DefaultHasher::new();
        let last = teacher
            .layers()?
            .pop()
            .map(|layer| teacher.tensor(&layer.tensor, DType::F32, &Device::Cpu))
            .transpose()?;
        last.map(|weight| crate::ops::storage::bytes_in(&weight)).transpose()?.hash(&mut hasher);
        Ok(Self {
            pair,
            layers,
            config: other,
            device: device.clone(),
            batch_tokens,
            fingerprint: hasher.finish(),
        })
    }

    pub fn context(&self) -> usize {
        self.config.context()
    }

    /// The most tokens of a kind of text that judge a state. Unlike a batch, it does not follow the free memory, since a
    /// run that goes on must split its text as before.
    pub fn held_out_tokens(&self) -> usize {
        2 * if self.device.is_cpu() { CPU_BATCH_TOKENS } else { MOST_BATCH_TOKENS }
    }

    /// The teacher, if it is a decoder.
    pub fn author(&self) -> Option<Author<'_>> {
        let Pair::Generating(models, _) = &self.pair else { return None };
        Some(Author {
            model: &models[1],
            config: &self.config,
            device: &self.device,
            fingerprint: self.fingerprint,
        })
    }

    /// Of a budget of time, `spent` has already gone. The head stays as it is.
    pub fn train(
        &self,
        recovery: &Recovery,
        split: &Split,
        (seed, spent): (u64, Duration),
        show: &mut dyn FnMut(Status),
    ) -> Result<Trained> {
        ensure!(
            split.pools.iter().all(Pool::is_filled),
            "no text to recover on: expected some to train on, and some to hold out"
        );
        let mut hasher = DefaultHasher::new();
        (split, seed, self.fingerprint).hash(&mut hasher);
        let mut batches = Batches {
            pair: &self.pair,
            split,
            batch_tokens: self.batch_tokens,
            held_out_tokens: self.held_out_tokens(),
            vocabulary: self.config.vocabulary() as u32,
            device: &self.device,
            seed,
            fingerprint: hasher.finish(),
        };
        let mut recovery = recovery.clone();
        if matches!(self.pair, Pair::Reading(_)) {
            recovery.rate = ENCODER_RATE;
        }
        recovery.distil(
            &self.layers,
            |name| !name.starts_with("lm_head"),
            (&mut batches, spent),
            show,
        )
    }
}
