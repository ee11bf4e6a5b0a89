//! Results on stdout, and progress on stderr.

use indicatif::{HumanDuration, ProgressBar, ProgressState, ProgressStyle};
use serde_json::Value;
use std::io::Write;
use std::time::{Duration, Instant};

/// A command's result, for people and for programs.
pub struct Report {
    pub text: String,
    pub json: Value,
}

impl Report {
    pub fn print(self, as_json: bool) -> std::io::Result<()> {
        let text = if as_json {
            escaped(&format!("{:#}", self.json), |letter| format!("\\u{:04x}", u32::from(letter)))
        } else {
            self.text
        };
        writeln!(std::io::stdout(), "{text}")
    }
}

/// Text from a file or a model, with nothing that a terminal would take as a command.
pub fn printable(text: &str) -> String {
    escaped(text, |letter| letter.escape_default().to_string())
}

fn escaped(text: &str, escape: impl Fn(char) -> String) -> String {
    let turns_text = |letter| matches!(letter, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let is_command =
        |letter: char| letter.is_control() && !"\n\t".contains(letter) || turns_text(letter);
    text.chars()
        .map(|letter| if is_command(letter) { escape(letter) } else { letter.into() })
        .collect()
}

/// The first column is set left, and the others right.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let escaped = rows.into_iter().map(|row| row.map(|cell| cell.escape_debug().to_string()));
    let rows: Vec<_> = std::iter::once(header.map(String::from)).chain(escaped).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(200)
    });
    let line = |row: &[String; N]| {
        let others =
            row.iter().zip(widths).skip(1).map(|(cell, width)| format!("  {cell:>width$}"));
        format!("{:1$}{2}\n", row[0], widths[0], others.collect::<String>())
    };
    rows.iter().map(line).collect()
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

pub fn bytes(count: usize) -> String {
    indicatif::DecimalBytes(count as u64).to_string()
}

pub fn shape((rows, cols): (usize, usize)) -> String {
    format!("{rows}x{cols}")
}

pub fn sparsity(matrix: &candle_sparse::SparseMatrix) -> f64 {
    let (rows, cols) = matrix.dims();
    1.0 - matrix.nnz() as f64 / (rows as f64 * cols as f64).max(1.0)
}

/// By the mean pace. indicatif goes by the latest, and layers of one block differ tenfold.
fn time_left(elapsed: Duration, done: u64, total: u64) -> HumanDuration {
    HumanDuration(elapsed.mul_f64(total.saturating_sub(done) as f64 / done.max(1) as f64))
}

/// A bar on a terminal, and elsewhere a line now and then.
pub struct Progress {
    bar: ProgressBar,
    last_line: Instant,
}

impl Progress {
    pub fn new(what: &'static str, total: usize) -> Self {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len}, {eta} left")
            .expect("the template is valid")
            .with_key("eta", |state: &ProgressState, to: &mut dyn std::fmt::Write| {
                let left = time_left(state.elapsed(), state.pos(), state.len().unwrap_or(0));
                write!(to, "{left:#}").unwrap_or(())
            });
        let bar = ProgressBar::new(total as u64).with_style(style).with_message(what);
        bar.tick();
        Self { bar, last_line: Instant::now() }
    }

    /// For work whose size is not known yet.
    pub fn open_ended(what: &'static str) -> Self {
        let progress = Self::new(what, 0);
        progress.bar.unset_length();
        progress
    }

    /// For work that is done when `share` reaches one, and knows best how long that will take.
    pub fn show(&mut self, share: f64, message: String) {
        self.bar.set_position((share * self.bar.length().unwrap_or(0) as f64) as u64);
        if self.bar.is_hidden() && self.last_line.elapsed() > Duration::from_secs(15) {
            eprintln!("{message}");
            self.last_line = Instant::now();
        }
        self.bar.set_message(message);
    }

    /// For `show`. Its first line comes at once.
    pub fn described() -> Self {
        let style =
            ProgressStyle::with_template("{msg} {wide_bar}").expect("the template is valid");
        let long_ago = Instant::now().checked_sub(Duration::from_secs(60));
        Self {
            bar: ProgressBar::new(1000).with_style(style),
            last_line: long_ago.unwrap_or_else(Instant::now),
        }
    }

    pub fn expect(&mut self, total: usize) {
        self.bar.set_length(total as u64);
    }

    pub fn advance(&mut self, steps: usize) {
        self.bar.inc(steps as u64);
        if self.bar.is_hidden() && self.last_line.elapsed() > Duration::from_secs(15) {
            let bar = &self.bar;
            let rest = bar.length().map(|total| {
                format!("/{total}, {} left", time_left(bar.elapsed(), bar.position(), total))
            });
            eprintln!("{} {}{}", bar.message(), bar.position(), rest.unwrap_or_default());
            self.last_line = Instant::now();
        }
    }
}
