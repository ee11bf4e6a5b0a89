//! Prunes a checkpoint's layers, with one sublayer in memory at a time.

mod hidden_states;
mod job;
mod mixture;
mod neurons;
#[cfg(feature = "pipeline")]
pub(crate) mod removal;
mod roles;
#[cfg(feature = "pipeline")]
pub(crate) mod slicing;
mod spread;
mod stack;

use super::config::Config;
use super::parts::{
    embeddings::{Text, spread_out},
    sublayer::Layer,
};
use crate::error::in_layer;
use crate::error::{ensure, fail};
use crate::fit::{Method, Recipe, output_error};
use crate::format::checkpoint::{CONFIG_FILE, is_shortcut};
use crate::io::Checkpoint;
use crate::io::StoredLayer;
use crate::lock::locked;
use crate::precision::Bits;
use crate::{Pattern, Precision, SparseMatrix};
use candle_core::{DType, Device, Result, Tensor};
use candle_nn::VarBuilder;
use hidden_states::HiddenStates;
use job::{Findings, Job};
use std::sync::Mutex;

const HEAD: &str = "lm_head";

/// Prunes the layers of a checkpoint. Memory follows the largest block, and not the model.
///
/// Magnitude pruning takes any checkpoint whose matrices are `[outputs, inputs]`, and GPT-2's, which come back
/// transposed as they are stored. It takes convolutions too. The other methods take the architectures of [`Config`]. For any other model, see
/// [`tracked`](crate::tracked).
pub struct Pruner {
    checkpoint: Checkpoint,
    /// For the names that are no layer's.
    pattern: Pattern,
    method: Method,
    layers: Vec<Candidate>,
    /// Which of them is an encoder's table of words.
    words: Option<usize>,
    skipped_neurons: f64,
    /// The model that the checkpoint was cut out of, and the number there of each of its blocks.
    teacher: Option<(Checkpoint, Vec<usize>)>,
    findings: Mutex<Findings>,
}

struct Candidate {
    name: String,
    /// What it starts from: for a tied head, the embedding.
    stored: StoredLayer,
    /// Why it is not usually chosen.
    role: Option<&'static str>,
    /// Whether rounding takes it to int8 with no pattern: a decoder's head, or an encoder's table of words.
    is_vocabulary: bool,
    is_chosen: bool,
    recipe: Recipe,
}

impl Candidate {
    fn is_rounded_vocabulary(&self) -> bool {
        self.is_chosen && self.is_vocabulary && self.recipe.bits.is_some()
    }
}

impl Pruner {
    /// Chooses every layer but the embeddings, the heads, the routers of experts, and transposed and first convolutions.
    ///
    /// # Errors
    /// If [`Checkpoint::layers`] refuses it, or the method needs an architecture that is not supported.
    pub fn new(checkpoint: &Checkpoint, &pattern: &Pattern, method: Method) -> Result<Self> {
        let mut stored = checkpoint.layers()?;
        stored.retain(|layer| !is_shortcut(layer.name()));
        let roles = roles::roles(&stored.iter().map(StoredLayer::name).collect::<Vec<_>>());
        let candidate = |name: &str, stored: &StoredLayer, role: Option<_>| Candidate {
            name: name.into(),
            stored: stored.clone(),
            role,
            is_vocabulary: name == HEAD,
            is_chosen: role.is_none(),
            recipe: Recipe { pattern, bits: None },
        };
        let mut layers: Vec<_> = stored
            .iter()
            .zip(roles)
            .map(|(layer, role)| {
                candidate(layer.name(), layer, role.or(roles::of_convolution(layer)))
            })
            .collect();
        let config = checkpoint.config().and_then(|text| Config::from_json(&text));
        let mut words = None;
        match config {
            Err(error) if method != Method::Magnitude => {
                fail!(
                    "{error}. To calibrate any other Candle model, use `candle_sparse::tracked` in its own program. \
                     The method magnitude takes any architecture, but often ruins a model, and cannot check this one"
                )
            }
            Ok(Config { architecture, .. }) => {
                let is_head =
                    |layer: &&mut Candidate| architecture.other_heads().contains(&&*layer.name);
                for layer in layers.iter_mut().filter(is_head) {
                    (layer.role, layer.is_chosen) = (Some("a head"), false);
                }
                let name =
                    architecture.words(&checkpoint.var_builder(DType::F32, &Device::Cpu)).prefix();
                match (
                    architecture.ties_head(),
                    stored.iter().position(|layer| layer.name() == name),
                ) {
                    (None, table) => words = table,
                    (Some(true), Some(table)) if layers.iter().all(|own| own.name != HEAD) => {
                        layers.push(candidate(HEAD, &stored[table], Some("a head")))
                    }
                    _ => {}
                }
            }
            _ => {}
        }
        Ok(Self {
            checkpoint: checkpoint.clone(),
            pattern,
            method,
            layers,
            words,
            skipped_neurons: 0.0,
            teacher: None,
            findings: Mutex::default(),
        })
    }

    /// Has the kept weights rounded, as by [`Calibration::compress`](crate::calibrate::Calibration::compress).
    ///
    /// That also chooses `lm_head`, or an encoder's table of words if it was not chosen, which is rounded to int8 and
    /// not pruned. Where a head is tied, the embedding is rounded in its place, and comes under its own name.
    pub fn with_precision(mut self, precision: Precision) -> Self {
        let bits = precision.bits();
        for (index, layer) in self.layers.iter_mut().enumerate() {
            layer.is_vocabulary |= bits.is_some() && !layer.is_chosen && self.words == Some(index);
            layer.recipe.bits = bits;
            layer.is_chosen |= bits.is_some() && layer.is_vocabulary;
        }
        self
    }

    /// Gives each chosen layer a pattern and a precision of its own. Those that get none are no longer chosen.
    pub fn with_recipes(
        mut self,
        mut recipe_of: impl FnMut(&str) -> Option<(Pattern, Precision)>,
    ) -> Self {
        for layer in self.layers.iter_mut().filter(|layer| layer.is_chosen) {
            match recipe_of(&layer.name) {
                Some((pattern, precision)) => {
                    layer.recipe = Recipe { pattern, bits: precision.bits() }
                }
                None => layer.is_chosen = false,
            }
        }
        self
    }

    /// Whether the layer of this name is a rounded vocabulary, or the embedding that is tied to one.
    fn serves_as_rounded_vocabulary(&self, name: &str) -> bool {
        self.layers.iter().any(|head| head.is_rounded_vocabulary() && head.stored.name() == name)
    }

    /// The pattern that the weight which [`run`](Self::run) gives under this name follows.
    pub fn pattern_of(&self, name: &str) -> Pattern {
        match self.layers.iter().find(|layer| layer.name == name) {
            _ if self.serves_as_rounded_vocabulary(name) => {
                Pattern::unstructured(0.0).unwrap_or(self.pattern)
            }
            // Rounding alone leaves the zeros of an earlier pattern.
            Some(layer) if layer.recipe.pattern.sparsity() == 0.0 => {
                layer.stored.pattern().unwrap_or(layer.recipe.pattern)
            }
            Some(layer) => layer.recipe.pattern,
            None => self.pattern,
        }
    }

    /// The names of the chosen layers.
    pub fn chosen(&self) -> Vec<&str> {
        self.layers
            .iter()
            .filter(|layer| layer.is_chosen)
            .map(|layer| layer.name.as_str())
            .collect()
    }

    /// Each layer that is not chosen, and each other tensor of two or more dimensions, with a few words
    /// on why.
    ///
    /// # Errors
    /// If a tensor is damaged.
    pub fn left_out(&self) -> Result<Vec<(String, &'static str)>> {
        let unchosen = self.layers.iter().filter(|layer| {
            !layer.is_chosen && !self.serves_as_rounded_vocabulary(layer.stored.name())
        });
        let mut all: Vec<_> = unchosen
            .map(|layer| (layer.name.clone(), layer.role.unwrap_or("not chosen")))
            .collect();
        for (name, form) in self.checkpoint.tensors()? {
            let sides =
                form.header(self.checkpoint.files())?.0.iter().filter(|&&size| size > 1).count();
            if sides > 1
                && !is_shortcut(&name)
                && self.layers.iter().all(|layer| layer.stored.tensor != name)
            {
                all.push((name, "no layer's weight"));
            }
        }
        Ok(all)
    }

    /// The experts that saw fewer tokens in the last run than they have inputs, each with its tokens. The fewer those
    /// are, the nearer its weights stay to what magnitude would give.
    pub fn rare_experts(&self) -> Vec<(String, usize)> {
        locked(&self.findings).rare_experts.clone()
    }

    /// Has each of a decoder's gated MLPs and mixtures skip this share of its neurons, as by
    /// [`Experts::skip_neurons`](crate::nn::Experts::skip_neurons). Their layers then take all their inputs. A run needs
    /// texts for that, and no chosen layer.
    pub fn with_skipped_neurons(self, skipped_neurons: f64) -> Self {
        Self { skipped_neurons, ..self }
    }

    /// For a checkpoint that was cut out of another: its layers are fitted to what those of that one give.
    #[cfg(feature = "pipeline")]
    pub(crate) fn with_teacher(self, teacher: &Checkpoint, blocks: Vec<usize>) -> Self {
        Self { teacher: Some((teacher.clone(), blocks)), ..self }
    }

    /// From the last run, the arguments of each
    /// [`CheckpointWriter::put_neuron_cutoffs`](crate::io::CheckpointWriter::put_neuron_cutoffs).
    pub fn neuron_cutoffs(&self) -> Vec<(String, Tensor)> {
        locked(&self.findings).neuron_cutoffs.clone()
    }

    /// The share of its inputs that a layer skips, from the moment that a run gives its weight.
    pub fn skipped_inputs(&self, name: &str) -> f64 {
        locked(&self.findings).skipped_inputs.get(name).copied().unwrap_or(0.0)
    }

    /// Chooses anew. `choose` gets each candidate's name, and whether it is chosen now. A head that
    /// is tied to the embedding is pruned as a copy, and embeddings always by magnitude.
    pub fn choosing(mut self, mut choose: impl FnMut(&str, bool) -> bool) -> Self {
        self.layers
            .iter_mut()
            .for_each(|layer| layer.is_chosen = choose(&layer.name, layer.is_chosen));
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
        let is_valid =
            calibration.is_none_or(|windows| windows.rank() == 2 && windows.elem_count() > 0);
        ensure!(
            is_valid || self.method == Method::Magnitude,
            "calibration tokens of shape {:?}: expected [windows, tokens]",
            calibration.map_or(&[][..], Tensor::dims)
        );
        let texts = calibration
            .filter(|_| is_valid)
            .map(|windows| windows.to_dtype(DType::U32)?.to_vec2())
            .transpose()?;
        self.run_on_texts(&texts.unwrap_or_default(), 0.0, device, |name, weight, error, _| {
            each(name, weight, error)
        })
    }

    /// As [`run`](Self::run), on the tokens of texts of any lengths, for layers that will skip a `share` of
    /// their inputs. `each` also gets the threshold for
    /// [`CheckpointWriter::put_input_threshold`](crate::io::CheckpointWriter::put_input_threshold), or 0.
    /// The error is that on the inputs that stay. Experts take all their inputs.
    ///
    /// A share of up to 0.8 is that of all those layers' weights, and is spread over the layers by what it costs each:
    /// see [`skipped_inputs`](Self::skipped_inputs).
    ///
    /// # Errors
    /// As for [`run`](Self::run). A share above 0 must be below 1, and needs the pattern `0` and texts.
    pub fn run_on_texts(
        &self,
        texts: &[Vec<u32>],
        share: f64,
        device: &Device,
        mut each: impl FnMut(&str, SparseMatrix, f64, f32) -> Result<()>,
    ) -> Result<()> {
        ensure!(
            (0.0..1.0).contains(&share),
            "a share of {share} of the inputs to skip: expected one from 0, and below 1"
        );
        ensure!(
            (0.0..1.0).contains(&self.skipped_neurons),
            "a share of {} of the neurons to skip: expected one from 0, and below 1",
            self.skipped_neurons
        );
        // A tied embedding that is rounded as the head is not pruned as well.
        let chosen = || {
            self.layers.iter().filter(|layer| {
                layer.is_chosen
                    && (layer.is_vocabulary || !self.serves_as_rounded_vocabulary(&layer.name))
            })
        };
        ensure!(
            share == 0.0 || chosen().all(|layer| layer.recipe.pattern.sparsity() == 0.0),
            "both sparse weights and sparse inputs: expected one"
        );
        ensure!(
            chosen().next().is_some() || self.skipped_neurons != 0.0,
            "no layer to prune: expected a matrix NAME.weight of f32, f16 or bf16"
        );
        let pending = chosen()
            .filter(|layer| !layer.is_rounded_vocabulary())
            .map(|layer| (layer.name.clone(), (layer.stored.dtype(), layer.recipe)))
            .collect();
        *locked(&self.findings) = Findings::default();
        let mut job = Job {
            skipped: share,
            skipped_neurons: self.skipped_neurons,
            method: self.method,
            pending,
            sink: &mut each,
            findings: &self.findings,
        };
        let config = self.checkpoint.config().and_then(|text| Config::from_json(&text));
        let rounds = job.pending.values().any(|(_, recipe)| recipe.bits.is_some());
        if self.method != Method::Magnitude || share > 0.0 || self.skipped_neurons > 0.0 {
            let texts =
                Vec::from_iter(texts.iter().filter(|text| !text.is_empty()).map(Text::from));
            ensure!(!texts.is_empty(), "no calibration tokens: expected some for {}", self.method);
            self.by_sublayers(&config?, &texts, device, &mut job)?;
        } else if rounds && let Ok(config) = config {
            // Layers that share their inputs are balanced together, so that they can run as one product.
            self.by_sublayers(&config, &[], device, &mut job)?;
        }

        let config = self.checkpoint.settings(CONFIG_FILE)?.values.into();
        for Candidate { name, stored, recipe, .. } in
            chosen().filter(|layer| job.pending.contains_key(&layer.name))
        {
            let weight = self.checkpoint.tensor(&stored.tensor, stored.dtype(), device)?;
            let weight = if stored.kernel_shape().is_some() {
                crate::ops::convolution::as_matrix(&weight)?
            } else {
                weight
            };
            let pruned = match weight.rank() {
                2 if stored.is_transposed => SparseMatrix::prune(&weight.t()?, &recipe.pattern)
                    .and_then(|upright| upright.t()),
                2 => SparseMatrix::prune(&weight, &recipe.pattern),
                _ => stack::prune(&weight, stored, &recipe.pattern, &config),
            };
            let pruned = pruned
                .and_then(|pruned| pruned.quantize(recipe.precision()))
                .map_err(in_layer(name))?;
            let error =
                output_error(&weight.to_dtype(DType::F32)?.reshape(stored.dims())?, &pruned, None)?;
            (job.sink)(name, pruned, error, 0.0)?;
        }
        for Candidate { name, stored, .. } in chosen().filter(|layer| layer.is_rounded_vocabulary())
        {
            let weight = self.checkpoint.tensor(&stored.tensor, stored.dtype(), device)?;
            let levels = crate::ops::round(&weight, Bits::Eight).map_err(in_layer(name))?;
            let rounded =
                SparseMatrix::from_rounded(&levels.with_all_entries()?, stored.dtype(), device)?;
            let error = output_error(&weight.to_dtype(DType::F32)?, &rounded, None)?;
            (job.sink)(stored.name(), rounded, error, 0.0)?;
        }
        Ok(())
    }

    /// Settles the share of its inputs that each pending layer skips, in a pass of the dense model over a few of the texts.
    fn spread(config: &Config, vb: &VarBuilder, texts: &[Text], job: &Job) -> Result<()> {
        const TOKENS: usize = 1024;

        let mut states = HiddenStates::embed(
            &config.embeddings(vb)?,
            &spread_out(texts, TOKENS),
            Method::Magnitude,
        )?;
        let (mut costs, shares) = (Vec::new(), &mut locked(job.findings).skipped_inputs);
        for index in 0..config.sizes.sublayers() {
            let sublayer = config.sublayer(vb, index)?;
            let takes_all = job.skipped_neurons > 0.0 && neurons::has_neurons(&sublayer);
            shares.extend(
                sublayer.layers().filter(|_| takes_all).map(|layer| (layer.name.clone(), 0.0)),
            );
            let is_spread = !takes_all && spread::MEASURED.iter().any(|&most| job.skipped <= most);
            costs.extend(states.costs_of_skipping(&sublayer, |layer| {
                is_spread && job.pending.contains_key(&layer.name)
            })?);
        }
        shares.extend(spread::spread(&costs, job.skipped));
        Ok(())
    }

    fn by_sublayers(
        &self,
        config: &Config,
        texts: &[Text],
        device: &Device,
        job: &mut Job,
    ) -> Result<()> {
        let Config { architecture, sizes, .. } = config;
        let vb = self.checkpoint.dense_var_builder(DType::F32, device);
        ensure!(
            job.skipped_neurons == 0.0 || architecture.ties_head().is_some(),
            "neurons to skip in an encoder, which reads many tokens at once and would gain nothing: expected a decoder"
        );
        if job.skipped > 0.0 {
            Self::spread(config, &vb, texts, job)?;
        }
        let mut states = match texts {
            [] => HiddenStates::default(),
            _ => HiddenStates::embed(&config.embeddings(&vb)?, texts, self.method)?,
        };
        let load = |(own, blocks): &(Checkpoint, Vec<usize>)| {
            Result::Ok((
                Config::from_checkpoint(own)?,
                own.dense_var_builder(DType::F32, device),
                blocks.clone(),
            ))
        };
        let (teacher, mut passed) = (self.teacher.as_ref().map(load).transpose()?, 0);
        for index in 0..sizes.sublayers() {
            if job.pending.is_empty() && job.skipped_neurons == 0.0 {
                return Ok(());
            }
            let (sublayer, mut whole) = (config.sublayer(&vb, index)?, None);
            if let Some((config, vb, blocks)) = &teacher {
                let own = 2 * blocks[index / 2] + index % 2;
                (passed..own)
                    .try_for_each(|lost| states.pass_removed(&config.sublayer(vb, lost)?))?;
                (whole, passed) = (Some(config.sublayer(vb, own)?), own + 1);
            }
            states.prune_sublayer(&sublayer, whole.as_ref().unwrap_or(&sublayer), job)?;
        }
        let is_in_a_block =
            |name: &&String| name.split('.').any(|part| ["layers", "layer"].contains(&part));
        if let Some(name) = job.pending.keys().find(is_in_a_block).filter(|_| !texts.is_empty()) {
            fail!("the layer {name:?} is no part of the model that config.json describes");
        }
        let is_pending = job.pending.contains_key(HEAD) && architecture.ties_head().is_some();
        if let Some(head) = self.layers.iter().find(|layer| layer.name == HEAD && is_pending) {
            let weight = vb.get((sizes.vocabulary, sizes.hidden), &head.stored.tensor)?;
            let head =
                Layer { name: HEAD.into(), linear: candle_nn::Linear::new(weight, None).into() };
            states.prune_head(&head, config.final_norm(&vb)?.as_ref(), job)?;
        }
        Ok(())
    }
}
