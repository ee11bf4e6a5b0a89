//! Reading and writing files, with errors that name them.

use candle_core::{Error, Result};
use std::ffi::OsString;
use std::fmt::Display;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use tempfile::{NamedTempFile, TempDir};

/// Puts a path before an error.
pub fn at<E: Display>(path: &Path) -> impl Fn(E) -> Error {
    move |error| crate::error::at(path)(error).into()
}

pub fn write_json(path: &Path, value: &serde_json::Value) -> Result<()> {
    write_file(path, (crate::format::text::json_text(value) + "\n").as_bytes())
}

pub fn parent_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Refuses a `path` that leads to one of the `inputs`, or to anything in those that are folders, by whatever links.
pub fn check_apart(path: &Path, inputs: &[&Path]) -> Result<()> {
    let Ok(target) = path.canonicalize() else { return Ok(()) };
    for input in inputs {
        let mut entries = walkdir::WalkDir::new(input).follow_links(true).into_iter().flatten();
        crate::error::ensure!(
            !entries.any(|entry| entry.path().canonicalize().is_ok_and(|own| own == target)),
            "{path:?} is the input {input:?}, or a part of it: expected another file"
        );
    }
    Ok(())
}

/// Hidden folders beside an output, each named after it and after what it is for.
pub struct Siblings {
    parent: PathBuf,
    prefix: OsString,
}

impl Siblings {
    /// The folder above `output` exists.
    pub fn of(output: &Path, purpose: &str) -> Self {
        let parts = [
            ".".as_ref(),
            output.file_name().unwrap_or_default(),
            ".".as_ref(),
            purpose.as_ref(),
            "-".as_ref(),
        ];
        Self { parent: parent_of(output).into(), prefix: parts.into_iter().collect() }
    }

    /// Those of runs that were killed.
    pub fn leftovers(&self) -> Result<impl Iterator<Item = PathBuf>> {
        let is_ours = |entry: &std::fs::DirEntry| {
            entry.file_name().as_encoded_bytes().starts_with(self.prefix.as_encoded_bytes())
        };
        let entries = std::fs::read_dir(&self.parent).map_err(at(&self.parent))?;
        Ok(entries.flatten().filter(is_ours).map(|entry| entry.path()))
    }

    /// With the leftovers removed.
    pub fn swept(self) -> Result<Self> {
        self.leftovers()?.try_for_each(|path| std::fs::remove_dir_all(&path).map_err(at(&path)))?;
        Ok(self)
    }

    /// A new one. Dropping it removes it.
    pub fn folder(&self) -> Result<TempDir> {
        tempfile::Builder::new()
            .prefix(&self.prefix)
            .tempdir_in(&self.parent)
            .map_err(at(&self.parent))
    }
}

/// Hidden folders beside an output, for models that may not be kept.
#[cfg(feature = "pipeline")]
pub fn trials_beside(output: &Path) -> Result<Siblings> {
    Siblings::of(&std::path::absolute(output)?, "trial").swept()
}

/// Writes a file that appears whole or not at all.
///
/// # Errors
/// If the folder does not exist, or the disk is full.
pub fn write_file(path: impl AsRef<Path>, contents: &[u8]) -> Result<()> {
    Draft::write(path.as_ref(), |file| Ok(file.write_all(contents)?))?.publish()
}

/// A whole file under a temporary name. Dropping it removes it.
pub struct Draft(NamedTempFile, PathBuf);

impl Draft {
    /// For the file `path`, which `fill` writes.
    pub fn write(
        path: &Path,
        fill: impl FnOnce(&mut BufWriter<&std::fs::File>) -> Result<()>,
    ) -> Result<Self> {
        // A file that is created this way has the user's usual permissions.
        let create = |name: &Path| std::fs::File::create_new(name);
        let file = tempfile::Builder::new()
            .suffix(".partial")
            .make_in(parent_of(path), create)
            .map_err(at(path))?;
        let mut writer = BufWriter::with_capacity(1 << 20, file.as_file());
        fill(&mut writer).map_err(at(path))?;
        writer.flush().and_then(|()| file.as_file().sync_all()).map_err(at(path))?;
        drop(writer);
        Ok(Self(file, path.into()))
    }

    /// Gives it its name, in place of any file that had it, whose permissions it takes.
    pub fn publish(self) -> Result<()> {
        if let Ok(earlier) = self.1.metadata() {
            self.0.as_file().set_permissions(earlier.permissions()).map_err(at(&self.1))?;
        }
        self.0.persist(&self.1).map(drop).map_err(at(&self.1))
    }
}
