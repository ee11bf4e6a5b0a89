//! A model's chat template, and the sampling that its `generation_config.json` asks for.

use crate::source::encode;
use anyhow::{Context, Result, anyhow, ensure};
use candle_sparse::tuning::read_text;
use minijinja::{Environment, Error, ErrorKind};
use serde_json::{Value, json};
use std::path::Path;
use tokenizers::Tokenizer;

/// A template that takes more steps than this does not end.
const MOST_STEPS: u64 = 10_000_000;

/// `Null` where there is no such file.
pub fn settings(path: &Path) -> Result<Value> {
    if !path.exists() {
        return Ok(Value::Null);
    }
    serde_json::from_str(&read_text(path)?).with_context(|| format!("{path:?}"))
}

pub struct Template {
    source: String,
    settings: Value,
}

impl Template {
    pub fn of(folder: &Path) -> Result<Option<Self>> {
        let (own, settings) =
            (folder.join("chat_template.jinja"), settings(&folder.join("tokenizer_config.json"))?);
        let stated = &settings["chat_template"];
        let default =
            stated.as_array().into_iter().flatten().find(|entry| entry["name"] == "default");
        let stated = stated
            .as_str()
            .or(default.and_then(|entry| entry["template"].as_str()))
            .map(String::from);
        let source = if own.exists() { Some(read_text(&own)?) } else { stated };
        Ok(source.map(|source| Self { source, settings }))
    }

    fn render(&self, system: Option<&str>, prompt: &str) -> Result<String> {
        let mut jinja = Environment::new();
        jinja.set_trim_blocks(true);
        jinja.set_lstrip_blocks(true);
        jinja.set_fuel(Some(MOST_STEPS));
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        let refusal = |message: String| Error::new(ErrorKind::InvalidOperation, message);
        jinja
            .add_function("raise_exception", move |message: String| Err::<(), _>(refusal(message)));
        jinja.add_function("strftime_now", move |format: &str| {
            jiff::fmt::strtime::format(format, &jiff::Zoned::now())
                .map_err(|error| refusal(error.to_string()))
        });
        let turns = system.map(|text| ("system", text)).into_iter().chain([("user", prompt)]);
        let messages: Vec<_> =
            turns.map(|(role, content)| json!({"role": role, "content": content})).collect();
        let mut context = json!({"messages": messages, "add_generation_prompt": true, "tools": null, "documents": null});
        for (key, token) in self
            .settings
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(key, _)| key.ends_with("_token"))
        {
            if let Some(text) = token.as_str().or(token["content"].as_str()) {
                context[key] = text.into();
            }
        }
        // transformers adds this block, which only marks the assistant's turns for training.
        let source = [(" generation ", " if true "), (" endgeneration ", " endif ")].iter().fold(
            self.source.clone(),
            |source, (from, to)| {
                ["%", "%-"].iter().fold(source, |source, open| {
                    source.replace(&format!("{{{open}{from}"), &format!("{{{open}{to}"))
                })
            },
        );
        jinja.render_str(&source, context).map_err(|error| anyhow!("the chat template: {error}"))
    }

    /// The tokens of a conversation, up to where the model answers.
    pub fn tokens(
        &self,
        tokenizer: &Tokenizer,
        system: Option<&str>,
        prompt: &str,
    ) -> Result<Vec<u32>> {
        let marks: Vec<_> = tokenizer
            .get_added_tokens_decoder()
            .into_values()
            .filter(|token| token.special)
            .collect();
        let has_mark = |text: &str| marks.iter().any(|mark| text.contains(&mark.content));
        if !has_mark(prompt) && !system.is_some_and(has_mark) {
            return encode(tokenizer, &self.render(system, prompt)?, false);
        }
        // What the user wrote stays text, even where it spells a token that would end their turn.
        let mut literal = tokenizer.clone();
        literal.set_encode_special_tokens(true);
        let (mut tokens, frame) =
            (Vec::new(), self.render(system.map(|_| "\0system\0"), "\0user\0")?);
        for (index, part) in frame.split('\0').enumerate() {
            ensure!(
                index % 2 == 0 || ["system", "user"].contains(&part),
                "the chat template changes its messages: expected a prompt with no special token"
            );
            tokens.extend(match (index % 2, part) {
                (0, _) => encode(tokenizer, part, false),
                (_, "user") => encode(&literal, prompt, false),
                _ => encode(&literal, system.unwrap_or_default(), false),
            }?);
        }
        Ok(tokens)
    }
}
