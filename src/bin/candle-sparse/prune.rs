//! `candle-sparse prune`.

use crate::calibration::{self, Need, Samples};
use crate::check::{self, Reference};
use crate::ladder::{self, Rung};
use crate::output::{Progress, Report, bytes, percent, printable, shape, sparsity, table};
use crate::recipes::{Filters, Recipes};
use crate::{DeviceOption, decoder::Decoder, generate, source};
use anyhow::{Context, Result, bail, ensure};
use candle_core::Device;
use candle_sparse::SparseMatrix;
use candle_sparse::calibrate::Method;
use candle_sparse::io::{Checkpoint, CheckpointWriter};
use candle_sparse::models::{Config, Pruner};
use serde_json::json;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Options {
    model: String,
    #[command(flatten)]
    recipes: Recipes,
    /// In place of a recipe: try a few, time each here, and save the fastest whose agreement is at least this,
    /// such as 0.9.
    #[arg(long, value_name = "SHARE", conflicts_with_all = ["patterns", "values", "skip_inputs"])]
    min_agreement: Option<f64>,
    /// The folder to write.
    #[arg(long, value_name = "DIR")]
    output: PathBuf,
    /// magnitude, wanda, sparsegpt or refit.
    #[arg(long, value_name = "M", default_value_t)]
    method: Method,
    #[command(flatten)]
    calibration: calibration::Options,
    #[command(flatten)]
    filters: Filters,
    /// For the text that the model writes.
    #[arg(long, value_name = "S", default_value_t = 0)]
    seed: u64,
    /// Replace a model that is already in the output folder.
    #[arg(long)]
    force: bool,
    /// At the end, time MODEL and the result here. That loads each of them whole.
    #[arg(long)]
    time: bool,
    /// At the end, have the pruned model continue this text.
    #[arg(long, value_name = "TEXT")]
    prompt: Option<String>,
    #[command(flatten)]
    device: DeviceOption,
}

struct Job<'a> {
    options: &'a Options,
    folder: PathBuf,
    checkpoint: Checkpoint,
    device: Device,
}

pub fn run(options: &Options) -> Result<Report> {
    let least = options.min_agreement;
    ensure!(
        least.is_none_or(|least| (0.0..=1.0).contains(&least)),
        "--min-agreement {}: expected a share from 0 to 1",
        least.unwrap_or(0.0)
    );
    let (device, folder) = (options.device.open()?, source::locate(&options.model)?);
    let job = Job { options, checkpoint: Checkpoint::open(&folder)?, folder, device };
    if let Some(prompt) = &options.prompt {
        Decoder::open(&job.folder)?.prompt(prompt)?;
    }
    if options.time {
        Config::from_checkpoint(&job.checkpoint)
            .context("--time needs a model that this command can run")?;
    }
    let mut report = least.map_or_else(|| job.as_told(), |least| job.fastest_that_holds(least))?;
    if let Some(prompt) = &options.prompt {
        let sample = generate::sample(&options.output, prompt, options.seed, &job.device)?;
        report.text += &format!("\n\n{}", printable(&format!("{prompt}{sample}")));
        report.json["text"] = sample.into();
    }
    Ok(report)
}

impl Job<'_> {
    fn samples(&self, recipes: &[Recipes]) -> Result<Samples> {
        let need = Need {
            seed: self.options.seed,
            is_fitted: self.options.method != Method::Magnitude
                || recipes.iter().any(|own| own.skipped() > 0.0),
            removes_weights: recipes.iter().any(Recipes::removes_weights),
        };
        calibration::samples(
            &self.options.calibration,
            need,
            &self.checkpoint,
            &self.folder,
            &self.device,
        )
    }

    fn pruner(&self, recipes: &Recipes) -> Result<Pruner> {
        recipes.pruner(&self.checkpoint, self.options.method, &self.options.filters)
    }

    fn as_told(&self) -> Result<Report> {
        let Options { recipes, output, force, .. } = self.options;
        let (pruner, writer) =
            (self.pruner(recipes)?, CheckpointWriter::new(&self.checkpoint, output, *force)?);
        let mut samples = self.samples(std::slice::from_ref(recipes))?;
        let mut report = self.write(&pruner, recipes, &samples, writer)?;
        let checked = Reference::new(&self.folder, &mut samples, &self.device)
            .and_then(|reference| Ok((reference.agreement(output, &self.device)?, reference)));
        report.json["agreement"] = checked.as_ref().ok().map(|checked| checked.0).into();
        report.text += &match &checked {
            Ok((agreement, reference)) => format!("\n{}", reference.verdict(*agreement)),
            Err(cause) => {
                eprintln!("warning: {}", check::unchecked(cause));
                "\nnothing was checked: for a model that this command cannot run, see `candle_sparse::tracked`".into()
            }
        };
        Ok(if let Ok((_, reference)) = checked {
            self.with_speeds(report, &reference)
        } else {
            report
        })
    }

    /// The model is saved by now, so one that does not fit in memory is no failure.
    fn with_speeds(&self, mut report: Report, reference: &Reference) -> Report {
        let models = [self.folder.as_path(), &self.options.output];
        match self.options.time.then(|| ladder::timed(models, reference, &self.device)) {
            Some(Ok((line, json))) => {
                (report.text, report.json["speed"]) = (format!("{}\n{line}", report.text), json)
            }
            Some(Err(cause)) => {
                eprintln!("warning: nothing was timed: {}", printable(&format!("{cause:#}")))
            }
            None => {}
        }
        report
    }

    fn fastest_that_holds(&self, least: f64) -> Result<Report> {
        let Options { output, force, method, .. } = self.options;
        let cannot_check = "--min-agreement needs a model that this command can run. For others, see `candle_sparse::tracked`";
        let is_decoder =
            Config::from_checkpoint(&self.checkpoint).context(cannot_check)?.is_decoder();
        let mut all = ladder::recipes(is_decoder, &self.device)?;
        // A threshold needs calibration, which magnitude goes without.
        all.retain(|recipes| *method != Method::Magnitude || recipes.skip_inputs.is_none());
        let pruners = all.iter().map(|recipes| self.pruner(recipes)).collect::<Result<Vec<_>>>()?;
        drop(CheckpointWriter::new(&self.checkpoint, output, *force)?);
        let (trials, mut samples) = (check::trials_beside(output)?, self.samples(&all)?);
        let reference =
            Reference::new(&self.folder, &mut samples, &self.device).context(cannot_check)?;
        let (mut rungs, mut best) = (Vec::<Rung>::new(), None);
        for (recipes, pruner) in all.into_iter().zip(pruners) {
            let trial = trials.folder()?;
            let folder = trial.path().join("model");
            let report = self.write(
                &pruner,
                &recipes,
                &samples,
                CheckpointWriter::new(&self.checkpoint, &folder, false)?,
            )?;
            let rung = Rung::measure(recipes, &folder, &reference, &self.device)?;
            eprintln!("{}: agreement {:.3}", rung.flags(), rung.agreement);
            if rung.agreement >= least
                && rungs.iter().all(|other| other.agreement < least || other.speed < rung.speed)
            {
                best = Some((rungs.len(), report, folder, trial));
            }
            rungs.push(rung);
        }
        let (table, tried) = ladder::listed(&rungs, is_decoder);
        let Some((index, mut report, folder, _trial)) = best else {
            bail!(
                "no recipe keeps an agreement of {least}, so nothing was written\n{}",
                table.trim_end()
            )
        };
        CheckpointWriter::new(&Checkpoint::open(folder)?, output, *force)?.finish()?;
        let rung = &rungs[index];
        report.text += &format!(
            "\n\n{table}\nsaved the fastest that holds: {}\n{}",
            rung.flags(),
            reference.verdict(rung.agreement)
        );
        (report.json["agreement"], report.json["tried"]) = (rung.agreement.into(), tried);
        Ok(self.with_speeds(report, &reference))
    }

    fn write(
        &self,
        pruner: &Pruner,
        recipes: &Recipes,
        samples: &Samples,
        mut writer: CheckpointWriter,
    ) -> Result<Report> {
        let (Self { options, checkpoint, device, .. }, skipped, [pattern, values]) =
            (self, recipes.skipped(), recipes.texts());
        let (mut progress, mut layers, mut rows) =
            (Progress::new("pruning layers", pruner.chosen().len()), Vec::new(), Vec::new());
        let (stored, mut before, mut after) = (checkpoint.layers()?, 0, 0);
        let each = |name: &str, weight: SparseMatrix, error: f64, threshold: f32| {
            let was = stored
                .iter()
                .find(|layer| layer.name() == name)
                .map_or(0, |layer| layer.size_in_bytes());
            let (is, share) =
                (writer.put(name, &weight, &pruner.pattern_of(name))?, sparsity(&weight));
            if threshold > 0.0 {
                writer.put_input_threshold(name, threshold, skipped)?;
            }
            (before, after) = (before + was, after + is);
            layers.push(json!({
            "name": name, "shape": weight.dims(), "pattern": pruner.pattern_of(name).to_string(),
            "values": weight.precision().to_string(), "sparsity": share, "error": error, "bytes_before": was, "bytes_after": is,
        }));
            rows.push([
                name.into(),
                shape(weight.dims()),
                percent(share),
                format!("{error:.3}"),
                bytes(was),
                bytes(is),
            ]);
            progress.advance(1);
            Ok(())
        };
        pruner.run_on_texts(&samples.fitted, skipped, device, each)?;
        drop(progress);
        let (model_before, model_after) = (checkpoint.size_in_bytes(), writer.finish()?);
        let change = |from, to| {
            format!("{} -> {} ({})", bytes(from), bytes(to), percent(to as f64 / from as f64))
        };
        let mut text = table(["layer", "shape", "sparsity", "error", "before", "after"], rows);
        let left_out = pruner.left_out()?;
        text += &left_out_lines(&left_out);
        text += &format!(
            "\npruned layers: {}\nwhole model: {}, in {:?}",
            change(before, after),
            change(model_before, model_after),
            options.output
        );
        let json = json!({
            "pattern": pattern, "values": values, "skip_inputs": skipped, "method": options.method.to_string(), "layers": layers,
            "bytes_before": model_before, "bytes_after": model_after,
            "left_out": Vec::from_iter(left_out.iter().map(|(name, reason)| json!({"name": name, "reason": reason}))),
        });
        Ok(Report { text, json })
    }
}

/// A line for each reason, in which names that differ only by their numbers stand once.
fn left_out_lines(left_out: &[(String, &str)]) -> String {
    let mut reasons = BTreeMap::<_, BTreeSet<_>>::new();
    for (name, reason) in left_out {
        let parts =
            name.split('.').map(|part| if part.parse::<u64>().is_ok() { "*" } else { part });
        reasons
            .entry(reason)
            .or_default()
            .insert(parts.collect::<Vec<_>>().join(".").escape_debug().to_string());
    }
    let line = |(reason, names): (_, BTreeSet<_>)| {
        format!("\nleft dense, as {reason}: {}", Vec::from_iter(names).join(", "))
    };
    reasons.into_iter().map(line).collect()
}
