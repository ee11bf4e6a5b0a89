//! Takes many texts through an encoder, in batches with no padding.

use super::reader::Reader;
use crate::cpu::{InstructionSet, threads::alone};
use crate::error::ensure;
use crate::models::parts::classifier::{Classifier, Scored};
use crate::models::parts::embeddings::{Text, in_batches};
use crate::models::transformer::Transformer;
use crate::ops::storage::with_floats;
use candle_core::{DType, Device, Result};
use rayon::prelude::*;

/// Texts are tokenised this many at a time, so that memory does not follow their number.
const TEXTS_AT_ONCE: usize = 1024;
/// Each core takes a batch through all layers by itself, with its activations in its own cache.
const CPU_TOKENS: usize = 288;
const GPU_TOKENS: usize = 16 << 10;

pub struct Encoder {
    pub reader: Reader,
    pub device: Device,
    model: Transformer,
}

impl Encoder {
    pub fn load(reader: Reader, device: &Device) -> Result<Self> {
        let dtype =
            if device.is_cpu() { DType::F32 } else { reader.config.architecture.half_type() };
        let vb = reader.checkpoint.var_builder(dtype, device);
        let model =
            Transformer::load(&vb, &reader.config, |own| own.with_joined_projections()?.packed())?;
        Ok(Self { reader, device: device.clone(), model })
    }

    /// The head that scores texts or tokens, on the CPU.
    pub fn classifier(
        Reader { checkpoint, config, .. }: &Reader,
        scored: Scored,
    ) -> Result<Classifier> {
        let vb = checkpoint.var_builder(DType::F32, &Device::Cpu);
        config.architecture.classifier(&vb, &config.sizes, scored)
    }

    /// Reads each item, and has `reduce` append its numbers for the item's states, `[tokens][hidden]`.
    /// Also counts the items that were cut.
    pub fn run<T: Sync>(
        &self,
        items: &[T],
        read: impl Fn(&T) -> Result<(Text, bool)> + Sync,
        reduce: impl Fn(&[f32], &mut Vec<f32>) + Sync,
    ) -> Result<(Vec<f32>, usize)> {
        let (mut all, mut cut, set) = (Vec::new(), 0, InstructionSet::current());
        let of_batch = |batch: &[Text]| {
            let mut numbers = Vec::new();
            let mut each = |mut states: &[f32]| {
                for text in batch {
                    let (own, rest) =
                        states.split_at(text.tokens.len() * self.reader.config.sizes.hidden);
                    reduce(own, &mut numbers);
                    states = rest;
                }
                Ok(())
            };
            if batch.iter().all(|text| text.tokens.is_empty()) {
                each(&[])
            } else {
                with_floats(&self.model.states(batch)?, each)
            }?;
            Ok(numbers)
        };
        for items in items.chunks(TEXTS_AT_ONCE) {
            let read = if items.len() > 1 {
                items.par_iter().map(&read).collect::<Result<_>>()
            } else {
                read(&items[0]).map(|one| vec![one])
            };
            let (texts, cuts): (Vec<_>, Vec<_>) = read?.into_iter().unzip();
            let batches: Vec<_> =
                in_batches(&texts, if self.device.is_cpu() { CPU_TOKENS } else { GPU_TOKENS })
                    .collect();
            let numbers: Result<Vec<_>> =
                match self.device.is_cpu() && batches.len() >= 2 * rayon::current_num_threads() {
                    true => batches
                        .into_par_iter()
                        .with_max_len(1)
                        .map(|batch| alone(set, || of_batch(batch)))
                        .collect(),
                    false => batches.into_iter().map(of_batch).collect(),
                };
            all.extend(numbers?.into_iter().flatten());
            cut += cuts.into_iter().filter(|&is_cut| is_cut).count();
        }
        ensure!(
            crate::format::first_non_finite(&all).is_none(),
            "the model's states are not finite: check its weights, or on a GPU, where it runs in 16 bits, try the CPU"
        );
        Ok((all, cut))
    }
}
