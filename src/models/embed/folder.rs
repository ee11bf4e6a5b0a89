//! The files in which sentence-transformers describes a model.

use crate::error::ensure;
use crate::io::files::read_json;
use candle_core::Result;
use serde_json::Value;
use std::path::{Component, Path, PathBuf};

/// `Null` where there is no such file.
pub fn json(path: &Path) -> Result<Value> {
    if path.is_file() { read_json(path) } else { Ok(Value::Null) }
}

pub struct Folder {
    /// Where the encoder is.
    pub encoder: PathBuf,
    /// The modules after it: each one's class, and its folder.
    pub modules: Vec<(String, PathBuf)>,
    /// Of the encoder's module, and of the whole.
    pub settings: Value,
    pub general: Value,
}

impl Folder {
    pub fn open(root: &Path) -> Result<Self> {
        ensure!(root.is_dir(), "{root:?} is no folder: expected that of a model");
        let (list, mut modules) = (root.join("modules.json"), Vec::new());
        for module in json(&list)?.as_array().into_iter().flatten() {
            let (class, path) = (
                module["type"].as_str().unwrap_or(""),
                Path::new(module["path"].as_str().unwrap_or("")),
            );
            ensure!(
                class.starts_with("sentence_transformers.")
                    && path.components().all(|part| matches!(part, Component::Normal(_))),
                "{list:?} has the module {module}: expected one of sentence-transformers' own, inside the folder"
            );
            modules.push((class.rsplit('.').next().unwrap_or(class).to_string(), root.join(path)));
        }
        let (class, encoder) = if modules.is_empty() {
            ("Transformer".into(), root.into())
        } else {
            modules.remove(0)
        };
        ensure!(class == "Transformer", "{list:?} starts with a {class}: expected a Transformer");
        let named = ["bert", "roberta", "distilbert", "camembert", "xlm-roberta"]
            .map(|name| encoder.join(format!("sentence_{name}_config.json")));
        let path = named.iter().find(|path| path.exists()).unwrap_or(&named[0]);
        let settings = json(path)?;
        for key in [
            "processing_kwargs",
            "query_length",
            "document_length",
            "query_expansion",
            "model_args",
            "model_kwargs",
            "tokenizer_args",
            "processor_kwargs",
            "config_args",
            "config_kwargs",
        ] {
            let is_unset = settings[key].is_null()
                || settings[key]
                    .as_object()
                    .is_some_and(|map| map.keys().all(|key| key == "trust_remote_code"));
            ensure!(is_unset, "{path:?} sets {key}: expected a model without");
        }
        Ok(Self {
            encoder,
            modules,
            settings,
            general: json(&root.join("config_sentence_transformers.json"))?,
        })
    }

    /// The text of a prompt or, without a name, of the one that the model uses unasked.
    pub fn prompt(&self, name: Option<&str>) -> Result<String> {
        let Some(name) = name.or(self.general["default_prompt_name"].as_str()) else {
            return Ok(String::new());
        };
        let prompts = self.general["prompts"]
            .as_object()
            .into_iter()
            .flat_map(|prompts| prompts.keys().map(String::as_str));
        // Every model has these two, which may be empty.
        let known: std::collections::BTreeSet<_> = prompts.chain(["query", "document"]).collect();
        ensure!(known.contains(name), "the prompt name {name:?}: expected one of {known:?}");
        Ok(self.general["prompts"][name].as_str().unwrap_or("").into())
    }
}
