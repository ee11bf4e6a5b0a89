//! A folder's tokenizer and chat template, as transformers reads them.

mod added;
mod class;
#[cfg(feature = "pipeline")]
mod stream;
mod template;
mod windows;

use super::arch::{
    TokenizerClass::{Always, Usual},
    row_of,
};
use crate::error::{ensure, fail};
use crate::format::checkpoint::CONFIG_FILE;
use crate::format::text::{Settings, read_text};
use crate::io::files::at;
use added::AddedTokens;
use candle_core::{Error, Result};
use class::Class;
use serde_json::json;
use std::path::{Path, PathBuf};
#[cfg(feature = "pipeline")]
pub(crate) use stream::TextStream;
pub(crate) use template::Template;
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::{NormalizerWrapper, TruncationDirection};

/// Turns texts into the tokens that transformers' `AutoTokenizer` gives for the same folder. It needs the feature
/// `embed`.
pub struct Tokenizer {
    pub(crate) inner: tokenizers::Tokenizer,
    /// Of `tokenizer_config.json`.
    pub(crate) settings: Settings,
    /// The end at which a long text is cut.
    pub(crate) truncation: TruncationDirection,
    /// Whether the model is told which text of a pair a token is from.
    pub(crate) has_types: bool,
    added: AddedTokens,
    folder: PathBuf,
}

fn class_of(folder: &Path, settings: &Settings) -> Result<Class> {
    let config = &Settings::read(&folder.join(CONFIG_FILE))?;
    let stated = settings.get::<String>("tokenizer_class")?.or(config.get("tokenizer_class")?);
    let name = match (row_of(config).map(|row| row.tokenizer), stated.as_deref()) {
        (Some(Always(name)), _) | (_, Some(name)) | (Some(Usual(name)), _) => name,
        (None, None) if folder.join("tokenizer.json").exists() => "TokenizersBackend",
        (None, None) => "BertTokenizer",
    };
    let unknown = || {
        settings
            .error(format!("the tokenizer_class {name:?}: expected one that docs/formats.md lists"))
    };
    Ok(Class::named(name).ok_or_else(unknown)?)
}

/// What `tokenizer.json` holds or, without one, BERT's `vocab.txt`.
fn stored(folder: &Path, class: Class) -> Result<tokenizers::Tokenizer> {
    let (whole, words) = (folder.join("tokenizer.json"), folder.join("vocab.txt"));
    if whole.exists() || !words.exists() {
        return read_text(&whole)?.parse().map_err(at(&whole));
    }
    let vocabulary = WordPiece::read_bytes(read_text(&words)?.as_bytes()).map_err(at(&words))?;
    let pieces = tokenizers::Tokenizer::new(
        WordPiece::builder().vocab(vocabulary).build().map_err(at(&words))?,
    );
    ensure!(
        class.fits(&pieces),
        "{words:?} beside a {class:?} tokenizer: expected BERT's, or a tokenizer.json"
    );
    Ok(pieces)
}

impl Tokenizer {
    /// Reads a folder's `tokenizer.json`, or BERT's `vocab.txt`, and the files of settings beside it.
    ///
    /// # Errors
    /// If there is none, a file is damaged, or a key that changes the tokens is one that we do not follow.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let settings = Settings::read(&folder.join("tokenizer_config.json"))?;
        settings.refuse(&[
            "fast_tokenizer_files",
            "fix_mistral_regex",
            "gguf_file",
            "init_inputs",
            "merges",
            "vocab",
        ])?;
        ensure!(
            !settings["auto_map"].is_array() && settings["auto_map"]["AutoTokenizer"].is_null(),
            "{} has an auto_map, which names code of its own: expected one of transformers' tokenizers",
            settings.name
        );
        let class = class_of(folder, &settings)?;
        let stored = stored(folder, class)?;
        let inputs = settings.get::<Vec<String>>("model_input_names")?;
        let has_types = inputs.map_or(class == Class::Bert, |inputs| {
            inputs.iter().any(|input| input == "token_type_ids")
        });
        let truncation = match settings.get::<String>("truncation_side")?.as_deref() {
            Some("left") => TruncationDirection::Left,
            Some("right") => TruncationDirection::Right,
            Some(other) => {
                fail!("{}: truncation_side is {other:?}: expected left or right", settings.name)
            }
            None => stored.get_truncation().map(|own| own.direction).unwrap_or_default(),
        };
        let class = if class.fits(&stored) { class } else { Class::Generic };
        let added = AddedTokens::read(folder, &settings, class, &stored)?;
        let mut inner =
            class.rebuild(stored, &settings, added.text_of("unk_token").unwrap_or_default())?;
        added.add_to(&mut inner, class)?;
        let token = |key: &str| match added
            .text_of(key)
            .and_then(|text| Some((text, inner.token_to_id(text)?)))
        {
            Some(token) => Ok(json!(token)),
            None => Err(settings.error(format!("expected a {key}")).into()),
        };
        if let Some(own) = class.post_processor(token)? {
            inner.with_post_processor(Some(own));
        }
        inner.with_padding(None).with_truncation(None).map_err(Error::msg)?;
        inner.set_encode_special_tokens(settings.get_or("split_special_tokens", false)?);
        Ok(Self { inner, settings, truncation, has_types, added, folder: folder.into() })
    }

    /// The tokens of a text, with the special ones that the model expects around it.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, true).map_err(Error::msg)?.get_ids().into())
    }

    /// The tokens of a text, with none around it.
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        self.first_tokens(text.chars(), usize::MAX)
    }

    /// The text of some tokens, without the special ones.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.inner.decode(tokens, true).map_err(Error::msg)
    }

    /// The special tokens that stand before every text.
    #[cfg(feature = "pipeline")]
    pub(crate) fn start_tokens(&self) -> Result<Vec<u32>> {
        let encoding = self.inner.encode("a", true).map_err(Error::msg)?;
        let count =
            encoding.get_special_tokens_mask().iter().take_while(|&&flag| flag == 1).count();
        Ok(encoding.get_ids()[..count].into())
    }

    /// Has all but the special tokens put into lower case first.
    pub(crate) fn lower_case(&mut self) -> Result<()> {
        let steps = [json!({"type": "Lowercase"})]
            .into_iter()
            .chain(self.inner.get_normalizer().map(|own| json!(own)));
        let all = class::step::<NormalizerWrapper>(
            &json!({"type": "Sequence", "normalizers": Vec::from_iter(steps)}),
        )?;
        self.inner.with_normalizer(all).map(drop).map_err(Error::msg)
    }
}

impl std::fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Tokenizer({:?})", self.folder)
    }
}
