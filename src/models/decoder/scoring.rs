//! What a decoder makes of a given text: its loss, and its likeliest tokens.

use super::Llama;
use crate::error::ensure;
use crate::models::parts::{cache::Cache, vocabulary::add_top_tokens};
#[cfg(feature = "pipeline")]
use crate::models::{
    config::Config,
    parts::sublayer::Stream,
    parts::vocabulary::{Head, Table},
};
use crate::ops::fused;
use candle_core::{D, Result, Tensor};

impl Llama {
    /// The mean negative log-likelihood of each token after the first, given those before it. Its
    /// exponential is the perplexity.
    ///
    /// # Errors
    /// For fewer than two tokens, and as for [`forward`](Self::forward).
    pub fn loss(&self, tokens: &[u32]) -> Result<f64> {
        ensure!(tokens.len() >= 2, "a text of {} tokens: expected at least 2", tokens.len());
        let (mut total, mut targets) = (0.0, &tokens[1..]);
        self.each_logits(tokens, |logits| {
            let count = logits.dim(0)?.min(targets.len());
            let Some(own) = targets.split_off(..count).filter(|own| !own.is_empty()) else {
                return Ok(());
            };
            let (logits, own) =
                (logits.narrow(0, 0, count)?, Tensor::new(own, &self.device)?.unsqueeze(1)?);
            // The best token's likelihood gives the softmax's denominator, and never underflows.
            let best = logits.argmax_keepdim(D::Minus1)?;
            let denominator =
                (logits.gather(&best, 1)? - fused::softmax(&logits)?.gather(&best, 1)?.log()?)?;
            let losses = (denominator - logits.gather(&own, 1)?)?.squeeze(1)?.to_vec1::<f32>()?;
            total += losses.into_iter().map(f64::from).sum::<f64>();
            Ok(())
        })?;
        Ok(total / (tokens.len() - 1) as f64)
    }

    /// The likeliest token to follow each of a text's.
    ///
    /// # Errors
    /// As for [`forward`](Self::forward).
    pub fn top_tokens(&self, tokens: &[u32]) -> Result<Vec<u32>> {
        let mut best = Vec::new();
        self.each_logits(tokens, add_top_tokens(&mut best)).map(|()| best)
    }

    /// Gives `each` the logits of a text, a few tokens at a time.
    fn each_logits(
        &self,
        tokens: &[u32],
        mut each: impl FnMut(Tensor) -> Result<()>,
    ) -> Result<()> {
        let hidden =
            self.hidden(&Tensor::new(tokens, &self.device)?.unsqueeze(0)?, &mut Cache::default())?;
        let Some(share) = &self.share else { return self.head.each_logits(&hidden.get(0)?, each) };
        self.together(
            self.head.each_logits(&hidden.get(0)?, |own| each(share.join_logits(Ok(own))?)),
        )
    }
}

/// The last states of some texts, which are not empty, with one sublayer in memory at a time. The table of words comes
/// with them, for a tied head.
#[cfg(feature = "pipeline")]
pub fn states_in_turns(
    vb: &candle_nn::VarBuilder,
    config: &Config,
    texts: &[Vec<u32>],
) -> Result<(Vec<Tensor>, Table)> {
    let embeddings = config.embeddings(vb)?;
    let start = |text: &Vec<u32>| {
        let (states, positions) = embeddings.look_up(&[text.into()])?;
        Ok((Stream(states, None), positions))
    };
    let mut streams = texts.iter().map(start).collect::<Result<Vec<_>>>()?;
    for index in 0..config.sizes.sublayers() {
        let sublayer = config.sublayer(vb, index)?;
        for (stream, positions) in &mut streams {
            *stream = sublayer.forward(stream.clone(), positions, None)?;
        }
    }
    let norm = config.final_norm(vb)?;
    let states = streams.iter().map(|(stream, _)| stream.finish(norm.as_ref())?.get(0));
    Ok((states.collect::<Result<_>>()?, embeddings.words))
}

/// As [`Llama::top_tokens`] for each of such texts.
#[cfg(feature = "pipeline")]
pub fn top_tokens_in_turns(
    vb: &candle_nn::VarBuilder,
    config: &Config,
    texts: &[Vec<u32>],
) -> Result<Vec<u32>> {
    let (states, mut words) = states_in_turns(vb, config, texts)?;
    Head::load(&mut words, config, vb.pp("lm_head"))?.top_tokens(&Tensor::cat(&states, 0)?)
}
