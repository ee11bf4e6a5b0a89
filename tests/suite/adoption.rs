//! `candle-sparse adopt`, on small workspaces. `tests/stock/run` builds one.

use crate::support::assert_error;
use std::path::PathBuf;
use std::process::Command;

const ADOPT: [&str; 2] = ["--path", env!("CARGO_MANIFEST_DIR")];
const COPY: &str = "adopted/candle-transformers";
const PACKAGE: &str = "[package]\nname = \"app\"\nversion = \"0.1.0\"\nedition = \"2021\"\n\n";

struct Project(tempfile::TempDir, Vec<(String, String)>);

impl Project {
    /// From each manifest's folder and text.
    fn new(manifests: &[(&str, &str)]) -> Self {
        let project = Self(
            tempfile::tempdir().unwrap(),
            manifests.iter().map(|own| (format!("{}Cargo.toml", own.0), own.1.into())).collect(),
        );
        for (folder, text) in manifests {
            std::fs::create_dir_all(project.path(&format!("{folder}src"))).unwrap();
            project.write(&format!("{folder}src/lib.rs"), "");
            project.write(&format!("{folder}Cargo.toml"), text);
        }
        project.write("Cargo.lock", include_str!("../../Cargo.lock"));
        project
    }

    fn with_dependencies(lines: &str) -> Self {
        Self::new(&[("", &format!("{PACKAGE}[dependencies]\n{lines}\n"))])
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    fn write(&self, name: &str, text: &str) {
        std::fs::write(self.path(name), text).unwrap()
    }

    fn adopt(&self, folder: &str, flags: &[&str]) -> Result<String, String> {
        let mut command = Command::new(env!("CARGO_BIN_EXE_candle-sparse"));
        let output =
            command.arg("adopt").args(flags).current_dir(self.path(folder)).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
    }

    fn assert_as_before(&self) {
        self.1.iter().for_each(|(name, text)| assert_eq!(&self.read(name), text));
        assert!(!self.path("adopted").exists());
    }
}

#[test]
fn each_way_to_write_a_manifest_is_adopted_once_and_undone_to_the_byte() {
    let alone = format!(
        "{PACKAGE}[dependencies]\n# the layers\ncandle-nn = \"0.11\" # kept\ncandle-transformers = \"0.11\"\n"
    );
    let windows = format!("\u{feff}{}", alone.replace('\n', "\r\n"));
    let tables = format!(
        "{PACKAGE}[dependencies.nn] # kept\npackage = \"candle-nn\"\nversion = \"0.11\"\n\n[target.'cfg(unix)'.dependencies]\ncandle-transformers = {{version=\"0.11\",optional=true}}\n\n[patch.crates-io]\n"
    );
    let root = "[workspace]\nmembers = [\"app\"] # kept\n\n[workspace.dependencies]\ncandle-nn = { version = \"0.11\", default-features = false }\ncandle-transformers = \"0.11\"\n";
    let member = format!(
        "{PACKAGE}[dependencies]\ncandle-nn.workspace = true\ncandle-transformers = {{ workspace = true }}\n"
    );
    for manifests in [
        &[("", &*alone)][..],
        &[("", &windows)],
        &[("", &tables)],
        &[("app/", &member), ("", root)],
    ] {
        let (project, folder) = (Project::new(manifests), manifests[0].0);
        let printed = project.adopt(folder, &ADOPT).unwrap();
        assert!(
            printed.contains("patch.crates-io.candle-transformers")
                && printed.contains("candle-sparse-nn"),
            "{printed}"
        );
        let (adopted, lock) = (project.read("Cargo.toml"), project.read("Cargo.lock"));
        assert!(
            adopted.contains("# kept")
                && project.read(&format!("{folder}Cargo.toml")).contains("candle-sparse = {"),
            "{adopted}"
        );
        let models = lock
            .split("[[package]]")
            .find(|entry| entry.contains("name = \"candle-transformers\""))
            .unwrap();
        assert!(models.contains("\"candle-sparse-nn\"") && !models.contains("source"), "{models}");
        assert!(!project.read(&format!("{COPY}/src/models/whisper/model.rs")).contains(".gelu()"));
        for flags in [&ADOPT[..], &[]] {
            assert_eq!(project.adopt("", flags).unwrap(), "nothing to change\n");
        }
        assert_eq!((project.read("Cargo.toml"), project.read("Cargo.lock")), (adopted, lock));
        project.adopt(folder, &["--undo"]).unwrap();
        project.assert_as_before();
        assert!(!project.read("Cargo.lock").contains("candle-sparse-nn"));
    }
}

#[test]
fn a_model_of_ones_own_needs_no_copy() {
    let project = Project::with_dependencies("candle-nn = \"0.11\"");
    project.adopt("", &ADOPT).unwrap();
    assert!(!project.path(COPY).exists() && !project.read("Cargo.toml").contains("patch"));
    project.adopt("", &["--undo"]).unwrap();
    project.assert_as_before();
    assert_eq!(project.adopt("", &["--undo"]).unwrap(), "nothing to undo\n");
}

#[test]
fn the_users_edits_stay() {
    let (project, model) = (
        Project::with_dependencies("candle-transformers = \"0.11\""),
        format!("{COPY}/src/models/vit.rs"),
    );
    project.adopt("", &ADOPT).unwrap();
    project.write(&model, "// mine");
    project.write(
        "Cargo.toml",
        &project.read("Cargo.toml").replace("[dependencies]", "[dependencies]\nrand = \"0.9\""),
    );
    for flags in [&ADOPT[..], &["--undo"], &ADOPT, &["--undo"]] {
        assert!(project.adopt("", flags).unwrap().contains("stay"));
        assert_eq!(project.read(&model), "// mine");
    }
    assert_eq!(
        project.read("Cargo.toml"),
        project.1[0].1.replace("[dependencies]", "[dependencies]\nrand = \"0.9\"")
    );
    std::fs::remove_file(project.path("adopted/record.json")).unwrap();
    assert_error(project.adopt("", &ADOPT), &["move it away"]);
    assert_eq!(project.read(&model), "// mine");
}

#[test]
fn a_failure_changes_nothing() {
    let project = Project::with_dependencies("candle-transformers = \"0.11\"");
    assert_error(project.adopt("", &[]), &["--path or --git"]);
    assert_error(project.adopt("", &["--path", "src"]), &["expected a checkout"]);
    assert_error(
        project.adopt("", &["--git", &format!("file://{}", project.path("none").display())]),
        &["cargo metadata"],
    );
    project.assert_as_before();
    assert_error(Project::with_dependencies("").adopt("", &ADOPT), &["neither"]);
}
