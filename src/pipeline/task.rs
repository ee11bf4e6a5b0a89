//! What a model is for, which decides how it is calibrated, trained and judged.

use crate::format::checkpoint::CONFIG_FILE;
use crate::io::Checkpoint;
use crate::models::Config;
use crate::models::embed::folder::Folder;
use candle_core::Result;
use std::path::Path;

/// The result that a model's user takes from it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Task {
    /// The next token of a text.
    Generate,
    /// A vector for each text.
    Embed,
    /// A score for each pair of a query and a text.
    Rank,
    /// A class for each text.
    Classify,
    /// A class for each pair of texts.
    ClassifyPairs,
    /// A class for each token.
    Tag,
    /// The span of a text that answers a question.
    Extract,
}

impl Task {
    /// By a folder's modules of sentence-transformers, or else by its head.
    ///
    /// # Errors
    /// If it holds no model of an architecture that [`Config`] reads.
    pub fn of(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let own = if folder.is_dir() { Folder::open(folder)? } else { Folder::plain(folder) };
        let checkpoint = Checkpoint::open(&own.transformer)?;
        let (config, keys) =
            (Config::from_checkpoint(&checkpoint)?, checkpoint.settings(CONFIG_FILE)?);
        let has_classifier = checkpoint.files().names().any(|name| name.starts_with("classifier."));
        let takes_pairs = own.class() == "CrossEncoder"
            || ["sentence_transformers", "sbert_ce_default_activation_function"]
                .iter()
                .any(|key| keys.is_set(key));
        Ok(match keys["architectures"][0].as_str().unwrap_or_default() {
            _ if !own.modules.is_empty() => Self::Embed,
            _ if config.is_decoder() => Self::Generate,
            class if class.ends_with("ForQuestionAnswering") => Self::Extract,
            _ if !has_classifier => Self::Embed,
            class if class.ends_with("ForTokenClassification") => Self::Tag,
            _ if config.sizes.labels == 1 => Self::Rank,
            _ if takes_pairs => Self::ClassifyPairs,
            _ => Self::Classify,
        })
    }
}
