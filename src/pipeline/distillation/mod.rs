//! Trains a compressed model's folder to answer as its dense teacher does.

mod batches;
mod dataset;
mod models;

use crate::error::{ensure, fail};
use crate::io::files::trials_beside;
use crate::io::{Checkpoint, CheckpointWriter};
use crate::pipeline::agreement::{Agreement, Reference, Texts};
use crate::pipeline::event::{Event, Listener, warn};
use crate::pipeline::general::{GeneralText, Source};
use crate::pipeline::macros::{results, settings};
use crate::pipeline::task::Task;
use crate::recover::trainer::{Status, Trained};
use crate::recover::{Recovery, state};
use candle_core::{Device, Error, Result};
use dataset::{Dataset, Writing};
use models::Models;
use std::path::{Path, PathBuf};
use std::time::Duration;

settings! {
    /// Wins back what a compression lost. For a model of your own, see [`recover`](crate::recover).
    pub struct Distillation {
        /// A file of text like that which the model will see. Without it, a decoder writes its own. Any other model
        /// takes one text a line.
        with_text => text: PathBuf,
        /// What any other model trains on beside that, so that it keeps other domains, or in its place. Where the usual
        /// decoder cannot be fetched, a run with a text of its own warns and goes on.
        with_general => general: GeneralText,
        /// How many batches to train on.
        with_steps => steps: usize,
        /// How long to write and to train, if no steps are set: 5 unless set.
        with_minutes => minutes: f64,
        /// Keeps each removed weight removed. Otherwise the mask moves within its pattern.
        with_fixed_mask => fixed_mask: bool,
        /// Goes on from where the same run was stopped.
        with_resume => resume: bool,
        /// Replaces a model of ours in the output folder and, unless it resumes, the state of a stopped run.
        with_force => force: bool,
        /// For the order of the batches, and the text that the teacher writes.
        with_seed => seed: u64,
        .. unseen: Option<Texts>,
    }
}

results! {
    /// What a [`Distillation`] saved. That is its input, if no state was better.
    pub struct Recovered {
        /// Whether the saved model is a trained one.
        is_trained: bool,
        /// Of the input with its teacher.
        agreement_before: f64,
        /// Of the saved model.
        agreement: Agreement,
        /// With a text of the user's: of the input and of the saved model, on some built-in sentences of other domains.
        general_agreement: Option<(f64, Agreement)>,
        /// Of the input, on the held-out text.
        loss_before: f64,
        /// Of the saved model.
        loss: f64,
        /// On each step's batch.
        losses: Vec<f64>,
        /// On the held-out text, after some numbers of steps.
        held_out_losses: Vec<(usize, f64)>,
        /// The time that the steps took.
        seconds: f64,
        /// Of the text that it trained on.
        tokens: usize,
    }
}

impl Distillation {
    pub(super) fn recovery(&self) -> Result<Recovery> {
        let minutes = self.minutes.unwrap_or(5.0);
        ensure!(
            (1e-9..1e6).contains(&minutes),
            "--minutes {minutes}: expected a number above 0, and below a million"
        );
        ensure!(self.steps != Some(0), "--steps 0: expected at least 1");
        let recovery = self.steps.map_or(
            Recovery::for_time(Duration::from_secs_f64(60.0 * minutes)),
            Recovery::for_steps,
        );
        Ok(if self.fixed_mask == Some(true) { recovery.with_fixed_mask() } else { recovery })
    }

    fn general_source(&self, listener: Listener) -> Result<Option<Source>> {
        const ADVICE: &str =
            "an encoder cannot write its own text: expected --text FILE, or a source for --general";
        let general = self.general.clone().unwrap_or_default();
        match (general.source(listener), self.text.is_some()) {
            (Ok(None), false) => fail!("{ADVICE}"),
            (Err(cause), false) => fail!("{ADVICE} ({cause})"),
            (Err(cause), true) if general == GeneralText::Usual => {
                warn(
                    listener,
                    format!(
                        "{cause}. The model trains on --text alone, and may lose other domains"
                    ),
                );
                Ok(None)
            }
            (source, _) => source,
        }
    }

    /// The files of the state and of the teacher's own text.
    fn working_files(&self, output: &Path) -> Result<[PathBuf; 2]> {
        let output: PathBuf = std::path::absolute(output)?.components().collect();
        let files = ["recovery", "text"]
            .map(|ending| output.with_added_extension(format!("{ending}.safetensors")));
        if let Some(file) =
            files.iter().find(|file| file.exists()).filter(|_| self.resume != Some(true))
        {
            ensure!(
                self.force == Some(true),
                "{file:?} is left of a stopped run: expected --resume to go on, or --force to start again"
            );
            files.iter().try_for_each(|file| state::discard(file))?;
        }
        Ok(files)
    }

    /// Writes the folder `output`. Until the run ends, its state is in `OUTPUT.recovery.safetensors`.
    ///
    /// # Errors
    /// If the model is not compressed, the teacher is not of its shape or, where it has lost whole parts, larger, the job does not fit in memory, or the output
    /// may not be replaced.
    pub fn run(
        &self,
        model: impl AsRef<Path>,
        teacher: impl AsRef<Path>,
        output: impl AsRef<Path>,
        device: &Device,
        mut listener: impl FnMut(Event),
    ) -> Result<Recovered> {
        let (model, output, recovery) = (model.as_ref(), output.as_ref(), self.recovery()?);
        let (student, dense, force) =
            (Checkpoint::open(model)?, Checkpoint::open(&teacher)?, self.force == Some(true));
        let advice = |cause| {
            Error::Msg(format!(
                "for a model that candle-sparse cannot run, see `candle_sparse::tracked`: {cause}"
            ))
        };
        let task = Task::of(model).map_err(advice)?;
        let (generates, seed) = (task == Task::Generate, self.seed.unwrap_or(0));
        ensure!(
            student.skipping_neurons().is_empty(),
            "{model:?} skips neurons: expected to recover the model first, and then to add `prune --skip-neurons`"
        );
        for input in [&student, &dense] {
            CheckpointWriter::new(input, output, force)?;
        }
        let ([state_file, text_file], models) =
            (self.working_files(output)?, Models::load(&student, &dense, generates, device)?);
        let source = if generates { None } else { self.general_source(&mut listener)? };
        let is_written =
            matches!(source, Some(Source::Decoder(_))) || generates && self.text.is_none();
        let writing = Writing {
            file: &text_file,
            seed,
            budget: recovery.budget,
            batch_tokens: models.batch_tokens,
        };
        let (lines, windows) = match &self.unseen {
            Some(Texts::Lines(lines)) => (&lines[..], &[][..]),
            Some(Texts::Windows(windows)) => (&[][..], &windows[..]),
            None => Default::default(),
        };
        let own = match (&self.text, models.author()) {
            (Some(path), Some(_)) => {
                Some(Dataset::of_prose((path, windows), student.folder(), &models)?)
            }
            (Some(path), None) => {
                Some(Dataset::of_lines((path, lines), model, task, &mut listener)?)
            }
            (None, author) => author
                .map(|own| Dataset::written(&own, &models, writing, &mut listener))
                .transpose()?,
        };
        let Dataset { split, held_out, spent } = match (own, source) {
            (own, Some(source)) => Dataset::with_general(
                own,
                (&source, writing),
                (model, task),
                device,
                &mut listener,
            )?,
            (own, None) => own.expect("an encoder with no text is refused"),
        };
        let reference = Reference::on(held_out, teacher.as_ref(), device, &mut listener)?;
        let general = self
            .text
            .as_ref()
            .map(|_| reference.on_general_text(teacher.as_ref(), &mut listener))
            .transpose()?
            .flatten();
        let before = reference.agreement(model, &mut listener)?;
        listener(Event::Note(&format!("agreement {:.3} before", before.share)));
        let mut show = |Status { history, done }: Status| {
            listener(Event::Training { losses: &history.losses, done })
        };
        let trained = models.train(
            &recovery.with_state_file(&state_file),
            &split,
            (seed, spent),
            &mut show,
        )?;
        drop(models);

        let trial = trials_beside(output)?.folder()?;
        let (result, history) = (trial.path().join("model"), &trained.history);
        write(&student, &trained, &result)?;
        let (reached, loss_before) =
            (reference.agreement(&result, &mut listener)?, history.judgements[0].1);
        let best = history.judgements.iter().fold(loss_before, |best, own| own.1.min(best));
        let is_trained = reached.share >= before.share && best < loss_before;
        CheckpointWriter::new(
            &if is_trained { Checkpoint::open(result)? } else { student },
            output,
            force,
        )?
        .finish()?;
        state::remove(&state_file)?;
        let mut general_agreement = None;
        if let Some(general) = general {
            general_agreement = Some((
                general.agreement(model, &mut listener)?.share,
                general.agreement(output, &mut listener)?,
            ));
        }
        if is_written {
            state::remove(&text_file)?;
        }
        Ok(Recovered {
            is_trained,
            agreement_before: before.share,
            general_agreement,
            agreement: if is_trained { reached } else { before },
            loss_before,
            loss: if is_trained { best } else { loss_before },
            losses: history.losses.clone(),
            held_out_losses: history.judgements.clone(),
            seconds: history.seconds,
            tokens: split.training_tokens(),
        })
    }
}

/// The input with the layers that trained, each in its pattern and in the type that it had in the file.
fn write(student: &Checkpoint, trained: &Trained, folder: &Path) -> Result<()> {
    let (stored, mut writer) = (student.layers()?, CheckpointWriter::new(student, folder, false)?);
    for (name, weight, pattern) in trained.weights()? {
        let Some(layer) = stored.iter().find(|layer| layer.name() == name) else {
            fail!("the input has no layer {name:?}")
        };
        writer.put_plainly(
            name,
            &weight.to_device(&Device::Cpu)?.to_dtype(layer.dtype())?,
            &pattern,
        )?;
    }
    writer.finish().map(drop)
}
