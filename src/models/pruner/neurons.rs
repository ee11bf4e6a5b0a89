//! Has a decoder's gated MLP, or its mixture, skip neurons.

use super::job::Job;
use crate::lock::locked;
use crate::models::parts::sublayer::{Mixer, Projections, Sublayer};
use crate::nn::experts::Expert;
use crate::nn::{Experts, GatedMlp};
use candle_core::{Result, Tensor};

pub fn has_neurons(sublayer: &Sublayer) -> bool {
    !matches!(sublayer.mixer, Mixer::Attention(_))
}

/// The sublayer with cutoffs that suit what its projections take, `[tokens, hidden]`.
pub fn skipping(mut sublayer: Sublayer, x: &Tensor, job: &Job) -> Result<Sublayer> {
    let with_cutoffs = |name: &str, experts: &Experts, samples: [&Tensor; 3]| {
        let cutoffs = experts
            .cutoffs_for(job.skipped_neurons, samples)
            .map_err(crate::error::in_layer(name))?;
        locked(job.findings).neuron_cutoffs.push((name.into(), cutoffs.clone()));
        Experts::new(experts.all.to_vec(), experts.hidden, Some(cutoffs))
    };
    match (&mut sublayer.mixer, sublayer.out_projection.take()) {
        (Mixer::Experts(mixture), _) => {
            let (chosen, weights) = mixture.route(&sublayer.in_projections.read(x)?[0])?;
            mixture.experts =
                with_cutoffs(&mixture.name, &mixture.experts, [x, &chosen, &weights])?;
        }
        (&mut Mixer::Activation(activation), Some(down)) => {
            let readers = std::mem::take::<Projections>(&mut sublayer.in_projections).layers;
            let readers = readers.into_iter().map(|layer| layer.linear).collect();
            let expert = Expert { readers, activation, down: down.linear };
            let mut mlp = GatedMlp::of(Experts::new(vec![expert], x.dim(1)?, None)?, x.device())?;
            let name = down.name.rsplit_once('.').map_or("", |parts| parts.0);
            mlp.expert = with_cutoffs(name, &mlp.expert, mlp.routed(x)?.each_ref())?;
            sublayer.mixer = Mixer::Skipping(mlp);
        }
        _ => unreachable!("no other sublayer of a dense model has neurons"),
    }
    Ok(sublayer)
}
