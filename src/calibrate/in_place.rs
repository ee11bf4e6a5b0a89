//! Pruning the layers of a tracked model.

use super::trace::trace;
use crate::element::Float;
use crate::error::ensure;
use crate::fit::{Member, Method, Movement, Passes, Recipe, Report, Subject};
use crate::fit::{Version, Watches};
use crate::lock::locked;
use crate::nn::input::Apply;
use crate::nn::layer::Layer;
use crate::nn::registry::{Entry, Hooks};
use crate::nn::request::IMPORT_ADVICE;
use crate::ops::storage::with_floats;
use crate::{Pattern, Precision, SparseLinear, SparseMatrix, TrackedLayers};
use candle_core::{DType, Result, Tensor};
use std::sync::{Arc, Mutex};

/// From a layer's name and its present precision.
type RecipeOf<'a> = &'a mut dyn FnMut(&str, Precision) -> Option<(Pattern, Precision)>;

impl TrackedLayers {
    /// Prunes the layers that `pattern_of` names, in the order in which the model calls them. Each keeps its
    /// precision. [`Method::Refit`] fits it from the inputs of the model as pruned so far to the outputs that it
    /// had before.
    ///
    /// `run` takes sample inputs through the model and returns its output. It must start from the same state each
    /// time, with any cache cleared. If it calls each layer once, it is run about once for every six layers. If it
    /// loops over batches or steps, it is run once for each layer or, in a deep model, each block. Memory holds both
    /// versions of the weights, and the inputs and statistics of up to eight layers with inputs of their own.
    ///
    /// A layer that `run` never calls stays as it is, unless the method is [`Method::Magnitude`]. The report names it.
    ///
    /// # Errors
    /// If no layer is tracked or named, the layers are training, a named one skips inputs, `run` fails, or a
    /// weight or an input is not finite. The model is then unchanged.
    pub fn prune(
        &self,
        mut pattern_of: impl FnMut(&str) -> Option<Pattern>,
        method: Method,
        mut run: impl FnMut() -> Result<Tensor>,
    ) -> Result<Report> {
        self.change(
            &mut |name, precision| pattern_of(name).map(|pattern| (pattern, precision)),
            method,
            &mut run,
        )
    }

    /// As [`prune`](Self::prune), with a precision for each layer. The pattern `0` rounds without pruning.
    ///
    /// # Errors
    /// As for [`prune`](Self::prune).
    pub fn compress(
        &self,
        mut recipe_of: impl FnMut(&str) -> Option<(Pattern, Precision)>,
        method: Method,
        mut run: impl FnMut() -> Result<Tensor>,
    ) -> Result<Report> {
        self.change(&mut |name, _| recipe_of(name), method, &mut run)
    }

    fn change(
        &self,
        recipe_of: RecipeOf,
        method: Method,
        run: &mut dyn FnMut() -> Result<Tensor>,
    ) -> Result<Report> {
        let members: Arc<[_]> = self.members(recipe_of)?.into();
        let entries: Vec<_> = members.iter().map(|member| member.entry.clone()).collect();
        let (before, groups) = trace(&entries, run)?;
        let mut run_on = |version: Version, watches: Watches<Tensor>| {
            let _hooks = Hooks::new(&entries, |index| {
                let (members, watch) = (members.clone(), watches(index));
                Arc::new(move |input| {
                    let member = &members[index];
                    if let Some(watch) = &watch
                        && let Some(tokens) = input.tokens(member.entry.form.dims)?
                    {
                        watch(&tokens, None)?;
                    }
                    Ok(member.layer(version).apply(input)?.detach())
                })
            });
            run()
        };
        Passes::fit(method, members.clone(), groups.clone(), &mut |version, watches| {
            run_on(version, watches).map(drop)
        })?;
        let movement = Movement::between(&before, &run_on(Version::Latest, &|_| None)?.detach())?;
        let mut layers = Vec::new();
        for Chosen { entry, recipe, fitted, .. } in members.iter() {
            let (layer, error) = locked(fitted).take().unzip();
            if let Some(layer) = layer {
                // Rounding alone leaves the zeros of an earlier pattern.
                let mut pattern = locked(&entry.pattern);
                *pattern = Some(recipe.pattern).filter(|new| new.sparsity() > 0.0).or(*pattern);
                entry.replace(layer);
            }
            layers.push((entry.name.as_str(), error));
        }
        Ok(Report::new(method, &layers, &groups, movement))
    }

    fn members(&self, recipe_of: RecipeOf) -> Result<Vec<Chosen>> {
        let (entries, mut members) = (self.frozen_entries()?, Vec::new());
        for entry in &entries {
            let original = entry.snapshot()?;
            let Some((pattern, precision)) = recipe_of(&entry.name, original.precision()) else {
                continue;
            };
            ensure!(
                original.selection().is_none(),
                "layer {:?} skips inputs: expected one that takes all",
                entry.name
            );
            let recipe = Recipe { pattern, bits: precision.bits() };
            members.push(Chosen {
                entry: entry.clone(),
                original,
                recipe,
                fitted: Default::default(),
            });
        }
        ensure!(
            !members.is_empty(),
            "the filter names none of the {} tracked layers, such as {:?}. For a layer that is not among them, {IMPORT_ADVICE}",
            entries.len(),
            entries[entries.len() / 2].name
        );
        Ok(members)
    }
}

struct Chosen {
    entry: Arc<Entry>,
    original: Layer,
    recipe: Recipe,
    /// With its error.
    fitted: Mutex<Option<(Layer, f64)>>,
}

impl Chosen {
    fn layer(&self, version: Version) -> Layer {
        let fitted = locked(&self.fitted).clone().filter(|_| version == Version::Latest);
        fitted.map_or(self.original.clone(), |fitted| fitted.0)
    }
}

impl Member<Tensor> for Chosen {
    fn subject(&self) -> Result<Subject<'_, Tensor>> {
        let weight = self.original.weight()?.detach().contiguous()?;
        // Weights that came from a 16-bit file stay in 16 bits, which halves what the CPU reads.
        let float = match weight.dtype() {
            DType::F32 => with_floats(&weight, |values| Ok(Float::narrowest(values)))?,
            other => other.try_into()?,
        };
        let (name, recipe) = (&self.entry.name, self.recipe);
        Ok(Subject { name, weight: weight.to_dtype(DType::F32)?, float, recipe })
    }

    fn settle(&self, weight: SparseMatrix, error: f64, _: f32) -> Result<()> {
        let bias = self.original.bias().map(Tensor::detach);
        let layer = SparseLinear::new(weight.to_dtype(self.entry.form.dtype)?, bias)?;
        *locked(&self.fitted) = Some((Layer::Sparse(layer), error));
        Ok(())
    }
}
