//! The batches of a distillation, and the loss on each.

use crate::models::parts::embeddings::Text;
use crate::models::{Llama, transformer::Transformer};
use crate::recover::loss::{distance, divergence_through};
use crate::recover::trainer::Objective;
use candle_core::{DType, Device, Result, Tensor};
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng, rngs::StdRng};

/// An encoder's tokens are swapped for others of its vocabulary this often, so that it keeps words that its text lacks.
const SWAPPED_SHARE: f64 = 0.1;

/// Texts of one kind, with their special tokens. Neither list is empty, nor is any text.
#[derive(Hash)]
pub struct Pool {
    /// What the steps take.
    pub training: Vec<Text>,
    /// What the best state is chosen by.
    pub held_out: Vec<Text>,
}

impl Pool {
    pub fn is_filled(&self) -> bool {
        !self.training.is_empty() && !self.held_out.is_empty()
    }

    fn tokens(&self) -> usize {
        self.training.iter().map(|text| text.tokens.len()).sum()
    }

    fn texts_a_step(&self, tokens: usize) -> usize {
        (tokens * self.training.len() / self.tokens()).clamp(1, self.training.len())
    }
}

/// All the text. Each step takes one pool's.
#[derive(Hash)]
pub struct Split {
    pub pools: Vec<Pool>,
    /// The pool of each step in a round.
    pub turns: Vec<usize>,
}

impl Split {
    pub fn in_turn(pools: Vec<Pool>) -> Self {
        Self { turns: (0..pools.len()).collect(), pools }
    }

    /// The user's text, if there is any, has every other step.
    pub fn alternating(mut own: Vec<Pool>, general: Vec<Pool>) -> Self {
        let (first, second) = (own.len(), general.len());
        own.extend(general);
        if first == 0 {
            return Self::in_turn(own);
        }
        let turns = (0..first.max(second)).flat_map(|turn| [turn % first, first + turn % second]);
        Self { pools: own, turns: turns.collect() }
    }

    pub fn training_tokens(&self) -> usize {
        self.pools.iter().map(Pool::tokens).sum()
    }
}

/// The student, and then the teacher.
pub enum Pair {
    /// With their heads' weights. The student learns the teacher's likelihoods.
    Generating(Box<[Llama; 2]>, [Tensor; 2]),
    /// The student learns the teacher's states after each block, or only the last if it has lost blocks, and their mean.
    Reading(Box<[Transformer; 2]>),
}

pub struct Batches<'a> {
    pub pair: &'a Pair,
    pub split: &'a Split,
    pub batch_tokens: usize,
    /// About how much of each pool judges a state. More would take most of a short run on a CPU.
    pub held_out_tokens: usize,
    pub vocabulary: u32,
    pub device: &'a Device,
    pub seed: u64,
    pub fingerprint: u64,
}

impl Batches<'_> {
    fn generator(&self, purpose: u64, index: usize) -> StdRng {
        StdRng::from_seed(bytemuck::cast([self.seed, purpose, index as u64, 0]))
    }

    /// Each epoch has an order of its own.
    fn batch(&self, step: usize) -> Vec<Text> {
        let (turns, round) = (&self.split.turns, step / self.split.turns.len());
        let own = turns[step % turns.len()];
        let earlier = |turns: &[usize]| turns.iter().filter(|&&pool| pool == own).count();
        let (pool, turn) = (
            &self.split.pools[own],
            round * earlier(turns) + earlier(&turns[..step % turns.len()]),
        );
        let count = pool.texts_a_step(self.batch_tokens);
        let (steps, mut order) = (pool.training.len() / count, Vec::from_iter(&pool.training));
        order.shuffle(&mut self.generator(2 * own as u64, turn / steps));
        order[turn % steps * count..][..count].iter().map(|&text| text.clone()).collect()
    }

    fn loss_on(&self, texts: &[Text]) -> Result<Tensor> {
        match self.pair {
            Pair::Generating(models, heads) => {
                let wanted = models[1].body.states(texts)?;
                divergence_through([&models[0].body.states(texts)?, &wanted], heads)
            }
            Pair::Reading(models) => {
                let (wanted, pooling) = (models[1].block_states(texts)?, self.pooling(texts)?);
                let own = models[0].block_states(texts)?;
                let pooled =
                    |all: &[Tensor]| pooling.matmul(&all[all.len() - 1].to_dtype(DType::F32)?);
                let compared = if own.len() == wanted.len() { own.len() } else { 1 };
                mean_distance(&own[own.len() - compared..], &wanted[wanted.len() - compared..])?
                    + distance(&pooled(&own)?, &pooled(&wanted)?)?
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

impl Objective for Batches<'_> {
    fn loss(&mut self, step: usize) -> Result<Tensor> {
        let (mut texts, mut generator) = (self.batch(step), self.generator(1, step));
        for text in texts.iter_mut().filter(|_| matches!(self.pair, Pair::Reading(_))) {
            // The first and the last are the tokenizer's special ones.
            for token in text.tokens.iter_mut().skip(1).rev().skip(1) {
                if generator.random_bool(SWAPPED_SHARE) {
                    *token = generator.random_range(0..self.vocabulary);
                }
            }
        }
        self.loss_on(&texts)
    }

    fn held_out_loss(&mut self) -> Result<Tensor> {
        let mut losses = Vec::new();
        for (index, pool) in self.split.pools.iter().enumerate() {
            let turns = self.split.turns.iter().filter(|&&own| own == index).count();
            let count = pool.texts_a_step(self.held_out_tokens).min(pool.held_out.len());
            let of_text = turns as f64 / (self.split.turns.len() * count) as f64;
            for texts in pool.held_out[..count].chunks(pool.texts_a_step(self.batch_tokens)) {
                losses.push((self.loss_on(texts)? * (of_text * texts.len() as f64))?);
            }
        }
        Tensor::stack(&losses, 0)?.sum_all()
    }

    fn fingerprint(&self) -> u64 {
        self.fingerprint
    }
}
