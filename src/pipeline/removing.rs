//! Makes the smaller model that a recipe with removals starts from, and says what went.

use super::macros::results;
use crate::error::ensure;
use crate::io::Checkpoint;
use crate::models::parts::embeddings::Text;
use crate::models::{
    Config,
    pruner::removal::{Kept, Removal},
};
use candle_core::{DType, Device, Result};
use std::path::Path;

results! {
    /// The parts that went whole, by the numbers that they had in the source.
    pub struct Removed {
        /// The blocks. Those that stay are numbered anew.
        layers: Vec<usize>,
        /// For each block that stays, the heads that went.
        heads: Vec<Vec<usize>>,
        /// For each block that stays, the channels that went.
        channels: Vec<Vec<usize>>,
    }
}

/// Fails unless the model has these parts to lose.
pub fn check(removals: &[Removal], source: &Checkpoint) -> Result<()> {
    Removal::counts(removals, &Config::from_checkpoint(source)?)?;
    ensure!(
        source
            .layers()?
            .iter()
            .all(|layer| !layer.is_compressed() && layer.input_threshold().is_none()),
        "--remove on a compressed model: expected the dense one, with --pattern and --values in the same run"
    );
    Ok(())
}

/// Writes the parts that stay into `folder`, not yet fitted. Also gives the source's number of each block there.
pub fn cut(
    removals: &[Removal],
    source: &Checkpoint,
    texts: &[Vec<u32>],
    device: &Device,
    folder: &Path,
) -> Result<(Removed, Vec<usize>)> {
    let (config, texts) = (
        Config::from_checkpoint(source)?,
        Vec::from_iter(texts.iter().filter(|own| !own.is_empty()).map(Text::from)),
    );
    ensure!(!texts.is_empty(), "no calibration tokens: expected some for --remove");
    let kept = Kept::choose(
        &config,
        &source.dense_var_builder(DType::F32, device),
        Removal::counts(removals, &config)?,
        &texts,
    )?;
    kept.write(source, &config, folder)?;
    let sizes = config.sizes;
    let others = |units: &[usize], count: usize, each: usize| {
        Vec::from_iter((0..count).filter(|at| units.binary_search(&(at / each)).is_err()))
    };
    let removed = Removed {
        layers: others(&kept.blocks, sizes.blocks, 1),
        heads: kept
            .units
            .chunks(2)
            .map(|own| others(&own[0], sizes.heads, sizes.heads / sizes.key_heads))
            .collect(),
        channels: kept.units.chunks(2).map(|own| others(&own[1], sizes.intermediate, 1)).collect(),
    };
    Ok((removed, kept.blocks))
}
