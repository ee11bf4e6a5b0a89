//! Which tokens go to which expert. A pair is one of a token's choices, and has the number `token × choices + slot`.

use super::storage::{upload, with_floats};
use crate::cpu::{InstructionSet, threads};
use crate::error::{ensure, filled};
use crate::lock::locked;
use candle_core::{DType, Device, Result, Tensor};
use std::sync::Mutex;

pub struct Routes {
    /// The experts that have pairs, the busiest first, each with its pairs in rising order.
    pub groups: Vec<(usize, Vec<u32>)>,
    /// How many pairs a token has.
    pub choices: usize,
}

impl Routes {
    /// From the expert of each pair.
    pub fn new(experts: &[u32], choices: usize, count: usize) -> Result<Self> {
        let mut groups = Vec::from_iter((0..count).map(|expert| (expert, Vec::new())));
        for (pair, &expert) in experts.iter().enumerate() {
            ensure!((expert as usize) < count, "expert {expert}: expected one below {count}");
            groups[expert as usize].1.push(pair as u32);
        }
        groups.retain(|group| !group.1.is_empty());
        groups.sort_by_key(|group| std::cmp::Reverse(group.1.len()));
        Ok(Self { groups, choices })
    }

    /// `chosen` is `[tokens, choices]`.
    pub fn of(chosen: &Tensor, count: usize) -> Result<Self> {
        ensure!(chosen.dtype() == DType::U32, "experts of {:?}: expected u32", chosen.dtype());
        Self::new(&chosen.flatten_all()?.to_vec1()?, chosen.dim(1)?, count)
    }

    /// The rows of `[tokens, width]` for some pairs.
    pub fn tokens_of(&self, x: &Tensor, pairs: &[u32]) -> Result<Tensor> {
        let tokens = pairs.iter().map(|pair| pair / self.choices as u32);
        match pairs {
            [only] => x.narrow(0, *only as usize / self.choices, 1),
            _ => x.index_select(&Tensor::from_iter(tokens, x.device())?, 0),
        }
    }

    /// Each pair's place among the rows of all groups.
    fn places(&self) -> Vec<u32> {
        let pairs = self.groups.iter().flat_map(|group| &group.1);
        let mut places = vec![0; pairs.clone().count()];
        pairs.zip(0..).for_each(|(&pair, place)| places[pair as usize] = place);
        places
    }

    /// From the rows of each group to a row for each pair, in their order.
    pub fn in_order(&self, parts: &[Tensor]) -> Result<Tensor> {
        let places = Tensor::new(self.places(), parts[0].device())?;
        Tensor::cat(parts, 0)?.contiguous()?.index_select(&places, 0)
    }

    /// Calls `task` for each group, on all cores. A core takes whole experts, which spares it the waits between their
    /// small products. Those that are too busy for that, or would leave cores idle, run first, on all cores together.
    pub fn on_all_cores(
        &self,
        task: impl Fn(usize, &[u32]) -> Result<Tensor> + Sync,
    ) -> Result<Vec<Tensor>> {
        let (cores, groups) = (threads::count(), &self.groups);
        let pairs: usize = groups.iter().map(|group| group.1.len()).sum();
        let busy = groups.iter().take_while(|group| group.1.len() * cores > pairs).count();
        let is_few = groups.len() - busy < 4 * cores;
        let shared = busy + if is_few { (groups.len() - busy) % cores } else { 0 };
        let results = Vec::from_iter(groups.iter().map(|_| Mutex::new(None)));
        let run = |at: usize| *locked(&results[at]) = Some(task(groups[at].0, &groups[at].1));
        (0..shared).for_each(run);
        let set = InstructionSet::current();
        threads::run(groups.len() - shared, |at| set.scope(|| threads::alone(|| run(shared + at))));
        results.iter().filter_map(|result| locked(result).take()).collect()
    }

    /// Each token's weighted sum of its pairs' rows, for constants on the CPU. `weights` has one for each pair.
    pub fn sum(&self, parts: &[Tensor], weights: &[f32]) -> Result<Tensor> {
        let (tokens, width) = (weights.len() / self.choices, parts[0].dim(1)?);
        let mut sums = filled(0.0, tokens * width)?;
        // The order of the experts does not depend on the other tokens, so neither does a sum's rounding.
        let mut all = Vec::from_iter(self.groups.iter().zip(parts));
        all.sort_by_key(|(group, _)| group.0);
        for ((_, pairs), part) in all {
            with_floats(part, |rows| {
                for (&pair, row) in pairs.iter().zip(rows.chunks(width)) {
                    let (weight, token) = (weights[pair as usize], pair as usize / self.choices);
                    let own = sums[token * width..].iter_mut();
                    own.zip(row).for_each(|(sum, value)| *sum += weight * value);
                }
                Ok(())
            })?;
        }
        upload(sums, (tokens, width), parts[0].dtype(), &Device::Cpu)
    }
}
