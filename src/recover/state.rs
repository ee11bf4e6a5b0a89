//! The file from which a recovery goes on. It is a working file of one version of this crate, and no format.

use super::stack::Stack;
use crate::error::{ensure, fail};
use crate::format::checkpoint::TensorFiles;
use crate::io::files::{at, parent_of};
use candle_core::{Device, Result, Tensor};
use std::collections::HashMap;
use std::path::{Path, PathBuf};

const JOB: &str = "candle_sparse.recovery";

/// All that a run has done, besides its weights.
#[derive(Debug, Clone, Default)]
pub struct History {
    /// Of each step.
    pub losses: Vec<f64>,
    /// The held-out loss after so many steps.
    pub judgements: Vec<(usize, f64)>,
    /// Over all its runs.
    pub seconds: f64,
}

fn partial(path: &Path) -> PathBuf {
    path.with_added_extension("partial")
}

/// Writes tensors that belong to a job. The file appears whole or not at all.
pub fn write(path: &Path, job: u64, mut tensors: HashMap<String, Tensor>) -> Result<()> {
    tensors.insert(JOB.into(), Tensor::new(&[job as i64], &Device::Cpu)?);
    std::fs::create_dir_all(parent_of(path)).map_err(at(path))?;
    candle_core::safetensors::save(&tensors, partial(path)).map_err(at(path))?;
    std::fs::rename(partial(path), path).map_err(at(path))
}

/// There are none if there is no such file.
pub fn read(path: &Path, job: u64) -> Result<Option<HashMap<String, Tensor>>> {
    if !path.exists() {
        return Ok(None);
    }
    let tensors = candle_core::safetensors::load(path, &Device::Cpu).map_err(at(path))?;
    ensure!(
        tensors.get(JOB).and_then(|own| own.to_vec1::<i64>().ok()) == Some(vec![job as i64]),
        "{path:?} is the state of another recovery: expected the same models, text and settings, or that file removed"
    );
    Ok(Some(tensors))
}

/// With what a kill may have left of its next version.
pub fn remove(path: &Path) -> Result<()> {
    [path.into(), partial(path)]
        .iter()
        .filter(|path| path.exists())
        .try_for_each(|path| std::fs::remove_file(path).map_err(at(path)))
}

/// As `remove`, for a file of any job. One that no recovery wrote is refused.
pub fn discard(path: &Path) -> Result<()> {
    let is_ours = |files: TensorFiles| files.names().any(|name| name == JOB);
    ensure!(
        !path.exists() || TensorFiles::open(path, None).is_ok_and(is_ours),
        "{path:?} is not the state of a recovery: expected it moved away"
    );
    remove(path)
}

fn parts(stacks: &mut [Stack]) -> impl Iterator<Item = (String, &mut Tensor)> {
    stacks.iter_mut().enumerate().flat_map(
        |(index, Stack { present, best, momentum, importance, .. })| {
            let tensors = [
                &mut present.values,
                &mut present.kept,
                &mut best.values,
                &mut best.kept,
                momentum,
                importance,
            ];
            tensors
                .into_iter()
                .enumerate()
                .map(move |(part, tensor)| (format!("{index}.{part}"), tensor))
        },
    )
}

pub(super) fn save(path: &Path, job: u64, stacks: &mut [Stack], history: &History) -> Result<()> {
    let mut tensors: HashMap<_, _> =
        parts(stacks).map(|(name, tensor)| (name, tensor.clone())).collect();
    let judgements = history.judgements.iter().flat_map(|&(step, loss)| [step as f64, loss]);
    let numbers = [history.seconds, history.losses.len() as f64]
        .into_iter()
        .chain(history.losses.iter().copied())
        .chain(judgements);
    tensors.insert("history".into(), Tensor::from_iter(numbers, &Device::Cpu)?);
    write(path, job, tensors)
}

pub(super) fn load(path: &Path, job: u64, stacks: &mut [Stack]) -> Result<Option<History>> {
    let Some(mut stored) = read(path, job)? else { return Ok(None) };
    for (name, tensor) in parts(stacks) {
        let own = stored
            .remove(&name)
            .filter(|own| own.shape() == tensor.shape() && own.dtype() == tensor.dtype());
        let Some(own) = own else { fail!("{path:?} is damaged: expected the tensor {name:?}") };
        *tensor = own.to_device(tensor.device())?;
    }
    let numbers =
        stored.get("history").map(Tensor::to_vec1::<f64>).transpose()?.unwrap_or_default();
    let split = numbers.split_first_chunk().and_then(|(&[seconds, steps], rest)| {
        Some((seconds, rest.split_at_checked(steps as usize)?))
    });
    let Some((seconds, (losses, judgements))) = split.filter(|split| (0.0..1e9).contains(&split.0))
    else {
        fail!("{path:?} is damaged: expected its history")
    };
    let judgements =
        judgements.as_chunks().0.iter().map(|&[step, loss]| (step as usize, loss)).collect();
    Ok(Some(History { losses: losses.into(), judgements, seconds }))
}
