//! Edits of a `Cargo.toml` that keep its comments and its layout, and that can each be taken back.

use crate::error::{ensure, fail};
use crate::io::files::at;
use candle_core::Result;
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};
use toml_edit::{DocumentMut, Item, Table, Value};

/// One value that was set. Both are TOML.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Change {
    /// From the workspace's root.
    pub manifest: PathBuf,
    pub keys: Vec<String>,
    pub before: Option<String>,
    pub after: String,
    /// How many of the tables above it were there before.
    old_tables: usize,
    /// Whether its table had no header of its own.
    was_implied: bool,
}

impl std::fmt::Display for Change {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}: {}", self.manifest.display(), self.keys.join("."))
    }
}

pub struct Manifest {
    path: PathBuf,
    /// From the workspace's root.
    name: PathBuf,
    /// As it was read.
    text: String,
    document: DocumentMut,
    pub changes: Vec<Change>,
}

fn text_of(value: &Value) -> String {
    value.clone().decorated("", "").to_string()
}

impl Manifest {
    pub fn read(root: &Path, name: &Path) -> Result<Self> {
        let path = root.join(name);
        let text = std::fs::read_to_string(&path).map_err(at(&path))?;
        let document =
            text.trim_start_matches('\u{feff}').replace("\r\n", "\n").parse().map_err(at(&path))?;
        Ok(Self { path, name: name.into(), text, document, changes: Vec::new() })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn get(&self, keys: &[impl AsRef<str>]) -> Option<&Item> {
        keys.iter().try_fold(self.document.as_item(), |item, key| item.get(key.as_ref()))
    }

    /// The keys of the table at `keys`.
    pub fn keys(&self, keys: &[impl AsRef<str>]) -> Vec<String> {
        let table = self.get(keys).and_then(Item::as_table_like);
        table.into_iter().flat_map(|table| table.iter().map(|(key, _)| key.into())).collect()
    }

    pub fn set(&mut self, keys: &[impl AsRef<str>], value: Value) -> Result<()> {
        let keys = Vec::from_iter(keys.iter().map(|key| key.as_ref().to_string()));
        let old_tables =
            (1..keys.len()).take_while(|&count| self.get(&keys[..count]).is_some()).count();
        let (before, after) =
            (self.get(&keys).and_then(Item::as_value).map(text_of), text_of(&value));
        if before.as_ref() != Some(&after) {
            let was_implied = self
                .get(&keys[..keys.len() - 1])
                .and_then(Item::as_table)
                .is_some_and(Table::is_implicit);
            self.put(&keys, Some(value))?;
            self.changes.push(Change {
                manifest: self.name.clone(),
                keys,
                before,
                after,
                old_tables,
                was_implied,
            });
        }
        Ok(())
    }

    /// Sets some keys of a dependency, however it is written, or adds one that has them.
    pub fn amend(&mut self, keys: &[String], settings: Vec<(&str, Value)>) -> Result<()> {
        if self.get(keys).is_some_and(Item::is_table) {
            return settings
                .into_iter()
                .try_for_each(|(key, value)| self.set(&[keys, &[key.into()]].concat(), value));
        }
        let mut table = self.get(keys).and_then(Item::as_inline_table).cloned().unwrap_or_default();
        table.extend(settings);
        if !table.to_string().trim().contains('\n') {
            table.fmt();
        }
        self.set(keys, table.into())
    }

    /// Takes a change back, unless the value has been edited since. Returns whether it is as before.
    pub fn revert(
        &mut self,
        Change { keys, before, after, old_tables, was_implied, .. }: &Change,
    ) -> Result<bool> {
        let present =
            self.get(keys).map(|item| item.as_value().map_or_else(|| item.to_string(), text_of));
        if present.as_ref() != Some(after) {
            return Ok(present == *before);
        }
        self.put(
            keys,
            before.as_ref().map(|text| text.parse()).transpose().map_err(at(&self.path))?,
        )?;
        let table = keys[..keys.len() - 1]
            .iter()
            .try_fold(self.document.as_item_mut(), |item, key| item.get_mut(key));
        if let Some(table) = table.and_then(Item::as_table_mut).filter(|_| *was_implied) {
            table.set_implicit(true);
        }
        for count in (old_tables + 1..keys.len()).rev() {
            if self.keys(&keys[..count]).is_empty() {
                self.put(&keys[..count], None)?;
            }
        }
        Ok(true)
    }

    fn put(&mut self, keys: &[String], value: Option<Value>) -> Result<()> {
        let Some((last, above)) = keys.split_last() else {
            fail!("{:?}: a change of no key", self.path)
        };
        let mut table: &mut dyn toml_edit::TableLike = self.document.as_table_mut();
        for key in above {
            let mut implied = Table::new();
            implied.set_implicit(true);
            let Some(inner) = table.entry(key).or_insert(implied.into()).as_table_like_mut() else {
                fail!("{:?}: expected {key:?} to be a table", self.path)
            };
            table = inner;
        }
        match (table.get_mut(last), value) {
            (_, None) => drop(table.remove(last)),
            (Some(Item::Value(old)), Some(mut value)) => {
                *value.decor_mut() = old.decor().clone();
                *old = value;
            }
            (old, Some(value)) => {
                ensure!(old.is_none(), "{:?}: expected {last:?} to be a value", self.path);
                table.insert(last, value.into());
            }
        }
        Ok(())
    }

    /// With the byte order mark and the line ends that it came with.
    pub fn text(&self) -> String {
        let (mark, text) = (
            if self.text.starts_with('\u{feff}') { "\u{feff}" } else { "" },
            self.document.to_string(),
        );
        format!(
            "{mark}{}",
            if self.text.contains("\r\n") { text.replace('\n', "\r\n") } else { text }
        )
    }

    /// A manifest that is a link stays one.
    pub fn write(&self) -> Result<()> {
        crate::io::write_file(
            self.path.canonicalize().map_err(at(&self.path))?,
            self.text().as_bytes(),
        )
    }
}
