//! Which layers `prune` changes, and to what.

use anyhow::{Result, bail, ensure};
use candle_sparse::calibrate::Method;
use candle_sparse::io::Checkpoint;
use candle_sparse::models::Pruner;
use candle_sparse::{Pattern, Precision};
use globset::{Glob, GlobMatcher};
use std::{fmt, str::FromStr};

/// `VALUE` for every layer, or `GLOB=VALUE` for those whose names match.
#[derive(Clone)]
pub struct Rule<T> {
    glob: Option<GlobMatcher>,
    pub value: T,
}

impl<T> From<T> for Rule<T> {
    fn from(value: T) -> Self {
        Self { glob: None, value }
    }
}

impl<T: FromStr<Err = candle_sparse::Error>> FromStr for Rule<T> {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(match text.rsplit_once('=') {
            Some((glob, value)) => Self {
                glob: Some(Glob::new(glob.trim())?.compile_matcher()),
                value: value.parse()?,
            },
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
    rules
        .iter()
        .find(|rule| rule.glob.as_ref().is_none_or(|glob| matches(glob, name)))
        .map(|rule| rule.value)
}

#[derive(clap::Args, Clone, Default)]
pub struct Recipes {
    /// Such as 0.5, 50%, row:0.5, 2:4, block:16x16:0.75 or within:2x2:0.5. With 0, no weight goes. Repeat it as
    /// GLOB=P to give layers different ones: the first match wins.
    #[arg(long = "pattern", value_name = "[GLOB=]P", required_unless_present_any = ["values", "skip_inputs", "min_agreement"])]
    pub patterns: Vec<Rule<Pattern>>,
    /// How the kept weights are stored: exact, int8, int4 or fp8. It repeats as --pattern does.
    #[arg(long, value_name = "[GLOB=]V")]
    pub values: Vec<Rule<Precision>>,
    /// Have each layer skip about this share of its inputs, the smallest, such as 0.25.
    #[arg(long, value_name = "SHARE", value_parser = share)]
    pub skip_inputs: Option<f64>,
}

/// As a pattern's share is written: 0.25, or 25%.
fn share(text: &str) -> Result<f64> {
    match text.parse::<Pattern>().map(|pattern| pattern.sparsity()) {
        Ok(share) if share < 1.0 && !text.contains(':') => Ok(share),
        _ => bail!("expected a share from 0 and below 1, such as 0.25 or 25%"),
    }
}

#[derive(clap::Args)]
pub struct Filters {
    /// Prune the layers whose names match, in place of all but the embeddings, heads and routers. Repeatable.
    #[arg(long, value_name = "GLOB")]
    include: Vec<Glob>,
    /// Leave the layers whose names match. Repeatable.
    #[arg(long, value_name = "GLOB")]
    exclude: Vec<Glob>,
}

impl Recipes {
    pub fn skipped(&self) -> f64 {
        self.skip_inputs.unwrap_or(0.0)
    }

    pub fn removes_weights(&self) -> bool {
        self.patterns.iter().any(|rule| rule.value.sparsity() > 0.0)
    }

    /// The patterns and the values, as the user would write them.
    pub fn texts(&self) -> [String; 2] {
        fn listed(rules: &[impl ToString], usual: &str) -> String {
            if rules.is_empty() {
                usual.into()
            } else {
                Vec::from_iter(rules.iter().map(ToString::to_string)).join(" ")
            }
        }
        [listed(&self.patterns, "0"), listed(&self.values, "exact")]
    }

    pub fn pruner(
        &self,
        checkpoint: &Checkpoint,
        method: Method,
        filters: &Filters,
    ) -> Result<Pruner> {
        ensure!(
            self.skipped() == 0.0 || !self.removes_weights(),
            "--skip-inputs with the pattern {}: expected --pattern 0, since a layer that skips inputs is dense",
            self.texts()[0]
        );
        ensure!(
            self.skipped() == 0.0 || self.values.iter().all(|rule| rule.value != Precision::Fp8),
            "--skip-inputs with --values fp8: expected exact, int8 or int4"
        );
        let (whole, of_head) = (Pattern::unstructured(0.0)?, first_match(&self.values, "lm_head"));
        let pruner = filters.apply(
            Pruner::new(checkpoint, &whole, method)?.with_precision(of_head.unwrap_or_default()),
        )?;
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
                (None, None) if self.skip_inputs.is_none() => None,
                (pattern, values) => Some((pattern.unwrap_or(whole), values.unwrap_or_default())),
            }
        }))
    }
}

impl Filters {
    fn apply(&self, pruner: Pruner) -> Result<Pruner> {
        let globs: Vec<_> =
            self.include.iter().chain(&self.exclude).map(Glob::compile_matcher).collect();
        let (mut is_used, mut example) = (vec![false; globs.len()], String::new());
        let pruner = pruner.choosing(|name, is_usual| {
            let matches: Vec<_> = globs.iter().map(|glob| matches(glob, name)).collect();
            is_used.iter_mut().zip(&matches).for_each(|(is_used, matches)| *is_used |= matches);
            if is_usual {
                example = name.into();
            }
            let (included, excluded) = matches.split_at(self.include.len());
            (included.contains(&true) || included.is_empty() && is_usual)
                && !excluded.contains(&true)
        });
        if let Some(unused) = is_used.iter().position(|is_used| !is_used) {
            bail!(
                "the filter {:?} matches no layer: expected one for whole names like {example:?}",
                globs[unused].glob().glob()
            );
        }
        ensure!(
            globs.is_empty() || !pruner.chosen().is_empty(),
            "the filters leave no layer to prune"
        );
        Ok(pruner)
    }
}
