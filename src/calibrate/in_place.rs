//! Pruning the layers of a tracked model.

use super::method::{Method, output_error};
use super::passes::{Member, Passes};
use super::problem::Recipe;
use super::report::{Movement, Report};
use super::trace::{Diversion, trace};
use crate::error::{ensure, in_layer};
use crate::nn::registry::locked;
use crate::nn::request::IMPORT_ADVICE;
use crate::{Pattern, Precision, SparseMatrix, TrackedLayers};
use candle_core::{Module, Result, Tensor};
use std::sync::Arc;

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
    /// As for [`prune`](Self::prune), and for [`Precision::Fp8`].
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
        let mut order: Vec<_> = groups.iter().flat_map(|group| group.members.clone()).collect();
        let called = order.len();
        let mut is_called = vec![false; members.len()];
        order.iter().for_each(|&index| is_called[index] = true);
        order.extend((0..members.len()).filter(|&index| !is_called[index]));
        if method == Method::Magnitude {
            members.iter().try_for_each(|member| {
                by_magnitude(member).map_err(in_layer(&member.entry.name))
            })?;
        } else {
            ensure!(
                called > 0,
                "the forward function called none of the {} chosen layers: expected samples for {method}",
                members.len()
            );
            Passes::fit(method, members.clone(), groups, run)?;
        }
        let diversion = Diversion::new(&entries, |index| {
            let layer = members[index].latest();
            Arc::new(move |x| layer.forward(x))
        });
        let movement = Movement::between(&before, &run()?.detach())?;
        drop(diversion);
        let mut report = Report { method, errors: Vec::new(), uncalled: Vec::new(), movement };
        for (index, Member { entry, recipe, fitted, .. }) in
            order.into_iter().map(|index| (index, &members[index]))
        {
            let fitted = locked(fitted).take();
            report
                .uncalled
                .extend((!is_called[index] || fitted.is_none()).then(|| entry.name.clone()));
            if let Some((layer, error)) = fitted {
                // Rounding alone leaves the zeros of an earlier pattern.
                let mut pattern = locked(&entry.pattern);
                *pattern = Some(recipe.pattern).filter(|new| new.sparsity() > 0.0).or(*pattern);
                entry.slot.replace(layer);
                report.errors.push((entry.name.clone(), error));
            }
        }
        Ok(report)
    }

    fn members(&self, recipe_of: RecipeOf) -> Result<Vec<Member>> {
        let (entries, mut members) = (self.frozen_entries()?, Vec::new());
        for entry in &entries {
            let original = entry.slot.current();
            let Some((pattern, precision)) = recipe_of(&entry.name, original.precision()) else {
                continue;
            };
            ensure!(
                original.as_sparse_input().is_none(),
                "layer {:?} skips inputs: expected one that takes all",
                entry.name
            );
            let recipe = Recipe { pattern, bits: precision.bits()? };
            members.push(Member {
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

fn by_magnitude(member: &Member) -> Result<()> {
    let subject = member.subject()?;
    let weight =
        SparseMatrix::prune(&subject.weight.to_dtype(subject.dtype)?, &member.recipe.pattern)?;
    let weight = weight.quantize(member.recipe.precision())?;
    member.settle(&weight, output_error(&subject.weight, &weight, None)?)
}
