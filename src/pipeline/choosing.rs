//! Tries recipes, and recovers some, to save the fastest that keeps an agreement.

use super::agreement::Reference;
use super::compression::{Compressed, Job, Plan};
use super::event::{Event, Listener};
use super::macros::results;
use super::{Distillation, recipe::Recipe, speed::speed};
use crate::error::fail;
use crate::io::files::trials_beside;
use crate::io::{Checkpoint, CheckpointWriter};
use candle_core::Result;
use std::path::{Path, PathBuf};

results! {
    /// A recipe that was made, timed and checked.
    pub struct Trial {
        /// What was tried.
        recipe: Recipe,
        /// Whether a recovery followed.
        is_recovered: bool,
        /// Of all the model's tensors.
        bytes: usize,
        /// The tokens that a decoder writes in a second, or the texts that another model reads.
        speed: f64,
        /// From 0 to 1.
        agreement: f64,
    }
}

/// A trial whose folder is still there.
struct Made {
    trial: Trial,
    result: Compressed,
    folder: PathBuf,
    _parent: tempfile::TempDir,
}

impl Job<'_> {
    pub(super) fn fastest_that_holds(
        &self,
        least: f64,
        plans: &[Plan],
        reference: &Reference,
        output: &Path,
        listener: Listener,
    ) -> Result<Compressed> {
        let (folders, minutes) = (trials_beside(output)?, self.settings.minutes);
        let (mut tried, mut best, mut failed) = (Vec::new(), None::<Made>, Vec::new());
        for plan in plans {
            let parent = folders.folder()?;
            let folder = parent.path().join("model");
            let mut result = self.write(plan, (&folder, false), listener)?;
            let (agreement, speed) =
                (reference.agreement(&folder, listener)?, speed(&folder, reference, self.device)?);
            listener(Event::Note(&format!("{}: agreement {:.3}", plan.recipe, agreement.share)));
            let trial = Trial {
                recipe: result.recipe(),
                is_recovered: false,
                bytes: result.bytes_after,
                speed,
                agreement: agreement.share,
            };
            result.agreement = Some(agreement);
            tried.push(trial.clone());
            let made = Made { trial, result, folder, _parent: parent };
            if made.trial.agreement < least {
                failed.extend(
                    Some(made).filter(|_| minutes.is_some() && plan.recipe.can_be_recovered()),
                );
            } else if best.as_ref().is_none_or(|other| other.trial.speed < speed) {
                best = Some(made);
            }
        }
        // A faster recipe is taken to lose more, so a bisection finds the last that recovers well enough.
        failed.retain(|own| best.as_ref().is_none_or(|other| other.trial.speed < own.trial.speed));
        failed.sort_by(|a, b| a.trial.speed.total_cmp(&b.trial.speed));
        let each = minutes.map(|all| all / f64::from(failed.len().max(1).ilog2() + 1));
        while !failed.is_empty() {
            let faster = failed.split_off(failed.len() / 2 + 1);
            let made =
                self.recovered(failed.remove(failed.len() - 1), each, reference, listener)?;
            tried.push(made.trial.clone());
            if made.trial.agreement >= least {
                (best, failed) = (Some(made), faster);
            }
        }
        let Some(Made { result, folder, _parent, .. }) = best else {
            let lines = String::from_iter(
                tried.iter().map(|trial| format!("\n{}: {:.3}", trial.label(), trial.agreement)),
            );
            fail!(
                "no recipe keeps an agreement of {least} with {:?}, so nothing was written{lines}",
                self.model
            )
        };
        // The source may be too large to load whole, which is no failure.
        let original = speed(self.model, reference, self.device).ok().map(|speed| Trial {
            recipe: Recipe::default(),
            is_recovered: false,
            bytes: self.source.size_in_bytes(),
            speed,
            agreement: 1.0,
        });
        CheckpointWriter::new(
            &Checkpoint::open(folder)?,
            output,
            self.settings.force == Some(true),
        )?
        .finish()?;
        Ok(Compressed { tried, original, ..result })
    }

    fn recovered(
        &self,
        mut made: Made,
        minutes: Option<f64>,
        reference: &Reference,
        listener: Listener,
    ) -> Result<Made> {
        listener(Event::Note(&format!("recovering {}", made.trial.recipe)));
        let folder = made.folder.with_file_name("recovered");
        let distillation = Distillation {
            text: self.settings.calibration.clone(),
            general: self.settings.general.clone(),
            seed: self.settings.seed,
            minutes,
            unseen: reference.texts.clone().into(),
            ..Distillation::default()
        };
        distillation.run(&made.folder, self.model, &folder, self.device, &mut *listener)?;
        let agreement = reference.agreement(&folder, listener)?;
        (made.trial.is_recovered, made.trial.agreement) = (true, agreement.share);
        (made.result.is_recovered, made.result.agreement, made.folder) =
            (true, Some(agreement), folder);
        Ok(made)
    }
}

impl Trial {
    /// Its recipe as the command's flags, and whether a recovery followed.
    pub fn label(&self) -> String {
        format!("{}{}", self.recipe, if self.is_recovered { ", recovered" } else { "" })
    }
}
