//! The files in which sentence-transformers describes a model.

use crate::error::{ensure, fail};
use crate::format::text::{Settings, parse_json, read_text};
use crate::io::files::at;
use candle_core::Result;
use std::path::{Component, Path, PathBuf};

/// The keys of the first module that change its result, and that we do not follow.
const REFUSED: [&str; 11] = [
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
    "tokenizer_name_or_path",
];

pub struct Folder {
    /// Where the transformer is.
    pub transformer: PathBuf,
    /// The modules after it: each one's class, and its folder.
    pub modules: Vec<(String, PathBuf)>,
    /// Whether a `modules.json` describes it. Otherwise sentence-transformers reads none of its other files.
    pub is_described: bool,
    /// Of the transformer's module.
    pub settings: Settings,
    /// Of the whole model.
    pub general: Settings,
}

impl Folder {
    pub fn open(root: &Path) -> Result<Self> {
        ensure!(root.is_dir(), "{root:?} is no folder: expected that of a model");
        let (list, mut modules) = (root.join("modules.json"), Vec::new());
        if !list.exists() {
            return Ok(Self::plain(root));
        }
        for module in
            parse_json(&read_text(&list)?).map_err(at(&list))?.as_array().into_iter().flatten()
        {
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
        let transformer = match modules.first() {
            Some((class, _)) if class == "Transformer" => modules.remove(0).1,
            first => fail!(
                "{list:?} starts with {}: expected a Transformer",
                first.map_or("no module", |first| &first.0)
            ),
        };
        let named =
            ["bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"]
                .map(|name| transformer.join(format!("sentence_{name}_config.json")));
        let mut settings =
            Settings::read(named.iter().find(|path| path.exists()).unwrap_or(&named[0]))?;
        for arguments in settings.values.values_mut().filter_map(|value| value.as_object_mut()) {
            arguments.remove("trust_remote_code");
        }
        settings.refuse(&REFUSED)?;
        let general = Settings::read(&root.join("config_sentence_transformers.json"))?;
        Ok(Self { transformer, modules, is_described: true, settings, general })
    }

    /// A folder of transformers alone.
    pub fn plain(root: &Path) -> Self {
        let (settings, general) = Default::default();
        Self {
            transformer: root.into(),
            modules: Vec::new(),
            is_described: false,
            settings,
            general,
        }
    }

    /// The class of sentence-transformers that saved it.
    pub fn class(&self) -> &str {
        self.general["model_type"].as_str().unwrap_or("SentenceTransformer")
    }

    /// Refuses a transformer that is set to another `task`, or to give something other than its `output` under the
    /// `name` that the next module takes.
    pub fn check_output(&self, [task, output, name]: [&str; 3]) -> Result<()> {
        let Self { settings, .. } = self;
        let own = settings.get_or("transformer_task", task.to_string())?;
        ensure!(own == task, "{}: the transformer_task is {own}: expected {task}", settings.name);
        if let Some(all) = settings["modality_config"].as_object() {
            let used = all.get("message").or(all.get("text")).unwrap_or(&serde_json::Value::Null);
            ensure!(
                used["method"] == "forward"
                    && used["method_output_name"] == output
                    && used["format"] != "structured"
                    && settings["module_output_name"] == name,
                "{}: the modality_config {used}: expected plain text, whose {output} from `forward` is the module's {name}",
                settings.name
            );
        }
        Ok(())
    }

    /// Whether each text goes into the tokenizer's chat template, if that has one.
    pub fn takes_messages(&self) -> bool {
        !self.is_described || !self.settings["modality_config"]["message"].is_null()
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
