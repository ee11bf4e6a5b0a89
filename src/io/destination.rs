//! A model's folder that appears whole or not at all.

use super::Checkpoint;
use super::files::{Siblings, at, parent_of};
use super::output_config;
use super::side_files::{self, Files};
use crate::error::ensure;
use crate::format::checkpoint::{
    CONFIG_FILE, FILES_KEY, INDEX_FILE, TensorFiles, VERSION_KEY, WEIGHT_FILES,
};
use crate::format::text::Settings;
use candle_core::Result;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

/// Where a model waits in the staging folder while the new one takes its name.
const EARLIER: &str = "old";

pub struct Destination {
    /// Absolute, with no links.
    pub folder: PathBuf,
    may_replace: bool,
    /// The source's or, with no source, those that the folder has.
    pub side_files: Files,
    /// The config that the new model's is made from, if there is one.
    pub config: Option<Settings>,
}

impl Destination {
    pub fn new(path: &Path, may_replace: bool, source: Option<&Checkpoint>) -> Result<Self> {
        let resolve = |path: &Path| fs::canonicalize(path).map_err(at(path));
        let folder = match path.file_name() {
            Some(name) if !path.exists() => {
                fs::create_dir_all(parent_of(path)).map_err(at(path))?;
                resolve(parent_of(path))?.join(name)
            }
            _ => resolve(path)?,
        };
        let side_files =
            source.map(|source| side_files::of(source, &folder)).transpose()?.unwrap_or_default();
        let files = source.map(Checkpoint::files).into_iter();
        for input in
            files.flat_map(|files| files.paths().chain([&files.path])).chain(side_files.values())
        {
            ensure!(
                !resolve(input)?.starts_with(&folder),
                "{path:?} holds the input {input:?}: expected another folder"
            );
        }
        ensure!(
            !is_mount_point(&folder),
            "{path:?} is a mount point, which cannot be renamed: expected a folder inside it"
        );
        let mut destination = Self { folder, may_replace, side_files, config: None };
        destination.restore_earlier_model()?;
        if source.is_none() && destination.folder.exists() {
            let files = side_files::list(&destination.folder, false, |_| true)?;
            destination.side_files = side_files::copied_of(&destination.folder, files);
        }
        // With no source, a config in the folder is one that the user put beside an earlier save.
        let beside = destination.folder.join(CONFIG_FILE);
        destination.config = match source {
            Some(source) => Some(source.settings(CONFIG_FILE)?),
            None => beside.exists().then(|| Settings::read(&beside)).transpose()?,
        };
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
        let files = side_files::list(folder, false, |_| true)?;
        if fs::read_dir(folder).map_err(at(folder))?.next().is_none() {
            return Ok(true);
        }
        ensure!(
            WEIGHT_FILES.iter().any(|name| files.contains_key(*name)),
            "{folder:?} holds files but no model: expected a new or empty folder"
        );
        ensure!(
            self.may_replace,
            "{folder:?} holds a model: expected a new or empty folder, or leave to replace it (--force)"
        );
        let Some(earlier) =
            TensorFiles::open(folder, None).ok().filter(|files| files.note(VERSION_KEY).is_some())
        else {
            crate::error::fail!(
                "{folder:?} holds a model that candle-sparse did not write, or cannot read: expected one of its own to replace"
            )
        };
        let written: BTreeMap<String, u32> = earlier
            .note(FILES_KEY)
            .and_then(|note| serde_json::from_str(note).ok())
            .unwrap_or_default();
        for (name, path) in &files {
            let is_ours = path.symlink_metadata().is_ok_and(|found| found.is_file())
                && (name == INDEX_FILE
                    || earlier.paths().any(|own| own == path)
                    || self.is_carried_over(name, path)
                    || written.get(name) == Some(&side_files::checksum(path)?));
            ensure!(
                is_ours,
                "{folder:?} holds {name:?}, which replacing it would delete: expected only files as candle-sparse wrote them"
            );
        }
        Ok(true)
    }

    /// Whether the new folder will have what this file of the earlier one says, whoever wrote that.
    fn is_carried_over(&self, name: &str, path: &Path) -> bool {
        let own_keys = |config: &Settings| output_config::without_storage(config.values.clone());
        let has_same_keys =
            |new: &Settings| Settings::read(path).is_ok_and(|old| own_keys(&old) == own_keys(new));
        self.side_files.get(name).is_some_and(|source| source == path)
            || name == CONFIG_FILE && self.config.as_ref().is_some_and(has_same_keys)
    }

    /// Has `fill` write into a folder beside this one, which then takes its name.
    pub fn publish(&self, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let staging = self.staging().swept()?.folder()?;
        let (new, old) = (staging.path().join("new"), staging.path().join(EARLIER));
        fs::create_dir(&new).map_err(at(&new))?;
        fill(&new)?;
        if self.is_taken()? {
            let mode = self.folder.metadata().map_err(at(&self.folder))?.permissions();
            fs::set_permissions(&new, mode).map_err(at(&new))?;
            fs::rename(&self.folder, &old).map_err(at(&self.folder))?;
        }
        fs::rename(&new, &self.folder)
            .map_err(at(&self.folder))
            .inspect_err(|_| drop(fs::rename(&old, &self.folder)))
    }

    fn staging(&self) -> Siblings {
        Siblings::of(&self.folder, "partial")
    }

    /// For a run that was killed between its two renames.
    fn restore_earlier_model(&self) -> Result<()> {
        match self
            .staging()
            .leftovers()?
            .map(|staging| staging.join(EARLIER))
            .find(|path| path.exists())
        {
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
