//! A model's folder that appears whole or not at all.

use super::files::{at, parent_of};
use super::{Checkpoint, companions};
use crate::error::ensure;
use crate::format::tensor_files::{INDEX_FILE, SINGLE_FILE};
use candle_core::Result;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

/// Where a model waits in the staging folder while the new one takes its name.
const EARLIER: &str = "old";

pub struct Destination {
    /// Absolute, with no links.
    folder: PathBuf,
    may_replace: bool,
    /// The source's, which an earlier run from it has copied here.
    companions: Vec<PathBuf>,
}

impl Destination {
    pub fn new(path: &Path, may_replace: bool, source: &Checkpoint) -> Result<Self> {
        let resolve = |path: &Path| fs::canonicalize(path).map_err(at(path));
        let folder = match path.file_name() {
            Some(name) if !path.exists() => {
                fs::create_dir_all(parent_of(path)).map_err(at(path))?;
                resolve(parent_of(path))?.join(name)
            }
            _ => resolve(path)?,
        };
        for input in &source.files().paths() {
            ensure!(
                !resolve(input)?.starts_with(&folder),
                "{path:?} holds the input {input:?}: expected another folder"
            );
        }
        ensure!(
            !is_mount_point(&folder),
            "{path:?} is a mount point, which cannot be renamed: expected a folder inside it"
        );
        let destination = Self { folder, may_replace, companions: companions::of(source)? };
        destination.restore_earlier_model()?;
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
        for entry in fs::read_dir(folder).map_err(at(folder))? {
            let name = entry.map_err(at(folder))?.file_name();
            ensure!(
                is_model,
                "{folder:?} holds files but no model: expected a new or empty folder"
            );
            ensure!(
                self.may_replace,
                "{folder:?} holds a model: expected a new or empty folder, or leave to replace it (--force)"
            );
            let is_the_models = name.to_str().is_some_and(companions::is_usual)
                || self.companions.iter().any(|path| path.ends_with(&name));
            ensure!(
                is_the_models,
                "{folder:?} holds {name:?}, which replacing it would delete: expected only a model's files"
            );
        }
        Ok(true)
    }

    /// Has `fill` write into a folder beside this one, which then takes its name.
    pub fn publish(&self, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        for leftover in self.leftovers()? {
            fs::remove_dir_all(&leftover).map_err(at(&leftover))?;
        }
        let staging = tempfile::Builder::new()
            .prefix(&self.staging_prefix())
            .tempdir_in(self.parent())
            .map_err(at(self.parent()))?;
        let (new, old) = (staging.path().join("new"), staging.path().join(EARLIER));
        fs::create_dir(&new).map_err(at(&new))?;
        fill(&new)?;
        if self.is_taken()? {
            fs::rename(&self.folder, &old).map_err(at(&self.folder))?;
        }
        fs::rename(&new, &self.folder)
            .map_err(at(&self.folder))
            .inspect_err(|_| drop(fs::rename(&old, &self.folder)))
    }

    fn staging_prefix(&self) -> OsString {
        [".".as_ref(), self.folder.file_name().unwrap_or_default(), ".partial-".as_ref()]
            .into_iter()
            .collect()
    }

    /// The staging folders of runs that were killed while they wrote.
    fn leftovers(&self) -> Result<impl Iterator<Item = PathBuf>> {
        let (prefix, entries) =
            (self.staging_prefix(), fs::read_dir(self.parent()).map_err(at(self.parent()))?);
        let is_ours = move |entry: &fs::DirEntry| {
            entry.file_name().as_encoded_bytes().starts_with(prefix.as_encoded_bytes())
        };
        Ok(entries.flatten().filter(is_ours).map(|entry| entry.path()))
    }

    /// For a run that was killed between its two renames.
    fn restore_earlier_model(&self) -> Result<()> {
        match self.leftovers()?.map(|staging| staging.join(EARLIER)).find(|path| path.exists()) {
            Some(earlier) if !self.folder.exists() => {
                fs::rename(&earlier, &self.folder).map_err(at(&earlier))
            }
            _ => Ok(()),
        }
    }
}

#[cfg(unix)]
fn is_mount_point(folder: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;
    let device = |path: &Path| path.metadata().map(|found| found.dev());
    matches!((device(folder), device(parent_of(folder))), (Ok(own), Ok(outer)) if own != outer)
}

#[cfg(not(unix))]
fn is_mount_point(_: &Path) -> bool {
    false
}
