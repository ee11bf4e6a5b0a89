//! What a decoder and an encoder learn from their teachers in a recovery.

use super::bert::Text;
use super::{Bert, Llama};
use crate::recover::loss::{distance, divergence_through};
use crate::recover::trainer::Lesson;
use candle_core::{DType, Device, Result, Tensor};
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng, rngs::StdRng};

/// An encoder's tokens are swapped for others of its vocabulary this often, so that it keeps words that its text lacks.
const SWAPPED_SHARE: f64 = 0.1;

/// The student, and then the teacher.
pub(super) enum Models {
    /// With their heads.
    Decoders(Box<[Llama; 2]>, [Tensor; 2]),
    Encoders(Box<[Bert; 2]>),
}

pub(super) struct Course<'a> {
    pub models: &'a Models,
    pub training: &'a [Vec<u32>],
    pub held_out: &'a [Vec<u32>],
    pub texts_a_step: usize,
    pub vocabulary: u32,
    pub device: &'a Device,
    pub seed: u64,
    pub fingerprint: u64,
}

impl Course<'_> {
    fn generator(&self, purpose: u64, index: usize) -> StdRng {
        StdRng::from_seed(bytemuck::cast([self.seed, purpose, index as u64, 0]))
    }

    /// Each epoch has an order of its own.
    fn batch(&self, step: usize) -> Vec<Vec<u32>> {
        let (steps, mut order) =
            (self.training.len() / self.texts_a_step, Vec::from_iter(self.training));
        order.shuffle(&mut self.generator(0, step / steps));
        order[step % steps * self.texts_a_step..][..self.texts_a_step]
            .iter()
            .map(|&text| text.clone())
            .collect()
    }

    fn loss_on(&self, texts: Vec<Vec<u32>>) -> Result<Tensor> {
        match self.models {
            Models::Decoders(models, heads) => {
                let tokens =
                    Tensor::from_vec(texts.concat(), (texts.len(), texts[0].len()), self.device)?;
                let (wanted, own) = (models[1].states(&tokens)?, models[0].states(&tokens)?);
                divergence_through([&own, &wanted], heads)
            }
            Models::Encoders(models) => {
                let texts = Vec::from_iter(
                    texts.into_iter().map(|tokens| Text { tokens, types: Vec::new() }),
                );
                let (wanted, own, pooling) = (
                    models[1].each_state(&texts)?,
                    models[0].each_state(&texts)?,
                    self.pooling(&texts)?,
                );
                let pooled = |states: &[Tensor]| {
                    pooling.matmul(&states[states.len() - 1].squeeze(0)?.to_dtype(DType::F32)?)
                };
                mean_distance(&own, &wanted)? + distance(&pooled(&own)?, &pooled(&wanted)?)?
            }
        }
    }

    /// `[texts, all tokens]`, which takes the mean of each text's states.
    fn pooling(&self, texts: &[Text]) -> Result<Tensor> {
        let (total, mut first) = (texts.iter().map(|text| text.tokens.len()).sum(), 0);
        let mut shares = vec![0f32; texts.len() * total];
        for (row, Text { tokens, .. }) in shares.chunks_mut(total).zip(texts) {
            row[first..][..tokens.len()].fill(1.0 / tokens.len() as f32);
            first += tokens.len();
        }
        Tensor::from_vec(shares, (texts.len(), total), self.device)
    }
}

fn mean_distance(own: &[Tensor], wanted: &[Tensor]) -> Result<Tensor> {
    let distances = own.iter().zip(wanted).map(|(own, wanted)| distance(own, wanted));
    Tensor::stack(&distances.collect::<Result<Vec<_>>>()?, 0)?.mean_all()
}

impl Lesson for Course<'_> {
    fn loss(&mut self, step: usize) -> Result<Tensor> {
        let (mut texts, mut generator) = (self.batch(step), self.generator(1, step));
        for text in texts.iter_mut().filter(|_| matches!(self.models, Models::Encoders(_))) {
            // The first and the last are the tokenizer's marks.
            for token in text.iter_mut().skip(1).rev().skip(1) {
                if generator.random_bool(SWAPPED_SHARE) {
                    *token = generator.random_range(0..self.vocabulary);
                }
            }
        }
        self.loss_on(texts)
    }

    fn held_out_loss(&mut self) -> Result<Tensor> {
        let losses = self
            .held_out
            .chunks(self.texts_a_step)
            .map(|texts| self.loss_on(texts.into())? * texts.len() as f64);
        Tensor::stack(&losses.collect::<Result<Vec<_>>>()?, 0)?.sum_all()?
            / self.held_out.len() as f64
    }

    fn fingerprint(&self) -> u64 {
        self.fingerprint
    }
}
