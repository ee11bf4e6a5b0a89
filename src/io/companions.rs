//! The files that stand beside a model's weights: its tokenizer, its configs and its licence.

use super::Checkpoint;
use super::files::{Draft, at};
use candle_core::Result;
use std::fs::File;
use std::path::{Path, PathBuf};

/// A lone file's neighbours are not its own.
pub fn of(source: &Checkpoint) -> Result<Vec<PathBuf>> {
    const ENDINGS: [&str; 5] = [".json", ".txt", ".model", ".jinja", ".tiktoken"];
    let Some(folder) = source.own_folder() else { return Ok(Vec::new()) };
    let mut paths = Vec::new();
    for entry in std::fs::read_dir(folder).map_err(at(folder))? {
        let entry = entry.map_err(at(folder))?;
        let name = entry.file_name().to_string_lossy().into_owned();
        let is_wanted =
            ENDINGS.iter().any(|ending| name.ends_with(ending)) || name.starts_with("LICENSE");
        if is_wanted && !name.ends_with(".index.json") && entry.path().is_file() {
            paths.push(entry.path());
        }
    }
    Ok(paths)
}

pub fn copy(source: &Checkpoint, folder: &Path) -> Result<()> {
    for path in of(source)? {
        let mut original = File::open(&path).map_err(at(&path))?;
        let target = folder.join(path.file_name().unwrap_or_default());
        Draft::write(&target, |file| Ok(std::io::copy(&mut original, file).map(drop)?))?
            .publish()?;
    }
    Ok(())
}

/// Whether any model may have a file of this name, so that it is not the user's own.
pub fn is_usual(name: &str) -> bool {
    const OTHERS: &str = "LICENSE added_tokens.json chat_template.jinja config.json generation_config.json \
        merges.txt model.safetensors.index.json special_tokens_map.json tokenizer.json tokenizer.model \
        tokenizer_config.json vocab.json vocab.txt";
    name.starts_with("model") && name.ends_with(".safetensors")
        || OTHERS.split(' ').any(|usual| usual == name)
}
