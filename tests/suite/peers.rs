//! Other tools' files, against what those tools read from them: see `tests/fixtures/peers/generate.py`.

use crate::support::*;
use crate::tiny::*;
use candle_core::{DType, Device, Result, Tensor, safetensors};
use candle_nn::VarBuilder;
use candle_sparse::io::{Checkpoint, CheckpointWriter};
use candle_sparse::models::{Cache, Config, Llama, Sampler};
use candle_sparse::nn::linear_no_bias;
use serde_json::{Value, json};
use std::collections::HashMap;
use std::path::{Path, PathBuf};

const CPU: &Device = &Device::Cpu;

pub fn fixture(name: &str) -> PathBuf {
    Path::new("tests/fixtures/peers").join(name)
}

pub fn cases(name: &str) -> Vec<Value> {
    let text = std::fs::read_to_string(fixture(name)).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub fn numbers<T: serde::de::DeserializeOwned>(list: &Value) -> Vec<T> {
    serde_json::from_value(list.clone()).unwrap()
}

#[test]
fn each_config_gives_the_logits_of_transformers() -> Result<()> {
    let checkpoint = Checkpoint::open(fixture("decoder.safetensors"))?;
    let tokens = Tensor::from_iter((0..40u32).map(|at| at * at % 13), CPU)?.unsqueeze(0)?;
    for case in cases("decoders.jsonl") {
        let config = Config::from_json(&case["config"].to_string())?;
        let model = Llama::load(checkpoint.var_builder(DType::F32, CPU), &config)?;
        let expected = Tensor::new(vec![numbers::<f32>(&case["logits"])], CPU)?;
        assert_within(
            &model.next_logits(&tokens, &mut Cache::default())?,
            &expected,
            1e-4,
            &case["config"],
        );
    }
    Ok(())
}

#[test]
fn configs_of_models_that_we_do_not_build_are_refused() -> Result<()> {
    let scheme =
        |group| json!({"quant_method": "compressed-tensors", "config_groups": {"a": group}});
    for (family, key, value, words) in [
        ("llama", "is_causal", json!(false), "is_causal"),
        ("bert", "is_causal", json!(true), "is_causal"),
        ("bert", "is_decoder", json!(true), "is_decoder"),
        ("llama", "per_layer_config", json!({"0": {"intermediate_size": 8}}), "per_layer_config"),
        ("llama", "rope_scaling", json!({"rope_type": "longrope", "factor": 2}), "longrope"),
        ("qwen2", "rope_parameters", json!({"full_attention": {"rope_theta": 5}}), "all layers"),
        ("qwen2", "layer_types", json!(["full_attention", "linear_attention"]), "linear_attention"),
        ("qwen2", "layer_types", json!(["full_attention", "sliding_attention"]), "in use"),
        ("llama", "compression_config", json!({"quant_method": "awq"}), "awq"),
        ("llama", "quantization_config", json!({"quant_method": "fp8"}), "fp8"),
        ("llama", "compression_config", scheme(json!({"weights": {"num_bits": 3}})), "3 bits"),
        ("llama", "quantization_config", scheme(json!({"format": "marlin-24"})), "marlin-24"),
        (
            "llama",
            "quantization_config",
            scheme(json!({"weights": {"num_bits": 8}, "input_activations": {"dynamic": false}})),
            "input_activations",
        ),
    ] {
        let mut tiny = Tiny::new(family)?;
        tiny.config[key] = value;
        assert_error(tiny.config(), &[words]);
    }
    Ok(())
}

#[test]
fn a_decoder_loads_under_any_of_its_names() -> Result<()> {
    let (tiny, tokens) = (Tiny::new("llama")?, tokens(1, 7, CPU)?);
    let renames: [fn(&str) -> String; 2] =
        [|name| name.replace("model.", ""), |name| name.replace("model.embed_tokens", "lm_head")];
    for rename in renames {
        let tensors = tiny.tensors.iter().map(|(name, tensor)| (rename(name), tensor.clone()));
        let model = Llama::load(
            VarBuilder::from_tensors(tensors.collect(), DType::F32, CPU),
            &tiny.config()?,
        )?;
        assert_within(
            &model.next_logits(&tokens, &mut Cache::default())?,
            &tiny.oracle(&tokens)?,
            1e-4,
            "renamed",
        );
    }
    Ok(())
}

#[test]
fn the_generation_config_ends_a_text() -> Result<()> {
    let folder = tempfile::tempdir()?;
    Tiny::new("mistral")?.save(folder.path(), DType::F32)?;
    let write = || {
        let checkpoint = Checkpoint::open(folder.path())?;
        let model = Llama::load(
            checkpoint.var_builder(DType::F32, CPU),
            &Config::from_checkpoint(&checkpoint)?,
        )?;
        model.generate(&[4, 9], Sampler::new(1.0, 0.0, 0)?).take(9).collect::<Result<Vec<_>>>()
    };
    let whole = write()?;
    std::fs::write(
        folder.path().join("generation_config.json"),
        json!({"eos_token_id": [99, whole[4]]}).to_string(),
    )?;
    assert_eq!(write()?, whole.split(|&token| token == whole[4]).next().unwrap());
    Ok(())
}

#[test]
fn pickles_read_as_in_pytorch() -> Result<()> {
    let (expected, folder) =
        (safetensors::load(fixture("pickled.safetensors"), CPU)?, tempfile::tempdir()?);
    let (input, output) = (folder.path().join("in"), folder.path().join("out"));
    std::fs::create_dir(&input)?;
    let index = json!({"weight_map": {"a.weight": "part-1.bin"}});
    std::fs::write(input.join("pytorch_model.bin.index.json"), index.to_string())?;
    for name in ["zip.bin", "legacy.bin"] {
        let bytes = std::fs::read(fixture(name))?;
        std::fs::write(input.join("part-1.bin"), &bytes)?;
        CheckpointWriter::new(&Checkpoint::open(&input)?, &output, true)?.finish_dense()?;
        let got = safetensors::load(output.join("model.safetensors"), CPU)?;
        assert_eq!(got.len(), expected.len());
        expected.iter().for_each(|(key, tensor)| assert_same(&got[key], tensor, (name, key)));
        for cut in [5, bytes.len() / 2, bytes.len() - 9] {
            std::fs::write(input.join("part-1.bin"), &bytes[..cut])?;
            assert_error(Checkpoint::open(&input), &["part-1.bin"]);
        }
    }
    assert_error(Checkpoint::open(fixture("nested.bin")), &["state dict"]);
    Ok(())
}

#[test]
fn a_list_of_word_pieces_tokenises_as_in_transformers() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    for (case, line_end) in cases("word_pieces.jsonl").iter().zip(["\n", "\r\n", "\n"]) {
        std::fs::write(
            folder.path().join("vocab.txt"),
            numbers::<String>(&case["words"]).join(line_end),
        )?;
        std::fs::write(folder.path().join("tokenizer_config.json"), case["settings"].to_string())?;
        let ids = candle_sparse::models::Tokenizer::open(folder.path())?
            .encode(case["text"].as_str().unwrap())?;
        assert_eq!(ids, numbers::<u32>(&case["ids"]), "{case}");
    }
    Ok(())
}

#[test]
fn quantised_weights_expand_as_in_compressed_tensors() -> Result<()> {
    let (expected, folder) =
        (safetensors::load(fixture("dequantised.safetensors"), CPU)?, tempfile::tempdir()?);
    let [packed, dense] = ["packed", "dense"].map(|name| folder.path().join(name));
    let theirs = Checkpoint::open(fixture("quantised.safetensors"))?;
    CheckpointWriter::new(&theirs, &packed, false)?.finish()?;
    for source in [theirs, Checkpoint::open(&packed)?] {
        for name in expected.keys().filter_map(|name| name.strip_suffix(".weight")) {
            let layer = linear_no_bias(128, 10, source.var_builder(DType::BF16, CPU).pp(name))?;
            let weight = layer.as_sparse().map(|layer| layer.weight());
            let precision =
                weight.map_or(candle_sparse::Precision::Exact, |weight| weight.precision());
            assert!(name.starts_with(&precision.to_string()), "{name} is {precision}");
            assert!(!name.contains("two_four") || weight.unwrap().nnz() <= 640, "{name}");
        }
        CheckpointWriter::new(&source, &dense, true)?.finish_dense()?;
        let got = safetensors::load(dense.join("model.safetensors"), CPU)?;
        assert_eq!(got.len(), expected.len());
        expected.iter().for_each(|(name, tensor)| assert_same(&got[name], tensor, name));
    }
    Ok(())
}

#[test]
fn tensors_that_we_do_not_understand_are_refused_by_every_builder() -> Result<()> {
    let (folder, weight) = (tempfile::tempdir()?, Tensor::ones((2, 4), DType::F32, CPU)?);
    let path = folder.path().join("model.safetensors");
    for (name, tensor, words, is_seen_by_candles) in [
        ("fc.weight_scale_inv", weight.clone(), "weight_scale_inv", true),
        ("fc.input_scale", weight.clone(), "input_scale", true),
        ("candle_sparse.version", Tensor::new(&[4i64], CPU)?, "Update", true),
        ("fc.weight_scale", weight.clone(), "weight_scale", false),
        ("fc.weight", weight.to_dtype(DType::F8E4M3)?, "F8_E4M3", false),
        ("fc.weight", weight.to_dtype(DType::U8)?, "U8", false),
    ] {
        let tensors: HashMap<_, _> =
            [("fc.weight".into(), weight.clone()), (name.to_string(), tensor)].into();
        safetensors::save(&tensors, &path)?;
        assert_error(
            linear_no_bias(4, 2, Checkpoint::open(&path)?.var_builder(DType::F32, CPU).pp("fc")),
            &[words],
        );
        if is_seen_by_candles {
            assert_error(
                linear_no_bias(4, 2, VarBuilder::from_tensors(tensors, DType::F32, CPU).pp("fc")),
                &[words],
            );
        }
    }
    Ok(())
}
