//! The modules that follow an encoder: its pooling, and then dense layers and normalisation.

use crate::error::{ensure, fail};
use crate::format::text::Settings;
use crate::io::Checkpoint;

use crate::nn::{Linear, linear_b, linear_no_bias};
use candle_core::{DType, Device, Module, Result, Tensor};
use serde::Deserialize;

use std::path::Path;

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Cls,
    Max,
    Mean,
    MeanSqrtLenTokens,
    Weightedmean,
    Lasttoken,
}

/// The flags of older folders, in the order of their vectors.
const FLAGS: [(&str, Mode); 6] = [
    ("cls_token", Mode::Cls),
    ("max_tokens", Mode::Max),
    ("mean_tokens", Mode::Mean),
    ("mean_sqrt_len_tokens", Mode::MeanSqrtLenTokens),
    ("weightedmean_tokens", Mode::Weightedmean),
    ("lasttoken", Mode::Lasttoken),
];

pub struct Pooling {
    modes: Vec<Mode>,
    width: usize,
    pub includes_prompt: bool,
}

impl Pooling {
    pub fn of(mode: Mode, width: usize) -> Self {
        Self { modes: vec![mode], width, includes_prompt: true }
    }

    pub fn load(folder: &Path, width: usize) -> Result<Self> {
        let path = folder.join("config.json");
        ensure!(path.exists(), "{path:?} is missing: expected the config of the Pooling module");
        let config = Settings::read(&path)?;
        let flagged =
            FLAGS.into_iter().filter(|(flag, _)| config.is_set(&format!("pooling_mode_{flag}")));
        let modes =
            config.list("pooling_mode")?.unwrap_or_else(|| flagged.map(|flag| flag.1).collect());
        Ok(Self {
            modes: if modes.is_empty() { vec![Mode::Mean] } else { modes },
            width,
            includes_prompt: config["include_prompt"] != false,
        })
    }

    pub fn outputs(&self) -> usize {
        self.modes.len() * self.width
    }

    /// Appends the vector of a text's states, less the first `skipped`. One with no others gives zeros.
    pub fn pool(&self, states: &[f32], skipped: usize, vectors: &mut Vec<f32>) {
        let tokens = || states.chunks(self.width).zip(1..).skip(skipped);
        for mode in &self.modes {
            let (start, count) = (vectors.len(), tokens().count());
            vectors.resize(start + self.width, 0.0);
            let vector = &mut vectors[start..];
            let mut add = |weight: &dyn Fn(usize) -> f32| {
                for (state, weight) in tokens().map(|(state, place)| (state, weight(place))) {
                    vector.iter_mut().zip(state).for_each(|(sum, value)| *sum += weight * value);
                }
            };
            match mode {
                Mode::Cls => add(&|place| f32::from(place == skipped + 1)),
                Mode::Lasttoken => add(&|place| f32::from(place == skipped + count)),
                Mode::Mean => add(&|_| 1.0 / count as f32),
                Mode::MeanSqrtLenTokens => add(&|_| 1.0 / (count as f32).sqrt()),
                Mode::Weightedmean => {
                    add(&|place| place as f32 / (count * (2 * skipped + count + 1) / 2) as f32)
                }
                Mode::Max => tokens().for_each(|(state, place)| {
                    vector.iter_mut().zip(state).for_each(|(most, &value)| {
                        *most = if place == skipped + 1 { value } else { most.max(value) }
                    });
                }),
            }
        }
    }
}

pub type Activation = fn(&Tensor) -> Result<Tensor>;

/// By the name of its class in PyTorch.
pub fn activation(class: &str) -> Result<Activation> {
    Ok(match class.rsplit('.').next().filter(|_| class.starts_with("torch.")) {
        Some("Identity") => |x| Ok(x.clone()),
        Some("Tanh") => Tensor::tanh,
        Some("ReLU") => Tensor::relu,
        Some("GELU") => Tensor::gelu_erf,
        Some("SiLU") => Tensor::silu,
        Some("Sigmoid") => candle_nn::ops::sigmoid,
        _ => fail!(
            "the activation {class:?}: expected PyTorch's Identity, Tanh, ReLU, GELU, SiLU or Sigmoid"
        ),
    })
}

/// A step from `[texts, width]` to the same, on the CPU.
pub enum Stage {
    /// If it adds its input, through which layer.
    Dense(Linear, Activation, Option<Option<Linear>>),
    Normalize,
}

impl Stage {
    /// `width` becomes that of its result.
    pub fn load(class: &str, folder: &Path, width: &mut usize) -> Result<Self> {
        let path = folder.join("config.json");
        let config = Settings::read(&path)?;
        for key in ["module_input_name", "module_output_name"] {
            ensure!(
                config[key].is_null() || config[key] == "sentence_embedding",
                "{path:?} has the {key} {}: expected sentence_embedding",
                config[key]
            );
        }
        match class {
            "Normalize" => return Ok(Self::Normalize),
            "Dense" => {}
            _ => fail!("the module {class}: expected one Pooling, and then Dense and Normalize"),
        }
        let (inputs, Some(outputs)) =
            (*width, config["out_features"].as_u64().map(|size| size as usize))
        else {
            fail!("{path:?} has no out_features: expected the config of a Dense module")
        };
        let vb = Checkpoint::open(folder)?.dense_var_builder(DType::F32, &Device::Cpu);
        let residual = || {
            (inputs != outputs)
                .then(|| linear_no_bias(inputs, outputs, vb.pp("residual")))
                .transpose()
        };
        *width = outputs;
        Ok(Self::Dense(
            linear_b(inputs, outputs, config["bias"] != false, vb.pp("linear"))?,
            activation(config["activation_function"].as_str().unwrap_or("torch.nn.Tanh"))?,
            (config["use_residual"] == true).then(residual).transpose()?,
        ))
    }

    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let Self::Dense(layer, activation, residual) = self else {
            return x.broadcast_div(&x.sqr()?.sum_keepdim(1)?.sqrt()?.maximum(1e-12)?);
        };
        let y = activation(&layer.forward(x)?)?;
        match residual {
            Some(through) => {
                y + through.as_ref().map_or(Ok(x.clone()), |layer| layer.forward(x))?
            }
            None => Ok(y),
        }
    }
}
