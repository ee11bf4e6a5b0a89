//! What pruning did to a tracked model.

use super::method::Method;
use candle_core::{DType, Device, Result, Tensor};
use std::fmt;

/// Each layer's error, and how far the model's output moved. Print it for a table.
///
/// All figures are on the samples that the layers were fitted to, so other inputs move further.
#[derive(Debug, Clone)]
pub struct Report {
    pub(super) method: Method,
    pub(super) errors: Vec<(String, f64)>,
    pub(super) uncalled: Vec<String>,
    pub(super) movement: Option<Movement>,
}

/// From one output of a model to another.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Movement {
    pub change: f64,
    pub agreement: f64,
}

impl Movement {
    /// There is none between outputs of different shapes.
    pub fn between(before: &Tensor, after: &Tensor) -> Result<Option<Self>> {
        if before.shape() != after.shape() || before.elem_count() == 0 {
            return Ok(None);
        }
        let width =
            if before.dtype().is_float() { before.dims().last().copied().unwrap_or(1) } else { 1 };
        let rows = before.elem_count() / width;
        let (step, all) = (
            (1usize << 20).div_ceil(width),
            [before.reshape((rows, width))?, after.reshape((rows, width))?],
        );
        let (mut moved, mut size, mut staying) = (0.0, 0.0, 0);
        let best = |row: &[f64]| {
            (0..width).fold(0, |best, at| if row[at] > row[best] { at } else { best })
        };
        for first in (0..rows).step_by(step) {
            let listed = |tensor: &Tensor| {
                let part = tensor.narrow(0, first, step.min(rows - first))?.force_contiguous()?;
                part.to_device(&Device::Cpu)?.to_dtype(DType::F64)?.flatten_all()?.to_vec1::<f64>()
            };
            for (old, new) in listed(&all[0])?.chunks(width).zip(listed(&all[1])?.chunks(width)) {
                // A logit that is masked in both has not moved.
                for (old, new) in
                    old.iter().zip(new).filter(|(old, new)| old.is_finite() || old != new)
                {
                    (moved, size) = (moved + (new - old).powi(2), size + old * old);
                }
                staying += usize::from(match before.dtype().is_float() {
                    true if width > 1 => best(old) == best(new) && !new[0].is_nan(),
                    true => (old[0] > 0.0) == (new[0] > 0.0),
                    false => old == new,
                });
            }
        }
        Ok(Some(Self {
            change: (moved / f64::max(size, 1e-300)).sqrt(),
            agreement: staying as f64 / rows as f64,
        }))
    }
}

impl Report {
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
