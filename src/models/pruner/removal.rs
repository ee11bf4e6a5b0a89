//! Chooses the whole blocks, heads and channels that a model can best do without.

use super::hidden_states::HiddenStates;
use crate::Pattern;
use crate::calibrate::units::best_units;
use crate::error::{Error, ensure, fail, in_layer};
use crate::fit::Method;
use crate::models::config::Config;
use crate::models::parts::embeddings::{Text, spread_out};
use crate::models::parts::sizes::Sizes;
use crate::ops::dense::as_rows;
use candle_core::{DType, Result, Tensor};
use candle_nn::VarBuilder;
use std::{fmt, str::FromStr};

/// Each candidate block takes these through the rest of the model.
const BLOCK_TOKENS: usize = 2048;
/// Some of these for each input of the widest layer are enough to choose by.
const UNIT_TOKENS: usize = 16 << 10;

/// A share of a model's parts of one kind, which go whole. It parses from `layers=0.5`, `heads=25%` or `channels=0.5`.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Removal {
    /// Blocks of an attention and an MLP. The first always stays.
    Layers(f64),
    /// Of each attention. Heads that share their keys go together.
    Heads(f64),
    /// Of each MLP.
    Channels(f64),
}

impl Removal {
    fn parts(self) -> (usize, &'static str, f64) {
        match self {
            Self::Layers(share) => (0, "layers", share),
            Self::Heads(share) => (1, "heads", share),
            Self::Channels(share) => (2, "channels", share),
        }
    }

    /// How many blocks, groups of heads and channels a model keeps.
    pub(crate) fn counts(all: &[Self], config: &Config) -> Result<[usize; 3]> {
        let Sizes { blocks, key_heads, intermediate, .. } = config.sizes;
        let (whole, mut kept) = ([blocks, key_heads, intermediate], [None; 3]);
        for &removal in all {
            let (kind, name, share) = removal.parts();
            ensure!(
                (0.0..1.0).contains(&share),
                "--remove {removal}: expected a share from 0, and below 1"
            );
            let count = Pattern::unstructured(share)?.kept(whole[kind]);
            let noun = if kind == 1 && key_heads < config.sizes.heads {
                "groups of heads that share their keys"
            } else {
                name
            };
            ensure!(
                share == 0.0 || count < whole[kind],
                "--remove {removal} takes none of the {count} {noun}: expected a larger share"
            );
            ensure!(
                kept[kind].replace(count).is_none(),
                "--remove {name} twice: expected one share of each kind"
            );
            if kind == 2 {
                config.check_no_experts("--remove channels")?;
            }
        }
        Ok(std::array::from_fn(|kind| kept[kind].unwrap_or(whole[kind])))
    }
}

impl FromStr for Removal {
    type Err = Error;

    fn from_str(text: &str) -> crate::error::Result<Self> {
        let (kind, share) = text.split_once('=').unwrap_or((text, ""));
        let share = share
            .parse::<Pattern>()
            .ok()
            .filter(|_| !share.contains(':'))
            .map(|own| own.sparsity());
        Ok(match (&*kind.trim().to_lowercase(), share.filter(|&share| share < 1.0)) {
            ("layers", Some(share)) => Self::Layers(share),
            ("heads", Some(share)) => Self::Heads(share),
            ("channels", Some(share)) => Self::Channels(share),
            _ => fail!(
                "{text:?}: expected layers=SHARE, heads=SHARE or channels=SHARE, with a share below 1, such as 0.5"
            ),
        })
    }
}

impl fmt::Display for Removal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.parts().1, self.parts().2)
    }
}

/// What stays of a model, by the numbers that it has there, in rising order.
#[derive(Debug, Clone)]
pub struct Kept {
    pub blocks: Vec<usize>,
    /// For each sublayer of those blocks: its groups of heads that share their keys, or its channels.
    pub units: Vec<Vec<usize>>,
}

impl Kept {
    /// `vb` serves the model dense and in f32, and no text is empty.
    pub fn choose(
        config: &Config,
        vb: &VarBuilder,
        counts: [usize; 3],
        texts: &[Text],
    ) -> Result<Self> {
        let (sizes, embeddings) = (&config.sizes, config.embeddings(vb)?);
        let blocks = best_blocks(config, vb, counts[0], &spread_out(texts, BLOCK_TOKENS))?;
        let (whole, mut units) = ([sizes.key_heads, sizes.intermediate], Vec::new());
        if counts[1..] == whole {
            return Ok(Self {
                units: (0..2 * blocks.len()).map(|index| (0..whole[index % 2]).collect()).collect(),
                blocks,
            });
        }
        let few = spread_out(texts, UNIT_TOKENS.max(4 * sizes.intermediate));
        let mut states = HiddenStates::embed(&embeddings, &few, Method::Magnitude)?;
        for index in 0..sizes.sublayers() {
            let (sublayer, count, kept) =
                (config.sublayer(vb, index)?, whole[index % 2], counts[1 + index % 2]);
            let stays = blocks.contains(&(index / 2));
            match states
                .pass(&sublayer, stays && kept < count)?
                .zip(sublayer.out_projection.as_ref())
            {
                Some((products, layer)) => {
                    let best = best_units(&layer.linear.try_weight()?, &products, count, kept);
                    units.push(best.map_err(in_layer(&layer.name))?.0);
                }
                None => units.extend(stays.then(|| (0..count).collect())),
            }
        }
        Ok(Self { blocks, units })
    }
}

/// In each round, every block that is left is tried without, to the model's end. Half of those that are still to go are
/// then taken, the cheapest first, but no two neighbours: a block may be cheap only because the next one stands in for it.
fn best_blocks(
    config: &Config,
    vb: &VarBuilder,
    count: usize,
    texts: &[Text],
) -> Result<Vec<usize>> {
    let mut blocks = Vec::from_iter(0..config.sizes.blocks);
    let (start, norm) = (
        HiddenStates::embed(&config.embeddings(vb)?, texts, Method::Magnitude)?,
        config.final_norm(vb)?,
    );
    let last = |states: &HiddenStates| {
        let pieces = states
            .streams()
            .iter()
            .map(|own| as_rows(&norm.as_ref().map_or(Ok(own.clone()), |norm| norm.of(own, None))?));
        Tensor::cat(&pieces.collect::<Result<Vec<_>>>()?, 0)
    };
    let mut wanted = None;
    while blocks.len() > count {
        let (mut whole, mut trials) = (start.clone(), Vec::new());
        for (place, &block) in blocks.iter().enumerate() {
            let without = whole.clone();
            for index in [2 * block, 2 * block + 1] {
                let sublayer = config.sublayer(vb, index)?;
                trials
                    .iter_mut()
                    .chain([&mut whole])
                    .try_for_each(|own: &mut HiddenStates| own.pass(&sublayer, false).map(drop))?;
            }
            trials.extend((place > 0).then_some(without));
        }
        let wanted = &*wanted.get_or_insert(last(&whole)?);
        let cost = |(trial, place): (&HiddenStates, usize)| {
            let errors =
                ((last(trial)? - wanted)?.sqr()?.sum(1)? / (wanted.sqr()?.sum(1)? + 1e-12)?)?;
            Ok((errors.to_dtype(DType::F64)?.mean_all()?.to_scalar::<f64>()?, place))
        };
        let mut costs = trials.iter().zip(1..).map(cost).collect::<Result<Vec<_>>>()?;
        costs.sort_by(|a, b| a.0.abs().total_cmp(&b.0.abs()));
        let mut going = Vec::<usize>::new();
        for (_, place) in costs {
            if going.len() < (blocks.len() - count).div_ceil(2)
                && going.iter().all(|other| other.abs_diff(place) > 1)
            {
                going.push(place);
            }
        }
        blocks = (0..blocks.len())
            .filter(|place| !going.contains(place))
            .map(|place| blocks[place])
            .collect();
    }
    Ok(blocks)
}
