//! Text of no one domain, for a model that cannot write its own.

use super::event::Listener;
use super::writing::Author;
use super::{devices::activation_dtype, hub::fetch_with, lines};
use crate::Precision;
use crate::error::ensure;
use crate::io::Checkpoint;
use crate::models::{Config, Llama, Tokenizer};
use candle_core::{Device, Error, Result};
use std::convert::Infallible;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;

/// The tokens of each text that the decoder writes: as many as most encoders read.
const LENGTH: usize = 256;
const MOST_LINES: usize = 1 << 18;

/// Where an encoder's general text comes from. It parses from `none`, and from anything else as a source.
#[derive(Debug, Clone, PartialEq, Eq, Default)]
#[non_exhaustive]
pub enum GeneralText {
    /// `HuggingFaceTB/SmolLM2-135M` writes it, which is fetched from the hub.
    #[default]
    Usual,
    /// A file with one text a line, or a decoder that writes it: a folder, or a name on the hub.
    From(PathBuf),
    /// There is none, and nothing is fetched.
    None,
}

impl std::str::FromStr for GeneralText {
    type Err = Infallible;

    fn from_str(text: &str) -> std::result::Result<Self, Infallible> {
        Ok(if text.eq_ignore_ascii_case("none") { Self::None } else { Self::From(text.into()) })
    }
}

/// A [`GeneralText`] that is at hand.
pub enum Source {
    File(PathBuf),
    Decoder(PathBuf),
}

impl GeneralText {
    pub(super) fn source(&self, listener: Listener) -> Result<Option<Source>> {
        let model = match self {
            Self::None => return Ok(None),
            Self::From(path) if path.is_file() => return Ok(Some(Source::File(path.clone()))),
            Self::From(model) => model.clone(),
            Self::Usual => "HuggingFaceTB/SmolLM2-135M".into(),
        };
        let folder = fetch_with(model, listener)
            .map_err(|cause| Error::Msg(format!("no decoder to write general text: {cause}")))?;
        let is_decoder = Config::from_checkpoint(&Checkpoint::open(&folder)?)?.is_decoder();
        ensure!(
            is_decoder,
            "--general {folder:?} is an encoder: expected a decoder, or a file of texts"
        );
        Ok(Some(Source::Decoder(folder)))
    }
}

impl Source {
    /// The file's lines, or the texts of a length that `write` has the decoder write.
    pub fn texts(
        &self,
        device: &Device,
        write: impl FnOnce(&Author, usize) -> Result<Vec<Vec<u32>>>,
    ) -> Result<Vec<String>> {
        let folder = match self {
            Self::File(path) => {
                return lines::texts(path)?
                    .take(MOST_LINES)
                    .map(|line| line.map(lines::clipped))
                    .collect();
            }
            Self::Decoder(folder) => folder,
        };
        let (checkpoint, tokenizer) = (Checkpoint::open(folder)?, Tokenizer::open(folder)?);
        let (config, mut hasher) = (Config::from_checkpoint(&checkpoint)?, DefaultHasher::new());
        (checkpoint.config()?, checkpoint.size_in_bytes()).hash(&mut hasher);
        // A CPU writes several times as fast in int8.
        let vb = crate::quantized(checkpoint.var_builder(activation_dtype(device), device), |_| {
            device.is_cpu().then_some(Precision::Int8)
        });
        let model = Llama::load(vb, &config)?.with_cuda_graphs();
        let author =
            Author { model: &model, config: &config, device, fingerprint: hasher.finish() };
        let written = write(&author, LENGTH.min(config.context()))?;
        let texts =
            written.iter().flat_map(|own| own.split(|token| config.end_tokens.contains(token)));
        texts.filter(|own| !own.is_empty()).map(|own| tokenizer.decode(own)).collect()
    }
}

/// The sentences of a text, which are as short as queries.
pub fn sentences(text: &str) -> impl Iterator<Item = &str> {
    const LEAST_BYTES: usize = 20;
    let ends = text.split_inclusive(". ").flat_map(|own| own.split_inclusive(['\n', '?', '!']));
    ends.map(str::trim).filter(|own| own.len() >= LEAST_BYTES)
}
