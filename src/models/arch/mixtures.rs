//! What Mixtral, Qwen3-MoE and Granite MoE have in the place of Llama's MLP.

use crate::error::ensure;
use crate::format::text::Settings;
use crate::models::parts::mixture::Mixture;
use crate::models::parts::sizes::size;
use crate::models::parts::sublayer::{Mixer, Norm, Projections, Sublayer};
use crate::nn::experts::{Storage, load};
use crate::nn::load::form_of;
use crate::nn::request::Request;
use candle_core::Result;
use candle_nn::{Activation, VarBuilder};

#[derive(Debug)]
pub struct Mixtures {
    count: usize,
    width: usize,
    choices: usize,
    renormalizes: bool,
    /// Each run of so many blocks ends in one with experts, unless that is among the plain ones.
    step: usize,
    plain_blocks: Vec<usize>,
}

impl Mixtures {
    /// There are none for the other families. `width` is the config's `intermediate_size`.
    pub fn read(config: &Settings, family: &str, width: usize) -> Result<Option<Self>> {
        let count = |usual: usize| {
            let key =
                ["num_local_experts", "num_experts"].into_iter().find(|key| config.is_set(key));
            size(config, key.unwrap_or("num_local_experts"), Some(usual))
        };
        let choices = |usual| size(config, "num_experts_per_tok", Some(usual));
        let own = match family {
            "mixtral" | "granitemoe" => Self {
                count: count(8)?,
                width,
                choices: choices(2)?,
                renormalizes: true,
                step: 1,
                plain_blocks: Vec::new(),
            },
            "qwen3_moe" => Self {
                count: count(128)?,
                width: size(config, "moe_intermediate_size", Some(768))?,
                choices: choices(8)?,
                renormalizes: config.get_or("norm_topk_prob", false)?,
                step: size(config, "decoder_sparse_step", Some(1))?,
                plain_blocks: config.get("mlp_only_layers")?.unwrap_or_default(),
            },
            _ => return Ok(None),
        };
        let Self { count, choices, .. } = own;
        ensure!(
            choices <= count,
            "num_experts_per_tok is {choices}: expected at most the {count} experts"
        );
        Ok(Some(own))
    }

    #[cfg(feature = "pipeline")]
    pub fn is_everywhere(&self) -> bool {
        self.step == 1 && self.plain_blocks.is_empty()
    }

    pub fn is_in(&self, block: usize) -> bool {
        (block + 1).is_multiple_of(self.step) && !self.plain_blocks.contains(&block)
    }

    /// transformers has renamed these parts over time, and reads each of their names.
    pub fn sublayer(
        &self,
        block: &VarBuilder,
        hidden: usize,
        norm: Norm,
        activation: Activation,
    ) -> Result<Sublayer> {
        let mut routers = Vec::new();
        for own in ["mlp", "block_sparse_moe"].map(|name| block.pp(name)) {
            for router in ["gate", "router", "router.layer"].map(|name| own.pp(name)) {
                let is_there = form_of(&Request::about(&router), &router)?.is_some();
                routers.extend(is_there.then(|| (own.clone(), router)));
            }
        }
        let (own, router) =
            routers.pop().unwrap_or_else(|| (block.pp("mlp"), block.pp("mlp.gate")));
        let in_projections = Projections::load(hidden, &[(self.count, router)], 1, false)?;
        let vb = if Storage::of(&own)?.is_some() { own } else { own.pp("experts") };
        let (experts, storage) = load([self.count, hidden, self.width], activation, &vb)?;
        let Self { choices, renormalizes, .. } = *self;
        let mixture = Mixture { experts, name: vb.prefix(), storage, choices, renormalizes };
        Ok(Sublayer { norm, in_projections, mixer: Mixer::Experts(mixture), out_projection: None })
    }
}
