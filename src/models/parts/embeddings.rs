//! From the tokens of some texts to the first hidden states, and to where each token stands.

use super::attention::Positions;
use super::vocabulary::Table;
use crate::error::ensure;
use crate::ops::fused::{Lengths, Norm, Rotary, ScoreBias};
use crate::ops::storage::with_floats;
use candle_core::{DType, Result, Tensor};

/// The tokens of one text, and their types. Where there are fewer types, the others are 0.
#[derive(Debug, Clone, Default, Hash)]
pub struct Text {
    pub tokens: Vec<u32>,
    pub types: Vec<u32>,
}

impl From<&Vec<u32>> for Text {
    fn from(tokens: &Vec<u32>) -> Self {
        Self { tokens: tokens.clone(), types: Vec::new() }
    }
}

/// Runs of texts, each of no more than so many tokens unless it is one text.
pub fn in_batches(mut texts: &[Text], most_tokens: usize) -> impl Iterator<Item = &[Text]> {
    std::iter::from_fn(move || {
        let mut total = 0;
        let fits = |text: &&Text| {
            total += text.tokens.len();
            total <= most_tokens
        };
        texts.split_off(..texts.iter().take_while(fits).count().max(1))
    })
}

/// Every so-manieth text, up to about so many tokens. They have at least one.
pub fn spread_out(texts: &[Text], tokens: usize) -> Vec<Text> {
    let step = texts.iter().map(|text| text.tokens.len()).sum::<usize>().div_ceil(tokens);
    texts.iter().step_by(step).cloned().collect()
}

#[derive(Debug, Clone)]
pub struct Embeddings {
    pub words: Table,
    /// Multiplies the words' vectors.
    pub gain: f64,
    /// A vector for each position, and the padding token after whose number the positions start.
    pub places: Option<(Table, Option<u32>)>,
    pub types: Option<Table>,
    /// Of their sum.
    pub norm: Option<Norm>,
    /// An attention names one of these by its index.
    pub rotaries: Vec<Rotary>,
    /// As [`ScoreBias::Relative`], for every attention.
    pub relative: Option<Tensor>,
    pub context: usize,
}

impl Embeddings {
    /// With words alone.
    pub fn new(words: Table, context: usize) -> Self {
        Self {
            words,
            gain: 1.0,
            places: None,
            types: None,
            norm: None,
            rotaries: Vec::new(),
            relative: None,
            context,
        }
    }

    pub fn scaled(&self, words: Tensor) -> Result<Tensor> {
        crate::ops::dense::with_gain(&words, self.gain)
    }

    pub fn check_context(&self, end: usize) -> Result<()> {
        ensure!(
            end <= self.context,
            "{end} positions: expected at most {}, the model's context",
            self.context
        );
        Ok(())
    }

    /// For texts of one length, which follow so many earlier tokens.
    pub fn positions(&self, earlier: usize, count: usize) -> Positions {
        Positions {
            rotations: self
                .rotaries
                .iter()
                .map(|rotary| rotary.at(earlier..earlier + count))
                .collect(),
            bias: self.relative.clone().map(ScoreBias::Relative),
            ..Positions::default()
        }
    }

    /// `[texts, tokens, hidden]` for texts of one length. Others lie one after another, as `[1, all tokens, hidden]`.
    pub fn look_up(&self, texts: &[Text]) -> Result<(Tensor, Positions)> {
        let (device, lengths) =
            (self.words.device(), Vec::from_iter(texts.iter().map(|text| text.tokens.len())));
        let longest = lengths.iter().copied().max().unwrap_or(0);
        self.check_context(longest)?;
        let (mut positions, mut batch) = (self.positions(0, longest), texts.len());
        if lengths.iter().any(|&length| length < longest) {
            positions.rotations =
                self.rotaries.iter().map(|rotary| rotary.in_texts(&lengths)).collect();
            (positions.lengths, batch) = (Some(Lengths::of_texts(lengths.into_iter(), device)?), 1);
        }
        let rows = |table: &Table, ids: &dyn Fn(&Text) -> Vec<u32>| {
            table.look_up(
                &Tensor::from_iter(texts.iter().flat_map(ids), device)?.reshape((batch, ()))?,
            )
        };
        let mut sum = self.scaled(rows(&self.words, &|text| text.tokens.clone())?)?;
        if let Some(table) = &self.types {
            let types = |text: &Text| {
                (0..text.tokens.len()).map(|at| text.types.get(at).copied().unwrap_or(0)).collect()
            };
            sum = add(&sum, &rows(table, &types)?)?;
        }
        let places = self.places.as_ref().map(|&(ref table, padding)| {
            rows(table, &|text| {
                let mut next = padding.map_or(0, |padding| padding + 1)..;
                text.tokens
                    .iter()
                    .filter_map(|&token| if Some(token) == padding { padding } else { next.next() })
                    .collect()
            })
        });
        let states = match (&self.norm, places.transpose()?) {
            (Some(norm), places) => norm.of(&sum, places.as_ref())?,
            (None, Some(places)) => add(&sum, &places)?,
            (None, None) => sum,
        };
        Ok((states, positions))
    }

    pub fn size_in_bytes(&self) -> usize {
        let others = self.places.iter().map(|places| &places.0).chain(&self.types);
        others.chain([&self.words]).map(Table::size_in_bytes).sum()
    }
}

/// Candle's own sum would wake its threads, which then spin beside ours.
fn add(left: &Tensor, right: &Tensor) -> Result<Tensor> {
    if !left.device().is_cpu() || left.track_op() || right.track_op() || left.dtype() != DType::F32
    {
        return left + right;
    }
    let sums = with_floats(left, |left| {
        with_floats(right, |right| Ok(Vec::from_iter(left.iter().zip(right).map(|(a, b)| a + b))))
    })?;
    Tensor::from_vec(sums, left.shape(), left.device())
}
