//! Compares candle-transformers' models with and without our layers. As they cannot be in one program, it is built twice.
//! Adopted, it writes each model's weights and outputs to a folder. Stock, it checks those.

#[cfg(feature = "adopted")]
mod adopted;
mod models;

use anyhow::{Context, Result};
use std::path::PathBuf;

/// The names of the outputs among a model's weights.
const OUTPUT: &str = "the output";
const KINDS: [&str; 2] = ["dense", "masked"];

#[cfg(not(feature = "adopted"))]
fn check(load: stock::Load, files: [PathBuf; 2]) -> Result<String> {
    let mut distances = Vec::new();
    for file in files {
        let weights = candle_core::safetensors::load(file, stock::CPU)?;
        distances.push(stock::distance(&weights[OUTPUT], &load(stock::builder(&weights))?()?)?);
    }
    let said = format!(
        "from stock Candle's outputs {:.1e}, and at 2:4 {:.1e}",
        distances[0], distances[1]
    );
    anyhow::ensure!(distances.iter().all(|&distance| distance < 1e-4), said);
    Ok(said)
}

#[cfg(feature = "adopted")]
use adopted::check;

fn main() -> Result<()> {
    let (folder, mut failures) =
        (PathBuf::from(std::env::args_os().nth(1).context("expected a folder")?), 0);
    for &(name, load) in models::ALL {
        let outcome = check(load, KINDS.map(|kind| folder.join(format!("{name}.{kind}"))));
        failures += usize::from(outcome.is_err());
        println!("{name:14}{}", outcome.unwrap_or_else(|error| format!("FAILED: {error:#}")));
    }
    anyhow::ensure!(failures == 0, "{failures} of {} models failed", models::ALL.len());
    Ok(())
}
