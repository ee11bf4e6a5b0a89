//! Times dense against sparse on this machine.

use super::devices::activation_dtype;
use super::event::{Event, task};
use super::macros::{results, settings};
use super::speed::{ModelTimes, measure};
use crate::error::ensure;
use crate::io::Checkpoint;
use crate::models::Config;
use crate::timer::{Timer, copies_for};
use crate::{Pattern, Precision, SparseLinear};
use candle_core::{Device, Module, Result, Tensor};
use std::path::Path;
use std::time::Duration;

settings! {
    /// Times a layer or a model, pruned by magnitude, beside its dense controls.
    pub struct Benchmark {
        /// What to prune to. Unless set, a layer takes a few, a dense model 0.5, and a pruned model none.
        with_patterns => patterns: Vec<Pattern>,
        /// What to round the kept weights to. Each is also timed with no weight removed, as the control.
        with_values => values: Vec<Precision>,
        /// The lengths of a model's prompts, after which it decodes. Unless set, it reads 256 and decodes from nothing.
        with_prompt_tokens => prompt_tokens: Vec<usize>,
        /// Times a compressed model only as it is stored.
        with_as_stored => as_stored: bool,
    }
}

results! {
    /// The times of one version of a layer.
    pub struct LayerTimes {
        /// Its pattern, as text.
        pattern: String,
        /// Its precision, as text.
        values: String,
        /// Of its weights in memory.
        bytes: usize,
        /// Of one product, for each of [`Benchmark::BATCHES`].
        seconds: Vec<f64>,
    }
}

impl Benchmark {
    /// The inputs and the outputs of the layer.
    pub const SIDE: usize = 4096;
    /// The numbers of tokens that it is timed with.
    pub const BATCHES: [usize; 3] = [1, 16, 256];

    fn recipes(&self, usual: &[&str]) -> Result<Vec<(Pattern, Precision)>> {
        let usual =
            usual.iter().map(|text| text.parse()).collect::<crate::error::Result<Vec<_>>>()?;
        let patterns = self.patterns.clone().filter(|own| !own.is_empty()).unwrap_or(usual);
        let of_values = |values| {
            let control = Some(Pattern::DENSE)
                .filter(|whole| values != Precision::Exact && !patterns.contains(whole));
            control.into_iter().chain(patterns.clone()).map(move |pattern| (pattern, values))
        };
        let values =
            self.values.clone().filter(|own| !own.is_empty()).unwrap_or(vec![Precision::Exact]);
        Ok(values.into_iter().flat_map(of_values).collect())
    }

    /// Candle's `Linear`, and then each of ours.
    pub fn layer(
        &self,
        device: &Device,
        mut listener: impl FnMut(Event),
    ) -> Result<Vec<LayerTimes>> {
        let (dtype, recipes) =
            (activation_dtype(device), self.recipes(&["2:4", "0.5", "0.7", "0.9"])?);
        let normal = |rows| Tensor::randn(0f32, 1.0, (rows, Self::SIDE), device)?.to_dtype(dtype);
        let times = |(pattern, values): (Pattern, Precision),
                     bytes,
                     copy: &dyn Fn() -> Result<Box<dyn Module>>| {
            let copies =
                (0..copies_for(bytes).min(64)).map(|_| copy()).collect::<Result<Vec<_>>>()?;
            let timer = Timer { device, copies: copies.len(), effort: Duration::from_millis(200) };
            let time =
                |batch| normal(batch).and_then(|x| timer.replayed(|copy| copies[copy].forward(&x)));
            let seconds = Self::BATCHES.into_iter().map(time).collect::<Result<_>>()?;
            Ok::<_, candle_core::Error>(LayerTimes {
                pattern: pattern.to_string(),
                values: values.to_string(),
                bytes,
                seconds,
            })
        };
        let (weight, mut advance) =
            (normal(Self::SIDE)?, task(&mut listener, "timing patterns", recipes.len()));
        let dense = || Ok(Box::new(candle_nn::Linear::new(weight.copy()?, None)) as _);
        let mut all = vec![times(
            (Pattern::DENSE, Precision::Exact),
            weight.elem_count() * dtype.size_in_bytes(),
            &dense,
        )?];
        for (pattern, values) in recipes {
            let matrix = crate::SparseMatrix::prune(&weight, &pattern)?.quantize(values)?;
            all.push(times((pattern, values), matrix.size_in_bytes(), &|| {
                Ok(Box::new(SparseLinear::new(matrix.copied()?, None)?))
            })?);
            advance(1);
        }
        Ok(all)
    }

    /// Each version of a folder's model, at each length of prompt.
    ///
    /// # Errors
    /// If this crate cannot run the model, or a prompt is longer than its context.
    pub fn model(
        &self,
        folder: impl AsRef<Path>,
        device: &Device,
        mut listener: impl FnMut(Event),
    ) -> Result<Vec<ModelTimes>> {
        let (checkpoint, dtype) = (Checkpoint::open(folder)?, activation_dtype(device));
        let (config, is_pruned) = (
            Config::from_checkpoint(&checkpoint)?,
            checkpoint.layers()?.iter().any(|layer| layer.is_compressed()),
        );
        let (most, mut prompts) = (
            config.context(),
            Vec::from_iter(self.prompt_tokens.iter().flatten().map(|&count| (count, count))),
        );
        for &(count, _) in &prompts {
            ensure!(
                (1..=most).contains(&count),
                "a prompt of {count} tokens: expected at most {most}, the model's context, and at least 1"
            );
        }
        prompts.extend(prompts.is_empty().then_some((most.min(256), 0)));
        let (dense, stored) =
            (checkpoint.dense_var_builder(dtype, device), checkpoint.var_builder(dtype, device));
        // As in `prune`, the routers of experts stay dense.
        let is_chosen = |name: &str| {
            name.contains("layer") && !name.contains("router") && !name.ends_with(".gate")
        };
        let pruned =
            |vb, pattern| crate::pruned(vb, move |name| is_chosen(name).then_some(pattern));
        let mut builders = vec![("dense".to_string(), dense.clone())];
        // Our CPU layers keep a 16-bit file's values in 16 bits, which is a gain that owes nothing to pruning.
        builders.extend(
            device.is_cpu().then(|| ("dense, packed".into(), pruned(dense, Pattern::DENSE))),
        );
        builders.extend(is_pruned.then(|| ("as stored".into(), stored.clone())));
        let has_values = self.values.iter().flatten().next().is_some();
        for (pattern, values) in
            self.recipes(if is_pruned || has_values { &[] } else { &["0.5"] })?
        {
            let vb = crate::quantized(pruned(stored.clone(), pattern), move |name| match name {
                "lm_head" if values != Precision::Exact => Some(Precision::Int8),
                _ => is_chosen(name).then_some(values),
            });
            builders.push((
                if values == Precision::Exact {
                    pattern.to_string()
                } else {
                    format!("{pattern}, {values}")
                },
                vb,
            ));
        }
        if self.as_stored == Some(true) {
            builders = vec![("as stored".into(), stored)];
        }
        let (mut advance, mut all) =
            (task(&mut listener, "timing models", builders.len()), Vec::new());
        for (name, vb) in builders {
            all.extend(measure(&name, vb, &config, &prompts)?);
            advance(1);
        }
        Ok(all)
    }
}
