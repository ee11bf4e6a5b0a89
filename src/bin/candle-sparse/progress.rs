//! A job's events on stderr: a bar on a terminal, and elsewhere a line now and then.

use crate::output::printable;
use candle_sparse::pipeline::Event;
use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};
use std::time::{Duration, Instant};

const LINE_INTERVAL: Duration = Duration::from_secs(15);
const TRAINING: &str = "training";

struct Task {
    name: &'static str,
    bar: ProgressBar,
    /// The share that was done when it was first shown, as a resumed run's is.
    first_share: f64,
    next_line: Instant,
}

impl Task {
    fn new(name: &'static str, first_share: f64) -> Self {
        let style =
            ProgressStyle::with_template("{msg} {wide_bar}").expect("the template is valid");
        let bar = ProgressBar::new(1000).with_style(style).with_finish(ProgressFinish::AndClear);
        Self {
            name,
            bar,
            first_share,
            next_line: Instant::now()
                + if name == TRAINING { Duration::ZERO } else { LINE_INTERVAL },
        }
    }

    /// The time left goes by the mean pace. indicatif goes by the latest, and layers of one block differ tenfold.
    fn show(&mut self, share: f64, message: String) {
        let left = Duration::try_from_secs_f64(
            self.bar.elapsed().as_secs_f64() * (1.0 - share) / (share - self.first_share),
        );
        let message = message
            + &left.map(|left| format!(", {} left", HumanDuration(left))).unwrap_or_default();
        if self.bar.is_hidden() && Instant::now() >= self.next_line {
            eprintln!("{message}");
            self.next_line = Instant::now() + LINE_INTERVAL;
        }
        self.bar.set_position((1000.0 * share) as u64);
        self.bar.set_message(message);
    }
}

pub fn listener() -> impl FnMut(Event) {
    let mut current = None::<Task>;
    move |event| {
        let (name, share, message) = match event {
            Event::Progress { task, done, total: None } => (task, 0.0, format!("{task} {done}")),
            Event::Progress { task, done, total: Some(total) } => {
                (task, done as f64 / total.max(1) as f64, format!("{task} {done}/{total}"))
            }
            Event::Training { losses, done } => {
                let recent = &losses[losses.len().saturating_sub(20)..];
                (
                    TRAINING,
                    done,
                    format!(
                        "step {}, loss {:.4}",
                        losses.len(),
                        recent.iter().sum::<f64>() / recent.len() as f64
                    ),
                )
            }
            Event::Note(text) | Event::Warning(text) => {
                current = None;
                let start = if let Event::Warning(_) = event { "warning: " } else { "" };
                return eprintln!("{start}{}", printable(text));
            }
            _ => return,
        };
        current
            .take_if(|task| task.name != name || matches!(event, Event::Progress { done: 0, .. }));
        current.get_or_insert_with(|| Task::new(name, share)).show(share, message);
    }
}
