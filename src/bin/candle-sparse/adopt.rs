//! `candle-sparse adopt`.

use crate::output::{Report, printable};
use anyhow::Result;
use candle_sparse::pipeline::Adoption;
use serde_json::json;
use std::path::PathBuf;

#[derive(clap::Args)]
#[group(multiple = false)]
pub struct Options {
    /// Take our crates from this checkout.
    #[arg(long, value_name = "CHECKOUT")]
    path: Option<PathBuf>,
    /// Take them from this repository.
    #[arg(long, value_name = "URL")]
    git: Option<String>,
    /// Take it all back. What you have edited since stays.
    #[arg(long)]
    undo: bool,
}

pub fn run(Options { path, git, undo }: &Options) -> Result<Report> {
    let adoption = Adoption::default().with_path(path.clone()).with_git(git.clone());
    let lines = if *undo { Adoption::undo(".") } else { adoption.run(".") }?;
    Ok(Report { text: printable(&lines.join("\n")), json: json!({"changes": lines}) })
}
