//! The command line, run as a user runs it, on a tiny model.

use crate::checkpoints::contents;
use crate::support::{assert_error, assert_same};
use crate::tiny::{Tiny, VOCABULARY};
use candle_core::{DType, Device, safetensors};
use serde_json::{Value, json};
use std::path::PathBuf;
use std::process::Command;

pub struct Workplace(tempfile::TempDir);

impl Workplace {
    /// With a model in `dense`, and 600 tokens in `text.txt`.
    pub fn new(family: &str) -> Self {
        let place = Self(tempfile::tempdir().unwrap());
        Tiny::new(family).unwrap().save(&place.path("dense"), DType::BF16).unwrap();
        let vocab: serde_json::Map<_, _> =
            (0..VOCABULARY).map(|id| (format!("w{id}"), id.into())).collect();
        let model = json!({"type": "WordLevel", "vocab": vocab, "unk_token": "w0"});
        let splitter = json!({"type": "Split", "pattern": {"Regex": "[ \n]"}, "behavior": "Removed", "invert": false});
        place.write(
            "dense/tokenizer.json",
            json!({"version": "1.0", "model": model, "pre_tokenizer": splitter}).to_string(),
        );
        place.write(
            "text.txt",
            (0..300).map(|at| format!("w{} w{}\n", at * at % 47, at % 50)).collect::<String>(),
        );
        place
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), contents).unwrap();
    }

    /// What it printed: stdout if it succeeded, and otherwise stderr.
    pub fn run(&self, line: &str) -> Result<String, String> {
        self.run_with(line, &[("HF_HUB_OFFLINE", "1")])
    }

    pub fn run_with(&self, line: &str, environment: &[(&str, &str)]) -> Result<String, String> {
        let output = self.output(line, environment);
        let text = |bytes| String::from_utf8(bytes).unwrap();
        if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
    }

    /// The warnings of a run that succeeds.
    pub fn stderr(&self, line: &str, environment: &[(&str, &str)]) -> String {
        let output = self.output(line, environment);
        assert!(output.status.success(), "{line}: {output:?}");
        String::from_utf8(output.stderr).unwrap()
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_candle-sparse"));
        command
            .args(line.split(' ').filter(|word| !word.is_empty()))
            .current_dir(self.0.path())
            .env("HF_HUB_CACHE", self.path("cache"));
        command
    }

    fn output(&self, line: &str, environment: &[(&str, &str)]) -> std::process::Output {
        let output = self.command(line).envs(environment.iter().copied()).output().unwrap();
        assert!(output.status.code().is_some_and(|code| code <= 2), "{line}: {output:?}");
        output
    }

    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{line} --json")).unwrap()).unwrap()
    }

    #[track_caller]
    pub fn refuses(&self, line: &str, words: &[&str]) {
        assert_error(self.run(line), words);
    }
}

#[test]
fn a_model_is_pruned_inspected_evaluated_and_run() {
    let place = Workplace::new("llama");
    let report = place.json("prune dense --pattern 2:4 --output out --calibration text.txt --windows 8 --window 64 --prompt w3");
    assert_eq!(report["layers"].as_array().unwrap().len(), 14);
    assert!(report["bytes_after"].as_u64() < report["bytes_before"].as_u64());
    assert!(report["text"].as_str().unwrap().starts_with(" w"));
    assert_eq!(
        contents(&place.path("out"))["tokenizer.json"],
        contents(&place.path("dense"))["tokenizer.json"]
    );
    let layers = &place.json("inspect out --plot out.png")["layers"];
    assert_eq!((&layers[0]["pattern"], &layers[1]["pattern"]), (&json!("0"), &json!("2:4")));
    assert!(std::fs::read(place.path("out.png")).unwrap().starts_with(b"\x89PNG"));

    let evaluated = place.json("eval out --text text.txt --windows 3 --window 100");
    assert_eq!(evaluated["tokens"], 300);
    place.write(
        "windows.txt",
        format!(
            "\u{feff}{}",
            std::fs::read_to_string(place.path("text.txt")).unwrap().replace('\n', "\r\n")
        ),
    );
    assert_eq!(place.json("eval out --text windows.txt --windows 3 --window 100"), evaluated);
    let text =
        place.json("generate out --prompt w3 --tokens 9")["text"].as_str().unwrap().to_string();
    assert!(
        place
            .run("generate out --prompt w3 --tokens 9")
            .unwrap()
            .starts_with(&format!("w3{text}\n\n9 tokens, "))
    );

    place.run("convert out zeros --dense").unwrap();
    place.run("convert zeros again").unwrap();
    assert_eq!(contents(&place.path("again")), contents(&place.path("out")));
}

#[test]
fn the_same_seed_gives_the_same_file() {
    let place = Workplace::new("mistral");
    let [first, second, other] = [1, 1, 2].map(|seed| {
        place.run(&format!("prune dense --pattern 50% --output out --windows 3 --window 40 --force --seed {seed}")).unwrap();
        contents(&place.path("out"))
    });
    assert!(first == second && first != other);
}

#[test]
fn filters_choose_layers_and_a_tied_head_leaves_the_embedding_whole() {
    let place = Workplace::new("llama");
    let line = "prune dense --pattern 0.5 --output out --windows 2 --window 50 --include lm_head --include *mlp* --exclude *.0.*";
    let report = place.json(line);
    let names: Vec<_> = report["layers"]
        .as_array()
        .unwrap()
        .iter()
        .map(|layer| layer["name"].as_str().unwrap())
        .collect();
    assert_eq!(
        names,
        [
            "model.layers.1.mlp.gate_proj",
            "model.layers.1.mlp.up_proj",
            "model.layers.1.mlp.down_proj",
            "lm_head"
        ]
    );
    let [before, after] = ["dense", "out"].map(|name| {
        safetensors::load(place.path(name).join("model.safetensors"), &Device::Cpu).unwrap()
    });
    assert_same(
        &after["model.embed_tokens.weight"],
        &before["model.embed_tokens.weight"],
        "the embedding",
    );
    assert!(
        place.json("eval out --text text.txt --windows 1")["perplexity"].as_f64().unwrap() > 1.0
    );
}

#[test]
fn mistakes_are_named_and_write_nothing() {
    let (place, encoder) = (Workplace::new("llama"), Workplace::new("bert"));
    let prune = |rest: &str| format!("prune dense --pattern 0.5 --output out {rest}");
    place.refuses(&prune("--calibration text.txt"), &["600 tokens", "4096"]);
    place.refuses(&prune("--calibration missing.txt"), &["missing.txt"]);
    place.refuses(&prune("--include *.mpl.*"), &["*.mpl.*", "no layer"]);
    place.refuses(&prune("--window 500"), &["500", "128"]);
    place.refuses(&prune("--device tpu"), &["tpu", "cuda"]);
    place.refuses("prune dense --pattern 5:4 --output out", &["5:4"]);
    place.refuses("prune ./nowhere --pattern 0.5 --output out", &["nowhere", "folder"]);
    place.refuses("prune dense --pattern 0.5 --output dense --force", &["holds the input"]);
    place.refuses("convert dense out", &["zeros"]);
    encoder.refuses(&prune("--seed 1"), &["--calibration"]);
    encoder.refuses("generate dense --prompt w1", &["BERT"]);
    assert_eq!(contents(place.0.path()).len(), 2);
    encoder.run(&prune("--calibration text.txt --windows 4")).unwrap();
}

#[test]
fn force_replaces_a_model_and_nothing_else() {
    let place = Workplace::new("llama");
    let line = "prune dense --pattern 0.5 --method magnitude --output out --force";
    place.write("dense/extra.json", "{}");
    place.run(line).unwrap();
    place.run(line).unwrap();
    place.write("out/notes.txt", "mine");
    place.refuses(line, &["notes.txt", "delete"]);
    assert_eq!(contents(&place.path("out"))["notes.txt"], b"mine");
}

#[test]
fn a_model_comes_back_after_a_kill_between_the_renames() {
    let place = Workplace::new("llama");
    let line = "prune dense --pattern 0.5 --method magnitude --output out";
    place.run(line).unwrap();
    let before = contents(&place.path("out"));
    std::fs::create_dir(place.path(".out.partial-x")).unwrap();
    std::fs::rename(place.path("out"), place.path(".out.partial-x/old")).unwrap();
    place.refuses(line, &["--force"]);
    assert_eq!(contents(&place.path("out")), before);
}

#[test]
fn text_reads_alike_with_any_line_end_or_is_refused() {
    let place = Workplace::new("llama");
    let line = |name: &str| format!("eval dense --text {name} --windows 2 --window 50");
    let text = std::fs::read_to_string(place.path("text.txt")).unwrap();
    place.write("mac.txt", text.replace('\n', "\r"));
    assert_eq!(place.json(&line("mac.txt")), place.json(&line("text.txt")));
    place.write("wide.txt", text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    place.refuses(&line("wide.txt"), &["UTF-16"]);
    place.write("latin.txt", b"caf\xe9 w1");
    place.refuses(&line("latin.txt"), &["UTF-8"]);
    place.write("cut.txt", "w1 \u{20ac}\u{20ac}\u{20ac}\u{20ac} ".repeat(400));
    assert_eq!(place.json(&line("cut.txt"))["tokens"], 100);
    place.write("mac.mtx", "%%MatrixMarket matrix coordinate real general\r1 1 0\r");
    place.refuses("inspect mac.mtx", &["CR"]);
}

#[test]
fn a_config_that_does_not_fit_its_weights_is_refused() {
    let place = Workplace::new("llama");
    let config: Value =
        serde_json::from_slice(&contents(&place.path("dense"))["config.json"]).unwrap();
    let prune = "prune dense --pattern 0.5 --output out --calibration text.txt --windows 1";
    for (field, value, line, words) in [
        ("num_hidden_layers", json!(1), prune, "no part of the model"),
        ("head_dim", json!(1 << 24), prune, "4096"),
        ("rms_norm_eps", json!(-1), prune, "eps"),
        (
            "quantization_config",
            json!({"quant_method": "gptq"}),
            "convert dense out --dense",
            "gptq",
        ),
    ] {
        let mut config = config.clone();
        config[field] = value;
        place.write("dense/config.json", config.to_string());
        place.refuses(line, &[words]);
    }
}

#[test]
fn the_cache_serves_when_the_hub_is_down_or_off() {
    let (place, commit) = (Workplace::new("llama"), "a".repeat(40));
    for folder in ["refs", "snapshots"] {
        std::fs::create_dir_all(place.path("cache/models--some--model").join(folder)).unwrap();
    }
    place.write("cache/models--some--model/refs/main", &commit);
    let snapshot = place.path("cache/models--some--model/snapshots").join(commit);
    std::fs::rename(place.path("dense"), snapshot).unwrap();
    let hub = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", hub.local_addr().unwrap());
    std::thread::spawn(move || hub.incoming().for_each(drop));

    let down = [("HF_HUB_OFFLINE", "0"), ("HF_ENDPOINT", &address), ("NO_PROXY", "127.0.0.1")];
    let offline = place.run("inspect some/model").unwrap();
    assert!(offline.contains("up_proj"));
    assert_eq!(place.run_with("inspect some/model", &down).unwrap(), offline);
    place.refuses("inspect other/model", &["other/model", "HF_HUB_OFFLINE"]);
    assert_error(place.run_with("inspect other/model", &down), &["other/model", "did not serve"]);
}

#[test]
fn a_sliding_window_of_nothing_is_refused() {
    let mut tiny = Tiny::new("mistral").unwrap();
    tiny.config["sliding_window"] = 0.into();
    let place = Workplace::new("mistral");
    place.write("dense/config.json", tiny.config.to_string());
    place.refuses("generate dense --prompt w1", &["sliding_window is 0"]);
}

#[test]
fn matrix_files_convert_and_names_stay_text() {
    let place = Workplace::new("llama");
    place.write("a.mtx", "%%MatrixMarket matrix coordinate real general\n2 3 1\n2 3 1.5\n");
    for line in ["convert a.mtx b.npz", "convert b.npz c.mtx.gz", "convert c.mtx.gz d.mtx"] {
        place.run(line).unwrap();
    }
    assert_eq!(contents(place.0.path())["d.mtx"], contents(place.0.path())["a.mtx"]);
    assert_eq!(place.json("inspect b.npz")["layers"][0]["nnz"], 1);
    place.refuses("convert a.mtx b.npz", &["--force"]);

    let tensor = candle_core::Tensor::ones((2, 2), DType::F32, &Device::Cpu).unwrap();
    tensor.save_safetensors("<b>&\u{1b}[2J.weight", place.path("odd.safetensors")).unwrap();
    assert!(
        place.run("inspect odd.safetensors --plot odd.svg").unwrap().contains("<b>&\\u{1b}[2J")
    );
    assert!(
        std::fs::read_to_string(place.path("odd.svg"))
            .unwrap()
            .contains(">&lt;b&gt;&amp;\\u{1b}[2J<")
    );
}

#[test]
fn calibration_that_repeats_itself_gets_a_warning() {
    let place = Workplace::new("llama");
    place.write("same.txt", "w5 w6 w7 ".repeat(200));
    let line = |name| {
        format!(
            "prune dense --pattern 0.5 --output out --force --windows 4 --window 64 --calibration {name}"
        )
    };
    assert!(place.stderr(&line("same.txt"), &[]).contains("warning: the calibration repeats"));
    assert!(!place.stderr(&line("text.txt"), &[]).contains("warning"));
}

#[test]
fn calibration_starts_each_window_as_generate_starts_a_prompt() {
    let (plain, marked) = (Workplace::new("llama"), Workplace::new("llama"));
    let mut tokenizer: Value =
        serde_json::from_slice(&contents(&marked.path("dense"))["tokenizer.json"]).unwrap();
    let single = json!([{"SpecialToken": {"id": "w1", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
    let marks = json!({"w1": {"id": "w1", "ids": [1], "tokens": ["w1"]}});
    tokenizer["post_processor"] = json!({"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": marks});
    marked.write("dense/tokenizer.json", tokenizer.to_string());
    marked.write("text.txt", "w5 w6 w7 w8 w9 w10");
    plain.write("text.txt", "w1 w5 w6 w7 w1 w8 w9 w10");
    let line =
        "prune dense --pattern 0.5 --output out --windows 2 --window 4 --calibration text.txt";
    assert_eq!(marked.json(line)["layers"], plain.json(line)["layers"]);
}

#[test]
fn bench_times_the_dense_model_in_the_same_bits() {
    let rows = &Workplace::new("llama").json("bench dense --device cpu")["models"];
    assert_eq!(rows[1]["name"], "dense, packed");
    assert!(rows[1]["bytes"].as_u64() < rows[0]["bytes"].as_u64());
}

#[test]
fn quantized_models_are_written_inspected_run_and_expanded() {
    let place = Workplace::new("llama");
    let perplexity = |model: &str| {
        place.json(&format!("eval {model} --text text.txt --windows 4 --window 64"))["perplexity"]
            .as_f64()
            .unwrap()
    };
    let dense = perplexity("dense");
    for (recipe, precision, skips) in [
        ("--pattern 0 --values int8", "int8", false),
        ("--pattern 2:4 --values INT4 --method sparsegpt", "int4", false),
        ("--values int4 --skip-inputs 25%", "int4", true),
        ("--skip-inputs 0.25 --method magnitude", "exact", true),
    ] {
        place.json(&format!("prune dense {recipe} --calibration text.txt --windows 4 --window 64 --output out --force"));
        let mut skipping = 0;
        for layer in place.json("inspect out")["layers"].as_array().unwrap() {
            let is_chosen = layer["name"].as_str().unwrap().contains("layers");
            let of_head = if precision == "exact" { "exact" } else { "int8" };
            assert_eq!(layer["precision"], if is_chosen { precision } else { of_head }, "{recipe}");
            assert!(layer["input_threshold"].is_null() || is_chosen, "{recipe}");
            skipping += usize::from(layer["input_threshold"].is_f64());
        }
        assert!(if skips { skipping >= 4 } else { skipping == 0 }, "{recipe}");
        place.json("convert out plain --dense --force");
        let (quantized, expanded) = (perplexity("out"), perplexity("plain"));
        assert!(
            (quantized / expanded - 1.0).abs() < if skips { 0.1 } else { 0.01 },
            "{recipe}: {quantized}, {expanded}"
        );
        assert!(
            precision != "int8" || (quantized / dense - 1.0).abs() < 0.01,
            "{quantized} beside {dense}"
        );
    }
    assert_error(
        place.run("prune dense --values fp8 --skip-inputs 0.2 --output new"),
        &["fp8", "int8"],
    );
    assert_error(
        place.run("prune dense --pattern 2:4 --skip-inputs 0.2 --output new"),
        &["--pattern 0"],
    );
    assert_error(place.run("prune dense --skip-inputs 1 --output new"), &["below 1"]);
    assert!(!place.path("new").exists());
}

#[test]
fn chat_applies_the_template_and_the_models_sampling() {
    let place = Workplace::new("llama");
    place.refuses("generate dense --prompt w5 --chat", &["no chat template"]);
    let template = "{{ bos_token }} {% for turn in messages %}\n{{ 'w2' if turn.role.startswith('sys') else 'w3' }} {{ turn['content'] | trim }} {% endfor %}\n{% if add_generation_prompt %}w4{% endif %}";
    place.write(
        "dense/tokenizer_config.json",
        json!({"chat_template": template, "bos_token": {"content": "w1"}}).to_string(),
    );
    place.write(
        "dense/generation_config.json",
        json!({"repetition_penalty": 1.5, "max_new_tokens": 9}).to_string(),
    );
    let answer = place.json("generate dense --prompt w5 --chat --system w6");
    let by_hand = place.json("generate dense --prompt w1\nw2\nw6\nw3\nw5\nw4 --temperature 0 --repetition-penalty 1.5 --tokens 9");
    assert_eq!(
        (&answer["text"], &answer["prompt_tokens"], &answer["tokens"]),
        (&by_hand["text"], &json!(6), &json!(9))
    );
    assert!(place.stderr("generate dense --prompt w5 --tokens 1", &[]).contains("--chat"));
    place.write("dense/chat_template.jinja", "{{ raise_exception('no system here') }}");
    place.refuses("generate dense --prompt w5 --chat", &["template", "no system here"]);
}

#[test]
fn bench_gives_a_row_for_each_prompt() {
    let place = Workplace::new("llama");
    place.refuses("bench dense --prompt-tokens 129", &["129", "128"]);
    let report = place.json("bench dense --as-stored --prompt-tokens 8 --prompt-tokens 128");
    let rows = report["models"]
        .as_array()
        .unwrap()
        .iter()
        .map(|row| (row["prompt_tokens"].as_u64(), row["decode_tokens_per_second"].is_f64()));
    assert_eq!(Vec::from_iter(rows), [(Some(8), true), (Some(128), false)]);
}
