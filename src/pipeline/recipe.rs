//! Which layers a compression changes, and to what.

use crate::calibrate::Method;
use crate::cpu::InstructionSet;
use crate::error::{Error, ensure, fail};
use crate::io::Checkpoint;
use crate::models::{Pruner, pruner::removal::Removal};
use crate::{Pattern, Precision};
use candle_core::Result;
use globset::{Glob, GlobMatcher};
use std::{fmt, str::FromStr};

/// A value for every layer or, parsed from `GLOB=VALUE`, for those whose names match.
#[derive(Debug, Clone)]
pub struct Rule<T> {
    glob: Option<GlobMatcher>,
    value: T,
}

impl<T> From<T> for Rule<T> {
    fn from(value: T) -> Self {
        Self { glob: None, value }
    }
}

fn matcher(glob: &str) -> crate::error::Result<GlobMatcher> {
    Ok(Glob::new(glob.trim()).map_err(|error| Error::new(error.to_string()))?.compile_matcher())
}

impl<T: FromStr<Err = Error>> FromStr for Rule<T> {
    type Err = Error;

    fn from_str(text: &str) -> crate::error::Result<Self> {
        Ok(match text.rsplit_once('=') {
            Some((glob, value)) => Self { glob: Some(matcher(glob)?), value: value.parse()? },
            None => text.parse::<T>()?.into(),
        })
    }
}

impl<T: fmt::Display> fmt::Display for Rule<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.glob.iter().try_for_each(|glob| write!(f, "{}=", glob.glob()))?;
        self.value.fmt(f)
    }
}

fn matches(glob: &GlobMatcher, name: &str) -> bool {
    glob.is_match(name) || glob.is_match(format!("{name}.weight"))
}

fn first_match<T: Copy>(rules: &[Rule<T>], name: &str) -> Option<T> {
    let rule = rules.iter().find(|rule| rule.glob.as_ref().is_none_or(|glob| matches(glob, name)));
    rule.map(|rule| rule.value)
}

fn listed(rules: &[impl ToString], usual: &str) -> String {
    if rules.is_empty() {
        usual.into()
    } else {
        Vec::from_iter(rules.iter().map(ToString::to_string)).join(" ")
    }
}

/// What becomes of a model's layers. Of several rules, a layer takes the first that matches. It prints as the
/// command's flags.
#[derive(Debug, Clone, Default)]
pub struct Recipe {
    patterns: Vec<Rule<Pattern>>,
    values: Vec<Rule<Precision>>,
    pub(super) removals: Vec<Removal>,
    pub(super) skip_inputs: Option<f64>,
    pub(super) skip_neurons: Option<f64>,
    pub(super) screens_head: bool,
}

impl Recipe {
    /// Adds a rule for the weights that go.
    pub fn with_pattern(mut self, rule: impl Into<Rule<Pattern>>) -> Self {
        self.patterns.push(rule.into());
        self
    }

    /// Adds a rule for how the kept weights are stored.
    pub fn with_values(mut self, rule: impl Into<Rule<Precision>>) -> Self {
        self.values.push(rule.into());
        self
    }

    /// Adds parts that go whole. The blocks that stay are numbered anew, also for the rules' globs, and all their layers
    /// are fitted to the whole model.
    pub fn with_removal(mut self, removal: Removal) -> Self {
        self.removals.push(removal);
        self
    }

    /// Has the layers skip about this share of their inputs, the smallest. Those that it costs less skip more.
    pub fn with_skip_inputs(self, share: impl Into<Option<f64>>) -> Self {
        Self { skip_inputs: share.into(), ..self }
    }

    /// Has a decoder's gated MLPs and experts skip about this share of their neurons. Alone, it adds that to a model as it is.
    pub fn with_skip_neurons(self, share: impl Into<Option<f64>>) -> Self {
        Self { skip_neurons: share.into(), ..self }
    }

    /// Gives a decoder's rounded head a [`Screen`](crate::nn::Screen). Alone, it adds one to a model that is rounded already.
    pub fn with_screen_head(self, screens_head: bool) -> Self {
        Self { screens_head, ..self }
    }

    pub(super) fn rounds(&self, layer: &str) -> bool {
        first_match(&self.values, layer).is_some_and(|values| values != Precision::Exact)
    }

    pub(super) fn only_screens(&self) -> bool {
        self.screens_head
            && self.patterns.is_empty()
            && self.values.is_empty()
            && self.skip_inputs.is_none()
            && self.skip_neurons.is_none()
            && self.removals.is_empty()
    }

    pub(super) fn skipped(&self) -> f64 {
        self.skip_inputs.unwrap_or(0.0)
    }

    pub(super) fn skipped_neurons(&self) -> f64 {
        self.skip_neurons.unwrap_or(0.0)
    }

    /// Whether it needs a text whatever its method is.
    pub(super) fn has_thresholds(&self) -> bool {
        self.skipped() > 0.0 || self.skipped_neurons() > 0.0
    }

    pub(super) fn removes_weights(&self) -> bool {
        self.patterns.iter().any(|rule| rule.value.sparsity() > 0.0)
    }

    /// Whether training could win something back.
    pub(super) fn can_be_recovered(&self) -> bool {
        !self.is_dense_int8() && self.skip_neurons.is_none()
    }

    /// Those that remove whole parts of an encoder, which pay only with a recovery.
    pub(super) fn smaller_candidates(is_cpu: bool) -> Result<Vec<Self>> {
        let all = Self::candidates(false, false, is_cpu)?;
        // 4:16, or the blocks that tiles skip, or 2:4 in int8.
        let sparse =
            &all[if is_cpu && !InstructionSet::current().has_tiles() { 2 } else { all.len() - 1 }];
        let (layers, narrow) =
            ([Removal::Layers(0.5)], [Removal::Heads(0.5), Removal::Channels(0.5)]);
        let with = |recipe: &Self, removals: &[Removal]| Self {
            removals: removals.into(),
            ..recipe.clone()
        };
        Ok(vec![
            with(&all[0], &narrow),
            with(&all[0], &layers),
            with(sparse, &narrow),
            with(sparse, &layers),
            with(&all[0], &[&layers[..], &narrow].concat()),
        ])
    }

    /// Whether it only rounds to int8, which gains nothing from a long fit.
    pub(super) fn is_dense_int8(&self) -> bool {
        let is_int8 = |rule: &Rule<Precision>| rule.value == Precision::Int8;
        !self.removes_weights()
            && self.removals.is_empty()
            && self.skipped() == 0.0
            && !self.values.is_empty()
            && self.values.iter().all(is_int8)
    }

    /// The recipes that pay for a kind of model on a device, the mildest first.
    pub(super) fn candidates(
        generates: bool,
        has_experts: bool,
        is_cpu: bool,
    ) -> Result<Vec<Self>> {
        let blocks = if InstructionSet::current().has_tiles() {
            "block:32x64:0.5"
        } else {
            "block:16x4:0.5"
        };
        let of = |pattern: &str, values: &str| {
            Result::Ok(Self {
                patterns: vec![pattern.parse()?],
                values: vec![values.parse()?],
                ..Self::default()
            })
        };
        let (int8, int4) = (of("0", "int8")?, of("0", "int4")?);
        let neurons = |share: f64| int4.clone().with_skip_neurons(share);
        let others = match (generates, is_cpu) {
            // Experts take all their inputs, and 2:4 ruins them.
            (true, _) if has_experts => vec![int4.clone(), neurons(0.3), neurons(0.5)],
            (true, true) => vec![
                int4.clone(),
                int4.clone().with_skip_inputs(0.25),
                neurons(0.5),
                of("2:4", "int4")?,
            ],
            (false, true) => vec![of("8:16", "int8")?, of("4:16", "int8")?, of(blocks, "int8")?],
            (true, false) => vec![int4.clone(), of("2:4", "int8")?, of("2:4", "int4")?],
            (false, false) => vec![of("2:4", "exact")?, of("2:4", "int8")?],
        };
        Ok([int8].into_iter().chain(others).collect())
    }

    /// `filters` are the globs of the layers to include, and of those to exclude.
    pub(super) fn pruner(
        &self,
        checkpoint: &Checkpoint,
        method: Method,
        filters: [&[String]; 2],
    ) -> Result<Pruner> {
        ensure!(
            self.skipped() == 0.0 || !self.removes_weights(),
            "--skip-inputs with the pattern {}: expected --pattern 0, since a layer that skips inputs is dense",
            listed(&self.patterns, "0")
        );
        ensure!(
            self.skipped() == 0.0 || self.values.iter().all(|rule| rule.value != Precision::Fp8),
            "--skip-inputs with --values fp8: expected exact, int8 or int4"
        );
        let of_head = first_match(&self.values, "lm_head");
        // Layers that are included by name are all that is chosen.
        let of_vocabulary = of_head.filter(|_| filters[0].is_empty()).unwrap_or_default();
        let pruner =
            Pruner::new(checkpoint, &Pattern::DENSE, method)?.with_precision(of_vocabulary);
        let pruner = filtered(pruner, filters)?.with_skipped_neurons(self.skipped_neurons());
        let (names, globs) = (pruner.chosen(), self.patterns.iter().map(|rule| &rule.glob));
        for glob in globs.chain(self.values.iter().map(|rule| &rule.glob)).flatten() {
            ensure!(
                names
                    .iter()
                    .copied()
                    .chain(of_head.map(|_| "lm_head"))
                    .any(|name| matches(glob, name)),
                "{:?} matches no layer that is to be pruned: expected a glob for whole names like {:?}, or an --include",
                glob.glob().glob(),
                names.first().unwrap_or(&"")
            );
        }
        Ok(pruner.with_recipes(|name| {
            match (first_match(&self.patterns, name), first_match(&self.values, name)) {
                (None, None) if self.skip_inputs.is_none() && self.removals.is_empty() => None,
                (pattern, values) => {
                    Some((pattern.unwrap_or(Pattern::DENSE), values.unwrap_or_default()))
                }
            }
        }))
    }
}

fn filtered(pruner: Pruner, [include, exclude]: [&[String]; 2]) -> Result<Pruner> {
    let globs = include
        .iter()
        .chain(exclude)
        .map(|glob| matcher(glob))
        .collect::<crate::error::Result<Vec<_>>>()?;
    let (mut is_used, mut example) = (vec![false; globs.len()], String::new());
    let pruner = pruner.choosing(|name, is_usual| {
        let matches: Vec<_> = globs.iter().map(|glob| matches(glob, name)).collect();
        is_used.iter_mut().zip(&matches).for_each(|(is_used, matches)| *is_used |= matches);
        if is_usual {
            example = name.into();
        }
        let (included, excluded) = matches.split_at(include.len());
        (included.contains(&true) || included.is_empty() && is_usual) && !excluded.contains(&true)
    });
    if let Some(unused) = is_used.iter().position(|is_used| !is_used) {
        fail!(
            "the filter {:?} matches no layer: expected one for whole names like {example:?}",
            globs[unused].glob().glob()
        );
    }
    ensure!(globs.is_empty() || !pruner.chosen().is_empty(), "the filters leave no layer to prune");
    Ok(pruner)
}

impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "--pattern {} --values {}",
            listed(&self.patterns, "0"),
            listed(&self.values, "exact")
        )?;
        self.removals.iter().try_for_each(|removal| write!(f, " --remove {removal}"))?;
        self.skip_inputs.iter().try_for_each(|share| write!(f, " --skip-inputs {share}"))?;
        self.skip_neurons.iter().try_for_each(|share| write!(f, " --skip-neurons {share}"))?;
        f.write_str(if self.screens_head { " --screen-head" } else { "" })
    }
}

impl serde::Serialize for Recipe {
    fn serialize<S: serde::Serializer>(
        &self,
        serializer: S,
    ) -> std::result::Result<S::Ok, S::Error> {
        let (pattern, values) = (listed(&self.patterns, "0"), listed(&self.values, "exact"));
        serde_json::json!({"pattern": pattern, "values": values, "remove": listed(&self.removals, ""), "skip_inputs": self.skipped(), "skip_neurons": self.skipped_neurons(), "screen_head": self.screens_head})
            .serialize(serializer)
    }
}
