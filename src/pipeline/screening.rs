//! Fits the screen of a decoder's head, and checks it.

use super::agreement::Agreement;
use super::devices::activation_dtype;
use super::{recipe::Recipe, task::Task};
use crate::error::ensure;
use crate::io::Checkpoint;
use crate::models::decoder::scoring::states_in_turns;
use crate::models::{Config, Pruner, parts::vocabulary::Head};
use crate::nn::Screen;
use candle_core::{DType, Device, Result, Tensor};
use std::path::Path;

/// More would cost time, and hardly move the directions.
const MOST_TOKENS: usize = 8192;

/// Fails unless the model is a decoder whose vocabulary is large enough to gain.
pub fn suits(model: &Path) -> Result<()> {
    ensure!(
        Task::of(model)? == Task::Generate,
        "--screen-head for a model that predicts no next token: expected a decoder"
    );
    Screen::check_vocabulary(Config::from_checkpoint(&Checkpoint::open(model)?)?.vocabulary())
}

/// Fails unless the head that a recipe leaves can use a screen.
pub fn check(model: &Path, source: &Checkpoint, pruner: &Pruner, recipe: &Recipe) -> Result<()> {
    suits(model)?;
    let is_rounded = match pruner.chosen().contains(&"lm_head") {
        true => recipe.rounds("lm_head"),
        false => load_head(source)?.can_be_screened()?,
    };
    ensure!(
        is_rounded,
        "--screen-head for a head that is not int8: expected --values too, or a model that is rounded already"
    );
    Ok(())
}

/// On the CPU, which alone uses a screen.
fn load_head(checkpoint: &Checkpoint) -> Result<Head> {
    let (config, vb) =
        (Config::from_checkpoint(checkpoint)?, checkpoint.var_builder(DType::F32, &Device::Cpu));
    Head::load(&mut config.embeddings(&vb)?.words, &config, vb.pp("lm_head"))
}

/// The head, and its inputs for some texts.
fn head_and_inputs(
    checkpoint: &Checkpoint,
    texts: &[Vec<u32>],
    device: &Device,
) -> Result<(Head, Tensor)> {
    let config = Config::from_checkpoint(checkpoint)?;
    let vb = checkpoint.var_builder(activation_dtype(device), device);
    let states = Tensor::cat(&states_in_turns(&vb, &config, texts)?.0, 0)?;
    Ok((load_head(checkpoint)?, states.to_device(&Device::Cpu)?.to_dtype(DType::F32)?))
}

/// The texts have one length.
pub fn fit(source: &Checkpoint, texts: &[Vec<u32>], device: &Device) -> Result<Screen> {
    let step = texts.iter().map(Vec::len).sum::<usize>().div_ceil(MOST_TOKENS).max(1);
    let (head, inputs) =
        head_and_inputs(source, &Vec::from_iter(texts.iter().step_by(step).cloned()), device)?;
    head.fit_screen(&inputs)
}

/// How many of a model's top tokens are those that it would have without its screen.
pub fn agreement(
    checkpoint: &Checkpoint,
    texts: &[Vec<u32>],
    device: &Device,
) -> Result<Agreement> {
    let (head, inputs) = head_and_inputs(checkpoint, texts, device)?;
    let (screened, whole) =
        (head.top_tokens(&inputs)?, head.without_screen()?.top_tokens(&inputs)?);
    let (count, same) = (whole.len(), screened.iter().zip(&whole).filter(|(a, b)| a == b).count());
    Ok(Agreement {
        share: same as f64 / count as f64,
        count,
        basis: format!("the top token at {count} places"),
    })
}
