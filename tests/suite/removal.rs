//! Whole layers, heads and channels that go, and the general text that an encoder recovers on.

use crate::command::Workplace;
use crate::embedding;
use crate::support::*;
use crate::tiny::{Tiny, tokens};
use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::{VarBuilder, VarMap};
use candle_sparse::io::Checkpoint;
use candle_sparse::models::{Cache, Config, Embedder, Llama};
use candle_sparse::{calibrate::Method, nn, tracked};
use serde_json::{Value, json};

on_every_device!(tracked_layers_lose_the_channels_that_others_make_up_for);

const CPU: &Device = &Device::Cpu;
const ALL_KINDS: &str = "--remove layers=0.5 --remove HEADS=50% --remove channels=0.25";

fn logits(place: &Workplace, model: &str) -> Result<Tensor> {
    let checkpoint = Checkpoint::open(place.path(model))?;
    let model = Llama::load(
        checkpoint.var_builder(DType::F32, CPU),
        &Config::from_checkpoint(&checkpoint)?,
    )?;
    model.forward(&tokens(2, 30, CPU)?, &mut Cache::default())
}

fn config(place: &Workplace, model: &str) -> Value {
    serde_json::from_slice(&std::fs::read(place.path(&format!("{model}/config.json"))).unwrap())
        .unwrap()
}

#[test]
fn the_parts_that_do_nothing_are_those_that_go() -> Result<()> {
    for family in ["llama", "qwen2"] {
        let (place, mut tiny) =
            (Workplace::new(family), Tiny::with(family, &json!({"num_hidden_layers": 4}))?);
        for block in 0..4 {
            // Blocks 1 and 3 add nothing. Nor does one group of heads in each other block, or every fourth channel.
            let heads = (0..32).map(|at| f32::from(block % 2 == 0 && at / 16 == block / 2));
            let channels = (0..72).map(|at| f32::from(block % 2 == 0 && at % 4 != 1));
            for (name, factors) in
                [("self_attn.o", Vec::from_iter(heads)), ("mlp.down", channels.collect())]
            {
                let weight = tiny
                    .tensors
                    .get_mut(&format!("model.layers.{block}.{name}_proj.weight"))
                    .unwrap();
                *weight = weight.broadcast_mul(&Tensor::new(factors, CPU)?)?;
            }
        }
        tiny.save(&place.path("dense"), DType::F32)?;
        let report =
            place.json(&format!("prune dense {ALL_KINDS} --windows 16 --window 32 --output small"));
        let channels = Vec::from_iter((1..72).step_by(4));
        assert_eq!(
            report["removed"],
            json!({"layers": [1, 3], "heads": [[2, 3], [0, 1]], "channels": [channels, channels]})
        );
        assert!(
            report["bytes_after"].as_f64().unwrap()
                < 0.42 * report["bytes_before"].as_f64().unwrap(),
            "{report}"
        );
        assert_within(&logits(&place, "small")?, &logits(&place, "dense")?, 2e-3, family);
        assert_eq!(config(&place, "small")["quantization_config"]["version"], 3);
        // candle-transformers reads the dense copy as any other model.
        place.json("convert small plain --dense");
        let tensors = candle_core::safetensors::load(place.path("plain/model.safetensors"), CPU)?;
        let (plain, text) = (Tiny { config: config(&place, "plain"), tensors }, tokens(1, 9, CPU)?);
        assert_eq!(
            [&plain.config["num_hidden_layers"], &plain.config["intermediate_size"]],
            [2, 54]
        );
        assert!(!plain.config.to_string().contains("candle"), "{}", plain.config);
        assert_within(&plain.oracle(&text)?, &tiny.oracle(&text)?, 2e-3, family);
    }
    Ok(())
}

#[test]
fn every_encoder_shrinks_recovers_and_converts_to_the_same_vectors() -> Result<()> {
    for (at, case) in embedding::cases().into_iter().enumerate() {
        let (place, texts) = (Workplace::new("llama"), embedding::strings(&case["texts"]));
        std::fs::remove_dir_all(place.path("dense"))?;
        ["files", "added"]
            .into_iter()
            .try_for_each(|part| embedding::write(&case, part, &place.path("dense")))?;
        let words = texts.join(" ");
        let words = Vec::from_iter(words.split(' '));
        let line = |at: usize| {
            [at, at * at / 3, at * 7 / 5].map(|at| words[at % words.len()]).join(" ") + " a\n"
        };
        place.write("text.txt", (0..200).map(line).collect::<String>());
        let values = ["", "--pattern 2:4 --values int8"][at % 2];
        let sizes = config(&place, "dense");
        let has_several = |keys: [&str; 2]| keys.iter().any(|key| sizes[key].as_u64() > Some(1));
        let mut kinds = "--remove channels=0.25".to_string();
        if has_several(["num_hidden_layers", "n_layers"]) {
            kinds += " --remove layers=0.5";
        }
        if has_several(["num_attention_heads", "n_heads"]) && sizes["num_key_value_heads"] != 1 {
            kinds += " --remove heads=0.5";
        }
        place.json(&format!("prune dense {kinds} {values} --calibration text.txt --output small"));
        let report = place.json(
            "recover small --teacher dense --text text.txt --general none --steps 20 --output out",
        );
        assert!(
            report["loss"].as_f64() <= report["loss_before"].as_f64()
                && report["general_agreement"].is_f64(),
            "{report}"
        );
        place.json("convert out plain --dense");
        let texts = Vec::from_iter(texts.iter().map(|text| &**text));
        let vectors = |model| Embedder::load(place.path(model), CPU)?.embed(&texts);
        assert_within(
            &vectors("plain")?,
            &vectors("out")?,
            [1e-4, 5e-2][at % 2],
            config(&place, "plain"),
        );
        assert!(config(&place, "plain").get("candle_sparse_kept_heads").is_none());
    }
    Ok(())
}

#[test]
fn blocks_keep_their_windows_and_their_experts() -> Result<()> {
    let place = Workplace::new("llama");
    let config = json!({
        "model_type": "qwen3_moe", "vocab_size": 50, "hidden_size": 32, "intermediate_size": 16, "moe_intermediate_size": 16,
        "num_hidden_layers": 4, "num_attention_heads": 2, "num_key_value_heads": 2, "num_experts": 2, "num_experts_per_tok": 1,
        "max_position_embeddings": 64, "decoder_sparse_step": 2,
    });
    let mut sliding = config.clone();
    (
        sliding["model_type"],
        sliding["use_sliding_window"],
        sliding["sliding_window"],
        sliding["max_window_layers"],
    ) = ("qwen3".into(), true.into(), 4.into(), 2.into());
    for config in [config, sliding] {
        let (map, mut rng, mut tensors) =
            (VarMap::new(), seeded(1), std::collections::HashMap::new());
        Llama::load(
            VarBuilder::from_varmap(&map, DType::F32, CPU),
            &Config::from_json(&config.to_string())?,
        )?;
        for (name, own) in std::collections::BTreeMap::from_iter(map.data().lock().unwrap().clone())
        {
            let is_idle =
                name.contains("layers.1.") && (name.contains("o_proj") || name.contains("down"));
            tensors.insert(
                name,
                (random(&mut rng, own.dims(), 1.0, DType::F32, CPU)?
                    * if is_idle { 0.0 } else { 0.4 })?,
            );
        }
        Tiny { config, tensors }.save(&place.path("dense"), DType::F32)?;
        let report = place.json(
            "prune dense --remove layers=0.25 --windows 16 --window 32 --force --output small",
        );
        assert_eq!(report["removed"]["layers"], json!([1]));
        assert_within(&logits(&place, "small")?, &logits(&place, "dense")?, 2e-3, &report);
    }
    Ok(())
}

#[test]
fn a_stored_model_that_lost_heads_still_opens() -> Result<()> {
    let checkpoint = Checkpoint::open("tests/fixtures/checkpoint-v3/smaller")?;
    let model = Llama::load(
        checkpoint.var_builder(DType::F32, CPU),
        &Config::from_checkpoint(&checkpoint)?,
    )?;
    let got = model.forward(&Tensor::new(&[[3u32, 1, 4, 1, 5, 9]], CPU)?, &mut Cache::default())?;
    // From transformers, on the dense copy.
    let expected =
        Tensor::new(&[-2.1913f32, -0.3572, -2.5574, 1.3841, 0.2711, 1.1411, 0.2603, 1.147], CPU)?;
    assert_within(&got.get(0)?.get(5)?.narrow(0, 0, 8)?, &expected, 1e-3, "logits");
    Ok(())
}

#[test]
fn removals_that_cannot_be_made_are_refused() {
    let place = Workplace::new("llama");
    for (flags, words) in [
        ("--remove rows=0.5", "layers=SHARE"),
        ("--remove layers=1", "below 1"),
        ("--remove heads=0.25", "none of the 2 groups"),
        ("--remove heads=0.5 --remove heads=0.5", "twice"),
        ("--remove channels=0.5 --method magnitude", "expected refit"),
    ] {
        place.refuses(&format!("prune dense {flags} --output out"), &[words]);
    }
    place.json("prune dense --values int8 --method magnitude --output rounded");
    place.refuses("prune rounded --remove layers=0.5 --output out", &["compressed model"]);
    let mut config = config(&place, "dense");
    config["candle_sparse_kept_heads"] = json!([[0], [2]]);
    assert_error(Config::from_json(&config.to_string()), &["candle_sparse_kept_heads", "below 2"]);
}

#[test]
fn an_encoder_needs_no_text_where_a_decoder_writes_some() {
    let (place, other) = (Workplace::new("bert"), Workplace::new("llama"));
    let general = format!("--general {}", other.path("dense").display());
    place.refuses(
        "prune dense --remove channels=0.5 --output small",
        &["--calibration", "general text"],
    );
    place.json(&format!("prune dense --remove channels=0.5 {general} --windows 8 --output small"));
    place.refuses(
        "recover small --teacher dense --general none --output out",
        &["--text", "--general"],
    );
    place.refuses("recover small --teacher dense --general dense --output out", &["is an encoder"]);
    let tokens = |flags: &str| {
        let report = place.json(&format!(
            "recover small --teacher dense {flags} --steps 12 --force --output out"
        ));
        assert!(report["loss"].as_f64() <= report["loss_before"].as_f64(), "{report}");
        assert!(!place.path("out.text.safetensors").exists());
        report["tokens"].as_u64().unwrap()
    };
    let [written, own, both] =
        [&general, "--text text.txt --general none", &format!("--text text.txt {general}")]
            .map(tokens);
    assert!(both == written + own && tokens("--general text.txt") > 0);
    let warnings = place.stderr(
        "recover small --teacher dense --text text.txt --steps 1 --output alone",
        &[("HF_HUB_OFFLINE", "1")],
    );
    assert!(warnings.contains("SmolLM2-135M") && warnings.contains("--text alone"), "{warnings}");
}

#[test]
fn min_agreement_tries_smaller_encoders_and_recovers_some() {
    let place = Workplace::new("bert");
    let line = "prune dense --calibration text.txt --windows 100 --general none --device cpu --min-agreement 0.9";
    let report = place.json(&format!("{line} --minutes 0.02 --plot trials.svg --output out"));
    let tried = report["tried"].as_array().unwrap();
    assert!(
        tried.iter().any(|trial| trial["remove"] == "layers=0.5 heads=0.5 channels=0.5"),
        "{report}"
    );
    // Which are recovered depends on their speeds here.
    let fastest = |holds: bool| {
        let own = tried.iter().filter(|own| {
            own["is_recovered"] == false && (own["agreement"].as_f64() >= Some(0.9)) == holds
        });
        own.map(|own| own["texts_per_second"].as_f64().unwrap()).fold(0.0, f64::max)
    };
    assert_eq!(
        tried.iter().any(|own| own["is_recovered"] == true),
        fastest(false) > fastest(true),
        "{report}"
    );
    assert!(report["agreement"].as_f64() >= Some(0.9) && report["general_agreement"].is_f64());
    assert_eq!(report["original"]["bytes"], report["bytes_before"]);
    assert!(std::fs::read_to_string(place.path("trials.svg")).unwrap().contains("0: as it came"));
    place.refuses(&format!("{line} --minutes 0 --output other"), &["--minutes 0"]);
}

fn tracked_layers_lose_the_channels_that_others_make_up_for(device: &Device) -> Result<()> {
    let mut rng = seeded(1);
    let mut draw = |dims: &[usize]| random(&mut rng, dims, 1.0, DType::F32, device);
    // The second half of the channels repeats the first, and all have weights of one size.
    let mut twice = |dims: &[usize]| draw(dims).and_then(|half| Tensor::cat(&[&half, &half], 0));
    let mut tensors = vec![
        ("gate.weight", twice(&[12, 16])?),
        ("up.weight", twice(&[12, 16])?),
        ("up.bias", twice(&[12])?),
    ];
    tensors.push(("down.weight", draw(&[16, 24])?));
    let (x, tensors) =
        (draw(&[400, 16])?, tensors.into_iter().map(|(name, own)| (name.into(), own)).collect());
    let load = |width, vb: VarBuilder| {
        Result::Ok([
            nn::linear_no_bias(16, width, vb.pp("gate"))?,
            nn::linear(16, width, vb.pp("up"))?,
            nn::linear_no_bias(width, 16, vb.pp("down"))?,
        ])
    };
    let run = |[gate, up, down]: &[nn::Linear; 3]| {
        down.forward(&(gate.forward(&x)?.silu()? * up.forward(&x)?)?)
    };
    let (vb, layers) = tracked(VarBuilder::from_tensors(tensors, DType::F32, device));
    let model = load(24, vb)?;
    let before = run(&model)?;
    assert_error(layers.remove_channels(&["up"], "down", 0.25, || run(&model)), &["mul"]);
    assert_error(layers.remove_channels(&["down"], "down", 0.25, || run(&model)), &["24 inputs"]);
    assert_error(
        layers.remove_channels(&["left"], "down", 0.25, || run(&model)),
        &["no tracked layer"],
    );
    assert_same(&run(&model)?, &before, "unchanged");
    let (kept, report) =
        layers.remove_channels(&["gate", "up"], "down", 1.0 / 3.0 + 1e-9, || run(&model))?;
    assert!(
        kept.len() == 16 && (0..12).all(|at| kept.contains(&at) || kept.contains(&(at + 12))),
        "{kept:?}"
    );
    assert!(report.output_change().unwrap() < 0.02, "{report}");
    assert_within(&run(&model)?, &before, 0.02, "smaller");
    layers.prune(
        |name| (name == "down").then(|| "0.1".parse().unwrap()),
        Method::Refit,
        || run(&model),
    )?;
    assert_error(
        layers.remove_channels(&["gate", "up"], "down", 0.25, || run(&model)),
        &["compressed"],
    );
    let folder = tempfile::tempdir()?;
    layers.save(folder.path())?;
    assert_close(
        &run(&load(16, Checkpoint::open(folder.path())?.var_builder(DType::F32, device))?)?,
        &run(&model)?,
        "saved",
    );
    Ok(())
}
