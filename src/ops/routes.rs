//! Which tokens go to which expert. A pair is one of a token's choices, and has the number `token × choices + slot`.

use super::fused::softmax;
use super::storage::with_floats;
use crate::error::ensure;
use candle_core::{DType, Device, Result, Tensor};

pub struct Routes {
    /// The experts that have pairs, each with its pairs in rising order.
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

        Ok(Self { groups, choices })
    }

    /// `chosen` is `[tokens, choices]`.
    pub fn of(chosen: &Tensor, count: usize) -> Result<Self> {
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
}

/// The `choices` experts of each token's highest logits, `[tokens, count]`, and their weights in f32. Those add up to one
/// if it `renormalizes`, and are otherwise their shares among all experts.
pub fn choose(logits: &Tensor, choices: usize, renormalizes: bool) -> Result<(Tensor, Tensor)> {
    let (tokens, count) = logits.dims2()?;
    #[cfg(feature = "cuda")]
    if logits.device().is_cuda() && super::fused::lent::have_kernels(logits, []) {
        let both = super::storage::with_input(logits, |own| {
            crate::cuda::routes::choose(own, choices, renormalizes)
        })?;
        let shaped =
            |own| super::storage::tensor_of(candle_core::Storage::Cuda(own), (tokens, choices));
        return Ok((shaped(both.0), shaped(both.1)));
    }
    let logits = logits.to_dtype(DType::F32)?.contiguous()?;
    let chosen = with_floats(&logits, |logits| {
        let mut chosen = Vec::with_capacity(tokens * choices);
        for row in logits.chunks(count) {
            let mut order = Vec::from_iter(0..count as u32);
            let larger =
                |a: &u32, b: &u32| row[*b as usize].total_cmp(&row[*a as usize]).then(a.cmp(b));
            order.select_nth_unstable_by(choices - 1, larger);
            chosen.extend(&order[..choices]);
        }
        Tensor::from_vec::<_, u32>(chosen, (tokens, choices), &Device::Cpu)
    })?
    .to_device(logits.device())?;
    let weights = match renormalizes {
        true => softmax(&logits.gather(&chosen, 1)?)?,
        false => softmax(&logits)?.gather(&chosen, 1)?,
    };
    Ok((chosen, weights))
}
