//! From texts to vectors.

use super::encoder::Encoder;
use super::modules::{Mode, Pooling, Stage};
use super::reader::Reader;
use crate::error::ensure;
use candle_core::{DType, Device, Result, Tensor};
use std::path::Path;

/// A model that embeds texts as sentence-transformers does with its folder: by its pooling, its `Dense`
/// and `Normalize` modules, its prompts and its limit on the length. A plain encoder gives the mean of
/// its tokens, and a plain language model its last token. It runs in f32 on the CPU, and in 16 bits on a GPU.
/// It needs the feature `embed`.
///
/// ```no_run
/// use candle_sparse::models::Embedder;
///
/// let embedder = Embedder::load("all-MiniLM-L6-v2", &candle_core::Device::Cpu)?;
/// assert_eq!(embedder.embed(&["a text", "another"])?.dims(), [2, embedder.width()]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub struct Embedder {
    encoder: Encoder,
    pooling: Pooling,
    stages: Vec<Stage>,
    width: usize,
}

impl Embedder {
    /// Loads a folder, dense or compressed.
    ///
    /// # Errors
    /// If it holds no model of [`Config`](crate::models::Config)'s architectures with a tokenizer, or has other modules.
    pub fn load(folder: impl AsRef<Path>, device: &Device) -> Result<Self> {
        let reader = Reader::open(folder.as_ref())?;
        let class = reader.folder.class();
        ensure!(
            class == "SentenceTransformer",
            "a {class} model: expected a SentenceTransformer, which embeds"
        );
        reader.folder.check_output([
            "feature-extraction",
            "last_hidden_state",
            "token_embeddings",
        ])?;
        let mut modules = reader.folder.modules.iter().filter(|module| module.0 != "Dropout");
        let first = modules.next();
        let class = first.map_or("no module", |module| &module.0);
        ensure!(
            class == "Pooling" || !reader.folder.is_described,
            "{class} after the transformer: expected Pooling"
        );
        let (hidden, keys) =
            (reader.config.sizes.hidden, reader.checkpoint.settings("config.json")?);
        let pooling = match (first, keys["architectures"][0].as_str()) {
            (Some((_, folder)), _) => Pooling::load(folder, hidden)?,
            (None, Some(class)) if class.ends_with("ForCausalLM") => {
                Pooling::of(Mode::Lasttoken, hidden)
            }
            (None, _) => Pooling::of(Mode::Mean, hidden),
        };
        let mut width = pooling.outputs();
        let stages = modules
            .map(|(class, folder)| Stage::load(class, folder, &mut width))
            .collect::<Result<_>>()?;
        let width = width.min(reader.folder.general.get_or("truncate_dim", width)?);
        Ok(Self { encoder: Encoder::load(reader, device)?, pooling, stages, width })
    }

    /// Puts one of the folder's prompts, such as `query`, before each text.
    ///
    /// # Errors
    /// If it has none of that name.
    pub fn with_prompt_name(mut self, name: &str) -> Result<Self> {
        self.encoder.reader = self.encoder.reader.with_prompt_name(name)?;
        Ok(self)
    }

    /// Cuts each text to so many tokens, its marks included, in place of the folder's limit.
    ///
    /// # Errors
    /// If that leaves no token, or is above the model's context.
    pub fn with_max_tokens(mut self, tokens: usize) -> Result<Self> {
        self.encoder.reader = self.encoder.reader.with_max_tokens(tokens)?;
        Ok(self)
    }

    /// The most tokens of a text that count.
    pub fn max_tokens(&self) -> usize {
        self.encoder.reader.max_tokens
    }

    /// The numbers in a vector.
    pub fn width(&self) -> usize {
        self.width
    }

    /// One vector for each text, in their order.
    ///
    /// # Shapes
    /// `[texts, width]` in f32, on the model's device.
    pub fn embed(&self, texts: &[&str]) -> Result<Tensor> {
        Ok(self.embed_and_count_cuts(texts)?.0)
    }

    /// As [`embed`](Self::embed), with the number of texts that were longer than the limit.
    pub fn embed_and_count_cuts(&self, texts: &[&str]) -> Result<(Tensor, usize)> {
        let Encoder { reader, device, .. } = &self.encoder;
        if texts.is_empty() {
            return Ok((Tensor::zeros((0, self.width), DType::F32, device)?, 0));
        }
        let skipped = if self.pooling.includes_prompt { 0 } else { reader.prompt_tokens()? };
        let (pooled, cut) = self.encoder.run(
            texts,
            |text| reader.read(text, None),
            |states, vectors| self.pooling.pool(states, skipped, vectors),
        )?;
        let pooled = Tensor::from_vec(pooled, (texts.len(), self.pooling.outputs()), &Device::Cpu)?;
        let vectors = self.stages.iter().try_fold(pooled, |x, stage| stage.forward(&x))?;
        Ok((vectors.narrow(1, 0, self.width)?.contiguous()?.to_device(device)?, cut))
    }
}

impl std::fmt::Debug for Embedder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Embedder({:?}, {} wide)", self.encoder.reader.folder.transformer, self.width)
    }
}
