//! Each stock model, on tiny random weights, is calibrated through `tracked`, saved, and loaded by its usual code.

use crate::support::{assert_same, assert_within, random, seeded};
use crate::tiny::{Tiny, VOCABULARY, tokens};
use crate::{CPU, distilbert, mixtral, qwen3, t5, vit, whisper, xlm_roberta};
use candle::{DType, Result, Tensor};
use candle_nn::{VarBuilder, VarMap};
use candle_sparse::calibrate::Method;
use serde_json::{Value, json};
use std::collections::{BTreeMap, HashMap};

type Forward = Box<dyn FnMut() -> Result<Tensor>>;

fn parsed<T: serde::de::DeserializeOwned>(config: Value) -> T {
    serde_json::from_value(config).unwrap()
}

fn check(load: impl Fn(VarBuilder) -> Result<Forward>) -> Result<()> {
    let (wanted, mut rng, mut tensors) = (VarMap::new(), seeded(7), HashMap::new());
    drop(load(VarBuilder::from_varmap(&wanted, DType::F32, CPU))?);
    for (name, variable) in BTreeMap::from_iter(wanted.data().lock().unwrap().clone()) {
        let is_gain = variable.rank() == 1 && name.ends_with("weight");
        let values = random(&mut rng, variable.dims(), 1.0, DType::F32, CPU)?;
        tensors.insert(name, values.affine(0.2, f64::from(u8::from(is_gain)))?);
    }
    let (pattern, mut changes) = ("2:4".parse()?, Vec::new());
    for method in [Method::Magnitude, Method::Refit] {
        let (vb, layers) =
            candle_sparse::tracked(VarBuilder::from_tensors(tensors.clone(), DType::F32, CPU));
        let mut run = load(vb)?;
        let (before, bytes) = (run()?, layers.size_in_bytes());
        let report =
            layers.prune(|name| (!name.ends_with(".gate")).then_some(pattern), method, &mut run)?;
        assert!(
            report.errors().count() >= 12 && layers.size_in_bytes() < bytes,
            "{report}\n{layers}"
        );
        changes.push(report.output_change().unwrap());
        assert_within(&run()?, &before, changes[changes.len() - 1] + 1e-6, method);

        let folder = tempfile::tempdir()?;
        layers.save(folder.path())?;
        let bytes = std::fs::read(folder.path().join("model.safetensors"))?;
        assert_same(
            &load(VarBuilder::from_buffered_safetensors(bytes, DType::F32, CPU)?)?()?,
            &run()?,
            method,
        );
    }
    assert!(
        0.0 < changes[1] && changes[1] < changes[0],
        "magnitude and refit moved the output by {changes:?}"
    );
    Ok(())
}

#[test]
fn distilbert() -> Result<()> {
    let config = parsed(json!({
        "vocab_size": VOCABULARY, "dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 64, "activation": "gelu",
        "max_position_embeddings": 64, "initializer_range": 0.02, "pad_token_id": 0,
    }));
    check(|vb| {
        let model = distilbert::DistilBertForMaskedLM::load(vb, &config)?;
        Ok(Box::new(move || {
            model.forward(&tokens(8, 24, CPU)?, &Tensor::zeros((24, 24), DType::U8, CPU)?)
        }))
    })
}

#[test]
fn xlm_roberta() -> Result<()> {
    let config = parsed(json!({
        "hidden_size": 32, "layer_norm_eps": 1e-5, "attention_probs_dropout_prob": 0.0, "hidden_dropout_prob": 0.0,
        "num_attention_heads": 4, "position_embedding_type": "absolute", "intermediate_size": 64, "hidden_act": "gelu",
        "num_hidden_layers": 2, "vocab_size": VOCABULARY, "max_position_embeddings": 64, "type_vocab_size": 1, "pad_token_id": 1,
    }));
    check(|vb| {
        let (model, text) =
            (xlm_roberta::XLMRobertaForMaskedLM::new(&config, vb)?, tokens(8, 24, CPU)?);
        Ok(Box::new(move || {
            model.forward(&text, &text.ones_like()?, &text.zeros_like()?, None, None, None)
        }))
    })
}

#[test]
fn t5_in_a_decoding_loop() -> Result<()> {
    let config = parsed(json!({
        "vocab_size": VOCABULARY, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4,
        "relative_attention_num_buckets": 8, "dropout_rate": 0.0, "layer_norm_epsilon": 1e-6, "initializer_factor": 1.0,
        "feed_forward_proj": "gated-gelu", "tie_word_embeddings": false, "is_encoder_decoder": true,
        "pad_token_id": 0, "eos_token_id": 1,
    }));
    check(|vb| {
        let mut model = t5::T5ForConditionalGeneration::load(vb, &config)?;
        Ok(Box::new(move || {
            let (encoded, written) = (model.encode(&tokens(16, 12, CPU)?)?, tokens(16, 8, CPU)?);
            let steps = (0..8)
                .map(|step| model.decode(&written.narrow(1, step, 1)?.contiguous()?, &encoded));
            let logits = Tensor::cat(&steps.collect::<Result<Vec<_>>>()?, 0);
            model.clear_kv_cache();
            logits
        }))
    })
}

#[test]
fn vit() -> Result<()> {
    let config = parsed(json!({
        "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64, "hidden_act": "gelu",
        "layer_norm_eps": 1e-12, "image_size": 16, "patch_size": 4, "num_channels": 3, "qkv_bias": true,
    }));
    check(|vb| {
        let (model, images) = (
            vit::Model::new(&config, 10, vb)?,
            random(&mut seeded(1), &[24, 3, 16, 16], 1.0, DType::F32, CPU)?,
        );
        Ok(Box::new(move || model.forward(&images)))
    })
}

#[test]
fn whisper() -> Result<()> {
    let config = json!({
        "num_mel_bins": 8, "max_source_positions": 16, "d_model": 32, "encoder_attention_heads": 4, "encoder_layers": 2,
        "vocab_size": VOCABULARY, "max_target_positions": 24, "decoder_attention_heads": 4, "decoder_layers": 2,
    });
    check(|vb| {
        let mut model = whisper::Whisper::load(&vb, parsed(config.clone()))?;
        let sound = random(&mut seeded(1), &[8, 8, 32], 1.0, DType::F32, CPU)?;
        Ok(Box::new(move || {
            let heard = model.encoder.forward(&sound, true)?;
            let states = model.decoder.forward(&tokens(8, 24, CPU)?, &heard, true)?;
            model.decoder.final_linear(&states)
        }))
    })
}

#[test]
fn qwen3() -> Result<()> {
    let config = parsed(Tiny::new("qwen3")?.config);
    check(|vb| {
        let mut model = qwen3::ModelForCausalLM::new(&config, vb)?;
        Ok(Box::new(move || {
            let of_text = |text: &Tensor| {
                model.clear_kv_cache();
                model.forward(text, 0)
            };
            Tensor::cat(
                &tokens(8, 24, CPU)?
                    .chunk(8, 0)?
                    .iter()
                    .map(of_text)
                    .collect::<Result<Vec<_>>>()?,
                0,
            )
        }))
    })
}

#[test]
fn mixtral() -> Result<()> {
    let config = parsed(json!({
        "vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4,
        "num_key_value_heads": 2, "hidden_act": "silu", "max_position_embeddings": 64, "rms_norm_eps": 1e-5, "rope_theta": 500.0,
        "sliding_window": 64, "num_experts_per_tok": 2, "num_local_experts": 4, "use_flash_attn": false,
    }));
    check(|vb| {
        // It cannot clear its cache, so each run takes a clone, which shares the layers.
        let model = mixtral::Model::new(&config, vb)?;
        Ok(Box::new(move || model.clone().forward(&tokens(16, 24, CPU)?, 0)))
    })
}
