//! Where a project gets our crates from. Both must come from one place, or their layers would not know each other.

use super::project::Dependency;
use crate::error::ensure;
use crate::io::files::at;
use candle_core::Result;
use std::path::{Path, PathBuf};
use toml_edit::Value;

pub const MAIN: &str = "candle-sparse";
pub const NN: &str = "candle-sparse-nn";

#[derive(Debug, Clone, PartialEq)]
pub enum Source {
    /// A checkout, with no link in its path.
    Folder(PathBuf),
    /// A repository, with a `branch`, a `tag` or a `rev`.
    Git(String, Option<(String, String)>),
    Registry,
}

impl Source {
    pub fn folder(path: &Path) -> Result<Self> {
        ensure!(
            path.join(NN).join("Cargo.toml").exists(),
            "--path {path:?} has no {NN}/Cargo.toml: expected a checkout of {MAIN}"
        );
        Ok(Self::Folder(path.canonicalize().map_err(at(path))?))
    }

    /// That of a dependency on either crate.
    pub fn of(dependency: &Dependency) -> Result<Self> {
        if let Some(path) = &dependency.path {
            return Self::folder(if dependency.name == NN {
                path.parent().unwrap_or(path)
            } else {
                path
            });
        }
        let Some(url) = dependency.source.as_ref().and_then(|source| source.strip_prefix("git+"))
        else {
            return Ok(Self::Registry);
        };
        let mut url = reqwest::Url::parse(url).map_err(candle_core::Error::msg)?;
        let reference = url.query_pairs().into_owned().next();
        url.set_query(None);
        Ok(Self::Git(url.into(), reference))
    }

    /// The keys of a dependency on one of the crates. A path is written as seen `from` a folder, or else whole.
    pub fn settings(&self, package: &str, from: Option<&Path>) -> Vec<(&str, Value)> {
        let mut settings = vec![("version", env!("CARGO_PKG_VERSION").into())];
        match self {
            Self::Folder(checkout) => {
                let path = if package == NN { checkout.join(NN) } else { checkout.clone() };
                let path = from.and_then(|from| pathdiff::diff_paths(&path, from)).unwrap_or(path);
                settings.push(("path", path.to_string_lossy().as_ref().into()));
            }
            Self::Git(url, reference) => {
                settings.push(("git", url.into()));
                settings.extend(reference.iter().map(|(kind, name)| (kind.as_str(), name.into())));
            }
            Self::Registry => {}
        }
        settings
    }
}
