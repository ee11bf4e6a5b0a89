//! Models of many families, each at a small size and with inputs of its own.

use candle_core::{DType, Module, Result, Tensor};
use candle_transformers::models::*;
use serde_json::{Value, json};
use stock::{CPU, Forward, Load, random};

const WORDS: usize = 48;

/// One config for all families, with each setting under all of its names, and then some of the family's own.
fn config<T: serde::de::DeserializeOwned>(own: Value) -> T {
    let parts = [
        json!({
            "vocab_size": WORDS, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4,
            "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 64, "rope_theta": 500.0, "sliding_window": 64,
            "hidden_act": "gelu", "attention_bias": false, "tie_word_embeddings": false, "use_cache": false, "pad_token_id": 0,
            "rms_norm_eps": 1e-5, "layer_norm_eps": 1e-5, "layer_norm_epsilon": 1e-5, "initializer_range": 0.02,
        }),
        json!({
            "max_window_layers": 2, "use_sliding_window": false, "use_flash_attn": false, "type_vocab_size": 1, "eos_token_id": 1,
            "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "position_embedding_type": "absolute", "d_model": 32,
        }),
        own,
    ];
    serde_json::from_value(
        parts.iter().flat_map(|part| part.as_object().unwrap().clone()).collect(),
    )
    .unwrap()
}

fn tokens(texts: usize, length: usize) -> Result<Tensor> {
    random(1, &[texts, length])?
        .affine(WORDS as f64 / 2.0, WORDS as f64 / 2.0)?
        .to_dtype(DType::U32)
}

fn on_images(model: impl Module + 'static, count: usize, side: usize) -> Result<Forward> {
    let images = random(2, &[count, 3, side, side])?;
    Ok(Box::new(move || model.forward(&images)))
}

/// A decoder that keeps its own cache.
macro_rules! decoder {
    ($model:expr $(, $offset:expr)?) => {{
        let mut model = $model?;
        Ok(Box::new(move || {
            model.clear_kv_cache();
            model.forward(&tokens(8, 24)? $(, $offset)?)
        }))
    }};
}

#[rustfmt::skip]
pub const ALL: &[(&str, Load)] = &[
    ("llama", |vb| {
        let config = config::<llama::LlamaConfig>(json!({})).into_config(false);
        let (model, mut cache) = (llama::Llama::load(vb, &config)?, llama::Cache::new(false, DType::F32, &config, CPU)?);
        Ok(Box::new(move || model.forward(&tokens(8, 24)?, 0, &mut cache)))
    }),
    ("mistral", |vb| decoder!(mistral::Model::new(&config(json!({})), vb), 0)),
    ("gemma", |vb| decoder!(gemma::Model::new(false, &config(json!({})), vb), 0)),
    ("phi", |vb| decoder!(phi::Model::new(&config(json!({"partial_rotary_factor": 0.5, "qk_layernorm": false})), vb))),
    ("phi3", |vb| decoder!(phi3::Model::new(&config(json!({"hidden_act": "silu"})), vb), 0)),
    ("qwen2", |vb| decoder!(qwen2::ModelForCausalLM::new(&config(json!({})), vb), 0)),
    ("qwen3", |vb| decoder!(qwen3::ModelForCausalLM::new(&config(json!({})), vb), 0)),
    ("olmo", |vb| decoder!(olmo::Model::new(&config(json!({})), vb), 0)),
    ("starcoder2", |vb| decoder!(starcoder2::Model::new(&config(json!({"norm_epsilon": 1e-5, "use_bias": true})), vb), 0)),
    ("stable_lm", |vb| {
        let mut model = stable_lm::Model::new(&config(json!({"partial_rotary_factor": 0.5})), vb)?;
        Ok(Box::new(move || model.forward(&tokens(8, 24)?, 0)))
    }),
    ("mixtral", |vb| {
        // It cannot clear its cache, so each run takes a clone, which shares the layers.
        let model = mixtral::Model::new(&config(json!({"num_experts_per_tok": 2, "num_local_experts": 4})), vb)?;
        Ok(Box::new(move || model.clone().forward(&tokens(16, 24)?, 0)))
    }),
    ("gemma2", |vb| decoder!(gemma2::Model::new(false, &config(json!({"hidden_activation": "gelu", "query_pre_attn_scalar": 8})), vb), 0)),
    ("bigcode", |vb| {
        let config = bigcode::Config {
            vocab_size: WORDS, max_position_embeddings: 64, num_hidden_layers: 2, hidden_size: 32, layer_norm_epsilon: 1e-5,
            n_inner: None, num_attention_heads: 4, multi_query: true, use_cache: false,
        };
        let mut model = bigcode::GPTBigCode::load(vb, config)?;
        Ok(Box::new(move || model.forward(&tokens(8, 24)?, 0)))
    }),
    ("mamba", |vb| {
        let config = config(json!({"n_layer": 2, "pad_vocab_size_multiple": 8}));
        let model = mamba::Model::new(&config, vb)?;
        Ok(Box::new(move || {
            let (mut state, steps) = (mamba::State::new(1, &config, DType::F32, CPU)?, tokens(64, 1)?);
            Tensor::cat(&(0..64).map(|step| model.forward(&steps.get(step)?, &mut state)).collect::<Result<Vec<_>>>()?, 0)
        }))
    }),
    ("bert", |vb| {
        let (model, text) = (bert::BertModel::load(vb, &config(json!({})))?, tokens(8, 24)?);
        Ok(Box::new(move || model.forward(&text, &text.zeros_like()?, None)))
    }),
    ("distilbert", |vb| {
        let own = json!({"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 64, "activation": "gelu"});
        let model = distilbert::DistilBertForMaskedLM::load(vb, &config(own))?;
        Ok(Box::new(move || model.forward(&tokens(8, 24)?, &Tensor::zeros((24, 24), DType::U8, CPU)?)))
    }),
    ("xlm_roberta", |vb| {
        let (model, text) = (xlm_roberta::XLMRobertaForMaskedLM::new(&config(json!({})), vb)?, tokens(8, 24)?);
        Ok(Box::new(move || model.forward(&text, &text.ones_like()?, &text.zeros_like()?, None, None, None)))
    }),
    ("modernbert", |vb| {
        let own = json!({"global_attn_every_n_layers": 2, "global_rope_theta": 500.0, "local_attention": 8, "local_rope_theta": 100.0});
        let (model, text) = (modernbert::ModernBertForMaskedLM::load(vb, &config(own))?, tokens(8, 24)?);
        Ok(Box::new(move || model.forward(&text, &text.ones_like()?)))
    }),
    ("jina_bert", |vb| {
        let model = jina_bert::BertModel::new(vb, &config(json!({"position_embedding_type": "alibi"})))?;
        Ok(Box::new(move || model.forward(&tokens(8, 24)?)))
    }),
    ("t5", |vb| {
        let own = json!({
            "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4, "relative_attention_num_buckets": 8, "dropout_rate": 0.0,
            "initializer_factor": 1.0, "feed_forward_proj": "gated-gelu", "is_encoder_decoder": true, "use_cache": true,
        });
        let mut model = t5::T5ForConditionalGeneration::load(vb, &config(own))?;
        Ok(Box::new(move || {
            model.clear_kv_cache();
            let (encoded, written) = (model.encode(&tokens(16, 12)?)?, tokens(16, 8)?);
            let steps = (0..8).map(|step| model.decode(&written.narrow(1, step, 1)?.contiguous()?, &encoded));
            Tensor::cat(&steps.collect::<Result<Vec<_>>>()?, 0)
        }))
    }),
    ("whisper", |vb| {
        let own = json!({
            "num_mel_bins": 8, "max_source_positions": 16, "encoder_attention_heads": 4, "encoder_layers": 2,
            "max_target_positions": 24, "decoder_attention_heads": 4, "decoder_layers": 2,
        });
        let (mut model, sound) = (whisper::model::Whisper::load(&vb, config(own))?, random(3, &[8, 8, 32])?);
        Ok(Box::new(move || {
            let states = model.decoder.forward(&tokens(8, 24)?, &model.encoder.forward(&sound, true)?, true)?;
            model.decoder.final_linear(&states)
        }))
    }),
    ("vit", |vb| {
        let model = vit::Model::new(&config(json!({"image_size": 16, "patch_size": 4, "num_channels": 3, "qkv_bias": true})), 10, vb)?;
        on_images(move |images: &Tensor| model.forward(images), 24, 16)
    }),
    ("siglip", |vb| on_images(siglip::VisionModel::new(&config(json!({"image_size": 16, "patch_size": 4})), true, vb)?, 24, 16)),
    ("dinov2", |vb| on_images(dinov2::DinoVisionTransformer::new(vb, 1, 16, 2)?, 1, 518)),
    ("segformer", |vb| {
        let own = json!({
            "num_channels": 3, "num_encoder_blocks": 2, "depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [16, 32],
            "patch_sizes": [7, 3], "strides": [4, 2], "num_attention_heads": [1, 2], "mlp_ratios": [2, 2], "decoder_hidden_size": 16,
        });
        // For more images, stock Candle multiplies a transposed batch wrongly.
        on_images(segformer::SemanticSegmentationModel::new(&config(own), 5, vb)?, 1, 64)
    }),
    ("efficientvit", |vb| on_images(efficientvit::efficientvit(&efficientvit::Config::m0(), 10, vb)?, 1, 224)),
    ("resnet", |vb| on_images(resnet::resnet18(10, vb)?, 2, 32)),
    ("convnext", |vb| on_images(convnext::convnext(&convnext::Config::atto(), 10, vb)?, 2, 32)),
    ("mobilenetv4", |vb| on_images(mobilenetv4::mobilenetv4(&mobilenetv4::Config::small(), 10, vb)?, 2, 32)),
    ("efficientnet", |vb| on_images(efficientnet::EfficientNet::new(vb, efficientnet::MBConvConfig::b0(), 10)?, 2, 32)),
];
