//! A layer of gated experts that runs in our own kernels alone, and takes no gradient.

use super::SparseMatrix;
use super::routes::Routes;
use super::storage::{check_operand, upload, with_floats};
use crate::cpu::rowwise::Curve;
use crate::cpu::{self, Rule, threads};
use crate::error::filled;
use candle_core::{DType, Device, Result, Tensor};

/// One constant matrix of an expert.
#[derive(Clone)]
pub enum Weight {
    /// With the inputs that stay, if it skips some.
    Packed(SparseMatrix, Option<Rule>),
    Plain(Tensor),
}

impl Weight {
    fn on_cpu(&self) -> Option<cpu::experts::Layer<'_>> {
        let Self::Packed(matrix, rule) = self else { return None };
        matrix.held().on_cpu().filter(|own| !own.takes_columns()).map(|own| (own, *rule))
    }

    fn place(&self) -> (DType, &Device) {
        match self {
            Self::Packed(matrix, _) => (matrix.dtype(), matrix.device()),
            Self::Plain(tensor) => (tensor.dtype(), tensor.device()),
        }
    }
}

pub struct FusedExperts {
    /// Each one's gate, up and down, or the first two as one matrix.
    all: Vec<Vec<Weight>>,
    curve: Curve,
    /// `[count][width]`.
    cutoffs: Option<Vec<f32>>,
    #[cfg(feature = "cuda")]
    on_gpu: Option<crate::cuda::experts::Experts>,
}

impl FusedExperts {
    /// There are none where the device has no kernel for such weights.
    pub fn new(
        all: Vec<Vec<Weight>>,
        curve: Curve,
        cutoffs: Option<&Tensor>,
    ) -> Result<Option<Self>> {
        let cutoffs = cutoffs.map(|own| own.flatten_all()?.to_vec1()).transpose()?;
        let has_kernel = all.iter().flatten().all(|weight| weight.on_cpu().is_some());
        #[cfg(feature = "cuda")]
        let on_gpu = on_gpu(&all, curve, cutoffs.as_deref())?;
        #[cfg(feature = "cuda")]
        let has_kernel = has_kernel || on_gpu.is_some();
        Ok(has_kernel.then_some(Self {
            all,
            curve,
            cutoffs,
            #[cfg(feature = "cuda")]
            on_gpu,
        }))
    }

    /// As [`Experts::forward`](crate::nn::Experts::forward), for shapes that agree and have elements, and weights in f32.
    pub fn product(&self, x: &Tensor, chosen: &Tensor, weights: &Tensor) -> Result<Tensor> {
        let (dtype, device) = self.all[0][0].place();
        check_operand("an input", x, dtype, device)?;
        #[cfg(feature = "cuda")]
        if let Some(experts) = &self.on_gpu {
            let rounded = x.to_dtype(experts.float.into())?.contiguous()?;
            let chosen = chosen.to_device(device)?.contiguous()?;
            let weights = weights.contiguous()?;
            super::fused::lent::inputs!(rounded, chosen, weights;);
            let y = experts.multiply(rounded, chosen, weights)?;
            return super::fused::lent::cuda_like(y, x).to_dtype(dtype);
        }
        let routes = Routes::of(chosen, self.all.len())?;
        let sums = with_floats(x, |tokens| {
            with_floats(weights, |weights| Ok(self.on_cpu(routes, tokens, weights)?))
        })?;
        upload(sums, x.shape(), x.dtype(), device)
    }

    fn expert(&self, index: usize) -> cpu::experts::Expert<'_> {
        let own = &self.all[index];
        let layer = |at: usize| own[at].on_cpu().expect("the constructor saw to it");
        let of_expert = |all: &[f32]| all.len() / self.all.len();
        cpu::experts::Expert {
            gate: layer(0),
            up: (own.len() == 3).then(|| layer(1)),
            down: layer(own.len() - 1),
            curve: self.curve,
            cutoffs: self
                .cutoffs
                .as_ref()
                .map(|all| &all[index * of_expert(all)..][..of_expert(all)]),
        }
    }

    /// A core takes whole experts, which spares it the waits between their small products. Those that are too busy
    /// for that, or would leave cores idle, run first, on all cores together.
    fn on_cpu(
        &self,
        Routes { mut groups, choices }: Routes,
        x: &[f32],
        weights: &[f32],
    ) -> crate::error::Result<Vec<f32>> {
        let (hidden, cores) = (x.len() / (weights.len() / choices), threads::count());
        // Of experts that have as many tokens, one of more weight keeps more of its neurons.
        let work = |pairs: &[u32]| (pairs.len(), weights[pairs[0] as usize].abs().to_bits());
        groups.sort_by_key(|group| std::cmp::Reverse(work(&group.1)));
        let busy = groups.iter().take_while(|group| group.1.len() * cores > weights.len()).count();
        let is_few = groups.len() - busy < 4 * cores;
        let shared = busy + if is_few { (groups.len() - busy) % cores } else { 0 };
        let part = |at: usize| {
            let (index, pairs) = &groups[at];
            let rows = pairs.iter().map(|&pair| &x[pair as usize / choices * hidden..][..hidden]);
            let own = Vec::from_iter(pairs.iter().map(|&pair| weights[pair as usize]));
            self.expert(*index).apply(&Vec::from_iter(rows).concat(), &own)
        };
        let mut parts = Vec::from_iter((0..shared).map(part));
        parts.extend(threads::each_alone(groups.len() - shared, |at| part(shared + at)));
        // The order of the experts does not depend on the other tokens, so neither does a sum's rounding.
        let (mut all, mut sums) = (Vec::from_iter(groups.iter().zip(parts)), filled(0.0, x.len())?);
        all.sort_by_key(|(group, _)| group.0);
        for ((_, pairs), part) in all {
            for (&pair, row) in pairs.iter().zip(part?.chunks(hidden)) {
                let (weight, own) =
                    (weights[pair as usize], &mut sums[pair as usize / choices * hidden..]);
                own.iter_mut().zip(row).for_each(|(sum, value)| *sum += weight * value);
            }
        }
        Ok(sums)
    }
}

#[cfg(feature = "cuda")]
fn on_gpu(
    all: &[Vec<Weight>],
    curve: Curve,
    cutoffs: Option<&[f32]>,
) -> Result<Option<crate::cuda::experts::Experts>> {
    use crate::cuda::experts::{Experts, Operand};
    let Device::Cuda(device) = all[0][0].place().1 else { return Ok(None) };
    let operand = |weight: &Weight| match weight {
        Weight::Packed(matrix, rule) => Ok(match matrix.held() {
            super::held::Held::Cuda(matrix) if rule.is_none() => matrix.as_operand(),
            _ => None,
        }),
        Weight::Plain(tensor) => {
            super::fused::lent::inputs!(tensor;);
            Operand::plain(tensor)
        }
    };
    let mut operands = Vec::new();
    for own in all {
        let each = own.iter().map(operand).collect::<Result<Option<Vec<_>>>>()?;
        let three = each.and_then(|each| match &each[..] {
            [both, down] => both.clone().halves().map(|[gate, up]| [gate, up, down.clone()]),
            _ => each.try_into().ok(),
        });
        let Some(three) = three else { return Ok(None) };
        operands.push(three);
    }
    // SAFETY: the weights are constants of one builder, which `FusedExperts` holds beside the result.
    unsafe { Experts::new(device, &operands, cutoffs, curve) }
}

impl std::fmt::Debug for FusedExperts {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Fused[{}]", self.all.len())
    }
}
