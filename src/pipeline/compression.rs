//! Compresses a model's folder, by a recipe or by the agreement that it must keep.

use super::agreement::{Agreement, HeldOut, Reference, Texts};
use super::calibration::{Purpose, Sampling};
use super::choosing::Trial;
use super::event::{Event, Listener, task, warn};
use super::general::GeneralText;
use super::macros::{results, settings};
use super::removing::{self, Removed};
use super::{recipe::Recipe, screening, speed::speed, task::Task};
use crate::SparseMatrix;
use crate::calibrate::Method;
use crate::error::ensure;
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
        /// With a `min_agreement`: recovers recipes that fall short of it, for this long in all. An encoder then also tries
        /// recipes that remove whole parts.
        with_minutes => minutes: f64,
        /// What an encoder is fitted to without a calibration, and what its recoveries mix in.
        with_general => general: GeneralText,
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
    /// What a [`Compression`] saved.
    pub struct Compressed {
        /// The given recipe, or the one that was chosen.
        recipe: Recipe,
        /// The given method, or the recipe's usual one.
        method: Method,
        /// If the recipe removes whole parts, those that went.
        removed: Option<Removed>,
        /// Whether a recovery followed, as a `min_agreement` with `minutes` may choose.
        is_recovered: bool,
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
        /// With a calibration file: on some built-in sentences of other domains.
        general_agreement: Option<Agreement>,
        /// With a screened head, the share of the top tokens that the screen leaves as they are.
        screen_agreement: Option<Agreement>,
        /// For a `min_agreement`, every recipe that was tried.
        tried: Vec<Trial>,
        /// For a `min_agreement`, the model as it came, unless that did not fit in memory.
        original: Option<Trial>,
        /// If they were timed, the speeds of the source and of the result, as in [`Trial::speed`].
        speeds: Option<[f64; 2]>,
    }
}

/// A recipe, ready to apply.
pub(super) struct Plan {
    pub recipe: Recipe,
    method: Method,
    pruner: Pruner,
}

/// One run, with what its recipes share.
pub(super) struct Job<'a> {
    pub settings: &'a Compression,
    pub model: &'a Path,
    pub source: Checkpoint,
    pub device: &'a Device,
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

        let plan = |recipe: Recipe| {
            let method = method(&recipe);
            if !recipe.removals.is_empty() {
                ensure!(
                    method == Method::Refit,
                    "--remove with --method {method}: expected refit, which alone makes up for what goes"
                );
                removing::check(&recipe.removals, &source)?;
            }
            let pruner = recipe.pruner(&source, method, self.filters())?;
            if recipe.screens_head {
                screening::check(model, &source, &pruner, &recipe)?;
            }
            Ok(Plan { pruner, recipe, method })
        };
        let plans =
            self.recipes(model, device)?.into_iter().map(plan).collect::<Result<Vec<_>>>()?;
        CheckpointWriter::new(&source, output, self.force == Some(true))?;
        let general = &self.general.clone().unwrap_or_default();
        let sampling = Sampling {
            folder: model,
            file: self.calibration.as_deref(),
            windows: self.windows,
            window: self.window,
            seed: self.seed.unwrap_or(0),
            general,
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
            let reference = reference(listener)?;
            (job.fastest_that_holds(least, &plans, &reference, output, listener)?, reference)
        } else {
            let result = job.write(&plans[0], (output, self.force == Some(true)), listener)?;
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
        if self.calibration.is_some()
            && let Some(general) = reference.on_general_text(model, listener)?
        {
            result.general_agreement = Some(general.agreement(output, listener)?);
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

    fn filters(&self) -> [&[String]; 2] {
        [&self.include, &self.exclude].map(|globs| globs.as_deref().unwrap_or_default())
    }

    fn recipes(&self, model: &Path, device: &Device) -> Result<Vec<Recipe>> {
        let task = |flag: &str| {
            Task::of(model).map_err(|cause| Error::Msg(format!("{flag} needs a model that candle-sparse can run. For others, see `candle_sparse::tracked`: {cause}")))
        };
        if self.time == Some(true) {
            task("--time")?;
        }
        ensure!(
            self.minutes.is_none() || self.min_agreement.is_some(),
            "--minutes without --min-agreement: expected `recover` after this"
        );
        super::Distillation::default().with_minutes(self.minutes).recovery()?;
        let Some(least) = self.min_agreement else { return Ok(vec![self.recipe.clone()]) };
        ensure!(
            (0.0..=1.0).contains(&least),
            "--min-agreement {least}: expected a share from 0 to 1"
        );
        let generates = task("--min-agreement")? == Task::Generate;
        let source = Checkpoint::open(model)?;
        let config = Config::from_checkpoint(&source)?;
        let mut all = Recipe::candidates(generates, config.has_experts(), device.is_cpu())?;
        if self.minutes.is_some() {
            config.check_no_experts("--minutes")?;
        }
        if self.minutes.is_some()
            && !generates
            && self.method.is_none_or(|method| method == Method::Refit)
        {
            let smaller = Recipe::smaller_candidates(device.is_cpu())?.into_iter();
            all.extend(smaller.filter(|recipe| removing::check(&recipe.removals, &source).is_ok()));
        }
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
    /// `output` comes with whether it may be replaced.
    pub(super) fn write(
        &self,
        plan: &Plan,
        output: (&Path, bool),
        listener: Listener,
    ) -> Result<Compressed> {
        let Plan { recipe, method, .. } = plan;
        if recipe.removals.is_empty() {
            return self.fit(plan, &self.source, output, listener);
        }
        listener(Event::Note("choosing what to remove"));
        let parent = trials_beside(output.0)?.folder()?;
        let folder = parent.path().join("smaller");
        let (removed, blocks) =
            removing::cut(&recipe.removals, &self.source, &self.calibration, self.device, &folder)?;
        let smaller = Checkpoint::open(folder)?;
        let pruner = recipe
            .pruner(&smaller, *method, self.settings.filters())?
            .with_teacher(&self.source, blocks);
        let result = self.fit(
            &Plan { recipe: recipe.clone(), method: *method, pruner },
            &smaller,
            output,
            listener,
        )?;
        Ok(Compressed { removed: Some(removed), ..result })
    }

    fn fit(
        &self,
        Plan { recipe, method, pruner }: &Plan,
        source: &Checkpoint,
        (output, force): (&Path, bool),
        listener: Listener,
    ) -> Result<Compressed> {
        let (stored, mut layers, mut writer) =
            (source.layers()?, Vec::new(), CheckpointWriter::new(source, output, force)?);
        let put = if recipe.removals.is_empty() {
            CheckpointWriter::put
        } else {
            CheckpointWriter::put_plainly
        };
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
                bytes_after: put(&mut writer, name, &weight, &pattern)?,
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
            writer
                .put_screen("lm_head", &screening::fit(source, &self.calibration, self.device)?)?;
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
            general_agreement: None,
            removed: None,
            is_recovered: false,
            original: None,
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
