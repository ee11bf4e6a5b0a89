//! `cargo bench --bench speed`, with `--features cuda` on a GPU. `docs/performance.md` has the method.

mod layers;
mod support;
#[cfg(feature = "cuda")]
mod sweep;

use anyhow::Result;
use candle_core::Device;
use candle_sparse::{Pattern, tuning::InstructionSet};
use clap::{Parser, ValueEnum};

#[derive(Clone, Copy, ValueEnum)]
enum Table {
    /// `SparseLinear` against `Linear`: speed, bytes, and the time to prune.
    Layers,
    /// The time of every CUDA plan, as CSV.
    #[cfg(feature = "cuda")]
    Sweep,
}

#[derive(Parser)]
struct Options {
    #[arg(default_value = "layers")]
    tables: Vec<Table>,
    /// Use the CPU although there is a GPU.
    #[arg(long)]
    cpu: bool,
    /// Leave out this many of the CPU's fastest instruction sets.
    #[arg(long, default_value_t = 0)]
    skip_sets: usize,
    #[arg(long, value_delimiter = ',')]
    patterns: Vec<Pattern>,
    #[arg(long, value_delimiter = ',')]
    batches: Vec<usize>,
    /// The weights' type.
    #[arg(long)]
    dtype: Option<candle_core::DType>,
    /// Also print each single time, as `time,...` lines of CSV.
    #[arg(long)]
    times: bool,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let device = if options.cpu { Device::Cpu } else { Device::cuda_if_available(0)? };
    let sets = InstructionSet::available();
    sets[options.skip_sets.min(sets.len() - 1)].scope(|| {
        println!("{}", support::describe(&device)?);
        options.tables.iter().try_for_each(|table| match table {
            Table::Layers => layers::print(&options, &device),
            #[cfg(feature = "cuda")]
            Table::Sweep => sweep::print(&options, &device),
        })
    })
}
