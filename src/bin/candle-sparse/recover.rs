//! `candle-sparse recover`.

use crate::check::{self, Reference};
use crate::corpus::{self, Material};
use crate::output::{Progress, Report};
use crate::picture::Picture;
use crate::{DeviceOption, curve, source};
use anyhow::{Context, Result, bail, ensure};
use candle_sparse::io::{Checkpoint, CheckpointWriter};
use candle_sparse::models::Config;
use candle_sparse::recover::Recovery;
use candle_sparse::tuning::{Budget, Status, Trained, Tuition, discard_state, remove_state};
use indicatif::HumanDuration;
use serde_json::json;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

#[derive(clap::Args)]
pub struct Options {
    #[arg(value_name = "PRUNED")]
    model: String,
    /// The model that it was made from.
    #[arg(long, value_name = "DENSE")]
    teacher: String,
    /// The folder to write. Until the run ends, its state is in DIR.recovery.safetensors.
    #[arg(long, value_name = "DIR")]
    output: PathBuf,
    /// UTF-8 text like that which the model will see. Without it, a decoder writes its own. An encoder takes one text a line.
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    /// How many batches to train on.
    #[arg(long, value_name = "N", conflicts_with = "minutes")]
    steps: Option<NonZeroUsize>,
    /// How long to write and to train, if no steps are given.
    #[arg(long, value_name = "M", default_value_t = 5.0)]
    minutes: f64,
    /// Keep each removed weight removed. Otherwise the mask moves within its pattern.
    #[arg(long)]
    fixed_mask: bool,
    /// Draw the loss into this .svg or .png.
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// Go on from where the same command was stopped.
    #[arg(long)]
    resume: bool,
    /// Replace a model that is already in the output folder and, without --resume, the state of a stopped run.
    #[arg(long)]
    force: bool,
    /// For the order of the batches, and the text that the teacher writes.
    #[arg(long, value_name = "S", default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    device: DeviceOption,
}

impl Options {
    fn budget(&self) -> Result<(Budget, Recovery)> {
        let time = Duration::try_from_secs_f64(60.0 * self.minutes)
            .ok()
            .filter(|time| !time.is_zero() && self.minutes < 1e6);
        let time = time.with_context(|| {
            format!("--minutes {}: expected a number above 0, and below a million", self.minutes)
        })?;
        let (budget, recovery) = match self.steps {
            Some(steps) => (Budget::Steps(steps.get()), Recovery::for_steps(steps.get())),
            None => (Budget::Time(time), Recovery::for_time(time)),
        };
        Ok((budget, if self.fixed_mask { recovery.with_fixed_mask() } else { recovery }))
    }

    /// The files of the state and of the teacher's own text.
    fn working_files(&self) -> Result<[PathBuf; 2]> {
        let output: PathBuf = std::path::absolute(&self.output)?.components().collect();
        let files = ["recovery", "text"]
            .map(|ending| output.with_added_extension(format!("{ending}.safetensors")));
        if let Some(file) = files.iter().find(|file| file.exists()).filter(|_| !self.resume) {
            ensure!(
                self.force,
                "{file:?} is left of a stopped run: expected --resume to go on, or --force to start again"
            );
            files.iter().try_for_each(|file| discard_state(file))?;
        }
        Ok(files)
    }
}

pub fn run(options: &Options) -> Result<Report> {
    let ((budget, recovery), plot) =
        (options.budget()?, options.plot.as_deref().map(Picture::new).transpose()?);
    let (device, folder, of_teacher) = (
        options.device.open()?,
        source::locate(&options.model)?,
        source::locate(&options.teacher)?,
    );
    let (student, teacher) = (Checkpoint::open(&folder)?, Checkpoint::open(&of_teacher)?);
    let config = Config::from_checkpoint(&student)
        .context("for a model that this command cannot run, see `candle_sparse::tracked`")?;
    ensure!(
        config.is_decoder() || options.text.is_some(),
        "an encoder cannot write its own text: expected --text FILE"
    );
    ensure!(
        student
            .layers()?
            .iter()
            .any(|layer| layer.is_compressed() || layer.input_threshold().is_some()),
        "{:?} has no compressed layer: expected the output of `prune` or `convert`",
        options.model
    );
    for input in [&student, &teacher] {
        CheckpointWriter::new(input, &options.output, options.force)?;
    }
    let ([state_file, text_file], tuition) =
        (options.working_files()?, Tuition::load(&student, &teacher, &device)?);
    let Material { corpus, held_out, spent } = match &options.text {
        Some(path) if config.is_decoder() => corpus::of_prose(path, &folder, &config, &tuition),
        Some(path) => corpus::of_lines(path, &folder),
        None => corpus::written(&text_file, &config, &tuition, options.seed, budget),
    }?;
    let reference = Reference::on(held_out, &of_teacher, &device)?;
    let before = reference.agreement(&folder, &device)?;
    eprintln!("agreement {before:.3} before");
    let trained = tuition.train(
        &recovery.with_state_file(&state_file),
        &corpus,
        (options.seed, spent),
        &mut progress(),
    )?;
    drop(tuition);

    let trial = check::trials_beside(&options.output)?.folder()?;
    let result = trial.path().join("model");
    write(&student, &trained, &result)?;
    let reached = reference.agreement(&result, &device)?;
    let kept = if reached >= before { Checkpoint::open(result)? } else { student };
    CheckpointWriter::new(&kept, &options.output, options.force)?.finish()?;
    remove_state(&state_file)?;
    if options.text.is_none() {
        remove_state(&text_file)?;
    }
    plot.map_or(Ok(()), |file| curve::draw(&trained.history, &file))?;

    let (history, after) = (&trained.history, reached.max(before));
    let (first, best) = (
        history.judgements[0].1,
        history.judgements.iter().fold(f64::INFINITY, |best, own| own.1.min(best)),
    );
    let (steps, tokens) =
        (history.losses.len(), corpus.training.iter().map(Vec::len).sum::<usize>());
    let fate = if reached < before || best == first {
        "no state was better than the input, so that is what is"
    } else {
        "the best state is"
    };
    Ok(Report {
        text: format!(
            "{steps} step{} in {:.0} s, on a text of {tokens} tokens. Held-out loss {first:.4} -> {best:.4}\n{fate} in {:?}\n\
             agreement {before:.3} -> {after:.3} {}",
            if steps == 1 { "" } else { "s" },
            history.seconds,
            options.output,
            reference.basis()
        ),
        json: json!({
            "agreement_before": before, "agreement": after, "steps": steps, "seconds": history.seconds, "tokens": tokens,
            "loss_before": first, "loss": best, "losses": history.losses,
        }),
    })
}

fn progress() -> impl FnMut(Status) {
    let (mut bar, mut first) = (Progress::described(), None);
    move |Status { history, done }| {
        let (started, from) = *first.get_or_insert((Instant::now(), done));
        // The first step has no pace to go by.
        let left = Duration::try_from_secs_f64(
            started.elapsed().as_secs_f64() * (1.0 - done) / (done - from),
        );
        let left = left.map(|left| format!(", {} left", HumanDuration(left))).unwrap_or_default();
        let recent = &history.losses[history.losses.len().saturating_sub(20)..];
        let loss = recent.iter().sum::<f64>() / recent.len() as f64;
        bar.show(done, format!("step {}, loss {loss:.4}{left}", history.losses.len()));
    }
}

/// The input with the layers that trained, each in its pattern and in the type that it had in the file.
fn write(student: &Checkpoint, trained: &Trained, folder: &Path) -> Result<()> {
    let (stored, mut writer) = (student.layers()?, CheckpointWriter::new(student, folder, false)?);
    for (name, weight, pattern) in trained.weights()? {
        let Some(layer) = stored.iter().find(|layer| layer.name() == name) else {
            bail!("the input has no layer {name:?}")
        };
        writer.put(
            name,
            &weight.to_device(&candle_core::Device::Cpu)?.to_dtype(layer.dtype())?,
            &pattern,
        )?;
    }
    Ok(writer.finish().map(drop)?)
}
