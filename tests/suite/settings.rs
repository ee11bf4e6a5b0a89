//! Folders with one setting each, against what the other tools make of them: see `tests/fixtures/peers/settings.py`.

use crate::peers::{cases, fixture, numbers};
use crate::support::*;
use candle_core::{DType, Device, Result, Tensor};
use candle_sparse::io::Checkpoint;
use candle_sparse::models::{Embedder, Ranker, Tokenizer};
use candle_sparse::pipeline::{Generation, Generator};
use serde_json::{Value, json};
use std::path::Path;

on_every_device!(vectors_and_scores_are_those_of_sentence_transformers);

const CPU: &Device = &Device::Cpu;

pub fn write(base: &str, folder: &Path) -> Result<()> {
    std::fs::create_dir_all(folder)?;
    for (name, contents) in cases("settings.jsonl")[0][base].as_object().unwrap() {
        std::fs::write(folder.join(name), contents.to_string())?;
    }
    drop(std::fs::copy(fixture(&format!("{base}.safetensors")), folder.join("model.safetensors")));
    Ok(())
}

pub fn each_case(kind: &str, check: impl Fn(&Path, &Value) -> Result<()>) -> Result<()> {
    let all =
        Vec::from_iter(cases("settings.jsonl").into_iter().filter(|case| case["kind"] == kind));
    assert!(!all.is_empty());
    for case in all {
        let folder = tempfile::tempdir()?;
        write(case["base"].as_str().unwrap(), folder.path())?;
        for (name, text) in case["files"].as_object().unwrap() {
            std::fs::create_dir_all(folder.path().join(name).parent().unwrap())?;
            std::fs::write(folder.path().join(name), text.as_str().unwrap())?;
        }
        check(folder.path(), &case).inspect_err(|_| eprintln!("{case}"))?;
    }
    Ok(())
}

fn edit(path: &Path, keys: &Value) -> Result<()> {
    let text = std::fs::read_to_string(path).unwrap_or("{}".into());
    let mut all: serde_json::Map<_, _> = serde_json::from_str(&text).unwrap();
    all.extend(keys.as_object().unwrap().clone());
    Ok(std::fs::write(path, Value::from(all).to_string())?)
}

#[test]
fn tokens_are_those_of_transformers() -> Result<()> {
    each_case("tokens", |folder, case| {
        let tokens = Tokenizer::open(folder)?.encode(case["given"].as_str().unwrap())?;
        assert_eq!(json!(tokens), case["expected"], "{case}");
        Ok(())
    })
}

#[test]
fn answers_are_those_of_transformers() -> Result<()> {
    each_case("chat", |folder, case| {
        let (model, settings) =
            (Generator::load(folder, CPU)?, Generation::default().with_tokens(8));
        let answer = model.chat(case["given"].as_str().unwrap(), &settings, |_| {})?;
        assert_eq!(answer.trim(), case["expected"], "{case}");
        Ok(())
    })
}

fn vectors_and_scores_are_those_of_sentence_transformers(device: &Device) -> Result<()> {
    for kind in ["embed", "rank"] {
        each_case(kind, |folder, case| {
            let texts = numbers::<String>(&case["given"]);
            let texts = Vec::from_iter(texts.iter().map(String::as_str));
            let got = match kind {
                "embed" => Embedder::load(folder, device)?.embed(&texts)?,
                _ => Ranker::load(folder, device)?.score("b c", &texts)?.0,
            };
            let expected = Tensor::new(numbers::<Vec<f32>>(&case["expected"]), CPU)?;
            assert_within(
                &got,
                &expected,
                if device.is_cpu() { 5e-4 } else { 5e-2 },
                &case["files"],
            );
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn keys_that_we_do_not_follow_are_refused_by_name() -> Result<()> {
    let other_output =
        json!({"text": {"method": "forward", "method_output_name": "pooler_output"}});
    for (file, key, value) in [
        ("tokenizer_config.json", "tokenizer_class", json!("T5Tokenizer")),
        ("tokenizer_config.json", "fix_mistral_regex", json!(true)),
        ("sentence_bert_config.json", "modality_config", other_output),
        ("sentence_bert_config.json", "query_length", json!(4)),
        ("generation_config.json", "num_beams", json!(4)),
        ("generation_config.json", "watermarking_config", json!({"bias": 2})),
    ] {
        let (folder, is_chat) = (tempfile::tempdir()?, file.starts_with("generation"));
        write(if is_chat { "decoder" } else { "bert" }, folder.path())?;
        edit(&folder.path().join("tokenizer_config.json"), &json!({"chat_template": "w5"}))?;
        edit(&folder.path().join(file), &json!({key: value}))?;
        let modules = json!([{"path": "", "type": "sentence_transformers.models.Transformer"}]);
        std::fs::write(folder.path().join("modules.json"), modules.to_string())?;
        if is_chat {
            assert_error(
                Generator::load(&folder, CPU)?.chat("w5", &Default::default(), |_| {}),
                &[key],
            );
        } else {
            assert_error(Embedder::load(&folder, CPU), &[key]);
        }
    }
    Ok(())
}

#[test]
fn a_stray_byte_is_streamed_as_a_replacement() -> Result<()> {
    let folder = tempfile::tempdir()?;
    ["decoder", "pieces"].into_iter().try_for_each(|base| write(base, folder.path()))?;
    let model = Generator::load(&folder, CPU)?;
    let text = |seed| {
        let settings = Generation::default().with_tokens(40).with_top_p(1.0).with_temperature(50.0);
        model.generate("a b", &settings.with_seed(seed), |_| {})
    };
    let all = (0..8).map(text).collect::<Result<String>>()?;
    assert!(all.contains('\u{fffd}') && all.contains(" a"), "{all}");
    Ok(())
}

#[test]
fn blocks_of_scales_expand_as_in_compressed_tensors() -> Result<()> {
    let (folder, file) = (tempfile::tempdir()?, fixture("blocks.safetensors"));
    std::fs::copy(&file, folder.path().join("model.safetensors"))?;
    let weights =
        json!({"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [4, 8]});
    let groups = json!({"group_0": {"targets": ["Linear"], "weights": weights}});
    let scheme = json!({"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups});
    edit(&folder.path().join("config.json"), &json!({"quantization_config": scheme}))?;
    let vb = Checkpoint::open(&folder)?.dense_var_builder(DType::F32, CPU);
    assert_close(&vb.get((6, 10), "fc.weight")?, &vb.get((6, 10), "expected")?, "blocks");
    Ok(())
}
