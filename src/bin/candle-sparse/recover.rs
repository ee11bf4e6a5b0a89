//! `candle-sparse recover`.

use crate::curve;
use crate::flags::{DeviceOption, folder};
use crate::output::Report;
use crate::picture::Picture;
use crate::progress::listener;
use anyhow::Result;
use candle_sparse::pipeline::{Distillation, GeneralText};
use serde_json::json;
use std::num::NonZeroUsize;
use std::path::PathBuf;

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
    /// An encoder's general text, beside --text or in its place: a file of lines, a decoder that writes it, or none
    /// [default: HuggingFaceTB/SmolLM2-135M, 269 MB from the hub].
    #[arg(long, value_name = "SOURCE")]
    general: Option<GeneralText>,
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

pub fn run(options: &Options) -> Result<Report> {
    let (model, teacher, output) =
        (folder(&options.model)?, folder(&options.teacher)?, &options.output);
    let plot =
        options.plot.as_deref().map(|path| Picture::new(path, &[&model, &teacher])).transpose()?;
    let result = Distillation::default()
        .with_text(options.text.clone())
        .with_general(options.general.clone())
        .with_steps(options.steps.map(usize::from))
        .with_minutes(options.minutes)
        .with_fixed_mask(options.fixed_mask)
        .with_resume(options.resume)
        .with_force(options.force)
        .with_seed(options.seed)
        .run(model, teacher, output, &options.device.open()?, listener())?;
    plot.map_or(Ok(()), |file| curve::draw(&result, &file))?;
    let (steps, agreement, mut json) = (result.losses().len(), result.agreement(), json!(result));
    (json["steps"], json["agreement"]) = (steps.into(), agreement.share().into());
    let mut text = format!(
        "{steps} step{} in {:.0} s, on a text of {} tokens. Held-out loss {:.4} -> {:.4}\n{} in {output:?}\nagreement {:.3} -> {agreement}",
        if steps == 1 { "" } else { "s" },
        result.seconds(),
        result.tokens(),
        result.loss_before(),
        result.loss(),
        if result.is_trained() {
            "the best state is"
        } else {
            "no state was better than the input, so that is what is"
        },
        result.agreement_before(),
    );
    if let Some((before, after)) = result.general_agreement() {
        text += &format!("\non general text {before:.3} -> {after}");
        (json["general_agreement_before"], json["general_agreement"]) =
            (before.into(), after.share().into());
    }
    Ok(Report { text, json })
}
