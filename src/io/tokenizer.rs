//! The description of a model's tokenizer.

use super::files::{at, read_json, read_text};
use crate::error::ensure;
use candle_core::Result;
use serde_json::{Value, json};
use std::path::{Path, PathBuf};

/// The text of the folder's `tokenizer.json`, or of one for its `vocab.txt`, and the file that it is from.
pub fn tokenizer_json(folder: &Path) -> Result<(String, PathBuf)> {
    let (whole, words) = (folder.join("tokenizer.json"), folder.join("vocab.txt"));
    match !whole.exists() && words.exists() {
        true => {
            Ok((word_pieces(&words, &folder.join("tokenizer_config.json"))?.to_string(), words))
        }
        false => Ok((read_text(&whole)?, whole)),
    }
}

/// The `tokenizer.json` that transformers makes for a BERT that has only a list of its pieces.
fn word_pieces(words: &Path, settings: &Path) -> Result<Value> {
    let config: Value = match settings.exists() {
        true => read_json(settings)?,
        false => Value::Null,
    };
    let class =
        config["tokenizer_class"].as_str().unwrap_or("BertTokenizer").trim_end_matches("Fast");
    ensure!(
        ["BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer"].contains(&class),
        "{settings:?} names a {class}: expected BERT's beside a vocab.txt, or a tokenizer.json"
    );
    let mut vocab: serde_json::Map<_, _> =
        read_text(words)?.lines().zip(0u32..).map(|(word, id)| (word.into(), id.into())).collect();
    let mark = |name: &str| {
        let given = &config[format!("{name}_token")];
        given
            .as_str()
            .or(given["content"].as_str())
            .map_or(format!("[{}]", name.to_uppercase()), String::from)
    };
    let [unknown, first, last] = ["unk", "cls", "sep"].map(mark);
    for word in [&unknown, &first, &last] {
        ensure!(vocab.contains_key(word), "{words:?} lacks {word:?}: expected BERT's vocabulary");
    }
    let added = |word: &str, id: &Value, is_special: bool| {
        json!({"id": id, "content": word, "special": is_special, "normalized": !is_special,
               "single_word": false, "lstrip": false, "rstrip": false})
    };
    let marks = ["unk", "cls", "sep", "pad", "mask"].map(mark);
    let mut extras: Vec<_> =
        marks.iter().filter_map(|word| Some(added(word, vocab.get(word)?, true))).collect();
    for (id, token) in config["added_tokens_decoder"].as_object().into_iter().flatten() {
        let (word, id) = (
            token["content"].as_str().unwrap_or_default(),
            json!(id.parse::<u32>().map_err(at(settings))?),
        );
        if !marks.iter().any(|mark| mark == word) {
            extras.push(added(word, &id, token["special"] == true));
            vocab.entry(word).or_insert(id);
        }
    }
    let flag = |key: &str| config[key].as_bool().unwrap_or(true);
    Ok(json!({
        "version": "1.0",
        "added_tokens": extras,
        "normalizer": {
            "type": "BertNormalizer", "clean_text": true, "lowercase": flag("do_lower_case"),
            "handle_chinese_chars": flag("tokenize_chinese_chars"), "strip_accents": config["strip_accents"],
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": [&first, &vocab[&first]], "sep": [&last, &vocab[&last]]},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
        "model": {
            "type": "WordPiece", "unk_token": unknown, "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100, "vocab": vocab,
        },
    }))
}
