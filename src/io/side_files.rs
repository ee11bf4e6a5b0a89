//! The files that go with a model's weights: its tokenizer, configs, code, licence and modules.

use super::Checkpoint;
use super::files::{Draft, at};
use crate::format::checkpoint::{CONFIG_FILE, SINGLE_FILE};
use crate::format::text::{parse_json, read_text};
use candle_core::Result;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use walkdir::WalkDir;

/// Files by their paths inside a folder, which have `/` between their parts.
pub type Files = BTreeMap<String, PathBuf>;

/// The endings of weights, in any tool's format.
const WEIGHTS: &str = "safetensors bin pt pth pte pt2 ckpt h5 hdf5 keras msgpack ot onnx onnx_data ort gguf ggml \
    llamafile tflite mlmodel mlpackage mlmodelc pb nemo npz pkl pickle joblib pdparams pdiparams engine plan dduf \
    distcp tar zip";
/// The folders in which the hub's models keep exports and first releases.
const EXPORTS: [&str; 4] = ["onnx", "openvino", "coreml", "original"];

/// Endings may follow each other, as in `model.onnx.data` and `model.safetensors.index.json`.
fn is_weights(file: &str) -> bool {
    let file = file.to_lowercase();
    let is_text = [".py", ".md", ".txt"].iter().any(|ending| file.ends_with(ending));
    !is_text && file.split('.').skip(1).any(|ending| WEIGHTS.split(' ').any(|own| own == ending))
}

/// The folders that a `modules.json` names.
pub fn module_folders(list: &Path) -> Vec<String> {
    let modules = read_text(list).ok().and_then(|text| parse_json(&text).ok());
    let paths = modules
        .iter()
        .flat_map(|all| all.as_array())
        .flatten()
        .filter_map(|module| module["path"].as_str());
    paths
        .filter(|path| !path.is_empty())
        .map(|path| format!("{}/", path.trim_end_matches('/')))
        .collect()
}

/// Those of a folder's files that go with the model. Hidden ones and weights do not, and neither does a folder with
/// another copy of the model. The `modules` of sentence-transformers keep their own weights, in one format.
pub fn among<'a>(names: &[&'a str], modules: &[String]) -> Vec<&'a str> {
    let split = |name: &'a str| name.split_at(name.rfind('/').map_or(0, |at| at + 1));
    let is_module = |folder: &str| modules.iter().any(|module| folder.starts_with(module));
    let copies: BTreeSet<_> = names
        .iter()
        .filter_map(|name| name.split_once('/'))
        .filter(|(top, rest)| EXPORTS.contains(top) || rest.split('/').any(is_weights))
        .map(|(top, _)| top)
        .collect();
    let goes_along = |name: &&'a str| match split(name) {
        _ if name.split('/').any(|part| part.starts_with('.')) => false,
        (folder, "pytorch_model.bin") if is_module(folder) => {
            !names.contains(&&*format!("{folder}{SINGLE_FILE}"))
        }
        (folder, file) if is_module(folder) => file == SINGLE_FILE || !is_weights(file),
        (folder, file) => {
            !is_weights(file) && !copies.contains(folder.split('/').next().unwrap_or(""))
        }
    };
    names.iter().copied().filter(goes_along).collect()
}

/// The `files` of a folder that are copied as they are.
pub fn copied_of(folder: &Path, mut files: Files) -> Files {
    let names = Vec::from_iter(files.keys().map(String::as_str));
    let chosen: BTreeSet<_> = among(&names, &module_folders(&folder.join("modules.json")))
        .into_iter()
        .map(String::from)
        .collect();
    files.retain(|name, path| chosen.contains(name) && name != CONFIG_FILE && path.is_file());
    files
}

/// All but the folders under `folder`, less what `enters` turns down.
pub fn list(folder: &Path, follows_links: bool, enters: impl Fn(&Path) -> bool) -> Result<Files> {
    let walk = WalkDir::new(folder).min_depth(1).follow_links(follows_links).into_iter();
    let mut files = Files::new();
    for entry in walk.filter_entry(|entry| enters(entry.path())) {
        let entry = entry.map_err(at(folder))?;
        let parts = entry.path().strip_prefix(folder).unwrap_or(entry.path()).iter();
        let name = parts.map(|part| part.to_string_lossy()).collect::<Vec<_>>().join("/");
        if !entry.file_type().is_dir() {
            files.insert(name, entry.into_path());
        }
    }
    Ok(files)
}

/// Those that are copied as they are. A lone file's neighbours are not its own, and neither is an
/// `output` folder inside the model's.
pub fn of(source: &Checkpoint, output: &Path) -> Result<Files> {
    let Some(folder) = source.own_folder() else { return Ok(Files::new()) };
    let is_hidden = |path: &Path| {
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
    };
    let is_output =
        |path: &Path| path.is_dir() && path.canonicalize().is_ok_and(|path| path == output);
    Ok(copied_of(folder, list(folder, true, |path| !is_hidden(path) && !is_output(path))?))
}

/// Tells a file that we wrote from one that the user has changed since.
pub fn checksum(path: &Path) -> Result<u32> {
    copy_into(path, std::io::sink())
}

fn copy_into(path: &Path, target: impl Write) -> Result<u32> {
    let mut target = flate2::CrcWriter::new(target);
    std::io::copy(&mut File::open(path).map_err(at(path))?, &mut target).map_err(at(path))?;
    Ok(target.crc().sum())
}

/// Returns each file's checksum.
pub fn copy(files: &Files, folder: &Path) -> Result<BTreeMap<String, u32>> {
    let mut checksums = BTreeMap::new();
    for (name, path) in files {
        let target = folder.join(name);
        std::fs::create_dir_all(super::files::parent_of(&target)).map_err(at(&target))?;
        let draft = Draft::write(&target, |file| {
            checksums.insert(name.clone(), copy_into(path, file)?);
            Ok(())
        });
        draft?.publish()?;
    }
    Ok(checksums)
}
