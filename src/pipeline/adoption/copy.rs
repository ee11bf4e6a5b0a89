//! The project's own copy of candle-transformers.

use super::manifest::Manifest;
use crate::io::files::at;
use crate::io::side_files::checksum;
use candle_core::Result;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use toml_edit::Value;

/// Methods of `Tensor` that are slow on the CPU and that no swap reaches, each with the activation that does the same.
const REDIRECTED: [(&str, &str); 3] = [("gelu", "NewGelu"), ("gelu_erf", "Gelu"), ("silu", "Silu")];

/// Makes a model's own `Linear`, as T5 has one, hold ours. It goes on converting its weight for an input of another type.
/// These apply only to a file that has all of them.
const OWN_LINEAR: [(&str, &str); 4] = [
    (
        "pub struct Linear {\n    weight: Tensor,",
        "pub struct Linear {\n    weight: candle_nn::Linear,\n    dtype: candle::DType,",
    ),
    (
        "let weight = vb.get_with_hints((d2, d1), \"weight\", init_ws)?;",
        "let (dtype, weight) = (vb.dtype(), candle_nn::linear_no_bias(d1, d2, vb)?);",
    ),
    ("Ok(Linear { weight, span })", "Ok(Linear { weight, dtype, span })"),
    (
        "let weight = self.weight.to_dtype(xs.dtype())?;",
        "if xs.dtype() == self.dtype {\n            return self.weight.forward(xs);\n        }\n        \
         let weight = self.weight.try_weight()?.to_dtype(xs.dtype())?;",
    ),
];

const PRODUCT: &str = ".matmul(";

/// Turns each `.matmul(right)` into `.apply(&candle_nn::ops::times(right))`, which needs no import.
fn with_our_products(text: &str) -> String {
    let Some((before, rest)) = text.split_once(PRODUCT) else { return text.into() };
    let mut depth = 1;
    let closes = |letter: char| {
        depth += i32::from(letter == '(') - i32::from(letter == ')');
        depth == 0
    };
    match rest.split_once(closes) {
        Some((right, after)) => format!(
            "{before}.apply(&candle_nn::ops::times({})){}",
            with_our_products(right),
            with_our_products(after)
        ),
        None => text.into(),
    }
}

/// The files under a folder, less what Cargo adds to a package.
fn files(folder: &Path) -> Result<Vec<PathBuf>> {
    let is_cargos = |name: &str| {
        name.starts_with(".cargo") || ["Cargo.lock", "Cargo.toml.orig", "target"].contains(&name)
    };
    let walk = walkdir::WalkDir::new(folder).into_iter();
    let mut files = Vec::new();
    for entry in walk.filter_entry(|entry| {
        entry.depth() != 1 || !is_cargos(&entry.file_name().to_string_lossy())
    }) {
        let entry = entry.map_err(at(folder))?;
        files.extend(
            entry
                .path()
                .strip_prefix(folder)
                .ok()
                .filter(|_| !entry.file_type().is_dir())
                .map(PathBuf::from),
        );
    }
    Ok(files)
}

/// What tells whether the copy has been edited.
pub fn checksums(folder: &Path) -> Result<BTreeMap<String, u32>> {
    let of_file = |name: PathBuf| {
        Ok((name.to_string_lossy().replace('\\', "/"), checksum(&folder.join(name))?))
    };
    files(folder)?.into_iter().map(of_file).collect()
}

/// Copies the package into an empty folder, with these settings for its candle-nn. Returns what else is now ours.
pub fn write(package: &Path, folder: &Path, settings: Vec<(&str, Value)>) -> Result<String> {
    let (mut calls, mut owners) = (0, Vec::new());
    for name in files(package)? {
        let (from, to) = (package.join(&name), folder.join(&name));
        let mut bytes = std::fs::read(&from).map_err(at(&from))?;
        if name.extension().is_some_and(|ending| ending == "rs") {
            let mut text = String::from_utf8(bytes).map_err(at(&from))?;
            for (method, activation) in REDIRECTED {
                let call = format!(".{method}()");
                calls += text.matches(&call).count();
                text =
                    text.replace(&call, &format!(".apply(&candle_nn::Activation::{activation})"));
            }
            calls += text.matches(PRODUCT).count();
            text = with_our_products(&text);
            if OWN_LINEAR.iter().all(|(old, _)| text.matches(old).count() == 1) {
                text = OWN_LINEAR.iter().fold(text, |text, (old, new)| text.replace(old, new));
                owners.push(format!(
                    "the `Linear` of {}",
                    name.file_name().unwrap_or_default().display()
                ));
            }
            bytes = text.into();
        }
        to.parent()
            .map_or(Ok(()), std::fs::create_dir_all)
            .and_then(|()| std::fs::write(&to, bytes))
            .map_err(at(&to))?;
    }
    let mut manifest = Manifest::read(folder, "Cargo.toml".as_ref())?;
    manifest.amend(&["dependencies".into(), "candle-nn".into()], settings)?;
    // Cargo hides the warnings of a registry's packages, and not those of a folder.
    manifest.set(&["lints", "rust", "warnings"], "allow".into())?;
    manifest.write()?;
    let methods = REDIRECTED.map(|(method, _)| format!("{method}()")).join(", ");
    Ok([vec![format!("{calls} calls of {methods}, matmul()")], owners].concat().join("; "))
}
