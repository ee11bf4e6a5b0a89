//! Results on stdout.

use serde_json::Value;
use std::io::Write;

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
