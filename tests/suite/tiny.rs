//! Tiny random models, with candle-transformers' own as the oracle.

use crate::support::{random, seeded};
use candle_core::{DType, Device, Result, Tensor};
use candle_nn::{VarBuilder, VarMap};
use candle_transformers::models::{bert, llama, mistral, qwen2, qwen3};
use serde_json::{Value, json};
use std::collections::{BTreeMap, HashMap};
use std::path::Path;

pub const DECODERS: [&str; 4] = ["llama", "mistral", "qwen2", "qwen3"];
pub const VOCABULARY: usize = 50;

pub struct Tiny {
    pub config: Value,
    pub tensors: HashMap<String, Tensor>,
}

impl Tiny {
    pub fn new(family: &str) -> Result<Self> {
        Self::with(family, &json!({}))
    }

    pub fn with(family: &str, changes: &Value) -> Result<Self> {
        let mut config = json!({
            "model_type": family, "vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 72,
            "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
            "max_position_embeddings": 128, "rms_norm_eps": 1e-5, "rope_theta": 500.0, "hidden_act": "silu",
            "tie_word_embeddings": family != "mistral", "bos_token_id": 1,
        });
        let particular = match family {
            "llama" => json!({"rope_scaling": {
                "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            }}),
            "mistral" => json!({"head_dim": 16}),
            "qwen2" => {
                json!({"sliding_window": 128, "max_window_layers": 2, "use_sliding_window": false})
            }
            "qwen3" => {
                json!({"head_dim": 16, "attention_bias": false, "max_window_layers": 2, "use_sliding_window": false})
            }
            _ => json!({
                "hidden_act": "gelu", "hidden_dropout_prob": 0.0, "type_vocab_size": 2, "initializer_range": 0.02,
                "layer_norm_eps": 1e-12, "pad_token_id": 0, "num_key_value_heads": null,
            }),
        };
        config.as_object_mut().unwrap().extend(particular.as_object().unwrap().clone());
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        // Running the oracle once on an empty map lists the tensors that it wants.
        let (wanted, mut rng) = (VarMap::new(), seeded(7));
        oracle(
            &config,
            VarBuilder::from_varmap(&wanted, DType::F32, &Device::Cpu),
            &tokens(1, 2, &Device::Cpu)?,
        )?;
        let wanted: BTreeMap<_, _> = wanted.data().lock().unwrap().clone().into_iter().collect();
        let mut tensors = HashMap::new();
        for (name, variable) in wanted {
            let is_gain = variable.rank() == 1 && name.ends_with("weight");
            let values = random(&mut rng, variable.dims(), 1.0, DType::F32, &Device::Cpu)?;
            tensors.insert(name, values.affine(0.25, f64::from(u8::from(is_gain)))?);
        }
        Ok(Self { config, tensors })
    }

    pub fn config(&self) -> Result<candle_sparse::models::Config> {
        candle_sparse::models::Config::from_json(&self.config.to_string())
    }

    pub fn builder(&self, device: &Device) -> VarBuilder<'static> {
        VarBuilder::from_tensors(self.tensors.clone(), DType::F32, device)
    }

    /// The same model with the zeros of a pattern in the layers of its blocks.
    pub fn masked(&self, pattern: &candle_sparse::Pattern) -> Result<Self> {
        let mut tensors = self.tensors.clone();
        for (_, weight) in
            tensors.iter_mut().filter(|(name, weight)| is_in_block(name) && weight.rank() == 2)
        {
            *weight = candle_sparse::SparseMatrix::prune(weight, pattern)?.to_dense()?;
        }
        Ok(Self { config: self.config.clone(), tensors })
    }

    pub fn save(&self, folder: &Path, dtype: DType) -> Result<()> {
        std::fs::create_dir_all(folder)?;
        std::fs::write(folder.join("config.json"), self.config.to_string())?;
        let rounded =
            self.tensors.iter().map(|(name, tensor)| Ok((name.clone(), tensor.to_dtype(dtype)?)));
        candle_core::safetensors::save(
            &rounded.collect::<Result<HashMap<_, _>>>()?,
            folder.join("model.safetensors"),
        )
    }

    /// A decoder's logits after the last token, or an encoder's states.
    pub fn oracle(&self, tokens: &Tensor) -> Result<Tensor> {
        oracle(&self.config, self.builder(&Device::Cpu), &tokens.to_device(&Device::Cpu)?)
    }
}

pub fn is_in_block(name: &str) -> bool {
    name.contains(".layer")
}

pub fn tokens(batch: usize, count: usize, device: &Device) -> Result<Tensor> {
    use rand::Rng;
    let mut rng = seeded(count as u64);
    Tensor::from_iter((0..batch * count).map(|_| rng.random_range(0..VOCABULARY as u32)), device)?
        .reshape((batch, count))
}

fn oracle(config: &Value, vb: VarBuilder, tokens: &Tensor) -> Result<Tensor> {
    fn parsed<T: serde::de::DeserializeOwned>(config: &Value) -> T {
        serde_json::from_value(config.clone()).unwrap()
    }
    match config["model_type"].as_str().unwrap() {
        "llama" => {
            let config = parsed::<llama::LlamaConfig>(config).into_config(false);
            let mut cache = llama::Cache::new(false, DType::F32, &config, &Device::Cpu)?;
            llama::Llama::load(vb, &config)?.forward(tokens, 0, &mut cache)
        }
        "mistral" => mistral::Model::new(&parsed(config), vb)?.forward(tokens, 0)?.squeeze(1),
        "qwen2" => {
            qwen2::ModelForCausalLM::new(&parsed(config), vb)?.forward(tokens, 0)?.squeeze(1)
        }
        "qwen3" => {
            qwen3::ModelForCausalLM::new(&parsed(config), vb)?.forward(tokens, 0)?.squeeze(1)
        }
        _ => {
            bert::BertModel::load(vb, &parsed(config))?.forward(tokens, &tokens.zeros_like()?, None)
        }
    }
}
