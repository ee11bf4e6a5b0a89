//! Compresses the swapped layers of a whole model.

use super::SparseLinear;
use super::host::{Transposed, float, tokens_of};
use super::swap::Linear;
use super::walk::map_layers;
use crate::element::Float;
use crate::error::{Result, ensure};
use crate::fit::{
    Call, Dense, Group, HostMatrix, Member, Method, Movement, Passes, Recipe, Report,
};
use crate::fit::{Subject, Tally, Version, Watches, output_error};
use crate::format::Stored;
use crate::lock::locked;
use crate::{Pattern, Precision};
use burn::module::Module;
use burn::tensor::Tensor;
use std::collections::HashMap;
use std::hash::{DefaultHasher, Hasher};
use std::sync::{Arc, Mutex};

const IMPORT_ADVICE: &str =
    "import `Linear` and `LinearConfig` from `candle_sparse::burn`, in place of `burn::nn`";

/// The model with each [`Linear`] that `recipe_of` names pruned by magnitude, rounded and packed. It gets the
/// layer's path, such as `blocks.0.up`. The pattern `0` rounds without pruning.
///
/// Magnitude suits rounding, and a model that is about to load a record of the same recipes. Removing weights
/// this way ruins most models: take [`calibrate_module`] for that.
///
/// # Errors
/// If no layer is named, a named one skips inputs, or its weights are not finite.
pub fn compress_module<M: Module>(
    model: &M,
    recipe_of: impl FnMut(&str) -> Option<(Pattern, Precision)>,
) -> Result<M> {
    with_fits(model, &choose(model, recipe_of)?, Chosen::by_magnitude)
}

/// As [`compress_module`] by any method, with each layer's error and how far the model's output moved. The layers
/// are fitted on the CPU, in the order in which the model calls them.
///
/// `run` takes sample inputs through the model that it is given, and returns the output. It must do the same each
/// time, and is run as often as needed. A layer that it never calls stays as it is, unless the method is
/// [`Method::Magnitude`].
///
/// ```
/// use burn::{prelude::*, tensor::Distribution};
/// use candle_sparse::burn::{Linear, LinearConfig, Method, calibrate_module};
/// use candle_sparse::{Pattern, Precision};
///
/// let device = Device::flex();
/// let model: Vec<Linear> = vec![LinearConfig::new(32, 32).init(&device); 2];
/// let samples = Tensor::<2>::random([512, 32], Distribution::Default, &device);
/// let run = |model: &Vec<Linear>| model[1].forward(model[0].forward(samples.clone()).tanh());
/// let recipe = (Pattern::n_of_m(2, 4)?, Precision::Int8);
/// let (model, report) = calibrate_module(&model, |_| Some(recipe), Method::Refit, run)?;
/// println!("{report}");
/// assert!(model[1].as_sparse().is_some());
/// # Ok::<(), candle_sparse::Error>(())
/// ```
///
/// # Errors
/// As for [`compress_module`], and if `run` calls no named layer, or an input is not finite.
pub fn calibrate_module<M: Module, const D: usize>(
    model: &M,
    recipe_of: impl FnMut(&str) -> Option<(Pattern, Precision)>,
    method: Method,
    mut run: impl FnMut(&M) -> Tensor<D>,
) -> Result<(M, Report)> {
    let (chosen, plain) = (choose(model, recipe_of)?, model.valid());
    let mut run_on = |version: Version, watches: Watches<HostMatrix>| {
        let fault = Arc::new(Mutex::new(None));
        let watched = map_chosen(&plain, &chosen, |index, layer| {
            let (chosen, watch, fault) = (chosen.clone(), watches(index), fault.clone());
            Ok(Some(layer.clone().diverted(move |x| {
                let is_sound = x.dims()[1] == chosen[index].dims.1 && locked(&fault).is_none();
                let seen = watch.as_ref().filter(|_| is_sound);
                if let Some(Err(error)) =
                    seen.and_then(|watch| Some(watch(&tokens_of(x.clone())?, None)))
                {
                    *locked(&fault) = Some(error);
                }
                chosen[index].layer(version).forward(x)
            })))
        })?;
        let output = run(&watched);
        locked(&fault).take().map_or(Ok(output), Err)
    };
    let calls = Arc::new(Mutex::new(Vec::new()));
    let before = run_on(Version::Original, &|layer| {
        let calls = calls.clone();
        Some(Arc::new(move |x, _| {
            let call = call_of(layer, x);
            locked(&calls).push(call);
            Ok(())
        }))
    })?;
    let groups = Group::all(&locked(&calls), chosen.len());
    Passes::fit(method, chosen.clone(), groups.clone(), &mut |version, watches| {
        run_on(version, watches).map(drop)
    })?;
    let movement = movement(before, run_on(Version::Latest, &|_| None)?);
    let error = |own: &Chosen| locked(&own.fitted).as_ref().map(|fitted| fitted.1);
    let errors = Vec::from_iter(chosen.iter().map(|own| (own.name.as_str(), error(own))));
    Ok((with_fits(model, &chosen, |_| Ok(()))?, Report::new(method, &errors, &groups, movement)))
}

/// The model with every [`Linear`] dense again, with zeros for removed weights. Its record is that of Burn's own layers.
///
/// # Errors
/// If a loaded record was damaged.
pub fn expand_module<M: Module>(model: &M) -> Result<M> {
    map_layers(model.clone(), |_, layer| Ok(Some(layer.to_linear()?.into())))
}

struct Chosen {
    name: String,
    /// Without autodiff, as the fitted layer is.
    original: Linear,
    dims: (usize, usize),
    recipe: Recipe,
    /// With its error.
    fitted: Mutex<Option<(SparseLinear, f64)>>,
}

fn choose<M: Module>(
    model: &M,
    mut recipe_of: impl FnMut(&str) -> Option<(Pattern, Precision)>,
) -> Result<Arc<[Chosen]>> {
    let (mut chosen, mut names) = (Vec::new(), Vec::new());
    map_layers(model.clone(), |name, layer| {
        names.push(name.to_string());
        let Some((pattern, precision)) = recipe_of(name) else { return Ok(None) };
        let [inputs, outputs] = layer.to_prunable()?.weight.val().dims();
        let dims = (outputs, inputs);
        let recipe = Recipe { pattern, bits: precision.bits() };
        let (name, original) = (name.into(), layer.valid());
        chosen.push(Chosen { name, original, dims, recipe, fitted: Mutex::default() });
        Ok(None)
    })?;
    ensure!(!names.is_empty(), "the model has no layer of ours: {IMPORT_ADVICE}");
    ensure!(
        !chosen.is_empty(),
        "the filter names none of the {} layers, such as {:?}. For a layer that is not among them, {IMPORT_ADVICE}",
        names.len(),
        names[names.len() / 2]
    );
    Ok(chosen.into())
}

/// `change` gets each chosen layer's index.
fn map_chosen<M: Module>(
    model: &M,
    chosen: &[Chosen],
    mut change: impl FnMut(usize, &Linear) -> Result<Option<Linear>>,
) -> Result<M> {
    let indices: HashMap<_, _> = chosen.iter().map(|own| own.name.as_str()).zip(0..).collect();
    map_layers(model.clone(), |name, layer| {
        indices.get(name).map_or(Ok(None), |&index| change(index, layer))
    })
}

/// The model with the layers that have a fit after `fit`.
fn with_fits<M: Module>(model: &M, chosen: &[Chosen], fit: fn(&Chosen) -> Result<()>) -> Result<M> {
    map_chosen(model, chosen, |index, layer| {
        fit(&chosen[index])?;
        let Some((mut fitted, _)) = locked(&chosen[index].fitted).clone() else { return Ok(None) };
        let dense = layer.to_linear()?;
        if dense.weight.lazy_device().is_autodiff() {
            fitted = SparseLinear::in_place_of(
                &dense,
                fitted.weight.to_stored()?,
                fitted.weight.capacity(),
            )?;
        }
        Ok(Some(Linear::in_place_of(dense, fitted)))
    })
}

impl Chosen {
    fn layer(&self, version: Version) -> Linear {
        let fitted = locked(&self.fitted).clone().filter(|_| version == Version::Latest);
        fitted.map_or_else(|| self.original.clone(), |fitted| fitted.0.into())
    }

    fn by_magnitude(&self) -> Result<()> {
        let Subject { weight, float, recipe, .. } = self.subject()?;
        let matrix = super::host::by_magnitude(&weight.values(), self.dims, &recipe, float)?;
        let error = output_error(&weight, &matrix, None)?;
        self.settle(matrix, error, 0.0)
    }
}

impl Member<HostMatrix> for Chosen {
    fn subject(&self) -> Result<Subject<'_, HostMatrix>> {
        let linear = self.original.to_linear()?;
        let Transposed { dims, values } = Transposed::of_layer(&linear)?;
        // Weights that came from a 16-bit file stay in 16 bits, which halves what a kernel reads.
        let float = match float(linear.weight.val().dtype())? {
            Float::F32 => Float::narrowest(&values),
            own => own,
        };
        Ok(Subject {
            name: &self.name,
            weight: HostMatrix::new(values, dims),
            float,
            recipe: self.recipe,
        })
    }

    fn settle(&self, matrix: Stored, error: f64, _: f32) -> Result<()> {
        let earlier = self.original.as_sparse().map_or(usize::MAX, |own| own.weight.capacity());
        let capacity = self.recipe.pattern.most_kept(self.dims).min(earlier);
        let layer = SparseLinear::in_place_of(&self.original.to_linear()?, matrix, capacity)?;
        *locked(&self.fitted) = Some((layer, error));
        Ok(())
    }
}

/// Burn's tensors have no identity, so their values tell them apart.
fn call_of(layer: usize, x: &HostMatrix) -> Call<(u64, (usize, usize))> {
    let (values, mut hasher) = (x.values(), DefaultHasher::new());
    hasher.write(bytemuck::cast_slice(&values));
    Call { layer, input: (hasher.finish(), x.size()), bytes: size_of_val(&*values) }
}

fn movement<const D: usize>(before: Tensor<D>, after: Tensor<D>) -> Option<Movement> {
    let (is_alike, mut tally) = (before.dims() == after.dims(), Tally::default());
    let (before, after) = tokens_of(before).zip(tokens_of(after)).filter(|_| is_alike)?;
    let (width, wide) =
        (before.size().1, |row: &[f32]| Vec::from_iter(row.iter().map(|&own| f64::from(own))));
    for (old, new) in before.values().chunks(width).zip(after.values().chunks(width)) {
        tally.add_row(&wide(old), &wide(new), true);
    }
    Some(tally.movement())
}
