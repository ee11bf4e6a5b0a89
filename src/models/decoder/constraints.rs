//! The keys of a `generation_config.json` that favour, ban or force tokens.

use crate::error::{Result, ensure};
use crate::format::text::Settings;

#[derive(Debug, Clone, Default)]
pub(crate) struct Constraints {
    /// Each is added to the logit of a run's last token, where the text ends in the others. A ban is minus infinity.
    biases: Vec<(Vec<u32>, f32)>,
    /// Banned at the start of the answer.
    not_first: Vec<u32>,
    /// No run of so many tokens may come twice.
    ngram: usize,
    /// Banned until the text has `least_tokens`.
    end_tokens: Vec<u32>,
    least_tokens: usize,
    /// The tokens that must come when the text has some length.
    forced: Vec<(usize, Vec<u32>)>,
    /// The length of the text where the answer starts.
    start: usize,
}

impl Constraints {
    /// For an answer of at most `most` tokens, after a prompt of `prompt`.
    pub fn read(
        settings: &Settings,
        end_tokens: &[u32],
        prompt: usize,
        most: usize,
    ) -> Result<Self> {
        let list = |key| settings.list::<u32>(key).map(Option::unwrap_or_default);
        let mut bans: Vec<Vec<u32>> = settings.get_or("bad_words_ids", Vec::new())?;
        bans.retain(|run| run.len() != 1 || !end_tokens.contains(&run[0]));
        bans.extend(list("suppress_tokens")?.into_iter().map(|token| vec![token]));
        let mut biases: Vec<(Vec<u32>, f32)> = settings.get_or("sequence_bias", Vec::new())?;
        biases.extend(bans.into_iter().map(|run| (run, f32::NEG_INFINITY)));
        ensure!(
            biases.iter().all(|(run, _)| !run.is_empty()),
            "{}: an empty run in sequence_bias or bad_words_ids",
            settings.name
        );
        let (first, last) = (list("forced_bos_token_id")?, list("forced_eos_token_id")?);
        let least_new = settings.get::<usize>("min_new_tokens")?;
        Ok(Self {
            biases,
            not_first: list("begin_suppress_tokens")?,
            ngram: settings.get_or("no_repeat_ngram_size", 0)?,
            end_tokens: end_tokens.into(),
            least_tokens: least_new
                .map_or(settings.get_or("min_length", 0)?, |new| new.saturating_add(prompt)),
            start: prompt + usize::from(prompt == 1 && !first.is_empty()),
            forced: vec![(1, first), (most.saturating_add(prompt) - 1, last)],
        })
    }

    /// Changes the logits of the token that follows `text`.
    pub fn apply(&self, text: &[u32], logits: &mut [f32]) {
        let mut add = |tokens: &[u32], bias: f32| {
            tokens.iter().for_each(|&token| {
                logits.get_mut(token as usize).into_iter().for_each(|logit| *logit += bias)
            })
        };
        let repeats = text
            .windows(self.ngram.max(1))
            .filter(|_| self.ngram > 0)
            .map(|run| (run, f32::NEG_INFINITY));
        for (run, bias) in self.biases.iter().map(|(run, bias)| (&run[..], *bias)).chain(repeats) {
            let (before, last) = run.split_at(run.len() - 1);
            if run.len() <= text.len().max(1) && text.ends_with(before) {
                add(last, bias);
            }
        }
        if text.len() < self.least_tokens {
            add(&self.end_tokens, f32::NEG_INFINITY);
        }
        if text.len() == self.start {
            add(&self.not_first, f32::NEG_INFINITY);
        }
        for (_, tokens) in self
            .forced
            .iter()
            .filter(|(length, tokens)| *length == text.len() && !tokens.is_empty())
        {
            for (token, logit) in (0..).zip(&mut *logits) {
                *logit = if tokens.contains(&token) { 0.0 } else { f32::NEG_INFINITY };
            }
        }
    }
}
