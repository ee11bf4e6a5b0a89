//! How `prune` gives layers their recipes, checks the result, and chooses a recipe itself.

use crate::command::Workplace;
use crate::support::{assert_same, random, seeded};
use crate::tiny::VOCABULARY;
use candle_core::{DType, Device, Result, Tensor, safetensors};
use candle_sparse::SparseMatrix;
use serde_json::{Value, json};
use std::collections::HashMap;

#[test]
fn the_first_rule_that_matches_gives_a_layer_its_recipe() {
    let place = Workplace::new("mistral");
    for method in ["magnitude", "refit"] {
        let rules = "--pattern *.q_proj=2:4 --pattern *self_attn*=0.75 --values *.0.mlp*=int4 --values *.q_proj=int8";
        place.json(&format!(
            "prune dense {rules} --method {method} --windows 4 --window 32 --output {method}"
        ));
        let layers = place.json(&format!("inspect {method}"))["layers"].clone();
        let recipe = |name: &str| {
            let layer =
                layers.as_array().unwrap().iter().find(|layer| layer["name"] == name).unwrap();
            format!(
                "{} {}",
                layer["pattern"].as_str().unwrap(),
                layer["precision"].as_str().unwrap()
            )
        };
        assert_eq!(recipe("model.layers.1.self_attn.q_proj"), "2:4 int8");
        assert_eq!(recipe("model.layers.1.self_attn.k_proj"), "0.75 exact");
        assert_eq!(recipe("model.layers.0.mlp.up_proj"), "0 int4");
        assert_eq!(recipe("model.layers.1.mlp.up_proj"), "0 exact");
        assert_eq!(recipe("lm_head"), "0 exact");
    }
    place.refuses("prune dense --pattern *.fc=0.5 --output out", &["*.fc", "matches no layer"]);
    place.refuses("prune dense --values *mlp*=int3 --output out", &["int3"]);
}

#[test]
fn prune_ends_with_the_agreement_that_eval_gives_on_the_text_that_it_held_out() {
    let place = Workplace::new("llama");
    let words = |range: std::ops::Range<usize>| {
        range.map(|at| format!("w{} ", at * at % 211 % 50)).collect::<String>()
    };
    place.write("long.txt", words(0..2600));
    place.write("rest.txt", words(256..2600));
    let line =
        "prune dense --calibration long.txt --windows 4 --window 64 --force --output out --pattern";
    let agreement = place.json(&format!("{line} 0.3"))["agreement"].as_f64().unwrap();
    let evaluated = place.json("eval out --against dense --text rest.txt --windows 32 --window 64");
    assert!(
        (agreement - evaluated["agreement"].as_f64().unwrap()).abs() < 2e-3,
        "{agreement}: {evaluated}"
    );
    assert!(place.stderr(&format!("{line} 0.95 --method magnitude"), &[]).contains("below 0.5"));
    let untouched = place.run("prune dense --pattern 0 --method magnitude --output whole").unwrap();
    assert!(untouched.lines().last().unwrap().starts_with("agreement 1.000"), "{untouched}");
}

#[test]
fn min_agreement_saves_the_fastest_recipe_that_holds_or_nothing() {
    let place = Workplace::new("llama");
    let line = "prune dense --windows 8 --window 64 --device cpu --min-agreement";
    let report = place.json(&format!("{line} 0.6 --output out"));
    let (tried, speed) = (report["tried"].as_array().unwrap(), |rung: &&Value| {
        rung["tokens_per_second"].as_f64().unwrap()
    });
    let holding: Vec<_> =
        tried.iter().filter(|rung| rung["agreement"].as_f64().unwrap() >= 0.6).collect();
    assert!((1..tried.len()).contains(&holding.len()), "{tried:?}");
    let fastest = holding.into_iter().max_by(|a, b| speed(a).total_cmp(&speed(b))).unwrap();
    for key in ["pattern", "values", "skip_inputs", "skip_neurons", "agreement"] {
        assert_eq!(report[key], fastest[key]);
    }
    assert_eq!(place.json("inspect out")["layers"][1]["precision"], fastest["values"]);
    let count = || std::fs::read_dir(place.path("")).unwrap().count();
    let before = count();
    place
        .refuses(&format!("{line} 1 --output none"), &["no recipe", "nothing was written", "int8"]);
    assert_eq!(count(), before);
    place.refuses(&format!("{line} 90 --output none"), &["0 to 1"]);
    place.refuses(&format!("{line} 0.9 --pattern 0.5 --output none"), &["--pattern"]);
}

#[test]
fn gpt2_is_pruned_along_its_inputs_and_is_not_checked() -> Result<()> {
    let (place, mut rng) = (Workplace::new("llama"), seeded(3));
    let shapes = [
        ("h.0.attn.c_attn", [10, 30]),
        ("h.0.attn.c_proj", [10, 10]),
        ("h.0.mlp.c_fc", [10, 40]),
        ("h.0.mlp.c_proj", [40, 10]),
        ("wte", [50, 10]),
    ];
    let tensor = |(name, dims): (&str, [usize; 2])| {
        Ok((format!("{name}.weight"), random(&mut rng, &dims, 1.0, DType::F32, &Device::Cpu)?))
    };
    let tensors = shapes.into_iter().map(tensor).collect::<Result<HashMap<_, Tensor>>>()?;
    safetensors::save(&tensors, place.path("dense/model.safetensors"))?;
    place.write("dense/config.json", json!({"model_type": "gpt2"}).to_string());
    place.refuses("prune dense --pattern 2:4 --output out", &["gpt2", "tracked"]);
    place.refuses("prune dense --min-agreement 0.5 --method magnitude --output out", &["tracked"]);
    let printed = place.run("prune dense --pattern 2:4 --method magnitude --output out").unwrap();
    assert!(printed.contains("nothing was checked") && printed.contains("tracked"), "{printed}");
    place.run("convert out whole --dense").unwrap();
    for (name, got) in safetensors::load(place.path("whole/model.safetensors"), &Device::Cpu)? {
        let pruned = SparseMatrix::prune(&tensors[&name].t()?, &"2:4".parse()?)?.to_dense()?.t()?;
        assert_same(&got, if name == "wte.weight" { &tensors[&name] } else { &pruned }, &name);
    }
    Ok(())
}

#[test]
fn an_encoder_has_a_ladder_of_its_own_and_a_killed_runs_trials_go() {
    let place = Workplace::new("bert");
    std::fs::create_dir(place.path(".out.trial-killed")).unwrap();
    let report = place.json("prune dense --calibration text.txt --windows 100 --device cpu --min-agreement 0.5 --output out");
    let tried = report["tried"].as_array().unwrap();
    let patterns = Vec::from_iter(tried.iter().map(|rung| rung["pattern"].as_str().unwrap()));
    assert!(matches!(patterns[..], ["0", "8:16", "4:16", "block:16x4:0.5" | "block:32x64:0.5"]));
    assert!(tried.iter().all(|rung| rung["texts_per_second"].as_f64() > Some(0.0)));
    assert!(report["agreement"].as_f64() >= Some(0.5) && !place.path(".out.trial-killed").exists());
}

#[test]
fn time_gives_both_speeds_beside_the_agreement() {
    for (family, key, unit) in
        [("llama", "tokens_per_second", "tokens/s"), ("bert", "texts_per_second", "texts/s")]
    {
        let (place, line) = (
            Workplace::new(family),
            "prune dense --values int8 --method magnitude --device cpu --force --output out",
        );
        let report = place.json(&format!("{line} --time"));
        assert!(
            ["before", "after"].iter().all(|side| report["speed"][key][side].as_f64() > Some(0.0)),
            "{report}"
        );
        let printed = place.run(&format!("{line} --time")).unwrap();
        assert!(printed.contains("agreement") && printed.contains(unit), "{printed}");
        assert!(place.json(line)["speed"].is_null());
    }
}

#[test]
fn fp8_drops_the_thresholds_of_a_model_that_skipped_inputs() {
    let place = Workplace::new("llama");
    place.json(
        "prune dense --skip-inputs 0.2 --windows 2 --window 32 --method wanda --output skipping",
    );
    let report = place.json("prune skipping --values fp8 --method magnitude --output rounded");
    assert!(report["agreement"].as_f64() > Some(0.3), "{report}");
    assert_eq!(place.json("inspect rounded")["layers"][1]["precision"], "fp8");
}

#[test]
fn rounding_a_pruned_model_keeps_its_pattern() {
    let place = Workplace::new("llama");
    place.json("prune dense --pattern 2:4 --method magnitude --output pruned");
    for method in ["--method magnitude", ""] {
        let report =
            place.json(&format!("prune pruned --values int8 {method} --force --output rounded"));
        assert_eq!(report["layers"][0]["pattern"], "2:4");
        assert_eq!(report["layers"][0]["sparsity"], 0.5);
    }
}

#[test]
fn an_input_that_is_nearly_always_skipped_keeps_weights_of_their_usual_size() -> Result<()> {
    let (place, cpu) = (Workplace::new("llama"), &Device::Cpu);
    let file = place.path("dense/model.safetensors");
    let mut tensors = safetensors::load(&file, cpu)?;
    let mut scale = |name: &str, factors: Tensor| {
        let tensor = tensors.get_mut(name).unwrap();
        tensor.broadcast_mul(&factors.to_dtype(DType::BF16)?).map(|scaled| *tensor = scaled)
    };
    // The norm all but silences input 0, and token 1 is an attention sink, which keeps all its inputs.
    let faint = Tensor::from_iter((0..32).map(|at| if at == 0 { 1e-4f32 } else { 1.0 }), cpu)?;
    scale("model.layers.0.post_attention_layernorm.weight", faint)?;
    let sink =
        Tensor::from_iter((0..50 * 32).map(|at| if at == 32 + 5 { 1e3f32 } else { 1.0 }), cpu)?;
    scale("model.embed_tokens.weight", sink.reshape((50, 32))?)?;
    safetensors::save(&tensors, &file)?;
    place.json("prune dense --skip-inputs 0.4 --calibration text.txt --windows 4 --window 128 --output out");
    let vb =
        candle_sparse::io::Checkpoint::open(place.path("out"))?.dense_var_builder(DType::F32, cpu);
    let largest = vb
        .get((72, 32), "model.layers.0.mlp.up_proj.weight")?
        .abs()?
        .max_all()?
        .to_scalar::<f32>()?;
    assert!(largest < 1.0, "{largest}");
    Ok(())
}

#[test]
fn only_dense_int8_takes_a_quick_method_unless_one_is_named() {
    for (family, flags, method) in [
        ("llama", "--values int8", "wanda"),
        ("llama", "--values int8 --method refit", "refit"),
        ("llama", "--values int4", "refit"),
        ("llama", "--values int8 --pattern 2:4", "refit"),
        ("bert", "--values int8 --calibration text.txt", "wanda"),
        ("bert", "--values int8", "magnitude"),
    ] {
        let line = format!("prune dense {flags} --windows 4 --window 32 --output out");
        let report = Workplace::new(family).json(&line);
        assert_eq!(report["method"], method, "{line}");
        assert!(method == "refit" || report["agreement"].as_f64() > Some(0.85), "{report}");
    }
}

#[test]
fn values_round_an_encoders_words_to_int8_unless_a_filter_names_them() {
    let place = Workplace::new("bert");
    for (filter, expected) in [
        ("", ["int8", "0"]),
        ("--exclude *word_embeddings", ["exact", "0"]),
        ("--include *word_embeddings", ["int4", "2:4"]),
    ] {
        let recipe = "--pattern 2:4 --values int4 --method magnitude";
        place.json(&format!("prune dense {recipe} {filter} --force --output out"));
        let layers = place.json("inspect out")["layers"].clone();
        let is_table =
            |layer: &&Value| layer["name"].as_str().unwrap().ends_with("word_embeddings");
        let table = layers.as_array().unwrap().iter().find(is_table).unwrap();
        assert_eq!([&table["precision"], &table["pattern"]], expected);
    }
}

#[test]
fn a_model_of_ones_own_loads_a_rounded_table_of_words() -> Result<()> {
    let (place, cpu) = (Workplace::new("bert"), &Device::Cpu);
    place.json("prune dense --values int8 --output out");
    place.run("convert out whole --dense").unwrap();
    let table = |folder: &str| {
        let tensors = safetensors::load(place.path(folder).join("model.safetensors"), cpu)?;
        let vb = candle_nn::VarBuilder::from_tensors(tensors, DType::F32, cpu);
        let words =
            candle_sparse::nn::embedding(VOCABULARY, 32, vb.pp("embeddings.word_embeddings"))?;
        Result::Ok(words.embeddings().clone())
    };
    // The dense file holds bf16.
    assert_same(
        &table("out")?.to_dtype(DType::BF16)?.to_dtype(DType::F32)?,
        &table("whole")?,
        "words",
    );
    let error = (table("out")? - table("dense")?)?.abs()?.max_all()?.to_scalar::<f32>()?;
    assert!(error > 0.0 && error < table("dense")?.abs()?.max_all()?.to_scalar::<f32>()? / 100.0);
    Ok(())
}
