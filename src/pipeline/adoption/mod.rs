//! Has a cargo project's Candle models use our layers, with no source edited.
//!
//! ```text
//! adopted/candle-transformers/   the locked version, whose candle-nn is ours. A `[patch]` puts it in the original's place
//! adopted/record.json            each value that was set in a manifest, and the copy's checksums
//! ```

mod copy;
mod manifest;
mod project;
mod source;

use super::macros::settings;
use crate::error::{ensure, fail};
use crate::format::text::{parse_json, read_text};
use crate::io::files::{Siblings, at, parent_of, write_json};
use candle_core::Result;
use manifest::{Change, Manifest};
use project::{CRATES_IO, Package, Project};
use serde::{Deserialize, Serialize};
use source::{MAIN, NN, Source};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use toml_edit::{Array, Item, Value};

const FOLDER: &str = "adopted";
const COPY: &str = "adopted/candle-transformers";
const RECORD: &str = "adopted/record.json";
const MODELS: &str = "candle-transformers";
/// The start of the versions of Candle whose tensors are ours.
const CANDLE: &str = "0.11.";

settings! {
    /// Replaces candle-nn by candle-sparse-nn in a cargo project, and in its own copy of candle-transformers.
    pub struct Adoption {
        /// Takes our crates from this checkout. A relative path stays relative in the manifests.
        with_path => path: PathBuf,
        /// Takes them from this repository. With neither, the project must already depend on one of them.
        with_git => git: String,
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Record {
    changes: Vec<Change>,
    /// The copy's version, and its files as they were written.
    copy: Option<(String, BTreeMap<String, u32>)>,
}

impl Record {
    fn read(root: &Path) -> Result<Self> {
        let path = root.join(RECORD);
        if !path.exists() {
            return Ok(Self::default());
        }
        parse_json(&read_text(&path)?).and_then(serde_json::from_value).map_err(at(&path))
    }

    fn write(&self, root: &Path) -> Result<()> {
        std::fs::create_dir_all(root.join(FOLDER)).map_err(at(root))?;
        write_json(&root.join(RECORD), &serde_json::to_value(self).map_err(at(root))?)
    }

    /// Whether there is a copy, and it is not as it was written.
    fn is_edited(&self, root: &Path) -> Result<bool> {
        let folder = root.join(COPY);
        Ok(folder.exists()
            && self.copy.as_ref().map(|copy| &copy.1) != Some(&copy::checksums(&folder)?))
    }
}

impl Adoption {
    /// Changes the workspace that `folder` is in, and returns a line for each thing that it did or left. A second run finds
    /// nothing to do, and a copy that has been edited is never overwritten.
    ///
    /// # Errors
    /// If Cargo fails, the project uses neither candle-nn nor candle-transformers, or its Candle is not 0.11 from the registry.
    /// The manifests are then as before.
    pub fn run(&self, folder: impl AsRef<Path>) -> Result<Vec<String>> {
        let project = Project::members(folder.as_ref())?;
        let root = &project.workspace_root;
        ensure!(
            project.named(MAIN).next().is_none(),
            "{root:?} is {MAIN} itself: expected a project that is to use it"
        );
        ensure!(
            project
                .dependencies()
                .any(|own| [MODELS, "candle-nn", NN].contains(&own.name.as_str())),
            "{root:?} depends on neither {MODELS} nor candle-nn: expected a project with a Candle model"
        );
        let (source, resolved, mut record) =
            (self.source(&project)?, project.resolved()?, Record::read(root)?);
        check_candle(&resolved, root)?;
        let is_relative = self.path.as_ref().is_none_or(|path| path.is_relative());
        let editor = Editor { source: &source, is_relative };
        let original = resolved.named(MODELS).find(|package| package.source.is_some());
        let manifests = editor.edit(&project, resolved.named(MODELS).next().is_some())?;
        let mut lines = Vec::from_iter(
            original.map(|package| editor.copy(package, root, &mut record)).transpose()?,
        );
        if original.is_none() && record.is_edited(root)? {
            lines.push(format!("{COPY} has edits of its own, which stay"));
        }
        let (earlier, changes) =
            (record.changes.len(), manifests.iter().flat_map(|manifest| manifest.changes.clone()));
        record.changes.extend(changes);
        lines.extend(
            record.changes[earlier..].iter().map(|change| format!("{change} = {}", change.after)),
        );
        if record.changes.len() == earlier && original.is_none() {
            return Ok([lines, vec!["nothing to change".into()]].concat());
        }
        record.write(root)?;
        let mut changed = manifests.iter().filter(|manifest| !manifest.changes.is_empty());
        if let Err(error) = changed.try_for_each(Manifest::write).and_then(|()| project.resolved())
        {
            revert(root, &record.changes.split_off(earlier))?;
            if record.changes.is_empty() {
                clear(root, record).map(drop)
            } else {
                record.write(root)
            }?;
            return Err(error);
        }
        Ok(lines)
    }

    /// Takes back what [`run`](Self::run) did, and returns a line for each thing. What has been edited since stays.
    ///
    /// # Errors
    /// If Cargo fails, or a file cannot be written.
    pub fn undo(folder: impl AsRef<Path>) -> Result<Vec<String>> {
        let root = &Project::members(folder.as_ref())?.workspace_root;
        let mut record = Record::read(root)?;
        if !root.join(RECORD).exists() {
            return Ok(vec!["nothing to undo".into()]);
        }
        let (mut lines, version) = (
            revert(root, &std::mem::take(&mut record.changes))?,
            record.copy.clone().map(|copy| copy.0),
        );
        lines.extend(clear(root, record)?);
        // Without the patch Cargo takes the newest version, and not the one that was locked.
        let resolved = Project::members(root)?.resolved()?;
        if let Some(version) =
            version.filter(|version| resolved.named(MODELS).any(|own| own.version != *version))
        {
            project::cargo(root, &["update", MODELS, "--precise", &version])?;
        }
        Ok(lines)
    }

    fn source(&self, project: &Project) -> Result<Source> {
        let given = match (&self.path, &self.git) {
            (Some(_), Some(_)) => fail!("both --path and --git: expected one"),
            (Some(path), None) => Some(Source::folder(path)?),
            (None, git) => git.clone().map(|url| Source::Git(url, None)),
        };
        let present = project
            .dependencies()
            .find(|own| [MAIN, NN].contains(&own.name.as_str()))
            .map(Source::of)
            .transpose()?;
        match (given, present) {
            (Some(Source::Git(url, _)), Some(Source::Git(own, reference)))
                if url.trim_end_matches('/') == own.trim_end_matches('/') =>
            {
                Ok(Source::Git(own, reference))
            }
            (Some(given), Some(present)) if given != present => {
                fail!(
                    "the project has {MAIN} from {present:?}: expected the same place, or `--undo` first"
                )
            }
            (given, present) => present.or(given).map_or_else(
                || fail!("expected --path or --git, to say where {MAIN} comes from"),
                Ok,
            ),
        }
    }
}

fn check_candle(resolved: &Project, root: &Path) -> Result<()> {
    for Package { name, version, source, manifest_path, .. } in
        [MODELS, "candle-nn"].into_iter().flat_map(|name| resolved.named(name))
    {
        ensure!(
            version.starts_with(CANDLE),
            "the project has {name} {version}: expected {CANDLE}x"
        );
        ensure!(
            source.as_deref() == Some(CRATES_IO) || manifest_path.starts_with(root.join(COPY)),
            "the project has {name} from {:?}: expected the registry's. In a copy of your own, set `candle-nn = {{ package = \"{NN}\", .. }}`",
            source.clone().unwrap_or(parent_of(manifest_path).display().to_string())
        );
    }
    Ok(())
}

fn revert(root: &Path, changes: &[Change]) -> Result<Vec<String>> {
    let mut lines = Vec::new();
    for change in changes.iter().rev().filter(|change| root.join(&change.manifest).exists()) {
        let mut manifest = Manifest::read(root, &change.manifest)?;
        ensure!(
            manifest.path().ends_with("Cargo.toml"),
            "{RECORD} names {:?}: expected a manifest",
            change.manifest
        );
        lines.push(match (manifest.revert(change)?, &change.before) {
            (false, _) => format!("{change} has been edited since, and stays"),
            (true, Some(before)) => format!("{change} = {before}"),
            (true, None) => format!("{change} is removed"),
        });
        manifest.write()?;
    }
    Ok(lines)
}

/// Removes the copy and the record, unless the copy has been edited.
fn clear(root: &Path, record: Record) -> Result<Option<String>> {
    let (copy, has_copy) = (root.join(COPY), record.copy.is_some() && root.join(COPY).exists());
    if has_copy && record.is_edited(root)? {
        return record.write(root).map(|()| Some(format!("{COPY} has been edited, and stays")));
    }
    if has_copy {
        std::fs::remove_dir_all(&copy).map_err(at(&copy))?;
    }
    std::fs::remove_file(root.join(RECORD)).map_err(at(root))?;
    // It stays if the user has put anything else there.
    std::fs::remove_dir(root.join(FOLDER)).ok();
    Ok(has_copy.then(|| format!("{COPY} is removed")))
}

struct Editor<'a> {
    source: &'a Source,
    is_relative: bool,
}

impl Editor<'_> {
    /// The keys of a dependency on one of our crates, in a manifest in `folder`.
    fn settings(&self, package: &'static str, folder: &Path) -> Vec<(&str, Value)> {
        let renaming = (package == NN).then(|| ("package", NN.into()));
        renaming
            .into_iter()
            .chain(self.source.settings(package, self.is_relative.then_some(folder)))
            .collect()
    }

    fn copy(&self, package: &Package, root: &Path, record: &mut Record) -> Result<String> {
        let folder = root.join(COPY);
        if record.is_edited(root)? {
            ensure!(
                record.copy.as_ref().is_some_and(|copy| copy.0 == package.version),
                "{folder:?} is not the {MODELS} {} that this would write, and may hold your work: move it away first",
                package.version
            );
            return Ok(format!("{COPY} has edits of its own, which stay"));
        }
        std::fs::create_dir_all(root.join(FOLDER)).map_err(at(root))?;
        let draft = Siblings::of(&folder, "partial").swept()?.folder()?;
        let inner = draft.path().join(MODELS);
        let redirected =
            copy::write(parent_of(&package.manifest_path), &inner, self.settings(NN, &folder))?;
        record.copy = Some((package.version.clone(), copy::checksums(&inner)?));
        if folder.exists() {
            std::fs::remove_dir_all(&folder).map_err(at(&folder))?;
        }
        record.write(root)?;
        std::fs::rename(inner, &folder).map_err(at(&folder))?;
        Ok(format!(
            "{COPY}: a copy of {} whose candle-nn is ours. So are: {redirected}",
            package.version
        ))
    }

    /// The manifests as they are to be, with the workspace's own first.
    fn edit(&self, project: &Project, has_models: bool) -> Result<Vec<Manifest>> {
        let root = &project.workspace_root;
        let mut top = Manifest::read(root, "Cargo.toml".as_ref())?;
        let (shared, mut members) = (["workspace".to_string(), "dependencies".into()], Vec::new());
        let inherited = BTreeMap::from_iter(packages_in(&top, &shared, &BTreeMap::new()));
        for package in &project.packages {
            let has_cuda = package.dependencies.iter().any(|own| {
                own.name.starts_with("candle-") && own.features.contains(&"cuda".into())
            });
            if package.manifest_path == top.path() {
                self.edit_package(&mut top, &inherited, has_cuda)?;
            } else {
                let mut manifest = Manifest::read(
                    root,
                    &pathdiff::diff_paths(&package.manifest_path, root).unwrap_or_default(),
                )?;
                self.edit_package(&mut manifest, &inherited, has_cuda)?;
                members.push(manifest);
            }
        }
        self.rename(&mut top, &shared)?;
        let list = |key: &str| {
            top.get(&["workspace", key]).and_then(Item::as_array).cloned().unwrap_or_default()
        };
        let (globs, mut excluded) = (list("members"), list("exclude"));
        if globs
            .iter()
            .filter_map(Value::as_str)
            .any(|glob| glob.trim_start_matches("./").starts_with('*'))
            && !excluded.iter().any(|own| own.as_str() == Some(FOLDER))
        {
            excluded.push(FOLDER);
            top.set(&["workspace", "exclude"], excluded.into())?;
        }
        if has_models {
            top.amend(
                &["patch", "crates-io", MODELS].map(String::from),
                vec![("path", COPY.into())],
            )?;
        }
        Ok([top].into_iter().chain(members).collect())
    }

    fn edit_package(
        &self,
        manifest: &mut Manifest,
        inherited: &BTreeMap<String, String>,
        has_cuda: bool,
    ) -> Result<()> {
        let (folder, targets) =
            (parent_of(manifest.path()).to_path_buf(), manifest.keys(&["target"]));
        let starts = [Vec::new()]
            .into_iter()
            .chain(targets.into_iter().map(|target| vec!["target".into(), target]));
        let kinds = ["dependencies", "dev-dependencies", "build-dependencies"];
        let mut has_main = false;
        for table in
            starts.flat_map(|start| kinds.map(|kind| [&start[..], &[kind.to_string()]].concat()))
        {
            let packages = packages_in(manifest, &table, inherited);
            let has = |name: &str| packages.iter().any(|(_, package)| package == name);
            let is_needed =
                !has_main && !has(MAIN) && [MODELS, "candle-nn", NN].into_iter().any(has);
            has_main |= table == ["dependencies"] && (is_needed || has(MAIN));
            self.rename(manifest, &table)?;
            if is_needed {
                let cuda = has_cuda.then(|| ("features", Array::from_iter(["cuda"]).into()));
                manifest.amend(
                    &[&table[..], &[MAIN.into()]].concat(),
                    self.settings(MAIN, &folder).into_iter().chain(cuda).collect(),
                )?;
            }
        }
        Ok(())
    }

    /// Makes each dependency of a table on candle-nn one on ours, under the name that it had.
    fn rename(&self, manifest: &mut Manifest, table: &[String]) -> Result<()> {
        let folder = parent_of(manifest.path()).to_path_buf();
        for (key, package) in packages_in(manifest, table, &BTreeMap::new()) {
            let keys = [table, &[key]].concat();
            if package == "candle-nn"
                && manifest.get(&keys).is_some_and(|item| item.get("workspace").is_none())
            {
                manifest.amend(&keys, self.settings(NN, &folder))?;
            }
        }
        Ok(())
    }
}

/// Each key of a table of dependencies, with the package that it stands for.
fn packages_in(
    manifest: &Manifest,
    table: &[String],
    inherited: &BTreeMap<String, String>,
) -> Vec<(String, String)> {
    let package = |key: String| {
        let setting = |name: &str| manifest.get(&[table, &[key.clone(), name.into()]].concat());
        let named = setting("package")
            .and_then(Item::as_str)
            .or(setting("workspace").and(inherited.get(&key)).map(String::as_str));
        (key.clone(), named.unwrap_or(&key).to_string())
    };
    manifest.keys(table).into_iter().map(package).collect()
}
