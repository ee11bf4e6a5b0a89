//! The `candle-sparse` command: flags, progress and printing around `candle_sparse::pipeline`.

mod adopt;
mod bench;
mod convert;
mod curve;
mod embed;
mod eval;
mod flags;
mod generate;
mod inspect;
mod output;
mod picture;
mod plot;
mod progress;
mod prune;
mod recover;
mod trials;

use clap::{Parser, Subcommand};
use std::io::ErrorKind;
use std::process::ExitCode;

/// Prunes models, and runs them smaller and faster. MODEL is a folder or a Hugging Face hub name.
#[derive(Parser)]
#[command(version)]
struct Options {
    #[command(subcommand)]
    command: Command,
    /// Print the result as one JSON object.
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Prune a model and save it compressed.
    Prune(prune::Options),
    /// Win back what pruning lost, by training a compressed model to answer as its dense teacher does.
    Recover(recover::Options),
    /// Measure a decoder's perplexity, an encoder's retrieval, or either's agreement with another model.
    Eval(eval::Options),
    /// Continue a prompt, or answer it.
    Generate(generate::Options),
    /// Write a vector for each line of a text.
    Embed(embed::EmbedOptions),
    /// Order the lines of a text by how well they fit a query, with a cross-encoder.
    Rank(embed::RankOptions),
    /// Show the sparsity, pattern and bytes of a model's layers, or of a matrix file.
    Inspect(inspect::Options),
    /// Convert a matrix file, pack a model that holds zeros, or unpack one.
    Convert(convert::Options),
    /// Time dense against sparse on this machine.
    Bench(bench::Options),
    /// Have the Candle models of this cargo project use our layers, with no source edited.
    Adopt(adopt::Options),
}

fn main() -> ExitCode {
    let Options { command, json } = Options::parse();
    // SAFETY: this thread alone uses the GPU.
    unsafe { candle_sparse::models::allow_cuda_graphs() };
    let report = match command {
        Command::Prune(options) => prune::run(&options),
        Command::Recover(options) => recover::run(&options),
        Command::Eval(options) => eval::run(&options),
        Command::Generate(options) => generate::run(&options, !json),
        Command::Embed(options) => embed::embed(&options),
        Command::Rank(options) => embed::rank(&options),
        Command::Inspect(options) => inspect::run(&options),
        Command::Convert(options) => convert::run(&options),
        Command::Bench(options) => bench::run(&options),
        Command::Adopt(options) => adopt::run(&options),
    };
    match report.and_then(|report| Ok(report.print(json)?)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error)
            if error
                .downcast_ref()
                .is_some_and(|error: &std::io::Error| error.kind() == ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {}", output::printable(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}
