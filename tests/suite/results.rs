//! A command either gives the right result, or fails and leaves the user's files as they were.

use crate::checkpoints::contents;
use crate::command::Workplace;
use crate::{embedding, settings};
use candle_core::{Device, Result, Tensor, safetensors};
use serde_json::Value;

fn encoder() -> Result<Workplace> {
    let place = Workplace::new("llama");
    settings::write("bert", &place.path("ranker"))?;
    for which in ["files", "added"] {
        embedding::write(&embedding::cases()[0], which, &place.path("model"))?;
    }
    Ok(place)
}

#[test]
fn a_score_that_is_no_number_is_an_error() -> Result<()> {
    let place = encoder()?;
    let path = place.path("ranker/model.safetensors");
    let mut tensors = safetensors::load(&path, &Device::Cpu)?;
    let table = tensors.get_mut("bert.embeddings.word_embeddings.weight").unwrap();
    let poison =
        Tensor::from_iter((0..13).map(|row| if row == 7 { f32::NAN } else { 1.0 }), &Device::Cpu)?;
    *table = table.broadcast_mul(&poison.to_dtype(table.dtype())?.unsqueeze(1)?)?;
    safetensors::save(&tensors, &path)?;
    place.write("lines.txt", "a b\nc\nb");
    place.refuses("rank ranker --query a --text lines.txt", &["not finite"]);
    place.refuses("embed ranker --text lines.txt --output out.npy", &["not finite"]);
    Ok(())
}

#[test]
fn carriage_returns_shift_no_row() -> Result<()> {
    let place = encoder()?;
    place.write("lines.txt", "a b\r\r\nc\r\r\n");
    assert_eq!(place.json("embed model --text lines.txt --output out.npy")["texts"], 2);
    place.write("lines.txt", "a\rb\nc\n");
    place.refuses("embed model --text lines.txt --output out.npy", &["line 2", "carriage return"]);
    Ok(())
}

#[test]
fn force_replaces_no_part_of_an_input_and_no_edited_config() -> Result<()> {
    let place = encoder()?;
    let before = contents(&place.path("model/2_Dense"));
    place.refuses(
        "embed model --text text.txt --force --output model/2_Dense/model.safetensors",
        &["a part of it"],
    );
    assert_eq!(contents(&place.path("model/2_Dense")), before);
    let line = "prune dense --pattern 2:4 --method magnitude --output out --force";
    place.run(line).and_then(|_| place.run(line)).unwrap();
    let edited =
        std::fs::read_to_string(place.path("out/config.json"))?.replacen('{', "{\"mine\": 1,", 1);
    place.write("out/config.json", &edited);
    place.refuses(line, &["config.json"]);
    assert_eq!(std::fs::read_to_string(place.path("out/config.json"))?, edited);
    Ok(())
}

#[test]
fn a_layer_that_lacks_any_part_is_refused() -> Result<()> {
    let place = Workplace::new("llama");
    for (values, least) in [("exact", 4), ("int8", 4)] {
        place.json(&format!(
            "prune dense --pattern 2:4 --values {values} --method magnitude --output {values}"
        ));
        let path = place.path(&format!("{values}/model.safetensors"));
        let whole = safetensors::load(&path, &Device::Cpu)?;
        let parts = Vec::from_iter(whole.keys().filter(|name| name.contains("0.mlp.up_proj.")));
        assert!(parts.len() >= least);
        // compressed-tensors has a form without offsets, which say nothing that the mask does not.
        for part in parts.into_iter().filter(|name| !name.ends_with("row_offsets")) {
            let mut rest = whole.clone();
            rest.remove(part);
            safetensors::save(&rest, &path)?;
            place.refuses(&format!("convert {values} out --dense"), &["up_proj"]);
        }
    }
    Ok(())
}

#[test]
fn each_kind_of_model_is_judged_by_its_own_result() -> Result<()> {
    let place = encoder()?;
    settings::write("bert", &place.path("classifier"))?;
    let (path, config) =
        (place.path("classifier/model.safetensors"), place.path("classifier/config.json"));
    let mut tensors = safetensors::load(&path, &Device::Cpu)?;
    for (_, own) in tensors.iter_mut().filter(|(name, _)| name.starts_with("classifier")) {
        *own = Tensor::cat(&[&*own, &own.neg()?], 0)?;
    }
    safetensors::save(&tensors, &path)?;
    let mut keys: Value = serde_json::from_slice(&std::fs::read(&config)?).unwrap();
    keys["num_labels"] = 2.into();
    std::fs::write(config, keys.to_string())?;
    for (model, basis) in
        [("ranker", "order of"), ("classifier", "class of"), ("model", "nearest neighbours")]
    {
        let text = place
            .run(&format!("prune {model} --values int8 --method magnitude --output {model}-8"))
            .unwrap();
        assert!(text.contains(basis), "{text}");
    }
    Ok(())
}

#[test]
fn prune_prints_a_row_for_each_kind_of_layer() {
    let text = Workplace::new("llama")
        .run("prune dense --pattern 2:4 --method magnitude --output out")
        .unwrap();
    assert_eq!(
        text.lines().filter(|line| line.starts_with("model.layers.*.")).count(),
        7,
        "{text}"
    );
    assert!(text.contains("worst error") && !text.contains("layers.0"));
}
