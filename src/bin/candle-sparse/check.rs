//! How far a compressed model's answers are from its source's, on text that it was not fitted to.

use crate::calibration::{self, HeldOut, Samples, Texts};
use crate::{retrieval, source};
use anyhow::Result;
use candle_core::Device;
use candle_sparse::io::Checkpoint;
use candle_sparse::models::{Config, Embedder};
use candle_sparse::tuning::{Siblings, top_tokens_in_turns};
use std::path::Path;

/// Below this, most answers have changed.
const LOW: f64 = 0.5;
const SAMPLE: &str = include_str!("sample.txt");

impl HeldOut {
    /// For a run that has no text to spare. To write one, a model would have to fit in memory.
    fn built_in(folder: &Path, config: &Config) -> Result<Self> {
        let (origin, length) = ("built-in English sentences", config.context().min(256));
        if !config.is_decoder() {
            return Ok(Self {
                texts: Texts::Lines(SAMPLE.lines().map(Into::into).collect()),
                origin,
            });
        }
        if !folder.join("tokenizer.json").exists() {
            let token = |at: u64| {
                ((at.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) % config.vocabulary() as u64) as u32
            };
            let windows =
                Vec::from_iter((0..1024).map(token)).chunks(length).map(Into::into).collect();
            return Ok(Self {
                texts: Texts::Windows(windows),
                origin: "arbitrary tokens, for want of a tokenizer",
            });
        }
        let tokenizer = source::tokenizer(folder)?;
        let (tokens, first) = (
            source::encode(&tokenizer, SAMPLE, false)?,
            calibration::first_marks(&tokenizer, length)?,
        );
        let windows = tokens.chunks(length - first.len()).map(|window| [&first, window].concat());
        Ok(Self { texts: Texts::Windows(windows.collect()), origin })
    }

    /// Each token's likeliest follower, or each text's nearest neighbours.
    pub fn answers(&self, folder: &Path, device: &Device) -> Result<Vec<Vec<usize>>> {
        match &self.texts {
            Texts::Lines(lines) => retrieval::neighbours(&Embedder::load(folder, device)?, lines),
            Texts::Windows(windows) => {
                let checkpoint = Checkpoint::open(folder)?;
                let vb = checkpoint.var_builder(source::fastest_dtype(device), device);
                let best =
                    top_tokens_in_turns(&vb, &Config::from_checkpoint(&checkpoint)?, windows)?;
                Ok(best.into_iter().map(|token| vec![token as usize]).collect())
            }
        }
    }
}

/// The source's answers.
pub struct Reference {
    pub held_out: HeldOut,
    answers: Vec<Vec<usize>>,
}

impl Reference {
    pub fn new(folder: &Path, samples: &mut Samples, device: &Device) -> Result<Self> {
        let config = Config::from_checkpoint(&Checkpoint::open(folder)?)?;
        let held_out =
            samples.held_out.take().map_or_else(|| HeldOut::built_in(folder, &config), Ok)?;
        Self::on(held_out, folder, device)
    }

    pub fn on(held_out: HeldOut, folder: &Path, device: &Device) -> Result<Self> {
        Ok(Self { answers: held_out.answers(folder, device)?, held_out })
    }

    pub fn agreement(&self, folder: &Path, device: &Device) -> Result<f64> {
        Ok(retrieval::share_staying(&self.answers, &self.held_out.answers(folder, device)?))
    }

    /// The line for a report. A low agreement also gets a warning on stderr.
    pub fn verdict(&self, agreement: f64) -> String {
        if agreement < LOW {
            eprintln!(
                "warning: an agreement of {agreement:.3} is below {LOW}: most of the model's answers have changed. \
                 Remove fewer weights, use --method refit, or let --min-agreement choose"
            );
        }
        format!("agreement {agreement:.3} {}", self.basis())
    }

    /// What an agreement was counted on.
    pub fn basis(&self) -> String {
        let what = match self.held_out.texts {
            Texts::Windows(_) => format!("the top token at {} places", self.answers.len()),
            Texts::Lines(_) => format!("the nearest neighbours of {} texts", self.answers.len()),
        };
        format!("on {what}, held out from the fit: {}", self.held_out.origin)
    }
}

/// For a model that could not be run.
pub fn unchecked(cause: &anyhow::Error) -> String {
    let cause = crate::output::printable(&format!("{cause:#}"));
    format!(
        "nothing was checked, and the model may be ruined: this command cannot run it ({cause}). \
         `candle_sparse::tracked` prunes and checks any Candle model in its own program"
    )
}

/// Hidden folders beside an output, for models that may not be kept.
pub fn trials_beside(output: &Path) -> Result<Siblings> {
    Ok(Siblings::of(&std::path::absolute(output)?, "trial").swept()?)
}
