//! Chat templates, with what transformers adds to Jinja.

use super::Tokenizer;
use crate::format::text::read_text;
use candle_core::Result;
use minijinja::value::{Kwargs, Rest, Value, ValueKind};
use minijinja::{Environment, Error, ErrorKind};

/// A template that takes more steps than this does not end.
const MOST_STEPS: u64 = 10_000_000;

pub struct Template {
    source: String,
    /// The special tokens, by their keys.
    variables: serde_json::Value,
}

impl Tokenizer {
    pub(crate) fn template(&self) -> Result<Option<Template>> {
        let stated = &self.settings["chat_template"];
        let default =
            stated.as_array().into_iter().flatten().find(|entry| entry["name"] == "default");
        let stated = default.map_or(stated, |entry| &entry["template"]).as_str().map(String::from);
        let files = ["additional_chat_templates/default.jinja", "chat_template.jinja"]
            .map(|name| self.folder.join(name));
        let source = files
            .iter()
            .find(|file| file.exists())
            .map(|file| read_text(file))
            .transpose()?
            .or(stated);
        // This block only marks the assistant's turns for training.
        let block = regex_lite::Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")
            .expect("the expression is valid");
        Ok(source.map(|source| Template {
            source: block.replace_all(&source, "${1}with${2}").into(),
            variables: self
                .added
                .named
                .iter()
                .map(|(key, token)| (key.as_str(), token.content.as_str()))
                .collect(),
        }))
    }
}

fn refusal(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

impl Template {
    /// A conversation of one turn. With `awaits_answer` it ends where the model's answer starts.
    pub fn render(&self, system: Option<&str>, user: &str, awaits_answer: bool) -> Result<String> {
        let mut jinja = Environment::new();
        jinja.set_trim_blocks(true);
        jinja.set_lstrip_blocks(true);
        jinja.set_fuel(Some(MOST_STEPS));
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_filter("tojson", to_json);
        jinja.add_function("raise_exception", |message: String| Err::<(), _>(refusal(message)));
        jinja.add_function("strftime_now", |format: &str| {
            jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(refusal)
        });
        let turns = system.map(|text| ("system", text)).into_iter().chain([("user", user)]);
        let messages =
            Vec::from_iter(turns.map(|(role, content)| minijinja::context! { role, content }));
        let context = minijinja::context! {
            messages, add_generation_prompt => awaits_answer, tools => (), documents => (), ..Value::from_serialize(&self.variables)
        };
        jinja
            .render_str(&self.source, context)
            .map_err(|error| candle_core::Error::Msg(format!("the chat template: {error}")))
    }
}

/// The arguments of Python's `json.dumps`, whose spacing the model was trained on.
struct JsonStyle {
    is_ascii: bool,
    indent: Option<String>,
    /// Between items, and after a key.
    separators: [String; 2],
    sorts_keys: bool,
}

fn to_json(value: &Value, arguments: Rest<Value>) -> std::result::Result<String, Error> {
    let (listed, named): (&[Value], Kwargs) = minijinja::value::from_args(&arguments)?;
    let argument = |at: usize, name: &str| {
        named
            .get::<Option<Value>>(name)
            .map(|own| own.or(listed.get(at).cloned()).filter(|own| !own.is_none()))
    };
    let indent = argument(1, "indent")?
        .map(|own| own.as_usize().map_or(own.to_string(), |count| " ".repeat(count.min(256))));
    let separators = match argument(2, "separators")? {
        Some(pair) => {
            [pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()]
        }
        None => [if indent.is_some() { "," } else { ", " }.into(), ": ".into()],
    };
    let flag = |at, name| argument(at, name).map(|own| own.is_some_and(|own| own.is_true()));
    let style = JsonStyle {
        is_ascii: flag(0, "ensure_ascii")?,
        indent,
        separators,
        sorts_keys: flag(3, "sort_keys")?,
    };
    named.assert_all_used()?;
    style.text(value, 0)
}

impl JsonStyle {
    fn text(&self, value: &Value, depth: usize) -> std::result::Result<String, Error> {
        let (is_map, [comma, colon]) = (value.kind() == ValueKind::Map, &self.separators);
        if depth > 100 {
            return Err(refusal("tojson of a value that holds itself"));
        }
        if !matches!(value.kind(), ValueKind::Map | ValueKind::Seq | ValueKind::Iterable) {
            let escaped = |letter: char| match self.is_ascii && letter > '~' {
                true => letter
                    .encode_utf16(&mut [0; 2])
                    .iter()
                    .map(|unit| format!("\\u{unit:04x}"))
                    .collect(),
                false => letter.to_string(),
            };
            return Ok(serde_json::to_string(value)
                .map_err(refusal)?
                .chars()
                .map(escaped)
                .collect());
        }
        let mut items = Vec::from_iter(value.try_iter()?);
        if is_map && self.sorts_keys {
            items.sort();
        }
        let text = |item: &Value| match is_map {
            true => Ok(self.text(&item.to_string().into(), 0)?
                + colon
                + &self.text(&value.get_item(item)?, depth + 1)?),
            false => self.text(item, depth + 1),
        };
        let indent = self.indent.as_ref().filter(|_| !items.is_empty());
        let [inner, outer] = [depth + 1, depth]
            .map(|depth| indent.map(|one| format!("\n{}", one.repeat(depth))).unwrap_or_default());
        let body = items
            .iter()
            .map(text)
            .collect::<std::result::Result<Vec<_>, _>>()?
            .join(&format!("{comma}{inner}"));
        Ok(if is_map {
            format!("{{{inner}{body}{outer}}}")
        } else {
            format!("[{inner}{body}{outer}]")
        })
    }
}
