//! What pruning did to a whole model.

use super::calls::Group;
use super::method::Method;
use std::fmt;

/// Each layer's error, and how far the model's output moved. Print it for a table.
///
/// All figures are on the samples that the layers were fitted to, so other inputs move further.
#[derive(Debug, Clone)]
pub struct Report {
    method: Method,
    errors: Vec<(String, f64)>,
    uncalled: Vec<String>,
    movement: Option<Movement>,
}

/// From one output of a model to another.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Movement {
    pub change: f64,
    pub agreement: f64,
}

/// Sums over the rows of two outputs.
#[derive(Default)]
pub(crate) struct Tally {
    moved: f64,
    size: f64,
    staying: usize,
    rows: usize,
}

impl Tally {
    pub fn add_row(&mut self, old: &[f64], new: &[f64], is_float: bool) {
        let best = |row: &[f64]| {
            (0..row.len()).fold(0, |best, at| if row[at] > row[best] { at } else { best })
        };
        // A logit that is masked in both has not moved.
        for (old, new) in old.iter().zip(new).filter(|(old, new)| old.is_finite() || old != new) {
            (self.moved, self.size) = (self.moved + (new - old).powi(2), self.size + old * old);
        }
        self.rows += 1;
        self.staying += usize::from(match is_float {
            true if old.len() > 1 => best(old) == best(new) && !new[0].is_nan(),
            true => (old[0] > 0.0) == (new[0] > 0.0),
            false => old == new,
        });
    }

    pub fn movement(&self) -> Movement {
        Movement {
            change: (self.moved / self.size.max(1e-300)).sqrt(),
            agreement: self.staying as f64 / self.rows as f64,
        }
    }
}

impl Report {
    /// Each of the chosen layers has its name and, if it changed, its error.
    pub(crate) fn new(
        method: Method,
        layers: &[(&str, Option<f64>)],
        groups: &[Group],
        movement: Option<Movement>,
    ) -> Self {
        let called = Vec::from_iter(groups.iter().flat_map(|group| group.members.clone()));
        let mut is_called = vec![false; layers.len()];
        called.iter().for_each(|&index| is_called[index] = true);
        let mut report = Self { method, errors: Vec::new(), uncalled: Vec::new(), movement };
        for index in called.into_iter().chain((0..layers.len()).filter(|&index| !is_called[index]))
        {
            let (name, error) = layers[index];
            report.uncalled.extend((!is_called[index] || error.is_none()).then(|| name.into()));
            report.errors.extend(error.map(|error| (name.into(), error)));
        }
        report
    }

    /// The layers that changed, in the order of their calls. Each has the relative change of its outputs or, by
    /// magnitude, of its weights.
    pub fn errors(&self) -> impl Iterator<Item = (&str, f64)> {
        self.errors.iter().map(|(name, error)| (name.as_str(), *error))
    }

    /// The chosen layers that the forward function did not call.
    pub fn uncalled(&self) -> impl Iterator<Item = &str> {
        self.uncalled.iter().map(String::as_str)
    }

    /// The norm of the output's change over that of the output. There is none if its shape changed.
    pub fn output_change(&self) -> Option<f64> {
        self.movement.map(|movement| movement.change)
    }

    /// The share of the output's rows whose largest entry stays where it was: for logits, of the top choices. Of
    /// single numbers it counts the signs, and of whole numbers those that are equal.
    pub fn agreement(&self) -> Option<f64> {
        self.movement.map(|movement| movement.agreement)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.errors().map(|(name, _)| name.len()).max().unwrap_or(0).clamp(5, 200);
        writeln!(f, "{:width$}  error", "layer")?;
        for (name, error) in self.errors() {
            writeln!(f, "{:width$}  {error:.3}", name.escape_debug().to_string())?;
        }
        let fate = if self.method == Method::Magnitude { "not checked" } else { "left as it was" };
        for name in self.uncalled() {
            writeln!(f, "never called, so {fate}: {}", name.escape_debug())?;
        }
        let Some(Movement { change, agreement }) = self.movement else {
            return write!(f, "the output changed its shape, so it was not compared");
        };
        write!(
            f,
            "on the samples, the output moved by {change:.3} of its norm, and the agreement is {agreement:.3}"
        )?;
        if agreement < 0.5 && change > 0.1 || change.is_nan() {
            write!(
                f,
                "\nwarning: the model may be ruined. Remove fewer weights, or use refit on more samples"
            )?;
        }
        Ok(())
    }
}
