//! Embedding and ranking, against what sentence-transformers gives for the same folders.

use crate::command::Workplace;
use crate::support::*;
use candle_core::{Device, Result, Tensor};
use candle_sparse::models::{Embedder, Ranker};
use serde_json::{Value, json};
use std::path::Path;

on_every_device!(folders_give_the_vectors_and_scores_of_sentence_transformers);

const FIXTURES: &str = "tests/fixtures/peers";

pub fn cases() -> Vec<Value> {
    let text = std::fs::read_to_string(format!("{FIXTURES}/encoders.jsonl")).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub fn strings(list: &Value) -> Vec<&str> {
    list.as_array().unwrap().iter().map(|text| text.as_str().unwrap()).collect()
}

/// `which` is `files` for the classifier, and `added` for what makes it an embedder.
pub fn write(case: &Value, which: &str, folder: &Path) -> Result<()> {
    for (name, contents) in case[which].as_object().unwrap() {
        std::fs::create_dir_all(folder.join(name).parent().unwrap())?;
        std::fs::write(folder.join(name), contents.to_string())?;
    }
    std::fs::write(folder.join("vocab.txt"), strings(&case["words"]).join("\n"))?;
    std::fs::copy(
        format!("{FIXTURES}/{}.safetensors", case["family"].as_str().unwrap()),
        folder.join("model.safetensors"),
    )?;
    if folder.join("2_Dense").exists() {
        std::fs::copy(
            format!("{FIXTURES}/dense_module.safetensors"),
            folder.join("2_Dense/model.safetensors"),
        )?;
    }
    Ok(())
}

fn matrix(rows: &Value) -> Result<Tensor> {
    Tensor::new(serde_json::from_value::<Vec<Vec<f32>>>(rows.clone()).unwrap(), &Device::Cpu)
}

fn folders_give_the_vectors_and_scores_of_sentence_transformers(device: &Device) -> Result<()> {
    let tolerance = if device.is_cpu() { 5e-4 } else { 2e-2 };
    for case in cases() {
        let (folder, texts, family) =
            (tempfile::tempdir()?, strings(&case["texts"]), &case["family"]);
        write(&case, "files", folder.path())?;
        let (scores, cut) = Ranker::load(&folder, device)?.score("d e", &texts)?;
        assert_within(&scores.t()?, &matrix(&json!([case["scores"]]))?, tolerance, family);
        assert_eq!(cut, 1);
        write(&case, "added", folder.path())?;
        let embedder = Embedder::load(&folder, device)?;
        assert_within(&embedder.embed(&texts)?, &matrix(&case["plain"])?, tolerance, family);
        // So many that each core takes batches of its own.
        let (many, cut) = embedder.embed_and_count_cuts(&texts.repeat(70))?;
        assert_within(&many, &matrix(&case["plain"])?.repeat((70, 1))?, tolerance, family);
        assert_eq!((cut, embedder.embed(&[])?.dims()), (70, &[0, embedder.width()][..]));
        let prompted = embedder.with_prompt_name("query")?;
        assert_within(&prompted.embed(&texts)?, &matrix(&case["query"])?, tolerance, family);
        assert_error(prompted.with_prompt_name("nope"), &["nope", "query"]);
        assert_error(Embedder::load(&folder, device)?.with_max_tokens(1000), &["1000", "context"]);
    }
    Ok(())
}

fn workplace(case: &Value) -> Result<Workplace> {
    let place = Workplace::new("llama");
    write(case, "files", &place.path("ranker"))?;
    ["files", "added"]
        .into_iter()
        .try_for_each(|which| write(case, which, &place.path("model")))?;
    let line = |at: usize| {
        (0..3 + at % 9)
            .map(|word| {
                ["a ", "b ", "c ", "d ", "e ", "f "][(at * at * (word + 1) + at / (word + 2)) % 6]
            })
            .collect::<String>()
            + "\n"
    };
    place.write("lines.txt", (0..60).map(line).collect::<String>());
    Ok(place)
}

#[test]
fn embed_keeps_every_line_as_users_save_them() -> Result<()> {
    let case = &cases()[0];
    let (place, texts) = (workplace(case)?, strings(&case["texts"]));
    for (text, output) in [
        (texts.join("\n"), "a.npy"),
        (format!("\u{feff}{}\r\n", texts.join("\r\n")), "a.npy"),
        (texts.join("\r") + "\r", "a.safetensors"),
    ] {
        place.write("in.txt", text);
        let report = place.json(&format!("embed model --text in.txt --output {output}"));
        assert!(
            report["texts"] == 4
                && report["cut"] == 1
                && report["texts_per_second"].as_f64() > Some(0.0),
            "{report}"
        );
        let rows = match output {
            "a.npy" => Tensor::read_npy(place.path(output))?,
            _ => candle_core::safetensors::load(place.path(output), &Device::Cpu)?["embeddings"]
                .clone(),
        };
        assert_within(&rows, &matrix(&case["plain"])?, 5e-4, output);
    }
    Tensor::new(&[1f32], &Device::Cpu)?.write_npy(place.path("mine.npy"))?;
    place.write("bad.txt", b"a\n\xff\n");
    for (rest, words) in [
        ("--text in.txt --output mine.npy", &["mine.npy", "--force"][..]),
        ("--text in.txt --output model/model.safetensors --force", &["a part of it"]),
        ("--text in.txt --output out.csv", &[".npy"]),
        ("--text bad.txt --output out.npy", &["line 2", "UTF-8"]),
    ] {
        assert_error(place.run(&format!("embed model {rest}")), words);
    }
    assert!(!place.path("out.npy").exists());
    assert_eq!(place.json("embed model --text - --output out.npy")["texts"], 0);

    let (ranked, mut order) =
        (place.json("rank ranker --query d\te --text in.txt --top 3"), vec![1, 2, 3, 4]);
    order.sort_by(|&a, &b| {
        case["scores"][b - 1].as_f64().partial_cmp(&case["scores"][a - 1].as_f64()).unwrap()
    });
    let [logit, score] = [&ranked["results"][0]["score"], &case["scores"][order[0] - 1]]
        .map(|own| own.as_f64().unwrap());
    assert!(
        (1.0 / (1.0 + (-logit).exp()) - score).abs() < 1e-3,
        "{logit} is not the logit of {score}"
    );
    assert_eq!(
        json!(Vec::from_iter(
            ranked["results"].as_array().unwrap().iter().map(|result| &result["line"])
        )),
        json!(order[..3])
    );
    Ok(())
}

#[test]
fn every_encoder_is_calibrated_and_judged() -> Result<()> {
    for case in cases() {
        let place = workplace(&case)?;
        let agreement = |recipe: &str| {
            let report = place.json(&format!(
                "prune model {recipe} --calibration lines.txt --output out --force"
            ));
            // The block's six layers, and the table of words.
            assert_eq!(report["layers"].as_array().unwrap().len(), 7, "{}", case["family"]);
            place.json("eval out --against model --text lines.txt")["agreement"].as_f64().unwrap()
        };
        let (quantized, sparse) =
            (agreement("--values int8"), agreement("--pattern 4:16 --values int8"));
        // Random weights put many neighbours close to a tie, and plain AVX2 rounds inputs to seven bits.
        assert!(
            quantized > 0.85 && sparse > 0.3 && sparse < quantized,
            "{}: {quantized}, {sparse}",
            case["family"]
        );
    }
    let place = Workplace::new("llama");
    place.run("prune dense --pattern 0.5 --method magnitude --output out").unwrap();
    let agreement = |model| {
        place.json(&format!("eval {model} --against dense --text text.txt --windows 2"))["agreement"].as_f64().unwrap()
    };
    assert!(agreement("dense") == 1.0 && agreement("out") < 1.0);
    Ok(())
}

#[test]
fn ndcg_discounts_by_rank() -> Result<()> {
    let place = workplace(&cases()[3])?;
    place.write("documents.txt", "a a a\nf e d\n");
    place.write("queries.txt", "a a a\nf e d\nb\n");
    place.write("relevant.tsv", "query,document\r\n1\t1\r\n\r\n2, 1\r\n");
    let line = "eval model --documents documents.txt --queries queries.txt --relevant relevant.tsv";
    let report = place.json(line);
    assert!(
        (report["ndcg"].as_f64().unwrap() - 50.0 * (1.0 + 1.0 / 3f64.log2())).abs() < 1e-9
            && report["recall"] == 100.0,
        "{report}"
    );
    place.write("relevant.tsv", "0\t1\n");
    assert_error(place.run(line), &["line 1", "from 1"]);
    Ok(())
}
