//! Where a model's time goes: in its tracked layers, in our other operators, or outside both.

use super::input::Apply;
use super::registry::Hooks;
use super::tracked::TrackedLayers;
use crate::lock::locked;
use crate::ops::pool::among_candles;
use candle_core::{Device, Result, Tensor};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// The calls and the time under each name.
type Tally = Arc<Mutex<BTreeMap<String, (usize, Duration)>>>;

thread_local! {
    /// Where the operators that have no name of their own count their time, while this thread profiles a model.
    static OPERATORS: RefCell<Option<Tally>> = const { RefCell::new(None) };
}

/// Runs one of our operators on `x`, for a model that is not ours.
pub(super) fn operator(
    kind: &str,
    x: &Tensor,
    run: impl FnOnce() -> Result<Tensor>,
) -> Result<Tensor> {
    among_candles(x, || match OPERATORS.with_borrow(Clone::clone) {
        Some(tally) => count(&tally, kind, x.device(), run),
        None => run(),
    })
}

fn count(
    tally: &Tally,
    name: &str,
    device: &Device,
    run: impl FnOnce() -> Result<Tensor>,
) -> Result<Tensor> {
    device.synchronize()?;
    let start = Instant::now();
    let result = run()?;
    device.synchronize()?;
    let time = start.elapsed();
    let mut all = locked(tally);
    let own = all.entry(name.into()).or_default();
    *own = (own.0 + 1, own.1 + time);
    Ok(result)
}

/// The time of one run of a model. Printing it gives a table.
#[derive(Debug, Clone)]
pub struct Profile {
    parts: Vec<(String, usize, Duration)>,
    total: Duration,
}

impl Profile {
    /// Each tracked layer that was called, and then each kind of our other operators, with its time.
    pub fn parts(&self) -> impl Iterator<Item = (&str, Duration)> {
        self.parts.iter().map(|(name, _, time)| (name.as_str(), *time))
    }

    /// The time of the whole run.
    pub fn total(&self) -> Duration {
        self.total
    }

    /// The share of that in none of the parts: in Candle's own operators, and the model's code.
    pub fn share_outside(&self) -> f64 {
        self.share_of(self.outside())
    }

    fn outside(&self) -> Duration {
        self.total.saturating_sub(self.parts().map(|part| part.1).sum())
    }

    fn share_of(&self, time: Duration) -> f64 {
        time.as_secs_f64() / self.total.as_secs_f64().max(1e-12)
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.parts().map(|part| part.0.len()).max().unwrap_or(0).clamp(18, 200);
        writeln!(f, "{:width$}  {:>6}  {:>10}  {:>6}", "layer", "calls", "ms", "share")?;
        let named = self
            .parts
            .iter()
            .map(|(name, calls, time)| (name.escape_debug().to_string(), calls.to_string(), *time));
        for (name, calls, time) in
            named.chain([("outside our layers".into(), String::new(), self.outside())])
        {
            writeln!(
                f,
                "{name:width$}  {calls:>6}  {:>10.3}  {:>5.1}%",
                1e3 * time.as_secs_f64(),
                100.0 * self.share_of(time)
            )?;
        }
        write!(f, "{:.3} ms in all", 1e3 * self.total.as_secs_f64())
    }
}

/// Puts back what this thread counted before, even after a panic.
struct Counting(Option<Tally>);

impl Drop for Counting {
    fn drop(&mut self) {
        OPERATORS.set(self.0.take());
    }
}

impl TrackedLayers {
    /// Prints the time in each layer, in our norms, activations and attention, and the share outside them all, which no
    /// recipe can shrink. It returns the same.
    ///
    /// `run` takes one input through the model. It is called twice, and the second call is timed. A GPU is waited for
    /// around each part, which adds some microseconds. Operators that are no tracked layer count on this thread only.
    ///
    /// # Errors
    /// If no layer is tracked, or `run` fails.
    pub fn profile<T>(&self, mut run: impl FnMut() -> Result<T>) -> Result<Profile> {
        let (entries, layers, operators) = (self.entries()?, Tally::default(), Tally::default());
        let device = &entries[0].form.device;
        run()?;
        let _hooks = Hooks::new(&entries, |index| {
            let (tally, name, layer) =
                (layers.clone(), entries[index].name.clone(), entries[index].slot.current());
            Arc::new(move |input| count(&tally, &name, input.x.device(), || layer.apply(input)))
        });
        let _counting = Counting(OPERATORS.replace(Some(operators.clone())));
        device.synchronize()?;
        let start = Instant::now();
        run()?;
        device.synchronize()?;
        let (total, mut layers) = (start.elapsed(), std::mem::take(&mut *locked(&layers)));
        let called = entries.iter().filter_map(|entry| layers.remove_entry(&entry.name));
        let all = called.chain(std::mem::take(&mut *locked(&operators)));
        let profile = Profile {
            parts: all.map(|(name, (calls, time))| (name, calls, time)).collect(),
            total,
        };
        println!("{profile}");
        Ok(profile)
    }
}
