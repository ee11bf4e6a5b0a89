//! Prunes a checkpoint's layers, with one sublayer in memory at a time.

use super::config::Config;
use super::job::Job;
use super::streams::Streams;
use super::{bert, llama};
use crate::calibrate::{Method, output_error};
use crate::error::{ensure, fail};
use crate::io::Checkpoint;
use crate::io::refuse_quantised;
use crate::nn::in_layer;
use crate::{Pattern, SparseMatrix};
use candle_core::{DType, Device, Result, Tensor};

const HEAD: &str = "lm_head";
/// A part of a name that marks an embedding or a head, in the models of transformers.
const ENDS: [&str; 12] = [
    "embed",
    "wte",
    "wpe",
    "shared.",
    "relative_attention_bias",
    "lm_head",
    "cls.",
    "classifier",
    "pooler",
    "qa_outputs",
    "proj_out",
    "_head.",
];

/// Prunes the layers of a checkpoint. Memory follows the largest block, and not the model.
///
/// Magnitude pruning takes any checkpoint whose matrices are `[outputs, inputs]`. The other methods
/// take the architectures of [`Config`].
pub struct Pruner {
    checkpoint: Checkpoint,
    pattern: Pattern,
    method: Method,
    /// Each candidate, in order, with the tensor that it starts from and whether it is chosen.
    layers: Vec<(String, String, bool)>,
}

impl Pruner {
    /// Chooses every layer but the embeddings and the heads.
    ///
    /// # Errors
    /// If the checkpoint is quantised or stores its matrices as GPT-2 does, or the method needs an
    /// architecture that is not supported.
    pub fn new(checkpoint: &Checkpoint, &pattern: &Pattern, method: Method) -> Result<Self> {
        refuse_quantised(&checkpoint.config_json()?.into())?;
        let stored = checkpoint.layers()?;
        if let Some(layer) = stored
            .iter()
            .find(|layer| layer.name().ends_with("c_attn") && layer.dims().0 < layer.dims().1)
        {
            fail!(
                "{:?} is stored [inputs, outputs], as GPT-2's layers are: expected [outputs, inputs]",
                layer.name()
            );
        }
        let is_inner = |name: &str| {
            !ENDS.iter().any(|end| format!("{name}.").contains(end))
                && !["head", "score"].contains(&name)
        };
        let mut layers: Vec<_> = stored
            .iter()
            .map(|layer| {
                (
                    layer.name().to_string(),
                    format!("{}.weight", layer.name()),
                    is_inner(layer.name()),
                )
            })
            .collect();
        let config = checkpoint.config().and_then(|text| Config::from_json(&text));
        match config {
            Err(error) if method != Method::Magnitude => {
                fail!("{error}. Only the method magnitude takes any architecture")
            }
            Ok(config)
                if config.0.tie_word_embeddings
                    && config.is_decoder()
                    && layers.iter().all(|layer| layer.0 != HEAD) =>
            {
                layers.push((HEAD.into(), "model.embed_tokens.weight".into(), false));
            }
            _ => {}
        }
        Ok(Self { checkpoint: checkpoint.clone(), pattern, method, layers })
    }

    /// The names of the chosen layers.
    pub fn chosen(&self) -> Vec<&str> {
        self.layers.iter().filter(|layer| layer.2).map(|layer| layer.0.as_str()).collect()
    }

    /// Chooses anew. `choose` gets each candidate's name, and whether it is chosen now. A head that
    /// is tied to the embedding is pruned as a copy, and embeddings always by magnitude.
    pub fn choosing(mut self, mut choose: impl FnMut(&str, bool) -> bool) -> Self {
        self.layers
            .iter_mut()
            .for_each(|(name, _, is_chosen)| *is_chosen = choose(name, *is_chosen));
        self
    }

    /// Gives `each` every chosen layer's name, its pruned weight in the file's dtype, and its error:
    /// the relative change of its outputs on the calibration or, by magnitude, of its weights.
    ///
    /// # Shapes
    /// `calibration` is `[windows, tokens]` of token ids. Magnitude pruning needs none.
    ///
    /// # Errors
    /// If no layer is chosen, the calibration is missing, or a weight is not finite.
    pub fn run(
        &self,
        calibration: Option<&Tensor>,
        device: &Device,
        mut each: impl FnMut(&str, SparseMatrix, f64) -> Result<()>,
    ) -> Result<()> {
        let chosen = || self.layers.iter().filter(|layer| layer.2);
        ensure!(
            chosen().next().is_some(),
            "no layer to prune: expected a matrix NAME.weight of f32, f16 or bf16"
        );
        let pending = chosen()
            .map(|(name, weight, _)| Ok((name.clone(), self.checkpoint.stored_dtype(weight)?)))
            .collect::<Result<_>>()?;
        let mut job = Job { pattern: self.pattern, method: self.method, pending, sink: &mut each };
        match calibration {
            _ if self.method == Method::Magnitude => {}
            Some(windows) => self.calibrated(windows, device, &mut job)?,
            None => fail!("no calibration tokens: expected some for {}", self.method),
        }
        for (name, tensor, _) in chosen().filter(|layer| job.pending.contains_key(&layer.0)) {
            let weight = self.checkpoint.tensor(tensor, job.pending[name], device)?;
            let pruned = SparseMatrix::prune(&weight, &self.pattern).map_err(in_layer(name))?;
            let error = output_error(&weight.to_dtype(DType::F32)?, &pruned, None)?;
            (job.sink)(name, pruned, error)?;
        }
        Ok(())
    }

    fn calibrated(&self, windows: &Tensor, device: &Device, job: &mut Job) -> Result<()> {
        let (config, vb) = (
            Config::from_json(&self.checkpoint.config()?)?,
            self.checkpoint.dense_var_builder(DType::F32, device),
        );
        let mut streams = Streams::embed(
            &vb,
            &config,
            &windows.to_device(device)?,
            self.method == Method::Refit,
        )?;
        let load = if config.is_decoder() { llama::load_sublayer } else { bert::load_sublayer };
        for index in 0..2 * config.0.num_hidden_layers {
            if job.pending.is_empty() {
                return Ok(());
            }
            streams.prune_sublayer(load(&vb, &config.0, index)?, job)?;
        }
        let is_in_a_block =
            |name: &&String| name.split('.').any(|part| ["layers", "layer"].contains(&part));
        if let Some(name) = job.pending.keys().find(is_in_a_block) {
            fail!("the layer {name:?} is no part of the model that config.json describes");
        }
        match self.layers.iter().find(|layer| layer.0 == HEAD && layer.2 && config.is_decoder()) {
            Some((_, tensor, _)) => streams.prune_head(
                HEAD,
                &llama::load_final_norm(&vb, &config.0)?,
                vb.get((config.0.vocab_size, config.0.hidden_size), tensor)?,
                job,
            ),
            None => Ok(()),
        }
    }
}
