//! Text files as users save them, and JSON files of settings as Python writes them.

use crate::error::{Error, Result, at, ensure};
use regex_lite::{Captures, Regex};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use std::io::{self, Cursor, Read};
use std::path::Path;
use std::sync::LazyLock;

/// What follows the byte order mark, if there is one.
pub fn without_bom(mut source: impl Read) -> io::Result<impl Read> {
    let mut start = Vec::new();
    source.by_ref().take(3).read_to_end(&mut start)?;
    if start == "\u{feff}".as_bytes() {
        start.clear();
    }
    Ok(Cursor::new(start).chain(source))
}

/// UTF-8, without the byte order mark and the carriage returns that Windows may add.
pub fn read_text(path: &Path) -> Result<String> {
    let text = std::fs::File::open(path).and_then(without_bom).and_then(io::read_to_string);
    Ok(text.map_err(at(path))?.replace("\r\n", "\n"))
}

/// Python's `NaN` and `Infinity`, which JSON lacks, become objects like `{"__float__": "NaN"}`, as transformers also
/// writes them. A key that must be a number refuses those.
pub fn parse_json(text: &str) -> serde_json::Result<Value> {
    static WORDS: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#""(?:[^"\\]|\\.)*"|(-?Infinity|NaN)"#).expect("the expression is valid")
    });
    let quoted = |found: &Captures| match found.get(1) {
        Some(word) => format!(r#"{{"__float__":"{}"}}"#, word.as_str()),
        None => found[0].into(),
    };
    serde_json::from_reader(
        without_bom(WORDS.replace_all(text, quoted).as_bytes()).map_err(serde_json::Error::io)?,
    )
}

/// The inverse of `parse_json`, with indents.
pub fn json_text(value: &Value) -> String {
    let objects = Regex::new(r#"\{\n\s*"__float__": "(-?Infinity|NaN)"\n\s*\}"#)
        .expect("the expression is valid");
    objects.replace_all(&format!("{value:#}"), "$1").into()
}

/// A JSON object, whose errors name its file and the key.
#[derive(Debug, Clone, Default)]
pub struct Settings {
    pub values: Map<String, Value>,
    /// The file, as messages call it.
    pub name: String,
}

impl Settings {
    pub fn new(value: Value, name: String) -> Result<Self> {
        match value {
            Value::Object(values) => Ok(Self { values, name }),
            _ => Err(Error::new(format!("{name}: expected a JSON object"))),
        }
    }

    pub fn parse(text: &str, name: String) -> Result<Self> {
        Self::new(parse_json(text).map_err(|error| Error::new(format!("{name}: {error}")))?, name)
    }

    /// A file that is not there has no keys.
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(
            &if path.is_file() { read_text(path)? } else { "{}".into() },
            format!("{path:?}"),
        )
    }

    /// `None` for a key that is missing or null.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        Option::deserialize(&self[key]).map_err(|error| self.error(format!("{key}: {error}")))
    }

    pub fn get_or<T: DeserializeOwned>(&self, key: &str, usual: T) -> Result<T> {
        Ok(self.get(key)?.unwrap_or(usual))
    }

    /// A key that holds one item or a list of them.
    pub fn list<T: DeserializeOwned>(&self, key: &str) -> Result<Option<Vec<T>>> {
        if self[key].is_array() { self.get(key) } else { Ok(self.get(key)?.map(|one| vec![one])) }
    }

    /// Whether a key holds anything but null, false, or an empty list or object.
    pub fn is_set(&self, key: &str) -> bool {
        match &self[key] {
            Value::Null | Value::Bool(false) => false,
            Value::Array(items) => !items.is_empty(),
            Value::Object(entries) => !entries.is_empty(),
            _ => true,
        }
    }

    /// For keys that would change the result, and that we do not follow.
    pub fn refuse(&self, keys: &[&str]) -> Result<()> {
        for key in keys {
            ensure!(
                !self.is_set(key),
                "{} sets {key}, which candle-sparse does not follow: expected it unset",
                self.name
            );
        }
        Ok(())
    }

    pub fn error(&self, message: impl std::fmt::Display) -> Error {
        Error::new(format!("{}: {message}", self.name))
    }
}

impl std::ops::Index<&str> for Settings {
    type Output = Value;

    fn index(&self, key: &str) -> &Value {
        self.values.get(key).unwrap_or(&Value::Null)
    }
}
