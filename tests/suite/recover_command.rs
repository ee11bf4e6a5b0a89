//! `recover`, on tiny models.

use crate::checkpoints::contents;
use crate::command::Workplace;
use crate::embedding;
use serde_json::{Value, json};
use std::process::Stdio;

fn recipes(place: &Workplace, model: &str) -> Vec<[Value; 4]> {
    let layers = place.json(&format!("inspect {model}"))["layers"].clone();
    layers
        .as_array()
        .unwrap()
        .iter()
        .map(|layer| {
            ["name", "pattern", "precision", "input_threshold"].map(|key| layer[key].clone())
        })
        .collect()
}

fn gains(report: &Value) -> bool {
    let number = |key: &str| report[key].as_f64().unwrap();
    number("loss") < 0.95 * number("loss_before")
        && report["is_trained"] == true
        && number("agreement") >= number("agreement_before")
}

#[test]
fn decoders_recover_on_their_own_text_and_keep_their_recipes() {
    let flags = [
        "--pattern *mlp*=2:4 --pattern 0.6 --values *mlp*=int8",
        "--values int4 --skip-inputs 0.5",
    ];
    for (family, flags) in ["mistral", "qwen2"].into_iter().zip(flags) {
        let place = Workplace::new(family);
        place.json(&format!(
            "prune dense {flags} --method magnitude --windows 4 --window 32 --output pruned"
        ));
        let report =
            place.json("recover pruned --teacher dense --steps 40 --output out --plot curve.svg");
        assert!(gains(&report) && report["steps"] == 40, "{report}");
        assert_eq!(recipes(&place, "out"), recipes(&place, "pruned"));
        // A run that starts from the saved model finds the loss that was reported for it.
        let again = place.json("recover out --teacher dense --steps 40 --output again");
        let [reported, found] =
            [&report["loss"], &again["loss_before"]].map(|loss| loss.as_f64().unwrap());
        assert!((found / reported - 1.0).abs() < 0.1, "{reported} and {found}");
        assert!(std::fs::read_to_string(place.path("curve.svg")).unwrap().contains("step 40"));
        assert!(
            !place.path("out.text.safetensors").exists()
                && place.path("out/tokenizer.json").exists()
        );
    }
}

#[test]
fn blocks_in_int8_are_fitted_and_recovered() {
    for pattern in ["block:16x4:0.5", "block:32x64:0.5"] {
        let place = Workplace::new("bert");
        let fitted = place.json(&format!(
            "prune dense --pattern {pattern} --values int8 --calibration text.txt --output pruned"
        ));
        assert_eq!(fitted["layers"][0]["pattern"], pattern);
        let report =
            place.json("recover pruned --teacher dense --text text.txt --steps 40 --output out");
        assert!(report["loss"].as_f64() <= report["loss_before"].as_f64(), "{report}");
        assert_eq!(recipes(&place, "out"), recipes(&place, "pruned"));
    }
}

#[test]
fn an_encoder_recovers_on_lines_for_a_time() {
    let place = Workplace::new("bert");
    place.json("prune dense --pattern 4:16 --values int8 --method magnitude --output pruned");
    place.refuses("recover pruned --teacher dense --output out", &["--text"]);
    assert!(gains(
        &place.json("recover pruned --teacher dense --text text.txt --steps 40 --output out")
    ));
    assert_eq!(recipes(&place, "out"), recipes(&place, "pruned"));
    assert!(
        place.json("recover pruned --teacher dense --text text.txt --minutes 0.01 --output timed")
            ["seconds"]
            .as_f64()
            >= Some(0.6)
    );
}

#[test]
fn an_encoder_recovers_on_the_sentences_of_its_lines_too() {
    let place = Workplace::new("bert");
    place.json("prune dense --pattern 4:16 --values int8 --method magnitude --output pruned");
    let tokens = |line: &str| {
        std::fs::write(place.path("lines.txt"), format!("{line}\n").repeat(100)).unwrap();
        let flags = "--text lines.txt --general none --steps 2 --force --output out";
        place.json(&format!("recover pruned --teacher dense {flags}"))["tokens"].as_u64().unwrap()
    };
    // Both have the same tokens, but the first is too short for a sentence.
    assert_eq!(2 * tokens("a b c d e f"), tokens("a   b   c   d   e   f"));
}

#[test]
fn every_family_recovers_and_a_fixed_mask_stays() {
    let zeros = |place: &Workplace, model: &str| {
        let checkpoint = candle_sparse::io::Checkpoint::open(place.path(model)).unwrap();
        let layers = checkpoint.layers().unwrap().into_iter().filter(|layer| layer.is_compressed());
        let weights = layers.map(|layer| {
            checkpoint.sparse_weight(layer.name(), &candle_core::Device::Cpu).unwrap()
        });
        Vec::from_iter(weights.map(|weight| weight.to_csr().unwrap().1))
    };
    let encoders = embedding::cases().into_iter().enumerate().map(|(at, case)| {
        let (place, words) =
            (Workplace::new("llama"), embedding::strings(&case["texts"]).join(" "));
        std::fs::remove_dir_all(place.path("dense")).unwrap();
        embedding::write(&case, "files", &place.path("dense")).unwrap();
        // The first stays a reranker, which trains on pairs. The others embed.
        if at > 0 {
            embedding::write(&case, "added", &place.path("dense")).unwrap();
        }
        let words = Vec::from_iter(words.split(' '));
        let line = |at: usize| {
            [at, at * at / 3, at * 7 / 5].map(|at| words[at % words.len()]).join(" ") + " a\n"
        };
        place.write("text.txt", (0..200).map(line).collect::<String>());
        place
    });
    for place in encoders.chain([Workplace::new("qwen3")]) {
        place.json("prune dense --pattern 2:4 --method magnitude --output pruned");
        let report = place.json(
            "recover pruned --teacher dense --text text.txt --steps 40 --fixed-mask --output out",
        );
        assert!(gains(&report), "{report}");
        assert!(zeros(&place, "out") == zeros(&place, "pruned"));
        assert!(contents(&place.path("out")) != contents(&place.path("pruned")));
    }
}

#[test]
fn a_killed_run_goes_on_to_the_same_file() {
    let place = Workplace::new("llama");
    place.json("prune dense --pattern 2:4 --method magnitude --output pruned");
    // A run must last a second to save its state.
    let was_killed = |line: &String| {
        let _ = std::fs::remove_dir_all(place.path("broken"));
        let mut run =
            place.command(&format!("{line} broken")).stderr(Stdio::null()).spawn().unwrap();
        while !place.path("broken.recovery.safetensors").exists()
            && run.try_wait().unwrap().is_none()
        {
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        run.kill().and_then(|()| run.wait()).unwrap();
        let was_killed = !place.path("broken").exists();
        if !was_killed {
            let _ = std::fs::remove_file(place.path("broken.recovery.safetensors"));
        }
        was_killed
    };
    let line_of = |steps| {
        format!(
            "recover pruned --teacher dense --text text.txt --steps {steps} --device cpu --output"
        )
    };
    let line = [60, 300, 1500, 7500].map(line_of).into_iter().find(was_killed).unwrap();
    place.refuses(&format!("{line} broken"), &["--resume"]);
    place.refuses(&format!("{line} broken --resume --seed 1"), &["another recovery"]);
    assert_eq!(
        place.json(&format!("{line} broken --resume"))["losses"],
        place.json(&format!("{line} whole"))["losses"]
    );
    assert!(contents(&place.path("broken")) == contents(&place.path("whole")));
}

#[test]
fn mistakes_are_refused_before_any_training() {
    let (place, other) = (Workplace::new("llama"), Workplace::new("mistral"));
    place.json("prune dense --pattern 2:4 --method magnitude --output pruned");
    let line = "recover pruned --output out --teacher";
    place.refuses(
        &format!("{line} {}", other.path("dense").display()),
        &["teacher of another shape"],
    );
    place.refuses("recover dense --teacher dense --output out", &["no compressed layer"]);
    place.refuses("recover pruned --teacher dense --output pruned --force", &["holds the input"]);
    place.refuses(&format!("{line} dense --minutes 0"), &["--minutes 0"]);
    place.refuses(&format!("{line} dense --plot curve.jpg"), &[".svg"]);
    place.write("short.txt", "w1 w2");
    place.refuses(&format!("{line} dense --text short.txt"), &["2 tokens"]);
    place.write("out.recovery.safetensors", "the user's");
    place.refuses(&format!("{line} dense --force"), &["not the state of a recovery"]);
    std::fs::remove_file(place.path("out.recovery.safetensors")).unwrap();
    for model in ["dense", "pruned"] {
        let config = std::fs::read_to_string(place.path(&format!("{model}/config.json"))).unwrap();
        let mut config: Value = serde_json::from_str(&config).unwrap();
        (config["intermediate_size"], config["num_hidden_layers"]) =
            (10_000_000.into(), 1000.into());
        place.write(&format!("{model}/config.json"), config.to_string());
    }
    if cfg!(target_os = "linux") {
        place.refuses(&format!("{line} dense"), &["MB of memory"]);
    }
    assert!(!place.path("out").exists());
}

#[test]
fn modernbert_and_a_decoder_that_embeds_are_pruned_recovered_and_run() {
    for (base, words) in
        [("modernbert", ["a", "b", "c", "fur"]), ("decoder", ["w4", "w5", "w6", "w7"])]
    {
        let place = Workplace::new("llama");
        std::fs::remove_dir_all(place.path("dense")).unwrap();
        crate::settings::write(base, &place.path("dense")).unwrap();
        let module = |kind, path| json!({"type": format!("sentence_transformers.models.{kind}"), "path": path});
        place.write(
            "dense/modules.json",
            json!([module("Transformer", ""), module("Pooling", "pool")]).to_string(),
        );
        std::fs::create_dir(place.path("dense/pool")).unwrap();
        place.write("dense/pool/config.json", json!({"pooling_mode": "lasttoken"}).to_string());
        let line =
            |at: usize| [0, 2, 4, 6].map(|shift| words[(at * 37) >> shift & 3]).join(" ") + "\n";
        place.write("text.txt", (0..256).map(line).collect::<String>());
        let report = place
            .json("prune dense --pattern 2:4 --values int8 --calibration text.txt --output pruned");
        assert!(report["agreement"].as_f64() > Some(0.2), "{report}");
        // That fit leaves too little to recover.
        place.json("prune dense --pattern 2:4 --method magnitude --output pruned --force");
        let report =
            place.json("recover pruned --teacher dense --text text.txt --steps 40 --output out");
        assert!(report["loss"].as_f64() < report["loss_before"].as_f64(), "{report}");
        place.json("embed out --text text.txt --output vectors.npy");
        assert_eq!(
            candle_core::Tensor::read_npy(place.path("vectors.npy")).unwrap().dims(),
            [256, 16]
        );
    }
}
