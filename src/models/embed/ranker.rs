//! From pairs of texts to scores.

use super::encoder::Encoder;
use super::folder::Folder;
use super::modules::{Activation, Mode, Pooling, activation};
use super::reader::Reader;
use crate::error::ensure;
use crate::models::parts::classifier::{Classifier, Scored};
use candle_core::{DType, Device, Result, Tensor};
use std::path::Path;

/// A cross-encoder: an encoder with a classification head, which reads a query and a text together.
/// It needs the feature `embed`.
pub struct Ranker {
    encoder: Encoder,
    head: Classifier,
    squash: Activation,
}

impl Ranker {
    /// Loads a folder, dense or compressed.
    ///
    /// # Errors
    /// If it holds no encoder of [`Bert`](crate::models::Bert)'s kinds with a tokenizer and such a head.
    pub fn load(folder: impl AsRef<Path>, device: &Device) -> Result<Self> {
        let own = Folder::open(folder.as_ref())?;
        if let Some((class, _)) = own.modules.first() {
            crate::error::fail!(
                "the module {class} after the encoder: expected a cross-encoder, which has none"
            );
        }
        own.check_output(["sequence-classification", "logits", "scores"])?;
        // `CrossEncoder` passes over the settings that another class saved.
        let reader = Reader::of(if own.class() == "CrossEncoder" {
            own
        } else {
            Folder::plain(&own.transformer)
        })?;
        let head = Encoder::classifier(&reader, Scored::Texts)?;
        let own = reader.checkpoint.settings("config.json")?;
        let named = [
            &reader.folder.general["activation_fn"],
            &own["sentence_transformers"]["activation_fn"],
            &own["sbert_ce_default_activation_function"],
        ];
        let usual =
            if reader.config.sizes.labels == 1 { "torch.nn.Sigmoid" } else { "torch.nn.Identity" };
        let squash = activation(named.into_iter().find_map(|name| name.as_str()).unwrap_or(usual))?;
        Ok(Self { encoder: Encoder::load(reader, device)?, head, squash })
    }

    /// Cuts each pair to so many tokens, its marks included, in place of the folder's limit.
    ///
    /// # Errors
    /// If that leaves no token, or is above the model's context.
    pub fn with_max_tokens(mut self, tokens: usize) -> Result<Self> {
        self.encoder.reader = self.encoder.reader.with_max_tokens(tokens)?;
        Ok(self)
    }

    /// The scores of each text beside the query, as sentence-transformers' `CrossEncoder` gives them, and the
    /// number of pairs that were longer than the limit.
    ///
    /// # Shapes
    /// `[texts, labels]` in f32, on the CPU. A reranker has one label.
    ///
    /// # Errors
    /// If a score is not finite.
    pub fn score(&self, query: &str, texts: &[&str]) -> Result<(Tensor, usize)> {
        let (logits, cut) = self.logits(Some(query), texts)?;
        Ok(((self.squash)(&logits)?, cut))
    }

    /// Without a query, each text is read alone.
    pub(crate) fn logits(&self, query: Option<&str>, texts: &[&str]) -> Result<(Tensor, usize)> {
        let (reader, hidden) = (&self.encoder.reader, self.encoder.reader.config.sizes.hidden);
        if texts.is_empty() {
            return Ok((
                Tensor::zeros((0, reader.config.sizes.labels), DType::F32, &Device::Cpu)?,
                0,
            ));
        }
        let pooling =
            Pooling::of(if self.head.takes_mean { Mode::Mean } else { Mode::Cls }, hidden);
        let (states, cut) = self.encoder.run(
            texts,
            |text| reader.read(query.unwrap_or(text), query.and(Some(text))),
            |states, all| pooling.pool(states, 0, all),
        )?;
        let states = Tensor::from_vec(states, (texts.len(), hidden), &Device::Cpu)?;
        let logits = self.head.logits(&states)?;
        let fault = crate::format::first_non_finite(&logits.flatten_all()?.to_vec1::<f32>()?);
        ensure!(
            fault.is_none(),
            "the model's scores are not finite: check the weights of its head"
        );
        Ok((logits, cut))
    }
}

impl std::fmt::Debug for Ranker {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Ranker({:?})", self.encoder.reader.folder.transformer)
    }
}
