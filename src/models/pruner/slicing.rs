//! Writes a checkpoint with only some of its blocks, heads and channels, and gives one its heads back as zeros.

use super::removal::Kept;
use crate::calibrate::units::places_of;
use crate::error::{ensure, fail};
use crate::format::checkpoint::{HEADS_KEY, is_shortcut};
use crate::io::{Checkpoint, CheckpointWriter};
use crate::models::config::Config;
use crate::models::parts::sublayer::Sublayer;
use candle_core::{DType, Device, Result, Tensor};
use std::collections::BTreeMap;
use std::path::Path;

/// The axis along which a tensor has a sublayer's units, and the size of each run of all of them there. A layer that gives
/// queries, keys and values has three such runs.
type Runs = (usize, Vec<usize>);

/// For each tensor that has a part for each of a sublayer's heads or channels.
fn runs_in(sublayer: &Sublayer) -> Result<Vec<(String, Runs)>> {
    let mut all = Vec::new();
    let Some(writer) = &sublayer.out_projection else { return Ok(all) };
    for (layer, widths) in sublayer.in_projections.parts() {
        all.extend(
            ["weight", "bias"].map(|part| (format!("{}.{part}", layer.name), (0, widths.to_vec()))),
        );
    }
    all.push((format!("{}.weight", writer.name), (1, vec![writer.linear.try_weight()?.dim(1)?])));
    Ok(all)
}

/// Where some of `count` units lie along runs.
fn places(runs: &[usize], units: &[usize], count: usize) -> Result<Tensor> {
    let mut first = 0;
    let of_run = |&width: &usize| {
        first += width;
        places_of(units, width / count, &Device::Cpu)? + (first - width) as f64
    };
    Tensor::cat(&runs.iter().map(of_run).collect::<Result<Vec<_>>>()?, 0)
}

/// The part of a layer's name before its block's number.
fn start_of_blocks(first: &Sublayer) -> Result<String> {
    match first.layers().find_map(|layer| layer.name.split_once(".0.")) {
        Some((start, _)) => Ok(format!("{start}.")),
        None => fail!("layers that are not numbered: expected blocks"),
    }
}

impl Kept {
    /// Writes a dense model of these parts alone, with its blocks numbered anew and its weights as they are.
    pub fn write(&self, source: &Checkpoint, config: &Config, folder: &Path) -> Result<()> {
        let (vb, sizes) = (source.dense_var_builder(DType::F32, &Device::Cpu), &config.sizes);
        let (mut cuts, whole) = (BTreeMap::new(), [sizes.key_heads, sizes.intermediate]);
        for (index, units) in
            self.units.iter().enumerate().filter(|(index, units)| units.len() < whole[index % 2])
        {
            let sublayer = config.sublayer(&vb, 2 * self.blocks[index / 2] + index % 2)?;
            cuts.extend(
                runs_in(&sublayer)?
                    .into_iter()
                    .map(|(name, runs)| (name, (runs, units, whole[index % 2]))),
            );
        }
        let (start, mut writer) = (
            start_of_blocks(&config.sublayer(&vb, 0)?)?,
            CheckpointWriter::new(source, folder, false)?,
        );
        for name in source.tensors()?.into_keys().filter(|name| !is_shortcut(name)) {
            let numbered = name.strip_prefix(&start).and_then(|rest| rest.split_once('.'));
            let own = match numbered
                .and_then(|(block, rest)| Some((block.parse::<usize>().ok()?, rest)))
            {
                Some((block, rest)) => match self.blocks.binary_search(&block) {
                    Ok(place) => format!("{start}{place}.{rest}"),
                    Err(_) => continue,
                },
                None => name.clone(),
            };
            match cuts.get(&name) {
                Some(((axis, runs), units, count)) => {
                    let tensor = source.tensor(&name, source.stored_dtype(&name)?, &Device::Cpu)?;
                    writer.put_tensor(
                        own,
                        &tensor.index_select(&places(runs, units, *count)?, *axis)?,
                    )?
                }
                None => writer.put_copy(own, &name)?,
            }
        }
        let keys = writer.config_mut();
        config.architecture.resize(keys, &self.blocks, self.units[1].len());
        let of_block = |(&block, units): (&usize, &Vec<usize>)| {
            Vec::from_iter(
                units
                    .iter()
                    .map(|&unit| config.kept_heads.as_ref().map_or(unit, |all| all[block][unit])),
            )
        };
        if config.kept_heads.is_some() || self.units[0].len() < sizes.key_heads {
            keys.insert(
                HEADS_KEY.into(),
                self.blocks.iter().zip(self.units.iter().step_by(2)).map(of_block).collect(),
            );
        }
        writer.finish_alone().map(drop)
    }
}

/// Has a writer store a model's attentions with the heads that were removed, as zeros, which other tools need.
pub fn restore_heads(source: &Checkpoint, writer: &mut CheckpointWriter) -> Result<()> {
    if writer.config_mut().remove(HEADS_KEY).is_none() {
        return Ok(());
    }
    let (config, vb) =
        (Config::from_checkpoint(source)?, source.dense_var_builder(DType::F32, &Device::Cpu));
    let count =
        Config::from_json(&serde_json::Value::from(writer.config_mut().clone()).to_string())?
            .sizes
            .key_heads;
    for (block, heads) in config.kept_heads.iter().flat_map(|all| all.iter()).enumerate() {
        for (name, (axis, runs)) in runs_in(&config.sublayer(&vb, 2 * block)?)? {
            if source.form(&name)?.is_none() {
                continue;
            }
            let own = source.tensor(&name, source.stored_dtype(&name)?, &Device::Cpu)?;
            let (runs, mut shape) = (
                Vec::from_iter(runs.iter().map(|width| width / heads.len() * count)),
                own.dims().to_vec(),
            );
            ensure!(axis < shape.len(), "{name:?} has the shape {shape:?}: expected a matrix");
            shape[axis] = runs.iter().sum();
            let zeros = Tensor::zeros(shape, own.dtype(), &Device::Cpu)?;
            writer.put_tensor(
                name,
                &zeros.index_add(&places(&runs, heads, count)?, &own.contiguous()?, axis)?,
            )?;
        }
    }
    Ok(())
}
