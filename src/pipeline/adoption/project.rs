//! What Cargo says of a project.

use crate::error::ensure;
use crate::io::files::at;
use candle_core::{Error, Result};
use serde::Deserialize;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Cargo calls the registry so whatever mirror serves it.
pub const CRATES_IO: &str = "registry+https://github.com/rust-lang/crates.io-index";

#[derive(Deserialize)]
pub struct Project {
    pub workspace_root: PathBuf,
    pub packages: Vec<Package>,
}

#[derive(Deserialize)]
pub struct Package {
    pub name: String,
    pub version: String,
    /// There is none for a folder.
    pub source: Option<String>,
    pub manifest_path: PathBuf,
    pub dependencies: Vec<Dependency>,
}

#[derive(Deserialize)]
pub struct Dependency {
    pub name: String,
    pub source: Option<String>,
    pub path: Option<PathBuf>,
    pub optional: bool,
    pub features: Vec<String>,
}

pub fn cargo(folder: &Path, arguments: &[&str]) -> Result<Vec<u8>> {
    let output = Command::new("cargo").args(arguments).current_dir(folder).output();
    let output = output
        .map_err(|error| Error::msg(format!("cargo did not start in {folder:?}: {error}")))?;
    ensure!(
        output.status.success(),
        "`cargo {}` failed:\n{}",
        arguments[0],
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(output.stdout)
}

impl Project {
    /// With the workspace's own packages, which takes no lock file.
    pub fn members(folder: &Path) -> Result<Self> {
        Self::read(folder, &["--no-deps"])
    }

    /// With all the packages that these members need, as they are locked. It writes the lock file where that is out of date.
    pub fn resolved(&self) -> Result<Self> {
        let is_optional =
            self.dependencies().any(|own| own.optional && own.name.starts_with("candle-"));
        Self::read(&self.workspace_root, if is_optional { &["--all-features"] } else { &[] })
    }

    fn read(folder: &Path, flags: &[&str]) -> Result<Self> {
        serde_json::from_slice(&cargo(
            folder,
            &[&["metadata", "--format-version=1"], flags].concat(),
        )?)
        .map_err(at(folder))
    }

    pub fn dependencies(&self) -> impl Iterator<Item = &Dependency> {
        self.packages.iter().flat_map(|package| &package.dependencies)
    }

    pub fn named(&self, name: &str) -> impl Iterator<Item = &Package> {
        self.packages.iter().filter(move |package| package.name == name)
    }
}
