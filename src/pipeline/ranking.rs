//! Orders the lines of a file by how well they fit a query.

use super::event::Event;
use super::lines::{BLOCK_LINES, Lines, in_blocks};
use super::macros::{results, settings};
use crate::error::ensure;
use crate::models::Ranker;
use candle_core::{Device, Result};
use std::path::Path;
use std::time::Instant;

settings! {
    /// Ranks a file of any size with a cross-encoder. For texts in memory, see [`Ranker`].
    pub struct Ranking {
        /// Keeps only so many of the best.
        with_top => top: usize,
        /// Cuts each pair to so many tokens, in place of the model's own limit.
        with_max_tokens => max_tokens: usize,
    }
}

results! {
    /// One line of the file.
    pub struct RankedText {
        /// Its number, from 1.
        line: usize,
        /// The model's logit or, of two labels, the likelihood of the second.
        score: f32,
        /// The line itself.
        text: String,
    }
}

results! {
    /// The result of a [`Ranking`].
    pub struct Ranked {
        /// The best first.
        results: Vec<RankedText>,
        /// All the lines.
        texts: usize,
        /// The pairs that were longer than the limit.
        cut: usize,
        /// From the first line that was read to the last score.
        texts_per_second: f64,
    }
}

impl Ranking {
    /// Scores each of the [`Lines`] of `text` beside the query.
    ///
    /// # Errors
    /// As for [`Ranker::load`], and if the model has more than two labels or a score is not finite.
    pub fn run(
        &self,
        model: impl AsRef<Path>,
        query: &str,
        text: impl AsRef<Path>,
        device: &Device,
        mut listener: impl FnMut(Event),
    ) -> Result<Ranked> {
        let lines = Lines::open(text)?;
        let ranker = self
            .max_tokens
            .into_iter()
            .try_fold(Ranker::load(model, device)?, Ranker::with_max_tokens)?;
        let labels = ranker.score("", &[])?.0.dim(1)?;
        ensure!(
            labels <= 2,
            "a classifier of {labels} labels: expected a reranker, which has one or two"
        );
        let (start, mut cut, mut numbers, mut results) = (Instant::now(), 0, 1.., Vec::new());
        let texts = in_blocks(lines, BLOCK_LINES, ("ranking texts", &mut listener), |block| {
            let (scores, more) = ranker.logits(Some(query), block)?;
            let scores = if labels == 2 { candle_nn::ops::softmax(&scores, 1)? } else { scores };
            for ((scores, &text), line) in
                scores.to_vec2::<f32>()?.into_iter().zip(block).zip(&mut numbers)
            {
                results.push(RankedText { line, score: scores[labels - 1], text: text.into() });
            }
            cut += more;
            results.sort_by(|a, b| b.score.total_cmp(&a.score));
            results.truncate(self.top.unwrap_or(usize::MAX));
            Ok(())
        })?;
        Ok(Ranked {
            results,
            texts,
            cut,
            texts_per_second: texts as f64 / start.elapsed().as_secs_f64(),
        })
    }
}
