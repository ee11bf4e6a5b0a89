//! A model's folder that appears whole or not at all.

use super::files::{at, parent_of};
use crate::error::{ensure, fail};
use crate::format::tensor_files::{INDEX_FILE, SINGLE_FILE};
use candle_core::Result;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

pub struct Destination {
    /// Absolute, with no links.
    folder: PathBuf,
    may_replace: bool,
}

impl Destination {
    /// `inputs` are the paths that must stay as they are.
    pub fn new(path: &Path, may_replace: bool, inputs: &[PathBuf]) -> Result<Self> {
        let resolve = |path: &Path| fs::canonicalize(path).map_err(at(path));
        let folder = match path.file_name() {
            Some(name) if !path.exists() => {
                fs::create_dir_all(parent_of(path)).map_err(at(path))?;
                resolve(parent_of(path))?.join(name)
            }
            _ => resolve(path)?,
        };
        for input in inputs {
            ensure!(
                !resolve(input)?.starts_with(&folder),
                "{path:?} holds the input {input:?}: expected another folder"
            );
        }
        let destination = Self { folder, may_replace };
        destination.is_taken()?;
        Ok(destination)
    }

    pub fn parent(&self) -> &Path {
        parent_of(&self.folder)
    }

    /// Whether there is a folder to replace. One that may not be replaced is an error.
    fn is_taken(&self) -> Result<bool> {
        let folder = &self.folder;
        if !folder.exists() {
            return Ok(false);
        }
        let is_model = [SINGLE_FILE, INDEX_FILE].iter().any(|name| folder.join(name).exists());
        match fs::read_dir(folder).map_err(at(folder))?.next() {
            Some(_) if !is_model => {
                fail!("{folder:?} holds files but no model: expected a new or empty folder")
            }
            Some(_) if !self.may_replace => fail!(
                "{folder:?} holds a model: expected a new or empty folder, or leave to replace it (--force)"
            ),
            _ => Ok(true),
        }
    }

    /// Has `fill` write into a folder beside this one, which then takes its name.
    pub fn publish(&self, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let mut prefix = OsString::from(".");
        prefix.extend([self.folder.file_name().unwrap_or_default(), ".partial-".as_ref()]);
        self.remove_leftovers(&prefix)?;
        let staging = tempfile::Builder::new()
            .prefix(&prefix)
            .tempdir_in(self.parent())
            .map_err(at(self.parent()))?;
        let (new, old) = (staging.path().join("new"), staging.path().join("old"));
        fs::create_dir(&new).map_err(at(&new))?;
        fill(&new)?;
        if self.is_taken()? {
            fs::rename(&self.folder, &old).map_err(at(&self.folder))?;
        }
        fs::rename(&new, &self.folder)
            .map_err(at(&self.folder))
            .inspect_err(|_| drop(fs::rename(&old, &self.folder)))
    }

    /// A run that was killed while it wrote could not remove its own.
    fn remove_leftovers(&self, prefix: &OsString) -> Result<()> {
        for entry in fs::read_dir(self.parent()).map_err(at(self.parent()))?.flatten() {
            if entry.file_name().as_encoded_bytes().starts_with(prefix.as_encoded_bytes()) {
                fs::remove_dir_all(entry.path()).map_err(at(&entry.path()))?;
            }
        }
        Ok(())
    }
}
