//! The files that go with a model's weights: its tokenizer, configs, code, licence and modules.

use super::Checkpoint;
use super::files::{Draft, at};
use crate::format::checkpoint::CONFIG_FILE;
use candle_core::Result;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use walkdir::WalkDir;

/// Files by their paths inside a folder, which have `/` between their parts.
pub type Files = BTreeMap<String, PathBuf>;

/// Whether a file of a model's folder goes with the model: all do but hidden ones, and weights in any
/// format. The modules of sentence-transformers, in folders like `2_Dense`, keep their own weights.
pub fn is_companion(name: &str) -> bool {
    const WEIGHTS: [&str; 19] = [
        ".safetensors",
        ".index.json",
        ".bin",
        ".pt",
        ".pth",
        ".ckpt",
        ".h5",
        ".keras",
        ".msgpack",
        ".ot",
        ".onnx",
        ".onnx_data",
        ".onnx.data",
        ".gguf",
        ".ggml",
        ".tflite",
        ".mlmodel",
        ".pb",
        ".nemo",
    ];
    let (folder, file) = name.rsplit_once('/').unwrap_or(("", name));
    let is_module =
        folder.contains('_') && folder.split(['_', '/']).any(|part| part.parse::<u8>().is_ok());
    let is_weights = WEIGHTS.iter().any(|ending| file.to_lowercase().ends_with(ending));
    !name.split('/').any(|part| part.starts_with('.'))
        && (!is_weights || is_module && ["model.safetensors", "pytorch_model.bin"].contains(&file))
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
    let mut files = list(folder, true, |path| !is_hidden(path) && !is_output(path))?;
    files.retain(|name, path| is_companion(name) && name != CONFIG_FILE && path.is_file());
    Ok(files)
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
