//! Compresses a model's folder, by a recipe or by the agreement that it must keep.

use super::agreement::{Agreement, HeldOut, Reference, Texts};
use super::calibration::{Purpose, Sampling};
use super::event::{Event, Listener, task, warn};
use super::macros::{results, settings};
use super::{recipe::Recipe, screening, speed::speed, task::Task};
use crate::SparseMatrix;
use crate::calibrate::Method;
use crate::error::{ensure, fail};
use crate::format::Order;
use crate::io::files::trials_beside;
use crate::io::{Checkpoint, CheckpointWriter};
use crate::models::{Config, Pruner};
use candle_core::{Device, Error, Result};
use std::path::{Path, PathBuf};

/// Below this agreement, most answers have changed.
const LOW: f64 = 0.5;

settings! {
    /// Prunes and rounds a model, with one sublayer in memory at a time, and checks the result on text that it was
    /// not fitted to.
    pub struct Compression {
        /// In place of a recipe: tries a few, times each here, and saves the fastest whose agreement is at least this.
        with_min_agreement => min_agreement: f64,
        /// Unless set, it is [`Method::Refit`]. Dense int8 then takes [`Method::Wanda`], which only balances its inputs,
        /// on a little text, or [`Method::Magnitude`] where there is none.
        with_method => method: Method,
        /// A file of text like that which the model will see. Without it, a decoder writes its own. Any other model
        /// takes one text a line.
        with_calibration => calibration: PathBuf,
        /// How many windows, or lines, of text to take from its start.
        with_windows => windows: usize,
        /// The tokens in each.
        with_window => window: usize,
        /// Globs of the layers to compress, in place of all but the embeddings, heads and routers.
        with_include => include: Vec<String>,
        /// Globs of the layers to leave.
        with_exclude => exclude: Vec<String>,
        /// For the text that the model writes.
        with_seed => seed: u64,
        /// Replaces a model of ours that is already in the output folder.
        with_force => force: bool,
        /// At the end, times the source and the result. That loads each of them whole.
        with_time => time: bool,
        .. recipe: Recipe,
    }
}

results! {
    /// What became of one layer.
    pub struct CompressedLayer {
        /// Without `.weight`.
        name: String,
        /// Its outputs and its inputs.
        shape: (usize, usize),
        /// The pattern that it follows, as text.
        pattern: String,
        /// Its precision, as text.
        values: String,
        /// The share of its weights that are gone.
        sparsity: f64,
        /// The relative change of its outputs on the calibration or, by magnitude, of its weights.
        error: f64,
        /// In the source's file.
        bytes_before: usize,
        /// In the new file.
        bytes_after: usize,
    }
}

results! {
    /// A recipe that was made, timed and checked.
    pub struct Trial {
        /// What was tried.
        recipe: Recipe,
        /// Of all the model's tensors.
        bytes: usize,
        /// The tokens that a decoder writes in a second, or the texts that another model reads.
        speed: f64,
        /// From 0 to 1.
        agreement: f64,
    }
}

results! {
    /// What a [`Compression`] saved.
    pub struct Compressed {
        /// The given recipe, or the one that was chosen.
        recipe: Recipe,
        /// The given method, or the recipe's usual one.
        method: Method,
        /// In the order of their fits.
        layers: Vec<CompressedLayer>,
        /// Each matrix that stays dense, with a few words on why.
        left_out: Vec<(String, &'static str)>,
        /// Of all the source's tensors.
        bytes_before: usize,
        /// Of all the new tensors.
        bytes_after: usize,
        /// There is none for a model that this crate cannot run.
        agreement: Option<Agreement>,
        /// With a screened head, the share of the top tokens that the screen leaves as they are.
        screen_agreement: Option<Agreement>,
        /// For a `min_agreement`, every recipe that was tried.
        tried: Vec<Trial>,
        /// If they were timed, the speeds of the source and of the result, as in [`Trial::speed`].
        speeds: Option<[f64; 2]>,
    }
}

/// A recipe, ready to apply.
struct Plan {
    recipe: Recipe,
    method: Method,
    pruner: Pruner,
}

/// One run, with what its recipes share.
struct Job<'a> {
    settings: &'a Compression,
    model: &'a Path,
    source: Checkpoint,
    device: &'a Device,
    calibration: Vec<Vec<u32>>,
}

impl Compression {
    /// Applies a recipe.
    pub fn new(recipe: Recipe) -> Self {
        Self { recipe, ..Self::default() }
    }

    /// Writes the folder `output`, which appears whole or not at all.
    ///
    /// # Errors
    /// If the settings do not fit the model, the output may not be replaced, or no recipe keeps the `min_agreement`.
    pub fn run(
        &self,
        model: impl AsRef<Path>,
        output: impl AsRef<Path>,
        device: &Device,
        mut listener: impl FnMut(Event),
    ) -> Result<Compressed> {
        let (model, output, listener): (_, _, Listener) =
            (model.as_ref(), output.as_ref(), &mut listener);
        let source = Checkpoint::open(model)?;
        let has_text =
            self.calibration.is_some() || Task::of(model).is_ok_and(|task| task == Task::Generate);
        let method = |recipe: &Recipe| match self.method {
            Some(method) => method,
            None if !recipe.is_dense_int8() => Method::default(),
            None if has_text => Method::Wanda,
            None => Method::Magnitude,
        };
        let filters =
            [&self.include, &self.exclude].map(|globs| globs.as_deref().unwrap_or_default());
        let plan = |recipe: Recipe| {
            let method = method(&recipe);
            let pruner = recipe.pruner(&source, method, filters)?;
            if recipe.screens_head {
                screening::check(model, &source, &pruner, &recipe)?;
            }
            Ok(Plan { pruner, recipe, method })
        };
        let plans =
            self.recipes(model, device)?.into_iter().map(plan).collect::<Result<Vec<_>>>()?;
        let writer = CheckpointWriter::new(&source, output, self.force == Some(true))?;
        let sampling = Sampling {
            folder: model,
            file: self.calibration.as_deref(),
            windows: self.windows,
            window: self.window,
            seed: self.seed.unwrap_or(0),
            purpose: plans
                .iter()
                .map(|plan| Purpose::of(&plan.recipe, plan.method))
                .max()
                .unwrap_or(Purpose::Check),
        };
        let samples = sampling.samples(device, listener)?;
        let job = Job { settings: self, model, source, device, calibration: samples.fitted };
        let reference = |listener: Listener| {
            Reference::on(
                samples.held_out.map_or_else(|| HeldOut::built_in(model), Ok)?,
                model,
                device,
                listener,
            )
        };
        let (mut result, reference) = if let Some(least) = self.min_agreement {
            drop(writer);
            let reference = reference(listener)?;
            (job.fastest_that_holds(least, &plans, &reference, output, listener)?, reference)
        } else {
            let result = job.write(&plans[0], writer, listener)?;
            match reference(listener).and_then(|own| Ok((own.agreement(output, listener)?, own))) {
                Ok((agreement, reference)) => {
                    (Compressed { agreement: Some(agreement), ..result }, reference)
                }
                Err(cause) => {
                    warn(
                        listener,
                        format!(
                            "nothing was checked, and the model may be ruined: candle-sparse cannot run it ({cause}). \
                         `candle_sparse::tracked` prunes and checks any Candle model in its own program"
                        ),
                    );
                    return Ok(result);
                }
            }
        };
        if let Some(share) =
            result.agreement.as_ref().map(Agreement::share).filter(|&share| share < LOW)
        {
            warn(
                listener,
                format!(
                    "an agreement of {share:.3} is below {LOW}: most of the model's answers have changed. \
                 Remove fewer weights, use --method refit, or let --min-agreement choose"
                ),
            );
        }
        if result.recipe.skipped_neurons() > 0.0 {
            warn_if_skipping_saves_nothing(&Checkpoint::open(output)?, listener)?;
        }
        if let (true, Texts::Windows(texts)) = (result.recipe.screens_head, &reference.texts) {
            result.screen_agreement =
                Some(screening::agreement(&Checkpoint::open(output)?, texts, device)?);
        }
        if self.time == Some(true) {
            // The model is saved by now, so one that does not fit in memory is no failure.
            let speeds = speed(model, &reference, device)
                .and_then(|before| Ok([before, speed(output, &reference, device)?]));
            result.speeds = speeds
                .inspect_err(|cause| warn(listener, format!("nothing was timed: {cause}")))
                .ok();
        }
        Ok(result)
    }

    fn recipes(&self, model: &Path, device: &Device) -> Result<Vec<Recipe>> {
        let task = |flag: &str| {
            Task::of(model).map_err(|cause| Error::Msg(format!("{flag} needs a model that candle-sparse can run. For others, see `candle_sparse::tracked`: {cause}")))
        };
        if self.time == Some(true) {
            task("--time")?;
        }
        let Some(least) = self.min_agreement else { return Ok(vec![self.recipe.clone()]) };
        ensure!(
            (0.0..=1.0).contains(&least),
            "--min-agreement {least}: expected a share from 0 to 1"
        );
        let generates = task("--min-agreement")? == Task::Generate;
        let has_experts =
            generates && Config::from_checkpoint(&Checkpoint::open(model)?)?.has_experts();
        let mut all = Recipe::candidates(generates, has_experts, device.is_cpu())?;
        // A threshold needs calibration, which magnitude goes without.
        all.retain(|recipe| self.method != Some(Method::Magnitude) || !recipe.has_thresholds());
        let screens = device.is_cpu()
            && self.method != Some(Method::Magnitude)
            && self.include.iter().chain(&self.exclude).all(Vec::is_empty)
            && screening::suits(model).is_ok();
        Ok(all.into_iter().map(|recipe| recipe.with_screen_head(screens)).collect())
    }
}

impl Job<'_> {
    fn fastest_that_holds(
        &self,
        least: f64,
        plans: &[Plan],
        reference: &Reference,
        output: &Path,
        listener: Listener,
    ) -> Result<Compressed> {
        let (folders, mut tried, mut best) = (trials_beside(output)?, Vec::<Trial>::new(), None);
        for plan in plans {
            let parent = folders.folder()?;
            let folder = parent.path().join("model");
            let result =
                self.write(plan, CheckpointWriter::new(&self.source, &folder, false)?, listener)?;
            let (agreement, speed) =
                (reference.agreement(&folder, listener)?, speed(&folder, reference, self.device)?);
            listener(Event::Note(&format!("{}: agreement {:.3}", plan.recipe, agreement.share)));
            let trial = Trial {
                recipe: result.recipe(),
                bytes: result.bytes_after,
                speed,
                agreement: agreement.share,
            };
            if trial.agreement >= least
                && tried.iter().all(|other| other.agreement < least || other.speed < speed)
            {
                best = Some((Compressed { agreement: Some(agreement), ..result }, folder, parent));
            }
            tried.push(trial);
        }
        let Some((result, folder, _parent)) = best else {
            let lines = String::from_iter(
                tried.iter().map(|trial| format!("\n{}: {:.3}", trial.recipe, trial.agreement)),
            );
            fail!(
                "no recipe keeps an agreement of {least} with {:?}, so nothing was written{lines}",
                self.model
            )
        };
        CheckpointWriter::new(
            &Checkpoint::open(folder)?,
            output,
            self.settings.force == Some(true),
        )?
        .finish()?;
        Ok(Compressed { tried, ..result })
    }

    fn write(
        &self,
        Plan { recipe, method, pruner }: &Plan,
        mut writer: CheckpointWriter,
        listener: Listener,
    ) -> Result<Compressed> {
        let (stored, mut layers) = (self.source.layers()?, Vec::new());
        let mut advance = task(listener, "pruning layers", pruner.chosen().len());
        let each = |name: &str, weight: SparseMatrix, error: f64, threshold: f32| {
            let (pattern, shape) = (pruner.pattern_of(name), weight.dims());
            layers.push(CompressedLayer {
                name: name.into(),
                shape,
                pattern: pattern.to_string(),
                values: weight.precision().to_string(),
                sparsity: 1.0 - weight.nnz() as f64 / (shape.0 * shape.1).max(1) as f64,
                error,
                bytes_before: stored
                    .iter()
                    .find(|layer| layer.name() == name)
                    .map_or(0, |layer| layer.size_in_bytes()),
                bytes_after: writer.put(name, &weight, &pattern)?,
            });
            advance(1);
            if threshold > 0.0 {
                writer.put_input_threshold(name, threshold, pruner.skipped_inputs(name))
            } else {
                Ok(())
            }
        };
        if !recipe.only_screens() {
            pruner.run_on_texts(&self.calibration, recipe.skipped(), self.device, each)?;
        }
        drop(advance);
        warn_of_rare_experts(pruner.rare_experts(), listener);
        for (name, cutoffs) in pruner.neuron_cutoffs() {
            writer.put_neuron_cutoffs(&name, &cutoffs)?;
        }
        if recipe.screens_head {
            writer.put_screen(
                "lm_head",
                &screening::fit(&self.source, &self.calibration, self.device)?,
            )?;
        }
        Ok(Compressed {
            recipe: recipe.clone(),
            method: *method,
            layers,
            left_out: pruner.left_out()?,
            bytes_before: self.source.size_in_bytes(),
            bytes_after: writer.finish()?,
            agreement: None,
            screen_agreement: None,
            tried: Vec::new(),
            speeds: None,
        })
    }
}

/// One layer that skips neurons stands for all.
fn warn_if_skipping_saves_nothing(model: &Checkpoint, listener: Listener) -> Result<()> {
    let start = model.skipping_neurons().first().map(|prefix| format!("{prefix}."));
    let layers = model.layers()?;
    let is_of_it = |name: &&str| {
        start.as_ref().is_some_and(|start| name.starts_with(start)) && !name.contains("router")
    };
    let Some(name) = layers.iter().map(|layer| layer.name()).find(is_of_it) else { return Ok(()) };
    if !model
        .sparse_weight(name, &Device::Cpu)?
        .to_rounded()?
        .is_some_and(|levels| Order::suits_neurons(&levels))
    {
        warn(listener, "--skip-neurons saves time only in dense int8 or int4: add --values int4, and take no --pattern for the MLPs".into());
    }
    Ok(())
}

fn warn_of_rare_experts(mut experts: Vec<(String, usize)>, listener: Listener) {
    const MOST_NAMED: usize = 8;
    if experts.is_empty() {
        return;
    }
    experts.sort_by_key(|expert| expert.1);
    let named = experts.iter().take(MOST_NAMED).map(|(name, tokens)| format!("{name} ({tokens})"));
    let (count, named) = (experts.len(), Vec::from_iter(named).join(", "));
    warn(
        listener,
        format!(
            "{count} experts saw fewer tokens than they have inputs, so their fits stay near their own weights. \
                 More --windows, or more varied text, would reach them. Those of the fewest tokens: {named}"
        ),
    );
}
