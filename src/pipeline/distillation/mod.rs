//! Trains a compressed model's folder to answer as its dense teacher does.

mod batches;
mod dataset;
mod models;

use crate::error::{ensure, fail};
use crate::io::files::trials_beside;
use crate::io::{Checkpoint, CheckpointWriter};
use crate::pipeline::agreement::{Agreement, Reference};
use crate::pipeline::event::Event;
use crate::pipeline::macros::{results, settings};
use crate::pipeline::task::Task;
use crate::recover::trainer::{Status, Trained};
use crate::recover::{Recovery, state};
use candle_core::{Device, Error, Result};
use dataset::Dataset;
use models::Models;
use std::path::{Path, PathBuf};
use std::time::Duration;

settings! {
    /// Wins back what a compression lost. For a model of your own, see [`recover`](crate::recover).
    pub struct Distillation {
        /// A file of text like that which the model will see. Without it, a decoder writes its own. Any other model
        /// takes one text a line.
        with_text => text: PathBuf,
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
    fn recovery(&self) -> Result<Recovery> {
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
    /// If the model is not compressed, the teacher has another shape, the job does not fit in memory, or the output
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
            generates || self.text.is_some(),
            "an encoder cannot write its own text: expected --text FILE"
        );
        ensure!(
            student
                .layers()?
                .iter()
                .any(|layer| layer.is_compressed() || layer.input_threshold().is_some()),
            "{model:?} has no compressed layer: expected the output of `prune` or `convert`"
        );
        ensure!(
            student.skipping_neurons().is_empty(),
            "{model:?} skips neurons: expected to recover the model first, and then to add `prune --skip-neurons`"
        );
        for input in [&student, &dense] {
            CheckpointWriter::new(input, output, force)?;
        }
        let ([state_file, text_file], models) =
            (self.working_files(output)?, Models::load(&student, &dense, generates, device)?);
        let Dataset { split, held_out, spent } = match &self.text {
            Some(path) if generates => Dataset::of_prose(path, student.folder(), &models),
            Some(path) => Dataset::of_lines(path, model, task, &mut listener),
            None => Dataset::written(&text_file, &models, seed, recovery.budget, &mut listener),
        }?;
        let reference = Reference::on(held_out, teacher.as_ref(), device, &mut listener)?;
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
        if self.text.is_none() {
            state::remove(&text_file)?;
        }
        Ok(Recovered {
            is_trained,
            agreement_before: before.share,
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
        writer.put(name, &weight.to_device(&Device::Cpu)?.to_dtype(layer.dtype())?, &pattern)?;
    }
    writer.finish().map(drop)
}
